"""What goes wrong, or slowly, only off the CPU."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy

from accumctx import AccumulationError, accumulate, wrap
from tests.support.devices import (
    DEVICE_ONLY,
    assert_close,
    device,
    host_waits,
    launched_kernels,
    on_ranks,
    to_device,
)
from tests.support.launch import over
from tests.support.models import Fused
from tests.support.oracle import big_batch, make_batches, make_model, sample_loss, train
from tests.support.ranks import mine, shards, windows_of
from tests.support.sharding import sharded


@over(
    ("fused", "first"), ("foreach", "first"), ("fused", "before step"), ("foreach", "before step")
)
def case_zeroing_that_counts_as_no_write_raises(kind, where):
    model, loader = to_device(make_model()), wrap(to_device(make_batches(8)), 8)
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    with host_waits() as waits, pytest.raises(AccumulationError, match=r"Remove the zero_grad"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                if where == "first":
                    optimizer.zero_grad(set_to_none=False)
                micro.backward(sample_loss(model, batch))
                if where == "before step" and micro.sync_gradients:
                    optimizer.zero_grad(set_to_none=False)
                micro.step(optimizer)
    assert len(waits) <= 8, waits  # with one for each gradient, to be sure before it raises
    assert_close(model, make_model())


def case_ragged_labels_on_the_device_refuse_a_loss_that_cannot_be_read():
    labels = [torch.tensor([[1, -100 * (n > 1)]] * 2) for n in range(4)]
    batches = [(*batch, label) for batch, label in zip(make_batches(4), labels, strict=True)]
    batches[2][3][0] = 1
    model, loader = to_device(make_model()), wrap(to_device(batches), 4)
    with pytest.raises(AccumulationError, match="labels of -100"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(Fused.apply(sample_loss(model, batch)))


def case_statistics_are_saved_in_a_few_calls():
    model = to_device(nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(53))))
    for _ in (loader := wrap(range(1))):
        with launched_kernels() as kernels, accumulate(model, loader):
            pass
    assert 0 < len(kernels) <= 2, kernels


def case_bf16_gradients_are_clipped_by_a_factor_of_their_own_dtype():
    factors, multiply = [], torch._foreach_mul_

    def spy(tensors, factor):
        factors.append((tensors[0].dtype, factor.dtype, len(tensors)))
        return multiply(tensors, factor)

    model = make_model().bfloat16().to(device())
    batches = [[field.bfloat16().to(device()) for field in batch] for batch in make_batches(1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_foreach_mul_", spy)
        train(wrap(batches), model=model, clip=0.01)
    assert factors[0] == (torch.bfloat16, torch.bfloat16, 4), factors


@on_ranks(DEVICE_ONLY)
def case_offloaded_shards_are_clipped():
    hands, mesh = shards(4, 3), init_device_mesh(device().type, (2,))
    model = sharded(
        mesh, to_device(make_model()), offload_policy=CPUOffloadPolicy(pin_memory=False)
    )
    train(wrap(to_device(mine(hands)), 2), model=model, clip=0.1)
    shards_on_device = [param.detach().to(device()) for param in model.parameters()]
    assert_close(shards_on_device, big_batch(windows_of(hands, 2), clip=0.1))
