"""The samples that a loader repeats to even out the ranks. They always end a pass's last batch.

A collate function may sort, pack or mix its samples, so that no row of the batch is the repeat.
The batch is therefore loaded again, from the indices of its real samples.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from .. import _randomness
from .._batches import fields_of, rebuilt
from . import loaders

_SAMPLER_REMEDY = "Build the sampler with DistributedSampler(..., drop_last=True)."
_LOADER_REMEDY = "Give the DataLoader drop_last=True."
_ACCELERATE_REMEDY = (
    "Give the DataLoader drop_last=True, or the Accelerator "
    "dataloader_config=DataLoaderConfiguration(even_batches=False)."
)


class Repeats:
    """Those of one pass. A subclass can find them; each rank sees for itself if none can."""

    def __init__(self, loader: Any, remedy: str) -> None:
        self.loader = loader
        self.remedy = remedy  # how to do without them

    def real_samples(self, *, is_last: bool) -> Sequence[Any] | None:
        """The others in the batch that has just been read; None if it has no repeats."""
        return None

    def cut(self, batch: Any, real: Sequence[Any]) -> Any:
        """The batch that the loader would make of these samples."""
        with _randomness.forked():
            batch = loaders.load(inner := loaders.innermost(self.loader), real)
        fields = {} if inner is self.loader else vars(self.loader)
        device = fields.get("device") or fields.get("_device")  # Accelerate's and Fabric's
        return batch if device is None else _moved(batch, device)


def repeats_in(loader: Any, resumed: dict[str, Any] | None) -> Repeats | None:
    """Those of a pass that is about to be opened, afresh or in its middle; None if it has none."""
    if loaders.stood_in_for(loader) is not None and "slice_fn" in vars(loader):
        return _Dispatched(loader, _LOADER_REMEDY)
    for holder in loaders.with_held(loader):
        chain = loaders.samplers(holder)
        for depth, sampler in enumerate(chain):
            if type(sampler).__name__ == "BatchSamplerShard":
                if not _shard_pads(sampler):
                    break
                is_outermost = all(hasattr(each, "skip_batches") for each in chain[:depth])
                if is_outermost and _shows_its_last_batch(loader, holder):
                    return _Sharded(loader, sampler)
                return Repeats(loader, _ACCELERATE_REMEDY)
            if isinstance(sampler, DistributedSampler) and sampler_pads(sampler, chain[0]):
                is_plain = depth == 0 or (depth == 1 and loaders.cuts_equal_batches(chain[0]))
                is_plain = is_plain and loaders.yields_what_it_collates(loader)
                if is_plain and _shows_its_last_batch(loader, holder):
                    return _Sampled(loader, depth, resumed)
                return Repeats(loader, _SAMPLER_REMEDY)
        # Accelerate fills up a stream that each rank reads for itself, whatever `even_batches` is.
        prepared = getattr(holder, "__dict__", {}).get("base_dataloader")
        stream: Any = getattr(prepared, "dataset", None)
        if type(stream).__name__ == "IterableDatasetShard" and not stream.drop_last:
            return Repeats(loader, _LOADER_REMEDY)
    return None


def _shows_its_last_batch(loader: Any, holder: Any) -> bool:
    """Only in a loader's own batches, in their order, is it known which one is the last.

    Ask only once repeats are known of: a WindowSampler plans a whole epoch to give its length.
    """
    is_followed = holder is loader and loaders.is_map_style(loader) and loader.in_order
    return is_followed and loaders.working_length(loader) is not None


def sampler_pads(sampler: Any, batches: Any) -> bool:
    samples = loaders.working_length(getattr(sampler, "dataset", None))
    repeats = 0 if samples is None else getattr(sampler, "total_size", 0) - samples
    if not 0 < repeats < sampler.num_replicas:  # a subclass that adds more does so on purpose
        return False
    is_dropped = loaders.cuts_equal_batches(batches) and batches.drop_last
    return not (is_dropped and len(sampler) % batches.batch_size)


def _shard_pads(shard: Any) -> bool:
    if not shard.even_batches or shard.drop_last:
        return False
    samples = loaders.working_length(getattr(shard.batch_sampler, "sampler", None))
    if samples is None or shard.batch_size is None:
        return True
    return bool(samples % (shard.batch_size * (1 if shard.split_batches else shard.num_processes)))


class _Sampled(Repeats):
    """A DistributedSampler gives each of the later ranks one repeat, as its last index."""

    def __init__(self, loader: Any, depth: int, resumed: dict[str, Any] | None) -> None:
        super().__init__(loader, _SAMPLER_REMEDY)
        self._sampler = loaders.samplers(loader)[depth]
        # The epoch that the pass's order was drawn for.
        self._epoch = resumed.get("passes", resumed["epochs"][depth]) if resumed else None

    def real_samples(self, *, is_last: bool) -> Sequence[Any] | None:
        if self._epoch is None:  # a stand-in sets it only as its first batch is read
            self._epoch = self._sampler.epoch
        if not is_last:
            return None
        sampler, batches = self._sampler, loaders.samplers(self.loader)[0]
        surplus = sampler.total_size - sampler.num_replicas + sampler.rank - len(sampler.dataset)
        if surplus < 0:
            return None
        size = 1 if batches is sampler else batches.batch_size
        *real, repeat = deque(self._order(sampler.rank), (len(sampler) - 1) % size + 1)
        if repeat != self._order(surplus % len(sampler.dataset))[0]:
            return None  # a subclass that deals its samples out in some other way
        # The loop has asked for full batches only, and without its repeat this one is short.
        return [] if real and batches.drop_last else real

    def _order(self, rank: int) -> list[Any]:
        twin = copy.copy(self._sampler)
        twin.rank, twin.epoch = rank, self._epoch
        with _randomness.forked():
            return list(twin)


class _Sharded(Repeats):
    """Accelerate deals out batches, or slices of each, and fills up the last round."""

    def __init__(self, loader: Any, shard: Any) -> None:
        super().__init__(loader, _ACCELERATE_REMEDY)
        self._shard = shard
        self._last: list[Any] | None = None
        if not isinstance(shard.batch_sampler, _Watched):
            shard.batch_sampler = _Watched(shard.batch_sampler)
            loaders.drop_early_iterator(loader)

    def real_samples(self, *, is_last: bool) -> Sequence[Any] | None:
        shard = self._shard
        if self._last is None:  # now, as a nested pass will start a list of its own
            self._last = shard.batch_sampler.latest
        if not is_last:
            return None
        rank, size, real = shard.process_index, shard.batch_size, self._last
        if shard.split_batches:
            size //= shard.num_processes
            real = real[rank * size : (rank + 1) * size]
        elif rank != (owner := (len(shard.batch_sampler) - 1) % shard.num_processes):
            return None if rank < owner else []
        return real if size and len(real) < size else None


class _Watched:
    """Stands in for a batch sampler, and keeps the latest batch of each pass.

    Accelerate's order cannot be drawn again, as it takes its seed from rank 0 as a pass starts.
    """

    latest: list[Any]  # of the newest pass

    def __init__(self, batches: BatchSampler) -> None:
        vars(self).update(_batches=batches, latest=[])

    def __iter__(self) -> Iterator[Any]:
        latest = vars(self)["latest"] = []
        for indices in self._batches:
            latest[:] = indices
            yield indices

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `copy` and `pickle` ask, before there is a `_batches`
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._batches, name, value)


class _Dispatched(Repeats):
    """Accelerate's rank 0 loads all rows and hands out slices, so these can be sliced again."""

    def real_samples(self, *, is_last: bool) -> Sequence[Any] | None:
        loader = self.loader
        rank, ranks = loader.state.process_index, loader.state.num_processes
        # Its own flag serves for a stream too. `remainder` is then the real rows of all ranks.
        if not loader.end_of_dataloader or loader._drop_last or not loader.remainder % ranks:
            return None
        rows = loader.remainder // ranks + 1
        real = loader.remainder - rank * rows
        return range(real) if real < rows else None

    def cut(self, batch: Any, real: Sequence[Any]) -> Any:
        state = self.loader.state
        seat = {"process_index": state.process_index, "num_processes": state.num_processes}
        return self.loader.slice_fn(batch, slice(0, len(real)), **seat)


def _moved(node: Any, device: Any) -> Any:
    if hasattr(node, "to"):
        return node.to(device)
    fields = fields_of(node) or {}
    moved = {key: _moved(value, device) for key, value in fields.items()}
    return rebuilt(node, moved) if moved else node
