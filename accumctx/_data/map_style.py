"""A map-style DataLoader, whose order is drawn again from the randomness that first gave it."""

import copy
import itertools
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader

from .. import _randomness
from . import loaders
from .reader import AFRESH, END, Position, Reader, SourceState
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

    def serves_every_rank(self) -> bool:
        # Any other order may owe something to the saving rank's own randomness.
        name = type(loaders.samplers(self.loader)[-1]).__name__
        is_fixed = name in ("SequentialSampler", "DistributedSampler")
        return is_fixed or loaders.shares_one_order(self.loader)

    def obstacle(self, position: Position) -> str | None:
        # timm's and YOLO's loaders cut their passes from one endless iterator.
        loader, usual = self.loader, ("_iterator", "sampler", "batch_sampler", "dataset")
        is_sequential = isinstance(loaders.samplers(loader)[-1], data.SequentialSampler)
        fields = vars(loaders.innermost(loader))
        has_iterator = any(isinstance(fields[name], Iterator) for name in fields.keys() - usual)
        if is_sequential or loaders.follows_its_sampler(loader) or not has_iterator:
            return None
        return (
            "This loader reads all its passes from one iterator, so its order cannot be repeated. "
            "Use a plain DataLoader with persistent_workers=True, which keeps its workers too."
        )

    def prepare(self, position: Position | None, epoch: int) -> None:
        self._generators_at_resume = None
        # Now rather than when the pass starts, as the loop may yet seed them for that pass:
        #     train.load_state_dict(state)
        #     generator.manual_seed(train.state.epoch)
        #     for batch in train: ...
        if position is not None and position.source_state is not None and not position.begun:
            loaders.restore_randomness(self.loader, position.source_state)

    def between_passes(self, reader: Reader) -> SourceState:
        loader = self.loader
        return {**loaders.generator_states(loader), "live_workers": has_live_workers(loader)}

    def _open(self, position: Position) -> Reader:
        loader, saved = self.loader, position.source_state
        if saved is None:
            return self._read(self._present_state(), AFRESH)
        if self._generators_at_resume is None:
            self._generators_at_resume = loaders.generator_states(loader)
        with _randomness.forked():  # new workers draw a seed before the order is drawn
            set_live_workers(loader, saved["live_workers"])
        if not position.begun:
            loaders.restore_randomness(loader, self._generators_at_resume)
            return self._read(self._present_state(), position)
        # Only the order is drawn from the old randomness. The loop goes on with its own.
        with _randomness.forked(), loaders.at_epochs(loader, saved["epochs"]):
            loaders.restore_randomness(loader, saved)
            return self._read(saved, position)

    def _present_state(self) -> SourceState:
        """The state of a pass that is about to draw its order."""
        loader = self.loader
        return {
            **loaders.generator_states(loader),
            **_randomness.get_state(beyond_torch=not _samplers_are_built_in(loader)),
            "epochs": loaders.sampler_epochs(loader),
            "live_workers": has_live_workers(loader),
            "checksum": None,
        }

    def _read(self, state: SourceState, position: Position) -> Reader:
        """Draw the order that `state` describes, and skip to `position`."""
        loader, taken = self.loader, self._own_batches_before(position)
        # Then there is nothing to skip or to verify.
        is_plain = not position.begun and _samplers_are_built_in(loader)
        if is_plain or not loaders.follows_its_sampler(loader):
            reader = Reader(iter(loader), lambda note: state, taken)
            # No further than this, as the next batch must draw from the loop's randomness. And
            # not by islice, which would call `iter()`, and that may rewind.
            for _ in range(position.index):
                next(reader.iterator, None)
            if position.begun and not position.index:
                reader.peek()  # an `__iter__` that is a generator draws its order only now
            return reader

        tap = Tap(loader._index_sampler, position.index, loader.batch_sampler is not None)
        iterator = iterate_with(loader, tap)
        if position.begun:
            tap.start()
            if state["checksum"] not in (None, tap.skipped_checksum):
                return self._start_again()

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
        reader = self._open(AFRESH)
        reader.peek()  # while the samplers are at the saved epoch
        reader.start_state = reader.snapshot()
        return reader


def _samplers_are_built_in(loader: Any) -> bool:
    """Then the order depends only on torch's generators and the samplers' epochs."""
    return all(type(sampler) in _BUILT_IN_SAMPLERS for sampler in loaders.samplers(loader))


class TapNote(NamedTuple):
    """What a `Tap` saw of one batch."""

    samples: int | None  # None if an item is a whole batch, as with batch_size=None
    checksum: int  # of the pass's indices, up to and including this batch's
    filler: bool = False  # only a WindowSampler's notes say otherwise


class Tap:
    """Stands in for a sampler for one pass: skips `skip` batches unloaded, and notes the rest."""

    def __init__(self, sampler: Iterable[Any], skip: int, gives_samples: bool) -> None:
        self.notes: deque[TapNote] = deque()
        self.skipped_checksum = 0
        self._sampler, self._skip, self._gives_samples = sampler, skip, gives_samples

    def __iter__(self) -> Iterator[Any]:
        # As eager as the sampler itself, so that random numbers are drawn in the same order.
        self._rest = self._noted(iter(self._sampler))
        return self

    def __next__(self) -> Any:
        return next(self._rest)

    def start(self) -> None:
        """Skip now, and make the sampler draw its order even if nothing is to be skipped."""
        if not self.notes:  # else workers have asked already
            self._rest = itertools.chain(list(itertools.islice(self._rest, 1)), self._rest)

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        checksum = skipped = 0
        # Only `next`: a sampler that is its own iterator would take `iter()` for a new pass.
        while (indices := next(batches, END)) is not END:
            checksum = zlib.crc32(repr(indices).encode(), checksum)
            if skipped < self._skip:
                skipped, self.skipped_checksum = skipped + 1, checksum
                continue
            samples = loaders.working_length(indices) if self._gives_samples else None
            self.notes.append(TapNote(samples, checksum))
            yield indices


# DataLoader's private attributes


def has_live_workers(loader: DataLoader[Any]) -> bool:
    """Whether the next pass reuses persistent workers, and so draws no seed for them."""
    loader = loaders.innermost(loader)
    return bool(loader.persistent_workers and loader._iterator is not None)


def set_live_workers(loader: DataLoader[Any], live: bool) -> None:
    """Start the persistent workers now, or let go of them."""
    loader = loaders.innermost(loader)
    if loader.persistent_workers and not live:
        loader._iterator = None
    elif loader.persistent_workers and loader._iterator is None:
        iterate_with(loader, [])


def iterate_with(loader: DataLoader[Any], indices: Iterable[Any]) -> Iterator[Any]:
    """One pass of `loader` over `indices` in place of its sampler."""
    twin = copy.copy(loader)
    # A DataLoader refuses to have these attributes set once it is built.
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    # `_iterator` is that of persistent workers, and has its own reference to the sampler.
    if twin._iterator is not None:
        twin._iterator._index_sampler = indices
    iterator = DataLoader.__iter__(twin)
    if twin._iterator is not None:
        twin._iterator._index_sampler = loader._index_sampler
        loader._iterator = twin._iterator
    return iterator
