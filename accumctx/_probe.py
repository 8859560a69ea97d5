"""Seeing that weights have moved, in a loop that steps by hand and shows us no optimizer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from . import _private
from ._model import Model
from ._parallel import local

_SMALL = 1 << 16  # weights that are cheap to copy once a window
_ROUNDING = 4  # in units of a dtype's epsilon: what swapping an average in and out may leave


class Probe:
    """Counts writes to the parameters, and keeps a copy of one, as fused steps are not counted."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._favourite: list[Tensor] = []  # one that an optimizer is known to write
        self.reset()

    def reset(self) -> None:
        self._copy: tuple[Tensor, Tensor] | None = None
        self._versions: list[tuple[Tensor, int]] = []

    def take(self, sample: list[Tensor], *, every_parameter: bool) -> None:
        """After a backward. `sample` is some parameters that it reached."""
        if self._copy is None:
            held = self._model.held  # not FSDP's unsharded stand-ins, whose memory comes and goes
            for choices in (self._favourite, sample, held.values()):
                if self._copy_one([param for param in choices if id(param) in held]):
                    break
        if every_parameter:
            watched = [param for param in self._model.params if param.grad is not None]
            watched += self._copy[:1] if self._copy else ()
            self._versions = [(param, _private.version(param)) for param in watched]

    def _copy_one(self, params: list[Tensor]) -> bool:
        """Copy the last small one that a step would change on this rank, if there is one."""
        usable = [
            param
            for param in params[::-1]
            if param.requires_grad
            and not (is_lazy(param) or self._model.renorms(param))
            and local(param.detach()).numel()
        ]
        if usable:
            param = min(usable, key=lambda p: max(p.numel(), _SMALL))
            self._copy = param, local(param.detach()).clone()
            self._versions = [(param, _private.version(param))]
        return bool(usable)

    def written(self) -> list[Tensor]:
        return [
            param
            for param, count in self._versions
            if _private.version(param) != count and not self._model.renorms(param)
        ]

    def follow_writes(self) -> None:
        """The optimizer may not hold the copied parameter, so turn to one that is being written."""
        written = self.written()
        if self._copy and not any(param is self._copy[0] for param in written):
            if self._copy_one(written):
                self._favourite = [self._copy[0]]

    def moved(self, *, beyond_rounding: bool = False) -> bool:
        if self._copy is None or self._copy[0].is_meta:
            return False
        param, values = self._copy
        now = local(param.detach()).to(values)
        if torch.equal(now, values):
            return False
        slack = 0.0
        if beyond_rounding:
            epsilon = torch.finfo(values.dtype).eps
            slack = _ROUNDING * epsilon * float(values.abs().nan_to_num(0, 0).max())
        return not torch.allclose(now, values, 0, slack, equal_nan=True)

    @property
    def is_cheap(self) -> bool:
        """Whether its values can be read without waiting for a device."""
        return self._copy is not None and self._copy[0].is_cpu
