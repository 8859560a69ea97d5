"""Mixed precision: GradScaler, autocast, skipped updates and fp32 sums."""

import pytest
import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    distance,
    joined,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)


def make_scaler(scale=1024.0, **options):
    return torch.amp.GradScaler("cpu", scale, **options)


def test_clipping_under_a_scaler():
    batches, log = make_batches(10), []
    wanted = big_batch(chunked(batches, 4), token_loss, clip=0.05, log=log)
    model, loader, scaler = make_model(), wrap(batches, 4), make_scaler(growth_interval=1)
    optimizer = sgd(model)
    micros = [
        train_on(model, loader, batch, optimizer, tokens=True, clip=0.05, scaler=scaler)
        for batch in loader
    ]
    norms = [micro.grad_norm.item() for micro in micros if micro.grad_norm is not None]
    assert norms == pytest.approx([norm for _, norm in log], rel=1e-10)
    assert scaler.get_scale() == 1024 * 2**3
    assert_same(model, wanted)


@pytest.mark.parametrize("finish", ["micro.step", "by hand", "scaler.unscale_"])
def test_unscale_then_clip_by_value(finish):
    batches, wanted = make_batches(8), make_model()
    plain = sgd(wanted)
    for window in chunked(batches, 4):
        sample_loss(wanted, joined(window)).backward()
        nn.utils.clip_grad_value_(wanted.parameters(), 0.01)
        plain.step()
        plain.zero_grad()
    model, loader, scaler = make_model(), wrap(batches, 4), make_scaler(growth_interval=1)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            if finish == "scaler.unscale_" and micro.sync_gradients:
                scaler.unscale_(optimizer)
            micro.unscale(optimizer)
            micro.unscale(optimizer)
            if micro.sync_gradients:
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
                if finish == "by hand":
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    micro.step(optimizer)
    assert_same(model, wanted)
    assert scaler.get_scale() == 4096


@pytest.mark.parametrize("guard", ["scaler", "skip_nonfinite"])
def test_an_overflow_in_one_optimizer_moves_nothing(guard):
    batches = make_batches(6)
    model, loader = make_model(), wrap(batches, 2)
    scaler = make_scaler() if guard == "scaler" else None
    optimizers, moved = [sgd(model[0]), sgd(model[2])], []
    schedulers = list(map(decay, optimizers))
    for place, batch in enumerate(loader):
        with accumulate(model, loader, scaler=scaler) as micro:
            loss = sample_loss(model, batch)
            micro.backward(loss + model[2].bias.sum() * torch.inf if place == 2 else loss)
            moved.append(micro.step(optimizers, schedulers, skip_nonfinite=scaler is None))
        assert micro.updated == moved[-1]
    assert moved == [False, True, False, False, False, True]
    assert loader.state.global_step == 3
    assert scaler is None or scaler.get_scale() == 512
    assert_same(model, big_batch([batches[:2], batches[4:]], schedule=decay))


@pytest.mark.parametrize("inside", [False, True])
def test_optimizers_stepped_in_turn_see_the_same_scale(inside):
    batches = make_batches(4)
    model, loader, scaler = make_model(), wrap(batches, 2), make_scaler(growth_interval=1)
    first, second = sgd(model[0]), sgd(model[2])
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            if inside:
                micro.step(first), micro.step(second)
        if not inside:
            micro.step(first), micro.step(second)
    assert_same(model, big_batch(chunked(batches, 2)))
    assert scaler.get_scale() == 4096


def test_another_loader_may_update_the_scaler_between_closing_and_stepping():
    batches, scaler = make_batches(4), make_scaler(growth_interval=1)
    models, loaders = (make_model(), make_model()), (wrap(batches, 2), wrap(batches, 2))
    optimizers = list(map(sgd, models))
    for batch, _ in zip(*loaders, strict=True):
        with accumulate(models[0], loaders[0], scaler=scaler) as micro:
            micro.backward(sample_loss(models[0], batch))
            train_on(models[1], loaders[1], batch, optimizers[1], scaler=scaler)
            micro.step(optimizers[0])
    assert_same(models[0], big_batch(chunked(batches, 2)))


def test_an_interrupt_after_unscale_leaves_the_scaler_sound():
    batches = make_batches(4)
    model, loader, scaler = make_model(), wrap(batches, 2), make_scaler()
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        try:
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(sample_loss(model, batch))
                micro.unscale(optimizer)
                if place == 1:
                    raise KeyboardInterrupt
                micro.step(optimizer)
        except KeyboardInterrupt:
            pass
    assert_same(model, big_batch([batches[2:]]))


@pytest.mark.parametrize("sizes", [(1, 100_000), (100_000, 1), (1, 100_000, 1), (1, 1, 100_000)])
def test_wildly_uneven_weights_skip_no_more_updates_than_the_big_batch(sizes):
    x, y = torch.randn(sum(sizes), 4), torch.randn(sum(sizes), 1)
    x[0], y[0] = 2, 4  # alone, at half the scale, its gradient would overflow fp16

    def updates(batches):
        torch.manual_seed(1)
        model, loader, scaler = nn.Linear(4, 1), wrap(batches, len(batches)), make_scaler(2.0**15)
        optimizer, moved = sgd(model, 0.01), 0
        for _ in range(3):
            for inputs, targets in loader:
                with accumulate(model, loader, scaler=scaler) as micro:
                    with torch.autocast("cpu", torch.float16):
                        outputs = model(inputs)
                    micro.backward((outputs.float() - targets).square().mean())
                    moved += micro.step(optimizer)
        return moved, model

    torch.manual_seed(1)
    wanted, scaler = nn.Linear(4, 1), make_scaler(2.0**15)
    optimizer = sgd(wanted, 0.01)
    for _ in range(3):
        with torch.autocast("cpu", torch.float16):
            outputs = wanted(x)
        scaler.scale((outputs.float() - y).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**15  # the big batch skips none

    moved, model = updates(list(zip(x.split(sizes), y.split(sizes), strict=True)))
    assert moved == 3
    assert distance(model, wanted) < 1e-3  # fp16's own rounding
