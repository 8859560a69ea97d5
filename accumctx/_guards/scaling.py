"""The error for a step on gradients that a GradScaler has scaled and nothing has unscaled."""

from __future__ import annotations

import gc
import math
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._core.accumulator import Accumulator
from .._core.optimizers import params_by_id
from .._core.scalers import overflow_flags
from .._errors import AccumulationError
from .._torch import local

_ROUNDING = 1.05  # more than dividing a bf16 gradient by hand could leave
_STILL_SCALED = "The gradients are still {scale:g} times too large, as a GradScaler has scaled them"


class ScaleWatch:
    """Follows scaled gradients from a thorough window's closing backward to its step.

    A loop may unscale through a wrapper of its optimizer, or divide by hand, so the values tell.
    """

    def __init__(self) -> None:
        self.loops_scaler: GradScaler | None = None  # one that `accumulate` was not given
        self._has_looked = False
        self._sizes: list[tuple[Tensor, Tensor]] = []  # sampled parameters, and their gradients'

    def look_at_first_loss(self, loss: Tensor) -> None:
        if not self._has_looked:
            self._has_looked, self.loops_scaler = True, scaler_behind(loss)

    def note_closed(self, accumulator: Accumulator) -> None:
        has_scaler = accumulator.window.scaler is not None
        at_risk = not accumulator.stepped_by_us if has_scaler else self.loops_scaler is not None
        sample = accumulator.ownership.sample if at_risk else []
        self._sizes = [(param, _size(param.grad)) for param in sample]

    def check_raw_step(
        self, accumulator: Accumulator, optimizer: Optimizer, keywords: dict[str, Any]
    ) -> None:
        # scaler.step() gives a fused optimizer the scale, as an attribute or as an argument.
        if self._sizes and not keywords and getattr(optimizer, "grad_scale", None) is None:
            scaler = accumulator.window.scaler or self.loops_scaler
            if scale := self._scale_left(scaler, optimizer):
                accumulator.spoil_window()
                raise AccumulationError(
                    f"{_STILL_SCALED.format(scale=scale)}, and optimizer.step() does not unscale. "
                    "Give accumulate() the scaler=, and call micro.step(optimizer)."
                )

    def check_own_step(self, accumulator: Accumulator, optimizer: Optimizer) -> None:
        if accumulator.window.scaler is None and self._sizes:
            if scale := self._scale_left(self.loops_scaler, optimizer):
                accumulator.spoil_window()
                raise AccumulationError(
                    f"{_STILL_SCALED.format(scale=scale)}, and accumulate() was not given it. Pass "
                    "accumulate(..., scaler=scaler), and the plain loss to micro.backward()."
                )

    def _scale_left(self, scaler: GradScaler | None, optimizer: Optimizer) -> float | None:
        """The scale, if the optimizer's gradients have not shrunk by it since the window closed."""
        held = params_by_id([optimizer])
        sizes = [entry for entry in self._sizes if id(entry[0]) in held]
        self._sizes = [entry for entry in self._sizes if id(entry[0]) not in held]  # judged once
        if scaler is None or overflow_flags(scaler, optimizer):
            return None
        scale = scaler.get_scale()
        # What the scaler has unscaled may be a wrapper, which as in LARC enlarges gradients again.
        slack = max(_ROUNDING, math.sqrt(scale)) if overflow_flags(scaler) else _ROUNDING
        for param, size in sizes:
            if param.grad is not None and _size(param.grad) * scale > size * slack:
                return scale
        return None


def _size(grad: Any) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else local(grad)
    size: Tensor = torch.linalg.vector_norm(values.flatten()[:1024], 1)
    return size.float()


def _factor_of(loss: Tensor) -> Tensor | None:
    """The constant tensor by which `loss` has just been multiplied, as in `scaler.scale()`."""
    node: Any = loss.grad_fn
    if type(node).__name__ != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    factor: Tensor | None = getattr(node, "_saved_other", None)
    return factor if isinstance(factor, Tensor) else None


def is_scaled(loss: Tensor, scaler: Any) -> bool:
    """Whether `loss` is what `scaler.scale()` returned."""
    return scaler._scale is not None and _factor_of(loss) is scaler._scale


def scaler_behind(loss: Tensor) -> GradScaler | None:
    """The scaler that returned `loss`, if one did. Finding it takes a search of the whole heap."""
    factor = _factor_of(loss)
    if factor is None or factor.dim() or factor.dtype is not torch.float32:
        return None
    scalers = [thing for thing in gc.get_objects() if issubclass(type(thing), GradScaler)]
    return next((s for s in scalers if getattr(s, "_scale", None) is factor), None)
