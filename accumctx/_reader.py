"""Reading one pass: the next batch, a careful look ahead, and each batch's sample count."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _private
from ._errors import AccumulationError
from ._position import Order
from ._weights import arrays_in

END: Any = object()
_UNREAD: Any = object()


class Reader:
    def __init__(
        self,
        iterator: Iterator[Any],
        snapshot: Callable[[Any], Order | None] = lambda note: None,
        position: int = 0,
        notes: deque[Any] | None = None,
    ) -> None:
        self.iterator = iterator
        self.position = position  # batches of the pass that have been taken
        self.note: Any = None  # what the sampler said of the batch last taken
        self.exhausted = False
        self.shared = False  # a later pass has been handed the same iterator
        self.start_order: Order | None = None  # its first snapshot, if it has been read since
        self.length: int | None = None
        self._snapshot = snapshot
        self._notes = notes  # samplers run ahead of workers, so notes wait here for their batch
        self._token = _private.pass_token(iterator)
        self._ahead = _UNREAD
        self._failure: Exception | None = None
        self._may_overwrite = True

    def snapshot(self) -> Order | None:
        """What is needed to go on after the batch last taken. Ask before looking ahead."""
        return self._snapshot(self.note)

    def take(self) -> Any:
        """The next batch, or END."""
        batch = self._ahead
        if batch is _UNREAD:
            batch = self._pull()
        else:
            self._ahead = _UNREAD
        if batch is not END:
            self.position += 1
            if self._notes:
                self.note = self._notes.popleft()
        return batch

    def put_back(self, batch: Any) -> None:
        self._ahead = batch

    def unread(self) -> list[Any]:
        """The batch that was read ahead, if there is one."""
        return [] if self._ahead is _UNREAD or self._ahead is END else [self._ahead]

    def has_more(self, current: Any) -> bool:
        """Whether a batch follows `current`. Only a stream has to read it to know."""
        if self.length is not None:
            return self.position < self.length
        if self._ahead is _UNREAD and self._failure is None and not self.exhausted:
            self._look_ahead(current)
        return not self.exhausted

    def _pull(self) -> Any:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame
        if self.exhausted:
            return END
        if self.shared or (
            self._token is not None and _private.pass_token(self.iterator) is not self._token
        ):
            if self.position == self.length:
                self.exhausted = True
                return END
            raise AccumulationError(
                "Another pass over this loader has used this pass's iterator, so batches would be "
                "lost or repeated. A DataLoader with persistent_workers=True, like a generator, "
                "has only one. Give the nested loop a loader of its own."
            )
        batch = next(self.iterator, END)
        self.exhausted = batch is END
        return batch

    def _look_ahead(self, current: Any) -> None:
        arrays = arrays_in(current)
        # Values are compared on the first look, and then only while the stream reuses memory.
        before = [_contents(array) for array in arrays] if self._may_overwrite else None
        try:
            self._ahead = self._pull()
        except Exception as failure:  # it belongs to the next batch: let this one train first
            self._failure = failure
            return
        now = arrays_in(current)
        overwritten = list(map(id, now)) != list(map(id, arrays)) or (
            before is not None and not all(map(_same, map(_contents, arrays), before))
        )
        if overwritten:
            raise AccumulationError(
                "Reading one batch ahead, to find the stream's end, overwrote the current batch: "
                "the stream reuses its buffers, and training would see the wrong data. Yield "
                'copies (batch.clone()), or use wrap(..., tail="carry"), which reads nothing ahead.'
            )
        mine = set(map(_address, arrays))
        self._may_overwrite = any(_address(array) in mine for array in arrays_in(self._ahead))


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
        return (
            array.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        )
    return _private.version(array)


def _same(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)
