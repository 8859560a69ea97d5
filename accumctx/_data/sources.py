"""What a pass needs of any loader: its length, its batches and their sample counts."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, default_collate

from .. import _randomness
from .._batches.counting import count_samples, count_stacked
from .._errors import UNLESS_STRICT, AccumulationError
from .._torch import world
from . import loaders
from .reader import END, Position, Reader, SourceState
from .repeats import repeats_in


class Source:
    """A user's loader, and how to open it. Each subclass serves one kind of loader."""

    kind = "stream"  # checkpoints hold these words
    resumable = False  # opening it at a position moves it there, wherever it stood
    strict = True  # as the latest load was: a place that is not found again is an error
    plans_filler = False  # its sampler gives short ranks their filler

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.stacks_samples = _stacks_samples(loader)
        # Asked once, as `count` runs on every batch.
        self._fetches_in_order = (
            isinstance(loader, DataLoader) and loaders.is_map_style(loader) and loader.in_order
        )
        self._open_readers: set[Reader] = set()
        # An iterator that a pass left, and the batch that was read ahead from it; see `close`.
        self._left_over: tuple[Any, list[Any]] = None, []
        self._filler = END
        self._has_yielded = False
        self._used_up = False  # it has yielded, and a pass has since seen its end

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no open readers: they belong to loops over the original."""
        return {**vars(self), "_open_readers": set()}

    # What the loader is

    def length(self) -> int | None:
        """Batches in a pass, if that can be trusted."""
        return loaders.trusted_length(self.loader)

    def identity(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same data."""
        identity: dict[str, Any] = {"kind of loader": self.kind, "length": self.length()}
        if loaders.is_map_style(self.loader):
            identity |= loaders.order_settings(self.loader)
        return identity

    def earlier_kinds(self) -> list[str]:
        """What older releases took it for. To 0.1.0 a stand-in such as Fabric's was a stream."""
        return [] if loaders.stood_in_for(self.loader) is None else [Source.kind]

    def serves_every_rank(self) -> bool:
        """Whether any rank may resume from a position that another rank saved."""
        return True  # it holds nothing but counts

    def obstacle(self, position: Position) -> str | None:
        """Why it cannot go on from `position`, and what to do, if that shows before reading."""
        return None

    def lost_place(self, reason: str) -> AccumulationError:
        """The error for what shows only on reading."""
        return AccumulationError(f"The saved pass cannot be resumed. {reason} {UNLESS_STRICT}")

    # Between passes

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the loader or, if it has none, on its samplers and its dataset."""
        loader = self.loader
        dataset = [loader.dataset] if isinstance(loader, DataLoader) else []
        takers = [loader] if hasattr(loader, "set_epoch") else loaders.samplers(loader) + dataset
        for taker in takers:
            if hasattr(taker, "set_epoch"):
                taker.set_epoch(epoch)

    def prepare(self, position: Position | None, epoch: int) -> None:
        """The next pass is the run's `epoch`, and starts at a position that another loader gave."""

    def between_passes(self, reader: Reader) -> SourceState | None:
        """What the loader takes from `reader`'s finished pass into the next."""
        return None

    # A pass

    def open(self, position: Position | None) -> Reader:
        """Start a pass, afresh or from `position`."""
        (iterator, batches), self._left_over = self._left_over, (None, [])
        numbers_before = _numbers_in(iterator)
        if position is not None and position.begun and world()[1] > 1:
            self._fetch_filler()
        repeats = repeats_in(self.loader, position)
        reader = self._open(position)
        seeks = position is not None and (self.resumable or position.exhausted)
        goes_on = reader.iterator is iterator and not seeks
        if goes_on and not self._has_rewound(iterator, numbers_before):
            reader.put_back(*batches)
        reader.expect(self.length())
        reader.leave_out(repeats)
        for earlier in list(self._open_readers):  # one atomic copy, as threads may open others
            earlier.iterator_reused |= earlier.iterator is reader.iterator
        self._open_readers.add(reader)
        return reader

    def _has_rewound(self, iterator: Any, numbers_before: dict[str, int]) -> bool:
        """Whether `iter(loader)` started afresh, though it returned the last pass's iterator.

        A generator or a built-in iterator cannot. Any other is taken to, if the loader's `__iter__`
        uses some name other than that of a number which just went up by one. So
        `self.index = 0; return self` rewinds, and `self.passes += 1; return self` does not.
        """
        code = getattr(getattr(type(self.loader), "__iter__", None), "__code__", None)
        if code is None or type(iterator).__module__ in ("builtins", "itertools"):
            return False
        now = _numbers_in(iterator)
        counters = {name for name, old in numbers_before.items() if now.get(name) == old + 1}
        return not counters.issuperset(code.co_names)

    def note_finished(self, reader: Reader) -> None:
        """A loop has read `reader` to its end."""
        # A pass after a `break` may well be the one that finds the end, and a nested pass has an
        # error of its own. A loader that rewinds itself may just have nothing for this pass.
        if self._used_up and not reader.taken and len(self._open_readers) == 1:
            if reader.iterator is self.loader and not self._has_rewound(self.loader, {}):
                raise AccumulationError(
                    "This pass has no batches, so it would train nothing: a "
                    f"{type(self.loader).__name__} can be read only once, and an earlier pass used "
                    "it up. Wrap the DataLoader itself, or give each pass a new iterator, as in "
                    "`train.loader = zip(a, b)`."
                )

    def note_training(self, position: Position | None) -> None:
        """The pass that is read from `position` is being trained on, so it is no evaluation."""

    def fingerprint(self, position: Position | None) -> tuple[int, int, int, bool]:
        """Of a WindowSampler: a checksum, its rank, its world size, and whether that was given."""
        return 0, 0, 0, False

    def _open(self, position: Position | None) -> Reader:
        raise NotImplementedError

    def _own_batches_before(self, position: Position | None) -> int:
        """The position's index without the filler that a short rank may have been given."""
        index, length = 0 if position is None else position.index, self.length()
        return index if length is None else min(index, length)

    def close(self, reader: Reader) -> None:
        """The loop over `reader` has ended or been left."""
        self._open_readers.discard(reader)
        # The next loop goes on where this one stopped, so it needs the batch that was read ahead:
        #     train = wrap((batch for batch in batches), steps=4)
        #     for batch in train: break
        #     for batch in train: ...
        # Only an iterator that the loader holds can come again. Another must free its workers.
        if batches := reader.close():
            held = self.loader, *getattr(self.loader, "__dict__", {}).values()
            if any(each is reader.iterator for each in held):
                self._left_over = reader.iterator, batches
        self._has_yielded |= reader.taken > 0
        self._used_up = self._has_yielded and reader.exhausted

    def _fetch_filler(self) -> None:
        """Before a resume on several ranks, where `any_batch` would come too late.

        Accelerate's `iter()` is a collective, which a short rank must not enter alone.
        """
        if loaders.shares_one_order(self.loader):
            self._filler = self._first_batch()

    def any_batch(self) -> Any:
        """A batch to use as filler, for a rank that resumed with none left; END if it has none."""
        return self._first_batch() if self._filler is END else self._filler

    def _first_batch(self) -> Any:
        with _randomness.forked():
            before = loaders.generator_states(self.loader)
            batch = next(iter(self.loader), END)
            loaders.restore_randomness(self.loader, before)
        return batch

    def count(self, batch: Any, reader: Reader) -> int | str:
        """The samples in the batch that `reader` took last, or why they cannot be counted."""
        try:
            if self.stacks_samples:
                return count_stacked(batch)
            return count_samples(batch, self.samples_fetched(reader))
        except Exception as error:  # a loop that gives its own weights must not be stopped
            return f"looking into it raised {error!r}"

    def samples_fetched(self, reader: Reader) -> int | None:
        """How many samples went into the batch last taken, if that is known."""
        return reader.real_samples.get(reader.taken) or self._samples_asked_for(reader)

    def _samples_asked_for(self, reader: Reader) -> int | None:
        if not self._fetches_in_order:
            return None
        batch_sampler = self.loader.batch_sampler
        if batch_sampler is None:  # DataLoader(dataset, batch_size=None): an item is a whole batch
            return None
        if not loaders.cuts_equal_batches(batch_sampler):
            return reader.note.samples if reader.note else None  # a `Tap` notes each batch's size
        if reader.length is None:
            return None
        batch_size: int = batch_sampler.batch_size
        samples_before = (reader.taken - 1) * batch_size
        return min(batch_size, len(batch_sampler.sampler) - samples_before)


def _stacks_samples(loader: Any) -> bool:
    """Whether every field of the loader's batches is stacked along its first dimension."""
    collate_fn = getattr(loader, "collate_fn", None)
    if not (isinstance(loader, DataLoader) and collate_fn is default_collate):
        return False
    return loaders.yields_what_it_collates(loader)


def _numbers_in(iterator: Any) -> dict[str, int]:
    fields = getattr(iterator, "__dict__", {})
    return {name: value for name, value in fields.items() if type(value) is int}
