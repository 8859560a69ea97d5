"""The memory in which a window's gradients are summed, where autograd's own `.grad` will not do."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ._torch import HALVES

LONG_WINDOW = 32  # backwards; a bf16 sum of this many is about 0.6% off
_SHORTEST_RUN = 16
storage_users: Any = getattr(torch._C, "_storage_Use_Count", None)  # not in all older builds
_lone = torch.empty(1, device="cpu")  # releases differ in whether the object that asks is counted
_SOLE_USER = storage_users and storage_users(_lone.untyped_storage()._cdata)


class Seeds:
    """Makes the scalars from which backwards start. Making one is a tenth of a small backward."""

    _key: object = None
    _seed: Tensor
    _storage: int

    def like(self, loss: Tensor, value: float) -> Tensor:
        key = value, loss.dtype, loss.get_device()
        # The last one may now be the `.grad` of a scalar that was simply added to the loss, or a
        # hook may have changed it in place.
        if key != self._key or self._seed._version or storage_users(self._storage) > _SOLE_USER:
            self._key, self._seed = None, loss.new_full((), value)
            if storage_users is not None and type(loss) is Tensor:
                self._key, self._storage = key, self._seed.untyped_storage()._cdata
        return self._seed


class OuterSums:
    """Second sums for bf16 and fp16 gradients, as a large sum rounds a small addend away."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}
        self._moves = 0
        self._due = LONG_WINDOW

    def is_due(self, backwards: int) -> bool:
        """With no `sum_dtype`. The runs grow, so that neither sum has many more addends."""
        if backwards < self._due:
            return False
        self._moves += 1
        self._due += max(_SHORTEST_RUN, self._moves)
        return True

    def take(self, params: Iterable[Tensor], dtype: torch.dtype | None) -> bool:
        """Move these gradients here. Returns whether there were any."""
        halves = [p for p in params if p.grad is not None and p.grad.dtype in HALVES]
        for param in halves:
            grad, total = param.grad, self.sums.get(param)
            assert grad is not None
            # A copy, as the gradient may be a view of one of DDP's buckets.
            total = grad.to(dtype or grad.dtype, copy=True) if total is None else total.add_(grad)
            self.sums[param], param.grad = total, None
        return bool(halves)

    def give_back(self, params: Iterable[Tensor] | None = None) -> None:
        for param in [*self.sums] if params is None else params:
            if (total := self.sums.pop(param, None)) is not None:
                total = total if param.grad is None else total.add_(param.grad)
                param.grad = total.to(param.dtype)


def own_new_gradients(unreached: list[Tensor], premade: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """Copy the gradients that autograd has just adopted, if anything else uses their memory.

    A graphed backward returns the same memory on every replay, and `a.t() + b.t()` gives both
    parameters one buffer. Returns those of `unreached` that still have no gradient.
    """
    # Inductor's graphs hold their memory weakly, so that no count shows them.
    copies_all = storage_users is None or "torch._inductor.cudagraph_trees" in sys.modules
    left = []
    for param in unreached:
        if (grad := param.grad) is None:
            left.append(param)
        elif type(grad) is Tensor and not grad.is_sparse and grad._base is None:
            if premade and _move_to_premade(param, premade):
                continue
            if copies_all or storage_users(grad.untyped_storage()._cdata) > _SOLE_USER:
                param.grad = grad.clone()
    return left


def fill_premade(premade: Mapping[Tensor, Tensor]) -> None:
    """Leave a closed window's gradient in the memory that the loop made for it.

    A captured optimizer step reads that memory, whatever `.grad` is.
    """
    for param, memory in premade.items():
        if param.grad is None:
            memory.zero_()
        else:
            _move_to_premade(param, premade)


def _move_to_premade(param: Tensor, premade: Mapping[Tensor, Tensor]) -> bool:
    grad, memory = param.grad, premade.get(param)
    if grad is None or memory is None or _form(grad) != _form(memory):  # it has been moved or cast
        return False
    param.grad = memory.copy_(grad)
    return True


def _form(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.layout, tensor.device, tensor.dtype, tensor.shape
