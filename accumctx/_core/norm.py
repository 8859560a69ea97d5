"""The norm of a window's gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from .._torch import is_dtensor, local, whole


def total_norm(params: Iterable[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The norm, and the gradients' values. Unlike torch's, it takes sparse and mixed ones."""
    by_mesh: defaultdict[Any, list[Any]] = defaultdict(list)
    grad: Any
    for param in params:
        if (grad := param.grad) is not None:
            if grad.is_sparse:
                param.grad = grad.coalesce()
                grad = param.grad.values()
            by_mesh[grad.device_mesh if is_dtensor(grad) else None].append(grad)
    norms = [
        _norm_of_offloaded(mesh, grads)
        if mesh is not None and grads[0].device.type != mesh.device_type
        else whole(get_total_norm(grads))
        for mesh, grads in by_mesh.items()
    ]
    norm = norms[0] if len(norms) == 1 else get_total_norm(norms)
    return norm, [grad for grads in by_mesh.values() for grad in grads]


def _norm_of_offloaded(mesh: Any, grads: list[Any]) -> Tensor:
    """FSDP's CPU offload leaves the shards where the group may have no backend to add them up."""
    by_layout: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_layout[grad.placements].append(local(grad))
    squares = []
    for placements, shards in by_layout.items():
        squares.append(get_total_norm(shards).square().to(mesh.device_type))
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(squares[-1], group=mesh.get_group(dimension))
    return torch.stack(squares).sum().sqrt()
