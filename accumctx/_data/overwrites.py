"""Noticing a stream that writes its next batch over the current one."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._batches import arrays_in
from .._errors import AccumulationError


class Remembered(NamedTuple):
    """A batch as it was before the next one was read."""

    arrays: list[Any]
    contents: list[Any] | None  # one for each array; None where they need not be compared


class OverwriteCheck:
    """Raises if reading ahead changes the current batch, as it does with a stream like this:

        for row in rows:
            buffer.copy_(row)
            yield buffer

    Comparing values takes a copy of the batch. So it is done on the first look ahead, and after
    that only while one batch shares memory with the next.
    """

    def __init__(self) -> None:
        self._may_reuse_memory = True
        self._longest_window = 0

    def expect_window(self, batches: int) -> None:
        """A ring of buffers that was long enough so far may be too short for a longer window."""
        if batches > self._longest_window:
            self._longest_window, self._may_reuse_memory = batches, True

    def remember(self, current: Any) -> Remembered | None:
        """None for a batch that cannot be looked into, which is no reason to stop a loop."""
        try:
            arrays = arrays_in(current)
            contents = [_contents(array) for array in arrays] if self._may_reuse_memory else None
        except Exception:
            return None
        return Remembered(arrays, contents)

    def check(self, before: Remembered | None, current: Any, following: Any) -> None:
        if before is None:
            return
        if _arrays_replaced(before, current) or _values_changed(before):
            raise AccumulationError(
                "Reading one batch ahead, to find the stream's end, overwrote the current batch: "
                "the stream reuses its buffers, and training would see the wrong data. Yield "
                'copies (batch.clone()), or use wrap(..., tail="carry"), which reads nothing ahead '
                "(but cannot go with totals=)."
            )
        with suppress(Exception):
            addresses = set(map(_address, before.arrays))
            self._may_reuse_memory = not addresses.isdisjoint(map(_address, arrays_in(following)))

    def check_window(self, before: list[Remembered | None], batches: list[Any]) -> None:
        """The same for a window that has been read whole, where a ring of buffers does harm too."""
        pairs = [pair for pair in zip(before, batches, strict=True) if pair[0] is not None]
        if any(old and (_arrays_replaced(old, now) or _values_changed(old)) for old, now in pairs):
            raise AccumulationError(
                "Reading a whole window, to count its totals, overwrote the current batch: the "
                "loader reuses its buffers, and training would see the wrong data. Yield copies "
                "(batch.clone())."
            )
        if len(pairs) > 1:
            with suppress(Exception):
                addresses = [set(map(_address, old.arrays)) for old, _ in pairs if old]
                self._may_reuse_memory = len(set().union(*addresses)) < sum(map(len, addresses))


def _arrays_replaced(before: Remembered, current: Any) -> bool:
    """A stream that refills one dict replaces the arrays rather than their values."""
    try:
        now = arrays_in(current)
    except Exception:  # the stream has closed the file that this batch reads from
        return True
    # A lazy batch, as np.load() gives, makes new arrays whenever it is asked.
    return not _are_same(now, before.arrays) and _are_same(now, arrays_in(current))


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _values_changed(before: Remembered) -> bool:
    if before.contents is None:
        return False
    return not all(map(_equal, map(_contents, before.arrays), before.contents))


def _is_dense(array: Any) -> bool:
    return type(array) is Tensor and array.layout is torch.strided and not array.is_nested


def _address(array: Any) -> int:
    if isinstance(array, Tensor):
        return array.data_ptr() if _is_dense(array) else id(array)
    return int(getattr(array, "__array_interface__", {}).get("data", [id(array)])[0])


def _contents(array: Any) -> Any:
    """Bytes where they are cheap to read (NumPy's writes are not counted), else a write count."""
    if not isinstance(array, Tensor):
        values = array.__array__()  # a data frame makes new objects each time, at new addresses
        return b"" if values.dtype.hasobject and values is not array else values.tobytes()
    if _is_dense(array) and array.is_cpu:
        copied = array.detach().clone(memory_format=torch.contiguous_format)
        return copied.view(-1).view(torch.uint8)  # as bytes, a NaN equals itself
    return _torch.version(array)


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)
