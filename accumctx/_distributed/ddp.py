"""The adapter for DistributedDataParallel. tests/distributed pins its private APIs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from .._errors import AccumulationError
from .adapter import Adapter, Reduced
from .ddp_deferral import Deferral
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
            is_whole = self._has_finished() and not self._deferral.missed_some
            self.reduced = Reduced.ALL if is_whole else Reduced.SOME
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
