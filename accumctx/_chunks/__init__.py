"""What one block has done in chunks, and which of those calls can go together."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._errors import AccumulationError
from .._passes import Turn
from .._window import Term, Window
from .backward import ChunkedBackward
from .cutting import Cutter
from .exactness import NormWatch
from .forward import ReplayedForward, run_chunk
from .gather import Gathers
from .outputs import joined, rows_in, tensors_in, with_tensors

ONE_BACKWARD = (
    "backward_in_chunks() stands in for the block's one backward, so another backward, or a "
    "forward_in_chunks() or all_gather() beside it, would count part of the batch wrongly. Add the "
    "losses up inside loss_fn; for a loss in which samples meet, use micro.backward()."
)


class ChunkedBlock:
    """A block gets one of these at its first call of a chunked method."""

    def __init__(self, window: Window, turn: Turn, undo: ExitStack) -> None:
        self.chunk_size: int | None = None
        self.has_own_backward = False
        self.gathers = Gathers(window, is_filler=turn.filler)
        self._window, self._turn, self._undo = window, turn, undo
        self._replicas = window.model.replicas
        self._has_graph = False  # some forward has made one, which needs `micro.backward`
        self._replays: list[ReplayedForward] = []
        self._depth = 0  # how many of the loop's functions are running
        undo.callback(self._replays.clear)
        undo.callback(self._drop_kept_graph)

    def _call(self, function: Callable[[Any], Any], chunk: Any) -> Any:
        self._depth += 1
        try:
            return function(chunk)
        finally:
            self._depth -= 1

    def backward(self, call: ChunkedBackward, note_failure: Callable[..., None]) -> None:
        if self.has_own_backward or self._has_graph or self.gathers.rows is not None:
            raise AccumulationError(ONE_BACKWARD)
        window = self._window
        self._check_backward(is_auto=call.cutter.is_auto)
        for ddp in self._replicas.ddps:  # the ranks differ in their chunks
            ddp.defer_reduction(self._undo)
        self.has_own_backward = True
        self._depth += 1
        try:
            call.run()
        except BaseException as error:
            if call.has_added and window.begun:  # part of a batch is of no use
                note_failure(error, is_first=True)
            self.has_own_backward = call.has_added and window.begun  # else it may be retried
            raise
        finally:
            self._depth -= 1
            self.chunk_size = max(map(len, call.plan), default=None)

    def _check_backward(self, *, is_auto: bool) -> None:
        if any(each.ddp.static_graph for each in self._replicas.ddps):
            raise AccumulationError(
                "DDP's static_graph needs the same backwards on every rank and in every window, "
                "which chunks do not give. Build the DDP module without static_graph=True."
            )
        if not is_auto:
            return
        model = self._window.model
        if model.meets_ranks_in_forward() or any(map(_torch.is_dtensor, model.params)):
            raise AccumulationError(
                'chunk_size="auto" lets each rank start again by itself, but under FSDP, tensor '
                "parallelism and SyncBatchNorm the ranks meet in every forward, and would hang. "
                "Pass a number."
            )
        if not self._turn.closing or self._window.begun:
            raise AccumulationError(
                'chunk_size="auto" starts the window again when memory runs out, so the batch must '
                "be its whole window, or earlier batches would be lost. Use wrap(loader) with "
                "steps=1 and a larger batch, or pass a number."
            )

    def forward(self, function: Callable[[Any], Any], cutter: Cutter, exact: bool) -> Any:
        if cutter.is_auto:
            raise ValueError(
                'chunk_size must be an integer here: "auto" is for backward_in_chunks.'
            )
        window, batch, plan = self._window, cutter.batch, cutter.plan(cutter.size)
        self.chunk_size = max(map(len, plan))
        if cutter.lengths is not None:
            plan.reverse()  # the costliest comes last, as that one's graph is kept
        plan += plan[-1:] * (window.model.chunks_of_all_ranks(len(plan)) - len(plan))
        # A call inside another's function keeps its graphs, which last for one chunk of that.
        may_train = torch.is_grad_enabled() and not self._depth
        if may_train:
            for ddp in self._replicas.ddps:
                ddp.defer_reduction(self._undo)
            window.has_chunks = True
        if not self._depth:
            self._drop_kept_graph()  # beside this call's chunks it would double the peak

        with ExitStack() as hooks:
            norms = NormWatch(window, hooks) if exact and len(plan) > 1 else None
            call = functools.partial(self._call, function)
            if len(plan) == 1:
                outputs = call(batch)
                rows_in(outputs, cutter.rows)
            elif may_train:
                replayed = ReplayedForward(call, cutter, plan, window)
                outputs = replayed.run()
                self._replays += [replayed] if replayed.places else []
            else:
                chunks = [run_chunk(call, cutter.take(batch, rows), rows) for rows in plan]
                parts = [tensors for _, tensors in chunks]
                outputs = with_tensors(chunks[-1][0], joined(parts, plan, compares=True))
            if norms is not None:
                norms.check()
        if may_train and any(t.requires_grad for t in tensors_in(outputs, "output").values()):
            if self.has_own_backward:
                raise AccumulationError(ONE_BACKWARD)
            self._has_graph = True
        return outputs

    def _drop_kept_graph(self) -> None:
        for call in self._replays[-1:]:
            call.kept = None

    def gather(self, outputs: Any) -> Any:
        has_graph = any(t.requires_grad for t in tensors_in(outputs, "outputs").values())
        if has_graph and self.has_own_backward:
            raise AccumulationError(ONE_BACKWARD)
        return self.gathers.gather(outputs, has_graph=has_graph and torch.is_grad_enabled())

    def prepare(self, term: Term) -> None:
        """Fit a loss of `micro.backward` to what the block has gathered, and must replay."""
        self.gathers.share(term)
        if self._replays:
            term.backward, nodes = self._backward_and_replay, _torch.nodes_of(term.loss)
            for call in self._replays:
                call.check_loss(nodes)

    def _backward_and_replay(
        self, loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]
    ) -> None:
        calls = self._replays
        shares = [call.shares_a_graph for call in calls]
        try:
            for call in calls:
                call.is_in_own_backward = True
            _torch.backward(loss, seed, retain_graph or any(shares), inputs)
            for place in reversed(range(len(calls))):  # a call may have fed a later one
                calls[place].replay(inputs, retain_trunk=retain_graph or any(shares[:place]))
        finally:
            for call in calls:
                call.is_in_own_backward = False
        if self._window.closed_on is not None:
            self._window.give_back_sums()  # DDP is about to average `.grad`
