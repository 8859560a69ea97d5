"""Where windows end. A rule turns a pass's batches into slots, and never sees a tensor."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, SupportsIndex, get_args

from typing_extensions import override

from .._errors import integer

Steps = SupportsIndex | Callable[[int], SupportsIndex]
Tail = Literal["step", "carry", "drop"]
TAILS: tuple[Tail, ...] = get_args(Tail)


class Slot(NamedTuple):
    """One batch's place in its pass and in its window."""

    place: int  # in the pass, from 0; negative for a batch that is replayed from an earlier pass
    micro_step: int  # in the window, from 0
    steps: int  # the batches of a full window
    batches_to_come: int  # that this window is still expected to get
    closing: bool
    last: bool | None  # of its pass; None on a stream that has not been read ahead
    filler: bool

    @classmethod
    def before(cls, place: int, micro_step: int) -> Slot:
        """What stands in for the previous slot when a pass starts at this place."""
        return cls(place - 1, micro_step - 1, 0, 0, False, False, False)

    @classmethod
    def in_mid_window(cls, place: int, micro_step: int, steps: int, filler: bool) -> Slot:
        """A slot that ends neither its window nor its pass, wherever in them it is."""
        return cls(place, micro_step, steps, steps - micro_step - 1, False, False, filler)


class Batches(Protocol):
    """What a rule may ask of a pass's data."""

    length: int | None  # of the pass, on its longest rank; None for a stream
    is_filler: bool  # the batch last taken

    @property
    def note(self) -> Any:
        """What the sampler said of the batch last taken."""

    def take(self, place: int) -> bool:
        """Move to the next batch, and say whether there was one."""

    def may_be_longer_elsewhere(self, place: int) -> bool:
        """Whether other ranks, which have yet to be asked, may make the pass longer."""

    def stream_ends(self, place: int, *, read_ahead: bool) -> bool | None:
        """Whether the batch last taken is a stream's last; None if that was not looked into."""

    def mark_window_end(self) -> None:
        """Remember the point after the batch last taken, for a checkpoint."""


class WindowRule(abc.ABC):
    """How one wrapped loader cuts its passes into windows."""

    tail: Tail = "step"

    @abc.abstractmethod
    def next_slot(self, batches: Batches, previous: Slot, global_step: int) -> Slot | None:
        """Take the batch after `previous` and give it a slot. None if the pass is over."""

    @abc.abstractmethod
    def total_steps(self, length: int, epochs: int) -> int:
        """The windows in `epochs` passes of `length` batches, from the start of a run."""

    def steps(self, global_step: int) -> int:
        """Micro-batches in the window that follows `global_step` finished ones."""
        return 1

    def revised(self, batches: Batches, slot: Slot) -> Slot:
        """The latest slot again, now that the other ranks' lengths are known."""
        return slot

    def drops(self, length: int | None, first_place: int, steps: int) -> bool:
        """Whether a window that starts at `first_place` is left out for being short."""
        return self.tail == "drop" and length is not None and first_place + steps > length


class CountRule(WindowRule):
    """A window is `steps` batches, and `tail` says what becomes of those that are left over."""

    def __init__(self, steps: Steps | None, tail: Tail) -> None:
        if tail not in TAILS:
            raise ValueError(f"tail must be 'step', 'carry' or 'drop', got {tail!r}.")
        self.tail = tail
        self._steps: int | Callable[[int], SupportsIndex] = (
            steps if callable(steps) else integer("steps", 1 if steps is None else steps)
        )

    @override
    def steps(self, global_step: int) -> int:
        if isinstance(self._steps, int):
            return self._steps
        return integer(f"steps({global_step})", self._steps(global_step))

    @override
    def next_slot(self, batches: Batches, previous: Slot, global_step: int) -> Slot | None:
        place, length = previous.place + 1, batches.length
        if previous.last or (length is not None and place >= length):
            return None
        if previous.closing:
            micro_step, steps = 0, self.steps(global_step)
        else:
            micro_step, steps = previous.micro_step + 1, previous.steps or self.steps(global_step)
        if self.tail == "drop" and self.drops(length, place - micro_step, steps):
            # A short rank must reach one block to learn whether the others can fill the window.
            if not batches.may_be_longer_elsewhere(place):
                return None
        if not batches.take(place):
            return None
        return self._slot(batches, place, micro_step, steps)

    @override
    def revised(self, batches: Batches, slot: Slot) -> Slot:
        revised = self._slot(batches, slot.place, slot.micro_step, slot.steps)
        return revised._replace(filler=slot.filler)

    def _slot(self, batches: Batches, place: int, micro_step: int, steps: int) -> Slot:
        to_come = steps - micro_step - 1
        full = to_come <= 0
        if full:
            batches.mark_window_end()  # now, as several ranks read a stream ahead even here
        closes_short_windows = self.tail == "step"
        last: bool | None
        if batches.length is None:
            # Never past a window's end: the next batch may be made from the updated weights.
            last = batches.stream_ends(place, read_ahead=closes_short_windows and not full)
        else:
            left = batches.length - place - 1
            last = left <= 0
            if closes_short_windows and left < to_come:
                to_come = left
        short = not full and closes_short_windows and last is True
        if short:
            batches.mark_window_end()
        return Slot(place, micro_step, steps, to_come, full or short, last, batches.is_filler)

    def full_windows(self, batches: int, global_step: int) -> tuple[int, int]:
        """How many full windows `batches` make, and how many batches are left over."""
        if isinstance(self._steps, int):
            return divmod(batches, self._steps)
        if not batches:
            return 0, 0
        # The first size is part of the question, for a function that reads a changing setting.
        question = batches, global_step, self.steps(global_step)
        if question not in self._walked:
            windows = 0
            while batches and (steps := self.steps(global_step + windows)) <= batches:
                batches -= steps
                windows += 1
            self._walked[question] = windows, batches
        return self._walked[question]

    @functools.cached_property
    def _walked(self) -> dict[tuple[int, int, int], tuple[int, int]]:
        """Answers of `full_windows`, as a loop may ask for len() or total_steps() on each batch."""
        return {}

    @override
    def total_steps(self, length: int, epochs: int) -> int:
        if self.tail == "carry":
            return self.full_windows(length * epochs, 0)[0]
        total = 0
        for _ in range(epochs):
            windows, left_over = self.full_windows(length, total)
            total += windows + (self.tail == "step" and left_over > 0)
        return total


class PlanRule(WindowRule):
    """A `WindowSampler` has planned the windows, and a note on each batch tells its place."""

    @override
    def next_slot(self, batches: Batches, previous: Slot, global_step: int) -> Slot | None:
        place = previous.place + 1
        if not batches.take(place):
            return None
        plan = batches.note
        to_come = plan.steps - plan.micro_step - 1
        closing = to_come == 0
        if closing:
            batches.mark_window_end()
        last = closing and plan.in_last_window
        return Slot(place, plan.micro_step, plan.steps, to_come, closing, last, plan.filler)

    @override
    def total_steps(self, length: int, epochs: int) -> int:
        raise AssertionError("A planned pass has no length. Its source counts the windows.")
