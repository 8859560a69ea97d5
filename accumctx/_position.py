"""Plain records of where a run stands: the current batch, and a pass's start."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ._data import Position, SourceState


class Slot:
    """One batch's place in its pass and its window."""

    # Defaults stand on the class, so that a batch pays only for what differs.
    last: bool | None = None  # None: a stream that has not been read ahead
    filler = False
    count: int | str | None = None  # samples, or why they cannot be counted; None: not counted
    tensors: list[Any] | None = None  # kept in the first window only, to look for ignored labels
    order: SourceState | None = None  # the source's state just after a closing batch
    exhausted = False  # that state was taken after this rank's data had ended
    entered = False  # a block was entered on this batch
    interrupted = False  # the latest such block ended in an exception
    finished = False  # its window has been counted in global_step

    def __init__(self, index: int, micro_step: int, steps: int, global_step: int) -> None:
        self.index = index
        self.micro_step = micro_step
        self.steps = steps
        self.global_step = global_step  # windows before this one
        self.closing = micro_step + 1 >= steps
        self.remaining = steps - micro_step - 1  # batches that the window is still expected to get


@dataclass
class Bookmark:
    """How a pass starts. A checkpoint is the bookmark of the pass that a resume makes."""

    global_step: int = 0
    epoch: int = 0
    mark: Position | None = None
    # The unfinished window's batches from earlier passes, as (start, how many).
    # The start is None where the loader has since been replaced.
    carried: list[tuple[Position | None, int]] = field(default_factory=list)
    micro_step: int = 0
    resumed: bool = False  # from a checkpoint: seek to `mark`, and replay `carried` first
