"""Weights that are read from a loss on the device, where the host cannot see them for free."""

import itertools

import pytest
import torch

from accumctx import AccumulationError, accumulate, wrap
from tests.support.devices import assert_close, device, host_waits, to_device
from tests.support.launch import over
from tests.support.losses import (
    CLAMPED,
    MAIN,
    UNEVEN,
    few_tokens,
    fit,
    sample_mean,
    split,
    tagged,
    tagger,
    two_denominators,
    whole,
)
from tests.support.oracle import big_batch, sgd

LOSSES = {**MAIN, "samples": sample_mean}


def windows(data):
    return wrap(to_device(list(split(data=data))), len(UNEVEN))


@over(*LOSSES)
def case_no_wait_in_mid_window_and_at_most_one_to_close_it(name):
    data, model = tagged(48), to_device(tagger())
    loader, optimizer, counts = windows(data), sgd(model), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            loss = LOSSES[name](model, batch)  # a selection waits by itself
            with host_waits() as waits:
                micro.backward(loss)
                micro.step(optimizer)
                assert micro.window_loss.device == loss.device
        counts.append(len(waits))
    # In the first window the guards read some values once.
    assert counts[4:] == [0, 0, 0, name != "selection"] * 3, counts
    assert_close(model, big_batch(whole(data), LOSSES[name], tagger()))


@over(*itertools.product(["tokens", "mask"], [0, 3], [False, True]))
def case_a_mean_over_nothing_adds_nothing(name, place, scaled):
    data, rows = tagged(), torch.arange(12).split(UNEVEN)[place]
    data.tensors[2][rows], data.tensors[3][rows] = False, -100
    scaler = torch.amp.GradScaler(device().type) if scaled else None
    model = fit(windows(data), MAIN[name], to_device(tagger()), scaler=scaler, log=(log := []))
    assert_close(model, big_batch(whole(data), MAIN[name], tagger(), log=(big_log := [])))
    assert log[0] == pytest.approx((big_log[0][0], int(data[:12][2].sum())))


@over(*CLAMPED)
def case_a_clamped_count_of_nothing_adds_nothing(name):
    data = few_tokens()
    model = fit(windows(data), CLAMPED[name], to_device(tagger()))
    assert_close(model, big_batch(whole(data), CLAMPED[name], tagger()))


def case_two_denominators_are_refused_before_any_update():
    model = to_device(tagger())
    with pytest.raises(AccumulationError, match="out of proportion"):
        fit(windows(tagged()), two_denominators, model)
    assert_close(model, tagger())
