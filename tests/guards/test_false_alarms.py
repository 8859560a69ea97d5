"""Loops that are right stay quiet, and exact."""

import copy
import io
import itertools
import pickle

import pytest
import torch

from accumctx import accumulate, check, wrap
from tests.support.meddling import BATCHES, STYLES, WINDOW, bare_backward, batches_for, loop
from tests.support.models import deep
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)
from tests.support.tables import by_name


def swap_in_an_average(model, optimizer, batch):
    weights = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: weight + 1 for name, weight in weights.items()})
    with torch.no_grad():
        sample_loss(model.eval(), batch)
    model.train().load_state_dict(weights)


def log_gradients(model, optimizer, batch):
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    torch.save([grads, copy.deepcopy(grads), [g.norm().item() for g in grads]], io.BytesIO())


HARMLESS = {
    "swap in an average": swap_in_an_average,
    "log gradients": log_gradients,
    "autograd.grad": lambda m, o, b: torch.autograd.grad(sample_loss(m, b), list(m.parameters())),
    "train a pickled copy": lambda m, o, b: sample_loss(
        pickle.loads(pickle.dumps((m, o)))[0], b
    ).backward(),
    "train a deep copy": lambda m, o, b: sample_loss(copy.deepcopy(m), b).backward(),
    "AveragedModel": lambda m, o, b: torch.optim.swa_utils.AveragedModel(m).update_parameters(m),
    "set the same rate": lambda m, o, b: o.param_groups[0].update(lr=0.1),
    "clamp an unwatched weight": lambda m, o, b: m[2].bias.detach().clamp_(-9, 9),
    "clamp a watched weight": lambda m, o, b: m[5].bias.detach().clamp_(-9, 9),
}


def assert_quiet(habit, where, *, window, steps=4, **options):
    model = loop(habit, where, model=deep(), window=window, steps=steps, **options)
    assert_same(model, big_batch(chunked(batches_for(window, steps), steps), token_loss, deep()))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("where", ["before", "between"])
@by_name("harmless", HARMLESS)
@pytest.mark.slow
def test_harmless_habits_stay_quiet(harmless, where, style):
    assert_quiet(harmless, where, style=style, window=WINDOW)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("where", ["before", "first", "after"])
@pytest.mark.slow
def test_zero_grad_between_windows_is_quiet(where, set_to_none, style):
    def zero(model, optimizer, batch):
        optimizer.zero_grad(set_to_none)

    assert_quiet(zero, where, style=style, window=WINDOW, only=3 if where == "after" else 4)
    assert_quiet(zero, where, style=style, window=WINDOW, steps=1)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_or_unoptimised_backbone_is_quiet(frozen, style):
    wanted, model = make_model(), make_model()
    wanted[0].requires_grad_(False)
    model[0].requires_grad_(not frozen)
    loop(None, None, model=model, optimizer=sgd(model[2]), style=style)
    assert_same(model, big_batch(chunked(BATCHES, 4), token_loss, wanted))


def test_a_gradient_penalty_is_quiet():
    def penalised(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return sample_loss(model, batch) + slope.square().mean()

    batches = list(make_loader(7, 2))
    model, loader = make_model(), wrap(batches, 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(penalised(model, batch))
            micro.step(optimizer)
    assert_same(model, big_batch(chunked(batches, 2), penalised))


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_rates_that_move_once_a_window_are_quiet(steps):
    model, loader = make_model(), wrap(BATCHES * 2, steps)
    optimizer = sgd(model)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9)
    for batch in loader:
        train_on(model, loader, batch, optimizer)
        if loader.state.micro_step == 0:
            plateau.step(1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9 ** (16 // steps - 1))
    for batch in loader:
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + loader.state.global_step)
        train_on(model, loader, batch, optimizer)


def test_a_hand_stepped_loop_needs_no_zero_grad():
    model = make_model()
    bare_backward(model, None, BATCHES[0])
    loop(None, None, model=model, style="by hand")
    assert_same(model, big_batch(chunked(BATCHES, 4), token_loss))


def test_a_hand_stepped_loop_may_replace_the_closed_gradients():
    def replace(model, optimizer, batch):
        for param in model.parameters():
            param.grad = param.grad.clamp(-99, 99)

    assert_quiet(replace, "between", style="by hand", window=WINDOW, only=3)


@pytest.mark.parametrize("only", [1, 3])
def test_check_may_be_called_inside_a_block(only):
    def run_check(model, optimizer, batch):
        check(model, sample_loss, make_data(4), 2)

    assert_quiet(run_check, "between", window=WINDOW, only=only)


@pytest.mark.parametrize("style", ["micro", "by hand"])
def test_weights_that_come_back_rounded_have_not_been_stepped(style):
    @torch.no_grad()
    def round_trip(model, optimizer, batch):  # what a schedule-free eval() and train() may leave
        for param in model.parameters():
            param.nextafter_(torch.ones_like(param))

    assert_quiet(round_trip, "after", style=style, window=WINDOW)


def test_a_new_loader_may_follow_one_whose_iterator_is_kept():
    model, first = make_model(), wrap(BATCHES, 4)
    optimizer, kept, second = sgd(model), iter(first), wrap(BATCHES, 4)
    train_on(model, first, next(kept), optimizer)
    optimizer.zero_grad()
    for batch in second:
        train_on(model, second, batch, optimizer)
    assert_same(model, big_batch(chunked(BATCHES, 4)))


def test_bf16_weights_that_are_renormalised_on_each_batch_have_not_been_stepped():
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(16, 64).bfloat16(), wrap(torch.randn(32, 2, 16).bfloat16(), 4)
    optimizer = sgd(model)
    for batch in loader:
        with torch.no_grad():
            model.weight.copy_(torch.nn.functional.normalize(model.weight))
        with accumulate(model, loader) as micro:
            micro.backward(model(batch).square().mean())
        if micro.sync_gradients:
            optimizer.step()
    assert loader.state.global_step == 8


def test_a_batch_that_cannot_be_looked_into_trains_with_a_weight():
    class Sealed(dict):
        def keys(self):
            raise OSError("closed")

        values = items = keys

    model, loader = make_model(), wrap([Sealed(enumerate(batch)) for batch in BATCHES], 4)
    optimizer = sgd(model)
    for batch in loader:
        train_on(model, loader, batch, optimizer, tokens=True)
    assert_same(model, big_batch(chunked(BATCHES, 4), token_loss))


def test_two_loaders_may_take_turns_with_one_schedule():
    model, loaders = make_model(), (wrap(BATCHES, 2), wrap(BATCHES, 2))
    scheduler, batches = decay(optimizer := sgd(model)), list(map(iter, loaders))
    for turn in range(8):
        for batch in itertools.islice(batches[turn % 2], 2):
            with accumulate(model, loaders[turn % 2]) as micro:
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer, scheduler)
    windows = [window for window in chunked(BATCHES, 2) for _ in loaders]
    assert_same(model, big_batch(windows, schedule=decay))
