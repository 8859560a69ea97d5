"""What a pass needs of any loader, and the two kinds that have no state and no sampler."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader, Sampler, default_collate

from .. import _randomness
from .._batches import LazyChecksum
from .._batches.counting import count_samples, count_stacked
from .._errors import UNLESS_STRICT, AccumulationError
from .._torch import world
from . import loaders
from .reader import AFRESH, END, Position, Reader, SourceState
from .repeats import repeats_in


class Source:
    """A user's loader, and how to open it. Each subclass serves one kind of loader."""

    kind = "stream"  # checkpoints hold these words
    resumable = False  # opening it at a position moves it there, wherever it stood
    strict = True  # as the latest load was: a place that is not found again is an error
    plans_filler = False  # its sampler gives short ranks their filler

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # These two are asked once, as `count` runs on every batch.
        is_data_loader = isinstance(loader, DataLoader)
        collates = is_data_loader and getattr(loader, "collate_fn", None) is default_collate
        self.stacks_samples = collates and loaders.yields_what_it_collates(loader)  # in every field
        self._fetches_in_order = is_data_loader and loaders.is_map_style(loader) and loader.in_order
        self._open_readers: dict[Reader, list[Any]] = {}  # with an outer pass's fields to put back
        # An iterator that a pass left, and the batch that was read ahead from it; see `close`.
        self._left_over: tuple[Any, list[Any]] = None, []
        self._filler = END
        self._has_yielded = False
        self._used_up = False  # it has yielded, and a pass has since seen its end

    def length(self) -> int | None:
        """The batches in a pass, or None if only reading will tell.

        Other lengths are often estimates: an IterableDataset's ignores that each worker ends on a
        short batch.
        """
        is_trusted = loaders.is_map_style(self.loader) or loaders.is_sequence(self.loader)
        return loaders.working_length(self.loader) if is_trusted else None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same data. Checkpoints hold the keys."""
        loader, identity = self.loader, {"kind of loader": self.kind, "length": self.length()}
        if not loaders.is_map_style(loader):
            return identity
        chain = loaders.sampler_chain(loader)
        seeds = [getattr(sampler, "seed", None) for sampler in chain]
        return identity | {
            "dataset size": loaders.working_length(loader.dataset),
            "batch_size": loader.batch_size,
            "sampler": type(chain[-1]).__name__,
            "sampler seed": [seed for seed in seeds if type(seed) is int],
            "sampler shuffle": getattr(chain[-1], "shuffle", None) is True,
        }

    def serves_every_rank(self) -> bool:
        """Whether any rank may resume from a position that another rank saved."""
        return True  # it holds nothing but counts

    def obstacle(self, position: Position) -> str | None:
        """Why it cannot go on from `position`, and what to do, if that shows before reading."""
        return None

    def lost_place(self, reason: str) -> AccumulationError:
        """The error for what shows only on reading."""
        return AccumulationError(f"The saved pass cannot be resumed. {reason} {UNLESS_STRICT}")

    def prepare(self, position: Position | None, epoch: int) -> None:
        """The next pass is the run's `epoch`, and starts at a position that another loader gave."""

    def between_passes(self, reader: Reader) -> SourceState | None:
        """What the loader takes from `reader`'s finished pass into the next."""
        return None

    # A pass

    def open(self, position: Position = AFRESH) -> Reader:
        """Start a pass."""
        (iterator, batches), self._left_over = self._left_over, (None, [])
        outer_fields = loaders.fields_of_its_pass(self.loader) if self._open_readers else []
        if position.begun and world()[1] > 1:
            self._fetch_filler()
        repeats = repeats_in(self.loader, position.source_state if position.begun else None)
        if position.exhausted and position.source_state is None:  # an end needs no state
            reader = Reader(iter(()), taken=self.length() or 0)
        else:
            reader = self._open(position)
        seeks = self.resumable and position is not AFRESH
        if reader.iterator is iterator and not seeks and not self._rewinds(iterator):
            reader.put_back(*batches)
        reader.length = self.length()
        reader.leave_out(repeats)
        for earlier in list(self._open_readers):  # one atomic copy, as threads may open others
            earlier.iterator_reused |= earlier.iterator is reader.iterator
        self._open_readers[reader] = outer_fields
        return reader

    def _open(self, position: Position) -> Reader:
        raise NotImplementedError

    def _rewinds(self, iterator: Any) -> bool:
        """Whether `iter(loader)` starts afresh, though it returns the last pass's iterator.

        A generator or a built-in iterator cannot. Any other is taken to, unless the loader's
        `__iter__` is a bare `return self`, which uses no names.
        """
        code = getattr(getattr(type(self.loader), "__iter__", None), "__code__", None)
        is_built_in = type(iterator).__module__ in ("builtins", "itertools")
        return not is_built_in and code is not None and bool(code.co_names)

    def _own_batches_before(self, position: Position) -> int:
        """The position's index without the filler that a short rank may have been given."""
        length = self.length()
        return position.index if length is None else min(position.index, length)

    def check_not_used_up(self, reader: Reader) -> None:
        """A loop has read `reader` to its end."""
        # A pass after a `break` may well be the one that finds the end, and a nested pass has an
        # error of its own. A loader that rewinds itself may just have nothing for this pass.
        if self._used_up and not reader.taken and len(self._open_readers) == 1:
            if reader.iterator is self.loader and not self._rewinds(self.loader):
                raise AccumulationError(
                    "This pass has no batches, so it would train nothing: a "
                    f"{type(self.loader).__name__} can be read only once, and an earlier pass used "
                    "it up. Wrap the DataLoader itself, or give each pass a new iterator, as in "
                    "`train.loader = zip(a, b)`."
                )

    def close(self, reader: Reader) -> None:
        """The loop over `reader` has ended or been left."""
        for table, name, value in self._open_readers.pop(reader, ()):
            table[name] = value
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
        if cut_to := reader.real_samples.get(reader.taken):
            return cut_to
        if reader.note is not None:
            samples: int | None = reader.note.samples
            return samples
        batches: Any = self.loader.batch_sampler if self._fetches_in_order else None
        if batches is None or reader.length is None or not loaders.cuts_equal_batches(batches):
            return None
        size: int = batches.batch_size
        return min(size, len(batches.sampler) - (reader.taken - 1) * size)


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
        self._may_shuffle = not self._goes_on or loaders.read_by(loader, Sampler) is not None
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
            try:
                if position.begun:
                    self._seek(reader, self._own_batches_before(position), here)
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

    def _seek(self, reader: Reader, index: int, here: SourceState) -> None:
        """`here` says where the loader stands."""
        state: Any = reader.snapshot()  # how the saved pass began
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
