"""Blocks and micro-batches that are used wrongly raise, with the remedy."""

import pytest
import torch

from accumctx import AccumulationError, accumulate, wrap
from tests.support.meddling import (
    BATCHES,
)
from tests.support.oracle import (
    assert_same,
    big_batch,
    make_model,
    sample_loss,
    sgd,
    train,
    train_on,
)
from tests.support.tables import by_name


@pytest.mark.parametrize("steps", [1, 2])
def test_two_loaders_may_not_share_a_window(steps):
    model, first, second = make_model(), wrap(BATCHES, steps), wrap(BATCHES, steps)
    with pytest.raises(AccumulationError, match=r"train.loader = zip\(a, b\)"):
        for batch, other in zip(first, second, strict=True):
            with accumulate(model, first) as micro:
                micro.backward(sample_loss(model, batch))
            train_on(model, second, other, sgd(model))
    assert_same(model, make_model())


@pytest.mark.parametrize("by_hand", [False, True])
def test_two_loaders_may_take_turns_with_whole_windows(by_hand):
    model, loaders = make_model(), [wrap(BATCHES[:4], 2), wrap(BATCHES[4:], 2)]
    optimizer, iterators = sgd(model), list(map(iter, loaders))
    for turn in (0, 0, 1, 1, 0, 0, 1, 1):
        batch = next(iterators[turn])
        with accumulate(model, loaders[turn]) as micro:
            micro.backward(sample_loss(model, batch))
            if not by_hand:
                micro.step(optimizer)
            elif micro.sync_gradients:
                optimizer.step()
    assert_same(model, big_batch([BATCHES[n : n + 2] for n in (0, 4, 2, 6)]))


def test_a_second_block_for_one_model_never_makes_a_second_update():
    model, loader = make_model(), wrap(BATCHES[:1], 4)
    optimizer = sgd(model)
    for batch in loader:
        train_on(model, loader, batch, optimizer)
        for again, remedy in [(model, "a new batch"), ([model], "a new batch"), (model[0], "a, b")]:
            with pytest.raises(AccumulationError, match=remedy), accumulate(again, loader):
                pass
    assert loader.state.global_step == 1
    assert_same(model, big_batch([BATCHES[:1]]))


def test_blocks_in_the_wrong_place():
    model, loader = make_model(), wrap(BATCHES, 4)
    with pytest.raises(AccumulationError, match=r"loader = wrap\(loader, steps\)"):
        accumulate(model, BATCHES)
    for run_first in (list, train):
        run_first(loader)
        with pytest.raises(AccumulationError, match="inside `for batch in loader:`"):
            train_on(model, loader, BATCHES[0], sgd(model))


def test_a_micro_batch_used_too_late():
    model, loader = make_model(), wrap(BATCHES, 4)
    batches = iter(loader)
    loss = sample_loss(model, next(batches))
    with accumulate(model, loader) as micro:
        pass
    with pytest.raises(AccumulationError, match="Move it inside"):
        micro.backward(loss)
    next(batches)
    for call in (lambda: micro.backward(loss), lambda: micro.step(sgd(model))):
        with pytest.raises(AccumulationError, match="before taking the next batch"):
            call()


def test_an_optimizer_of_another_model_raises():
    loader = wrap(BATCHES)
    with pytest.raises(AccumulationError, match="from this model's parameters"):
        for batch in loader:
            train_on(make_model(), loader, batch, sgd(make_model()))


@by_name(
    ("first", "second", "remedy"),
    {
        "weight comes": ({}, {"weight": 2}, "weight= for every micro-batch or for none"),
        "weight goes": ({"weight": 2}, {}, "weight= for every micro-batch or for none"),
        "reduction changes": ({}, {"reduction": "sum"}, "the same reduction="),
    },
)
def test_one_window_is_weighed_one_way(first, second, remedy):
    model, loader = make_model(), wrap(BATCHES[:2], 2)
    for batch in loader:
        with accumulate(model, loader) as micro:
            if micro.sync_gradients:
                with pytest.raises(AccumulationError, match=remedy):
                    micro.backward(sample_loss(model, batch), **second)
            micro.backward(sample_loss(model, batch), **first)
            micro.step(sgd(model))
    assert_same(model, big_batch([BATCHES[:2]]))


def test_further_losses_share_the_weight_and_come_before_the_step():
    model, loader = make_model(), wrap(BATCHES[:1])
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), 5)
            with pytest.raises(AccumulationError, match="leave it out of the later calls"):
                micro.backward(sample_loss(model, batch), 6)
            micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
            with pytest.raises(AccumulationError, match="for every loss before"):
                micro.backward(sample_loss(model, batch))
    assert_same(model, big_batch([BATCHES[:1]], lambda *a: 2 * sample_loss(*a)))


def test_options_may_not_change_in_mid_window():
    model, loader = make_model(), wrap(BATCHES, 2)
    with pytest.raises(AccumulationError, match="the same scaler= to every block"):
        for batch in loader:
            train_on(model, loader, batch, sgd(model), scaler=torch.amp.GradScaler("cpu"))


def test_a_loss_that_is_scaled_already_raises():
    model, loader, scaler = make_model(), wrap(BATCHES[:1]), torch.amp.GradScaler("cpu")
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            with pytest.raises(AccumulationError, match="Pass the plain loss"):
                micro.backward(scaler.scale(sample_loss(model, batch)))
            micro.backward(sample_loss(model, batch) * torch.tensor(1.0))
            micro.step(sgd(model))
    assert_same(model, big_batch([BATCHES[:1]]))


@by_name(
    "use",
    {
        "backward": lambda micro, model: micro.backward(sample_loss(model, BATCHES[0])),
        "backward_in_chunks": lambda micro, model: micro.backward_in_chunks(model, BATCHES[0], 1),
        "step": lambda micro, model: micro.step(sgd(model)),
        "sync_gradients": lambda micro, model: micro.sync_gradients,
        "window_loss": lambda micro, model: micro.window_loss,
    },
)
def test_a_block_that_was_not_entered_names_with(use):
    model, loader = make_model(), wrap(BATCHES)
    with pytest.raises(AccumulationError, match="`with accumulate"):
        for _ in loader:
            use(accumulate(model, loader), model)


@pytest.mark.parametrize("name", ["steps", "tail"])
def test_a_setting_of_wrap_cannot_be_set_later(name):
    with pytest.raises(AttributeError, match="steps=lambda"):
        setattr(wrap(BATCHES, 4), name, 2)
