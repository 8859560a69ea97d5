"""Checking the tensors that `micro.backward` is given, before they can touch the window."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from ._model import Model
from ._weights import as_weight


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
