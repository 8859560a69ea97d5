"""Reading one pass: the next batch, a careful look ahead, and the point that it has reached."""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._batches import arrays_in
from .._errors import AccumulationError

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
        self._attempts = _attempts(iterator)
        self.taken = taken
        self.length: int | None = None  # batches in the pass; None for a stream
        self.note: Any = None  # on the batch last taken
        self.exhausted = False  # the iterator has been seen to end
        self.has_failed = False  # some batch has been a `Failure`
        self.iterator_reused = False  # a later pass has been handed the same iterator
        self.start_state: SourceState | None = None  # a snapshot from before `read_first` moved it
        self._snapshot = snapshot
        self._notes = notes
        self._pass_token = pass_token(iterator)
        self._ahead: deque[Any] = deque()  # batches, Failures and perhaps END: read, but not taken
        self._overwrites, self._window_overwrites = _OverwriteCheck(), _OverwriteCheck()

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
        if self._window_overwrites.finds_harm(before, held):
            raise AccumulationError(
                "Reading a whole window, to count its totals, overwrote the current batch: the "
                "loader reuses its buffers, and training would see the wrong data. Yield copies "
                "(batch.clone())."
            )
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
        batch = next(self._attempts)
        self.has_failed |= type(batch) is Failure
        self.exhausted = batch is END
        return batch

    def _look_ahead(self, current: Any) -> None:
        before = self._overwrites.remember(current)
        try:
            self._ahead.append(self._pull())
        except AccumulationError:  # the next `take` raises it again: let this batch train first
            return
        if self._overwrites.finds_harm([before], [current, self._ahead[0]]):
            raise AccumulationError(
                "Reading one batch ahead, to find the stream's end, overwrote the current batch: "
                "the stream reuses its buffers, and training would see the wrong data. Yield "
                'copies (batch.clone()), or use wrap(..., tail="carry"), which reads nothing ahead '
                "(but cannot go with totals=)."
            )


def _attempts(iterator: Iterator[Any]) -> Iterator[Any]:
    """Each batch, or a `Failure` to be raised in its turn, and then END for ever.

    An error's traceback keeps all of its callers alive, but only as far up as a generator.
    """
    while True:
        try:
            yield next(iterator, END)
        except Exception as error:
            yield Failure(error)


def pass_token(iterator: object) -> object:
    """An object that is replaced when persistent workers' iterator is rewound, else None.

    It shows a loop over the unwrapped DataLoader, of which the source knows nothing. Both
    attributes are private to torch.
    """
    if getattr(iterator, "_persistent_workers", False):
        return getattr(iterator, "_sampler_iter", None)
    return None


# Batches that reading ahead overwrites


class _Remembered(NamedTuple):
    """A batch as it was before the next one was read."""

    arrays: list[Any]
    contents: list[Any] | None  # one for each array; None where they need not be compared


class _OverwriteCheck:
    """Sees whether reading ahead changes an earlier batch, as it does with a stream like this:

        for row in rows:
            buffer.copy_(row)
            yield buffer

    Comparing values takes a copy of the batch. So it is done on the first look ahead, and after
    that only while one batch shares memory with the next.
    """

    def __init__(self) -> None:
        self._may_reuse_memory = True
        self._longest_window = 0

    def expect_window(self, batches: int) -> None:
        """A ring of buffers that was long enough so far may be too short for a longer window."""
        if batches > self._longest_window:
            self._longest_window, self._may_reuse_memory = batches, True

    def remember(self, current: Any) -> _Remembered | None:
        """None for a batch that cannot be looked into, which is no reason to stop a loop."""
        try:
            arrays = arrays_in(current)
            contents = [_contents(array) for array in arrays] if self._may_reuse_memory else None
        except Exception:
            return None
        return _Remembered(arrays, contents)

    def finds_harm(self, before: list[_Remembered | None], batches: list[Any]) -> bool:
        """Whether any of `batches` is not as it was `before`. The newest need no entry there."""
        for old, now in zip(before, batches, strict=False):
            if old is not None and (_arrays_replaced(old, now) or _values_changed(old)):
                return True
        with suppress(Exception):
            arrays = [old.arrays for old in before if old is not None]
            arrays += map(arrays_in, batches[len(before) :])
            if len(arrays) > 1:
                addresses = [set(map(_address, each)) for each in arrays]
                self._may_reuse_memory = len(set().union(*addresses)) < sum(map(len, addresses))
        return False


def _arrays_replaced(before: _Remembered, current: Any) -> bool:
    """A stream that refills one dict replaces the arrays rather than their values."""
    try:
        now = arrays_in(current)
    except Exception:  # the stream has closed the file that this batch reads from
        return True
    # A lazy batch, as np.load() gives, makes new arrays whenever it is asked.
    return not _are_same(now, before.arrays) and _are_same(now, arrays_in(current))


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _values_changed(before: _Remembered) -> bool:
    if before.contents is None:
        return False
    return not all(map(_equal, map(_contents, before.arrays), before.contents))


def _is_dense(array: Any) -> bool:
    return type(array) is Tensor and array.layout is torch.strided and not array.is_nested


def _address(array: Any) -> int:
    if isinstance(array, Tensor):
        return array.data_ptr() if _is_dense(array) else id(array)
    return int(getattr(array, "__array_interface__", {}).get("data", [id(array)])[0])


def _contents(array: Any) -> Any:
    """Bytes where they are cheap to read (NumPy's writes are not counted), else a write count."""
    if not isinstance(array, Tensor):
        values = array.__array__()  # a data frame makes new objects each time, at new addresses
        return b"" if values.dtype.hasobject and values is not array else values.tobytes()
    if _is_dense(array) and array.is_cpu:
        copied = array.detach().clone(memory_format=torch.contiguous_format)
        return copied.view(-1).view(torch.uint8)  # as bytes, a NaN equals itself
    return _torch.version(array)


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)
