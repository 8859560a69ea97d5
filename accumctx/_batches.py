"""Walking a batch of any shape: tensors and arrays inside lists, tuples, mappings and objects."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

SCALARS = (str, bytes, numbers.Number, type(None))
MAX_DEPTH = 6  # batches are shallow; the limit also ends reference cycles


def is_array(node: Any) -> bool:
    """Whether `node` is a tensor, or something like a NumPy array or a data frame."""
    return isinstance(node, Tensor) or (hasattr(node, "__array__") and hasattr(node, "shape"))


def children(node: Any) -> list[Any]:
    """A container's items, or an object's attributes."""
    if isinstance(node, (list, tuple)):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    # A batch object may point to a transform or a model, whose tensors are not data.
    if isinstance(node, (*SCALARS, nn.Module)) or callable(node):
        return []
    names = [*getattr(node, "__dict__", ()), *getattr(type(node), "__slots__", ())]
    return [getattr(node, name, None) for name in names]


def arrays_in(node: Any, depth: int = 0) -> list[Any]:
    """Every tensor and array in a batch."""
    if is_array(node):
        return [node]
    if depth >= MAX_DEPTH:
        return []
    return [
        array
        for child in children(node)
        if not isinstance(child, SCALARS)
        for array in arrays_in(child, depth + 1)
    ]
