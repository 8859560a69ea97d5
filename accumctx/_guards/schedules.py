"""Errors for a learning-rate schedule that does not move once for each update."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler

from .._errors import UNLESS_STRICT, AccumulationError
from .._passes import Turn
from .._torch import instances_of, rate_of

_ON_EVERY_BATCH = (
    "The schedule moves on every micro-batch, so the learning rate depends on `steps`. Replace "
    "scheduler.step() with micro.step(optimizer, scheduler), or step the scheduler that "
    "loader.gate(optimizer, scheduler) returns. Make a rate that you set yourself a function of "
    "loader.state.global_step."
)


class Schedules:
    """What one run knows of its schedulers."""

    def __init__(self) -> None:
        self.loaded_counts: list[int] = []  # from a checkpoint, until the first step after it
        self.optimizer: weakref.ref[Optimizer] | None = None  # the latest to have stepped
        self.rate: Any = None  # its own, as last seen
        # StepLR's rate may stay the same for many moves, so these are watched as well.
        self.watched: list[weakref.ref[Any]] = []
        self._given: list[weakref.ref[Any]] = []  # to `micro.step` or a gate
        self._followed: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._counts: list[int] = []  # of the watched, as last seen
        self._moves: list[Turn] = []  # the latest batches in a row before which it has moved

    def note_given(self, schedulers: Iterable[Any]) -> None:
        for counter in filter(None, map(_counter_in, schedulers)):
            if not any(each() is counter for each in self._given):
                self._given = _with(self._given, [counter])
                self.watched = _with(self.watched, [counter])

    def follow(self, optimizer: Optimizer) -> None:
        """It has stepped, and bears the mark that a scheduler leaves. Find any that we lack."""
        if optimizer not in self._followed:
            self._followed.add(optimizer)
            if not any(_drives(each(), optimizer) for each in self._given):
                found = [each for each in instances_of(LRScheduler) if _drives(each, optimizer)]
                self.watched = _with(self.watched, found)

    def check_pace(self, optimizer: Optimizer, turn: Turn) -> None:
        """At a batch's first block."""
        old_rate, old_counts = self.rate, self._counts
        self.rate, self._counts = rate_of(optimizer), _counts_of(self.watched)
        # Comparing a rate that is a tensor would make the host wait.
        is_tensor = isinstance(self.rate, Tensor) or isinstance(old_rate, Tensor)
        if self._counts == old_counts and (is_tensor or self.rate == old_rate):
            return
        is_in_a_row = self._moves and self._moves[-1].place == turn.place - 1
        self._moves = [*self._moves[-3:], turn] if is_in_a_row else [turn]
        # One move in mid-window is a plateau scheduler or a hand-set rate; a run of them is not.
        if len(self._moves) >= 3 and sum(each.micro_step > 0 for each in self._moves) >= 2:
            raise AccumulationError(_ON_EVERY_BATCH)

    def counts_to_save(self) -> list[int]:
        return self.loaded_counts or sorted(_counts_of(self._given))

    def check_loaded(self) -> None:
        """At the first step after a load."""
        # Nothing says which was which, so each is held to the least that it can have been.
        for count, saved in zip(sorted(_counts_of(self._given)), self.loaded_counts, strict=False):
            if count < saved:
                raise AccumulationError(
                    f"The scheduler has started again: it had moved {saved} times when the "
                    f"loader's state was saved, and now {count}. Save and load "
                    "scheduler.state_dict() too; with Accelerate, call "
                    f"accelerator.register_for_checkpointing(scheduler). {UNLESS_STRICT}"
                )
        self.loaded_counts = []


def step_once(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Step it. Accelerate's moves the one inside it for each rank."""
    inner = getattr(scheduler, "scheduler", None)
    before = getattr(inner, "last_epoch", None)
    scheduler.step(*args, **kwargs)
    if inner is not None and before is not None and not (args or kwargs):
        if (moves := inner.last_epoch - before) > 1:
            raise AccumulationError(
                f"{type(scheduler).__name__}.step() moved its schedule {moves} times for one "
                "update, so the schedule depends on the number of ranks. Leave the scheduler out "
                "of accelerator.prepare(), and give it a length of loader.total_steps(epochs)."
            )


def _counter_in(scheduler: Any) -> Any:
    """The scheduler that counts this one's moves, or None."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate's holds the real one
    if isinstance(scheduler, ChainedScheduler):
        return _counter_in(scheduler._schedulers[0])
    return scheduler if type(getattr(scheduler, "last_epoch", None)) is int else None


def _drives(scheduler: Any, optimizer: Optimizer) -> bool:
    """By the groups, which a wrapper shares. Only `vars` is asked, as a gate passes names on."""
    fields = getattr(scheduler, "__dict__", {})
    groups = getattr(fields.get("optimizer"), "param_groups", None)
    return groups is optimizer.param_groups and "last_epoch" in fields


def _with(refs: list[weakref.ref[Any]], schedulers: list[Any]) -> list[weakref.ref[Any]]:
    return [each for each in refs if each() is not None] + list(map(weakref.ref, schedulers))


def _counts_of(refs: list[weakref.ref[Any]]) -> list[int]:
    return [int(each.last_epoch) for ref in refs if (each := ref()) is not None]
