"""The tensors that a function returns, alone or in tuples and mappings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._batches import fields_of, rebuilt
from .._errors import AccumulationError

_ROUNDING = 8  # in units of a dtype's epsilon; kernels that add in no fixed order differ this much
_LEAST_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # those of `check`


def tensors_in(outputs: Any, name: str) -> dict[str, Tensor]:
    """Each tensor, by the name that a message would give it. It raises for anything else."""
    if outputs is None:
        return {}
    if isinstance(outputs, Tensor):
        if not outputs.dim():
            raise ValueError(
                f"{name} is a scalar, and has no row for each sample. Return what the loss is "
                "computed from, and compute the loss afterwards."
            )
        return {name: outputs}
    fields = fields_of(outputs)
    if fields is None:
        raise TypeError(
            f"{name} is a {type(outputs).__name__}, and has no row for each sample. Return only "
            "tensors, alone or in a tuple or a mapping (for transformers, pass use_cache=False)."
        )
    found: dict[str, Tensor] = {}
    for key, value in fields.items():
        found |= tensors_in(value, f"{name}[{key!r}]")
    return found


def with_tensors(outputs: Any, tensors: Iterator[Tensor]) -> Any:
    """The same structure, with other tensors in the order of `tensors_in`."""
    if outputs is None or isinstance(outputs, Tensor):
        return None if outputs is None else next(tensors)
    fields = fields_of(outputs) or {}
    return rebuilt(outputs, {key: with_tensors(value, tensors) for key, value in fields.items()})


def check_same_outputs(first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
    for name, old in first.items():
        new = second.get(name)
        if new is None or new.shape != old.shape or _differ(old, new):
            raise AccumulationError(
                f"The function gave another {name} when it ran again on the same chunk, so the "
                "gradient would belong to other outputs than the loss. Draw random numbers with "
                "torch rather than Python's random or NumPy, or before the call, and change "
                "nothing that the function reads until after micro.backward()."
            )


def _differ(old: Tensor, new: Tensor) -> bool:
    if old.is_meta or torch.equal(old, new):
        return False
    if not (old.is_floating_point() or old.is_complex()):
        return True
    tolerance = max(_ROUNDING * torch.finfo(old.dtype).eps, _LEAST_TOLERANCE.get(old.dtype, 0))
    if torch.is_autocast_enabled(old.device.type):  # fp32 outputs may have been through bf16
        tolerance = max(tolerance, torch.finfo(torch.get_autocast_dtype(old.device.type)).eps)
    size = old.abs().nan_to_num(0, 0).max()
    return bool(((new - old).abs() > tolerance * size).any())
