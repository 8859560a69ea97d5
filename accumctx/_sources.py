"""The kinds of loader: how long each is, and how each starts a pass or picks one up again."""

from __future__ import annotations

import copy
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from . import _order, _private
from ._errors import AccumulationError, warn
from ._position import Bookmark, Mark, Order
from ._ranks import world
from ._reader import END, Reader
from ._sampler import Planned, WindowSampler
from ._weights import count_samples, count_stacked


def source_for(loader: Any) -> Source:
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"loader must be iterable, got {loader!r}.")
    # One level in as well, for a prefetcher that holds the DataLoader.
    inner = [v for v in getattr(loader, "__dict__", {}).values() if isinstance(v, DataLoader)]
    for holder in (loader, *inner):
        for sampler in (holder, *_order.samplers(holder)[:1]):
            if isinstance(sampler, WindowSampler):
                if not getattr(holder, "in_order", True):
                    raise ValueError(
                        "in_order=False lets batches cross the WindowSampler's window ends. "
                        "Build the DataLoader with in_order=True."
                    )
                return PlannedSource(loader, sampler)
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulSource(loader)
    if _is_map_style(loader) and loader.in_order:
        return MapSource(loader)
    return SequenceSource(loader) if _is_sequence(loader) else Source(loader)


def _is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _is_sequence(loader: Any) -> bool:
    if isinstance(loader, (Sequence, Tensor)) or hasattr(loader, "__array_interface__"):
        return True
    return isinstance(loader, Sized) and not isinstance(loader, (Iterable, Mapping))


class Source:
    """Any iterable. Its place cannot be restored."""

    kind = "stream"  # checkpoints hold these words
    resumable = False

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.agreed: dict[int, int] = {}  # this rank's length: the longest rank's
        self._readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._left_over: list[Any] = []
        self._stacked = (
            type(loader).__iter__ is DataLoader.__iter__ or hasattr(loader, "state_dict")
            if isinstance(loader, DataLoader) and loader.collate_fn is default_collate
            else False
        )

    def length(self) -> int | None:
        """Batches in a pass, if that can be trusted."""
        try:
            trusted = _is_map_style(self.loader) or _is_sequence(self.loader)
            return len(self.loader) if trusted else None
        except (TypeError, NotImplementedError):  # a sampler without a length
            return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a mark to mean the same data."""
        identity: dict[str, Any] = {"kind of loader": self.kind, "length": self.length()}
        if _is_map_style(self.loader):
            dataset, samplers = self.loader.dataset, _order.samplers(self.loader)
            seeds = [getattr(sampler, "seed", None) for sampler in samplers]
            identity |= {
                "dataset size": len(dataset) if isinstance(dataset, Sized) else None,
                "batch_size": self.loader.batch_size,
                "sampler": type(samplers[-1]).__name__,
                "sampler seed": [seed for seed in seeds if type(seed) is int],
                "sampler shuffle": getattr(samplers[-1], "shuffle", None) is True,
            }
        return identity

    def prepare(self, bookmark: Bookmark) -> None:
        """The next pass will start from `bookmark`, which some other loader wrote."""

    def open(self, mark: Mark | None) -> Reader:
        """Start a pass, afresh or from `mark`."""
        reader = self._open(mark)
        reader.length = self.length()
        for earlier in list(self._readers):
            earlier.shared |= earlier.iterator is reader.iterator
        self._readers.add(reader)
        return reader

    def _open(self, mark: Mark | None) -> Reader:
        if mark is not None and mark.exhausted:
            return Reader(iter(()), position=self.length() or 0)
        reader = Reader(iter(self.loader))
        if self._left_over:
            reader.put_back(self._left_over.pop())
        return reader

    def close(self, reader: Reader) -> None:
        self._readers.discard(reader)
        # An iterator that `iter()` does not rewind would lose the batch that was read ahead.
        code = getattr(getattr(type(self.loader), "__iter__", None), "__code__", None)
        if reader.iterator is self.loader and not (code and code.co_names):
            self._left_over += reader.unread()

    def between_passes(self, reader: Reader) -> Order | None:
        """What the loader takes from a finished pass into the next."""
        return None

    def any_batch(self) -> Any:
        """A batch to use as filler, for a rank that resumed with none left."""
        with _order.forked_randomness():
            own = _order.own_randomness(self.loader)
            batch = next(iter(self.loader), END)
            _order.set_randomness(own, self.loader)
        return batch

    def count(self, batch: Any, reader: Reader) -> int | str:
        return (
            count_stacked(batch) if self._stacked else count_samples(batch, self._fetched(reader))
        )

    def _fetched(self, reader: Reader) -> int | None:
        """How many samples went into the batch last taken, if that is known."""
        if not (_is_map_style(self.loader) and self.loader.in_order):
            return None
        batcher = self.loader.batch_sampler
        if self.loader.batch_size is None and type(batcher) is not BatchSampler:
            return reader.note[0] if reader.note and batcher is not None else None
        size: int = batcher.batch_size
        if reader.length is None:
            return None
        return min(size, len(batcher.sampler) - (reader.position - 1) * size)


class SequenceSource(Source):
    kind = "sequence"
    resumable = True

    def _open(self, mark: Mark | None) -> Reader:
        start = min(mark.position, len(self.loader)) if mark else 0
        batches = map(self.loader.__getitem__, range(start, len(self.loader)))
        return Reader(batches, position=start)

    def count(self, batch: Any, reader: Reader) -> int | str:
        return count_samples(batch)


class MapSource(Source):
    """A map-style DataLoader: its order is drawn again from the randomness that first gave it."""

    kind = "map-style DataLoader"
    resumable = True

    def _open(self, mark: Mark | None) -> Reader:
        loader = self.loader
        if mark is None or mark.order is None:
            return self._read(self._capture(_private.has_live_workers(loader)), None)
        if not mark.begun:
            _order.set_randomness(mark.order, loader)
            return self._read(self._capture(mark.order["live_workers"]), mark)
        with _order.forked_randomness(), _order.at_epochs(loader, mark.order["epochs"]):
            _order.set_randomness(mark.order, loader)
            return self._read(mark.order, mark)

    def _capture(self, live_workers: bool) -> Order:
        return {
            **_order.own_randomness(self.loader),
            **_order.global_randomness(beyond_torch=not _order.is_built_in(self.loader)),
            "epochs": _order.epochs(self.loader),
            "live_workers": live_workers,
            "checksum": None,
        }

    def _read(self, order: Order, mark: Mark | None) -> Reader:
        loader = self.loader
        seeking = mark is not None and mark.begun
        skip = mark.position if mark else 0
        length = self.length()
        position = skip if length is None else min(skip, length)
        if type(loader).__iter__ is not DataLoader.__iter__:
            # It may not read the sampler that we would tap, so skipped batches must be loaded.
            reader = Reader(iter(loader), lambda note: order, position)
            if seeking:
                reader.put_back(next(itertools.islice(reader.iterator, skip, None), END))
            return reader
        if mark is None and _order.is_built_in(loader):
            return Reader(iter(loader), lambda note: order)

        def undo_worker_seed() -> None:  # new workers draw a seed that the live ones did not
            _order.set_randomness(order, loader)

        new_workers = mark is not None and order["live_workers"]
        tap = _order.Tap(
            _private.index_sampler(loader), skip, undo_worker_seed if new_workers else None
        )
        iterator = _private.iterate_with(loader, tap, cold=mark is not None)
        if seeking:
            tap.start()
            if order["checksum"] not in (None, tap.skipped_checksum):
                warn(
                    "The sampler's order could not be repeated, so the rest of this pass will "
                    "repeat some samples and miss others. Make its order depend on a seed and "
                    "set_epoch() alone, or use a WindowSampler."
                )
        tap.on_iter = None  # the loader's iterator holds the tap, and this holds the loader
        return Reader(
            iterator,
            lambda note: order if note is None else {**order, "checksum": note[1]},
            position,
            tap.notes,
        )

    def between_passes(self, reader: Reader) -> Order:
        live_workers = _private.has_live_workers(self.loader)
        return {**_order.own_randomness(self.loader), "live_workers": live_workers}


class StatefulSource(Source):
    """A loader with a `state_dict` of its own."""

    kind = "loader with its own state"
    resumable = True
    _spare = END

    def prepare(self, bookmark: Bookmark) -> None:
        # Each pass loads it again, as an evaluation may come first. This reports a fault early.
        if bookmark.mark is not None and bookmark.mark.order is not None:
            self.loader.load_state_dict(copy.deepcopy(bookmark.mark.order["state"]))

    def _open(self, mark: Mark | None) -> Reader:
        loader = self.loader
        if mark is None or mark.order is None:
            return self._read(iter(loader), 0)
        order = mark.order
        if mark.begun and world()[1] > 1 and self._spare is END:
            # Now, as it moves the loader's place. A first try may meet only a pass's end.
            self._spare = super().any_batch()
            if self._spare is END:
                self._spare = super().any_batch()
        with _order.forked_randomness():
            loader.load_state_dict(copy.deepcopy(order["state"]))
            if mark.exhausted or not mark.begun:
                loader.state_dict()  # torchdata loads lazily, and draws a seed when it does
            if mark.exhausted:
                return Reader(iter(()), lambda note: order, self.length() or 0)
            iterator = iter(loader) if mark.begun else None
        length = self.length()
        position = mark.position if length is None else min(mark.position, length)
        reader = self._read(iter(loader) if iterator is None else iterator, position)
        if position == 0 and not isinstance(loader, DataLoader):
            reader.iterator = self._never_empty(reader.iterator)
        return reader

    def _never_empty(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Some loaders take the state of a finished pass to mean one more, empty, pass."""
        first = next(iterator, END)
        yield from self.loader if first is END else itertools.chain([first], iterator)

    def _read(self, iterator: Iterator[Any], position: int) -> Reader:
        loader = self.loader

        def snapshot(note: None) -> Order:
            _private.follow(loader, iterator)
            return {"state": copy.deepcopy(loader.state_dict())}  # it may alias a dataset's own

        return Reader(iterator, snapshot, position)

    def between_passes(self, reader: Reader) -> Order | None:
        return reader.snapshot()

    def any_batch(self) -> Any:
        return self._spare


class PlannedSource(Source):
    """A loader over a WindowSampler, which is lent each pass's plan and so needs no state."""

    kind = "WindowSampler"
    resumable = True

    def __init__(self, loader: Any, sampler: WindowSampler) -> None:
        super().__init__(loader)
        self.sampler = sampler
        self._lending = threading.Lock()

    def length(self) -> None:
        return None  # the plan says where windows and the pass end; counting would be slow

    def identity(self) -> dict[str, Any]:
        return {"kind of loader": self.kind, **self.sampler._identity}

    def prepare(self, bookmark: Bookmark) -> None:
        if bookmark.mark is not None and bookmark.mark.order is not None:
            self.sampler.set_epoch(bookmark.mark.order["epoch"])
        elif not self.sampler._epoch:  # a sampler built anew for each pass must not repeat itself
            self.sampler.set_epoch(bookmark.epoch)

    def _open(self, mark: Mark | None) -> Reader:
        sampler = self.sampler
        order = mark.order if mark and mark.order else {}
        begun = mark is not None and mark.begun
        start = order if begun else {"epoch": sampler._epoch, "window": 0}
        notes: deque[Planned] = deque()

        def plan() -> Iterator[list[int]]:
            for planned in sampler._plan(start["epoch"], start["window"]):
                notes.append(planned)
                yield planned.indices

        def snapshot(note: Planned | None) -> Order:
            return start if note is None else {**start, "window": note.window + 1}

        # The run that is being resumed had drawn its workers' seed before it was saved.
        seeded = begun or order.get("live_workers", False)
        with self._lending:
            sampler._lent = plan()
            try:
                with _order.forked_randomness() if seeded else nullcontext():
                    iterator = iter(self.loader)
                first = next(iterator, END)  # without workers the sampler starts only now
            finally:
                sampler._lent = None
        if first is not END and not notes:
            raise AccumulationError(
                "The loader did not start its WindowSampler anew, so window ends are unknown. "
                "Leave saving and resuming to the wrapped loader's state_dict()."
            )
        reader = Reader(iterator, snapshot, mark.position if mark else 0, notes)
        reader.put_back(first)
        return reader

    def between_passes(self, reader: Reader) -> Order:
        persistent = getattr(self.loader, "persistent_workers", False)
        return {"epoch": self.sampler._epoch, "live_workers": persistent}

    def _fetched(self, reader: Reader) -> int:
        return len(reader.note.indices)
