"""One rank for each GPU, over a backend that takes no CPU tensors."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import wrap
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.oracle import make_model
from tests.support.ranks import mine, shards
from tests.support.sharding import assert_exact, sharded


@over(("ddp", False), ("ddp", True), ("fsdp", False), ("fsdp", True))
def case_uneven_ranks(kind, stream):
    hands = shards(*(5, 3)[: dist.get_world_size()])
    batches = [[field.cuda() for field in batch] for batch in mine(hands)]
    model = make_model().cuda()
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    model = DDP(model) if kind == "ddp" else sharded(mesh, model)
    loader = wrap(Unsized(batches) if stream else batches, 2)
    assert_exact(model, loader, hands, 2, scaler=torch.amp.GradScaler("cuda"))


def case_total_steps():
    assert wrap(range(mine([5, 3])), 2, group=dist.group.WORLD).total_steps() == 3
