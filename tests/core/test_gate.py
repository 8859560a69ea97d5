"""Loops that keep their own `optimizer.step()`."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)

BATCHES = make_batches(7)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize(
    "order",
    ["z[fbos]", "[zfbos]", "[fzbos]", "[fbzos]", "[fbosz]", "[fbos]z", "[fb]osz", "[fb]zoos"],
)
def test_zero_grad_and_step_may_stand_anywhere(order, set_to_none, scaled):
    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer = sgd(model)
    optimizer, scheduler = loader.gate(optimizer, decay(optimizer), max_grad_norm=0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled)
    calls = {
        "z": lambda: optimizer.zero_grad(set_to_none),
        "o": optimizer.step,
        "s": scheduler.step,
    }
    before, inside, after = order.replace("]", "[").split("[")
    for batch in loader:
        [calls[letter]() for letter in before]
        with accumulate(model, loader, scaler=scaler) as micro:
            for letter in inside:
                if letter == "f":
                    loss = token_loss(model, batch)
                elif letter == "b":
                    micro.backward(loss, batch[2].sum())
                else:
                    calls[letter]()
        [calls[letter]() for letter in after]
        assert micro.updated == micro.sync_gradients
    optimizer.step()  # a flush after the loop finds nothing to do
    assert_same(model, big_batch(chunked(BATCHES, 3), token_loss, clip=0.1, schedule=decay))


def gated_pass(model, loader, optimizer):
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            optimizer.step()


def test_a_per_epoch_scheduler_moves_once_for_each_pass_with_an_update():
    model, loader = make_model(), wrap(BATCHES[:2], 4, tail="carry")
    optimizer = sgd(model)
    optimizer, scheduler = loader.gate(optimizer, lr_scheduler.ReduceLROnPlateau(optimizer))
    for _ in range(4):
        gated_pass(model, loader, optimizer)
        scheduler.step(1.0)
    assert scheduler.last_epoch == 2


def test_a_scheduler_may_be_built_on_the_gated_optimizer():
    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer = loader.gate(sgd(model))
    scheduler = decay(optimizer)
    gated_pass(model, loader, optimizer)
    scheduler.step()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.09)
    assert_same(model, big_batch(chunked(BATCHES, 3)))


def test_gated_objects_save_load_and_copy_as_the_plain_ones():
    model, loader = make_model(), wrap(BATCHES, 3)
    plain = sgd(model)
    optimizer, scheduler = loader.gate(plain, plain_scheduler := decay(plain))
    gated_pass(model, loader, optimizer)
    assert repr(optimizer.state_dict()) == repr(plain.state_dict())
    assert scheduler.state_dict() == plain_scheduler.state_dict()
    state = copy.deepcopy(plain.state_dict())
    state["param_groups"][0]["lr"] = 7
    optimizer.load_state_dict(state)
    assert optimizer.param_groups is plain.param_groups and plain.param_groups[0]["lr"] == 7
    assert (
        type(pickle.loads(pickle.dumps(optimizer))) is type(copy.deepcopy(optimizer)) is type(plain)
    )


@pytest.mark.parametrize("own_loader_is_training", [False, True])
def test_a_gated_optimizer_refuses_another_loader(own_loader_is_training):
    model, other_model, own, other = make_model(), make_model(), wrap(BATCHES, 3), wrap(BATCHES, 2)
    optimizer, batches = own.gate(sgd(model)), iter(own)
    if own_loader_is_training:
        train_on(other_model, own, next(batches), sgd(other_model))
    with pytest.raises(AccumulationError, match="only with the loader that gated it"):
        gated_pass(model, other, optimizer)
    with pytest.raises(AccumulationError, match="the loader that gated it"):
        for batch in (third := wrap(BATCHES)):
            train_on(make_model(), third, batch, optimizer)
    assert_same(model, make_model())


def test_a_gated_optimizer_refuses_scaler_step_and_closures():
    model, loader, scaler = make_model(), wrap(BATCHES), torch.amp.GradScaler("cpu")
    optimizer = loader.gate(sgd(model))
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            with pytest.raises(AccumulationError, match="scaler=scaler"):
                scaler.step(optimizer)
            with pytest.raises(AccumulationError, match="with no argument"):
                optimizer.step(lambda: 0.0)
            optimizer.step()
    assert_same(model, big_batch(chunked(BATCHES, 1)))


def test_micro_step_keeps_a_gated_optimizers_settings():
    poisoned = [BATCHES[0][0] * torch.nan, *BATCHES[0][1:]]
    model, loader = make_model(), wrap([poisoned, *BATCHES])
    optimizer = loader.gate(sgd(model), max_grad_norm=0.01, skip_nonfinite=True)
    for batch in loader:
        micro = train_on(model, loader, batch, optimizer)
        with pytest.raises(ValueError, match="Give it in one place"):
            micro.step(optimizer, max_grad_norm=1.0)
    assert_same(model, big_batch(chunked(BATCHES, 1), clip=0.01))


def test_a_gated_scheduler_follows_the_plain_optimizer_too():
    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer = sgd(model)
    _, scheduler = loader.gate(optimizer, decay(optimizer))
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
        if micro.sync_gradients:
            optimizer.step()
        scheduler.step()
    assert_same(model, big_batch(chunked(BATCHES, 3), schedule=decay))


def test_an_optimizers_own_zero_grad_is_called():
    class Counting(torch.optim.SGD):
        calls = 0

        def zero_grad(self):
            self.calls += 1

    model, loader = make_model(), wrap(BATCHES, 3)
    gated_pass(model, loader, loader.gate(optimizer := Counting(model.parameters())))
    assert optimizer.calls == 3


def test_an_optimizer_wrapper_that_skips_the_base_constructor():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.step, self.zero_grad = (
                inner.param_groups,
                inner.step,
                inner.zero_grad,
            )

    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer = Lookahead(sgd(model))
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(BATCHES, 3)))


def test_a_scheduler_built_on_the_gate_may_be_given_to_micro_step():
    model, loader = make_model(), wrap(BATCHES, 2)
    scheduler = decay(optimizer := loader.gate(sgd(model)))
    for batch in loader:
        train_on(model, loader, batch, optimizer, scheduler)
    assert_same(model, big_batch(chunked(BATCHES, 2), schedule=decay))
