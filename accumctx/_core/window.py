"""The arithmetic of one update.

Between micro-batches `.grad` holds `scale / divisor * sum(weight * gradient)`. The divisor starts
as a guess of the window's weight, and is made the true one just before the closing backward.
When the guess was right, as it is for equal batches, `.grad` is never rescaled.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._distributed.totals import Totals, Weighing
from .._errors import AccumulationError
from .._torch import HALVES, rescale, version, whole
from .counts import WindowCounts
from .metrics import Metric, Metrics
from .model import Model
from .progress import Turn

# Under a scaler the guess is this much too large, so that a light batch early in a heavy window
# does not overflow fp16. It takes 5 bits from the other end of the range.
_HEADROOM = 32
_SLACK = 8  # how far the weight may outgrow the guess before it is replaced


class WindowPhase(enum.Enum):
    """EMPTY -> OPEN -> READY -> STEPPED. A dead backward or a fault: SPOILED -> DROPPED."""

    EMPTY = enum.auto()
    OPEN = enum.auto()  # gathering gradients
    SPOILED = enum.auto()  # they cannot be trusted, and the rest of its batches add nothing
    READY = enum.auto()  # closed: `.grad` is the window's gradient, or None if it weighs 0
    STEPPED = enum.auto()  # some optimizer is done with it
    DROPPED = enum.auto()  # closed, and makes no update


EMPTY, OPEN, SPOILED, READY, STEPPED, DROPPED = WindowPhase
GATHERING = (OPEN, SPOILED)
CLOSED = (READY, STEPPED, DROPPED)
UNUSABLE = (SPOILED, DROPPED)


class Options(NamedTuple):
    """The keyword arguments of `accumulate`, which hold for a whole window."""

    scaler: GradScaler | None = None
    sync_every_batch: bool | None = None
    sum_dtype: torch.dtype | None = None


@dataclass(slots=True)  # not frozen, which would triple the cost of making one on every batch
class Term:
    """One checked loss, of a micro-batch or of a chunk, and its place in the window."""

    loss: Tensor
    weight: float
    reduction: str
    weight_is_given: bool
    closing: bool
    batches_to_come: int  # or chunks: how many more the window is expected to get
    may_reduce: bool  # the ranks may average its backward
    is_first: bool = True  # on its samples: further losses share its weight, and add none
    retain_graph: bool = False
    inputs: tuple[Tensor, ...] = ()
    metrics: dict[str, Metric] | None = None
    is_padding: bool = False  # it stands for no samples, and only keeps the ranks in step


class Window:
    """What one model has gathered for one update, and the scale that its gradients are on."""

    # Defaults stand on the class, so that a window pays only for what differs.
    closed_on: Turn | None = None
    updated = False
    grad_norm: Tensor | None = None
    scale = 1.0  # the scaler's
    _scale_read: tuple[object, float] = None, 1.0  # the scale tensor's write count, and its value
    _loss_kind: tuple[torch.dtype, torch.device | str] = torch.float32, "cpu"

    def __init__(self, model: Model, options: Options) -> None:
        self.options = options
        scaler = options.scaler
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        # Where fp16 is involved the guess must be near the truth; elsewhere any will do.
        self.uses_fp16 = self.scaler is not None
        self.stepped_by: set[int] = set()  # the ids of the optimizers that are done with it
        self.overflow: dict[int, list[Tensor]] = {}  # the scaler's flags, by unscaled optimizer
        self._model = model
        self._headroom = 1 if self.scaler is None else _HEADROOM
        self._empty()

    def _empty(self) -> None:
        self.phase = EMPTY
        self.begun = False  # it has had a backward; a step alone can close one that has not
        self.local_weight = 0.0
        self.global_totals: Totals | None = None  # all ranks', once it has closed
        self.reduction: str | None = None  # these two are set by the first batch with a weight
        self.weights_are_given: bool | None = None
        self._local_loss: Tensor | float = 0.0
        self._batches = 0  # that weigh anything
        self._divisor = 0.0  # 0: `.grad` holds nothing yet
        self._metrics: Metrics | None = None
        self._places_weighed: dict[int, bool] = {}  # under totals: did all of each batch weigh?
        self._fp32_sums: dict[Tensor, Tensor] = {}
        self._sums_are_averaged = bool(self.options.sync_every_batch)

    # Count

    def count(self, term: Term, turn: Turn) -> None:
        """Add a term's weight, loss and metrics to this rank's totals."""
        loss, weight = term.loss, term.weight
        if not self._batches:  # until one weighs something, a loss may be a mere stand-in
            self._loss_kind = loss.dtype, loss.device
        if not self.begun:
            self._begin(loss)
        if term.metrics:
            self._metrics = self._metrics or Metrics()
            self._metrics.add(term.metrics, weight)
        if turn.counts is not None and not term.is_padding:
            so_far = self._places_weighed.get(turn.slot.place, True)
            self._places_weighed[turn.slot.place] = so_far and weight > 0
        if not weight:
            return
        if term.is_first:
            self.local_weight += weight
            self._batches += 1
            self.reduction, self.weights_are_given = term.reduction, term.weight_is_given
        # On the host a Python float is cheapest; on a device the sum must stay there.
        value: Any = loss.tolist() if type(loss) is Tensor and loss.is_cpu else whole(loss.detach())
        self._local_loss += value * (weight if self.reduction == "mean" else 1.0)

    def _begin(self, loss: Tensor) -> None:
        self.begun = True
        if self.phase is EMPTY:
            self.phase = OPEN
        if self.scaler is not None:
            self.scaler.scale(loss.detach())  # a scaler sets itself up at its first scale()
            self.scale = self.scale_now()
        elif self._model.replicas.ranks is not None:
            self.uses_fp16 = self._model.computes_in_fp16(loss)

    def scale_now(self) -> float:
        """The scaler's scale. Reading it makes the host wait, so only once for each value."""
        scaler: Any = self.scaler
        tensor = scaler._scale
        writes = id(tensor), version(tensor)
        if writes != self._scale_read[0] or tensor.is_inference():
            self._scale_read = writes, scaler.get_scale()
        return self._scale_read[1]

    def local_totals(self, counts: WindowCounts | None = None) -> Totals:
        if self.reduction is None:
            weighing = Weighing.UNDECIDED
        elif self.reduction == "sum":
            weighing = Weighing.SUMS
        elif self.weights_are_given:
            weighing = Weighing.MEANS_OVER_GIVEN_WEIGHTS
        else:
            weighing = Weighing.MEANS_OVER_SAMPLES
        spoiled = self.phase in UNUSABLE
        left_out = counts is not None and not all(map(self._places_weighed.get, counts.places))
        metrics = None if self._metrics is None else self._metrics.sums
        return Totals(spoiled, weighing, self.local_weight, self._local_loss, left_out, metrics)

    @property
    def weight(self) -> float:
        """This rank's so far, and all ranks' once it has closed."""
        return self.local_weight if self.global_totals is None else self.global_totals.weight

    def loss(self) -> Tensor:
        """This rank's so far, and all ranks' once it has closed."""
        totals = self.global_totals or self.local_totals()
        loss = totals.loss / (_true_divisor(totals) or 1)
        dtype, device = self._loss_kind
        if isinstance(loss, Tensor):
            return loss.to(device, dtype)
        return torch.full((), loss, dtype=dtype, device=device)  # a copy would make the host wait

    def metrics(self) -> dict[str, Tensor]:
        """This rank's so far, and all ranks' once it has closed."""
        sums = None if self.global_totals is None else self.global_totals.metrics
        return (self._metrics or Metrics()).means(sums)

    # Divide

    def guess_divisor(self, batches_to_come: int, may_reduce: bool) -> None:
        """Choose the divisor in mid-window. `may_reduce`: the ranks may average this backward."""
        replicas = self._model.replicas
        if replicas.ranks is None:
            if self.local_weight * self._headroom > self._divisor * _SLACK:
                self._set_divisor(self._guess(batches_to_come), self.scale)
        elif not self.uses_fp16:
            self._divisor = 1.0  # the same on every rank, so that a stray reduction is harmless
        else:
            guess = self._guess(batches_to_come)
            self._set_divisor(replicas.largest(guess) if may_reduce else guess, self.scale)

    def _guess(self, batches_to_come: int) -> float:
        if self.reduction != "mean":
            return 1.0 if self.reduction else self._divisor
        batches: float = self._batches + batches_to_come
        if self.options.sum_dtype is not None:
            batches = _power_of_two(batches)  # a bf16 loss would round any other factor
        wanted = self.local_weight / self._batches * batches * self._headroom
        if not self._divisor:
            return wanted
        if self.local_weight * self._headroom > self._divisor * _SLACK:
            return self._divisor * _power_of_two(wanted / self._divisor)  # so nothing is rounded
        return self._divisor

    def close(self, totals: Totals, turn: Turn) -> None:
        """Put what has been gathered on its final scale, given the totals of all ranks."""
        if totals.left_out and not totals.spoiled:
            raise AccumulationError(
                "Something that totals= had counted was left out of this window, by `continue` or "
                "by a weight of 0, so the rest was divided by too large a total, and the window "
                "makes no update. Give the backward every batch that has a number other than 0, "
                "and filter samples before wrap() sees them."
            )
        self.global_totals, self.closed_on = totals, turn
        if totals.spoiled:
            self.phase = DROPPED
        elif self.phase is not STEPPED:
            self.phase = READY
        replicas = self._model.replicas
        if totals.weight:
            scale = self.scale if self.scaler is None else self.scale_now()
            # The wrappers will divide by the number of ranks themselves.
            self._set_divisor(_true_divisor(totals) / replicas.size, scale)
        # DDP can average only what is in `.grad`, at the price of a second rounding.
        if self._fp32_sums and not self._sums_are_averaged and replicas.reduces_whole_sum():
            self._move_to_grad()

    def _set_divisor(self, divisor: float, scale: float) -> None:
        if self._divisor and (divisor != self._divisor or scale != self.scale):
            factor = self._divisor / divisor
            if scale != self.scale:  # another loader shares the scaler, and has updated it
                factor *= scale / self.scale
            rescale([*self._model.grads(), *self._fp32_sums.values()], factor)
        self._divisor, self.scale = divisor, scale

    def factor(self, term: Term) -> float | None:
        """What the term's gradient is multiplied by; None if it is to add nothing."""
        if not term.weight or self.phase in UNUSABLE:
            return None
        return self.scale * (term.weight if self.reduction == "mean" else 1.0) / self._divisor

    # Sums in fp32

    def move_to_fp32_sums(self, *, averaged: bool) -> None:
        """After a backward in mid-window, under `sum_dtype`. `averaged`: over the ranks."""
        self._sums_are_averaged &= averaged
        for param in self._model.params:
            if (grad := param.grad) is not None and grad.dtype in HALVES:
                total = self._fp32_sums.get(param)
                self._fp32_sums[param] = grad.float() if total is None else total.add_(grad)
                param.grad = None

    def note_chunks(self) -> None:
        """A rank with several chunks keeps sums of its own, so one with a single chunk must too."""
        self._sums_are_averaged = False

    def _move_to_grad(self) -> None:
        while self._fp32_sums:
            param, total = self._fp32_sums.popitem()
            param.grad = (total if param.grad is None else total.add_(param.grad)).to(param.dtype)

    def finish_gradients(self) -> None:
        """Leave the closed window's gradient in `.grad`, or nothing if it makes no update."""
        if self._fp32_sums:
            self._move_to_grad()
        if not self.has_gradient():
            self._model.drop_grads()

    def has_gradient(self) -> bool:
        return self.phase not in UNUSABLE and self.weight > 0

    # Endings

    def note_unscaled(self, optimizer: Optimizer, overflow: list[Tensor]) -> None:
        self.overflow[id(optimizer)] = overflow

    def note_grad_norm(self, norm: Tensor) -> None:
        self.grad_norm = norm

    def note_stepped(self, optimizers: Iterable[Optimizer], *, updated: bool) -> None:
        """These optimizers are done with it. `updated`: accumctx moved the weights."""
        self.stepped_by.update(map(id, optimizers))
        self.updated |= updated
        if self.phase is READY:
            self.phase = STEPPED

    def spoil(self) -> None:
        """Something has gone wrong with its gradients, so no step may use them."""
        if self.phase in CLOSED:
            self.drop()
        elif self.phase is OPEN:
            self.phase = SPOILED

    def note_backward_died(self, turn: Turn) -> None:
        """Some parameters have this batch's gradient and some have not."""
        self.begun, self.phase = True, SPOILED
        if turn.slot.closing:
            self.drop()
            self.closed_on = turn

    def drop(self) -> None:
        """End the window without an update."""
        self.phase = DROPPED
        self._fp32_sums.clear()
        self._model.drop_grads()

    def rewind(self) -> None:
        """Forget all that it has gathered, so that the same batches can be added again."""
        self._model.drop_grads()
        self.closed_on = None
        self._empty()


def _true_divisor(totals: Totals) -> float:
    return 1 if totals.weighing is Weighing.SUMS else totals.weight


def _power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))
