"""What a pass needs of any loader: its length, its batches and their sample counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from . import _order
from ._position import Bookmark, Mark, Order
from ._reader import END, Reader
from ._weights import count_samples, count_stacked


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_sequence(loader: Any) -> bool:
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
        self._readers: set[Reader] = set()  # open ones; list() copies a set in one atomic step
        self._left_over: list[Any] = []
        self._stacked = (
            type(loader).__iter__ is DataLoader.__iter__ or hasattr(loader, "state_dict")
            if isinstance(loader, DataLoader) and loader.collate_fn is default_collate
            else False
        )

    def length(self) -> int | None:
        """Batches in a pass, if that can be trusted."""
        try:
            trusted = is_map_style(self.loader) or is_sequence(self.loader)
            return len(self.loader) if trusted else None
        except (TypeError, NotImplementedError):  # a sampler without a length
            return None

    def identity(self) -> dict[str, Any]:
        """What must be the same for a mark to mean the same data."""
        identity: dict[str, Any] = {"kind of loader": self.kind, "length": self.length()}
        if is_map_style(self.loader):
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
        if not (is_map_style(self.loader) and self.loader.in_order):
            return None
        batcher = self.loader.batch_sampler
        if type(batcher).__name__ != "BatchSampler" or not isinstance(batcher, BatchSampler):
            return reader.note[0] if reader.note and batcher is not None else None
        size: int = batcher.batch_size
        indices: Any = batcher.sampler
        if reader.length is None:
            return None
        return min(size, len(indices) - (reader.position - 1) * size)


class SequenceSource(Source):
    kind = "sequence"
    resumable = True

    def _open(self, mark: Mark | None) -> Reader:
        start = min(mark.position, len(self.loader)) if mark else 0
        batches = map(self.loader.__getitem__, range(start, len(self.loader)))
        return Reader(batches, position=start)

    def count(self, batch: Any, reader: Reader) -> int | str:
        return count_samples(batch)
