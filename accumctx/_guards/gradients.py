"""Errors for a loop that touches a window's gradients, or steps on part of them."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from .._core.accumulator import Accumulator
from .._core.model import Model
from .._core.window import OPEN, READY, UNUSABLE
from .._errors import AccumulationError
from .._torch import Stamp, has_values, local, outdated, stamp
from .zeroing import ZeroWatch

RAW_STEP = (
    "optimizer.step() ran in mid-window, on part of the window's gradient, so the run is not the "
    "big batch's. Use micro.step(optimizer), or `optimizer = loader.gate(optimizer)`, or step "
    "only `if micro.sync_gradients:` (skip a batch with weight=0, so that its window closes)."
)
_FOREIGN = (
    "so the update would not be the window's gradient. Call micro.backward(loss) in place of "
    "loss.backward(), inside the block; give another model's loss "
    "inputs=that_model.parameters(); and train a model from one loader at a time."
)
_ZERO_GRAD = (
    "Remove the zero_grad() (micro.step zeroes, and each window starts from zero), or call it on "
    "`loader.gate(optimizer)`."
)
_LOST = f"so earlier micro-batches would be lost. {_ZERO_GRAD}"


class GradientWatch:
    """Notes a window's gradients after each backward, and raises if they have changed since.

    A thorough window has all of them watched. In the others that is so between the first two
    backwards and at the close, and otherwise only a sample is.
    """

    def __init__(self) -> None:
        self._latest: list[Stamp] = []  # as the latest backward left them
        self._first: list[Stamp] = []  # all of them, as the first to make any left them
        self._has_first = False
        self._zeroing = ZeroWatch()
        self._suspect: tuple[Tensor, Tensor] | None = None  # a parameter, and its values

    def start_window(self, *, thorough: bool) -> None:
        self.release()
        self._has_first, self._suspect = False, None
        if self._zeroing.is_active:
            self._zeroing.start_window(thorough=thorough)

    def record(self, accumulator: Accumulator, *, closing: bool) -> None:
        model, ownership = accumulator.model, accumulator.ownership
        if self._zeroing.is_active:
            self._zeroing.record(ownership.sample, closing=closing)
        if closing:
            self._first = []
            worth_it = accumulator.thorough and not model.replicas.adapters
            self._latest = stamp(ownership.sample) if worth_it else []
        elif not self._has_first:
            self._latest = self._first = stamp(_watched(model))
            self._has_first = bool(ownership.sample)
        else:
            self._latest = stamp(_watched(model)) if accumulator.thorough else ownership.stamps

    def release(self) -> None:
        """Let go of the gradients, so that `zero_grad` frees them."""
        self._latest = self._first = []
        if self._zeroing.is_active:
            self._zeroing.release()

    def has_seen_changes(self) -> bool:
        return bool(outdated(self._latest))

    def with_windows_gradient(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient the window's backwards have made, as far as is known."""
        made = {id(entry[0]) for entry in (*self._first, *self._latest) if entry[1] is not None}
        with_grads = [param for param in params if param.grad is not None]
        return [param for param in with_grads if id(param) in made or not self._has_first]

    def suspect_of_moving(self, param: Tensor) -> None:
        """A step may be about to move it. The next backward will look."""
        self._suspect = self._suspect or (param, local(param.detach()).clone())

    def fail(self, accumulator: Accumulator, message: str) -> NoReturn:
        accumulator.spoil_window()
        self.release()
        raise AccumulationError(message)

    def check_untouched(self, accumulator: Accumulator, *, closing: bool) -> None:
        """Raise if anything has changed the window since the last micro.backward."""
        window = accumulator.window
        if window.phase is OPEN:
            if not accumulator.stepped_by_us:
                self._check_not_stepped(accumulator)
            if self._suspect is not None:
                (param, values), self._suspect = self._suspect, None
                if not torch.allclose(local(param.detach()), values, 0, 0, equal_nan=True):
                    self.fail(accumulator, RAW_STEP)
            changed = outdated(self._latest)
            if closing and self._first is not self._latest:
                changed += self._replaced_since_first()
            for param, old, _, _ in changed:
                if fault := _describe_change(accumulator, param, old):
                    self.fail(accumulator, fault)
            if self._zeroing.is_active and self._zeroing.was_zeroed(in_mid_window=True):
                self.fail(accumulator, f"A gradient was zeroed in mid-window, {_LOST}")
        elif not window.begun:
            for param in accumulator.model.holders():
                if param.grad is not None and has_values(param.grad):
                    name = accumulator.model.name(param)
                    fault = f"{name} has a gradient that no micro.backward made, {_FOREIGN}"
                    self.fail(accumulator, fault)
        elif window.phase not in UNUSABLE and accumulator.ownership.saw_late_backward():
            fault = f"Another backward has added to the closed window's gradients, {_FOREIGN}"
            self.fail(accumulator, fault)

    def _check_not_stepped(self, accumulator: Accumulator) -> None:
        weights = accumulator.steps
        early = accumulator.thorough or self._latest is self._first
        worth_a_look = (early and weights.is_cheap_to_read()) or weights.written()
        if worth_a_look and weights.moved(beyond_rounding=True):
            self.fail(accumulator, RAW_STEP)

    def _replaced_since_first(self) -> list[Stamp]:
        """Our own backwards write in place, so that by now only a replacement tells."""
        return [
            entry
            for entry in self._first
            if entry[0].grad is not entry[1] and entry[1] is not None and not entry[1].is_sparse
        ]

    def check_not_wiped(self, accumulator: Accumulator) -> None:
        """Just before a step: raise if the closed window's gradients are gone."""
        model, sample = accumulator.model, accumulator.ownership.sample
        if sample and accumulator.window.phase is READY:
            cleared = sample[0].grad is None and not model.grads()
            # Clipping edits them too, so the values must tell, where that costs no wait.
            edited = outdated(self._latest) if self._latest else []
            worth_a_look = edited and all(entry[0].is_cpu for entry in edited)
            if self._zeroing.is_active:
                worth_a_look = worth_a_look or self._zeroing.was_zeroed(in_mid_window=False)
            if cleared or (worth_a_look and not any(map(has_values, model.grads()))):
                self.fail(
                    accumulator,
                    "The gradients were cleared between the closing backward and the step, so the "
                    f"update would be lost. {_ZERO_GRAD}",
                )
        self.release()


def _watched(model: Model) -> list[Tensor]:
    """Not what may be an input, whose gradient a loop may use and zero as it likes."""
    if not model.adopted:
        return model.holders()
    return [p for p in model.holders() if id(p) not in model.adopted or id(p) in model.lasting]


def _describe_change(accumulator: Accumulator, param: Tensor, old: Tensor | None) -> str | None:
    """What is wrong with a gradient that is no longer `old`, or has been written, if anything."""
    model, new = accumulator.model, param.grad
    if old is None and new is not None and not has_values(new):
        return None  # zeros, which add nothing
    if old is not None and new is not old:
        if new is not None and any(adapter.replaces_grads for adapter in model.replicas.adapters):
            return None
        return (
            f"The gradient of {model.name(param)} was cleared or replaced in mid-window, by "
            f"zero_grad() or by another loader's block, {_LOST}"
        )
    if old is not None and not has_values(old):
        return f"The gradient of {model.name(param)} was zeroed in mid-window, {_LOST}"
    return (
        f"The gradient of {model.name(param)} changed in mid-window outside micro.backward, "
        f"{_FOREIGN} Clip with micro.step(..., max_grad_norm=), or only "
        "`if micro.sync_gradients:`, after micro.unscale(optimizer) if there is a scaler."
    )
