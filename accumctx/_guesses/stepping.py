"""Whether an optimizer has stepped, where accumctx did not step it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._torch import has_values, local, version
from .ownership import is_claimed

_SMALL = 1 << 16  # weights that are cheap to copy once a window
_ROUNDING = 4  # in units of a dtype's epsilon: what swapping an average in and out may leave


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether a step is only meant to create the optimizer's state.

    Question: is this `torch.distributed.checkpoint`, which steps once before a save or a load?
    Evidence: the optimizer has no state, and every learning rate is 0.
    If wrong: a first step at a rate of 0 moves no weight, but may start the momentum early.
    """
    if getattr(optimizer, "state", True):
        return False
    rates = [group.get("lr") for group in optimizer.param_groups]
    # torch's zero is on the CPU, and reading a rate from a device would make the host wait.
    return all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates)


def are_placeholders(params: Collection[Tensor]) -> bool:
    """Whether these gradients are the zeros that such a step is given, and none a window's."""
    grads = [param.grad for param in params if param.grad is not None]
    return not any(map(is_claimed, grads)) and not any(map(has_values, grads))


class ModelLike(Protocol):
    """All that is looked at of a model."""

    held: dict[int, Tensor]
    params: list[Tensor]

    def is_rewritten_by_forward(self, param: Tensor) -> bool: ...


class Steps:
    """Whether one model has been stepped since its latest backward.

    torch reports an optimizer's step through a hook. Only for an update that fires none, such as
    `p.data -= lr * p.grad`, or one that an exception has cut short, is there anything to guess.

    Question: have the weights moved, though no step was reported?
    Evidence: the parameters' write counts and, as writes through `.data` are not counted, a copy
        of one, until a hook has fired for this model.
    If wrong: a checkpoint that is taken beside the step loses that update, or repeats it.
    """

    def __init__(self, model: ModelLike) -> None:
        self.was_reported = False
        self.hook_has_fired = False  # ever
        self.seen_before = False  # a step in an earlier window, reported or not
        self._model = model
        self._copy: tuple[Tensor, Tensor] | None = None  # a parameter, and its values
        self._versions: list[tuple[Tensor, int]] = []

    def note_reported(self) -> None:
        self.was_reported = self.hook_has_fired = True

    def start_window(self) -> None:
        if not self.seen_before:
            self.seen_before = self.was_reported or bool(self.written())
        self.was_reported, self._copy, self._versions = False, None, []

    def watch(self, params: list[Tensor]) -> None:
        """From now on, go by the write counts of these alone."""
        self._copy, self._versions = None, [(param, version(param)) for param in params]

    def note_backward(self, reached: list[Tensor], *, every_parameter: bool) -> None:
        """Remember the weights as they are. `reached` is some parameters that got a gradient."""
        held = self._model.held  # not FSDP's unsharded stand-ins, whose memory comes and goes
        self.was_reported = False
        if self.hook_has_fired:
            self.watch([param for param in reached if id(param) in held])
            return
        if self._copy is None:
            if not self._copy_one(param for param in reached if id(param) in held):
                self._copy_one(held.values())
        if every_parameter:
            watched = [param for param in self._model.params if param.grad is not None]
            watched += self._copy[:1] if self._copy else ()
            self._versions = [(param, version(param)) for param in watched]

    def has_stepped(self) -> bool:
        return self.was_reported or bool(self.written()) or self.moved()

    def written(self) -> list[Tensor]:
        """The watched parameters that have been written in place, even with the same values."""
        return [
            param
            for param, count in self._versions
            if version(param) != count and not self._model.is_rewritten_by_forward(param)
        ]

    def moved(self, *, beyond_rounding: bool = False) -> bool:
        """Whether the copied parameter has other values now."""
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

    def is_cheap_to_read(self) -> bool:
        """Whether `moved` can answer without waiting for a device."""
        return self._copy is not None and self._copy[0].is_cpu

    def _copy_one(self, params: Iterable[Tensor]) -> bool:
        """Copy the last small one that a step would change on this rank, if there is one."""
        usable = [
            param
            for param in params
            if param.requires_grad
            and not (is_lazy(param) or self._model.is_rewritten_by_forward(param))
            and local(param.detach()).numel()
        ]
        if usable:
            param = min(reversed(usable), key=lambda param: max(param.numel(), _SMALL))
            self._copy = param, local(param.detach()).clone()
            self._versions = [(param, version(param))]
        return bool(usable)
