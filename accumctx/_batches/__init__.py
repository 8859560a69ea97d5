"""Walking a batch of any shape: tensors and arrays inside lists, tuples, mappings and objects."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import os
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

SCALARS = (str, bytes, numbers.Number, os.PathLike, type(None))
PLAIN = (tuple, list, dict, Tensor)  # the usual batches, which are spared slower questions
MAX_DEPTH = 6  # batches are shallow; the limit also ends reference cycles


def is_array(node: Any) -> bool:
    """Whether `node` is a tensor, or something like a NumPy array or a data frame."""
    return isinstance(node, Tensor) or (hasattr(node, "__array__") and hasattr(node, "shape"))


def children(node: Any) -> list[Any]:
    """A container's items, or an object's attributes."""
    if isinstance(node, (list, tuple, deque)):
        return list(node)
    if isinstance(node, Mapping):
        return list(as_dict(node).values())
    # A batch object may point to a transform or a model, whose tensors are not data.
    return [] if isinstance(node, SCALARS) or callable(node) else attributes(node)


def attributes(node: Any) -> list[Any]:
    slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ())]
    return [getattr(node, name, None) for name in (*getattr(node, "__dict__", ()), *slots)]


def as_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """A mapping's items, each read once. An .npz file's arrays are given as shapes alone."""
    if isinstance(mapping, dict):
        return mapping
    if type(mapping).__name__ == "NpzFile":  # `np.load` reads an array anew at each look-up
        return {name: _stored_array(mapping, name) for name in mapping}
    return dict(mapping.items())


def _stored_array(archive: Any, name: str) -> Any:
    """A tensor with no values, of the array's shape, and of integers if the array is."""
    npy = sys.modules["numpy"].lib.format
    if f"{name}.npy" in archive.zip.NameToInfo:
        with archive.zip.open(f"{name}.npy") as file:
            if npy.read_magic(file) == (1, 0):  # later versions are for unusual record types
                shape, _, dtype = npy.read_array_header_1_0(file)
                kind = torch.int64 if dtype.kind == "i" else torch.float32
                return torch.empty(shape, dtype=kind, device="meta")
    return archive[name]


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


def are_alike(items: list[Any]) -> bool:
    """Whether `items` are of one kind, as samples are and fields need not be."""
    first = items[0]
    if is_array(first):
        kind = len(first.shape), getattr(first, "dtype", None)
        return all(
            is_array(item) and (len(item.shape), getattr(item, "dtype", None)) == kind
            for item in items
        )
    if isinstance(first, (list, tuple)) and first and is_array(first[0]):
        # [images, targets] is two fields, though both are lists.
        return all(type(item) is type(first) and item and is_array(item[0]) for item in items)
    return all(type(item) is type(first) for item in items)


def fields_of(node: Any) -> dict[Any, Any] | None:
    """The parts of a container that `rebuilt` can make again, by key; None for anything else."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Any, fields: dict[Any, Any]) -> Any:
    """A container of the same type as `node`, with other values under the same keys."""
    kind: Any = type(node)
    if isinstance(node, (list, tuple)):
        return kind(*fields.values()) if hasattr(node, "_fields") else kind(fields.values())
    if isinstance(node, Mapping) and not isinstance(node, dict):
        return kind(fields)
    twin = copy.copy(node)  # which keeps a defaultdict's factory, and runs no __post_init__
    for key, value in fields.items():
        if isinstance(twin, dict):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # the dataclass may be frozen
    return twin
