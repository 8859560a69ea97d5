"""GradScalers: unscaling a window once, and updating a scaler when nothing needs its old scale."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ._errors import AccumulationError
from ._passes import Turn
from ._torch import is_dtensor, overflow_flags, params_by_id, rescale
from ._window import Window


class Scalers:
    """The scalers that have unscaled one of a loader's windows, and are yet to be updated."""

    def __init__(self) -> None:
        self.unsettled: list[GradScaler] = []

    def unscale(self, windows: list[Window], optimizer: Optimizer) -> list[Tensor]:
        """Unscale the optimizer's gradients, unless that has been done. Returns overflow flags."""
        if all(window.scaler is None for window in windows):
            return []
        params = {key: p for key, p in params_by_id([optimizer]).items() if p.grad is not None}
        windows = [window for window in windows if window.model.holds_any(params)]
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
        inner = as_scaler_knows_it(optimizer, scaler)
        old_flags = {id(flag) for window in windows for flag in window.old_flags}
        if any(id(flag) in old_flags for flag in overflow_flags(scaler, inner)):
            scaler.update()  # two loaders take turns with this optimizer, and the other has yet to
        if not overflow_flags(scaler, inner):  # else the loop has called unscale_ itself
            _catch_up(windows, params)
            scaler.unscale_(inner)
        flags = overflow_flags(scaler, inner)
        _share_overflow(flags, [param.grad for param in params.values()])
        for window in windows:
            window.overflow[id(optimizer)] = flags
        return flags

    def settle(self, windows: Collection[Window], turn: Any, known: Iterable[Optimizer]) -> None:
        """Update each scaler, unless gradients at its old scale are waiting for a step."""
        for scaler in list(self.unsettled):
            if not any(w.scaler is scaler and _needs_its_scale(w, turn, known) for w in windows):
                self.unsettled.remove(scaler)
                if overflow_flags(scaler):  # else the loop has called update() itself
                    scaler.update()

    def settle_all(self) -> None:
        self.settle((), None, ())


def as_scaler_knows_it(optimizer: Any, scaler: GradScaler) -> Optimizer:
    """Accelerate's optimizer hands the one inside it to the scaler, which would unscale again."""
    holds_scaler = getattr(optimizer, "scaler", None) is scaler
    inner: Optimizer = getattr(optimizer, "optimizer", optimizer) if holds_scaler else optimizer
    return inner


def _catch_up(windows: list[Window], params: dict[int, Any]) -> None:
    """Another loader that shares the scaler may have updated it since these windows closed."""
    for window in windows:
        if (scale := window.scale_now()) != window.scale:
            grads = [param.grad for key, param in params.items() if key in window.model.held]
            rescale(grads, scale / window.scale)


def _share_overflow(flags: list[Tensor], grads: list[Any]) -> None:
    """Make the flags the same on all ranks. torch goes by the first gradient's layout alone."""
    layouts = {(grad.device_mesh, grad.placements): None for grad in grads if is_dtensor(grad)}
    if len(layouts) > 1:
        for mesh in dict.fromkeys(mesh for mesh, _ in layouts):
            for group, flag in itertools.product(mesh.get_all_groups(), flags):
                torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, group)


def _needs_its_scale(window: Window, turn: Turn, known: Iterable[Optimizer]) -> bool:
    if window.is_gathering():
        return True
    if window.closed_on is not turn or not window.has_gradient():
        return False
    if not window.stepped_by:
        return True
    # A second optimizer may be about to step the rest of the model. Inside the block it may be
    # one that we have yet to see:  micro.step(backbone_optimizer); micro.step(head_optimizer)
    held = window.model.held
    waiting = [optimizer for optimizer in known if id(optimizer) not in window.stepped_by]
    params = held if turn.open_blocks else params_by_id(waiting)
    return any(param.grad is not None and key in held for key, param in params.items())
