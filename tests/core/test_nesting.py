"""Evaluations, threads and other loaders leave the training pass alone."""

import itertools
import threading
from contextlib import suppress

import pytest
import torch

from accumctx import AccumulationError, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_loader,
    make_model,
    sgd,
    token_loss,
    train,
    train_on,
)


def fields(loader):
    state = loader.state
    names = "global_step", "micro_step", "sync_gradients", "end_of_dataloader", "epoch"
    return [getattr(state, name) for name in names]


def to_the_end(loader):
    return sum(1 for _ in loader)


def left_by_break(loader):
    for _ in loader:
        break


def left_by_exception(loader):
    with suppress(KeyError):
        for _ in loader:
            raise KeyError


def kept_peek(loader):
    batches = iter(loader)
    next(batches)
    return batches


def in_a_thread(loader):
    kept = []
    thread = threading.Thread(target=lambda: kept.append(kept_peek(loader)))
    thread.start()
    thread.join()
    return kept


@pytest.mark.parametrize("before_block", [False, True])
@pytest.mark.parametrize("over", ["plain", "wrapped", "itself"])
@pytest.mark.parametrize(
    "evaluate", [to_the_end, left_by_break, left_by_exception, kept_peek, in_a_thread]
)
def test_an_evaluation_changes_nothing(evaluate, over, before_block):
    model, loader = make_model(), wrap(make_loader(13, 2), 3, tail="carry")
    other = {"plain": make_loader(5, 2), "wrapped": wrap(make_loader(5, 2), 2), "itself": loader}
    optimizer, kept = sgd(model), []

    def look():
        grads = [p.grad.tolist() for p in model.parameters() if p.grad is not None]
        return grads, fields(loader), repr(loader.state_dict())

    def checked_evaluation():
        before = look()
        kept.append(evaluate(other[over]))
        assert look() == before

    for _ in range(3):
        for place, batch in enumerate(loader):
            if before_block and place > 0:
                checked_evaluation()
            train_on(model, loader, batch, optimizer)
            if not before_block:
                checked_evaluation()
    assert_same(model, big_batch(chunked(list(make_loader(13, 2)) * 3, 3)))


def test_a_pass_without_blocks_leaves_the_state_new():
    loader = wrap(make_loader(6, 2), 2)
    to_the_end(loader)
    left_by_break(loader)
    assert fields(loader) == [0, 0, False, False, 0]


def test_a_thread_may_evaluate_on_the_training_loader_throughout():
    batches, stop = make_batches(40), threading.Event()
    loader = wrap(batches, 3)

    def evaluate():
        while not stop.is_set():
            to_the_end(loader)

    thread = threading.Thread(target=evaluate)
    thread.start()
    try:
        model = train(loader, 2)
    finally:
        stop.set()
        thread.join()
    assert_same(model, big_batch(chunked(batches, 3) * 2))


def test_an_iterator_that_is_kept_does_not_hold_up_the_next_pass():
    b = make_batches(4)
    model, loader = make_model(), wrap(b, 2)
    optimizer, old = sgd(model), iter(loader)
    for batch in itertools.chain(itertools.islice(old, 2), loader):
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch([b[:2], b[:2], b[2:]]))
    with pytest.raises(AccumulationError, match="one pass of a loader at a time"):
        train_on(model, loader, next(old), optimizer)


@pytest.mark.parametrize("scaled", [False, True])
def test_two_loaders_keep_their_own_windows_even_under_one_scaler(scaled):
    batches = make_batches(12), make_batches(12, 3, seed=1)
    loaders, models = (wrap(batches[0], 4), wrap(batches[1], 3)), (make_model(), make_model())
    optimizers = [sgd(model) for model in models]
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1, enabled=scaled)
    for pair in zip(*loaders, strict=True):
        for arguments in zip(models, loaders, pair, optimizers, strict=True):
            train_on(*arguments, tokens=True, scaler=scaler)
    assert_same(models[0], big_batch(chunked(batches[0], 4), token_loss))
    assert_same(models[1], big_batch(chunked(batches[1], 3), token_loss))


def test_a_kept_peek_before_a_second_models_first_block_is_no_new_pass():
    batches = make_batches(4)
    models, loader, kept = (make_model(), make_model()), wrap(batches, 2), []
    optimizers = [sgd(model) for model in models]
    for batch in loader:
        for model, optimizer in zip(models, optimizers, strict=True):
            train_on(model, loader, batch, optimizer)
            kept.append(kept_peek(loader))
    assert_same(models[1], big_batch(chunked(batches, 2)))
