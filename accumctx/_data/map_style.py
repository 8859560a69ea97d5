"""A map-style DataLoader, whose order is drawn again from the randomness that first gave it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from typing_extensions import override

from .. import _randomness
from .._errors import warn
from .._guesses import loaders
from . import order
from .position import Position, SourceState
from .reader import Reader
from .sources import Source
from .tap import Tap, TapNote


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
        return loaders.order_is_rank_free(self.loader)

    @override
    def prepare(self, position: Position | None, epoch: int) -> None:
        self._generators_at_resume = None
        if position is not None and loaders.keeps_one_iterator(self.loader):
            warn(
                "This loader reads all its passes from one iterator, so its order could not be "
                "repeated, and a resumed pass may repeat some samples and miss others. Use a "
                "plain DataLoader with persistent_workers=True, which keeps its workers too."
            )
        # Now rather than when the pass starts, as the loop may yet seed them for that pass:
        #     train.load_state_dict(state)
        #     generator.manual_seed(train.state.epoch)
        #     for batch in train: ...
        if position is not None and position.source_state is not None and not position.begun:
            order.restore_randomness(self.loader, position.source_state)

    @override
    def between_passes(self, reader: Reader) -> SourceState:
        loader = self.loader
        return {**order.generator_states(loader), "live_workers": has_live_workers(loader)}

    @override
    def _open(self, position: Position | None) -> Reader:
        loader = self.loader
        if position is not None and position.exhausted and position.source_state is None:
            return super()._open(position)  # see `was_read_as_stream`
        if position is None or position.source_state is None:
            return self._read(self._present_state(has_live_workers(loader)), None)
        saved = position.source_state
        if self._generators_at_resume is None:
            self._generators_at_resume = order.generator_states(loader)
        if not position.begun:
            order.restore_randomness(loader, self._generators_at_resume)
            return self._read(self._present_state(saved["live_workers"]), position)
        # Only the order is drawn from the old randomness. The loop goes on with its own.
        with _randomness.forked(), order.at_epochs(loader, saved["epochs"]):
            order.restore_randomness(loader, saved)
            return self._read(saved, position)

    def _present_state(self, live_workers: bool) -> SourceState:
        """The state of a pass that is about to draw its order."""
        loader = self.loader
        return {
            **order.generator_states(loader),
            **_randomness.get_state(beyond_torch=not loaders.samplers_are_built_in(loader)),
            "epochs": loaders.sampler_epochs(loader),
            "live_workers": live_workers,
            "checksum": None,
        }

    def _read(self, state: SourceState, position: Position | None) -> Reader:
        """Draw the order that `state` describes. `position` is None unless this is a resume."""
        if not loaders.follows_its_sampler(self.loader):
            return self._read_untapped(state, position)
        if position is None and loaders.samplers_are_built_in(self.loader):
            return self._read_untapped(state, None)  # there is nothing to skip or to verify
        return self._read_tapped(state, position)

    def _read_untapped(self, state: SourceState, position: Position | None) -> Reader:
        """Loop over the loader as it is, so that batches can be skipped only by loading them."""
        taken = self._own_batches_before(position)
        if position is not None and state["live_workers"] != has_live_workers(self.loader):
            # New workers draw a seed before the order is drawn, so match the saved run's.
            with _randomness.forked():
                set_live_workers(self.loader, state["live_workers"])
            order.restore_randomness(self.loader, state)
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
            undo_worker_seed = functools.partial(order.restore_randomness, loader, state)
        skip = 0 if position is None else position.index
        tap = Tap(index_sampler(loader), skip, undo_worker_seed)
        iterator = iterate_with(loader, tap, new_workers=resuming)
        if position is not None and position.begun:
            tap.start()
            if state["checksum"] not in (None, tap.skipped_checksum):
                warn(
                    "The sampler's order could not be repeated, so the rest of this pass will "
                    "repeat some samples and miss others. Make its order depend on a seed and "
                    "set_epoch() alone, or use a WindowSampler."
                )
        tap.forget_callback()

        def snapshot(note: TapNote | None) -> SourceState:
            return state if note is None else {**state, "checksum": note.checksum}

        return Reader(iterator, snapshot, taken, tap.notes)

    def _own_batches_before(self, position: Position | None) -> int:
        """The position's index without the filler that a short rank may have been given."""
        index, length = 0 if position is None else position.index, self.length()
        return index if length is None else min(index, length)


# DataLoader's private attributes


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The sampler or batch sampler that the loader really iterates over."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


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
