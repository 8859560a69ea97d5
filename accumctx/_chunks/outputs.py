"""The tensors that a function returns, alone or in tuples and mappings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._batches import fields_of, rebuilt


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
