"""The kinds of loader whose place takes work to restore, and the choice among all kinds."""

from __future__ import annotations

import copy
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader

from . import _order, _private
from ._errors import AccumulationError, warn
from ._position import Bookmark, Mark, Order
from ._ranks import world
from ._reader import END, Reader
from ._sampler import Planned, WindowSampler
from ._sources import SequenceSource, Source, is_map_style, is_sequence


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
        if any(isinstance(sampler, WindowSampler) for sampler in _order.samplers(holder)):
            raise ValueError(
                "The WindowSampler is being batched again, so its window ends would be lost. Pass "
                "it as DataLoader(dataset, batch_sampler=sampler), not as sampler=."
            )
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulSource(loader)
    if is_map_style(loader) and loader.in_order:
        return MapSource(loader)
    return SequenceSource(loader) if is_sequence(loader) else Source(loader)


class MapSource(Source):
    """A map-style DataLoader: its order is drawn again from the randomness that first gave it."""

    kind = "map-style DataLoader"
    resumable = True
    _generators: Order | None = None  # as the first pass after a resume found them

    def prepare(self, bookmark: Bookmark) -> None:
        # Now rather than when the pass starts, as the loop may yet seed them for that pass.
        self._generators = None
        if (mark := bookmark.mark) is not None and mark.order is not None and not mark.begun:
            _order.set_randomness(mark.order, self.loader)

    def _open(self, mark: Mark | None) -> Reader:
        loader = self.loader
        if mark is None or mark.order is None:
            return self._read(self._capture(_private.has_live_workers(loader)), None)
        self._generators = self._generators or _order.own_randomness(loader)
        if not mark.begun:
            _order.set_randomness(self._generators, loader)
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
            if seeking and skip:  # no further: the next batch draws from the restored RNG
                deque(itertools.islice(reader.iterator, skip), maxlen=0)
            elif seeking:  # a generator draws its order only now
                reader.put_back(next(reader.iterator, END))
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
        if not mark.begun:
            return self._load(mark, mark.order)
        if world()[1] > 1 and self._spare is END:
            # Now, as it moves the loader's place. A first try may meet only a pass's end.
            self._spare = super().any_batch()
            if self._spare is END:
                self._spare = super().any_batch()
        with _order.at_epochs(loader, mark.order["epochs"]):  # its own state may leave them out
            return self._load(mark, mark.order)

    def _load(self, mark: Mark, order: Order) -> Reader:
        loader, length = self.loader, self.length()
        with _order.forked_randomness():
            loader.load_state_dict(copy.deepcopy(order["state"]))
            if mark.exhausted or not mark.begun:
                loader.state_dict()  # torchdata loads lazily, and draws a seed when it does
            if mark.exhausted:
                return Reader(iter(()), lambda note: order, length or 0)
        with _order.forked_randomness() if mark.begun else nullcontext():
            reader = self._read(iter(loader), min(mark.position, length or mark.position))
        if not mark.begun:
            reader.start_order = reader.snapshot()
        reader.put_back(first := next(reader.iterator, END))  # a lazy sampler starts only now
        reader.exhausted = first is END
        if reader.exhausted and not mark.position:
            # Some loaders take the state of a finished pass to mean one more, empty, pass.
            with _order.forked_randomness():
                reader = self._read(iter(loader), 0)
            reader.start_order = reader.snapshot()
            reader.put_back(next(reader.iterator, END))
        return reader

    def _read(self, iterator: Iterator[Any], position: int) -> Reader:
        loader = self.loader

        def snapshot(note: None) -> Order:
            _private.follow(loader, iterator)
            state = copy.deepcopy(loader.state_dict())  # it may alias a dataset's own
            return {"state": state, "epochs": _order.epochs(loader)}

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
