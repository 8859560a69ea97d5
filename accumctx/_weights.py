"""What a micro-batch weighs: a given weight, or the samples counted in the batch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_SCALARS = (str, bytes, numbers.Number, type(None))
_MAX_DEPTH = 6  # batches are shallow; the limit also ends reference cycles


def as_weight(weight: Any) -> float:
    """A number, or a one-element tensor or array, as a float of 0 or more."""
    value: Any = weight.item() if type(weight) is Tensor and not weight.ndim else weight
    if type(value) is not int and type(value) is not float:
        if _is_array(value):
            if math.prod(value.shape) != 1:
                raise ValueError(
                    f"weight must be one number, got shape {tuple(value.shape)}. Pass the total "
                    "that the loss was averaged over, such as weight=mask.sum()."
                )
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise TypeError(f"weight must be a number or a one-element tensor, got {weight!r}.")
    number = float(value)
    if not 0 <= number < math.inf:
        raise ValueError(
            f"weight must be finite and 0 or more, got {value!r}. Pass the count that the loss "
            "was averaged over, or weight=0 to skip this batch."
        )
    return number


def count_stacked(batch: Any) -> int | str:
    """Samples in a batch from torch's default collate, which stacks every field alike."""
    node = batch
    while not isinstance(node, Tensor):
        fields = node if type(node) is list else _children(node)
        if not fields:
            return count_samples(batch)
        if isinstance(fields[0], (str, bytes)):
            return len(fields)
        node = fields[0]
    return node.shape[0]


def count_samples(batch: Any, expected: int | None = None) -> int | str:
    """Samples in any batch, or a phrase that says why there is no telling.

    `expected` is how many the loader fetched. It settles a choice between readings but
    overrules none, as a collate function may drop, repeat or transpose samples.
    """
    size = _common_size(batch)
    if size is not None and (expected is None or expected == size):
        return size
    readings = _readings(batch, 0)
    if readings is None or (expected is None and not arrays_in(batch)):
        return 1 if expected is None else expected
    if expected is None and len(readings) == 1:
        return readings.pop()
    if expected is not None and expected in readings:
        return expected
    shapes = ", ".join(str(tuple(array.shape)) for array in arrays_in(batch)[:6])
    fetched = "" if expected is None else f"the loader fetched {expected} samples, but "
    return f"{fetched}it holds {f'shapes {shapes}' if shapes else 'another number of items'}"


def _common_size(batch: Any) -> int | None:
    """A short cut for the usual batch: a flat record of tensors that agree."""
    kind, size = type(batch), None
    if kind is list and len(batch) == 2 and getattr(batch[0], "ndim", 3) != 3:  # not two images
        kind = tuple
    for field in batch if kind is tuple else batch.values() if kind is dict else (batch,):
        if type(field) is not Tensor or field.is_nested or not (shape := field.shape):
            return None
        if size is None:
            size = shape[0]
        elif size != shape[0]:
            return None
    return size


def arrays_in(node: Any, depth: int = 0) -> list[Any]:
    """Every tensor and array in a batch."""
    if _is_array(node):
        return [node]
    children = _children(node) if depth < _MAX_DEPTH else []
    return [
        array
        for child in children
        if not isinstance(child, _SCALARS)
        for array in arrays_in(child, depth + 1)
    ]


def _is_array(node: Any) -> bool:
    return isinstance(node, Tensor) or (hasattr(node, "__array__") and hasattr(node, "shape"))


def _children(node: Any) -> list[Any]:
    if isinstance(node, (list, tuple)):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    if isinstance(node, (*_SCALARS, nn.Module)) or callable(node):
        return []
    names = [*getattr(node, "__dict__", ()), *getattr(type(node), "__slots__", ())]
    return [getattr(node, name, None) for name in names]


def _readings(node: Any, depth: int) -> set[int] | None:
    """The sample counts that `node` is consistent with; None if it says nothing."""
    if isinstance(node, Tensor):
        return {node.size(0)} if node.dim() else None
    if _is_array(node):
        return {node.shape[0]} if node.shape else None
    if isinstance(node, PackedSequence):
        return {int(node.batch_sizes[0])}
    children = _children(node) if depth < _MAX_DEPTH else []
    as_fields: set[int] | None = None
    for child in children:
        found = None if isinstance(child, _SCALARS) else _readings(child, depth + 1)
        if found is not None:
            as_fields = found if as_fields is None else as_fields & found
    # A plain list, or a tuple inside the batch, may be the samples rather than their fields.
    listed = isinstance(node, list) or (depth > 0 and type(node) is tuple)
    if not (listed and children and _alike(children)):
        return as_fields
    if depth == 0 and _is_array(children[0]) and children[0].shape:
        if as_fields and not _like_samples(children):
            return as_fields
        # -1 is never right: it keeps the length from winning unless the loader confirms it.
        return {len(children), -1} | (as_fields or set())
    return {len(children)} | (as_fields or set())


def _alike(items: list[Any]) -> bool:
    first = items[0]
    if _is_array(first):
        kind = len(first.shape), getattr(first, "dtype", None)
        return all(
            _is_array(item) and (len(item.shape), getattr(item, "dtype", None)) == kind
            for item in items
        )
    if isinstance(first, (list, tuple)) and first and _is_array(first[0]):
        # [images, targets] is two fields, though both are lists.
        return all(type(item) is type(first) and item and _is_array(item[0]) for item in items)
    return all(type(item) is type(first) for item in items)


def _like_samples(arrays: list[Any]) -> bool:
    """Whether a shared first dimension may be channels or bands rather than the batch."""
    shape = arrays[0].shape
    images = len(shape) >= 3 and shape[0] <= 4 and (len(shape) == 3 or len(arrays) > 2)
    ragged = len(arrays) > 2 and len({tuple(array.shape) for array in arrays}) > 1
    return images or ragged
