"""What one block has done in chunks, and which of those calls can go together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from .._distributed.ranks import Occasion
from .._errors import AccumulationError, integer
from .._guards.advice import Advice
from .._metrics import weighed
from .._passes import Pass, Turn
from .._window import Term, Window
from .backward import ChunkedBackward
from .cutting import Caps, Cutter
from .forward import forward_in_chunks
from .gather import all_gather
from .outputs import check_same_outputs, tensors_in
from .snapshots import SideEffects

ONE_BACKWARD = (
    "backward_in_chunks() stands in for the block's one backward, so another backward, or a "
    "forward_in_chunks() or all_gather() beside it, would count part of the batch wrongly. Add the "
    "losses up inside loss_fn; for a loss in which samples meet, use micro.backward()."
)


class ChunkedBlock:
    """A block gets one of these at its first call of a chunked method."""

    def __init__(
        self, window: Window, pass_: Pass, turn: Turn, advice: Advice, switches: ExitStack
    ) -> None:
        self.chunk_size: int | None = None
        self._has_own_backward = False
        self._gathered_weight: float | None = None  # their rows, or what the first loss gave
        self._window, self._pass, self._turn = window, pass_, turn
        self._advice, self._switches = advice, switches
        self._replicas = window.model.replicas
        self._forwards = 0  # the loop's own calls that made a graph
        self._depth = 0  # how many functions given to `forward` are running
        self._forwards_expected = window.model.history.chunked_forwards

    def _cutter(self, batch: Any, caps: Caps) -> Cutter:
        feed = self._pass.feed
        samples = self._turn.samples if batch is feed.batch else None
        stacks = feed.source is not None and feed.source.stacks_samples
        return Cutter(batch, caps, samples=samples, lists_are_fields=stacks)

    def backward(
        self,
        add: Callable[[Term], None],
        note_failure: Callable[..., None],
        loss_fn: Callable[[Any], Any],
        batch: Any,
        caps: Caps,
        reduction: str,
    ) -> None:
        if self._has_own_backward or self._forwards or self._gathered_weight is not None:
            raise AccumulationError(ONE_BACKWARD)
        is_auto = isinstance(caps.chunk_size, str) and caps.chunk_size == "auto"
        size = None if is_auto else _as_size(caps.chunk_size, 'an integer of 1 or more, or "auto"')
        cutter = self._cutter(batch, caps)
        self._check_backward(is_auto=is_auto)
        call = ChunkedBackward(
            self._window, self._turn, self._advice, add, loss_fn, cutter, reduction
        )
        self._has_own_backward = True
        try:
            if is_auto:
                call.with_largest_that_fits(self._switches)
            else:
                call.add_chunks(size, finishing=True)
        except BaseException as error:
            if call.has_added and self._window.begun:  # part of a batch is of no use
                note_failure(error, is_first=True)
            self._has_own_backward = call.has_added and self._window.begun  # else it may be retried
            raise
        finally:
            self.chunk_size = max(map(len, call.plan), default=None)

    def _check_backward(self, *, is_auto: bool) -> None:
        if self._replicas.has_static_graph():
            raise AccumulationError(
                "DDP's static_graph needs the same backwards on every rank and in every window, "
                "which chunks do not give. Build the DDP module without static_graph=True."
            )
        if not is_auto:
            return
        if self._replicas.is_sharded() or self._window.model.has_dtensors():
            raise AccumulationError(
                'chunk_size="auto" lets each rank start again by itself, but under FSDP and tensor '
                "parallelism the ranks meet in every forward, and would hang. Pass a number."
            )
        if not self._turn.closing or self._window.begun:
            raise AccumulationError(
                'chunk_size="auto" starts the window again when memory runs out, so the batch must '
                "be its whole window, or earlier batches would be lost. Use wrap(loader) with "
                "steps=1 and a larger batch, or pass a number."
            )

    def forward(self, function: Callable[[Any], Any], batch: Any, caps: Caps) -> Any:
        model = self._window.model
        size = _as_size(
            caps.chunk_size, 'an integer of 1 or more ("auto" is for backward_in_chunks)'
        )
        cutter = self._cutter(batch, caps)
        self._check_forward()
        plan = cutter.plan(size)
        self.chunk_size = max(map(len, plan))
        if len(plan) > 1:
            self._advice.check_batch_norm(model)
        self._advice.check_batch_is_its_window(self._turn)
        # A call inside another's function is made again in the backward, and must go the same way.
        counts = torch.is_grad_enabled() and not self._depth
        if counts:
            self._replicas.defer_reduction(self._switches)  # ranks differ in their forwards
            self._forwards += 1
            model.history.chunked_forwards = self._forwards
        effects = SideEffects(model)
        # On a device, comparing makes the host wait.
        compares = not model.history.has_closed or all(d.type == "cpu" for d in effects.devices)
        return forward_in_chunks(
            functools.partial(self._call, function),
            cutter,
            plan,
            effects,
            check_same_outputs if compares else None,
            # A graph that was kept while a later call ran would double the peak.
            keep_last_graph=counts and self._forwards == self._forwards_expected,
        )

    def _call(self, function: Callable[[Any], Any], chunk: Any) -> Any:
        self._depth += 1
        try:
            return function(chunk)
        finally:
            self._depth -= 1

    def _check_forward(self) -> None:
        if self._has_own_backward:
            raise AccumulationError(ONE_BACKWARD)
        if self._replicas.is_sharded():
            raise AccumulationError(
                "forward_in_chunks() would leave the whole of an FSDP model unsharded in its "
                "backward. Use DDP, or checkpoint the model's layers and give it the whole batch."
            )
        if self._window.options.sum_dtype is not None:
            raise AccumulationError(
                "forward_in_chunks() adds its chunks' gradients up inside one backward, where "
                "sum_dtype= cannot reach. Leave it out, keep fp32 parameters, and use autocast."
            )

    def gather(self, outputs: Any) -> Any:
        if self._has_own_backward:
            raise AccumulationError(ONE_BACKWARD)
        if not tensors_in(outputs, "outputs"):
            return outputs
        ranks, is_filler = self._replicas.ranks, self._turn.filler
        if ranks is not None:
            outputs = all_gather(outputs, ranks, is_filler=is_filler)
        if self._gathered_weight is None and (ranks is not None or not is_filler):
            first = next(iter(tensors_in(outputs, "outputs").values()))
            self._gathered_weight = float(len(first))
        return outputs

    def before_plain_backward(self) -> float | None:
        """Returns the default weight, if rows have been gathered."""
        if self._has_own_backward:
            raise AccumulationError(ONE_BACKWARD)
        return self._gathered_weight

    def share_of(self, term: Term) -> Term:
        """This rank's part of a loss that every rank has computed on all the gathered rows."""
        ranks = self._replicas.ranks
        if self._gathered_weight is None:
            return term
        self._gathered_weight = float(term.weight)  # for a further loss
        if ranks is None:
            return term
        weights = ranks.gather_number(Occasion.WEIGHING_GATHERED_ROWS, float(term.weight))
        if len(set(weights)) > 1:
            raise AccumulationError(
                f"After all_gather() the ranks gave different weights ({ranks.describe(weights)}), "
                "but each has the loss of all the rows, so the gradient would be wrong. Compute "
                "the weight from the gathered tensors too, or leave it out."
            )
        loss = term.loss / ranks.size if term.reduction == "sum" else term.loss
        # Its gradient crosses the ranks, so they must divide it alike.
        weight, metrics = term.weight / ranks.size, weighed(term.metrics or {}, 1 / ranks.size)
        return replace(term, loss=loss, weight=weight, metrics=metrics)


def _as_size(chunk_size: Any, wanted: str) -> int | None:
    if isinstance(chunk_size, str):
        raise ValueError(f"chunk_size must be {wanted}, got {chunk_size!r}.")
    return None if chunk_size is None else integer("chunk_size", chunk_size)
