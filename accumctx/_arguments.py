"""Checking what `micro.backward` is given, before it can touch the window."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ._batches import is_array
from ._model import Model


def as_weight(weight: Any) -> float:
    """A number, or a one-element tensor or array, as a float of 0 or more."""
    value: Any = weight.item() if type(weight) is Tensor and not weight.ndim else weight
    if type(value) is not int and type(value) is not float:
        if is_array(value):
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


def as_loss(loss: Any, weight: SupportsFloat | None, model: Model) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, got {loss!r}. Pass it without .item().")
    if loss.numel() != 1:
        raise ValueError(f"loss must be a scalar, got shape {tuple(loss.shape)}. Take its mean.")
    if loss.requires_grad:
        return loss.reshape(())
    remedy = "Compute it outside no_grad(), without .detach(), from parameters that are not frozen."
    if weight is not None and not as_weight(weight):
        if model.params and not model.wrappers:
            return torch.zeros((), device=model.params[0].device)  # a scaler settles on this device
        remedy += " Under DDP or FSDP weight=0 needs that too, as the ranks meet in its backward."
    raise ValueError(f"loss must require grad, got the detached {loss!r}. {remedy}")


def as_inputs(inputs: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    several = isinstance(inputs, Iterable) and not isinstance(inputs, Tensor)
    leaves: list[Any] = [*inputs] if several else [inputs]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"inputs must be tensors, such as model.parameters(), got {inputs!r}.")
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not leaves:
        raise ValueError(
            f"inputs holds no tensor that requires grad, got {inputs!r}. A generator can be used "
            "only once: pass list(model.parameters())."
        )
    return tuple(leaves)
