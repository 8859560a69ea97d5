"""A batch's values: a copy that its loader cannot overwrite, and a checksum."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import MAX_DEPTH, SCALARS, fields_of, rebuilt


def owned(node: Any, depth: int = 0) -> Any:
    """The batch with containers and arrays of its own.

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


def checksum(batch: Any) -> int:
    """Of all the values in a batch; 0 if some are on a device, or in an unknown kind of object."""
    try:
        return _extended(1, batch)
    except Exception:
        return 0


def _extended(code: int, node: Any) -> int:
    if isinstance(node, SCALARS):
        return zlib.crc32(repr(node).encode(), code)
    if _is_numpy(node):
        return zlib.crc32(node.tobytes(), code)
    if type(node) is Tensor and node.is_cpu:
        dense = node.contiguous()
        return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes), code)
    if (fields := fields_of(node)) is None:
        raise TypeError(type(node))
    for value in fields.values():
        code = _extended(code, value)
    return code


def _is_numpy(node: Any) -> bool:
    return "numpy" in sys.modules and isinstance(node, sys.modules["numpy"].ndarray)
