"""The optimizers and schedulers that a loader has been shown."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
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
    """Steps them, and remembers which gated schedulers are due to move."""

    def __init__(self) -> None:
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.is_stepping = False  # the step that is running is ours, and not the loop's
        self._was_reported = False
        # For each gated scheduler: have the weights moved since its last call? A load may come
        # before `gate`, so this may be longer than `_followed`.
        self.scheduler_due: list[bool] = []
        self._followed: list[weakref.ref[Optimizer]] = []  # each gated scheduler's optimizer

    def add(self, optimizer: Optimizer) -> None:
        self.known.add(optimizer)

    def step(self, optimizer: Optimizer) -> bool:
        """Step it ourselves. Returns whether torch reported that it, or one inside it, stepped."""
        self.is_stepping, self._was_reported = True, False
        try:
            optimizer.step()
        finally:
            self.is_stepping = False
        self.note_moved(optimizer)
        return self._was_reported

    def note_reported(self) -> None:
        self._was_reported = True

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
    return {
        id(p): p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]
    }


def note_optimizer_called(scheduler: Any) -> None:
    """Spare a scheduler torch's warning that it runs first, after a resume or behind a gate."""
    if getattr(scheduler, "optimizer", None) is not None:
        scheduler.optimizer._opt_called = True
