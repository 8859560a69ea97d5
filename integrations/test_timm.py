"""timm's schedulers keep no count of their own: each call is told the epoch or the update."""

import pytest

from accumctx import accumulate, wrap
from integrations.support import part_of_timm
from tests.support.oracle import assert_same, make_loader, make_model, sample_loss, sgd


@pytest.fixture(scope="module")
def schedulers():
    with part_of_timm("scheduler") as module:
        yield module


def cosine(schedulers, optimizer, updates):
    return schedulers.CosineLRScheduler(
        optimizer, t_initial=updates, warmup_t=2, warmup_lr_init=0.01, t_in_epochs=False
    )


def test_step_update_with_the_global_step(schedulers):
    wanted, updates = make_model(), 0
    optimizer = sgd(wanted)
    scheduler = cosine(schedulers, optimizer, 6)
    for _ in range(2):
        for batch in make_loader(22, 8):
            sample_loss(wanted, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            updates += 1
            scheduler.step_update(updates)

    model, train = make_model(), wrap(make_loader(22, 4), 2)
    optimizer = sgd(model)
    scheduler = cosine(schedulers, optimizer, train.total_steps(2))
    for _ in range(2):
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer)
            scheduler.step_update(train.state.global_step)
    assert_same(model, wanted)


def test_micro_step_refuses_one_before_anything_moves(schedulers):
    model, train = make_model(), wrap(make_loader(8, 4), 2)
    optimizer = sgd(model)
    scheduler = cosine(schedulers, optimizer, 6)
    with pytest.raises(TypeError, match=r"step_update\(train.state.global_step\)"):
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer, scheduler)
    assert_same(model, make_model())
