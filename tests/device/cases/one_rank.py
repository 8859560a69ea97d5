"""DDP and FSDP2 in a group of one, which is all that NCCL allows on one GPU."""

import itertools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import wrap
from tests.support.devices import DEVICE_ONLY, WITH_CPU, device, on_ranks, to_device
from tests.support.launch import over
from tests.support.oracle import make_model
from tests.support.ranks import shards
from tests.support.sharding import assert_exact, sharded
from tests.support.uneven_chunks import (
    HANDS,
    assert_matches,
    backward_in_chunks,
    per_token,
    run,
    whole_batches,
)

WRAPPERS = ["ddp", "fsdp"]


def distributed(wrapper):
    model = to_device(make_model())
    return DDP(model) if wrapper == "ddp" else sharded(init_device_mesh(device().type, (1,)), model)


@on_ranks(DEVICE_ONLY, ranks=1)
@over(*itertools.product(WRAPPERS, [False, True]))
def case_the_big_batch(wrapper, scaled):
    hands = shards(5)
    scaler = torch.amp.GradScaler(device().type, growth_interval=1) if scaled else None
    assert_exact(distributed(wrapper), wrap(to_device(hands[0]), 2), hands, 2, scaler=scaler)


@on_ranks(WITH_CPU, ranks=1)
@over(*WRAPPERS)
def case_chunks(wrapper):
    model = distributed(wrapper)
    log = run(model, backward_in_chunks(), to_device(HANDS[0]), steps=2)
    assert_matches(model, log, whole_batches(make_model(), per_token, HANDS[:1], 2))
