"""The samples that a loader repeats to even out the ranks. They always end a pass's last batch.

A collate function may sort, pack or mix its samples, so that no row of the batch is the repeat.
The batch is therefore loaded again, from the indices of its real samples.
"""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from typing_extensions import override

from .. import _randomness
from .._batches import fields_of, rebuilt
from . import loaders
from .reader import Cut, Position, Repeats

_SAMPLER_REMEDY = "Build the sampler with DistributedSampler(..., drop_last=True)."
_LOADER_REMEDY = "Give the DataLoader drop_last=True."
_ACCELERATE_REMEDY = (
    "Give the DataLoader drop_last=True, or the Accelerator "
    "dataloader_config=DataLoaderConfiguration(even_batches=False)."
)


def repeats_in(loader: Any, position: Position | None) -> Repeats | None:
    """Those of a pass that is about to be opened at `position`; None if it has none."""
    if loaders.stood_in_for(loader) is not None and "slice_fn" in vars(loader):
        return _Dispatched(loader)
    for holder in loaders.with_held(loader):
        chain = loaders.samplers(holder)
        # Only in a loader's own batches, in their order, is it known which one is the last.
        is_followed = holder is loader and loaders.is_map_style(loader) and loader.in_order
        for depth, sampler in enumerate(chain):
            if type(sampler).__name__ == "BatchSamplerShard":
                if not _shard_pads(sampler):
                    break
                is_outermost = all(hasattr(each, "skip_batches") for each in chain[:depth])
                if is_followed and is_outermost and _has_length(loader):
                    return _Sharded(loader, sampler)
                return _Unreachable(loader, _ACCELERATE_REMEDY)
            if isinstance(sampler, DistributedSampler) and _sampler_pads(sampler, chain[0]):
                is_plain = depth == 0 or (depth == 1 and loaders.cuts_equal_batches(chain[0]))
                is_plain = is_plain and loaders.yields_what_it_collates(loader)
                if is_followed and is_plain and _has_length(loader):
                    return _Sampled(loader, depth, position)
                return _Unreachable(loader, _SAMPLER_REMEDY)
        if _stream_pads(getattr(holder, "__dict__", {}).get("base_dataloader")):
            return _Unreachable(loader, _LOADER_REMEDY)
    return None


def _has_length(loader: Any) -> bool:
    """Ask only once repeats are known of: a WindowSampler plans a whole epoch to answer."""
    return loaders.working_length(loader) is not None


def _sampler_pads(sampler: Any, batches: Any) -> bool:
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


def _stream_pads(prepared: Any) -> bool:
    """Accelerate fills up a stream that each rank reads for itself, whatever `even_batches` is."""
    shard: Any = getattr(prepared, "dataset", None)
    return type(shard).__name__ == "IterableDatasetShard" and not shard.drop_last


class _Unreachable(Repeats):
    """Repeats whose place in the batches is unknown. Every rank finds that by itself."""

    def __init__(self, loader: Any, remedy: str) -> None:
        self.refusal = (
            f"This {type(loader).__name__} repeats samples to even out the ranks, and wrap() "
            f"cannot tell where they are in its batches, so they would count twice. {remedy}"
        )


class _Sampled(Repeats):
    """A DistributedSampler gives each of the later ranks one repeat, as its last index."""

    remedy = _SAMPLER_REMEDY

    def __init__(self, loader: Any, depth: int, position: Position | None) -> None:
        self._loader, self._sampler = loader, loaders.samplers(loader)[depth]
        self._epoch: int | None = None  # that the pass's order was drawn for
        if position is not None and position.begun and (state := position.source_state):
            self._epoch = state.get("passes", state["epochs"][depth])

    @override
    def find(self, batch: Any, *, is_last: bool) -> Cut | None:
        if self._epoch is None:  # a stand-in sets it only as its first batch is read
            self._epoch = self._sampler.epoch
        if not is_last:
            return None
        sampler, batches = self._sampler, loaders.samplers(self._loader)[0]
        surplus = sampler.total_size - sampler.num_replicas + sampler.rank - len(sampler.dataset)
        if surplus < 0:
            return None
        size = 1 if batches is sampler else batches.batch_size
        *real, repeat = deque(self._order(sampler.rank), (len(sampler) - 1) % size + 1)
        if repeat != self._order(surplus % len(sampler.dataset))[0]:
            return None  # a subclass that deals its samples out in some other way
        # The loop has asked for full batches only, and without its repeat this one is short.
        return _loaded_again(self._loader, [] if real and batches.drop_last else real)

    def _order(self, rank: int) -> list[Any]:
        twin = copy.copy(self._sampler)
        twin.rank, twin.epoch = rank, self._epoch
        with _randomness.forked():
            return list(twin)


class _Sharded(Repeats):
    """Accelerate deals out batches, or slices of each, and fills up the last round."""

    remedy = _ACCELERATE_REMEDY

    def __init__(self, loader: Any, shard: Any) -> None:
        self._loader, self._shard = loader, shard
        self._last: list[Any] | None = None
        if not isinstance(shard.batch_sampler, _Watched):
            shard.batch_sampler = _Watched(shard.batch_sampler)
            loaders.drop_early_iterator(loader)

    @override
    def find(self, batch: Any, *, is_last: bool) -> Cut | None:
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
            return None if rank < owner else _loaded_again(self._loader, [])
        return _loaded_again(self._loader, real) if size and len(real) < size else None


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

    remedy = _LOADER_REMEDY

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @override
    def find(self, batch: Any, *, is_last: bool) -> Cut | None:
        loader = self._loader
        rank, ranks = loader.state.process_index, loader.state.num_processes
        # Its own flag serves for a stream too. `remainder` is then the real rows of all ranks.
        if not loader.end_of_dataloader or loader._drop_last or not loader.remainder % ranks:
            return None
        rows = loader.remainder // ranks + 1
        if (real := max(0, loader.remainder - rank * rows)) >= rows:
            return None
        seat = {"process_index": rank, "num_processes": ranks}
        return Cut(real, functools.partial(loader.slice_fn, batch, slice(0, real), **seat))


def _loaded_again(loader: Any, indices: list[Any]) -> Cut:
    return Cut(len(indices), functools.partial(_load, loader, indices))


def _load(loader: Any, indices: list[Any]) -> Any:
    """The batch that `loader` would make of these samples."""
    inner = loaders.innermost(loader)
    batching: dict[str, Any] = {"batch_sampler": [indices]}
    if inner.batch_sampler is None:  # the dataset takes a list of indices
        batching = {"sampler": [indices], "batch_size": None}
    once = DataLoader(
        inner.dataset,
        collate_fn=inner.collate_fn,
        pin_memory=inner.pin_memory,
        # A dataset may open its files in a worker, where they must not be open already.
        num_workers=min(1, inner.num_workers),
        worker_init_fn=inner.worker_init_fn,
        multiprocessing_context=inner.multiprocessing_context,
        **batching,
    )
    with _randomness.forked():
        (batch,) = once
    fields = {} if inner is loader else vars(loader)
    device = fields.get("device") or fields.get("_device")  # Accelerate's and Fabric's
    return batch if device is None else _moved(batch, device)


def _moved(node: Any, device: Any) -> Any:
    if hasattr(node, "to"):
        return node.to(device)
    fields = fields_of(node) or {}
    moved = {key: _moved(value, device) for key, value in fields.items()}
    return rebuilt(node, moved) if moved else node
