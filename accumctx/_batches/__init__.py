"""Walking a batch of any shape: tensors and arrays inside lists, tuples, mappings and objects."""

import copy
import ctypes
import dataclasses
import numbers
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

SCALARS = (str, bytes, numbers.Number, os.PathLike, type(None))
MAX_DEPTH = 6  # batches are shallow; the limit also ends reference cycles
_SAMPLED_VALUES = 1024  # of each array, for a `LazyChecksum`


def is_array(node: Any) -> bool:
    """Whether `node` is a tensor, or something like a NumPy array or a data frame."""
    return isinstance(node, Tensor) or (hasattr(node, "__array__") and hasattr(node, "shape"))


def children(node: Any) -> list[Any]:
    """A container's items, or an object's attributes."""
    if isinstance(node, (list, tuple, deque)):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    # A batch object may point to a transform or a model, whose tensors are not data.
    if isinstance(node, SCALARS) or callable(node):
        return []
    slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ())]
    return [getattr(node, name, None) for name in (*getattr(node, "__dict__", ()), *slots)]


def arrays_in(node: Any, depth: int = 0) -> list[Any]:
    if is_array(node):
        return [node]
    items = children(node) if depth < MAX_DEPTH else []
    holders = [item for item in items if not isinstance(item, SCALARS)]
    return [array for holder in holders for array in arrays_in(holder, depth + 1)]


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


def with_own_containers(node: Any, replace: Callable[[Tensor], Tensor] = lambda t: t) -> Any:
    """The batch, safe from one who pops or replaces its fields. Its tensors may be replaced."""
    if isinstance(node, Tensor):
        return replace(node)
    if not (fields := fields_of(node)):
        return node
    return rebuilt(node, {key: with_own_containers(part, replace) for key, part in fields.items()})


# A batch's values


def owned(node: Any, depth: int = 0) -> Any:
    """The batch with containers and arrays of its own, which its loader cannot overwrite.

    `deepcopy` would take the whole tensor that a slice is cut from, and whatever else the batch
    points to, such as a tokenizer or an environment.
    """
    if isinstance(node, Tensor):
        if node.requires_grad:  # its gradient is meant for this very tensor
            return node
        if node.is_cpu and type(node) is Tensor and node.layout is torch.strided:
            if node.is_pinned():  # or copying it to a device would make the host wait
                return torch.empty_like(node, pin_memory=True).copy_(node)
        return node.clone()
    if _is_numpy(node):
        return node.copy(order="K")
    if depth >= MAX_DEPTH or isinstance(node, SCALARS) or callable(node):
        return node
    is_plain = type(node) in (list, tuple) or isinstance(node, dict) or hasattr(node, "_fields")
    if (is_plain or dataclasses.is_dataclass(node)) and (fields := fields_of(node)) is not None:
        return rebuilt(node, {key: owned(value, depth + 1) for key, value in fields.items()})
    # An object of any other class is taken for data if it is the batch itself, or a mapping. One
    # with a finalizer, as np.load() gives, would close its file when the copy goes.
    is_data = depth == 0 or isinstance(node, Mapping)
    if is_data and getattr(node, "__dict__", None) and not hasattr(node, "__del__"):
        twin = copy.copy(node)
        vars(twin).update(owned(vars(node), depth + 1))
        return twin
    return node


def checksum(node: Any, code: int = 1) -> int:
    """Of all the values in a batch; 0 if some are on a device, or in an unknown kind of object."""
    with suppress(Exception):
        if isinstance(node, SCALARS):
            return zlib.crc32(repr(node).encode(), code)
        if _is_numpy(node):
            return zlib.crc32(node.tobytes(), code)
        if type(node) is Tensor and node.is_cpu:
            dense = node.contiguous()
            return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes), code)
        if (fields := fields_of(node)) is not None:
            for value in fields.values():
                code = code and checksum(value, code)
            return code
    return 0


class LazyChecksum:
    """Of a batch's arrays, if it has any: its other fields may hold a time or a process's id.

    Reading a device makes the host wait, so some values are kept until the number is asked for.
    A checkpoint is a deep copy, and gets that number.
    """

    def __init__(self, batch: Any) -> None:
        self._values: list[Any] = []
        with suppress(Exception):  # a batch that cannot be looked into is no reason to stop a loop
            self._values = list(map(_some_values, arrays_in(batch))) or _scalars_in(batch)

    def __int__(self) -> int:
        plain = [each.tolist() if isinstance(each, Tensor) else each for each in self._values]
        return zlib.crc32(repr(plain).encode())

    def __deepcopy__(self, memo: dict[int, Any]) -> int:
        return int(self)


def _some_values(array: Any) -> Tensor | None:
    with suppress(Exception):  # it may be sparse, nested, or of objects
        flat = (array if isinstance(array, Tensor) else torch.tensor(array.__array__())).flatten()
        # An odd stride, as an even one may meet only the padding at the ends of the rows.
        return None if flat.is_meta else flat.detach()[:: len(flat) // _SAMPLED_VALUES | 1].clone()
    return None


def _scalars_in(node: Any, depth: int = 0) -> list[Any]:
    if isinstance(node, SCALARS):
        return [node]
    items = children(node) if depth < MAX_DEPTH else []
    return [scalar for item in items for scalar in _scalars_in(item, depth + 1)]


def _is_numpy(node: Any) -> bool:
    return "numpy" in sys.modules and isinstance(node, sys.modules["numpy"].ndarray)
