"""Warnings for a loop that gives no `weight=`, where the default would misweight its batches."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batches import arrays_in, as_dict
from .._core.passes import Pass
from .._core.progress import Turn
from .._core.window import Term, Window
from .advice import Advice

Sizes = dict[str, Any]

_DEVICE_READS = 8  # each makes the host wait
_LABEL_NAMES = ("labels", "label", "label_ids", "targets", "target")
_COUNT_TOKENS = (
    "without weight= each micro-batch is weighted by its samples, and the update depends on the "
    "split. Pass micro.backward(loss, weight=(labels != -100).sum()), or labels[:, 1:] there if "
    "the model shifts its labels, as causal language models do; in backward_in_chunks(), return "
    "(loss, weight). Count before .to(device), so that the host need not wait."
)


class _Contents(NamedTuple):
    """What a batch held when it was read."""

    arrays: list[Any]
    label_shapes: Sizes  # the shape of one sample's labels, by the name of their field


class WeightWatch:
    """Compares the micro-batches of a window that are weighted by default."""

    def __init__(self, advice: Advice) -> None:
        self.wants_every_batch = True
        self._looks_for_labels = True  # until the run's first window ends
        self._advice = advice
        self._device_reads_left = _DEVICE_READS
        self._contents: weakref.WeakKeyDictionary[Turn, _Contents] = weakref.WeakKeyDictionary()
        self._label_shapes = _Comparison()

    def keep_arrays(self, pass_: Pass, turn: Turn) -> None:
        """Now, as the loop may pop its labels from the batch."""
        if not self._looks_for_labels:
            return
        with suppress(Exception):  # a batch that cannot be looked into is no reason to stop a loop
            batch = pass_.feed.batch
            labels = _named_labels(batch)
            shapes: Sizes = {name: tuple(array.shape[1:]) for name, array in labels.items()}
            self._contents[turn] = _Contents(_arrays_with_values(batch), shapes)

    def note_cut(self, turn: Turn, batch: Any) -> None:
        """The losses will be of chunks of `batch`, whose rows are known; None if unsplit."""
        if self._looks_for_labels:
            self._contents[turn] = _Contents(arrays_in(batch), {})

    def note_window_finished(self) -> None:
        self.wants_every_batch = self._looks_for_labels = False
        self._contents.clear()

    def check(self, window: Window, turn: Turn, term: Term) -> None:
        """Before a block's first backward."""
        by_default = term.reduction == "mean" and not (term.weight_is_given or turn.slot.filler)
        if by_default and turn in self._contents and not self._advice.has_warned("labels"):
            self._check_labels(window, self._contents[turn])

    def _check_labels(self, window: Window, contents: _Contents) -> None:
        self._label_shapes.add(window, contents.label_shapes)
        if any(map(self._has_ignored_labels, contents.arrays)):
            seen = "The batch has labels of -100"
        elif shapes := self._label_shapes.difference(window):
            seen = f"The labels of this window differ in length ({shapes} for a sample)"
        else:
            return
        self._advice.warn_once(
            "labels", f"{seen}, so the loss is probably a mean over tokens, but {_COUNT_TOKENS}"
        )

    def _has_ignored_labels(self, array: Any) -> bool:
        if not _holds_integers(array):
            return False
        if isinstance(array, Tensor) and not array.is_cpu:
            if array.is_meta or not self._device_reads_left:
                return False
            self._device_reads_left -= 1
        return bool((array == -100).any())


class _Comparison:
    """The values that each measure has taken in a window, if all its batches have that measure."""

    def __init__(self) -> None:
        self._values: weakref.WeakKeyDictionary[Window, dict[str, set[Any]]]
        self._values = weakref.WeakKeyDictionary()

    def add(self, window: Window, sizes: Sizes) -> None:
        earlier = self._values.get(window, {name: set() for name in sizes})
        shared = [name for name in earlier if name in sizes]
        self._values[window] = {name: earlier[name] | {sizes[name]} for name in shared}

    def difference(self, window: Window) -> str | None:
        """Two values that differ, for a message."""
        for values in self._values.get(window, {}).values():
            if len(values) > 1:
                return f"{min(values)} and {max(values)}"
        return None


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
