"""The adapter for DistributedDataParallel. tests/distributed pins its private APIs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from .._errors import AccumulationError
from .adapter import Adapter, Reduced
from .ranks import Ranks


class DDPAdapter(Adapter):
    """One DDP module, which decides in its forward whether the next backward reduces."""

    reduces_one_backward = True

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp: Any = ddp
        self.ranks = Ranks.of_group(ddp.process_group, ddp.device)
        self.params = self._reduced_params()
        # DDP turns a tensor-parallel model's parameters into local parts that carry this mark.
        if any(hasattr(param, "_st_info") for param in self.params):
            raise AccumulationError(
                "DDP round a tensor-parallel model swaps its parameters in every forward, so their "
                "gradients can be neither followed nor clipped. Leave DDP out, and let accumctx "
                'average them: wrap(loader, group=mesh["dp"].get_group()).'
            )
        self._is_due = False  # this block's backward is to be reduced
        self._defers = self._has_asked_to_defer = False
        self.has_static_graph = ddp.static_graph
        self.must_sync = ddp.static_graph  # it crashes if its first backward is under no_sync
        self.tolerates_unused = ddp.find_unused_parameters and not ddp.static_graph
        self.replaces_grads = ddp.gradient_as_bucket_view

    @override
    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        # A block is likely to defer if the last one did, and by then a forward may have armed DDP.
        self._defers, self._has_asked_to_defer = self._has_asked_to_defer, False
        self._is_due = sync
        if not sync or self._defers:
            undo.enter_context(self.ddp.no_sync())

    @override
    def hold_back(self, undo: ExitStack) -> None:
        undo.callback(setattr, self, "_is_due", self._is_due)
        self._is_due = False
        undo.enter_context(self.ddp.no_sync())

    @override
    def defer_reduction(self, undo: ExitStack) -> None:
        if self._has_asked_to_defer:
            return
        self._has_asked_to_defer = True
        if self.must_sync:  # static_graph learns from its first backward, so let that be ours
            self._reduce_zeros()
        elif self._is_due and not self._defers and not self.has_static_graph:
            self.ddp.reducer._reset_state()  # an earlier forward in this block may have armed it
        if not self._defers:
            self._defers = True
            undo.enter_context(self.ddp.no_sync())
        # The first forward of a window broadcasts buffers, and must not be one that is tried again.
        self._forward(lambda: None)

    @override
    def deferred_reduction(self, undo: ExitStack) -> Tensor | None:
        if not (self._defers and self._is_due):
            return None
        undo.callback(setattr, self.ddp, "require_backward_grad_sync", False)
        self.ddp.require_backward_grad_sync = True
        loss: Tensor = self._forward(self._sum_of_params)
        return loss

    def _reduce_zeros(self) -> None:
        without_grads = [param for param in self.params if param.grad is None]
        loss = self._forward(self._sum_of_params)
        loss.backward(torch.zeros_like(loss))
        for param in without_grads:
            param.grad = None
        self.must_sync = False

    def _forward(self, inner: Callable[[], Tensor | None]) -> Any:
        """What DDP does in a forward, around `inner` in place of its module."""
        with torch.enable_grad():
            self.ddp._pre_forward(None)
            return self.ddp._post_forward(inner())

    def _sum_of_params(self) -> Tensor:
        tables = [m for m in self.ddp.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
        sparse = {id(table.weight) for table in tables if table.sparse}
        sums = []
        for param in self.params:
            if id(param) in sparse:  # DDP insists on a sparse gradient for it
                first_row = torch.zeros(1, dtype=torch.int64, device=param.device)
                param = nn.functional.embedding(first_row, param, sparse=True)
            if param.requires_grad:
                sums.append(param.sum().real.float().to(self.ddp.device))
        return torch.stack(sums).sum()

    @override
    def before_backward(self) -> None:
        self._timings_before = self._timings()

    @override
    def after_backward(self, closing: bool) -> None:
        was_tracing, self.must_sync = self.must_sync, False
        if was_tracing or getattr(self.ddp, "_use_python_reducer", False):
            self.reduced = Reduced.UNKNOWN
        elif self._timings() == self._timings_before:
            self.reduced = Reduced.NOTHING
        else:
            self.reduced = Reduced.ALL if self._has_finished() else Reduced.SOME
        # DDP would do this, once and with a collective, in its next forward. All ranks are here
        # now, while one of them may skip that forward with `continue`.
        if closing and self.reduced is Reduced.ALL and self.ddp.reducer._rebuild_buckets():
            self.ddp._has_rebuilt_buckets = True

    def _reduced_params(self) -> list[Tensor]:
        """The parameters that the reducer was built with; none if they cannot be told."""
        try:
            buckets = self.ddp.reducer._get_zeros_like_grad_buckets()
        except RuntimeError:  # sparse buckets cannot be listed, but they can be counted
            trainable = [param for param in self.ddp._module_parameters if param.requires_grad]
            return trainable if len(trainable) <= len(self._timings()) else []
        return [param for bucket in buckets for param in bucket.parameters()]

    def _timings(self) -> Sequence[int]:
        """One number for each parameter, which changes with every backward that reduces."""
        timings: Sequence[int] = self.ddp.reducer.get_backward_stats()
        return timings

    def _has_finished(self) -> bool:
        """Whether the last reduction completed. It does not if a parameter got no gradient."""
        try:
            self.ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return True
