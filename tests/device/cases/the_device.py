"""The device behaves as the other cases suppose, so that their passing means something."""

import io

import pytest
import torch
import torch.distributed as dist

from tests.support.devices import (
    DEVICE_ONLY,
    WITH_CPU,
    device,
    host_waits,
    needs_the_stand_in,
    no_float64,
    on_ranks,
)


def case_it_is_the_accelerator():
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == device().type
    assert torch.get_device_module() is torch.get_device_module(device())


def case_it_refuses_mixed_devices():
    ones = torch.ones(2, device=device())
    assert (ones + torch.tensor(1.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)


def case_it_has_a_generator_of_its_own():
    module, hosts = torch.get_device_module(device()), torch.get_rng_state()
    state = module.get_rng_state()
    with torch.random.fork_rng([0], device_type=device().type):
        first = torch.rand(3, device=device())
    assert torch.equal(first, torch.rand(3, device=device()))
    assert not torch.equal(first, torch.rand(3, device=device()))
    module.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device=device()))
    assert torch.equal(hosts, torch.get_rng_state())


def case_its_tensors_are_saved_and_loaded():
    torch.save(torch.arange(3, device=device()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device, loaded.tolist()) == (device(), [0, 1, 2])


def case_reads_and_blocking_copies_are_waits():
    ones = torch.ones(2, device=device())
    with host_waits() as waits:
        (ones * 2).sum()
        torch.ones(2).to(device(), non_blocking=True)
        assert waits == []
        ones.sum().item()
        ones.tolist()
        torch.tensor([1.0], device=device())
    assert len(waits) == 3, waits


def case_float64_can_be_taken_away():
    needs_the_stand_in()
    with no_float64(), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=device()).double()


@on_ranks(DEVICE_ONLY)
def case_a_group_refuses_cpu_tensors():
    dist.all_reduce(ones := torch.ones(2, device=device()))
    assert ones.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(2))


@on_ranks(WITH_CPU)
def case_a_group_takes_both_kinds_of_tensor():
    for ones in torch.ones(2, device=device()), torch.ones(2):
        dist.all_reduce(ones)
        assert ones.tolist() == [2, 2]
