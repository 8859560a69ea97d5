"""Loops that skip a batch, or leave in mid-window."""

import itertools
from contextlib import nullcontext

import pytest
import torch

from accumctx import AccumulationWarning, accumulate, wrap
from tests.support.meddling import BATCHES
from tests.support.models import Dies
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)

pytestmark = pytest.mark.also_without_guards


def run_skipping(loader, skipped, *, inside=False):
    model = make_model()
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        if place not in skipped:
            train_on(model, loader, batch, optimizer, tokens=True)
        elif inside:
            with accumulate(model, loader):
                continue
    return model


@pytest.mark.parametrize("inside", [False, True])
def test_continue_leaves_the_mean_of_the_rest(inside):
    b = make_batches(6)
    model = run_skipping(wrap(b, 3), {0, 4}, inside=inside)
    assert_same(model, big_batch([b[1:3], [b[3], b[5]]], token_loss))


@pytest.mark.parametrize("inside", [False, True])
def test_a_skipped_closing_batch_joins_the_next_window(inside):
    b = make_batches(9)
    loader = wrap(b, 3)
    with pytest.warns(AccumulationWarning, match="weight=0") as caught:
        model = run_skipping(loader, {2}, inside=inside)
    assert_same(model, big_batch([b[:2] + b[3:6], b[6:]], token_loss))
    assert (len(caught), caught[0].filename, loader.state.global_step) == (1, __file__, 2)


def test_a_step_without_the_closing_backward_takes_the_mean_of_the_rest():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 3)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if place < 2:
                micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
    assert_same(model, big_batch([b[:2]]))


@pytest.mark.parametrize("wipe", [False, True])
def test_a_window_left_by_break_joins_the_next_full_one_unless_wiped(wipe):
    b = make_batches(6)
    model, loader = make_model(), wrap(b, 3)
    optimizer = sgd(model)
    for batch in itertools.islice(loader, 4):
        train_on(model, loader, batch, optimizer)
    assert loader.state.epoch == 0
    if wipe:
        optimizer.zero_grad()
    with nullcontext() if wipe else pytest.warns(AccumulationWarning, match="`break` only when"):
        for batch in loader:
            assert loader.state.epoch == 1
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch([b[:3], b[3 : 4 - wipe] + b[:3], b[3:]]))


def test_zip_that_stops_at_the_last_batch_carries_quietly():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 2, tail="carry")
    optimizer = sgd(model)
    for _ in range(2):
        for _, batch in zip(range(3), loader, strict=False):
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(b * 2, 2)))


def test_a_ramp_does_not_count_a_first_window_that_was_skipped():
    b = make_batches(7)
    model = run_skipping(wrap(b, lambda step: step + 1), {0})
    assert_same(model, big_batch([b[1:2], b[2:4], b[4:]], token_loss))


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_skipped_batch_needs_no_forward(skipped):
    batches, model, log = make_batches(3), make_model(), []
    loader = wrap(batches, 3)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if place == skipped:
                micro.backward(torch.tensor(0.0), weight=0)
            else:
                micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
    del batches[skipped]
    assert_same(model, big_batch([batches], log=log))
    assert micro.window_loss.item() == pytest.approx(log[0][0], rel=1e-10)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fatal", [0, 1, 3])
def test_a_backward_that_dies_half_way_voids_its_window(fatal, scaled):
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=scaled)
    for place, batch in enumerate(loader):
        if place != fatal:
            train_on(model, loader, batch, optimizer, scaler=scaler)
            continue
        with pytest.raises(KeyboardInterrupt), accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(model[2](Dies.apply(model[0](batch[0]))).mean())
    assert_same(model, big_batch([BATCHES[4:]]))
    assert loader.state.global_step == 2
