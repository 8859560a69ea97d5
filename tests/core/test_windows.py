"""Where windows end, and what each one's update is."""

import numpy as np
import pytest
import torch

from accumctx import accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    flat,
    make_batches,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.tables import by_name


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("tail", ["step", "carry", "drop"])
def test_short_last_batch_and_window(tail, tokens):
    batches = list(make_loader(29, 3))
    windows = {
        "step": chunked(batches, 4) * 2,
        "carry": chunked(batches * 2, 4),
        "drop": chunked(batches[:8], 4) * 2,
    }[tail]
    loader = wrap(make_loader(29, 3), 4, tail=tail)
    assert len(loader) == (8 if tail == "drop" else 10)
    model = train(loader, 2, tokens=tokens, schedule=decay, clip=0.2)
    loss_fn = token_loss if tokens else sample_loss
    assert_same(model, big_batch(windows, loss_fn, schedule=decay, clip=0.2))
    assert (loader.state.global_step, loader.state.epoch) == (len(windows), 2)


def test_passes_shorter_than_a_window_are_carried():
    batches = make_batches(3)
    loader = wrap(batches, 8, tail="carry")
    assert_same(train(loader, 8), big_batch(chunked(batches * 8, 8)))
    assert loader.state.global_step == 3


@pytest.mark.parametrize("tail", ["step", "carry", "drop"])
@by_name(
    "steps", {"1": 1, "2": 2, "3": 3, "4": 4, "5": 5, "6": 6, "ramp": lambda step: 1 + step % 4}
)
@pytest.mark.slow
def test_total_steps_is_the_updates_made(tail, steps):
    model = torch.nn.Linear(1, 1)
    for length in range(21):
        loader, optimizer = wrap([torch.ones(1, 1)] * length, steps, tail=tail), sgd(model, 0)
        planned, made = loader.total_steps(3), 0
        one_cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-9, total_steps=planned or 9)
        for _ in range(3):
            expected, yielded = len(loader), 0
            for batch in loader:
                yielded += 1
                assert loader.state.end_of_dataloader == (yielded == expected)
                with accumulate(model, loader) as micro:
                    micro.backward(model(batch).mean())
                    made += micro.step(optimizer, one_cycle)
            assert yielded == expected
        assert planned == made == loader.state.global_step == one_cycle.last_epoch


def test_ramp():
    batches = make_batches(12)
    windows = [batches[:1], batches[1:3], batches[3:6], batches[6:10], batches[10:]]
    assert_same(train(wrap(batches, lambda step: np.int64(step + 1))), big_batch(windows))


def test_every_fires_once_at_each_multiple():
    model, loader = make_model(), wrap(make_batches(67, 1), 3)
    optimizer, fired = sgd(model), []
    for _ in range(3):
        for batch in loader:
            if train_on(model, loader, batch, optimizer).every(np.int32(5)):
                fired.append(loader.state.global_step)
    assert fired == list(range(5, 70, 5))


def test_ema_is_the_same_at_any_split():
    averages = []
    for batch_size, steps in [(8, 1), (2, 4)]:
        model, loader = make_model(), wrap(make_loader(24, batch_size), steps)
        optimizer, average = sgd(model), flat(model)
        for batch in loader:
            if train_on(model, loader, batch, optimizer).updated:
                average = 0.5 * (average + flat(model))
        averages.append([average])
    assert_same(*averages)


def test_global_step_rises_in_the_first_step_or_else_at_exit():
    model, loader = make_model(), wrap(make_batches(2))
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            assert loader.state.global_step == place
            if place == 0:
                optimizer = sgd(model)
                assert [micro.step(optimizer), micro.step(optimizer)] == [True, False]
            assert loader.state.global_step == 1
        assert loader.state.global_step == place + 1


def test_step_may_follow_the_block():
    batches = make_batches(5)
    model, loader = make_model(), wrap(batches, 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
        micro.step(optimizer)
    assert_same(model, big_batch(chunked(batches, 2)))
