"""GradScalers: unscaling a window once, and updating a scaler when nothing needs its old scale."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._errors import AccumulationError
from .._torch import is_dtensor, rescale
from .accumulator import Accumulator
from .optimizers import params_of


class Scalers:
    """The scalers that have unscaled one of a loader's windows, and are yet to be updated."""

    def __init__(self) -> None:
        self.unsettled: list[GradScaler] = []
        self._old_flags: dict[int, list[Tensor]] = {}  # by the serial of a model

    def note_closing(self, accumulator: Accumulator) -> None:
        """Its window is about to close, so what its scaler has unscaled was another window."""
        self._old_flags[accumulator.serial] = overflow_flags(accumulator.window.scaler)

    def unscale(self, accumulators: list[Accumulator], optimizer: Optimizer) -> list[Tensor]:
        """Unscale the optimizer's gradients, unless that has been done. Returns overflow flags."""
        if all(each.window.scaler is None for each in accumulators):
            return []
        params = [param for param in params_of([optimizer]) if param.grad is not None]
        keys = {id(param) for param in params}
        accumulators = [each for each in accumulators if each.model.has_any(keys)]
        windows = [each.window for each in accumulators]
        scaler = windows[0].scaler if windows else None
        if any(window.scaler is not scaler for window in windows):
            raise AccumulationError(
                "One optimizer holds models with different scalers, so some gradients would stay "
                "scaled. Pass the same scaler= to each model's accumulate()."
            )
        if scaler is None:
            return []
        if id(optimizer) in windows[0].overflow:
            return windows[0].overflow[id(optimizer)]
        if scaler not in self.unsettled:
            self.unsettled.append(scaler)
        old_flags = {id(f) for each in accumulators for f in self._old_flags.get(each.serial, ())}
        if any(id(flag) in old_flags for flag in overflow_flags(scaler, optimizer)):
            scaler.update()  # two loaders take turns with this optimizer, and the other has yet to
        if not overflow_flags(scaler, optimizer):  # else the loop has called unscale_ itself
            _catch_up(accumulators, keys)
            scaler.unscale_(optimizer)
        flags = overflow_flags(scaler, optimizer)
        _share_overflow(flags, [param.grad for param in params])
        for window in windows:
            window.note_unscaled(optimizer, flags)
        return flags

    def settle(self, accumulators: Collection[Accumulator], known: Iterable[Optimizer]) -> None:
        """Update each scaler, unless gradients at its old scale are waiting for a step."""
        for scaler in list(self.unsettled):
            if not any(_needs_scale_of(scaler, each, known) for each in accumulators):
                self._update(scaler)

    def settle_all(self) -> None:
        for scaler in list(self.unsettled):
            self._update(scaler)

    def _update(self, scaler: GradScaler) -> None:
        self.unsettled.remove(scaler)
        if overflow_flags(scaler):  # else the loop has called update() itself
            scaler.update()


def overflow_flags(scaler: Any, optimizer: object = None) -> list[Tensor]:
    """The flags that `unscale_` has left since the last `update`, for one optimizer or for all."""
    return [
        flag
        for key, state in scaler._per_optimizer_states.items()
        if optimizer is None or key == id(optimizer)
        for flag in state["found_inf_per_device"].values()
    ]


def _catch_up(accumulators: list[Accumulator], keys: set[int]) -> None:
    """Another loader that shares the scaler may have updated it since these windows closed."""
    for each in accumulators:
        if (scale := each.window.scale_now()) != each.window.scale:
            grads = [p.grad for p in each.model.params if id(p) in keys and p.grad is not None]
            rescale(grads, scale / each.window.scale)


def _share_overflow(flags: list[Tensor], grads: list[Any]) -> None:
    """Make the flags the same on all ranks. torch goes by the first gradient's layout alone."""
    layouts = {(grad.device_mesh, grad.placements): None for grad in grads if is_dtensor(grad)}
    if len(layouts) > 1:
        for mesh in dict.fromkeys(mesh for mesh, _ in layouts):
            for group, flag in itertools.product(mesh.get_all_groups(), flags):
                torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, group)


def _needs_scale_of(
    scaler: GradScaler, accumulator: Accumulator, known: Iterable[Optimizer]
) -> bool:
    window, model = accumulator.window, accumulator.model
    if window.scaler is not scaler or not window.begun:
        return False
    if accumulator.is_gathering():
        return True
    if not accumulator.closed_on_current_batch() or not window.has_gradient():
        return False
    if not window.stepped_by:
        return True
    # A second optimizer may be about to step the rest of the model. Inside the block it may be
    # one that we have yet to see:  micro.step(backbone_optimizer); micro.step(head_optimizer)
    waiting = [optimizer for optimizer in known if id(optimizer) not in window.stepped_by]
    params = model.params if accumulator.in_block else params_of(waiting)
    return any(param.grad is not None and id(param) in model.held for param in params)
