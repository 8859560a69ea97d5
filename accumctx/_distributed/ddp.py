"""The adapter for DistributedDataParallel. tests/distributed pins its private APIs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from .._errors import AccumulationError
from .._watches import Stamps, changes, stamp
from .adapter import Adapter, Reduced
from .ddp_deferral import Deferral
from .ranks import Ranks


class DDPAdapter(Adapter):
    """One DDP module, which decides in its forward whether the next backward reduces."""

    reduces_one_backward = True
    partial_reduction = (
        "Some parameters of the DDP module got no gradient in a synchronising backward, so DDP has "
        "not averaged the others and the ranks would drift apart. Build it with "
        "DistributedDataParallel(..., find_unused_parameters=True)."
    )

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp: Any = ddp
        self.ranks = Ranks.of_group(ddp.process_group, ddp.device)
        self.params = self._reduced_params()
        # DDP turns a tensor-parallel model's parameters into local parts that carry this mark.
        if any(hasattr(param, "_st_info") for param in self.params):
            raise AccumulationError(
                "DDP around a tensor-parallel model swaps its parameters in every forward, so "
                "their gradients can be neither followed nor clipped. Leave DDP out, and let "
                'accumctx average them: wrap(loader, group=mesh["dp"].get_group()).'
            )
        self._deferral = Deferral(ddp, self.params)
        self.has_static_graph = ddp.static_graph
        self.must_sync = ddp.static_graph  # it crashes if its first backward is under no_sync
        self.tolerates_unused = ddp.find_unused_parameters and not ddp.static_graph
        self.replaces_grads = ddp.gradient_as_bucket_view

    @override
    def share_buffers(self, *, is_retry: bool) -> None:
        # DDP does this in a window's first forward, and again if one rank retries that forward.
        if self.ddp._check_sync_bufs_pre_fwd():
            if not is_retry:
                self.ddp._sync_buffers()
            self.ddp.require_forward_param_sync = False

    @override
    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        self._deferral.start_block(sync, undo)

    @override
    def hold_back(self, undo: ExitStack) -> None:
        self._deferral.hold_back(undo)

    @override
    def defer_reduction(self, undo: ExitStack) -> None:
        self._deferral.defer(undo, must_trace=self.must_sync)
        self.must_sync = False

    @override
    def deferred_reduction(self, undo: ExitStack) -> Tensor | None:
        return self._deferral.reduction(undo)

    @override
    def before_backward(self, closing: bool) -> None:
        self._before = (self._timings(), stamp(self.params)) if closing else None

    @override
    def after_backward(self, closing: bool) -> None:
        was_tracing, self.must_sync = self.must_sync, False
        before, self._before = self._before, None
        if was_tracing or getattr(self.ddp, "_use_python_reducer", False):
            self.reduced = Reduced.UNKNOWN
        elif not self._has_finished() or self._deferral.missed_some:
            self.reduced = Reduced.SOME
        else:
            self.reduced = Reduced.ALL if before and self._has_reduced(*before) else Reduced.NOTHING
        # DDP would do this, once and with a collective, in its next forward. All ranks are here
        # now, while one of them may skip that forward with `continue`.
        if closing and self.reduced is Reduced.ALL and self.ddp.reducer._rebuild_buckets():
            self.ddp._has_rebuilt_buckets = True

    def _has_reduced(self, timings: Sequence[int], grads: Stamps) -> bool:
        """DDP reduces if a forward has armed it, and the backward reaches its parameters."""
        is_armed = self.ddp.require_forward_param_sync is True
        # A later forward under no_grad hides that. New timings prove it, but equal ones nothing.
        return (is_armed and bool(changes(grads))) or self._timings() != timings

    def _reduced_params(self) -> list[Tensor]:
        """The parameters that the reducer was built with; none if they cannot be told."""
        try:
            buckets = self.ddp.reducer._get_zeros_like_grad_buckets()
        except RuntimeError:  # sparse buckets cannot be listed, but they can be counted
            trainable = [param for param in self.ddp._module_parameters if param.requires_grad]
            return trainable if len(trainable) <= len(self._timings()) else []
        return [param for bucket in buckets for param in bucket.parameters()]

    def _timings(self) -> Sequence[int]:
        """One number for each parameter, which a backward that reduces writes anew."""
        timings: Sequence[int] = self.ddp.reducer.get_backward_stats()
        return timings

    def _has_finished(self) -> bool:
        """Whether the last reduction completed. It does not if a parameter got no gradient."""
        try:
            self.ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return True
