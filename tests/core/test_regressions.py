"""The five faults of other libraries that this one exists to rule out."""

import pytest
import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    flat,
    joined,
    make_batches,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)


@pytest.mark.parametrize("steps", [1, 2, 8])
@pytest.mark.parametrize("scaled", [False, True])
def test_loss_is_divided_once_before_backward_unscale_clip_step_scheduler_zero_grad(steps, scaled):
    log, events = [], []
    wanted = big_batch([make_loader(8, 8)], clip=0.01, schedule=decay, log=log)
    model, loader = make_model(), wrap(make_loader(8, 8 // steps), steps)

    def norm():
        return flat(p.grad for p in model.parameters()).norm().item()

    class Scheduler(torch.optim.lr_scheduler.ExponentialLR):
        def step(self):
            if self.last_epoch >= 0:
                events.append(("scheduler", norm()))
            super().step()

    optimizer = sgd(model)
    scheduler = Scheduler(optimizer, 0.9)
    optimizer.register_step_post_hook(lambda *_: events.append(("step", norm())))
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for batch in loader:
        micro = train_on(model, loader, batch, optimizer, scheduler, clip=0.01, scaler=scaler)

    clipped = pytest.approx(0.01, rel=1e-4)
    assert events == [("step", clipped), ("scheduler", clipped)]
    assert all(param.grad is None for param in model.parameters())
    assert micro.grad_norm.item() == pytest.approx(log[0][1], rel=1e-10)
    assert_same(model, wanted)


@pytest.mark.parametrize("autocast", [False, True])
def test_logged_losses_are_not_divided_with_two_losses_two_optimizers_and_autocast(autocast):
    def build():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(3, 3), make_model()]).double()
        return model, sgd(model[0]), sgd(model[1])

    def losses(model, batch):
        # Autocast leaves float64 alone, so the comparison stays exact.
        with torch.autocast("cpu", enabled=autocast):
            hidden = model[0](batch[0])
            return hidden.square().mean(), sample_loss(model[1], [hidden.detach(), batch[1]])

    batches = list(make_loader(7, 2))  # the last is short, so a mean of means would be wrong
    wanted, *optimizers = build()
    big = losses(wanted, joined(batches))
    sum(big).backward()
    for optimizer in optimizers:
        optimizer.step()

    model, first, second = build()
    loader = wrap(batches, 4)
    for batch in loader:
        with accumulate(model, loader) as micro:
            pair = losses(model, batch)
            micro.backward(pair[0], metrics={"first": pair[0]})
            micro.backward(pair[1], metrics={"second": pair[1]})
            micro.step(first)
            micro.step(second)

    logged = {name: mean.item() for name, mean in micro.window_metrics.items()}
    assert logged == pytest.approx({"first": big[0].item(), "second": big[1].item()}, rel=1e-10)
    assert micro.window_loss.item() == pytest.approx(sum(big).item(), rel=1e-10)
    assert loader.state.global_step == 1
    assert_same(model, wanted)


def test_global_step_counts_updates_not_micro_batches():
    model, loader = make_model(), wrap(make_batches(10), 4)
    optimizer, seen = sgd(model), []
    for batch in loader:
        train_on(model, loader, batch, optimizer)
        seen.append(loader.state.global_step)
    assert seen == [0, 0, 0, 1, 1, 1, 1, 2, 2, 3]


def test_batch_32_by_16_steps_and_64_by_8_give_one_curve():
    log = []
    wanted = big_batch(chunked(make_loader(1300, 512), 1), token_loss, schedule=decay, log=log)
    for batch_size, steps in [(32, 16), (64, 8)]:
        model, loader = make_model(), wrap(make_loader(1300, batch_size), steps)
        optimizer, curve = sgd(model), []
        scheduler = decay(optimizer)
        for batch in loader:
            micro = train_on(model, loader, batch, optimizer, scheduler, tokens=True)
            if micro.sync_gradients:
                curve.append(micro.window_loss.item())
        assert curve == pytest.approx([loss for loss, _ in log], rel=1e-10)
        assert_same(model, wanted)


def test_nested_evaluation_cannot_disturb_sync_or_scheduler_timing():
    batches = make_batches(7)
    model, loader, validation = make_model(), wrap(batches, 3), wrap(make_loader(5, 2), 2)
    optimizer = sgd(model)
    optimizer, scheduler = loader.gate(optimizer, decay(optimizer))
    syncs = []
    while True:
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for held_out in validation:
                    sample_loss(model, held_out)
            syncs.append(loader.state.sync_gradients)
        if loader.state.global_step >= 6:
            break
    assert syncs == [False, False, True, False, False, True, True] * 2
    assert scheduler.last_epoch == 6
    assert_same(model, big_batch(chunked(batches, 3) * 2, schedule=decay))
