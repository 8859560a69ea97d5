"""Loaders, models and optimizers side by side."""

import itertools
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, AccumulationWarning, accumulate, wrap
from tests.support.models import Gan
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    make_batches,
    make_loader,
    make_model,
    sample_loss,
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


def test_two_models_with_a_block_each():
    batches = make_batches(7)
    loader, models = wrap(batches, 3), (make_model(), make_model(1))
    optimizers = [sgd(model) for model in models]
    for batch in loader:
        train_on(models[0], loader, batch, optimizers[0])
        train_on(models[1], loader, batch, optimizers[1], tokens=True)
    assert_same(models[0], big_batch(chunked(batches, 3)))
    assert_same(models[1], big_batch(chunked(batches, 3), token_loss, make_model(1)))
    assert loader.state.global_step == 3


def test_one_optimizer_over_two_blocks():
    batches = make_batches(4)
    loader, both = wrap(batches, 2), nn.ModuleList([make_model(), make_model(1)])
    wanted = big_batch(
        chunked(batches, 2), lambda m, b: sample_loss(m[0], b) + token_loss(m[1], b), both, clip=0.1
    )
    optimizer = sgd(both)
    for batch in loader:
        with accumulate(both[0], loader) as first, accumulate(both[1], loader) as second:
            first.backward(sample_loss(both[0], batch))
            if first.sync_gradients:
                with pytest.raises(AccumulationError, match="Step after every model's"):
                    first.step(optimizer)
            second.backward(token_loss(both[1], batch), batch[2].sum())
            first.step(optimizer, max_grad_norm=0.1)
    assert_same(both, wanted)


def test_several_optimizers_are_clipped_together():
    batches = make_batches(4)
    model, loader = make_model(), wrap(batches, 2)
    optimizers = [sgd(model[0]), sgd(model[2])]
    schedulers = tuple(map(decay, optimizers))
    for batch in loader:
        train_on(model, loader, batch, optimizers, schedulers, clip=0.01)
    assert_same(model, big_batch(chunked(batches, 2), clip=0.01, schedule=decay))


def test_gan_with_one_shared_scaler():
    batches = list(make_loader(11, 2))
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
    gan = Gan().accumulated(wrap(batches, 2), scaler=scaler)
    assert_same(gan.weights(), Gan().plain(chunked(batches, 2)).weights())
    assert scaler.get_scale() == 4 * 2**3


@pytest.mark.parametrize("steps", [1, 2])
def test_gan_without_inputs_raises_before_a_wrong_update(steps):
    gan = Gan()
    with pytest.raises(AccumulationError, match=r"inputs=that_model.parameters\(\)"):
        gan.accumulated(wrap(make_batches(4), steps), isolate=False)
    assert_same(gan.weights(), Gan().weights())


def test_the_classic_unsplit_gan_is_right_and_quiet():
    batches = make_batches(4)
    gan = Gan().accumulated(wrap(batches), isolate=False, alternate=True)
    assert_same(gan.weights(), Gan().plain(chunked(batches, 1), alternate=True).weights())


def test_an_alternating_gan_in_a_split_window_warns_once():
    with pytest.warns(AccumulationWarning, match="after both micro.backward") as caught:
        Gan().accumulated(wrap(make_batches(8), 2), alternate=True)
    assert len(caught) == 1


def test_using_a_stepped_model_without_its_graph_warns_too():
    gan, loader = Gan(), wrap(make_batches(2), 2)
    with pytest.warns(AccumulationWarning, match="after both micro.backward"):
        for batch in loader:
            with accumulate(gan.g, loader) as g:
                g.backward(gan.g_loss(batch), inputs=gan.g.parameters())
                g.step(gan.g_optimizer)
            with accumulate(gan.d, loader) as d:
                d.backward(gan.d_loss(batch))


def test_a_kept_peek_before_a_second_models_first_block_is_no_new_pass():
    batches = make_batches(4)
    models, loader, kept = (make_model(), make_model()), wrap(batches, 2), []
    optimizers = [sgd(model) for model in models]
    for batch in loader:
        for model, optimizer in zip(models, optimizers, strict=True):
            train_on(model, loader, batch, optimizer)
            kept.append(kept_peek(loader))
    assert_same(models[1], big_batch(chunked(batches, 2)))
