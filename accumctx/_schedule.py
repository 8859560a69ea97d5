"""Where windows end in a pass of known length: `steps` and `tail` as arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, SupportsIndex, get_args

from ._errors import integer

Steps = SupportsIndex | Callable[[int], SupportsIndex]
Tail = Literal["step", "carry", "drop"]


class Schedule:
    def __init__(self, steps: Steps | None, tail: Tail) -> None:
        if tail not in get_args(Tail):
            raise ValueError(f"tail must be 'step', 'carry' or 'drop', got {tail!r}.")
        self.tail = tail
        self._steps: int | Callable[[int], SupportsIndex] = (
            steps if callable(steps) else integer("steps", 1 if steps is None else steps)
        )

    def steps(self, global_step: int) -> int:
        """Micro-batches in the window that follows `global_step` finished ones."""
        if isinstance(self._steps, int):
            return self._steps
        return integer(f"steps({global_step})", self._steps(global_step))

    def full_windows(self, batches: int, global_step: int) -> tuple[int, int]:
        """How many full windows `batches` make, and how many batches are left over."""
        if isinstance(self._steps, int):
            return divmod(batches, self._steps)
        windows = 0
        while batches and (steps := self.steps(global_step + windows)) <= batches:
            batches -= steps
            windows += 1
        return windows, batches

    def total_steps(self, length: int, epochs: int) -> int:
        if self.tail == "carry":
            return self.full_windows(length * epochs, 0)[0]
        total = 0
        for _ in range(epochs):
            windows, left_over = self.full_windows(length, total)
            total += windows + (self.tail == "step" and left_over > 0)
        return total
