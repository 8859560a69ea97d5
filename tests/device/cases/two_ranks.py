"""DDP and FSDP2 on the device, above all over a group that takes no CPU tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import AccumulationError, accumulate, wrap
from accumctx._distributed.ranks import Ranks
from tests.support.devices import DEVICE_ONLY, WITH_CPU, device, on_ranks, to_device
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.oracle import assert_same, big_batch, make_model, sgd, token_loss, train
from tests.support.ranks import EVEN, mine, shards, windows_of
from tests.support.sharding import assert_exact, sharded

WRAPPERS = ["ddp", "fsdp"]


def distributed(wrapper):
    model = to_device(make_model())
    return DDP(model) if wrapper == "ddp" else sharded(init_device_mesh(device().type, (2,)), model)


@on_ranks(DEVICE_ONLY)
@over(*itertools.product(WRAPPERS, ["list", "stream"], [False, True]))
def case_uneven_ranks(wrapper, source, scaled):
    hands = shards(5, 2)
    batches = to_device(mine(hands))
    loader = wrap(Unsized(batches) if source == "stream" else batches, 2)
    scaler = torch.amp.GradScaler(device().type, growth_interval=1) if scaled else None
    assert_exact(distributed(wrapper), loader, hands, 2, scaler=scaler)


@on_ranks(WITH_CPU)
@over(*WRAPPERS)
def case_uneven_streams_and_a_carried_tail(wrapper):
    hands = shards(2, 5)
    loader = wrap(Unsized(to_device(mine(hands))), 2, tail="carry")
    assert_exact(distributed(wrapper), loader, hands, 2, "carry")


@on_ranks(DEVICE_ONLY)
@over(("ddp", True), ("fsdp", False))
def case_the_other_way_to_sync(wrapper, every_batch):
    hands = shards(3, 2)
    loader = wrap(to_device(mine(hands)), 2)
    assert_exact(distributed(wrapper), loader, hands, 2, sync_every_batch=every_batch)


@on_ranks(DEVICE_ONLY)
@over(*WRAPPERS)
def case_an_overflow_on_one_rank_skips_the_window_on_both(wrapper):
    model, batches = distributed(wrapper), to_device(mine(EVEN))
    if dist.get_rank() == 1:
        batches[2][1].fill_(torch.inf)
    scaler = torch.amp.GradScaler(device().type, 1024.0)
    train(wrap(batches, 2), model=model, tokens=True, scaler=scaler)
    assert scaler.get_scale() == 512
    assert_same(model, big_batch(windows_of(EVEN, 2)[::2], token_loss))


@on_ranks(DEVICE_ONLY, WITH_CPU)
def case_total_steps():
    """There is no model yet to say which device the collective should use."""
    assert wrap(range(mine([5, 3])), 2, group=dist.group.WORLD).total_steps() == 3


@on_ranks(DEVICE_ONLY)
def case_with_no_model_yet_the_groups_own_device_is_used():
    assert Ranks.of_group(dist.group.WORLD).device.index is None  # which means the current one
    dist.group.WORLD.bound_device_id = device()
    assert Ranks.of_group(dist.group.WORLD).device == device()
    case_total_steps()


@on_ranks(DEVICE_ONLY, WITH_CPU)
def case_a_skipped_closing_backward_raises_on_both():
    model, loader = distributed("ddp"), wrap(to_device(mine(EVEN)), 2)
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match="Rank 1 skipped the backward"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                loss = token_loss(model, batch)
                if not (micro.sync_gradients and dist.get_rank() == 1):
                    micro.backward(loss, batch[2].sum())
                micro.step(optimizer)
    assert_same(model, make_model())
