"""Checking the samples' lengths, and keeping them in little memory."""

from __future__ import annotations

from array import array
from collections.abc import Sized
from typing import Any

import torch

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_lengths(
    lengths: Any, size: int, max_tokens: int | None, window_tokens: int | None = None
) -> array[int]:
    """A checked copy at four bytes a sample. Each sample must fit within both caps."""
    if not isinstance(lengths, Sized):
        raise TypeError(f"lengths must be a list, an array or a tensor, got {lengths!r}.")
    given: Any = lengths
    if len(given) != size:
        raise ValueError(f"lengths has {len(given)} entries, but data has {size} samples.")
    if not size:
        return array("i")
    try:
        packed = _as_int32(given)
    except (TypeError, OverflowError) as error:
        raise TypeError(
            f"lengths must be one integer below 2**31 for each sample: {error}"
        ) from None
    view = torch.frombuffer(packed, dtype=torch.int32)
    shortest, longest = map(int, view.aminmax())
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
    if not _is_int32_vector(lengths):
        # `array` checks each value, and raises for a float or for one that is too large.
        return array("i", lengths.tolist() if hasattr(lengths, "tolist") else lengths)
    # In one copy, as a list of many millions of Python ints is slow and large.
    packed = array("i", [0]) * len(lengths)
    view = torch.frombuffer(packed, dtype=torch.int32)
    if isinstance(lengths, torch.Tensor):
        view[:] = lengths
    else:
        view.numpy()[:] = lengths
    return packed


def _is_int32_vector(lengths: Any) -> bool:
    """Whether it is a flat tensor or NumPy array of integers that all fit in four bytes."""
    if isinstance(lengths, torch.Tensor):
        integers = lengths.dtype in _INTEGER_DTYPES
    else:
        integers = getattr(getattr(lengths, "dtype", None), "kind", None) in ("i", "u")
    if not (integers and lengths.ndim == 1):
        return False
    return max(int(lengths.max()), -int(lengths.min())) < 2**31
