"""`accumulate` and `MicroBatch`: one model's forward and backward on one batch."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from typing_extensions import Self

from . import _gate, _step
from ._arguments import (
    as_inputs,
    as_loss,
    as_metrics,
    as_options,
    as_parts,
    as_reduction,
    as_weight,
)
from ._chunks import ONE_BACKWARD, ChunkedBlock
from ._chunks.backward import ChunkedBackward
from ._chunks.cutting import Cutter
from ._errors import AccumulationError, integer
from ._guards import blocks, gradients
from ._loader import AccumulationLoader
from ._metrics import Metric, check_kinds, weighed
from ._passes import Pass, Turn
from ._snapshots import SavedValues
from ._torch import HALVES, leaves_of
from ._weighing import weigh
from ._window import Options, Term, Window

Batch = TypeVar("Batch")
Outputs = TypeVar("Outputs")
Kind = Literal["sum", "max", "min"]

_DEFAULT_OPTIONS = Options()
_NO_NAMES: frozenset[str] = frozenset()
_outside_graphs: Any = torch.compiler.disable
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
) -> AbstractContextManager["MicroBatch", None]:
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
    options = _DEFAULT_OPTIONS
    if scaler is not None or sync_every_batch is not None or sum_dtype is not None:
        options = as_options(scaler, sync_every_batch, sum_dtype)
    if is_dynamo_compiling():
        block: MicroBatch = _outside_graphs(lambda: _uncompiled_class()(model, loader, options))()
        return block
    return MicroBatch(model, loader, options)


class MicroBatch:
    """What `accumulate` yields. It stays usable until the loader's next batch."""

    def __init__(self, model: Any, loader: AccumulationLoader[Any], options: Options) -> None:
        self._run = loader._run
        self._arguments: Any = model, options  # until it is entered
        self._place: tuple[Pass, Turn, Window] | None = None  # from then on
        self._is_inside = False
        self._weight: float | Tensor | None = None  # set by the first backward
        self._was_read = False  # from its loss
        self._was_empty = True  # its window, before that backward
        self._own_graphs = 0  # backwards that gave their weight, and kept no graph
        self._metric_names: frozenset[str] = _NO_NAMES
        self._undo: ExitStack | None = None  # closing it puts the wrappers' sync switches back
        self._statistics: SavedValues | None = None
        self._chunks: ChunkedBlock | None = None

    def __enter__(self) -> Self:
        if self._arguments is None:
            raise AccumulationError(
                "A block can be entered once. Call accumulate() for each batch."
            )
        run, (given, options), self._arguments = self._run, self._arguments, None
        window = run.windows.get(id(given))
        if window is None:
            window = run.window_of(as_parts(given), options)
            _step.listen_to_steps()
        model = window.model
        if run.visitors or run.training is None or not run.training.running:
            if (skipped := run.find_pass(model, options)) is not None:
                _step.leave_closing_batch(run, skipped)
        self._place = _, turn, window = run.place_block(model, options)

        if model.norms:  # weight 0 is known only after the forward has moved them
            self._statistics = SavedValues(model.statistics())
        if model.replicas.adapters:
            sync = options.sync_every_batch
            model.replicas.start_block(turn.closing, sync, turn.interrupted, self._stack())
        if len(run.windows) > 1 and model.history.is_new and turn.closing and window.begun:
            run.advice.watch_stepped_models(run.windows.values(), turn, self._stack())
        # Casts cached by an enclosing autocast may be of old weights, or from a no_grad evaluation.
        torch.clear_autocast_cache()
        turn.blocks.append(model.key)
        turn.open_blocks += 1
        turn.interrupted, self._is_inside = False, True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        assert self._place is not None
        run, (pass_, turn, window) = self._run, self._place
        self._is_inside = False
        turn.open_blocks -= 1
        turn.interrupted |= kind is not None
        if self._undo is not None:
            self._undo.close()
        if self._statistics is not None:
            if turn.filler or (not isinstance(self._weight, Tensor) and self._weight == 0):
                self._statistics.restore()
            self._statistics = None
        if run.training is not pass_ or pass_.turn is not turn:
            return

        if self._own_graphs > 1 and kind is None and self._chunks is None:
            window.model.history.adds_up_losses = True
        if window.closed_on is turn:
            run.count_window(turn)
        elif self._weight is None and kind is not None:  # it added nothing, so it may be retried
            turn.blocks.remove(window.model.key)
            if (explained := pass_.feed.explain(error)) is not None:
                replicas = window.model.replicas
                if turn.closing and replicas.ranks and not replicas.fsdp:
                    run.peers.give_up(turn.steps, turn.place, window.model.serial)
                raise explained from error
        elif self._weight is None:
            gradients.check_untouched(window, closing=turn.closing)
            if turn.closing:
                _step.leave_block_without_backward(run, window, turn)
        if run.scalers.unsettled:
            run.scalers.settle(run.windows.values(), turn, run.optimizers)

    @property
    def _entered(self) -> tuple[Turn, Window]:
        return (self._place or self._current())[1:]  # which raises

    def _current(self, inside_for: str = "") -> tuple[Pass, Turn, Window]:
        """Its place, if the loader is still there. Some methods must come inside the block too."""
        place = self._place
        if place is None:
            raise AccumulationError(
                "This block has not been entered, so it has no batch. Write "
                "`with accumulate(model, loader) as micro:`."
            )
        if self._run.training is not place[0] or place[0].turn is not place[1]:
            raise AccumulationError(_STALE)
        if inside_for and not self._is_inside:
            raise AccumulationError(
                f"micro.{inside_for}() came after its block had ended, too late to be timed with "
                "the window. Move it inside `with accumulate(...)`."
            )
        return place

    def _stack(self) -> ExitStack:
        self._undo = self._undo or ExitStack()
        return self._undo

    def backward(
        self,
        loss: Tensor,
        weight: SupportsFloat | None = None,
        *,
        metrics: Mapping[str, SupportsFloat | tuple[SupportsFloat, SupportsFloat | Kind]]
        | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        retain_graph: bool = False,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> None:
        """Add `loss` to the window. After the closing call `.grad` is the window's gradient.

        Args:
            loss: This micro-batch's ordinary, undivided mean. It is not modified.
            weight: What the mean was taken over, such as the scored tokens. By default that is
                read from the loss. 0 skips the batch, even if its loss is NaN.
            metrics: This batch's means, for `window_metrics`. Each is a pair of a mean and its
                own weight, or else is over `weight` if that is given, and over the samples if not.
                In place of a weight, "sum", "max" or "min" asks for that over the window.
            reduction: "sum" says that `loss` is a sum, so the window's loss is one too. None means
                "mean", and is refused on a loader with `totals=`.
            retain_graph: As in `Tensor.backward`.
            inputs: As in `Tensor.backward`: the only tensors to get a gradient.
        """
        _, turn, window = self._current("backward")
        is_plain = isinstance(loss, Tensor) and loss.requires_grad and not loss.dim()
        if not is_plain or loss.dtype in HALVES:
            loss = as_loss(loss, weight, window.model)
        how = "mean"
        if reduction is not None or turn.counts is not None:
            how = as_reduction(reduction, has_totals=turn.counts is not None)
        leaves = () if inputs is None else as_inputs(inputs)
        chunks, is_filler, gathered_rows = self._chunks, turn.filler, 0
        if chunks is not None:
            if chunks.has_own_backward:
                raise AccumulationError(ONE_BACKWARD)
            is_filler |= chunks.gathers.rows == 0
            gathered_rows = chunks.gathers.rows or 0
        checked = None if metrics is None else self._as_metrics(metrics, loss, is_filler)

        amount: float | Tensor
        is_given, is_first, samples = weight is not None, self._weight is None, 0
        if is_filler:
            amount = 0.0
        elif weight is not None:
            amount = as_weight(weight)
        else:
            counted = turn.samples if type(turn.samples) is int else None
            samples = counted or gathered_rows
            # A further loss shares the first one's weight.
            amount = float(samples or counted is None) if self._weight is None else self._weight

        if not is_first:
            blocks.check_not_relayed(window, loss, self._run.outsiders)
        term = Term(loss, amount, how, is_given, turn.closing, turn.to_come, is_first)
        term.retain_graph, term.inputs, term.metrics = retain_graph, leaves, checked
        if not is_given and (amount if is_first else self._was_read or how == "sum"):
            term.samples, term.is_called_a_mean = samples, reduction is not None
            term.gathered_rows = 0 if chunks is None else chunks.gathers.total_rows
            weigh(term, turn, window, self._run.advice)
        if chunks is not None:
            chunks.prepare(term)
        self._add(turn, window, term)

    def _add(self, turn: Turn, window: Window, term: Term) -> None:
        """Add a loss or a chunk to the window, between the guards."""
        run, model, closing = self._run, window.model, term.closing
        notes = run.outsiders.notes
        self._check_before(term, turn, window)
        if term.weight_is_given and term.weight:
            run.advice.needs_labels = False
        if self._weight is None:
            self._was_empty = not window.batches and not window.lost
            self._weight, self._was_read = term.weight, term.reading is not None
        elif term.is_first:  # a further chunk
            self._weight = self._weight + term.weight
        if term.metrics:
            self._metric_names = self._metric_names.union(term.metrics)
        if len(run.windows) > 1:
            gradients.expect_leaks(run.windows.values())
        # In a window of one batch on one process, even an outsider's gradient is right.
        if not (closing and window.batches + term.is_first <= 1) or model.replicas.ranks:
            notes.held = model.held
            if model.history.is_new:
                leaves = term.inputs or leaves_of(term.loss)
                run.outsiders.watch(leaves, but=set(map(id, model.holders())))

        try:
            turn.has_backward = True
            window.add(term, turn)
        except BaseException as error:
            self._note_failure(error, is_first=term.is_first)
            raise
        finally:
            notes.held = None

        if model.replicas.adapters:
            blocks.check_reduced(window, closing=closing)
        if closing or model.history.is_new or model.replicas.adapters:
            gradients.watch(window, closing=closing)
        if closing:
            gradients.check_not_lost(window)
            if window.ends:
                gradients.check_not_opacus(window, window.ends[0])

    def _check_before(self, term: Term, turn: Turn, window: Window) -> None:
        if not term.is_first:
            assert self._weight is not None
            blocks.check_further_backward(window, term, self._weight)
        elif window.closed_on is turn:
            raise AccumulationError(blocks.STEPPED_FIRST)
        if term.metrics:
            check_kinds(window.own_metrics, term.metrics)
        self._own_graphs += term.weight_is_given and not term.retain_graph
        if self._own_graphs > 1 and not (self._chunks or window.model.history.adds_up_losses):
            blocks.check_not_slices(window, turn, float(term.weight), self._own_graphs)
        if window.begun:
            if term.reduction != window.reduction or term.weight_is_given != window.weights_given:
                blocks.check_weighing(window, term)
            gradients.check_untouched(window, closing=term.closing)
        else:
            gradients.check_starts_from_zero(window, term.loss)
        if window.model.history.is_new and term.closing:
            self._run.advice.check_uses_no_stepped_model(term.loss)

    def _note_failure(self, error: BaseException, *, is_first: bool) -> None:
        """Some parameters have this batch's gradient, and some have not."""
        turn, window = self._entered
        is_ours = isinstance(error, AccumulationError)  # and so says what has happened
        has_met_ranks = window.closed_on is turn and window.model.replicas.ranks is not None
        if self._was_empty and is_first and not (is_ours or has_met_ranks):
            window.rewind()  # it can go on without this batch
            self._weight, self._metric_names, self._own_graphs = None, _NO_NAMES, 0
            turn.has_backward = False
        else:  # the loop has its own error for this batch, and is owed one for any others
            window.lose(owes_error=not (is_ours or (self._was_empty and turn.closing)))
            if turn.closing:
                window.closed_on = turn

    def _as_metrics(self, metrics: Any, loss: Tensor, is_filler: bool) -> dict[str, Metric]:
        checked = as_metrics(metrics, loss.dtype)
        if repeated := self._metric_names & checked.keys():
            raise AccumulationError(
                f"The metric {min(repeated)!r} was given twice in one block, so this batch would "
                "count twice in its mean. Give each name to one micro.backward() of the block."
            )
        return weighed(checked, 0.0) if is_filler else checked

    def backward_in_chunks(
        self,
        loss_fn: Callable[[Batch], Tensor | tuple[Any, ...]],
        batch: Batch,
        chunk_size: SupportsIndex | Literal["auto"] | None = None,
        *,
        lengths: Sized | None = None,
        max_tokens: SupportsIndex | None = None,
        reduction: Literal["mean", "sum"] | None = None,
        inputs: Tensor | Iterable[Tensor] | None = None,
        exact: bool = True,
    ) -> None:
        """The result of `backward(*loss_fn(batch))`, with the memory of one chunk of its rows.

        Args:
            loss_fn: Takes a chunk, and returns `loss`, `(loss, weight)` or `(loss, weight,
                metrics)`. A weight that is left out or None is read from the loss.
            batch: What is cut along its rows: tensors and arrays, in any usual container. Hidden
                states in it get their whole gradient in one backward, after the last chunk.
            chunk_size: The most rows in a chunk. "auto" starts with the whole batch, and starts
                again with half as many whenever memory runs out.
            lengths: One for each row. Rows of similar length are then put together.
            max_tokens: The largest padded size of a chunk (rows x longest).
            reduction: As in `backward`.
            inputs: As in `backward`.
            exact: False accepts chunks that do not add up, and BatchNorm in training mode.
        """
        chunks = self._chunked("backward_in_chunks")
        if self._weight is not None:
            raise AccumulationError(ONE_BACKWARD)
        pass_, turn, window = self._current()
        cutter = Cutter(batch, chunk_size, lengths, max_tokens, pass_)
        how = as_reduction(reduction, has_totals=turn.counts is not None)
        template = Term(torch.empty(0), 0.0, how, True, turn.closing, turn.to_come)
        template.inputs = () if inputs is None else as_inputs(inputs)
        template.is_called_a_mean = reduction is not None
        add, advice = functools.partial(self._add, turn, window), self._run.advice
        call = ChunkedBackward(window, turn, advice, add, loss_fn, cutter, template, exact)
        chunks.backward(call, self._note_failure)

    def forward_in_chunks(
        self,
        fn: Callable[[Batch], Outputs],
        batch: Batch,
        chunk_size: SupportsIndex | None = None,
        *,
        lengths: Sized | None = None,
        max_tokens: SupportsIndex | None = None,
        exact: bool = True,
    ) -> Outputs:
        """What `fn(batch)` returns, with the memory of one chunk, for at most one more forward.

        It is for a loss in which samples depend on each other. `fn` returns tensors with a row for
        each sample, alone or in a tuple or mapping. The rest is as in `backward_in_chunks`.
        """
        chunks = self._chunked("forward_in_chunks")
        cutter = Cutter(batch, chunk_size, lengths, max_tokens, self._current()[0])
        return cast(Outputs, chunks.forward(fn, cutter, exact))

    def all_gather(self, outputs: Outputs) -> Outputs:
        """Every rank's rows of each tensor, in rank order, with gradients carried back.

        The loss after it may be a mean over all the rows, over this rank's own, or a mix of both.
        """
        return cast(Outputs, self._chunked("all_gather").gather(outputs))

    def _chunked(self, method: str) -> ChunkedBlock:
        _, turn, window = self._current(method)
        if self._chunks is None:
            self._chunks = ChunkedBlock(window, turn, self._stack())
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
        run, (_, turn, window) = self._run, self._current()
        history = window.model.history
        arguments = optimizer, scheduler, max_grad_norm, skip_nonfinite
        if history.step_arguments != arguments:
            # Lists are copied, as the loop may add an optimizer to its own.
            kept = tuple(list(each) if isinstance(each, list) else each for each in arguments)
            history.asked_for = _gate.as_update(run, *arguments)
            history.step_arguments, history.has_stepped = kept, True
        if not turn.closing:
            return False
        if window.closed_on is None:
            _step.close_without_backward(run, window, turn)
            if window.closed_on is None:
                return False
        moved = _step.step(run, turn, history.asked_for)
        if moved is None:
            raise AccumulationError(
                "The optimizer holds none of the model's parameters, so nothing would train. Build "
                "it from this model's parameters, after wrapping or sharding the model."
            )
        return moved

    def unscale(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Make `.grad` the true gradient, for custom clipping. Safe twice, and in mid-window."""
        _, turn, window = self._current()
        optimizers = _gate.plain_optimizers(self._run, optimizer)
        if window.closed_on is turn:
            _step.unscale(self._run, turn, optimizers)

    def every(self, n: SupportsIndex) -> bool:
        """True only on the closing micro-batch of windows n, 2n, ..."""
        period = n if type(n) is int and n > 0 else integer("n", n)
        turn = self._entered[0]
        number = turn.number
        if not number and self._is_inside and turn.closing:
            number = self._run.global_step + 1  # it is counted at the step or the exit
        return number > 0 and number % period == 0

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch closes its window."""
        return self._entered[0].closing

    @property
    def updated(self) -> bool:
        """Whether `step` moved the weights on this micro-batch."""
        turn, window = self._entered
        return window.updated and window.closed_on is turn

    @property
    def window_loss(self) -> Tensor:
        """The window's loss: this rank's so far, and all ranks' once it has closed."""
        return self._entered[1].loss()

    @property
    def window_weight(self) -> float:
        """The window's weight: this rank's so far, and all ranks' once it has closed."""
        return self._entered[1].weight_so_far()

    @property
    def window_metrics(self) -> dict[str, Tensor]:
        """Each metric over the window: this rank's so far, and all ranks' once closed."""
        return self._entered[1].metrics()

    @property
    def totals(self) -> Mapping[str, float]:
        """The sums of what `wrap(totals=)` has counted, over the whole window and all ranks."""
        if (counts := self._entered[0].counts) is None:
            raise AccumulationError(
                "micro.totals needs a loader that counts each window beforehand. Write, for "
                'example, wrap(loader, steps, totals=lambda batch: {"tokens": batch.mask.sum()}).'
            )
        return counts.totals

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm before clipping, if `step` has clipped on this micro-batch."""
        turn, window = self._entered
        return window.grad_norm if window.closed_on is turn else None

    @property
    def chunk_size(self) -> int | None:
        """The most rows that a chunk of the block's latest chunked call had."""
        return None if self._chunks is None else self._chunks.chunk_size

    @property
    def is_filler(self) -> bool:
        """Whether this rank has run out of data, and replays a batch at weight 0."""
        return self._entered[0].filler

    def __repr__(self) -> str:
        if self._place is None:
            return "MicroBatch(not entered)"
        return (
            f"MicroBatch(micro_step={self._entered[0].micro_step}, "
            f"sync_gradients={self.sync_gradients}, window_weight={self.window_weight:g}, "
            f"updated={self.updated})"
        )


@functools.cache
def _uncompiled_class() -> type:
    """For a block inside a compiled function: its forward is compiled, and its bookkeeping is not.

    It is made on demand, as `disable` imports the compiler and slows every call.
    """
    names = [name for name, value in vars(MicroBatch).items() if inspect.isfunction(value)]
    methods = {name: _outside_graphs(getattr(MicroBatch, name)) for name in names}
    return type(MicroBatch.__name__, (MicroBatch,), methods)
