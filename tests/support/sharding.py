"""The shared model under FSDP2 and tensor parallelism, and its comparison with the big batch."""

import itertools

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.oracle import assert_same, big_batch, make_model, sgd, token_loss, train_on
from tests.support.ranks import windows_of


def sharded(mesh=None, model=None, **options):
    model = make_model() if model is None else model
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(mesh):
    return parallelize_module(make_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def assert_exact(model, loader, hands, steps, tail="step", **options):
    """Weights, logged losses and norms, against the big batch."""
    windows = [[b for b in window if b[2].any()] for window in windows_of(hands, steps, tail, 2)]
    wanted = big_batch(windows, token_loss, clip=0.2, log=(log := []))
    optimizer, seen = sgd(model), []
    for batch in itertools.chain(loader, loader):
        micro = train_on(model, loader, batch, optimizer, tokens=True, clip=0.2, **options)
        if micro.sync_gradients:
            seen += [micro.window_loss.item(), micro.grad_norm.item()]
    assert seen == pytest.approx(list(itertools.chain(*log)), rel=1e-10)
    assert_same(model, wanted)
