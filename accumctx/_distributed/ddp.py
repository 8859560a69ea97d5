"""The adapter for DistributedDataParallel. tests/distributed pins its private APIs.

DDP decides in its forward whether the next backward reduces. It expects one forward for each
backward, and as many on every rank. So chunks defer the reduction: they run under `no_sync`, and
then a forward that skips the module, and a backward of zeros, make DDP average what is in `.grad`.
That goes through its buckets and communication hooks, as reducing by hand would not.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import AccumulationError
from .._torch import has_values, leaves_of
from .._watches import Stamps, changes, stamp
from .ranks import Ranks

_SOME_UNUSED = (
    "Some parameters of the DDP module got no gradient in a synchronising backward, so DDP has not "
    "averaged the others and the ranks would drift apart. Build it with "
    "DistributedDataParallel(..., find_unused_parameters=True)."
)
_NOT_AVERAGED = (
    "DDP did not average the gradients in the closing backward, so the ranks would drift apart. In "
    "every block, call the DDP wrapper itself (not .module), outside any no_sync() of your own. If "
    "it is one of several that the batches choose among, put them all in one DDP with "
    "find_unused_parameters=True."
)


class DDPAdapter:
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
        self.tolerates_unused = ddp.find_unused_parameters and not ddp.static_graph
        self._must_trace = ddp.static_graph  # it crashes if its first backward is under no_sync
        self._has_traced = False  # by a backward of ours, so it expects every parameter to be used
        self._was_armed = False  # by a forward before the block
        self._is_due = False  # this block's backward is to be reduced
        self._defers = self._has_asked_to_defer = False
        self._missed_some = False  # the deferred reduction has found parameters with no gradient

    def start_block(self, sync: bool, is_retry: bool, undo: ExitStack) -> None:
        ddp = self.ddp
        self._was_armed = ddp.require_forward_param_sync is True
        # DDP does this in a window's first forward, and again if one rank retries that forward.
        if ddp._check_sync_bufs_pre_fwd():
            if not is_retry:
                ddp._sync_buffers()
            ddp.require_forward_param_sync = False
        # A block is likely to defer if the last one did, and by then a forward may have armed DDP.
        self._defers, self._has_asked_to_defer = self._has_asked_to_defer, False
        self._is_due, self._missed_some = sync or self._must_trace, False
        if not self._is_due or self._defers:
            undo.enter_context(ddp.no_sync())
        self._watch_for_a_forward()

    def before_backward(self, closing: bool) -> None:
        self._before = (self._timings(), stamp(self.params)) if closing else None

    def after_backward(self, closing: bool) -> str | None:
        """Returns what is wrong, if it can be seen to have averaged less than it had to."""
        can_tell = not (self._must_trace or getattr(self.ddp, "_use_python_reducer", False))
        fault, before = None, self._before
        self._must_trace, self._before = False, None
        if can_tell and (not self._has_finished() or self._missed_some):
            fault = _SOME_UNUSED
        elif can_tell and before and self._has_reduced(*before):
            # DDP would do this, once and with a collective, in its next forward. All ranks are
            # here now, while one of them may skip that forward with `continue`.
            if self.ddp.reducer._rebuild_buckets():
                self.ddp._has_rebuilt_buckets = True
        elif can_tell and closing and self.ranks.size > 1:
            fault = _NOT_AVERAGED if any(p.grad is not None for p in self.params) else None
        self._watch_for_a_forward()
        return fault

    def _watch_for_a_forward(self) -> None:
        # DDP does not say whether it is armed, and a hook would make a compiled model recompile.
        # But every forward writes a bool to this flag, and an int means the same to DDP.
        self.ddp.require_forward_param_sync = int(self.ddp.require_forward_param_sync)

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

    # Deferring

    def hold_back(self, undo: ExitStack) -> None:
        """Reduce nothing until `undo` is closed, whatever the block's switches say."""
        undo.callback(setattr, self, "_is_due", self._is_due)
        self._is_due = False
        undo.enter_context(self.ddp.no_sync())

    def defer_reduction(self, undo: ExitStack) -> None:
        """Let this block have any number of forwards, and reduce only after its backward."""
        if self._has_asked_to_defer:
            return
        self._has_asked_to_defer = True
        if self._must_trace:
            unused = [param for param in self._trained() if param.grad is None]
            self._forward(lambda: self._zero_from(self._trained())).backward()
            _drop_grads(unused)
            self._must_trace, self._has_traced = False, True
        elif self._may_be_armed() and not self.ddp.static_graph:
            self.ddp.reducer._reset_state()
        if not self._defers:
            self._defers = True
            undo.enter_context(self.ddp.no_sync())
        # After a forward in this block, the next would broadcast buffers that a graph has saved.
        self.ddp.require_forward_param_sync = False

    def reduce_during(self, loss: Tensor) -> None:
        """Have the backward of `loss` make the deferred reduction, if it reaches all parameters."""
        ddp = self.ddp
        if self._is_due and not ddp.find_unused_parameters:
            if set(self._trained()) <= set(leaves_of(loss)):
                self._is_due, ddp.require_backward_grad_sync = False, True
                self._forward(lambda: loss)
                ddp.require_backward_grad_sync = False

    def deferred_reduction(self, undo: ExitStack) -> Tensor | None:
        """If one is due, the loss whose backward reduces. Close `undo` after that backward."""
        ddp = self.ddp
        if not (self._defers and self._is_due):
            return None
        params = self._trained()
        unused = [param for param in params if param.grad is None]
        if ddp.static_graph:  # which promises that the same ones are always unused
            undo.callback(_drop_grads, unused)
            if not self._has_traced:
                params = [param for param in params if param.grad is not None]
        elif unused and not ddp.find_unused_parameters:
            undo.callback(self._judge_unused, unused, params)
        if not params:
            return None
        undo.callback(setattr, ddp, "require_backward_grad_sync", False)
        ddp.require_backward_grad_sync = True
        loss: Tensor = self._forward(lambda: self._zero_from(params))
        return loss

    def _judge_unused(self, unused: list[Any], params: list[Any]) -> None:
        """If no other rank used them either, weight decay would take their zeros for a gradient."""
        if any(has_values(param.grad) for param in params):
            self._missed_some = not all(has_values(param.grad) for param in unused)
        else:  # a module that took no part, such as a teacher
            _drop_grads(params)

    def _may_be_armed(self) -> bool:
        """Whether a forward earlier in this block has told DDP to reduce in the next backward.

        Disarming it to be safe will not do: that has it rebuild its buckets, with a collective,
        and a rank that skipped the last batch at weight 0 would wait there alone.
        """
        has_had_a_forward = isinstance(self.ddp.require_forward_param_sync, bool)
        return self._was_armed or (self._is_due and not self._defers and has_had_a_forward)

    def _trained(self) -> list[Tensor]:
        return [p for p in self.params or self.ddp._module_parameters if p.requires_grad]

    def _forward(self, inner: Callable[[], Tensor | None]) -> Any:
        """What DDP does in a forward, around `inner` in place of its module."""
        with torch.enable_grad():
            self.ddp._pre_forward(None)
            return self.ddp._post_forward(inner())

    def _zero_from(self, params: list[Tensor]) -> Tensor:
        """A loss that gives each of them a gradient of zeros."""
        tables = [m for m in self.ddp.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
        sparse = {id(table.weight) for table in tables if table.sparse}
        sums = []
        for param in params:
            if id(param) in sparse:  # DDP insists on a sparse gradient for it
                first_row = torch.zeros(1, dtype=torch.int64, device=param.device)
                param = nn.functional.embedding(first_row, param, sparse=True)
            sums.append(param.sum().real.float().to(self.ddp.device))
        return torch.stack(sums).sum() * 0


def _drop_grads(params: list[Tensor]) -> None:
    for param in params:
        param.grad = None
