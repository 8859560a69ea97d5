"""One small adapter for each way that a model's gradients are averaged over ranks."""

from __future__ import annotations

import gc
import itertools
import sys
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import _private
from ._errors import AccumulationError
from ._ranks import Ranks

_KNOWN_LIBRARIES = {"apex", "colossalai", "deepspeed", "fairscale", "horovod", "megatron"}


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, as a view."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    full: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return full


def share_overflow(flags: list[Tensor], grads: list[Any]) -> None:
    """Make a scaler's flags the same on all ranks. torch goes by the first gradient's layout."""
    layouts = {(grad.device_mesh, grad.placements): None for grad in grads if is_dtensor(grad)}
    if len(layouts) > 1:
        for mesh in dict.fromkeys(mesh for mesh, _ in layouts):
            for group, flag in itertools.product(mesh.get_all_groups(), flags):
                torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, group)


class Wrapper:
    """Averages the gradients of `params` over `ranks`."""

    ranks: Ranks
    params: list[Tensor]
    syncs_every_batch = False  # what sync_every_batch=None means
    must_sync = False  # the next backward syncs, wherever in the window it falls
    one_backward = False  # only the first backward after a forward is reduced
    reduces_whole_sum = True  # a sync averages all of `.grad`, not just the new part
    tolerates_unused = False  # a parameter may get no gradient on some ranks
    replaces_grads = False  # a forward may swap `.grad` for an equal tensor

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        """Switch reduction on or off until `undo` is closed."""

    def before_backward(self) -> None:
        """Note what `after_backward` needs."""

    def after_backward(self, closing: bool) -> bool | None:
        """Whether that backward reduced the gradients; None if there is no telling."""
        return None

    def leaves(self) -> list[Tensor]:
        """The tensors into which backward accumulates."""
        return self.params

    def units(self) -> list[_private.FSDPUnit]:
        return []


class Replicated(Wrapper):
    """DistributedDataParallel."""

    one_backward = True

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.ranks = Ranks.of_group(ddp.process_group, ddp.device)
        self.params = _private.ddp_reduced_params(ddp) or []
        if _private.ddp_hides_dtensors(self.params):
            raise AccumulationError(
                "DDP round a tensor-parallel model swaps its parameters in every forward, so their "
                "gradients can be neither followed nor clipped. Leave DDP out, and let accumctx "
                'average them: wrap(loader, group=mesh["dp"].get_group()).'
            )
        self.must_sync = ddp.static_graph  # it crashes if its first backward is under no_sync
        self.tolerates_unused = ddp.find_unused_parameters and not ddp.static_graph
        self.replaces_grads = ddp.gradient_as_bucket_view

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        if not sync:
            undo.enter_context(self.ddp.no_sync())

    def before_backward(self) -> None:
        self._activity = _private.ddp_activity(self.ddp)

    def after_backward(self, closing: bool) -> bool | None:
        tracing, self.must_sync = self.must_sync, False
        if tracing or not _private.ddp_uses_reducer(self.ddp):
            return None
        if _private.ddp_activity(self.ddp) == self._activity:
            return False
        if not _private.ddp_finished(self.ddp):
            raise AccumulationError(
                "Some parameters of the DDP module got no gradient in a synchronising backward, "
                "so DDP has not averaged the others and the ranks would drift apart. Build it "
                "with DistributedDataParallel(..., find_unused_parameters=True)."
            )
        if closing:  # all ranks are here, while one may skip the next forward
            _private.ddp_rebuild_buckets(self.ddp)
        return True


class Sharded(Wrapper):
    """Every `fully_shard` unit of a model, HSDP included."""

    syncs_every_batch = True
    reduces_whole_sum = False

    def __init__(self, modules: list[nn.Module], units: list[_private.FSDPUnit]) -> None:
        self.modules = modules
        self._units = units
        self.params = [param for unit in units for param in unit.sharded()]
        mesh = units[0].mesh
        members = mesh.mesh.flatten().tolist()
        self.ranks = Ranks(mesh.get_all_groups(), members, self.params[0].device)
        for unit in units:
            if unit.mesh != mesh and sorted(unit.mesh.mesh.flatten().tolist()) != sorted(members):
                raise AccumulationError(
                    "The model's fully_shard units span different ranks, so no one total weight "
                    "fits them all. Shard every unit over the same data-parallel ranks."
                )
            if unit.divide_factor not in (None, self.ranks.size):
                raise AccumulationError(
                    f"FSDP divides gradients by {unit.divide_factor}, not by its {self.ranks.size} "
                    "ranks, so updates would have the wrong size. Remove the call to "
                    "set_gradient_divide_factor: accumctx divides by the window's weight."
                )

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        for unit in self._units:
            undo.callback(unit.swap_sync, unit.swap_sync((sync, sync)))

    def after_backward(self, closing: bool) -> bool | None:
        if closing and any(unit.holds_unreduced() for unit in self._units):
            raise AccumulationError(
                "FSDP has not reduced some gradients in the closing backward, so the update would "
                "lack them. Remove your own set_requires_gradient_sync(); if a module takes no "
                "part in the closing batch, leave sync_every_batch out."
            )
        return None

    def leaves(self) -> list[Tensor]:
        return [param for unit in self._units for param in unit.unsharded()]

    def units(self) -> list[_private.FSDPUnit]:
        return self._units


class Unwrapped(Wrapper):
    """Replicas that nothing else averages: a model with `wrap(group=)` and no DDP or FSDP."""

    tolerates_unused = True

    def __init__(self, params: list[Tensor], ranks: Ranks) -> None:
        self.params = params
        self.ranks = ranks

    def after_backward(self, closing: bool) -> bool | None:
        if closing:
            used = [float(param.grad is not None) for param in self.params]
            used_anywhere = torch.tensor(used, device=self.ranks.device)
            self.ranks.average(used_anywhere)
            for param, share in zip(self.params, used_anywhere.tolist(), strict=True):
                if share:
                    grad: Any = torch.zeros_like(param) if param.grad is None else param.grad
                    if is_dtensor(grad):  # partial sums on one replica would meet zeros on another
                        grad = grad.redistribute(placements=cast(Any, param).placements)
                    param.grad = grad.to_dense() if grad.is_sparse else grad
                    self.ranks.average(local(param.grad))
        return closing


def find_wrappers(modules: list[nn.Module], known: list[Wrapper]) -> list[Wrapper]:
    """An adapter for each DDP module and one for all FSDP units, reusing those in `known`."""
    # Importing FSDP takes most of a second, and a model that uses it has done so already.
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    replicated = {id(old.ddp): old for old in known if isinstance(old, Replicated)}
    wrappers: list[Wrapper] = [
        replicated.get(id(module)) or Replicated(module)
        for module in modules
        if isinstance(module, DistributedDataParallel)
    ]
    sharded = [module for module in modules if isinstance(module, fsdp)]
    # Modules that were sharded together share a unit.
    units = {id(unit.sharded()[0]): unit for m in sharded for unit in _private.FSDPUnit.of(m)}
    if units:
        wrappers.append(Sharded(sharded, list(units.values())))
    return wrappers


def refuse_unknown(modules: list[nn.Module], wrappers: list[Wrapper], has_group: bool) -> None:
    """On several ranks, raise for a model whose gradients may be shared in a way we cannot see."""
    understood = {id(m) for w in wrappers if isinstance(w, Sharded) for m in w.modules}
    for module in modules:
        if id(module) in understood or isinstance(module, DistributedDataParallel):
            continue
        if _shares_gradients(module, bool(wrappers) or has_group):
            raise AccumulationError(
                f"{type(module).__name__} looks like a distributed wrapper that accumctx does not "
                "know, so it can neither time its gradient reductions nor weight them. Use "
                "DistributedDataParallel or fully_shard (FSDP2). If it is a plain module, pass "
                "what is inside it to accumulate()."
            )


def refuse_parts(params: list[Tensor], group: Ranks | None) -> None:
    """On several ranks, raise for parameters that were given without their wrapper."""
    trained = {id(param) for param in params if param.requires_grad}
    for other in gc.get_objects():  # nothing on a module says that DDP has wrapped it
        if issubclass(type(other), DistributedDataParallel) and "_modules" in vars(other):
            if not trained.isdisjoint(map(id, other.parameters())):
                raise AccumulationError(
                    "accumulate() was given what is inside a DistributedDataParallel, so weights "
                    "would not be totalled over its ranks. Pass the wrapper: accumulate(ddp, "
                    "loader)."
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
        len(set(torch.distributed.get_process_group_ranks(line)) & set(group.members)) > 1
        for line, placement in dimensions
        if not placement.is_replicate()
    )


def _shares_gradients(module: nn.Module, ranks_known: bool) -> bool:
    kind = type(module)
    if hasattr(kind, "no_sync") or hasattr(kind, "set_requires_gradient_sync"):
        return True
    # By custom a wrapper keeps what it wraps in `.module`.
    if "module" not in dict(module.named_children()):
        return False
    library = kind.__module__.partition(".")[0]
    return library in _KNOWN_LIBRARIES or not (ranks_known or library == "torch")
