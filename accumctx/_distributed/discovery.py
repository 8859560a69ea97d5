"""Finding what averages a model's gradients, and refusing what accumctx cannot follow."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import AccumulationError
from .._torch import instances_of, is_dtensor, world
from . import Replicas
from .ddp import DDPAdapter
from .fsdp import fsdp_among
from .group import GroupAdapter, copy_from_first_rank
from .peers import Peers
from .ranks import Ranks

_KNOWN_LIBRARIES = {"apex", "colossalai", "deepspeed", "fairscale", "horovod", "megatron"}


def find_replicas(
    modules: list[nn.Module], params: list[Tensor], peers: Peers, known: Replicas, changed: bool
) -> Replicas:
    """A model's replicas, reusing the adapters of `known`. `changed`: its modules are new."""
    if peers.ignores_other_processes or not (dist.is_available() and dist.is_initialized()):
        return known
    known_ddps, group = {old.ddp: old for old in known.ddps}, peers.group
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    found = Replicas([known_ddps.get(m) or DDPAdapter(m) for m in wrappers], fsdp_among(modules))
    if changed and world()[1] > 1:
        _refuse_unknown_wrappers(modules, found, group is not None)
        if not found.adapters:
            _refuse_parts(params, group)
        if group is not None and params:
            group.prefer(params[0].device)
    if not found.adapters and group is not None and group.size > 1:
        found = Replicas(group=GroupAdapter(params, group))
        if changed or (known.group and known.group.has_lazy_layers):
            buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
            copy_from_first_rank(group, params + buffers)
    named = [group, *(adapter.ranks for adapter in found.adapters)]
    spans = {tuple(ranks.members) for ranks in named if ranks is not None}
    if len(spans) > 1:
        raise AccumulationError(
            f"The model's wrappers and wrap(group=) name different ranks: {sorted(spans)}. No "
            "one total weight fits them all. Use the same data-parallel group throughout."
        )
    return found


def _refuse_unknown_wrappers(modules: list[nn.Module], found: Replicas, has_group: bool) -> None:
    known = {id(each.ddp) for each in found.ddps}
    known.update(map(id, found.fsdp.modules if found.fsdp else ()))
    for module in modules:
        kind = type(module)
        library = kind.__module__.partition(".")[0]
        is_theirs = library in _KNOWN_LIBRARIES
        has_switch = hasattr(kind, "no_sync") or hasattr(kind, "set_requires_gradient_sync")
        # By custom a wrapper keeps what it wraps in `.module`.
        has_inner = "module" in dict(module.named_children())
        is_suspect = is_theirs or not (found.adapters or has_group or library == "torch")
        if id(module) in known or not (has_switch or (has_inner and is_suspect)):
            continue
        # A task object of the loop's own may hold a DDP, and forward `no_sync()` to it.
        if is_theirs or library == "torch" or known.isdisjoint(map(id, module.modules())):
            raise AccumulationError(
                f"{kind.__name__} looks like a distributed wrapper that accumctx does not know, so "
                "it can neither time its gradient reductions nor weight them. Use "
                "DistributedDataParallel or fully_shard (FSDP2). If it is a plain module, pass "
                "what is inside it to accumulate()."
            )


def _refuse_parts(params: list[Tensor], group: Ranks | None) -> None:
    """Raise for parameters that were given without their wrapper."""
    trained = {id(param) for param in params if param.requires_grad}
    for ddp in instances_of(DistributedDataParallel):  # nothing on a module says that it is wrapped
        if "_modules" in vars(ddp) and not trained.isdisjoint(map(id, ddp.parameters())):
            raise AccumulationError(
                "accumulate() was given what is inside a DistributedDataParallel, so weights would "
                "not be totalled over its ranks. Pass the wrapper: accumulate(ddp, loader)."
            )
    for param in filter(is_dtensor, params):
        if group is None or _is_split_among(param, group):
            raise AccumulationError(
                "The model's parameters are split over ranks, and it does not show which other "
                "ranks hold the same parts and see different data, so gradients cannot be "
                "averaged. Under FSDP, pass the module that fully_shard was called on. Under "
                'tensor parallelism, use wrap(loader, group=mesh["dp"].get_group()), with a "dp" '
                "dimension of size 1 if every rank sees the same data."
            )


def _is_split_among(param: Any, group: Ranks) -> bool:
    dimensions = zip(param.device_mesh.get_all_groups(), param.placements, strict=True)
    return any(
        len(set(dist.get_process_group_ranks(line)) & set(group.members)) > 1
        for line, placement in dimensions
        if not placement.is_replicate()
    )
