"""Repeating a map-style DataLoader's order: the randomness behind it, and a tap on its indices."""

from __future__ import annotations

import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data

from ._position import Order

_BUILT_IN = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def samplers(loader: Any) -> list[Any]:
    """The objects that decide a loader's order, outermost first."""
    found: list[Any] = []
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None and len(found) < 4:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def is_built_in(loader: Any) -> bool:
    return all(type(sampler) in _BUILT_IN for sampler in samplers(loader))


def _generators(loader: Any) -> list[torch.Generator]:
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers(loader))]
    return [found for found in candidates if isinstance(found, torch.Generator)]


def own_randomness(loader: Any) -> Order:
    return {"generators": [generator.get_state() for generator in _generators(loader)]}


def global_randomness(*, beyond_torch: bool) -> Order:
    order: Order = {"torch": torch.get_rng_state()}
    if beyond_torch:
        order["python"] = random.getstate()
        if (numpy := sys.modules.get("numpy.random")) is not None:
            name, key, *rest = numpy.get_state()
            order["numpy"] = (name, key.tolist(), *rest)
    return order


def set_randomness(order: Order, loader: Any = None) -> None:
    for generator, state in zip(_generators(loader), order.get("generators", ()), strict=False):
        generator.set_state(state.cpu())  # torch.load(map_location=) may have moved it
    if "torch" in order:
        torch.set_rng_state(order["torch"].cpu())
    if "python" in order:
        random.setstate(order["python"])
    if "numpy" in order and (numpy := sys.modules.get("numpy.random")) is not None:
        numpy.set_state(order["numpy"])


@contextmanager
def forked_randomness() -> Iterator[None]:
    before = global_randomness(beyond_torch=True)
    try:
        yield
    finally:
        set_randomness(before)


def epochs(loader: Any) -> list[int | None]:
    """What `set_epoch` last gave each sampler."""
    found = [getattr(sampler, "epoch", None) for sampler in samplers(loader)]
    return [epoch if type(epoch) is int else None for epoch in found]


@contextmanager
def at_epochs(loader: Any, wanted: list[int | None]) -> Iterator[None]:
    def put(values: list[int | None]) -> None:
        for sampler, epoch in zip(samplers(loader), values, strict=False):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    before = epochs(loader)
    put(wanted)
    try:
        yield
    finally:
        put(before)


class Tap:
    """Stands in for a sampler: skips batches unloaded, and notes each one's size and checksum."""

    def __init__(
        self, sampler: Iterable[Any], skip: int = 0, on_iter: Callable[[], None] | None = None
    ) -> None:
        self.notes: deque[tuple[int | None, int]] = deque()
        self.skipped_checksum = self._checksum = 0
        self._sampler = sampler
        self._skip = skip
        self.on_iter = on_iter
        self._rest: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # As eager as the sampler itself, so that random numbers are drawn in the same order.
        if self.on_iter is not None:
            self.on_iter()
        self._indices = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        indices = next(self.start())
        self._checksum = _extend(self._checksum, indices)
        self.notes.append((len(indices) if isinstance(indices, Sized) else None, self._checksum))
        return indices

    def start(self) -> Iterator[Any]:
        """Skip now, and make the sampler draw its order even if nothing is to be skipped."""
        if self._rest is None:
            for indices in itertools.islice(self._indices, self._skip):
                self.skipped_checksum = _extend(self.skipped_checksum, indices)
            self._checksum = self.skipped_checksum
            first = list(itertools.islice(self._indices, 1))
            self._rest = itertools.chain(first, self._indices)
        return self._rest


def _extend(checksum: int, indices: Any) -> int:
    return zlib.crc32(repr(indices).encode(), checksum)
