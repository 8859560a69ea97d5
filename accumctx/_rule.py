"""`steps=` and `tail=`: how many batches make a window, and what becomes of those left over."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, SupportsIndex, get_args

from ._errors import integer

Steps = SupportsIndex | Callable[[int], SupportsIndex]
Tail = Literal["step", "carry", "drop"]
TAILS: tuple[Tail, ...] = get_args(Tail)


class Rule:
    """How one wrapped loader cuts its passes, unless a `WindowSampler` has planned them."""

    def __init__(self, steps: Steps | None, tail: Tail) -> None:
        if tail not in TAILS:
            raise ValueError(f"tail must be 'step', 'carry' or 'drop', got {tail!r}.")
        self.tail = tail
        self._steps = steps
        # 0 if a function gives them.
        self.fixed_steps = 0 if callable(steps) else integer("steps", 1 if steps is None else steps)
        # Answers of `full_windows`, as a loop may ask for len() or total_steps() on each batch.
        self._walked: dict[tuple[int, int, int], tuple[int, int]] = {}

    def steps(self, global_step: int) -> int:
        """Micro-batches in the window that follows `global_step` finished ones."""
        if not callable(self._steps):
            return self.fixed_steps
        return integer(f"steps({global_step})", self._steps(global_step))

    def drops(self, length: int | None, first_place: int, steps: int) -> bool:
        """Whether a window that starts at `first_place` is left out for being short."""
        return self.tail == "drop" and length is not None and first_place + steps > length

    def full_windows(self, batches: int, global_step: int) -> tuple[int, int]:
        """How many full windows `batches` make, and how many batches are left over."""
        if self.fixed_steps:
            return divmod(batches, self.fixed_steps)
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

    def total_steps(self, length: int, epochs: int) -> int:
        """The windows in `epochs` passes of `length` batches, from the start of a run."""
        if self.tail == "carry":
            return self.full_windows(length * epochs, 0)[0]
        total = 0
        for _ in range(epochs):
            windows, left_over = self.full_windows(length, total)
            total += windows + (self.tail == "step" and left_over > 0)
        return total
