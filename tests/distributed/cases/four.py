"""Four ranks: sub-groups and two-dimensional meshes."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import AccumulationError, accumulate, wrap
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.oracle import assert_same, big_batch, make_model, sample_loss, sgd, train
from tests.support.ranks import mine, shards, windows_of
from tests.support.sharding import assert_exact, sharded, tensor_parallel
from tests.support.uneven_chunks import (
    Encoder,
    assert_matches,
    backward_in_chunks,
    chunked_contrastive,
    contrastive,
    hands_of,
    per_token,
    plain_contrastive,
    run,
    whole_batches,
)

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


def two_by_two():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return mesh, HANDS[mesh["dp"].get_local_rank()]


@over(*itertools.product([True], [False, True]), (False, True))
def case_fsdp_or_not_with_tensor_parallel(shard, name_group):
    mesh, batches = two_by_two()
    model, group = tensor_parallel(mesh["tp"]), mesh["dp"].get_group() if name_group else None
    loader = wrap(batches, 2, group=group)
    assert_exact(sharded(mesh["dp"], model) if shard else model, loader, HANDS[:2], 2)


def layer_normed():
    return nn.Sequential(nn.LayerNorm(3).double(), *make_model())


def case_tensor_parallel_partial_gradients_meet_a_window_of_filler():
    mesh, batches = two_by_two()
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(),
    }
    model, half = parallelize_module(layer_normed(), mesh["tp"], plan), mesh["tp"].get_local_rank()
    batches = [(x.chunk(2, 1)[half], y) for x, y, _ in batches]
    train(wrap(batches, 2, group=mesh["dp"].get_group()), model=model)
    assert_same(model, big_batch(windows_of(HANDS[:2], 2), model=layer_normed()))


def case_an_overflow_in_one_tensor_parallel_shard_skips_on_all():
    mesh, batches = two_by_two()
    model = parallelize_module(
        layer_normed(), mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
    )
    model, loader = fully_shard(model, mesh=mesh["dp"]), wrap(batches[:1])
    scaler = torch.amp.GradScaler("cpu", 8.0)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            if dist.get_rank() == 3:
                model[1].weight.grad.to_local().fill_(torch.inf)
            assert not micro.step(sgd(model))
    assert scaler.get_scale() == 4


def case_ddp_round_tensor_parallel_is_refused():
    mesh, batches = two_by_two()
    model = DDP(tensor_parallel(mesh["tp"]), device_mesh=mesh["dp"])
    with pytest.raises(AccumulationError, match="Leave DDP out"):
        train(wrap(batches, 2), model=model)


LARGE_HANDS = hands_of([13, 3], [6], [2, 9], [5, 5])


def case_rows_are_gathered_within_a_ddp_group():
    """Ranks 0 and 2 are one group, so a rank's number is not its place in the group."""
    pair = dist.get_rank() % 2
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][pair]
    model = DDP(Encoder(), process_group=group)
    log = run(model, chunked_contrastive, mine(LARGE_HANDS))
    assert_matches(model, log, whole_batches(Encoder(), contrastive, LARGE_HANDS[pair::2], 1))


@over("gather", "forward", "chunks")
def case_fsdp_hybrid_with_large_batches(method):
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    block, loss_fn = {
        "gather": (plain_contrastive, contrastive),
        "forward": (chunked_contrastive, contrastive),
        "chunks": (backward_in_chunks(), per_token),
    }[method]
    log = run(model, block, mine(LARGE_HANDS))
    assert_matches(model, log, whole_batches(make_model(), loss_fn, LARGE_HANDS, 1))


def case_fsdp_with_replicas_that_the_loop_holds_back_in_mid_window():
    model = sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    optimizer, loader = sgd(model), wrap(mine(HANDS), 3)
    for batch in loader:
        with accumulate(model, loader) as micro:
            model.set_requires_all_reduce(micro.sync_gradients)
            micro.backward(sample_loss(model, batch))
            micro.step(optimizer)
    assert_same(model, big_batch(windows_of(HANDS, 3)))
