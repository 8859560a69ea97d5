"""Loaders with no state and no sampler. They find their place by reading up to it again."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import Sampler

from .. import _randomness
from .._batches import LazyChecksum
from . import loaders
from .reader import AFRESH, END, Position, Reader, SourceState
from .sources import Source


class StreamSource(Source):
    """Any iterable.

    If a resumed pass starts as the saved one did, it is read past what was trained. Otherwise the
    loop has put it in its place, or it draws at random, and it goes on from where it is. But no
    loop can have placed a sequence, which is read here if its own `__iter__` may shuffle.
    Checkpoints hold these keys:

    - "first": a checksum of the first batch.
    - "before": what earlier passes took from an iterator that goes on from pass to pass.
    - the random generators as the pass began, unless the loader is a bare iterator.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if self.length() is not None and loaders.is_sequence(loader):
            self.kind, self.resumable = SequenceSource.kind, True
        self._goes_on = isinstance(loader, Iterator) and not self._rewinds(loader)
        # A shuffle repeats only under the randomness that drew it. But so would the first batch of
        # a generator that draws each one at random, and that has no place to be read up to.
        self._may_shuffle = not self._goes_on or loaders.reads_from(loader, Sampler)
        self._so_far: SourceState | None = None  # of an iterator that goes on, once it is read

    def serves_every_rank(self) -> bool:
        return self.resumable  # the checksum is of one rank's batch. A sequence shows a mismatch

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
            here = self._so_far or {"first": LazyChecksum(reader.peek()), "before": 0}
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
        elif self.resumable:
            if index and self.strict:
                raise self.lost_place(
                    f"{type(self.loader).__name__}.__iter__ gives another order than it did at "
                    "the save. Shuffle with DataLoader(batches, batch_size=None, shuffle=True)."
                )
            index, reader.start_state, state["first"] = 0, state, here["first"]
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


def is_read_by_index(loader: Any) -> bool:
    """Whether it is a sequence with no `__iter__`, or with that of Python, torch or NumPy."""
    if not loaders.is_sequence(loader) or loaders.working_length(loader) is None:
        return False
    owner = next((kind for kind in type(loader).__mro__ if "__iter__" in vars(kind)), list)
    return owner.__module__.partition(".")[0] in ("builtins", "collections", "numpy", "torch")
