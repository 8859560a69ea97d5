"""`accumulate` and `MicroBatch`: one model's forward and backward on one batch."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from typing_extensions import Self

from . import _gate
from ._arguments import (
    as_inputs,
    as_loss,
    as_metrics,
    as_options,
    as_parts,
    as_reduction,
    as_weight,
)
from ._buffers import SavedValues
from ._chunks.block import ONE_BACKWARD, ChunkedBlock
from ._chunks.cutting import Caps
from ._core import endings, step
from ._core.metrics import Metric, weighed
from ._core.passes import TRAINED_ON
from ._core.window import CLOSED, Options, Term
from ._errors import AccumulationError, integer
from ._loader import AccumulationLoader
from ._torch import HALVES

Batch = TypeVar("Batch")
Outputs = TypeVar("Outputs")

_DEFAULT_OPTIONS = Options()
_STALE = (
    "The loader has moved on from this MicroBatch's batch, so it would act on the wrong window. "
    "Finish with a micro-batch before taking the next batch; to prefetch, put wrap() outside the "
    "prefetcher."
)


def accumulate(
    model: nn.Module | Iterable[nn.Module | Tensor],
    loader: AccumulationLoader[Any],
    *,
    scaler: GradScaler | None = None,
    sync_every_batch: bool | None = None,
    sum_dtype: torch.dtype | None = None,
) -> AbstractContextManager[MicroBatch, None]:
    """A block around one micro-batch's forward and backward.

    This loop makes the one update that all six samples would make as a single batch:

    >>> from accumctx import wrap
    >>> model = nn.Linear(3, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> train = wrap(torch.randn(6, 3).split(4), steps=2)
    >>> for batch in train:
    ...     with accumulate(model, train) as micro:
    ...         micro.backward(model(batch).square().mean())
    ...         micro.step(optimizer)
    False
    True

    Args:
        model: Everything that the loss trains: a module, or several modules and parameters.
        loader: The wrapped loader whose current batch this is.
        scaler: `backward` scales with it, and `step` unscales and updates it.
        sync_every_batch: Reduce gradients over ranks in every backward. None means False for
            DDP, and True for FSDP, whose gradients then stay sharded.
        sum_dtype: `torch.float32` sums the gradients of bf16 and fp16 parameters in fp32.
    """
    if not isinstance(loader, AccumulationLoader):
        raise AccumulationError(
            f"accumulate() needs a wrapped loader to know where windows end, got "
            f"{type(loader).__name__}. Write `loader = wrap(loader, steps)`, iterate over that, "
            "and pass it here (not a progress bar around it)."
        )
    if scaler is None and sync_every_batch is None and sum_dtype is None:
        return MicroBatch(model, loader, _DEFAULT_OPTIONS)
    return MicroBatch(model, loader, as_options(scaler, sync_every_batch, sum_dtype))


class _BlockPhase(enum.Enum):
    """NEW -> INSIDE -> LEFT. In either of the last two it goes stale when the loader moves on."""

    NEW = enum.auto()
    INSIDE = enum.auto()
    LEFT = enum.auto()


_NEW, _INSIDE, _LEFT = _BlockPhase


class MicroBatch:
    """What `accumulate` yields. It stays usable until the loader's next batch."""

    # Defaults stand on the class, so that a block pays only for what differs.
    _phase = _NEW
    _weight: float | None = None  # set by the first backward
    _may_reduce = False  # a backward in this block may average over ranks
    _switches: ExitStack | None = None  # closing it puts the wrappers' sync switches back
    _statistics: SavedValues | None = None
    _chunks: ChunkedBlock | None = None
    _metric_names: frozenset[str] = frozenset()

    def __init__(self, model: Any, loader: AccumulationLoader[Any], options: Options) -> None:
        self._run = loader._run
        self._arguments: Any = model, options

    def __enter__(self) -> Self:
        if self._arguments is None:
            raise AccumulationError(
                "A block can be entered once. Call accumulate() for each batch."
            )
        run, (model, options), self._arguments = self._run, self._arguments, None
        accumulator = run.accumulators.get(id(model))
        if accumulator is None:
            accumulator = run.accumulator_for(as_parts(model), options)
        pass_, turn = run.place_block(accumulator, options)
        self._accumulator, self._window = accumulator, accumulator.window
        self._pass, self._turn = pass_, turn
        run.guards.block_entered(run, accumulator, turn, options)
        if accumulator.model.norms:  # weight 0 is known only after the forward has moved them
            self._statistics = SavedValues(accumulator.model.statistics())
        if accumulator.model.replicas.adapters:
            self._set_sync(turn.slot.closing)
        accumulator.enter_block(pass_, turn)
        self._phase = _INSIDE
        return self

    def _set_sync(self, closing: bool) -> None:
        run, replicas = self._run, self._accumulator.model.replicas
        self._switches = ExitStack()
        syncs = replicas.set_sync(closing, self._window.options.sync_every_batch, self._switches)
        # A forward through DDP makes its next backward reduce, even if that forward was in a
        # closing block with no backward, or in another model's block.
        self._may_reduce = syncs or run.peers.reducer_armed or len(run.accumulators) > 1

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        run, accumulator, turn = self._run, self._accumulator, self._turn
        self._phase = _LEFT
        accumulator.leave_block()
        if kind is not None:
            turn.note_interrupted()
        if self._switches is not None:
            self._switches.close()
        if self._statistics is not None:
            if self._weight == 0 or turn.slot.filler:
                self._statistics.restore()
            self._statistics = None

        stale = self._pass.turn is not turn or self._pass.phase not in TRAINED_ON
        had_backward, closed = self._weight is not None, self._window.closed_on is turn
        skipped = not (stale or had_backward or closed or kind)
        run.guards.block_left(run, accumulator, turn, skipped)
        if stale:
            return
        if closed:
            run.progress.count_window(turn)
        elif skipped and turn.slot.closing:
            endings.leave_without_backward(run, accumulator, turn)
        elif kind and not had_backward and self._window.phase not in CLOSED:
            accumulator.allow_retry()
        if run.scalers.unsettled:
            run.settle_scalers()

    def backward(
        self,
        loss: Tensor,
        weight: SupportsFloat | None = None,
        *,
        metrics: Mapping[str, SupportsFloat | tuple[SupportsFloat, SupportsFloat]] | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        retain_graph: bool = False,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> None:
        """Add `loss` to the window. After the closing call `.grad` is the window's gradient.

        Args:
            loss: This micro-batch's ordinary, undivided mean. It is not modified.
            weight: What the mean was taken over, such as the scored tokens; by default the
                batch's samples. 0 skips the batch, even if its loss is NaN.
            metrics: This batch's means, for `window_metrics`. Each is over `weight`, or is a pair
                of a mean and its own weight.
            reduction: "sum" says that `loss` is a sum, so the window's loss is one too. None means
                "mean", and is refused on a loader with `totals=`.
            retain_graph: As in `Tensor.backward`.
            inputs: As in `Tensor.backward`: the only tensors to get a gradient.
        """
        self._add(self._as_term(loss, weight, metrics, reduction, retain_graph, inputs))

    def _add(self, term: Term) -> None:
        """Count, reduce, divide, backward."""
        run, accumulator, turn, window = self._run, self._accumulator, self._turn, self._window
        slot, replicas = turn.slot, accumulator.model.replicas
        earlier_weight = None if term.is_first else self._weight
        run.guards.before_backward(run, accumulator, turn, term, earlier_weight)
        resting = run.prepare_backward(accumulator, term)
        if term.is_first:
            self._weight = (self._weight or 0.0) + term.weight
        if term.metrics:
            self._metric_names = self._metric_names.union(term.metrics)
        try:
            window.count(term, turn)
            if term.closing:
                totals = window.local_totals(turn.counts)
                totals = replicas.total(totals, slot.steps, slot.place, accumulator.serial)
                window.close(totals, turn)
            else:
                window.guess_divisor(term.batches_to_come, term.may_reduce)
            accumulator.backward(term, window.factor(term))
        except BaseException:
            window.note_backward_died(turn)
            raise
        finally:
            for other in resting:
                other.ownership.claim_leaks()
        run.guards.after_backward(accumulator, term)

    def _as_term(
        self, loss: Any, weight: Any, metrics: Any, reduction: Any, retain_graph: bool, inputs: Any
    ) -> Term:
        """Check a call of `backward`, and settle its weight."""
        turn, chunks = self._turn, self._chunks
        if (
            self._phase is not _INSIDE
            or self._pass.turn is not turn
            or self._pass.phase not in TRAINED_ON
        ):
            self._check_inside("backward")
        is_plain = isinstance(loss, Tensor) and loss.requires_grad and not loss.dim()
        if not is_plain or loss.dtype in HALVES:
            loss = as_loss(loss, weight, self._accumulator.model)
        if reduction is None and turn.counts is None:
            reduction = "mean"
        elif reduction != "mean" and reduction != "sum":
            reduction = as_reduction(reduction, has_totals=turn.counts is not None)
        leaves = () if inputs is None else as_inputs(inputs)
        # After all_gather() the loss is that of all ranks' rows, even on a rank that has filler.
        gathered_weight = None if chunks is None else chunks.before_plain_backward()
        is_filler = turn.slot.filler and gathered_weight is None
        if metrics is not None:
            metrics = self._as_metrics(metrics, loss, is_filler)

        if is_filler:
            amount = 0.0
        elif weight is not None:
            amount = as_weight(weight)
        elif gathered_weight is not None:
            amount = gathered_weight
        elif self._weight is not None:  # a further loss shares the first one's weight
            amount = self._weight
        else:
            amount = float(turn.samples if type(turn.samples) is int else self._pass.samples(turn))
        term = Term(
            loss,
            amount,
            reduction,
            weight is not None,
            turn.slot.closing,
            turn.slot.batches_to_come,
            self._may_reduce,
            self._weight is None,
            retain_graph,
            leaves,
            metrics,
        )
        return term if chunks is None else chunks.share_of(term)

    def _as_metrics(self, metrics: Any, loss: Tensor, is_filler: bool) -> dict[str, Metric]:
        checked = as_metrics(metrics, loss)
        if repeated := self._metric_names & checked.keys():
            raise AccumulationError(
                f"The metric {min(repeated)!r} was given twice in one block, so this batch would "
                "count twice in its mean. Give each name to one micro.backward() of the block."
            )
        return weighed(checked, 0.0) if is_filler else checked

    def _check_inside(self, method: str) -> None:
        if self._pass.turn is not self._turn or self._pass.phase not in TRAINED_ON:
            raise AccumulationError(_STALE)
        if self._phase is not _INSIDE:
            raise AccumulationError(
                f"micro.{method}() came after its block had ended, too late to be timed with the "
                "window. Move it inside `with accumulate(...)`."
            )

    def backward_in_chunks(
        self,
        loss_fn: Callable[[Batch], Tensor | tuple[Any, ...]],
        batch: Batch,
        chunk_size: SupportsIndex | Literal["auto"] | None = None,
        *,
        lengths: Sized | None = None,
        max_tokens: SupportsIndex | None = None,
        reduction: Literal["mean", "sum"] | None = None,
    ) -> None:
        """The result of `backward(*loss_fn(batch))`, with the memory of one chunk of its rows.

        Args:
            loss_fn: Takes a chunk, and returns `loss`, `(loss, weight)` or `(loss, weight,
                metrics)`. A weight that is left out or None is the chunk's rows.
            batch: What is cut along its rows: tensors and arrays, in any usual container.
            chunk_size: The most rows in a chunk. "auto" starts with the whole batch, and starts
                again with half as many whenever memory runs out.
            lengths: One for each row. Rows of similar length are then put together.
            max_tokens: The largest padded size of a chunk (rows x longest).
            reduction: As in `backward`.
        """
        chunks = self._chunked("backward_in_chunks")
        if self._weight is not None:
            raise AccumulationError(ONE_BACKWARD)
        caps = Caps(chunk_size, lengths, max_tokens)
        checked = as_reduction(reduction, has_totals=self._turn.counts is not None)
        chunks.backward(self._add, loss_fn, batch, caps, checked, self._may_reduce)

    def forward_in_chunks(
        self,
        fn: Callable[[Batch], Outputs],
        batch: Batch,
        chunk_size: SupportsIndex | None = None,
        *,
        lengths: Sized | None = None,
        max_tokens: SupportsIndex | None = None,
    ) -> Outputs:
        """What `fn(batch)` returns, with the memory of one chunk, for at most one more forward.

        It is for a loss in which samples depend on each other. `fn` returns tensors with a row for
        each sample, alone or in a tuple or mapping. The rest is as in `backward_in_chunks`.
        """
        caps = Caps(chunk_size, lengths, max_tokens)
        outputs: Outputs = self._chunked("forward_in_chunks").forward(fn, batch, caps)
        return outputs

    def all_gather(self, outputs: Outputs) -> Outputs:
        """Every rank's rows of each tensor, in rank order, with gradients carried back.

        After it, give `backward` the loss and weight that one process would compute on all rows.
        """
        gathered: Outputs = self._chunked("all_gather").gather(outputs)
        return gathered

    def _chunked(self, method: str) -> ChunkedBlock:
        self._check_inside(method)
        if self._chunks is None:
            self._switches = self._switches or ExitStack()
            self._chunks = ChunkedBlock(
                self._run, self._accumulator, self._pass, self._turn, self._switches
            )
        return self._chunks

    def step(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        scheduler: Any = None,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> bool:
        """On the closing micro-batch: unscale, clip, step, scheduler, zero_grad. Else nothing.

        Args:
            optimizer: One or several. Several are clipped together, and all move or none.
            scheduler: One or several. They move only if the weights do.
            max_grad_norm: Clip the window's gradient to this norm.
            skip_nonfinite: Make no update if the gradient holds an inf or a NaN.

        Returns:
            Whether the weights were updated.
        """
        run, accumulator, turn = self._run, self._accumulator, self._turn
        if self._pass.turn is not turn or self._pass.phase not in TRAINED_ON:
            raise AccumulationError(_STALE)
        arguments, update = (
            (optimizer, scheduler, max_grad_norm, skip_nonfinite),
            accumulator.update,
        )
        if update is None or arguments != accumulator.step_arguments:
            update = _gate.as_update(run, *arguments)
            accumulator.remember_step(arguments, update)
        run.guards.step_called(run, turn, update.optimizers[0])
        if not turn.slot.closing:
            return False
        if self._window.phase not in CLOSED:
            endings.close_without_backward(run, accumulator, turn)
            if self._window.phase not in CLOSED:
                return False
        moved = step.step(run, turn, update)
        if moved is None:
            raise AccumulationError(
                "The optimizer holds none of the model's parameters, so nothing would train. Build "
                "it from this model's parameters, after wrapping or sharding the model."
            )
        return moved

    def unscale(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Make `.grad` the true gradient, for custom clipping. Safe twice, and in mid-window."""
        if self._pass.turn is not self._turn or self._pass.phase not in TRAINED_ON:
            raise AccumulationError(_STALE)
        optimizers = _gate.plain_optimizers(self._run, optimizer)
        if self._window.phase in CLOSED:
            step.unscale(self._run, self._turn, optimizers)

    def every(self, n: SupportsIndex) -> bool:
        """True only on the closing micro-batch of windows n, 2n, ..."""
        period = n if type(n) is int and n > 0 else integer("n", n)
        number = self._turn.finished_window
        if not number and self._phase is _INSIDE and self._turn.slot.closing:
            number = self._run.progress.global_step + 1  # it is counted at the step or the exit
        return number > 0 and number % period == 0

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch closes its window."""
        return self._turn.slot.closing

    @property
    def updated(self) -> bool:
        """Whether `step` moved the weights on this micro-batch."""
        return self._window.updated and self._window.closed_on is self._turn

    @property
    def window_loss(self) -> Tensor:
        """The window's loss: this rank's so far, and all ranks' once it has closed."""
        return self._window.loss()

    @property
    def window_weight(self) -> float:
        """The window's weight: this rank's so far, and all ranks' once it has closed."""
        return self._window.weight

    @property
    def window_metrics(self) -> dict[str, Tensor]:
        """Each metric's mean over the window: this rank's so far, and all ranks' once closed."""
        return self._window.metrics()

    @property
    def totals(self) -> Mapping[str, float]:
        """The sums of what `wrap(totals=)` has counted, over the whole window and all ranks."""
        if self._turn.counts is None:
            raise AccumulationError(
                "micro.totals needs a loader that counts each window beforehand. Write, for "
                'example, wrap(loader, steps, totals=lambda batch: {"tokens": batch.mask.sum()}).'
            )
        return self._turn.counts.totals

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm before clipping, if `step` has clipped on this micro-batch."""
        return self._window.grad_norm if self._window.closed_on is self._turn else None

    @property
    def chunk_size(self) -> int | None:
        """The most rows that a chunk of the block's latest chunked call had."""
        return None if self._chunks is None else self._chunks.chunk_size

    @property
    def is_filler(self) -> bool:
        """Whether this rank has run out of data, and replays a batch at weight 0."""
        return self._turn.slot.filler

    def __repr__(self) -> str:
        if self._phase is _NEW:
            return "MicroBatch(not entered)"
        return (
            f"MicroBatch(micro_step={self._turn.slot.micro_step}, "
            f"sync_gradients={self.sync_gradients}, window_weight={self.window_weight:g}, "
            f"updated={self.updated})"
        )
