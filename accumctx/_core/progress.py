"""How far a run has come: its count of windows, its current batch, and where it would resume."""

from __future__ import annotations

from typing import NamedTuple

from .._data import Position
from .counts import WindowCounts
from .rules import Slot

# Batches that an unfinished window took from earlier passes, as (the first one, how many).
# The position is None where the loader has since been replaced.
Carried = tuple[tuple[Position | None, int], ...]


class ResumePoint(NamedTuple):
    """How a pass starts. A checkpoint is the resume point of the pass that a load makes."""

    epoch: int = 0
    position: Position | None = None
    carried: Carried = ()
    micro_step: int = 0  # the place in its window of the batch at `position`
    loaded: bool = False  # from a checkpoint: seek to `position`, and replay `carried` first

    def is_in_mid_pass(self) -> bool:
        return bool(self.carried) or (self.position is not None and self.position.begun)


class Turn:
    """One turn of the user's loop: a batch's slot, and what has happened on that batch."""

    # Defaults stand on the class, so that a batch pays only for what differs.
    entered = False  # a block has been entered on it
    interrupted = False  # the latest such block ended in an exception
    counts: WindowCounts | None = None  # of its window, under `wrap(totals=)`
    finished_window = 0  # the number, from 1, of the window that was counted on it

    def __init__(self, slot: Slot, samples: int | str | None) -> None:
        self.slot = slot
        self.samples = samples  # or why they cannot be counted; None until they are counted

    def revise(self, slot: Slot) -> None:
        self.slot = slot

    def note_samples(self, samples: int | str) -> None:
        self.samples = samples

    def note_counts(self, counts: WindowCounts) -> None:
        self.counts = counts

    def note_entered(self) -> None:
        self.entered, self.interrupted = True, False

    def note_interrupted(self) -> None:
        self.interrupted = True

    def note_finished(self, window_number: int) -> None:
        self.finished_window = window_number


class Progress:
    """The run's one `global_step`. It is an object so that passes can read it, but not the run."""

    def __init__(self, global_step: int = 0) -> None:
        self.global_step = global_step

    def count_window(self, turn: Turn) -> None:
        """Count the window that `turn` closes, once however many models it has."""
        if not turn.finished_window:
            self.global_step += 1
            turn.note_finished(self.global_step)

    def windows_before(self, turn: Turn) -> int:
        """`global_step` as it was when the training pass yielded its current `turn`."""
        return turn.finished_window - 1 if turn.finished_window else self.global_step
