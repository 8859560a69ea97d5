"""Keeping a window's gradients out of memory that a CUDA graph will write again."""

from __future__ import annotations

import torch
from torch import Tensor


class OwnMemory:
    """Gives each gradient memory of its own, in a loop that has made its gradients beforehand.

    A graphed backward returns the same memory on every replay, and autograd adopts it as `.grad`
    if that is None. torch's remedy is `p.grad = torch.zeros_like(p)` before training. We start
    each window from None, so that unused parameters stay unused, and so copy what autograd adopts.
    The values are the same, so any other loop that comes with gradients loses only a little time.
    """

    def __init__(self) -> None:
        self.is_needed = False
        self._waiting: list[Tensor] = []  # parameters with no gradient yet in this window

    def note_premade_gradients(self) -> None:
        self.is_needed = True

    def start_window(self, params: list[Tensor]) -> None:
        self._waiting = list(params)

    def copy_new_gradients(self) -> None:
        new = [(p, p.grad) for p in self._waiting if type(p.grad) is Tensor]
        self._waiting = [param for param in self._waiting if param.grad is None]
        if dense := [(param, grad) for param, grad in new if grad.layout is torch.strided]:
            copies = [torch.empty_like(grad) for _, grad in dense]
            torch._foreach_copy_(copies, [grad for _, grad in dense])
            for (param, _), copy in zip(dense, copies, strict=True):
                param.grad = copy
