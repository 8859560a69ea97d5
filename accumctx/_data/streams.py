"""Loaders with no state and no sampler. They find their place by reading up to it again."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import Sampler

from .. import _randomness
from .._batches import LazyChecksum
from . import loaders
from .loaders import SourceState
from .reader import AFRESH, END, Position, Reader
from .sources import Source


class StreamSource(Source):
    """Any iterable.

    If a resumed pass starts as the saved one did, it is read past what was trained. Otherwise the
    loop has put it in its place, or it draws at random, and it goes on from where it is.
    Checkpoints hold these keys:

    - "first": a checksum of the first batch.
    - "before": what earlier passes took from an iterator that goes on from pass to pass.
    - the random generators as the pass began, unless the loader is a bare iterator.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._goes_on = isinstance(loader, Iterator) and not self._rewinds(loader)
        # A shuffle repeats only under the randomness that drew it. But so would the first batch of
        # a generator that draws each one at random, and that has no place to be read up to.
        self._may_shuffle = not self._goes_on or loaders.reads_from(loader, Sampler)
        self._so_far: SourceState | None = None  # of an iterator that goes on, once it is read

    def serves_every_rank(self) -> bool:
        return False  # the checksum is of one rank's batch

    def obstacle(self, position: Position) -> str | None:
        has_race = getattr(self.loader, "num_workers", 0) > 1
        if not (position.index and has_race) or getattr(self.loader, "in_order", True):
            return None
        return (
            "With in_order=False the order of batches depends on timing, so it cannot be "
            "repeated. Build the DataLoader with in_order=True."
        )

    def open(self, position: Position = AFRESH) -> Reader:
        if position.exhausted:
            return super().open(position)
        saved = position.source_state or {}
        with _randomness.forked() if "torch" in saved else nullcontext():
            loaders.restore_randomness(self.loader, saved)
            reader = super().open(position)
            state: Any = reader.snapshot()
            here = self._so_far or {"first": _checksum_of_next(reader), "before": 0}
            state.setdefault("first", here["first"])
            if position.begun:
                try:
                    self._seek(reader, position, state, here)
                except BaseException:
                    super().close(reader)
                    raise
        return reader

    def _open(self, position: Position) -> Reader:
        state = dict(position.source_state or self._so_far or {})
        if not state and self._may_shuffle:
            state = loaders.generator_states(self.loader) | _randomness.get_state(beyond_torch=True)
        state.setdefault("before", 0)
        if position.exhausted:
            return Reader(iter(()), lambda note: state, taken=self.length() or 0)
        return Reader(iter(self.loader), lambda note: state)

    def _seek(
        self, reader: Reader, position: Position, state: SourceState, here: SourceState
    ) -> None:
        """`state` says how the saved pass began, and `here` where the loader stands."""
        index = self._own_batches_before(position)
        if int(here["first"]) == int(state["first"]):
            for _ in range(state["before"] + index - here["before"]):
                if reader.take() is END:
                    raise self.lost_place(
                        "The loader starts as it did when the state was saved, but ends before "
                        f"the {index} batches that were trained. Build it as it was built then, "
                        "and leave skipping those batches to wrap()."
                    )
        reader.taken = index

    def close(self, reader: Reader) -> None:
        state = reader.snapshot()
        if self._goes_on and reader.taken and state is not None and "first" in state:
            self._so_far = {**state, "before": state["before"] + reader.taken}
        super().close(reader)


class SequenceSource(Source):
    """A list of batches, or anything else that is read by index. A position is just an index."""

    kind = "sequence"
    resumable = True

    def _open(self, position: Position) -> Reader:
        start, length = self._own_batches_before(position), len(self.loader)
        return Reader(map(self.loader.__getitem__, range(start, length)), taken=start)


class SequenceWithOrder(StreamSource):
    """A sequence with an `__iter__` of its own, which may shuffle. No loop can have placed it."""

    kind = "sequence"
    resumable = True

    def serves_every_rank(self) -> bool:
        return True  # or it shows that it has another order

    def _seek(
        self, reader: Reader, position: Position, state: SourceState, here: SourceState
    ) -> None:
        if int(here["first"]) == int(state["first"]) or not position.index:
            super()._seek(reader, position, state, here)
        elif self.strict:
            raise self.lost_place(
                f"{type(self.loader).__name__}.__iter__ gives another order than when the state "
                "was saved. Shuffle with DataLoader(batches, batch_size=None, shuffle=True)."
            )
        else:
            reader.start_state = state
        state["first"] = here["first"]


def loops_by_index(sequence: Any) -> bool:
    """Whether it has no `__iter__`, or has it from Python, torch or NumPy."""
    owner = next((kind for kind in type(sequence).__mro__ if "__iter__" in vars(kind)), list)
    return owner.__module__.partition(".")[0] in ("builtins", "collections", "numpy", "torch")


def _checksum_of_next(reader: Reader) -> LazyChecksum:
    reader.put_back(batch := reader.take())
    reader.taken = 0
    return LazyChecksum(batch)
