"""The adapter for `fully_shard`. tests/distributed pins its private APIs."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from .._errors import AccumulationError
from .._torch import ById, leaves_of
from .ranks import Ranks

_NOT_REDUCED = (
    "FSDP has not reduced some gradients in the closing backward, so the update would lack them. "
    "Remove your own set_requires_gradient_sync(); if a module takes no part in the closing "
    "batch, leave sync_every_batch out."
)


def fsdp_among(modules: list[nn.Module]) -> "FSDPAdapter | None":
    # Importing FSDP takes most of a second, and a model that uses it has done so already.
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    sharded = [module for module in modules if isinstance(module, fsdp_module)]
    return FSDPAdapter(sharded, units) if (units := units_of(sharded)) else None


def units_of(modules: list[nn.Module]) -> list[Any]:
    """FSDP's record of each `fully_shard` call. Modules that were sharded together share one."""
    units = {}
    module: Any
    for module in modules:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for unit in [state._fsdp_param_group] if groups is None else groups:
            if unit is not None:
                units[id(unit)] = unit
    return list(units.values())


class FSDPAdapter:
    """Every `fully_shard` unit of a model, HSDP included.

    Every forward and backward holds collectives, and a sync averages only the new gradient. A
    backward reaches unsharded stand-ins of the parameters. FSDP moves their gradients to the
    sharded ones when it reduces, and until then may keep them upcast in sums of its own.
    """

    def __init__(self, modules: list[nn.Module], units: list[Any]) -> None:
        self.modules = modules
        self._units = units
        self._records = [record for unit in units for record in unit.fsdp_params]
        self.params = [record.sharded_param for record in self._records]
        mesh = units[0].mesh_info.mesh  # data-parallel dimensions only
        self.ranks = Ranks(mesh.get_all_groups(), _members(mesh), units[0].device)
        for unit in units:
            if unit.mesh_info.mesh != mesh and _members(unit.mesh_info.mesh) != self.ranks.members:
                raise AccumulationError(
                    "The model's fully_shard units span different ranks, so no one total weight "
                    "fits them all. Shard every unit over the same data-parallel ranks."
                )
            divide_factor = getattr(unit, "gradient_divide_factor", None)
            if getattr(unit, "reduce_scatter_reduce_op", None) is not None:  # in older releases
                divide_factor = "a factor of the loop's own"
            if divide_factor not in (None, self.ranks.size):
                raise AccumulationError(
                    f"FSDP divides gradients by {divide_factor}, not by its {self.ranks.size} "
                    "ranks, so updates would have the wrong size. Remove the call to "
                    "set_gradient_divide_factor: accumctx divides by the window's weight."
                )

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        for unit in self._units:  # the public setter has no getter, so it could not be undone
            undo.callback(_set_switches, unit, unit.reduce_grads, unit.all_reduce_grads)
            _set_switches(unit, sync, sync)

    def check_trunk(self, loss: Tensor, trunk: Iterable[Tensor]) -> None:
        """Raise if the backward of a chunk's `loss` would spoil the later one through `trunk`."""
        if groups := [unit for unit in self._units if len(unit.modules) > 1]:
            of_head, of_trunk = set(leaves_of(loss)), {p for t in trunk for p in leaves_of(t)}
            for unit in groups:
                leaves = {getattr(each, "_unsharded_param", None) for each in unit.fsdp_params}
                if leaves & of_head and leaves & of_trunk:
                    names = ", ".join(type(m).__name__.removeprefix("FSDP") for m in unit.modules)
                    raise AccumulationError(
                        f"fully_shard([{names}]) has grouped the head with a module of the trunk, "
                        "whose weights each chunk's backward would free too early. Leave both to "
                        "the root's fully_shard, or shard the head by itself."
                    )

    def after_backward(self, closing: bool) -> str | None:
        """Returns what is wrong, if anything."""
        if closing and (self.hidden_sums() or any(t.grad is not None for t in self.leaves())):
            return _NOT_REDUCED
        return None

    def leaves(self) -> list[Tensor]:
        return list(self.stand_ins().values())

    def stand_ins(self) -> ById:
        """By the id of their parameter."""
        return {
            id(record.sharded_param): record._unsharded_param
            for record in self._records
            if hasattr(record, "_unsharded_param")  # from the first forward on
        }

    def without_stand_ins(self, params: ById) -> ById:
        """The real parameters. After a forward with no backward, FSDP leaves stand-ins in place."""
        if not (stand_ins := set(map(id, self.leaves()))):
            return params
        real = {key: param for key, param in params.items() if key not in stand_ins}
        return real | {id(param): param for param in self.params}

    def hidden_sums(self) -> list[Tensor]:
        """Unreduced gradients that are in no tensor's `.grad`, so that `zero_grad` misses them."""
        sums = [getattr(record, "unsharded_accumulated_grad", None) for record in self._records]
        sums += [unit._partial_reduce_output for unit in self._units]  # HSDP's, between its steps
        return [total for total in sums if total is not None]

    def drop_hidden_sums(self) -> None:
        for record in self._records:
            record.unsharded_accumulated_grad = None
        for unit in self._units:
            unit._partial_reduce_output = None

    def keep_sharding(self, undo: ExitStack) -> None:
        """After a forward with no backward the root stays unsharded, and would miss the step."""
        for unit in self._units:
            if unit.is_sharded:
                undo.callback(unit._to_sharded)


def _members(mesh: Any) -> list[int]:
    return sorted(mesh.mesh.flatten().tolist())


def _set_switches(unit: Any, reduce_scatter: bool, all_reduce: bool) -> None:
    unit.reduce_grads, unit.all_reduce_grads = reduce_scatter, all_reduce
