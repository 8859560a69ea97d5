"""Reading one pass: the next batch, and a careful look ahead."""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import AccumulationError
from .overwrites import OverwriteCheck
from .position import SourceState


class _NoBatch(enum.Enum):
    """Stands where a batch would. None may be a batch, and an enum keeps its identity in a copy."""

    END = enum.auto()


END: Any = _NoBatch.END


class Failure:
    """Stands for a batch whose loading raised. It has a place in the pass, as any batch has."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def release(self) -> Exception:
        """Give the error up. Its traceback leads back here, and that cycle would keep workers."""
        return self._errors.pop()


class Reader:
    """One pass over a loader. It counts the batches, and can tell whether another follows.

    Args:
        iterator: Yields the batches that are left in the pass.
        snapshot: Makes the source's state from the note on the batch last taken.
        taken: How many batches of the pass came before the iterator's first.
        notes: What the sampler says of each batch. A sampler runs ahead of the workers, so its
            notes wait in this queue for their batches.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        snapshot: Callable[[Any], SourceState | None] = lambda note: None,
        taken: int = 0,
        notes: deque[Any] | None = None,
    ) -> None:
        self.iterator = iterator
        self.taken = taken
        self.length: int | None = None  # batches in the pass; None for a stream
        self.note: Any = None  # on the batch last taken
        self.exhausted = False  # the iterator has been seen to end
        self.has_failed = False  # some batch has been a `Failure`
        self.iterator_reused = False  # a later pass has been handed the same iterator
        self.start_state: SourceState | None = None  # see `keep_start_state`
        self._snapshot = snapshot
        self._notes = notes
        self._pass_token = pass_token(iterator)
        self._ahead: deque[Any] = deque()  # batches, Failures and perhaps END: read, but not taken
        self._overwrites, self._window_overwrites = OverwriteCheck(), OverwriteCheck()

    # For the pass

    def take(self) -> Any:
        """The next batch, a `Failure` in its place, or END."""
        batch = self._ahead.popleft() if self._ahead else self._pull()
        if batch is not END:
            self.taken += 1
            if self._notes:
                self.note = self._notes.popleft()
        return batch

    def has_more(self, current: Any) -> bool:
        """Whether a batch follows `current`. Only a stream has to read it to know."""
        if self.length is not None:
            return self.taken < self.length
        if not self._ahead and not self.exhausted:
            self._look_ahead(current)
        return self._ahead[0] is not END if self._ahead else not self.exhausted

    def read_window(self, current: Any, count: int) -> list[tuple[Any, Any]]:
        """Read the `count` batches after `current`, or as many as there are, and keep them.

        Returns each with its note.
        """
        if self.length is not None:
            count = min(count, self.length - self.taken)
        if count <= 0:
            return []
        self._window_overwrites.expect_window(1 + count)
        held = [current, *(batch for batch in self._ahead if batch is not END)]
        before = [self._window_overwrites.remember(batch) for batch in held]
        while len(held) <= count and not (self._ahead and self._ahead[-1] is END):
            self._ahead.append(batch := self._pull())
            if batch is not END:
                held.append(batch)
                before.append(self._window_overwrites.remember(batch))
        self._window_overwrites.check_window(before, held)
        notes = itertools.chain(self._notes or (), itertools.repeat(None))
        return list(zip(held[1 : count + 1], notes, strict=False))

    def snapshot(self) -> SourceState | None:
        """What is needed to go on after the batch last taken. Ask before looking ahead."""
        return self._snapshot(self.note)

    def expect(self, length: int | None) -> None:
        """Take the pass to have `length` batches or, with None, to be a stream."""
        self.length = length

    # For the source

    def put_back(self, *batches: Any) -> None:
        """Make these the next ones to be taken."""
        self._ahead.extendleft(reversed(batches))

    def read_first(self) -> bool:
        """Read a batch now, which makes a lazy loader draw its order. Says if there was one."""
        if not self._ahead:
            self._ahead.append(self._pull())
            self.exhausted = False  # only a pass that has asked for more has seen the end
        return self._ahead[0] is not END

    def pass_over(self, count: int) -> None:
        """Read batches that were counted as taken. islice would call `iter()`, which may rewind."""
        for _ in range(count):
            next(self.iterator, None)

    def keep_start_state(self) -> None:
        """Take the snapshot for the pass's start now, because `read_first` is about to move it."""
        self.start_state = self.snapshot()

    def mark_exhausted(self) -> None:
        self.exhausted = True

    def give_way_to(self, later: Reader) -> None:
        """Another pass has been opened on the same loader while this one is still open."""
        self.iterator_reused |= later.iterator is self.iterator

    def close(self) -> list[Any]:
        """Give up the batches that were read ahead."""
        ahead, self._ahead = self._ahead, deque()
        return [batch for batch in ahead if not isinstance(batch, (_NoBatch, Failure))]

    def _pull(self) -> Any:
        if self.exhausted:
            return END
        token = self._pass_token
        if self.iterator_reused or (token is not None and pass_token(self.iterator) is not token):
            # That does no harm if this pass had all of its batches:
            #     for batch in train:
            #         if train.state.end_of_dataloader:
            #             evaluate(train)
            if self.taken == self.length:
                self.exhausted = True
                return END
            raise AccumulationError(
                "Another pass over this loader has used this pass's iterator, so batches would be "
                "lost or repeated. A DataLoader with persistent_workers=True, like a generator, "
                "has only one. Give the nested loop a loader of its own."
            )
        try:
            batch = next(self.iterator, END)
        except Exception as error:  # raised in the batch's turn, after any that come before it
            self.has_failed = True
            return Failure(error)
        self.exhausted = batch is END
        return batch

    def _look_ahead(self, current: Any) -> None:
        before = self._overwrites.remember(current)
        try:
            self._ahead.append(self._pull())
        except AccumulationError:  # the next `take` raises it again: let this batch train first
            return
        self._overwrites.check(before, current, self._ahead[0])


def pass_token(iterator: object) -> object:
    """An object that is replaced when persistent workers' iterator is rewound, else None.

    It shows a loop over the unwrapped DataLoader, of which the source knows nothing. Both
    attributes are private to torch.
    """
    if getattr(iterator, "_persistent_workers", False):
        return getattr(iterator, "_sampler_iter", None)
    return None
