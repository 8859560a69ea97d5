"""The weight of a loss that came with none, and the losses that no weight makes exact."""

from typing import Any

import torch
from torch import Tensor

from ._denominators import Over, Part, Reader, divides_a_mean_by, has_bare_mean, is_plain_mean
from ._errors import AccumulationError
from ._graph import compares_samples
from ._guards.advice import Advice
from ._passes import Turn
from ._tally import Reading, Refusal, as_count
from ._window import Term, Window


def weigh(term: Term, turn: Turn, window: Window, advice: Advice) -> None:
    """Give `term` its reading and, unless it shares an earlier loss's, its weight."""
    history, samples, node = window.model.history, term.samples, term.loss.grad_fn
    if term.reduction == "sum":
        advice.needs_labels = False
        if turn.counts is not None and history.is_new:
            _check_summed_loss(term, turn, window)
        return
    # In a window of one batch on one process, any weight gives the same update.
    is_alone = term.closing and not turn.micro_step and window.batches <= (not term.is_first)
    is_split = not is_alone or window.model.replicas.ranks is not None
    is_first_ever = is_split and not history.has_had_a_reading
    if term.is_first and not (is_first_ever or term.metrics) and is_plain_mean(node, samples):
        term.reading, advice.needs_labels = Reading(samples, Over.ROWS, [samples]), False
        return
    reader = Reader(samples, is_first_ever)
    parts = [] if node is None else reader.terms((node, term.loss.output_nr))

    if is_first_ever and term.is_called_a_mean and all(over is Over.SUM for over, _ in parts):
        # Its divisor then counts, as it will in every later batch.
        parts = [] if node is None else Reader(samples, False).terms((node, term.loss.output_nr))
    if term.gathered_rows:  # a term of all the rows need not be a mean
        parts = [part for part in parts if part[0] <= Over.UNREAD] or parts
    if len(parts) == 1 and parts[0][0] <= Over.SAMPLES:
        over, weight = parts[0]
        reading = Reading(samples, over, [weight])
    else:
        reading = _combine(parts, term, advice, is_split)
    if is_first_ever and node is not None:
        reading.refusal = max(reading.refusal, _judge_first_loss(term, turn, parts))
    advice.needs_labels = reading.over is Over.UNREAD
    if advice.needs_labels and is_split and _has_ragged_labels(turn, window):
        reading.refusal = max(reading.refusal, Refusal.UNREADABLE)
    if not samples and is_split and (reading.over is not Over.COUNT or term.has_bare_metric()):
        raise AccumulationError(
            f"The samples in this batch cannot be counted: {turn.samples}. A wrong count would "
            "weight the batch wrongly. Pass what the loss was averaged over: "
            "micro.backward(loss, weight=n)."
        )
    # Other ranks must raise too, and a further loss may yet explain a division.
    if reading.refusal not in (Refusal.NONE, Refusal.DIVIDED_BY_STEPS):
        if is_split and window.model.replicas.ranks is None:
            window.refuse(Refusal(reading.refusal))
    history.has_had_a_reading |= is_first_ever and not reading.refusal

    is_plain = reading.over is not Over.COUNT and reading.counts == [samples] and term.is_first
    if not is_plain or reading.refusal or reading.over is None or not samples:
        reading.is_rounded = reader.has_seen_halves
        _complete(reading, term, window)
    reading.has_bare_metric = bool(term.metrics) and term.has_bare_metric()
    term.reading = reading


def _combine(parts: list[Part], term: Term, advice: Advice, is_split: bool) -> Reading:
    """The reading of a loss that is not simply one mean."""
    samples, kinds = term.samples, {over for over, _ in parts}
    # A term over nothing goes last, so that the batch's other terms are still trained.
    means = sorted(
        (part for part in parts if part[0] <= Over.UNREAD),
        key=lambda part: (not isinstance(part[1], Tensor) and not part[1], part[0]),
    )
    if not means:
        is_refused = Over.SUM in kinds and not term.is_called_a_mean
        over = Over.SAMPLES if parts else None
        return Reading(samples, over, [samples], refusal=Refusal.SUM * is_refused)
    if is_split and max(kinds) > Over.SUM:
        advice.warn_of_batch_statistic()
    refusal = Refusal.SUM_BESIDE_MEAN * (Over.SUM in kinds)
    over = Over.UNREAD if Over.UNREAD in kinds and means[0][0] > Over.COUNT else means[0][0]
    return Reading(samples, over, [count for _, count in means], refusal=refusal)


def _complete(reading: Reading, term: Term, window: Window) -> None:
    window.tally.is_plain = False
    reading.counts = [as_count(count, term.loss) for count in reading.counts]
    if term.is_first:
        weight = reading.counts[0]
        if not term.samples and reading.over is not Over.COUNT:
            weight = reading.counts[0] = 1.0
        term.weight = weight
    else:
        latest = window.tally.readings[-1]
        if latest.refusal == Refusal.DIVIDED_BY_STEPS:  # as in a GAN's (real + fake) / 2
            latest.refusal = Refusal.NONE
        reading.number = latest.number + 1
        reading.counts = [term.weight, *reading.counts] if reading.over is not None else [0.0]


def _judge_first_loss(term: Term, turn: Turn, parts: list[Part]) -> Refusal:
    """These signs can also come about by chance, which must not stop a run that is under way."""
    edge = term.loss.grad_fn, term.loss.output_nr
    if turn.closing and not (turn.micro_step or term.is_unprobed):
        return Refusal.NONE
    if parts and all(over is Over.TOTALS for over, _ in parts):
        return Refusal.NO_MEAN
    if compares_samples(edge, (term.samples, term.gathered_rows)):
        return Refusal.NO_MEAN
    if term.is_first and not turn.closing and divides_a_mean_by(edge, turn.steps):
        return Refusal.DIVIDED_BY_STEPS
    return Refusal.NONE


def _check_summed_loss(term: Term, turn: Turn, window: Window) -> None:
    """Under `totals=`, a loss with reduction="sum" has been divided by a total."""
    is_split = turn.micro_step or not term.closing or window.model.replicas.ranks is not None
    if is_split and term.loss.grad_fn and has_bare_mean((term.loss.grad_fn, term.loss.output_nr)):
        window.refuse(Refusal.MEAN_AS_SUM)


def _has_ragged_labels(turn: Turn, window: Window) -> bool:
    """Whether labels of -100 have left this model's samples with unequal numbers of others."""
    history = window.model.history
    for array in turn.contents or ():
        if _may_be_labels(array) and (history.is_new or getattr(array, "is_cpu", True)):
            scored = (array != -100).reshape(len(array), -1)
            if min(counts := scored.sum(1).tolist()) < scored.shape[1]:
                history.scored_labels.update(counts)
    return len(history.scored_labels) > 1


def _may_be_labels(array: Any) -> bool:
    if not isinstance(array, Tensor):
        is_integer = getattr(getattr(array, "dtype", None), "kind", "") == "i"
        return is_integer and array.ndim > 0 and array.size > 0
    is_dense = array.layout is torch.strided and not (array.is_nested or array.is_meta)
    is_integer = array.dtype in (torch.int64, torch.int32, torch.int16)
    return is_dense and is_integer and array.ndim > 0 and array.numel() > 0
