"""The arithmetic of one model's window.

Between micro-batches `.grad` holds `scale / divisor * sum(weight * gradient)`. The divisor starts
as a guess of the window's weight, and is made the true one just before the closing backward.
When the guess was right, as it is for equal batches, `.grad` is never rescaled.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from . import _private
from ._errors import AccumulationError
from ._model import HALVES, Model
from ._parallel import local, whole
from ._passes import SAME_PLACE, SAME_STEPS
from ._position import Slot
from ._ranks import Occasion, Ranks

# Under a scaler the guess is this much too large, so that a light batch early in a heavy window
# does not overflow fp16. It takes 5 bits from the other end of the range.
_HEADROOM = 32
_SLACK = 8  # how far the weight may outgrow the guess before it is replaced


class Options(NamedTuple):
    scaler: GradScaler | None
    sync_every_batch: bool | None
    sum_dtype: torch.dtype | None


class Window:
    # Defaults stand on the class, so that a window pays only for what differs.
    weight = 0.0  # this rank's, and all ranks' once closed
    reduction: str | None = None  # these two are set by the first batch that weighs anything
    given: bool | None = None
    begun = False  # micro.backward has been called
    void = False  # its gradients cannot be trusted, so it makes no update
    closed = False
    closed_on: Slot | None = None
    updated = False
    grad_norm: Tensor | None = None
    scale = 1.0
    _divisor = 0.0  # 0: `.grad` holds nothing yet
    _batches = 0
    _kind: tuple[torch.dtype, torch.device | str] = torch.float32, "cpu"  # of the losses
    _loss: Tensor | float = 0.0  # this rank's sum of weight * loss
    _global: tuple[float, float] | None = None  # all ranks' such sum, and this rank's weight
    _factor = 0.0
    _seed: Tensor | None = None

    def __init__(self, model: Model, options: Options, serial: int) -> None:
        self.model = model
        self.options = options
        scaler = options.scaler
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._headroom = 1 if self.scaler is None else _HEADROOM
        self.serial = serial  # which of the loader's models this is; the same on every rank
        self.stepped: set[int] = set()  # ids of the optimizers that are done with it
        self.overflow: dict[int, list[Tensor]] = {}  # the scaler's flags, by unscaled optimizer
        self._sums: dict[Tensor, Tensor] = {}
        # Where fp16 is involved the guess must be near the truth; elsewhere any will do.
        self.narrow = self.scaler is not None

    @property
    def open(self) -> bool:
        return self.begun and not self.closed

    def loss(self) -> Tensor:
        total = self._loss if self._global is None else self._global[0]
        divisor = self.weight if self.reduction == "mean" and self.weight else 1
        return torch.as_tensor(total / divisor, dtype=self._kind[0], device=self._kind[1])

    def add(self, weight: float, reduction: str, given: bool) -> None:
        """Count one more micro-batch."""
        if weight:
            self.weight += weight
            self._batches += 1
            self.reduction, self.given = reduction, given

    def backward(
        self,
        loss: Tensor,
        weight: float,
        slot: Slot,
        shared: bool,
        retain_graph: bool,
        inputs: tuple[Tensor, ...],
    ) -> None:
        """Add one loss of a batch that `add` has counted. `shared`: this backward may sync."""
        if loss.dtype in HALVES:
            loss = loss.float()  # a scale of 65536 is no fp16 number
        if self._batches <= bool(weight):  # until one weighs something, a loss may be a stand-in
            self._kind = loss.dtype, loss.device
        if not self.begun:
            self.begun = True
            if self.scaler is not None:
                self.scaler.scale(loss.detach())  # a scaler sets itself up at its first scale()
                self.scale = self.scaler.get_scale()
            elif self.model.ranks is not None:
                self.narrow = self.model.computes_in_fp16(loss)
        if inputs and self.model.wrappers:
            inputs = self.model.in_graph(inputs)
        share = weight if self.reduction == "mean" else 1.0
        if weight:
            # On the host a Python float is cheapest; on a device the sum must stay there.
            on_host = type(loss) is Tensor and loss.is_cpu
            term: Any = loss.tolist() if on_host else whole(loss.detach())
            self._loss += term * share
        if slot.closing:
            self.close(slot)
            self._pour_before_sync()
        elif self.model.ranks is not None:
            self._agree_on_divisor(self.model.ranks, slot, shared)
        elif self.weight * self._headroom > self._divisor * _SLACK:
            self._set_divisor(self._guess(slot))

        if weight and not self.void:
            factor = self.scale * share / self._divisor
            seed = self._seed
            if seed is None or factor != self._factor or seed.dtype is not loss.dtype:
                # Seeding is cheaper than multiplying the loss, which adds to the graph.
                seed = self._seed = torch.full_like(loss, factor)
                self._factor = factor
            _private.backward(loss, seed, retain_graph, inputs)
        elif self.model.wrappers:  # the other ranks wait for this backward's collectives
            with self.model.muted():
                _private.backward(loss, torch.ones_like(loss), retain_graph, inputs)

        if slot.closing:
            self.finish_sums()
        elif self.options.sum_dtype is not None:
            self._spill(self.options.sum_dtype)

    def _guess(self, slot: Slot) -> float:
        """The divisor for a batch in mid-window, from this rank's weights so far."""
        if self.reduction != "mean":
            return 1.0 if self.reduction else self._divisor
        batches: float = self._batches + slot.remaining
        if self.options.sum_dtype is not None:
            batches = _power_of_two(batches)  # a bf16 loss would round any other factor
        wanted = self.weight / self._batches * batches * self._headroom
        if not self._divisor:
            return wanted
        if self.weight * self._headroom > self._divisor * _SLACK:
            return self._divisor * _power_of_two(wanted / self._divisor)  # so nothing is rounded
        return self._divisor

    def _agree_on_divisor(self, ranks: Ranks, slot: Slot, shared: bool) -> None:
        """Gradients that are averaged over ranks must have been divided alike."""
        if not self.narrow:
            self._divisor = 1.0
        elif shared:
            self._set_divisor(max(ranks.gather(Occasion.IN_MID_WINDOW, [self._guess(slot)])[0]))
        else:
            self._set_divisor(self._guess(slot))

    def close(self, slot: Slot) -> None:
        """Total the weights, and put what has been gathered on its final scale."""
        ranks, replicas = self.model.ranks, 1
        if ranks is not None:
            local_weight = self.weight if self._global is None else self._global[1]
            mode = 0 if self.given is None else 1 if self.reduction == "sum" else 2 + self.given
            report = Report(slot, self.serial, False, self.void, mode, local_weight)
            global_weight, global_loss, self.void, mode = meet(ranks, report, self._loss)
            self.weight, self._global = global_weight, (global_loss, local_weight)
            self.reduction = "sum" if mode == 1 else "mean"
            replicas = ranks.size  # the wrappers average over them
        self.closed, self.closed_on = True, slot
        if self.weight:
            scale = self.scale if self.scaler is None else self.scaler.get_scale()
            self._set_divisor((self.weight if self.reduction == "mean" else 1) / replicas, scale)

    def _set_divisor(self, divisor: float, scale: float | None = None) -> None:
        if self._divisor and (divisor != self._divisor or scale not in (None, self.scale)):
            factor = self._divisor / divisor
            if scale is not None and scale != self.scale:  # another loader shares the scaler
                factor *= scale / self.scale
            rescale([*self.model.grads(), *self._sums.values()], factor)
        self._divisor = divisor
        if scale is not None:
            self.scale = scale

    def _spill(self, dtype: torch.dtype) -> None:
        """Move half-precision gradients into sums of `dtype`."""
        for param in self.model.params:
            if (grad := param.grad) is not None and grad.dtype in HALVES:
                total = self._sums.get(param)
                self._sums[param] = grad.to(dtype) if total is None else total.add_(grad)
                param.grad = None

    def _pour(self) -> None:
        while self._sums:
            param, total = self._sums.popitem()
            param.grad = (total if param.grad is None else total.add_(param.grad)).to(param.dtype)

    def _pour_before_sync(self) -> None:
        # DDP can average only what is in `.grad`, at the price of a second rounding.
        if self._sums and not self.options.sync_every_batch:
            if any(wrapper.reduces_whole_sum for wrapper in self.model.wrappers):
                self._pour()

    def finish_sums(self) -> None:
        """Leave the closed window's gradient in `.grad`, or nothing if it makes no update."""
        self._pour()
        if self.void or not self.weight:
            self.model.drop_grads()

    def discard(self) -> None:
        """End the window without an update."""
        self.void = self.closed = True
        self._sums.clear()
        self.model.drop_grads()


def rescale(grads: list[Tensor], factor: float | Tensor) -> None:
    with torch.no_grad():
        _private.multiply([g if type(g) is Tensor else local(g) for g in grads], factor)


def _power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))


class Report(NamedTuple):
    """What a rank says at a window's end, whether or not it ran the closing backward."""

    slot: Slot
    serial: int
    missed: bool
    void: bool
    mode: int  # 0: nothing weighed; 1: sums; 2: means over samples; 3: means over given weights
    weight: float


def meet(ranks: Ranks, report: Report, loss: Tensor | float) -> tuple[float, float, bool, int]:
    """The window's one collective. Returns the total weight and loss, voidness and the mode."""
    slot = report.slot
    steps, indices, serials, missed, void, modes, weights, losses, *_ = ranks.gather(
        Occasion.CLOSING_A_WINDOW, [slot.steps, slot.index, *report[1:], loss]
    )
    ranks.agree(steps, "steps", SAME_STEPS)
    if any(missed) and not all(missed):
        absent = [rank for rank, flag in zip(ranks.members, missed, strict=True) if flag]
        raise AccumulationError(
            f"Rank {', '.join(map(str, absent))} skipped the backward that closes this window, so "
            "the ranks' gradients cannot be averaged. To skip a batch on one rank, run its block "
            "and call micro.backward(loss, weight=0)."
        )
    ranks.agree(indices, "the batch that closes this window", SAME_PLACE)
    ranks.agree(serials, "which model's window this is", "Enter the same blocks on every rank.")
    if len(set(modes) - {0}) > 1:
        raise AccumulationError(
            "The ranks weigh their losses differently, so their gradients would not add up to one "
            "batch. Pass weight= on all ranks or none, and the same reduction= on each."
        )
    return math.fsum(weights), sum(losses), any(void), int(max(modes))
