"""A batch that holds results of an earlier forward, such as the hidden states before a head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._batches import arrays_in
from .._graph import HAS_ROWS
from .cutting import with_own_containers


class Trunk:
    """Cuts a batch off from its graph, so that one backward through that serves all chunks."""

    def __init__(self, batch: Any) -> None:
        tensors = [each for each in arrays_in(batch) if getattr(each, "requires_grad", False)]
        self.leaves = {tensor: tensor.detach().requires_grad_() for tensor in tensors}
        for leaf in self.leaves.values():
            if leaf.dim():  # a scalar is the same for each chunk, so any weight is right for it
                setattr(leaf, HAS_ROWS, True)
        self.batch = batch  # with the leaves, at which each chunk's backward stops
        if tensors:
            self.batch = with_own_containers(batch, lambda t: self.leaves.get(t, t))

    def with_leaves(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The `inputs=` for a chunk's backward."""
        return (*inputs, *self.leaves.values()) if inputs else ()

    def as_loss(self) -> Tensor | None:
        """A scalar whose backward hands on what the leaves have by then, if they have anything."""
        reached = {tensor: leaf for tensor, leaf in self.leaves.items() if leaf.grad is not None}
        return _HandOn.apply([*reached.values()], *reached) if reached else None  # type: ignore[no-untyped-call]

    def drop_grads(self) -> None:
        for leaf in self.leaves.values():
            leaf.grad = None


class _HandOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaves: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.leaves = leaves
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        grads = [leaf.grad for leaf in ctx.leaves]
        for leaf in ctx.leaves:
            leaf.grad = None
        return None, *grads
