"""A map-style DataLoader, whose order is drawn again from the randomness that first gave it."""

from __future__ import annotations

import copy
import functools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader
from typing_extensions import override

from .. import _randomness
from . import loaders
from .reader import Position, Reader, SourceState
from .sources import Source

_BUILT_IN_SAMPLERS = (
    data.BatchSampler,
    data.DistributedSampler,
    data.SequentialSampler,
    *loaders.RANDOM_SAMPLERS,
)


class MapSource(Source):
    """A DataLoader that fetches samples by index, in its sampler's order.

    Its state is what the pass's order was drawn from. Checkpoints hold these keys:

    - "generators": the loader's and its samplers' own.
    - "passes": only of a loader that counts them to set its samplers' epoch.
    - "live_workers": whether the pass reused persistent workers, and so drew no seed for them.
    - "torch", "python", "numpy": the global generators.
    - "epochs": the samplers'.
    - "checksum": of the indices read so far, where a `Tap` saw them.

    Between passes it has only the first three, as the rest are then the loop's to set.
    """

    kind = "map-style DataLoader"
    resumable = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        # As the first pass after a load found them. That pass may be an evaluation, and the
        # training pass that follows must draw the same order.
        self._generators_at_resume: SourceState | None = None

    @override
    def serves_every_rank(self) -> bool:
        # Any other order may owe something to the saving rank's own randomness.
        name = type(loaders.samplers(self.loader)[-1]).__name__
        is_fixed = name in ("SequentialSampler", "DistributedSampler")
        return is_fixed or loaders.shares_one_order(self.loader)

    @override
    def obstacle(self, position: Position) -> str | None:
        if not _keeps_one_iterator(self.loader):
            return None
        return (
            "This loader reads all its passes from one iterator, so its order cannot be repeated. "
            "Use a plain DataLoader with persistent_workers=True, which keeps its workers too."
        )

    @override
    def prepare(self, position: Position | None, epoch: int) -> None:
        self._generators_at_resume = None
        # Now rather than when the pass starts, as the loop may yet seed them for that pass:
        #     train.load_state_dict(state)
        #     generator.manual_seed(train.state.epoch)
        #     for batch in train: ...
        if position is not None and position.source_state is not None and not position.begun:
            loaders.restore_randomness(self.loader, position.source_state)

    @override
    def between_passes(self, reader: Reader) -> SourceState:
        loader = self.loader
        return {**loaders.generator_states(loader), "live_workers": has_live_workers(loader)}

    @override
    def _open(self, position: Position | None) -> Reader:
        loader = self.loader
        if position is not None and position.exhausted and position.source_state is None:
            return Reader(iter(()), taken=len(loader))  # another kind of source saved its end
        if position is None or position.source_state is None:
            return self._read(self._present_state(has_live_workers(loader)), None)
        saved = position.source_state
        if self._generators_at_resume is None:
            self._generators_at_resume = loaders.generator_states(loader)
        if not position.begun:
            loaders.restore_randomness(loader, self._generators_at_resume)
            return self._read(self._present_state(saved["live_workers"]), position)
        # Only the order is drawn from the old randomness. The loop goes on with its own.
        with _randomness.forked(), loaders.at_epochs(loader, saved["epochs"]):
            loaders.restore_randomness(loader, saved)
            return self._read(saved, position)

    def _present_state(self, live_workers: bool) -> SourceState:
        """The state of a pass that is about to draw its order."""
        loader = self.loader
        return {
            **loaders.generator_states(loader),
            **_randomness.get_state(beyond_torch=not _samplers_are_built_in(loader)),
            "epochs": loaders.sampler_epochs(loader),
            "live_workers": live_workers,
            "checksum": None,
        }

    def _read(self, state: SourceState, position: Position | None) -> Reader:
        """Draw the order that `state` describes. `position` is None unless this is a resume."""
        if not loaders.follows_its_sampler(self.loader):
            return self._read_untapped(state, position)
        if position is None and _samplers_are_built_in(self.loader):
            return self._read_untapped(state, None)  # there is nothing to skip or to verify
        return self._read_tapped(state, position)

    def _read_untapped(self, state: SourceState, position: Position | None) -> Reader:
        """Loop over the loader as it is, so that batches can be skipped only by loading them."""
        taken = self._own_batches_before(position)
        if position is not None and state["live_workers"] != has_live_workers(self.loader):
            # New workers draw a seed before the order is drawn, so match the saved run's.
            with _randomness.forked():
                set_live_workers(self.loader, state["live_workers"])
            loaders.restore_randomness(self.loader, state)
        reader = Reader(iter(self.loader), lambda note: state, taken)
        if position is not None and position.begun:
            if position.index:
                # No further than that: the next batch must draw from the loop's randomness.
                reader.pass_over(position.index)
            else:
                reader.read_first()  # an `__iter__` that is a generator draws its order only now
        return reader

    def _read_tapped(self, state: SourceState, position: Position | None) -> Reader:
        """Loop over the loader with a `Tap` in place of its sampler."""
        loader, resuming = self.loader, position is not None
        taken = self._own_batches_before(position)
        undo_worker_seed = None
        if resuming and state["live_workers"]:
            # New workers draw a seed before the order is drawn. The saved run's did not.
            undo_worker_seed = functools.partial(loaders.restore_randomness, loader, state)
        skip = 0 if position is None else position.index
        tap = Tap(loader._index_sampler, skip, undo_worker_seed)
        iterator = iterate_with(loader, tap, new_workers=resuming)
        if position is not None and position.begun:
            tap.start()
            if state["checksum"] not in (None, tap.skipped_checksum):
                tap.before_iter = None
                return self._start_again()
        tap.before_iter = None  # a cycle would keep workers: loader, iterator, tap, this, loader

        def snapshot(note: TapNote | None) -> SourceState:
            return state if note is None else {**state, "checksum": note.checksum}

        return Reader(iterator, snapshot, taken, tap.notes)

    def _start_again(self) -> Reader:
        if self.strict:
            raise self.lost_place(
                "The sampler's order is not the saved one, so some samples would be repeated and "
                "others missed. Make it depend on a seed and set_epoch() alone, or use a "
                "WindowSampler."
            )
        reader = self._open(None)
        reader.read_first()  # while the samplers are at the saved epoch
        reader.start_state = reader.snapshot()
        return reader


def _samplers_are_built_in(loader: Any) -> bool:
    """Then the order depends only on torch's generators and the samplers' epochs."""
    return all(type(sampler) in _BUILT_IN_SAMPLERS for sampler in loaders.samplers(loader))


def _keeps_one_iterator(loader: Any) -> bool:
    """Whether it cuts its passes from one endless, shuffled iterator, as timm's and YOLO's do."""
    is_sequential = isinstance(loaders.samplers(loader)[-1], data.SequentialSampler)
    if is_sequential or loaders.follows_its_sampler(loader):
        return False
    fields = vars(loaders.innermost(loader)).items()
    return any(
        isinstance(value, Iterator)
        for name, value in fields
        if name not in ("_iterator", "sampler", "batch_sampler", "dataset")
    )


class TapNote(NamedTuple):
    """What a `Tap` saw of one batch."""

    samples: int | None  # None where the sampler gives single indices
    checksum: int  # of the pass's indices, up to and including this batch's
    filler: bool = False  # only a WindowSampler's notes say otherwise


class Tap:
    """Stands in for a sampler for one pass: skips batches unloaded, and notes the rest.

    Args:
        sampler: Gives the indices.
        skip: How many batches to leave out at the start.
        before_iter: Called just before each `iter(sampler)`.
    """

    def __init__(
        self, sampler: Iterable[Any], skip: int, before_iter: Callable[[], None] | None
    ) -> None:
        self.notes: deque[TapNote] = deque()
        self.skipped_checksum = 0
        self._checksum = 0
        self._sampler = sampler
        self._skip = skip
        self.before_iter = before_iter
        self._indices: Iterator[Any] = iter(())
        self._drawn: list[Any] = []  # by `start`, and yet to be handed on
        self._started = False
        self._ended = False  # the sampler ran out within `start`

    def __iter__(self) -> Iterator[Any]:
        # As eager as the sampler itself, so that random numbers are drawn in the same order.
        if self.before_iter is not None:
            self.before_iter()
        self._indices = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        if not self._started:
            self.start()
        if self._ended:
            raise StopIteration
        indices = self._drawn.pop() if self._drawn else next(self._indices)
        self._checksum = _extend(self._checksum, indices)
        self.notes.append(TapNote(loaders.working_length(indices), self._checksum))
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


def _extend(checksum: int, indices: Any) -> int:
    return zlib.crc32(repr(indices).encode(), checksum)


# DataLoader's private attributes


def has_live_workers(loader: DataLoader[Any]) -> bool:
    """Whether the next pass reuses persistent workers, and so draws no seed for them."""
    loader = loaders.innermost(loader)
    return bool(loader.persistent_workers and loader._iterator is not None)


def set_live_workers(loader: DataLoader[Any], live: bool) -> None:
    """Start the persistent workers now, or let go of them."""
    loader = loaders.innermost(loader)
    if loader.persistent_workers:
        loader._iterator = DataLoader.__iter__(loader) if live else None


def iterate_with(
    loader: DataLoader[Any], indices: Iterable[Any], *, new_workers: bool
) -> Iterator[Any]:
    """One pass of `loader` over `indices` in place of its sampler."""
    twin = copy.copy(loader)
    # A DataLoader refuses to have these attributes set once it is built.
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    # `_iterator` is that of persistent workers, and has its own reference to the sampler.
    if new_workers:
        twin._iterator = None
    if twin._iterator is not None:
        twin._iterator._index_sampler = indices
    iterator = iter(twin)
    if twin._iterator is not None:
        twin._iterator._index_sampler = loader._index_sampler
        loader._iterator = twin._iterator
    return iterator
