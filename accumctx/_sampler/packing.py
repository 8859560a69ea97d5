"""Planning with plain lists: which samples make a window, and how a window is cut up.

What `windows` and `token_windows` yield is a promise to users. It rests on `Random.random()` alone,
the one method whose sequence Python keeps the same across versions.
"""

from __future__ import annotations

import heapq
import itertools
import random
from array import array
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch

_POOL_WINDOWS = 50  # windows that are sorted together under group_by_length
_AT_ONCE = 2**16  # lengths to convert, as a list of many millions of Python ints is large


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def shuffled(size: int, seed: str | None) -> Iterator[int]:
    """range(size) or, with a seed, a Fisher-Yates shuffle that swaps only as it is asked to."""
    if seed is None:
        yield from range(size)
        return
    draw = random.Random(seed).random
    moved = array("I" if size < 2**32 else "Q", [0]) * size  # value + 1, or 0 if in its place
    for place in range(size):
        other = place + int(draw() * (size - place))
        yield (moved[other] or other + 1) - 1
        moved[other] = moved[place] or place + 1


def windows(
    size: int, used: int, window_size: int, seed: str | None, group_by: Sequence[int] | None
) -> Iterator[list[int]]:
    """Cut the first `used` of `size` samples, shuffled unless `seed` is None, into windows."""
    order = itertools.islice(shuffled(size, seed), used)
    if group_by is None:
        while window := list(itertools.islice(order, window_size)):
            yield window
        return
    for number in range(ceil_div(used, window_size * _POOL_WINDOWS)):
        pool = list(itertools.islice(order, window_size * _POOL_WINDOWS))
        full = len(pool) // window_size
        # The short window is set aside unsorted, or it would always get the extreme lengths.
        short = pool[full * window_size :]
        pool = sorted(pool[: full * window_size], key=group_by.__getitem__)
        for place in shuffled(full, seed and f"{seed}/{number}"):
            yield pool[place * window_size : (place + 1) * window_size]
        if short:
            yield short


def token_windows(
    lengths: Sequence[int], window_tokens: int, seed: str | None, drop_last: bool
) -> Iterator[list[int]]:
    """Cut an epoch's samples into windows whose lengths add up to `window_tokens` or less."""
    window: list[int] = []
    room = window_tokens
    for sample in shuffled(len(lengths), seed):
        length = lengths[sample]
        if length > room:  # so a full window still takes the empty samples that follow it
            yield window
            window, room = [], window_tokens
        window.append(sample)
        room -= length
    if window and not (drop_last and room > 0):
        yield window


def deal(
    window: list[int],
    ranks: int,
    batch_size: int | None,
    lengths: Sequence[int] | None,
    max_tokens: int | None,
) -> list[list[list[int]]]:
    """Each rank's micro-batches, the same number for all. An empty one stands for filler."""
    cap = batch_size or len(window)
    if lengths is None:
        count = ceil_div(len(window), cap * ranks) * ranks
        small, larger = divmod(len(window), count)
        samples = iter(window)
        batches = [list(itertools.islice(samples, small + (n < larger))) for n in range(count)]
        return [batches[rank::ranks] for rank in range(ranks)]

    def cost(batch: list[int]) -> int:
        return len(batch) * max(lengths[batch[0]], 1) if batch else 0

    # Longest first: a batch's first sample sets its padding, and greedy cuts are the fewest.
    ordered = sorted(window, key=lengths.__getitem__, reverse=True)
    batches, start = [], 0
    while start < len(ordered):
        fits = cap if max_tokens is None else max_tokens // max(lengths[ordered[start]], 1)
        batches.append(ordered[start : start + min(cap, fits)])
        start += len(batches[-1])

    def urgency(place: int) -> tuple[bool, int, int]:
        """Least for the costliest batch that can be split, and among equals for the first."""
        return len(batches[place]) <= 1, -cost(batches[place]), place

    # Split batches until every rank can have the same number.
    queue = sorted(map(urgency, range(len(batches))))  # a sorted list is a heap
    while len(batches) % ranks:
        *_, costliest = heapq.heappop(queue)
        batches.append(_split_off(batches[costliest], lengths))
        heapq.heappush(queue, urgency(costliest))
        heapq.heappush(queue, urgency(len(batches) - 1))

    batches.sort(key=cost, reverse=True)
    hands: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(batches), ranks):
        idlest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, batch in zip(idlest_first, batches[start : start + ranks], strict=True):
            hands[rank].append(batch)
            loads[rank] += cost(batch)
    return hands


def _split_off(batch: list[int], lengths: Sequence[int]) -> list[int]:
    """Remove and return the end of `batch`, cut so that the costlier half is cheapest."""
    cut = min(
        range(1, len(batch)),
        key=lambda n: max(n * lengths[batch[0]], (len(batch) - n) * lengths[batch[n]]),
        default=len(batch),
    )
    end = batch[cut:]
    del batch[cut:]
    return end


# The samples' lengths, checked and kept in little memory


def as_lengths(
    lengths: Any, size: int, max_tokens: int | None, window_tokens: int | None = None
) -> array[int]:
    """A checked copy at four bytes a sample. Each sample must fit within both caps."""
    if not isinstance(lengths, Sized):
        raise TypeError(f"lengths must be a list, an array or a tensor, got {lengths!r}.")
    if len(lengths) != size:
        raise ValueError(f"lengths has {len(lengths)} entries, but data has {size} samples.")
    if not size:
        return array("i")
    try:
        packed = _as_int32(lengths)
    except (TypeError, OverflowError) as error:
        raise TypeError(
            f"lengths must be one integer below 2**31 for each sample: {error}"
        ) from None
    shortest, longest = map(int, torch.frombuffer(packed, dtype=torch.int32).aminmax())
    if shortest < 0:
        raise ValueError(f"lengths[{packed.index(shortest)}] is {shortest}; it must be 0 or more.")
    for name, cap in (("max_tokens", max_tokens), ("window_tokens", window_tokens)):
        if cap is not None and longest > cap:
            raise ValueError(
                f"lengths[{packed.index(longest)}] is {longest}, more than {name}={cap}. "
                f"Truncate or remove that sample, or raise {name}."
            )
    return packed


def _as_int32(lengths: Any) -> array[int]:
    """`array` checks each value, and raises for a float or for one that is too large."""
    if not hasattr(lengths, "tolist"):
        return array("i", lengths)
    packed = array("i")
    for start in range(0, len(lengths), _AT_ONCE):
        packed.fromlist(lengths[start : start + _AT_ONCE].tolist())
    return packed
