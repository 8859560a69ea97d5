"""`WindowSampler`: windows that do not depend on how they are split.

The class is defined here because pickles name it as `accumctx._sampler.WindowSampler`. They hold
its fields too, so those keep their names. Its underscored parts serve `_data.planned`.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import NamedTuple, SupportsIndex

from torch.utils.data import Sampler

from .._errors import integer
from .._torch import world
from . import packing
from .packing import as_lengths


class Planned(NamedTuple):
    """One micro-batch of this rank."""

    indices: list[int]
    samples: int
    window: int  # its window's number in the epoch
    micro_step: int  # its place in that window
    steps: int  # micro-batches in that window
    filler: bool  # the window has no samples left for this rank, so this repeats one at weight 0
    in_last_window: bool  # of the epoch


class WindowSampler(Sampler[list[int]]):
    """A batch sampler that chooses each update's samples first, and splits them afterwards.

    Which samples share an update does not depend on `batch_size`, `max_tokens` or the ranks.
    `wrap` takes the window ends from it and advances its epoch.

    >>> list(WindowSampler(10, window_size=6, batch_size=4, shuffle=False))
    [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    >>> list(WindowSampler(5, window_tokens=8, lengths=[5, 3, 4, 2, 7], shuffle=False))
    [[0, 1], [2, 3], [4]]

    Args:
        data: A sized dataset, or its size.
        window_size: Samples in one update, over all ranks.
        window_tokens: In place of `window_size`: an update takes as many of the next samples
            as keep the sum of their `lengths` within this, over all ranks.
        batch_size: The most samples in a micro-batch.
        lengths: Each sample's length, as a list, array or tensor. Similar lengths are then
            packed into the same micro-batch, and the ranks get similar work.
        max_tokens: The largest padded size of a micro-batch (samples x longest).
        group_by_length: Also make whole windows of similar lengths. This changes the updates.
        shuffle: Draw a new order for each epoch.
        seed: The same on every rank.
        drop_last: Leave out each epoch's last window unless it is exactly full.
        rank: This process's data-parallel rank; by default its global rank.
        world_size: The number of data-parallel ranks; by default all processes.
    """

    # Older pickles lack these.
    _window_tokens: int | None = None
    _seat_is_given = False

    def __init__(
        self,
        data: Sized | SupportsIndex,
        window_size: SupportsIndex | None = None,
        *,
        window_tokens: SupportsIndex | None = None,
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
        if (window_size is None) == (window_tokens is None):
            raise ValueError(
                "A window is measured in samples or in tokens, so pass one of window_size= and "
                f"window_tokens=. Got {window_size=} and {window_tokens=}."
            )
        if window_tokens is not None and group_by_length:
            raise ValueError(
                f"group_by_length=True would reorder the samples, but {window_tokens=} fills each "
                "window in the epoch's order. Leave it out: similar lengths still share a "
                "micro-batch. To group whole windows, use window_size."
            )
        self._window_size = None if window_size is None else integer("window_size", window_size)
        if window_tokens is not None:
            self._window_tokens = integer("window_tokens", window_tokens)
        self._batch_size = None if batch_size is None else integer("batch_size", batch_size)
        self._max_tokens = None if max_tokens is None else integer("max_tokens", max_tokens)
        self._lengths = None
        if lengths is not None:
            self._lengths = as_lengths(lengths, self._size, self._max_tokens, self._window_tokens)
        elif window_tokens or max_tokens or group_by_length:
            setting = f"{window_tokens=}" if window_tokens else f"{max_tokens=}"
            setting = "group_by_length=True" if group_by_length else setting
            raise ValueError(f"{setting} needs each sample's length: pass lengths=.")
        self._group_by = self._lengths if group_by_length else None
        self._shuffle = bool(shuffle)
        self._seed = integer("seed", seed, None)
        if self._window_size is not None:  # then every epoch has this many samples and windows
            self._used = self._size - (self._size % self._window_size if drop_last else 0)
            self._windows = packing.ceil_div(self._used, self._window_size)
        self._rank = integer("rank", world()[0] if rank is None else rank, 0)
        self._world_size = integer("world_size", world()[1] if world_size is None else world_size)
        self._seat_is_given = world_size is not None
        if self._rank >= self._world_size:
            raise ValueError(
                f"rank must be less than world_size={self._world_size}, got {self._rank}."
            )
        measure = "window_size" if self._window_tokens is None else "window_tokens"
        deciding_lengths = self._group_by if window_tokens is None else self._lengths
        # Everything that the windows depend on, bar the epoch. Checkpoints hold these keys.
        self._identity = {
            "dataset size": self._size,
            measure: self._window_size or self._window_tokens,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "drop_last": bool(drop_last),
            "group_by_length": bool(group_by_length),
            "checksum of lengths": zlib.crc32(deciding_lengths or b""),
        }
        self._epoch = 0
        self._lent: Iterator[list[int]] | None = None  # a plan for the next pass, from `wrap`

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
        measure = "window_size" if self._window_tokens is None else "window_tokens"
        return (
            f"WindowSampler({self._size}, {measure}={self._identity[measure]}, "
            f"batch_size={self._batch_size}, max_tokens={self._max_tokens}, seed={self._seed}, "
            f"rank={self._rank}, world_size={self._world_size})"
        )

    def _count(self, epoch: int) -> int:
        """This rank's micro-batches in `epoch`. A cap on tokens makes it plan them all."""
        if self._window_size is not None and self._max_tokens is None:
            at_once = (self._batch_size or self._window_size) * self._world_size
            full_windows, left_over = divmod(self._used, self._window_size)
            steps = packing.ceil_div(self._window_size, at_once)
            return full_windows * steps + packing.ceil_div(left_over, at_once)
        return self._tally(self._plan, epoch)

    def _count_windows(self, epoch: int) -> int:
        """The windows in `epoch`. Under `window_tokens` that takes cutting them all."""
        return self._tally(self._cut, epoch) if self._window_size is None else self._windows

    def _tally(self, walk: Callable[[int], Iterator[object]], epoch: int) -> int:
        """Kept for each order, as a loop may ask for `len()` or `total_steps()` on every batch."""
        known: dict[object, int] = vars(self).setdefault("_known", {})  # older pickles lack it
        if (key := (walk.__name__, self._order_seed(epoch))) not in known:
            known[key] = sum(1 for _ in walk(epoch))
        return known[key]

    def _order_seed(self, epoch: int) -> str | None:
        return f"{self._seed}/{epoch}" if self._shuffle else None

    def _cut(self, epoch: int) -> Iterator[list[int]]:
        """The windows of `epoch`, each cut only when it is asked for."""
        seed = self._order_seed(epoch)
        if self._window_size is not None:
            return packing.windows(self._size, self._used, self._window_size, seed, self._group_by)
        assert self._lengths is not None and self._window_tokens is not None
        drop_last = bool(self._identity["drop_last"])
        return packing.token_windows(self._lengths, self._window_tokens, seed, drop_last)

    def _plan(self, epoch: int, first_window: int = 0) -> Iterator[Planned]:
        """This rank's micro-batches in `epoch`, from `first_window` on."""
        windows = itertools.islice(self._cut(epoch), first_window, None)
        # Looking one window ahead tells which is the last. A count would hold up the first batch.
        with_next = itertools.pairwise(itertools.chain(windows, [[]]))
        for number, (window, following) in enumerate(with_next, first_window):
            hand = packing.deal(
                window, self._world_size, self._batch_size, self._lengths, self._max_tokens
            )[self._rank]
            for micro_step, batch in enumerate(hand):
                yield Planned(
                    indices=batch or window[:1],
                    samples=len(batch) or 1,
                    window=number,
                    micro_step=micro_step,
                    steps=len(hand),
                    filler=not batch,
                    in_last_window=not following,
                )
