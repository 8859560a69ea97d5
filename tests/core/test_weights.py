"""How a window's losses are weighed, in the gradient and in the logged loss."""

import pytest
import torch

from accumctx import accumulate, wrap
from tests.support.meddling import BATCHES
from tests.support.models import normed
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    errors,
    make_batches,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)


def test_logged_loss_is_the_weighted_mean_and_losses_are_untouched():
    model, loader = torch.nn.Linear(1, 1), wrap([1.0, 3.0], 2)
    losses, so_far = [], []
    for value in loader:
        with accumulate(model, loader) as micro:
            losses.append(model.bias.sum() * 0 + value)
            micro.backward(losses[-1], weight=value)
        so_far.append((micro.window_loss, micro.window_weight))
    assert [loss.item() for loss in losses] == [1, 3]
    assert [(loss.item(), weight) for loss, weight in so_far] == [(1, 1), (2.5, 4)]
    assert not micro.window_loss.requires_grad


@pytest.mark.parametrize("weights", [(1, 9), (1e-9, 1e9, 1), (1e9, 1, 1e-9), (0.25, 0, 3, 0)])
def test_closing_grad_is_the_weighted_mean(weights):
    batches = make_batches(len(weights))
    model, wanted, loader = make_model(), make_model(), wrap(batches, len(weights))
    for batch, weight in zip(loader, weights, strict=True):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight)
        (sample_loss(wanted, batch) * weight / sum(weights)).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in wanted.parameters()])


def test_sum_losses():
    batches, log = list(make_loader(11, 2)), []
    wanted = big_batch(chunked(batches, 4), lambda *a: errors(*a).sum() / 50, log=log)
    model, loader = make_model(), wrap(batches, 4)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(errors(model, batch).sum() / 50, reduction="sum")
            micro.step(optimizer)
    assert_same(model, wanted)
    assert (micro.window_loss.item(), micro.window_weight) == (pytest.approx(log[-1][0]), 3)


@pytest.mark.parametrize("empty", [{0}, {1}, {2}, {0, 2}, {0, 1, 2}])
def test_zero_weight_contributes_nothing_even_from_nan(empty):
    batches, log = make_batches(6), []
    for place in empty:
        batches[place][0].fill_(torch.nan)
        batches[place][2].fill_(False)
    windows = [[b for b in window if b[2].any()] for window in chunked(batches, 3)]
    wanted = big_batch(filter(None, windows), token_loss, schedule=decay, log=log)
    model, loader = make_model(), wrap(batches, 3)
    optimizer = sgd(model)
    scheduler = decay(optimizer)
    micros = [train_on(model, loader, b, optimizer, scheduler, tokens=True) for b in loader]
    assert_same(model, wanted)
    assert micros[2].updated == (len(empty) < 3)
    assert micros[2].window_loss.item() == pytest.approx(log[0][0] if len(empty) < 3 else 0)
    assert loader.state.global_step == 2


def test_weight_zero_may_stand_among_omitted_weights():
    batches = make_batches(3)
    model, loader = make_model(), wrap(batches, 3)
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight=0 if place == 1 else None)
            micro.step(optimizer)
    assert_same(model, big_batch([batches[::2]]))


def test_a_zero_weight_batch_leaves_running_statistics_alone():
    poisoned = [BATCHES[0][0] * torch.nan, BATCHES[0][1], BATCHES[0][2] & False]
    model = train(wrap([BATCHES[0], poisoned, BATCHES[1]]), model=normed(), tokens=True)
    wanted = big_batch(chunked(BATCHES[:2], 1), token_loss, normed())
    assert_same(model.state_dict().values(), list(wanted.state_dict().values()))
