"""The optimizers and schedulers that a loader has been shown."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer


class Update(NamedTuple):
    """The checked arguments of `micro.step` or `loader.gate`."""

    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    max_grad_norm: float | None
    skip_nonfinite: bool


class Optimizers:
    """Hears of their steps, and remembers which gated schedulers are due to move."""

    def __init__(self) -> None:
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # For each gated scheduler: have the weights moved since its last call? A load may come
        # before `gate`, so this may be longer than `_followed`.
        self.scheduler_due: list[bool] = []
        self._followed: list[weakref.ref[Optimizer]] = []  # each gated scheduler's optimizer

    def watch(self, optimizer: Optimizer, before_step: Callable[[Optimizer], None]) -> None:
        """Have the method `before_step` called before each step, without keeping its object."""
        if optimizer in self.known:
            return
        method = weakref.WeakMethod(before_step)

        def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if (call := method()) is not None:
                call(optimizer)

        with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ takes no hooks
            weakref.finalize(self, optimizer.register_step_pre_hook(hook).remove)
        self.known.add(optimizer)

    def add_scheduler(self, optimizer: Optimizer) -> int:
        """The place in `scheduler_due` of a scheduler that is to move when `optimizer` has."""
        self._followed.append(weakref.ref(optimizer))
        self.scheduler_due += [False] * (len(self._followed) - len(self.scheduler_due))
        return len(self._followed) - 1

    def note_moved(self, optimizer: Optimizer) -> None:
        for place, followed in enumerate(self._followed):
            self.scheduler_due[place] |= followed() is optimizer

    def note_scheduler_moved(self, place: int) -> None:
        self.scheduler_due[place] = False

    def load_scheduler_due(self, saved: list[bool]) -> None:
        self.scheduler_due[: len(saved)] = saved


def params_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


def params_by_id(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    return {id(param): param for param in params_of(optimizers)}


def step_scheduler(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    # Spare it torch's warning that it runs before its optimizer, after a resume or behind a gate.
    if getattr(scheduler, "optimizer", None) is not None:
        scheduler.optimizer._opt_called = True
    scheduler.step(*args, **kwargs)
