"""`accumulate` and `MicroBatch`: one model's forward and backward on one batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, SupportsFloat, SupportsIndex

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import _entry, _gate, _update
from ._arguments import as_inputs, as_loss, as_weight
from ._errors import AccumulationError, integer
from ._guards import advice, blocks
from ._loader import AccumulationLoader
from ._update import Update
from ._window import Options

_DEFAULTS = Options(None, None, None)


def accumulate(
    model: nn.Module | Iterable[nn.Module | Tensor],
    loader: AccumulationLoader[Any],
    *,
    scaler: GradScaler | None = None,
    sync_every_batch: bool | None = None,
    sum_dtype: torch.dtype | None = None,
) -> AbstractContextManager[MicroBatch, None]:
    """A block round one micro-batch's forward and backward.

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
            "and pass it here (not a progress bar round it)."
        )
    if scaler is None and sync_every_batch is None and sum_dtype is None:
        return MicroBatch(model, loader, _DEFAULTS)
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}.")
    if sync_every_batch is not None and not isinstance(sync_every_batch, bool):
        raise TypeError(f"sync_every_batch must be True, False or None, got {sync_every_batch!r}.")
    if sum_dtype not in (None, torch.float32):
        raise ValueError(f"sum_dtype must be torch.float32 or None, got {sum_dtype!r}.")
    return MicroBatch(model, loader, Options(scaler, sync_every_batch, sum_dtype))


class MicroBatch:
    """What `accumulate` yields. It stays usable until the loader's next batch."""

    _weight: float | None = None  # set by the first backward
    _undo: ExitStack | None = None
    _step_called = False
    _shared = False  # a backward in this block may reduce over ranks

    def __init__(self, model: Any, loader: AccumulationLoader[Any], options: Options) -> None:
        self._arguments: Any = model, loader, options

    def __enter__(self) -> MicroBatch:
        if self._arguments is None:
            raise AccumulationError(
                "A block can be entered once. Call accumulate() for each batch."
            )
        model, loader, options = self._arguments
        self._arguments = None  # a MicroBatch that is kept must not keep workers alive
        run = self._run = loader._run
        track, pass_, slot = self._track, self._pass, self._slot = _entry.enter(
            run, loader._source, model, options
        )
        self._window = track.window
        if track.model.wrappers or track.model.norms or len(run.tracks) > 1:
            with ExitStack() as undo:
                self._shared = _entry.prepare(run, track, slot, undo)
                self._statistics = _entry.save_statistics(track)
                self._undo = undo.pop_all()
        track.pass_, track.slot, track.inside = pass_, slot, True
        slot.entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        run, track, slot, window = self._run, self._track, self._slot, self._window
        track.inside, slot.interrupted = False, kind is not None
        if self._undo is not None:
            self._undo.close()
            if self._weight == 0 or slot.filler:
                _entry.restore_statistics(self._statistics)
            self._undo, self._statistics = None, None
        if self._pass.slot is not slot or not self._pass.training:
            return
        if kind is not None and self._weight is None and not window.closed:
            track.slot = None  # nothing was added, so the block may be tried again
        elif window.closed_on is slot:
            run.count_window(slot)
        elif kind is None and self._weight is None:  # else the next backward will check
            blocks.check_untouched(track, closing=False)
            if slot.closing:
                ranks = track.model.ranks is not None
                if not (run.report_missed(slot) if ranks else window.open):
                    run.count_window(slot)
        if not self._step_called and track.checked is not None and kind is None:
            advice.follow_learning_rate(run, track.checked[1].optimizers[0], slot)
        if run.unsettled:
            run.settle_scalers()

    def backward(
        self,
        loss: Tensor,
        weight: SupportsFloat | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        retain_graph: bool = False,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> None:
        """Add `loss` to the window. After the closing call `.grad` is the window's gradient.

        Args:
            loss: This micro-batch's ordinary, undivided mean. It is not modified.
            weight: What the mean was taken over, such as the scored tokens; by default the
                batch's samples. 0 skips the batch, even if its loss is NaN.
            reduction: "sum" says that `loss` is a sum, so the window's loss is one too.
            retain_graph: As in `Tensor.backward`.
            inputs: As in `Tensor.backward`: the only tensors to get a gradient.
        """
        run, track, slot, window = self._run, self._track, self._slot, self._window
        if self._pass.slot is not slot or not self._pass.training:
            raise AccumulationError(blocks.STALE_MICRO_BATCH)
        if not track.inside or track.window is not window:
            raise AccumulationError(
                "micro.backward() came after its block had ended, too late to be timed with the "
                "window. Move it inside `with accumulate(...)`."
            )
        if not (isinstance(loss, Tensor) and loss.requires_grad and not loss.dim()):
            loss = as_loss(loss, weight, track.model)
        if reduction != "mean" and reduction != "sum":
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}.")
        leaves = () if inputs is None else as_inputs(inputs)
        given, first = weight is not None, self._weight is None
        amount = self._weigh(weight, reduction)
        if self._weight is not None:
            blocks.check_further_backward(track, amount, self._weight)
            given = bool(window.given)
        if amount and window.reduction and (reduction != window.reduction or given != window.given):
            blocks.check_weighing(window, given, reduction)
        blocks.check_untouched(track, closing=slot.closing)
        if slot.closing and len(run.tracks) > 1 and advice.may_use_stepped_model(run, track):
            advice.on_closing_backward(run, track, slot, loss)
        if not track.managed and (track.watch.thorough or not window.weight):
            if window.begun or not slot.closing or track.model.ranks:  # else nothing is split
                blocks.adopt_strays(run, track, loss, leaves)
        if window.scaler is not None and not window.begun:
            blocks.check_not_scaled(window, loss)

        self._weight = amount
        wrappers = track.model.wrappers
        idle = run.between_windows() if len(run.tracks) > 1 else ()
        try:
            if first:
                window.add(amount, reduction, given)
            for wrapper in wrappers:
                wrapper.before_backward()
            window.backward(loss, amount, slot, self._shared, retain_graph, leaves)
        except BaseException:
            track.backward_died(slot)
            raise
        finally:
            for other in idle:
                other.watch.claim_leaks(other)
        if wrappers:
            blocks.check_reduction(track, slot.closing, self._shared)
            run.reducer_armed = False
        if slot.closing:
            track.watch.record_closed(track)
        else:
            track.watch.record(track)
        if not track.managed:
            track.probe.take(
                track.watch.sample, every_parameter=slot.closing or track.watch.thorough
            )

    def _weigh(self, weight: SupportsFloat | None, reduction: str) -> float:
        slot = self._slot
        if slot.filler:
            return 0.0
        if weight is not None:
            amount = as_weight(weight)
            self._pass.counting = not amount
            return amount
        if self._weight is not None:
            return self._weight
        count = slot.count or self._pass.count(slot)
        if isinstance(count, str):
            raise blocks.ambiguous_count(count)
        if slot.tensors and reduction == "mean":
            advice.on_omitted_weight(self._run, slot.tensors)
        return float(count)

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
        run, track, slot = self._run, self._track, self._slot
        if self._pass.slot is not slot or not self._pass.training:
            raise AccumulationError(blocks.STALE_MICRO_BATCH)
        arguments = optimizer, scheduler, max_grad_norm, skip_nonfinite
        if track.checked is None or arguments != track.checked[0]:
            track.checked = _frozen(arguments), _gate.as_update(run, *arguments)
            track.managed = True
        update, self._step_called = track.checked[1], True
        advice.follow_learning_rate(run, update.optimizers[0], slot)
        if not slot.closing:
            return False
        _update.close_without_backward(run, track, slot)
        if not self._window.closed:
            return False
        moved = _update.step(run, slot, update)
        if moved is None:
            raise AccumulationError(
                "The optimizer holds none of the model's parameters, so nothing would train. Build "
                "it from this model's parameters, after wrapping or sharding the model."
            )
        return moved

    def unscale(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        """Make `.grad` the true gradient, for custom clipping. Safe twice, and in mid-window."""
        if self._pass.slot is not self._slot or not self._pass.training:
            raise AccumulationError(blocks.STALE_MICRO_BATCH)
        optimizers = [_gate.ungated(self._run, item) for item in _update.as_list(optimizer)]
        _update.check_arguments(Update(optimizers, [], None, False))
        if self._window.closed:
            _update.unscale(self._run, self._slot, optimizers)

    def every(self, n: SupportsIndex) -> bool:
        """True only on the closing micro-batch of windows n, 2n, ..."""
        slot = self._slot
        due = (slot.global_step + 1) % (n if type(n) is int and n > 0 else integer("n", n)) == 0
        return due and slot.closing and (slot.finished or self._track.inside)

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch closes its window."""
        return self._slot.closing

    @property
    def updated(self) -> bool:
        """Whether `step` moved the weights on this micro-batch."""
        return self._window.updated and self._window.closed_on is self._slot

    @property
    def window_loss(self) -> Tensor:
        """The window's loss: this rank's so far, and all ranks' once it has closed."""
        return self._window.loss()

    @property
    def window_weight(self) -> float:
        """The window's weight: this rank's so far, and all ranks' once it has closed."""
        return self._window.weight

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm before clipping, if `step` has clipped on this micro-batch."""
        return self._window.grad_norm if self._window.closed_on is self._slot else None

    @property
    def is_filler(self) -> bool:
        """Whether this rank has run out of data, and replays a batch at weight 0."""
        return self._slot.filler

    def __repr__(self) -> str:
        if not hasattr(self, "_slot"):
            return "MicroBatch(not entered)"
        return (
            f"MicroBatch(micro_step={self._slot.micro_step}, sync_gradients={self.sync_gradients}, "
            f"window_weight={self.window_weight:g}, updated={self.updated})"
        )


def _frozen(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(value) if isinstance(value, list) else value for value in arguments)
