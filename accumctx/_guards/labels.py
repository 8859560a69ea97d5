"""Signs that a loop which gives no `weight=` has a mean over tokens, and not over samples."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._batches import arrays_in, as_dict
from .._passes import Turn

_DEVICE_READS = 8  # each makes the host wait
_LABEL_NAMES = ("labels", "label", "label_ids", "targets", "target")
_COUNT_TOKENS = (
    "so the loss is probably a mean over tokens, but without weight= each micro-batch is weighted "
    "by its samples, and the update depends on the split. Pass micro.backward(loss, "
    "weight=(labels != -100).sum()), or labels[:, 1:] there if the model shifts its labels, as "
    "causal language models do; in backward_in_chunks(), return (loss, weight). Count before "
    ".to(device), so that the host need not wait."
)


class LabelWatch:
    """Looks at the batches of a run's first window."""

    def __init__(self) -> None:
        self._device_reads_left = _DEVICE_READS
        self._shapes: dict[str, tuple[int, ...]] = {}  # of one sample's labels, by their name

    def keep(self, turn: Turn, batch: Any) -> None:
        """As the batch is read, since the loop may pop its labels."""
        with suppress(Exception):  # a batch that cannot be looked into is no reason to stop a loop
            turn.contents = _arrays_with_values(batch), _named_labels(batch)

    def look(self, turn: Turn) -> str | None:
        """Before a backward that is weighted by default. Returns a warning, if one is due."""
        arrays, labels = turn.contents or ([], {})
        if any(map(self._has_ignored_labels, arrays)):
            return f"The batch has labels of -100, {_COUNT_TOKENS}"
        for name, array in labels.items():
            shape = tuple(array.shape[1:])
            if (first := self._shapes.setdefault(name, shape)) != shape:
                seen = f"{min(first, shape)} and {max(first, shape)} for a sample"
                return f"The labels of this window differ in length ({seen}), {_COUNT_TOKENS}"
        return None

    def _has_ignored_labels(self, array: Any) -> bool:
        if not _holds_integers(array):
            return False
        if isinstance(array, Tensor) and not array.is_cpu:
            if array.is_meta or not self._device_reads_left:
                return False
            self._device_reads_left -= 1
        return bool((array == -100).any())


def _arrays_with_values(batch: Any) -> list[Any]:
    """The batch's arrays. Of those that an .npz file gives as shapes, only integers are read."""
    if not isinstance(batch, Mapping):
        return arrays_in(batch)
    fields = as_dict(batch)
    unread = [name for name, each in fields.items() if isinstance(each, Tensor) and each.is_meta]
    return arrays_in(fields) + [batch[name] for name in unread if _holds_integers(fields[name])]


def _named_labels(batch: Any) -> dict[str, Any]:
    """The integer arrays, with a row for each sample, that the batch itself calls labels."""
    records = [batch]
    if isinstance(batch, (list, tuple)) and len(set(map(type, batch))) > 1:  # fields, not samples
        records += batch
    found: dict[str, Any] = {}
    for record in records:
        if hasattr(type(record), "_asdict"):
            record = record._asdict()
        fields = record if isinstance(record, Mapping) else getattr(record, "__dict__", {})
        found |= {name: fields[name] for name in fields.keys() if name in _LABEL_NAMES}
    return {name: each for name, each in found.items() if _holds_integers(each) and each.ndim > 1}


def _holds_integers(array: Any) -> bool:
    if isinstance(array, Tensor):
        is_dense = array.layout is torch.strided and not array.is_nested
        return is_dense and array.dtype in (torch.int64, torch.int32, torch.int16)
    return getattr(getattr(array, "dtype", None), "kind", "") == "i"
