"""All that our backward writes is on the window's scale. What it cannot reach raises."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    joined,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    train_on,
)

BATCHES = make_batches(15)
OUTSIDE = r"accumulate\(\[model, parameter\]"

# Tensors outside `model`


def train_with_a_factor(factor, first_window, owner, *, steps=3, listed=False):
    """The loss is multiplied by `factor` on one batch of each window, from `first_window` on."""
    model, loader = make_model(), wrap(BATCHES, steps)
    own = sgd([factor])
    optimizer = sgd(model if "own" in owner else [*model.parameters(), factor])
    for batch in loader:
        is_used = loader.state.global_step + 1 >= first_window and not loader.state.micro_step
        with accumulate([model, factor] if listed else model, loader) as micro:
            micro.backward(sample_loss(model, batch) * (factor if is_used else 1))
            if owner != "shared, by hand":
                micro.step(optimizer)
            if owner == "own, by micro.step" and factor.grad is not None:
                micro.step(own)
        if micro.sync_gradients and owner in ("own", "shared, by hand"):
            stepped = own if owner == "own" else optimizer
            stepped.step(), stepped.zero_grad()


def one():
    return torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
@pytest.mark.parametrize("owner", ["shared", "shared, by hand", "own", "own, by micro.step"])
@pytest.mark.parametrize("first_window", [1, 2, 3, 5])
def test_a_step_on_an_outside_tensor_raises_before_it_moves(first_window, owner, kind):
    with pytest.raises(AccumulationError, match=OUTSIDE):
        train_with_a_factor(factor := kind(one()), first_window, owner)
    assert factor == 1
    train_with_a_factor(factor := kind(one()), first_window, owner, listed=True)
    assert factor < 1


def test_an_outside_parameter_that_is_updated_with_no_hook_raises_at_the_next_window():
    model, factor, loader = make_model(), nn.Parameter(one()), wrap(BATCHES, 3)
    with pytest.raises(AccumulationError, match=OUTSIDE):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch) * factor)
            for param in (*model.parameters(), factor) if micro.sync_gradients else ():
                param.detach().sub_(0.1 * param.grad)
                param.grad = None
    assert loader.state.global_step == 1


def test_in_windows_of_one_batch_an_outside_tensor_is_right_by_itself():
    train_with_a_factor(outside := nn.Parameter(one()), 1, "own", steps=1)
    train_with_a_factor(listed := nn.Parameter(one()), 1, "own", steps=1, listed=True)
    assert outside == listed < 1


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_critic_whose_stray_gradient_is_cleared_is_not_accused(set_to_none):
    def run(windows, generator_step):
        critic = nn.Linear(1, 1).double()
        nn.init.ones_(critic.weight), nn.init.zeros_(critic.bias)
        model, own = make_model(), sgd(critic)
        optimizer = sgd(model)
        for batch in windows:
            if generator_step(model, optimizer, critic(model(batch[0])).square().mean()):
                own.zero_grad(set_to_none)
                critic(torch.ones(1).double()).square().sum().backward()
                own.step()
        return [*model.parameters(), *critic.parameters()]

    def split(model, optimizer, loss):
        with accumulate(model, loader) as micro:
            micro.backward(loss)
            return micro.step(optimizer)

    def plain(model, optimizer, loss):
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        return True

    loader = wrap(BATCHES, 3)
    assert_same(run(loader, split), run(map(joined, chunked(BATCHES, 3)), plain))


# Gradients that leave `.grad`, or are handed on


def run_block(body, steps=3, size=2):
    model, loader = make_model(), wrap(make_batches(6, size), steps)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            body(micro, model, batch)
            micro.step(optimizer)
    return model


def test_gradients_that_a_hook_parks_elsewhere_raise():
    def park(param):
        parked[param], param.grad = parked.get(param, 0) + param.grad, None

    def body(micro, model, batch):
        for param in model.parameters() if not parked else ():
            param.register_post_accumulate_grad_hook(park)
        micro.backward(sample_loss(model, batch))
        for param, total in parked.items() if micro.sync_gradients else ():
            param.grad = total

    parked = {}
    with pytest.raises(AccumulationError, match=r"Leave gradients in \.grad"):
        run_block(body)


@pytest.mark.parametrize(
    ("how", "remedy"), [("relayed", "weighted twice"), ("bare", "after the closing backward")]
)
def test_a_gradient_that_is_handed_on_from_detached_activations_raises(how, remedy):
    def body(micro, model, batch):
        hidden = model[:2](batch[0])
        cut = hidden.detach().requires_grad_()
        if how == "relayed":
            micro.backward(model[2](cut).square().mean())
            micro.backward((hidden * cut.grad).sum())
        else:
            micro.backward_in_chunks(lambda rows: model[2](rows).square().mean(), cut, 3)
            hidden.backward(cut.grad)

    with pytest.raises(AccumulationError, match=remedy):
        run_block(body, steps=3 if how == "relayed" else 1, size=8)


@pytest.mark.parametrize("first_window", [1, 2])
@pytest.mark.parametrize("size", [2, 3])
def test_slices_of_a_batch_with_a_weight_each_raise(size, first_window):
    def body(micro, model, batch):
        rows = size if next(places) // 3 + 1 >= first_window else 8
        for part in zip(*(field.split(rows) for field in batch), strict=True):
            micro.backward(sample_loss(model, part), weight=len(part[0]))

    places = itertools.count()
    with pytest.raises(AccumulationError, match="backward_in_chunks"):
        run_block(body, size=8)


def test_two_losses_whose_weights_happen_to_add_up_to_a_later_batch_are_no_slices():
    def body(micro, model, batch):
        weight = 4 if next(places) else 5
        for _ in range(2):
            micro.backward(sample_loss(model, batch) / 2, weight)

    places = itertools.count()
    assert_same(run_block(body, steps=1, size=8), big_batch(chunked(make_batches(6, 8), 1)))


def test_a_weight_that_requires_grad_is_refused():
    def body(micro, model, batch):
        micro.backward(sample_loss(model, batch), sample_loss(model, batch))

    with pytest.raises(ValueError, match=r"weight.detach\(\)"):
        run_block(body)


# Clipping and unscaling


@pytest.mark.parametrize("edit", ["clip", "unscale and clip", "mask"])
def test_clipping_scaled_gradients_raises(edit):
    model, loader, scaler = make_model(), wrap(BATCHES, 3), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    with (
        pytest.raises(AccumulationError, match="micro.unscale") if edit == "clip" else nullcontext()
    ):
        for batch in loader:
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(sample_loss(model, batch))
                if edit == "unscale and clip":
                    micro.unscale(optimizer)
                if micro.sync_gradients and edit == "mask":
                    model[0].weight.grad.mul_(1)
                elif micro.sync_gradients:
                    nn.utils.clip_grad_norm_(model.parameters(), 10)
                micro.step(optimizer)
    assert_same(model, big_batch([] if edit == "clip" else chunked(BATCHES, 3)))


def test_a_gradient_of_zeros_may_be_clipped_by_hand():
    def body(micro, model, batch):
        micro.backward(sample_loss(model, batch) * 0)
        if micro.sync_gradients:
            nn.utils.clip_grad_norm_(model.parameters(), 1)

    assert_same(run_block(body), make_model())


@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
def test_an_inner_optimizer_that_clipping_cannot_reach_raises(max_grad_norm):
    class Combined(torch.optim.SGD):
        def step(self):
            super().step(), inner.step()

    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer, inner = Combined(model[0].parameters(), 0.1, 0.5), sgd(model[2])
    told = pytest.raises(AccumulationError, match=r"micro.step\(\[first, second\]")
    with told if max_grad_norm else nullcontext():
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer, max_grad_norm=max_grad_norm)
    if not max_grad_norm:
        assert_same(model, big_batch(chunked(BATCHES, 3)))


def test_two_threads_may_each_train_a_model():
    def run(model):
        loader, optimizer = wrap(BATCHES * 4, 3), sgd(model)
        for batch in loader:
            train_on(model, loader, batch, optimizer)
        return model

    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(run, [make_model(), make_model()]))
    for model in models:
        assert_same(model, big_batch(chunked(BATCHES * 4, 3)))
