"""The arithmetic of one update.

Between micro-batches `.grad` holds `scale / divisor * sum(weight * gradient)`. The divisor starts
as a guess of the window's weight, and is made the true one just before the closing backward.
When the guess was right, as it is for equal batches, `.grad` is never rescaled.

A weight that was read from a loss on a device stays there until the window closes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from . import _torch
from ._distributed.peers import Lost, Totals, Weighing
from ._errors import AccumulationError
from ._metrics import Metric, Sums, add_to
from ._model import Model
from ._passes import Turn
from ._sums import LONG_WINDOW, OuterSums, fill_premade, own_new_gradients
from ._tally import MESSAGES, Evidence, Reading, Refusal, Tally
from ._torch import Backward
from ._watches import LateBackward, Sizes, Stamps, Untouched, changes, reached, stamp

# Under a scaler the guess is this much too large, so that a light batch early in a heavy window
# does not overflow fp16. It takes 5 bits from the other end of the range.
_HEADROOM = 32
_SLACK = 8  # how far the weight may outgrow the guess before it is replaced


class Options(NamedTuple):
    """The keyword arguments of `accumulate`, which hold for a whole window."""

    scaler: GradScaler | None = None
    sync_every_batch: bool | None = None
    sum_dtype: torch.dtype | None = None


@dataclass(slots=True)  # not frozen, which would triple the cost of making one on every batch
class Term:
    """One checked loss, of a micro-batch or of a chunk, and its place in the window."""

    loss: Tensor
    weight: float | Tensor
    reduction: str
    weight_is_given: bool
    closing: bool
    to_come: int  # batches or chunks that the window is still expected to get
    is_first: bool = True  # on its samples: further losses share its weight, and add none
    retain_graph: bool = False
    inputs: tuple[Tensor, ...] = ()
    metrics: dict[str, Metric] | None = None
    is_padding: bool = False  # it stands for no samples, and only keeps the ranks in step
    hands_on: bool = False  # it weighs nothing, and takes what chunks have weighted to their trunk
    backward: Backward = _torch.backward  # or one that chunks add to
    # For reading the weight from the loss.
    samples: int = 0  # 0 if they cannot be counted
    is_called_a_mean: bool = False  # by `reduction=`
    gathered_rows: int = 0  # of all ranks
    is_unprobed: bool = False  # one of several chunks, of which the probe could say nothing
    reading: Reading | None = None

    def has_bare_metric(self) -> bool:
        return any(m.weight is None and m.kind == "mean" for m in (self.metrics or {}).values())


@dataclass(eq=False, slots=True)
class Window:
    """What one model has gathered for one update, and the scale that its gradients are on.

    It is empty, then gathering, then closed. At any point it may be lost, and then makes no update.
    """

    model: Model
    options: Options
    scaler: GradScaler | None = field(init=False)  # if it is enabled
    scale: float = 1.0  # the scaler's
    begun: bool = False  # it has had a backward; a step alone can close one that has not
    closed_on: Turn | None = None
    lost: Lost = Lost.NO
    owes_error: bool = False  # it is lost, and nothing has said so to the loop
    weight: float = 0.0  # all ranks', once it has closed
    backwards: int = 0
    tally: Tally = field(default_factory=Tally)
    own_metrics: Sums = field(default_factory=dict)
    meters: tuple[object, ...] = ()  # a token from each that has taken it in
    batches: int = 0  # or chunks, that weigh anything
    reduction: str | None = None  # these two are set by the first such batch
    weights_given: bool | None = None
    stamps: Stamps | None = None  # as our latest backward left the gradients
    ends: Sequence[Tensor] = ()  # the first and the last parameter with a gradient
    has_chunks: bool = False
    waiting_leaves: Sequence[Tensor] = ()  # where chunks' backwards stop; rescaled with the rest
    old_flags: Sequence[Tensor] = ()  # the scaler's overflow flags from before this window closed

    # A step writes these.
    stepped_by: frozenset[int] = frozenset()  # the ids of the optimizers that are done with it
    updates: tuple[Any, ...] = ()  # the calls of `micro.step` or a gate that it has had
    overflow: dict[int, list[Tensor]] = field(default_factory=dict)  # by unscaled optimizer
    updated: bool = False
    grad_norm: Tensor | None = None
    was_edited: bool = False  # by the loop, between the closing backward and the step
    had_help: bool = False  # the loop has made a step, or moved a schedule, by itself
    rate: object = None  # the learning rate that our step left
    skip_is_meant: bool = False  # the loop has cleared its gradient in place of a step

    # The guards write these.
    sizes: Sizes | None = None
    size_pairs: tuple[tuple[Tensor, Tensor], ...] = ()  # of `sizes`, yet to be compared
    late_backward: LateBackward | None = None
    suspect: tuple[Tensor, Tensor] | None = None  # a parameter that a step may move, and a copy
    emptied: Sequence[Tensor] = ()  # those of `ends` with no gradient once its batch was left

    _divisor: float = 0.0  # 0: `.grad` holds nothing yet
    _headroom: int = field(init=False)
    _own_weight: float = 0.0  # without what is still on a device
    _is_blind: bool = False  # some of its weight is on a device, or on other ranks
    _own_loss: Tensor | float = 0.0
    _loss_kind: tuple[torch.dtype, torch.device | str] = torch.float32, "cpu"
    _totals: Totals | None = None  # all ranks', once it has closed
    _metric_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    _places_weighed: dict[int, bool] = field(default_factory=dict)  # under totals: all of each?
    _outer: OuterSums | None = None
    _unreached: list[Tensor] | None = None  # the trained parameters that have no gradient as yet
    _scale_read: tuple[object, float] = None, 1.0  # the scale tensor's write count, and its value
    _weights: Sequence[tuple[Tensor, int]] = ()  # some parameters, and their write counts
    _untouched: Untouched | None = None  # from when its pass was left

    def __post_init__(self) -> None:
        scaler = self.options.scaler
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._headroom = 1 if self.scaler is None else _HEADROOM

    # Adding a loss

    def add(self, term: Term, turn: Turn) -> None:
        """Count, total over the ranks, divide, backward, stamp."""
        model, loss, weight, closing = self.model, term.loss, term.weight, term.closing
        replicas = model.replicas
        self._count(term, turn)
        self._is_blind |= replicas.ranks is not None
        if self._is_blind and not model.history.blind_divisor:
            if replicas.ranks is not None or not closing:
                self._choose_first_divisor(term)
        if closing:
            self.close(turn)
        elif self._is_blind:
            self._divisor = self._divisor or model.history.blind_divisor * self._headroom
        elif self._own_weight * self._headroom > self._divisor * _SLACK:
            self._set_divisor(self._guess(term.to_come), self.scale)

        # Seeding is cheaper than multiplying the loss, which adds to the graph.
        seed = None
        if not isinstance(weight, (float, int)):
            if not self.lost and self._divisor:
                seed = loss.new_full((), self.scale / self._divisor) * weight
        elif weight and not self.lost:
            share = weight if self.reduction == "mean" else 1.0
            seed = model.seeds.like(loss, self.scale * share / self._divisor)
        elif term.hands_on and not self.lost:
            seed = torch.ones_like(loss)
            self.give_back_sums(replicas.fsdp.leaves() if replicas.fsdp else ())  # for it to reduce
        self.stamps = self._untouched = None  # they hold gradients that autograd may replace
        if replicas.adapters:
            leaves = [*model.params, *self.waiting_leaves]
            replicas.backward(
                term.backward, loss, seed, term.retain_graph, term.inputs, leaves, closing
            )
        elif seed is not None:
            term.backward(loss, seed, term.retain_graph, term.inputs)

        self.backwards += 1
        if closing:
            self.finish_gradients()
        elif self._unreached != [] or self.options.sum_dtype or self.backwards >= LONG_WINDOW:
            self._keep_gradients_safe()
        if replicas.adapters:
            replicas.after_backward(closing)
        self.take_stamps()

    def _count(self, term: Term, turn: Turn) -> None:
        loss, weight = term.loss, term.weight
        if not self.batches:  # until one weighs something, a loss may be a mere stand-in
            self._loss_kind = loss.dtype, loss.device
        if not self.begun:
            self.begun = True
            if self.scaler is not None:
                self.scaler.scale(loss.detach())  # a scaler sets itself up at its first scale()
                self.scale = self.scale_now()
        if term.reading is not None:
            self.tally.readings.append(term.reading)
        if term.metrics:
            by_samples = term.reading is not None and term.reduction == "mean"
            default = (weight > 0) * (term.samples or 1) if by_samples else weight
            add_to(self.own_metrics, {name: m.as_sum(default) for name, m in term.metrics.items()})
            self._metric_dtypes |= {name: metric.dtype for name, metric in term.metrics.items()}
        may_weigh = not isinstance(weight, (float, int)) or bool(weight)
        if turn.counts is not None and not term.is_padding:
            so_far = self._places_weighed.get(turn.place, True)
            self._places_weighed[turn.place] = so_far and may_weigh
        if not may_weigh:
            return
        if term.is_first:
            self.batches += 1
            self.reduction, self.weights_given = term.reduction, term.weight_is_given
        # On the host a Python float is cheapest; on a device the sum must stay there.
        is_on_host = type(loss) is Tensor and loss.is_cpu
        value: Any = loss.tolist() if is_on_host else _torch.whole(loss.detach())
        if isinstance(weight, (float, int)):
            self._own_weight += weight if term.is_first else 0.0
            self._own_loss += value * (weight if self.reduction == "mean" else 1.0)
        else:
            self._own_loss += torch.where(weight > 0, value * weight, 0)
            self._is_blind = True

    def _keep_gradients_safe(self) -> None:
        """In mid-window: from being overwritten, and from rounding later ones away."""
        model, dtype = self.model, self.options.sum_dtype
        unreached = model.trained() if self._unreached is None else self._unreached
        self._unreached = own_new_gradients(unreached, model.premade)
        if dtype is not None or self.backwards >= LONG_WINDOW:
            self._outer = outer = self._outer or OuterSums()
            is_due = dtype is not None or outer.is_due(self.backwards)
            if is_due and outer.take(model.holders(), dtype):
                self._unreached, self.ends = None, ()

    def note_replay(self) -> None:
        """A chunk of `forward_in_chunks` has had its backward, inside that of a loss."""
        self.backwards += 1
        self._keep_gradients_safe()

    def give_back_sums(self, params: Iterable[Tensor] | None = None) -> None:
        """Put what has been summed outside `.grad` back there, for these or for all."""
        if self._outer is not None:
            self._outer.give_back(params)

    def refuse(self, refusal: Refusal) -> None:
        """Raise now or, where other ranks must raise too, as the window closes."""
        if self.model.replicas.ranks is None:
            raise AccumulationError(MESSAGES[refusal])
        self.tally.refusal = max(self.tally.refusal, refusal)

    def take_stamps(self) -> None:
        """Note the gradients and the weights, so that the guards can tell what the loop does."""
        model = self.model
        self.stamps = stamp(model.holders() if model.replicas.adapters else model.params)
        if not self.ends or self.closed_on is not None:
            made = reached(self.stamps)
            self.ends = made[:1] + made[1:][-1:]
            # Under FSDP and `sum_dtype` the parameters themselves may have no gradient as yet.
            is_plain = made and not model.replicas.adapters
            weights = self.ends if is_plain else model.trained()
            self._weights = list(zip(weights, map(_torch.write_count_of, weights), strict=True))

    # The divisor

    def _guess(self, to_come: int) -> float:
        if self.reduction != "mean":
            return 1.0
        batches: float = self.batches + to_come
        if self.options.sum_dtype is not None:
            batches = _power_of_two(batches)  # a bf16 loss would round any other factor
        wanted = self._own_weight / self.batches * batches * self._headroom
        if not self._divisor:
            return wanted
        return self._divisor * _power_of_two(wanted / self._divisor)  # so nothing is rounded

    def _choose_first_divisor(self, term: Term) -> None:
        """A blind window goes by the last one's weight, which all ranks know alike.

        They must divide alike, as a backward may cross them, or be averaged over them. The first
        window has to ask, but only fp16's narrow range is worth that: elsewhere any number will do.
        """
        model, divisor = self.model, 1.0
        dtypes = {param.dtype for param in model.trained()}
        if self.scaler or torch.float16 in dtypes | _torch.dtypes_in(term.loss):
            self._read_devices()
            own = self._own_weight * (term.to_come + 1) if self.reduction == "mean" else 0.0
            divisor = model.replicas.largest(own) or 1.0
        model.history.blind_divisor = _power_of_two(divisor)

    def _read_devices(self) -> None:
        if not self.tally.is_plain:
            self._own_weight += self.tally.read_devices()

    def close(self, turn: Turn) -> None:
        """Put what has been gathered on its final scale, which takes the totals of all ranks."""
        model = self.model
        replicas, history = model.replicas, model.history
        self._read_devices()
        totals = self._own_totals(turn)
        if replicas.ranks is not None or not self.tally.is_plain:
            totals = totals._replace(evidence=self.tally.evidence())
        self.closed_on = turn
        if self.scaler is not None:
            self.old_flags = _torch.overflow_flags(self.scaler)
        if replicas.ranks is not None:
            totals = model.peers.close_window(totals, turn.steps, turn.place, model.serial)
            self.owes_error |= bool(totals.lost) and not self.lost
            self.lost = totals.lost
        if totals.left_out and not totals.lost:
            raise AccumulationError(
                "Something that totals= had counted was left out of this window, by `continue` or "
                "by a weight of 0, so the rest was divided by too large a total, and the window "
                "makes no update. Give the backward every batch that has a number other than 0, "
                "and filter samples before wrap() sees them."
            )
        self.weight = totals.weight
        if totals.evidence is not None:
            totals = self._judge(totals, totals.evidence)
        self._totals = totals
        if totals.weight:
            scale = self.scale if self.scaler is None else self.scale_now()
            # The wrappers will divide by the number of ranks themselves.
            self._set_divisor(_true_divisor(totals) / replicas.size, scale)
            if self._is_blind:  # a pass's short last window must not set it too low
                following = _power_of_two(self._divisor)
                history.blind_divisor = max(following, history.blind_divisor / 2)
        # DDP can average only what is in `.grad`, at the price of a second rounding.
        if self._outer is not None:
            is_averaged = self.options.sync_every_batch and not self.has_chunks
            reduces_whole_sum = (replicas.ddps or replicas.group) and not is_averaged
            if reduces_whole_sum or self.options.sync_every_batch is False:
                self._outer.give_back()

    def _judge(self, totals: Totals, evidence: Evidence) -> Totals:
        """Raise unless the weights that were read are exact, and settle what `x * 0` weighs."""
        is_split = self.batches > 1 or self.model.replicas.ranks is not None
        if is_split and not self.lost and (refusal := evidence.verdict()):
            self.fail(MESSAGES[refusal])
        divisor, self.weight = evidence.weights(totals.weight)
        return totals._replace(weight=divisor)

    def _own_totals(self, turn: Turn | None = None) -> Totals:
        if self.reduction is None:
            weighing = Weighing.UNDECIDED
        elif self.reduction == "sum":
            weighing = Weighing.SUMS
        elif self.weights_given:
            weighing = Weighing.MEANS_OVER_GIVEN_WEIGHTS
        else:
            weighing = Weighing.MEANS_OVER_SAMPLES
        counts = None if turn is None else turn.counts
        left_out = counts is not None and not all(map(self._places_weighed.get, counts.places))
        return Totals(
            self.lost, weighing, self._own_weight, self._own_loss, left_out, self.own_metrics
        )

    def _set_divisor(self, divisor: float, scale: float) -> None:
        if self._divisor and (divisor != self._divisor or scale != self.scale):
            factor = self._divisor / divisor
            if scale != self.scale:  # another loader shares the scaler, and has updated it
                factor *= scale / self.scale
            waiting = [leaf.grad for leaf in self.waiting_leaves if leaf.grad is not None]
            _torch.rescale([*self.model.grads(), *self._outer_sums().values(), *waiting], factor)
        self._divisor, self.scale = divisor, scale

    def scale_now(self) -> float:
        """The scaler's scale. Reading it makes the host wait, so only once for each value."""
        scaler: Any = self.scaler
        tensor = scaler._scale
        writes = id(tensor), _torch.version(tensor)
        if writes != self._scale_read[0] or tensor.is_inference():
            self._scale_read = writes, scaler.get_scale()
        return self._scale_read[1]

    def _outer_sums(self) -> dict[Tensor, Tensor]:
        return {} if self._outer is None else self._outer.sums

    def finish_gradients(self) -> None:
        """Leave the closed window's gradient in `.grad`, or nothing if it makes no update."""
        if self._outer is not None:
            self._outer.give_back()
        if self.lost or not self.weight:
            self.model.drop_grads()
        if self.model.premade:
            fill_premade(self.model.premade)

    # What it holds

    def loss(self) -> Tensor:
        """This rank's so far, and all ranks' once it has closed."""
        totals = self._totals or self._own_totals()
        loss: Any
        divisor: Any = _true_divisor(totals)
        if self._totals is None and (on_device := self.tally.weights_on_device()):
            divisor = sum(on_device, divisor)
            loss = torch.where(divisor > 0, totals.loss / divisor, 0)
        else:
            loss = totals.loss / (divisor or 1)
        dtype, device = self._loss_kind
        if isinstance(loss, Tensor):
            return loss.to(device, dtype)
        return torch.full((), loss, dtype=dtype, device=device)  # a copy would make the host wait

    def weight_so_far(self) -> float:
        """This rank's, and all ranks' once it has closed. It may have to wait for the device."""
        if self._totals is not None:
            return self.weight
        self._read_devices()
        own = self._own_weight
        return own if self.tally.is_plain else self.tally.evidence().weights(own)[1]

    def metric_sums(self) -> Sums:
        """This rank's so far, and all ranks' once it has closed."""
        return (self._totals and self._totals.metrics) or self.own_metrics

    def metrics(self) -> dict[str, Tensor]:
        found = {}
        for name, each in self.metric_sums().items():
            result, dtype = each.result(), self._metric_dtypes.get(name)
            # A tensor is already as wide as its device allows, and MPS has no float64.
            is_widest = isinstance(result, Tensor) and dtype is torch.float64
            found[name] = torch.as_tensor(result, dtype=None if is_widest else dtype)
        return found

    def is_a_sum(self) -> bool:
        return (self._totals or self._own_totals()).weighing is Weighing.SUMS

    def is_gathering(self) -> bool:
        return self.begun and self.closed_on is None

    def has_gradient(self) -> bool:
        return not self.lost and (self.batches if self._totals is None else self.weight) > 0

    def is_unsplit(self) -> bool:
        """Whether it is one batch on one process, so that any gradient is right by itself."""
        return self.batches == 1 and self.closed_on is not None and not self.model.replicas.ranks

    def made_gradients(self) -> set[int]:
        """The ids of the parameters whose `.grad` is a tensor that our latest backward left."""
        return {id(p) for p, grad, _ in self.stamps or () if grad is not None and p.grad is grad}

    def weights_written(self) -> int:
        """How many of a few have been written since it began or closed. Fused steps do not show."""
        return sum(weight._version != count for weight, count in self._weights)

    def was_stepped(self) -> bool:
        """Whether the closed window is in the weights, or an optimizer has turned it down."""
        if self.stepped_by or self.lost or self.model.history.steps_are_reported:
            return bool(self.stepped_by)
        return bool(self.weights_written())  # by a step that fires no hook

    # Between two passes

    def note_pass_left(self) -> None:
        """Start to watch whether the loop throws this open window away, or changes its model."""
        # A loop may clamp a weight on every batch, but one that reloads them writes them all.
        if self.stamps is None or changes(self.stamps) or self._were_all_written():
            return
        trained = self.model.trained()
        # `zero_grad` does not reach outer sums or FSDP's, so these zeros are there to show it.
        for param in trained if self.model.replicas.fsdp else self._outer_sums():
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        self.take_stamps()
        self._untouched = Untouched(trained)

    def can_be_finished(self) -> bool:
        """Whether another pass may go on with this open window."""
        if self.lost or self.stamps is None or changes(self.stamps):
            return False
        if self.model.has_other_parameters():
            return False
        if self._untouched is None:  # its pass's iterator is being kept, or it was thrown away
            return not self._were_all_written()
        return self._untouched.holds()

    def _were_all_written(self) -> bool:
        return self.weights_written() == len(self._weights) > 0

    # Endings

    def retire(self) -> bool:
        """The model's next window is about to start. Returns whether this one is accounted for."""
        history = self.model.history
        history.has_closed = True
        history.is_new = history.is_new and self.is_unsplit()
        if not self.has_gradient():
            return True
        history.edits_gradients = self.was_edited
        history.updates = () if self.was_edited or self.had_help else self.updates
        was_stepped = self.was_stepped()
        history.has_stepped |= was_stepped
        if was_stepped and not history.has_missed_a_step:
            history.gaps = 0
            return True
        return False

    def release(self) -> None:
        """Let go of the gradients, so that `zero_grad` frees them."""
        self.stamps = self.late_backward = self._untouched = None

    def lose(self, why: Lost = Lost.BACKWARD, *, owes_error: bool = False) -> None:
        """Its gradients cannot be trusted. The rest of its batches add nothing."""
        self.owes_error |= owes_error and not self.lost
        self.begun, self.lost = True, self.lost or why
        self._outer = None
        self.release()
        self.model.drop_grads()

    def fail(self, message: str) -> NoReturn:
        """It is lost first, so that a loop which catches the error cannot step on it."""
        self.lose()
        raise AccumulationError(message)

    def rewind(self) -> None:
        """Forget all that it has gathered, so that it can start again."""
        self.model.drop_grads()
        Window.__init__(self, self.model, self.options)


def _true_divisor(totals: Totals) -> float:
    return 1 if totals.weighing is Weighing.SUMS else totals.weight


def _power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))
