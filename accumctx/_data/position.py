"""A point in a loader's data."""

from __future__ import annotations

from typing import Any, NamedTuple

# What a source needs to repeat a pass: plain data of its own design, which checkpoints hold.
SourceState = dict[str, Any]


class Position(NamedTuple):
    """A point in a loader's data from which reading can start again.

    Attributes:
        source_state: From `Reader.snapshot` or, between passes, from `Source.between_passes`.
        index: How many batches of the pass lie behind it, filler included.
        begun: False between passes, where the next pass's order is yet to be drawn.
        exhausted: This rank has no data left in the pass.
        known_length: How many batches the pass is known to have on its longest rank.
    """

    source_state: SourceState | None
    index: int = 0  # type: ignore[assignment]  # it hides tuple.index
    begun: bool = True
    exhausted: bool = False
    known_length: int = 0
