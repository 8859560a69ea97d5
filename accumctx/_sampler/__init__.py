"""`WindowSampler`: windows that do not depend on how they are split.

The class is defined here because pickles name it as `accumctx._sampler.WindowSampler`. They hold
its fields too, so those keep their names. Its underscored parts serve `_data.planned`.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import NamedTuple, SupportsIndex

from torch.utils.data import Sampler

from .._errors import integer
from .._world import world
from . import packing
from .lengths import as_lengths


class Planned(NamedTuple):
    """One micro-batch of this rank."""

    indices: list[int]
    window: int  # its window's number in the epoch
    micro_step: int  # its place in that window
    steps: int  # micro-batches in that window
    filler: bool  # the window has no samples left for this rank, so this repeats one at weight 0


class WindowSampler(Sampler[list[int]]):
    """A batch sampler that chooses each update's samples first, and splits them afterwards.

    Which samples share an update depends only on the data, `window_size`, `group_by_length`,
    `shuffle`, `seed` and the epoch. `wrap` takes the window ends from it and advances its epoch.

    >>> list(WindowSampler(10, window_size=6, batch_size=4, shuffle=False))
    [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]

    Args:
        data: A sized dataset, or its size.
        window_size: Samples in one update, over all ranks.
        batch_size: The most samples in a micro-batch.
        lengths: Each sample's length, as a list, array or tensor. Similar lengths are then
            packed into the same micro-batch, and the ranks get similar work.
        max_tokens: The largest padded size of a micro-batch (samples x longest).
        group_by_length: Also make whole windows of similar lengths. This changes the updates.
        shuffle: Draw a new order for each epoch.
        seed: The same on every rank.
        drop_last: Leave out each epoch's last window if it is short.
        rank: This process's data-parallel rank; by default its global rank.
        world_size: The number of data-parallel ranks; by default all processes.
    """

    def __init__(
        self,
        data: Sized | SupportsIndex,
        window_size: SupportsIndex,
        *,
        batch_size: SupportsIndex | None = None,
        lengths: Sized | None = None,
        max_tokens: SupportsIndex | None = None,
        group_by_length: bool = False,
        shuffle: bool = True,
        seed: SupportsIndex = 0,
        drop_last: bool = False,
        rank: SupportsIndex | None = None,
        world_size: SupportsIndex | None = None,
    ) -> None:
        self._size = len(data) if isinstance(data, Sized) else integer("data", data, 0)
        self._window_size = integer("window_size", window_size)
        self._batch_size = None if batch_size is None else integer("batch_size", batch_size)
        self._max_tokens = None if max_tokens is None else integer("max_tokens", max_tokens)
        if lengths is None and (max_tokens is not None or group_by_length):
            setting = "group_by_length=True" if group_by_length else f"max_tokens={max_tokens}"
            raise ValueError(f"{setting} needs each sample's length: pass lengths=.")
        self._lengths = (
            None if lengths is None else as_lengths(lengths, self._size, self._max_tokens)
        )
        self._group_by = self._lengths if group_by_length else None
        self._shuffle = bool(shuffle)
        self._seed = integer("seed", seed, None)
        # An epoch's samples, and its windows.
        self._used = self._size - (self._size % self._window_size if drop_last else 0)
        self._windows = packing.ceil_div(self._used, self._window_size)
        self._rank = integer("rank", world()[0] if rank is None else rank, 0)
        self._world_size = integer("world_size", world()[1] if world_size is None else world_size)
        if self._rank >= self._world_size:
            raise ValueError(
                f"rank must be less than world_size={self._world_size}, got {self._rank}."
            )
        # Everything that the windows depend on, bar the epoch. Checkpoints hold these keys.
        self._identity = {
            "dataset size": self._size,
            "window_size": self._window_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_last": bool(drop_last),
            "group_by_length": bool(group_by_length),
            "checksum of lengths": zlib.crc32(self._group_by or b""),
        }
        self._epoch = 0
        self._lent: Iterator[list[int]] | None = None  # see `_following`

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Choose the next pass's order. Under `wrap` there is no need to."""
        self._epoch = integer("epoch", epoch, 0)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, as a DataLoader with workers calls iter() twice and discards the first.
        lent, self._lent = self._lent, None
        yield from lent or (planned.indices for planned in self._plan(self._epoch))

    def __len__(self) -> int:
        return self._count(self._epoch)

    def __repr__(self) -> str:
        return (
            f"WindowSampler({self._size}, window_size={self._window_size}, "
            f"batch_size={self._batch_size}, max_tokens={self._max_tokens}, seed={self._seed}, "
            f"rank={self._rank}, world_size={self._world_size})"
        )

    def _advance_past(self, epoch: int) -> None:
        """Move on from `epoch`, unless `set_epoch` has already chosen another."""
        if self._epoch == epoch:
            self._epoch += 1

    @contextmanager
    def _following(self, plan: Iterator[list[int]]) -> Iterator[None]:
        """Make the pass that starts inside yield `plan`, which may begin in mid-epoch."""
        self._lent = plan
        try:
            yield
        finally:
            self._lent = None

    def _count(self, epoch: int) -> int:
        """This rank's micro-batches in `epoch`. Under `max_tokens` that takes planning it all."""
        if self._max_tokens is None:
            at_once = (self._batch_size or self._window_size) * self._world_size
            full_windows, left_over = divmod(self._used, self._window_size)
            steps = packing.ceil_div(self._window_size, at_once)
            return full_windows * steps + packing.ceil_div(left_over, at_once)
        if epoch not in self._counts:
            self._counts[epoch] = sum(1 for _ in self._plan(epoch))
        return self._counts[epoch]

    @functools.cached_property  # made on first use, as older pickles lack it
    def _counts(self) -> dict[int, int]:
        """By epoch. In mid-pass `len(train)` is about this one, and `len(sampler)` the next."""
        return {}

    def _plan(self, epoch: int, first_window: int = 0) -> Iterator[Planned]:
        """This rank's micro-batches in `epoch`, from `first_window` on."""
        seed = f"{self._seed}/{epoch}" if self._shuffle else None
        windows = packing.windows(self._size, self._used, self._window_size, seed, self._group_by)
        for number, window in itertools.islice(enumerate(windows), first_window, None):
            hand = packing.deal(
                window, self._world_size, self._batch_size, self._lengths, self._max_tokens
            )[self._rank]
            for micro_step, batch in enumerate(hand):
                yield Planned(batch or window[:1], number, micro_step, len(hand), filler=not batch)
