"""Watching and skipping the indices that a sampler gives to its DataLoader."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .._guesses.loaders import working_length


class TapNote(NamedTuple):
    """What a `Tap` saw of one batch."""

    samples: int | None  # None where the sampler gives single indices
    checksum: int  # of the pass's indices, up to and including this batch's


class Tap:
    """Stands in for a sampler for one pass: skips batches unloaded, and notes the rest.

    Args:
        sampler: Gives the indices.
        skip: How many batches to leave out at the start.
        before_iter: Called just before each `iter(sampler)`, until `forget_callback`.
    """

    def __init__(
        self, sampler: Iterable[Any], skip: int, before_iter: Callable[[], None] | None
    ) -> None:
        self.notes: deque[TapNote] = deque()
        self.skipped_checksum = 0
        self._checksum = 0
        self._sampler = sampler
        self._skip = skip
        self._before_iter = before_iter
        self._indices: Iterator[Any] = iter(())
        self._drawn: list[Any] = []  # by `start`, and yet to be handed on
        self._started = False
        self._ended = False  # the sampler ran out within `start`

    def __iter__(self) -> Iterator[Any]:
        # As eager as the sampler itself, so that random numbers are drawn in the same order.
        if self._before_iter is not None:
            self._before_iter()
        self._indices = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        if not self._started:
            self.start()
        if self._ended:
            raise StopIteration
        indices = self._drawn.pop() if self._drawn else next(self._indices)
        self._checksum = _extend(self._checksum, indices)
        self.notes.append(TapNote(working_length(indices), self._checksum))
        return indices

    def start(self) -> None:
        """Skip now, and make the sampler draw its order even if nothing is to be skipped."""
        if self._started:
            return
        self._started = True
        # Only `next`: a sampler that is its own iterator would take `iter()` for a new pass.
        try:
            for _ in range(self._skip):
                self.skipped_checksum = _extend(self.skipped_checksum, next(self._indices))
            self._drawn.append(next(self._indices))
        except StopIteration:
            self._ended = True
        self._checksum = self.skipped_checksum

    def forget_callback(self) -> None:
        """Break a cycle that would keep workers alive: loader, iterator, tap, callback, loader."""
        self._before_iter = None


def _extend(checksum: int, indices: Any) -> int:
    return zlib.crc32(repr(indices).encode(), checksum)
