"""Running a model in float64, to see what rounding did. This rests on private parts of torch."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from .restoring import Base


def model_in_float64(model: nn.Module, base: Base) -> nn.Module:
    """A copy that shares `base` with `model`, in its own dtype. Run it under `WideBase`."""
    wide = copy.deepcopy(model, {id(param): param for param in base})
    if not base:
        return wide.double()
    for tensor in (*wide.parameters(), *wide.buffers()):
        if tensor not in base:
            tensor.data = _doubled(tensor.data)
    return wide


def batch_in_float64(batch: Any) -> Any:
    return tree_map_only(Tensor, _doubled, batch)


class WideBase(TorchDispatchMode):
    """Runs in float64 each operator that reads a frozen base.

    The cast comes after autograd has saved its inputs, so it lasts for that one operator only.
    """

    def __init__(self, base: Base) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = {param.untyped_storage().data_ptr() for param in base}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computes = not (op.is_view or op._schema.is_mutable)
        if computes and tree_any_only(Tensor, self._is_of_base, args):
            args = batch_in_float64(args)
        return op(*args, **(kwargs or {}))

    def _is_of_base(self, tensor: Tensor) -> bool:
        """By its memory, as a linear layer reads a transposed view of its weight."""
        is_dense = tensor.layout is torch.strided
        return is_dense and tensor.untyped_storage().data_ptr() in self._memory


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
