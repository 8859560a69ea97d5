"""The adapter for a model that has `wrap(group=)` and neither DDP nor FSDP."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from .._torch import is_dtensor, local
from .adapter import Adapter, Reduced
from .ranks import Ranks


class GroupAdapter(Adapter):
    """Replicas that nothing else averages, so that we do, after the closing backward."""

    tolerates_unused = True

    def __init__(self, params: list[Tensor], ranks: Ranks) -> None:
        self.params = params
        self.ranks = ranks

    @override
    def after_backward(self, closing: bool) -> None:
        self.reduced = Reduced.ALL if closing else Reduced.NOTHING
        if not closing:
            return
        # A parameter that no rank has used keeps None, so that weight decay leaves it alone.
        used_here = [float(param.grad is not None) for param in self.params]
        used_anywhere = self.ranks.add_up(self.ranks.from_host(used_here))
        for param, used in zip(self.params, used_anywhere.tolist(), strict=True):
            if used:
                self._average(param)

    def _average(self, param: Any) -> None:
        grad: Any = torch.zeros_like(param) if param.grad is None else param.grad
        if is_dtensor(grad):  # partial sums on one replica would meet zeros on another
            grad = grad.redistribute(placements=param.placements)
        param.grad = grad.to_dense() if grad.is_sparse else grad
        self.ranks.average(local(param.grad))
