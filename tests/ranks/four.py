"""Four ranks: sub-groups and two-dimensional meshes."""

import itertools

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import AccumulationError, wrap

from ..oracle import *
from .common import *
from .launch import over
from .sharded import assert_exact, sharded, tensor_parallel

HANDS = shards(5, 3, 2, 4)


def case_two_ddp_groups_of_two():
    pair = dist.get_rank() // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][pair]
    model, steps = DDP(make_model(), process_group=group), 2 + pair
    assert_exact(model, wrap(mine(HANDS), steps), HANDS[2 * pair : 2 * pair + 2], steps)
    with pytest.raises(AccumulationError, match="same data-parallel group"):
        train(wrap(mine(HANDS), group=dist.group.WORLD), model=model)


def case_ddp_streams():
    assert_exact(DDP(make_model()), wrap(Unsized(mine(HANDS)), 2), HANDS, 2)


@over(None, False)
def case_fsdp_hybrid(every_batch):
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    assert_exact(model, wrap(mine(HANDS), 3), HANDS, 3, sync_every_batch=every_batch)


@over(*itertools.product([True], [False, True]), (False, True))
def case_fsdp_or_not_with_tensor_parallel(shard, name_group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model, group = tensor_parallel(mesh["tp"]), mesh["dp"].get_group() if name_group else None
    loader = wrap(HANDS[mesh["dp"].get_local_rank()], 2, group=group)
    assert_exact(sharded(mesh["dp"], model) if shard else model, loader, HANDS[:2], 2)
