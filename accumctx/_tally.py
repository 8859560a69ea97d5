"""What a window's losses were the means of, and whether one weight for each batch is exact."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._denominators import Count, Over
from ._errors import BATCH_NORM_REMEDY


class Refusal(enum.IntEnum):
    """Why no weights give the big batch. It is a number, so that all ranks can raise alike."""

    NONE = 0
    METRIC = enum.auto()
    MIXED_UNITS = enum.auto()
    SEVERAL_DENOMINATORS = enum.auto()
    UNREADABLE = enum.auto()
    DIVIDED_BY_STEPS = enum.auto()
    SUM = enum.auto()
    SUM_BESIDE_MEAN = enum.auto()
    MEAN_AS_SUM = enum.auto()
    NO_MEAN = enum.auto()
    LOSS_OF_LAST_CHUNK = enum.auto()
    CHUNKS_DO_NOT_ADD_UP = enum.auto()
    BATCH_NORM = enum.auto()


_TOTALS = (
    "so no one weight for a batch gives the big batch's gradient. If you compute the terms, count "
    "their denominators with wrap(..., totals=), divide each term's sum by its micro.totals[...], "
    'and pass reduction="sum". If not, pass the main term\'s denominator as weight=, which is '
    "exact for that term only."
)
MESSAGES = {
    Refusal.METRIC: "The loss is not a mean over samples, so a metric with no weight of its own "
    "might be over the samples or over what the loss counts. Give it as (value, weight), such as "
    'metrics={"accuracy": (accuracy, tokens)}.',
    Refusal.MIXED_UNITS: "Some of this window's losses are counted in samples, and others in "
    "tokens or the like, so one kind would outweigh the other. Pass weight= for every batch: what "
    "its loss was averaged over, or 0 to skip it.",
    Refusal.SEVERAL_DENOMINATORS: "The loss's terms have denominators that are out of proportion "
    f"from one batch or rank to the next, {_TOTALS}",
    Refusal.UNREADABLE: "The loss is compiled, fused or checkpointed, so its denominator cannot be "
    "read, and the batch has labels of -100, so it may not be a mean over samples. Pass "
    "micro.backward(loss, weight=(labels != -100).sum()), with labels[:, 1:] if the model shifts "
    "them, as causal language models do. For a mean over samples, pass weight=len(labels).",
    Refusal.DIVIDED_BY_STEPS: "The loss is a mean divided by `steps`, but micro.backward averages "
    "over the window itself, so the update would be `steps` times too small. Remove the division. "
    "If it is meant, pass what the mean was taken over as weight=.",
    Refusal.SUM: "The loss is a sum over its batch, and averaging such losses would not give the "
    'big batch\'s sum. Pass micro.backward(loss, reduction="sum"). If it is a mean after all, pass '
    'reduction="mean" for one over samples, or else what it is over as weight=.',
    Refusal.SUM_BESIDE_MEAN: f"The loss adds a sum over its batch to a mean, {_TOTALS}",
    Refusal.MEAN_AS_SUM: 'The loss is a mean, but came with reduction="sum" under totals=, so it '
    "would count once for each batch. Some models accept num_items_in_batch and return a mean all "
    "the same. Leave out totals= and reduction=, or divide a summed loss by micro.totals[...].",
    Refusal.NO_MEAN: "The loss is no mean over samples: it scores them against each other, or is a "
    "function of the batch's totals, as RMSE is. So smaller batches give another update. Make the "
    "batch the whole window, with steps=1, and get the model's outputs from "
    "micro.forward_in_chunks(). To average each batch's own loss, pass weight= its samples.",
    Refusal.LOSS_OF_LAST_CHUNK: "Part of the loss comes from the last chunk of forward_in_chunks() "
    "alone, as when a layer leaves an auxiliary loss in an attribute. Have the function return "
    "what that term is computed from, with a row for each sample.",
    Refusal.CHUNKS_DO_NOT_ADD_UP: "The losses or weights of two chunks do not add up to those "
    "of both together, so the update would depend on the cut. If the loss compares rows, as a "
    "contrastive one does, get the outputs from micro.forward_in_chunks(). If rows come in pairs, "
    "put each pair in neighbouring rows. The samples must be the first dimension, and the weight "
    "what the mean is over; several denominators need totals=. To accept it, pass exact=False.",
    Refusal.BATCH_NORM: "BatchNorm in training mode has run on a chunk, and normalised it by "
    f"its own statistics. {BATCH_NORM_REMEDY} To accept it, pass exact=False.",
}


class Sign(enum.IntFlag):
    """What some batch of a window has shown."""

    COUNT = enum.auto()
    SAMPLES = enum.auto()
    ROWS_ARE_SAMPLES = enum.auto()
    COUNT_IS_NOT_SAMPLES = enum.auto()
    ROWS_ARE_NOT_SAMPLES = enum.auto()
    BARE_METRIC = enum.auto()
    ROUNDED = enum.auto()  # its counts are in bf16 or fp16


_CLASHES = (
    Sign.SAMPLES | Sign.COUNT_IS_NOT_SAMPLES,
    Sign.SAMPLES | Sign.ROWS_ARE_NOT_SAMPLES,
    Sign.ROWS_ARE_SAMPLES | Sign.COUNT_IS_NOT_SAMPLES,
)


@dataclass(slots=True)
class Reading:
    """What one loss has said."""

    samples: int  # 0 if they cannot be counted
    over: Over | None  # that of its main term; None for `x * 0`
    counts: list[Count]  # the batch's weight, and then the denominator of each other term
    number: int = 0  # which of its block's losses it is
    refusal: int = Refusal.NONE
    has_bare_metric: bool = False
    is_rounded: bool = False


class Evidence(NamedTuple):
    """Some readings in brief, as numbers that ranks can exchange."""

    refusal: float = Refusal.NONE
    signs: float = 0
    samples: float = 0
    skipped: float = 0  # the samples of batches whose loss was `x * 0`
    # The least and the most of a batch's weight over its samples, and of its terms' proportion.
    least_per_sample: float = math.inf
    most_per_sample: float = 0
    least_proportion: float = math.inf
    most_proportion: float = 0

    def verdict(self) -> Refusal:
        signs = int(self.signs)
        if self.refusal:
            return Refusal(int(self.refusal))
        if self._differ(self.least_proportion, self.most_proportion):
            return Refusal.SEVERAL_DENOMINATORS
        if any(signs & clash == clash for clash in _CLASHES):
            return Refusal.MIXED_UNITS
        if signs & Sign.BARE_METRIC and self._differ(self.least_per_sample, self.most_per_sample):
            return Refusal.METRIC
        return Refusal.NONE

    def weights(self, added_up: float) -> tuple[float, float]:
        """The window's divisor and its `window_weight`, from the sum of its batches' weights."""
        each = self.least_per_sample
        if not self.most_per_sample and not int(self.signs) & Sign.COUNT:
            return added_up, added_up
        # Rows that are a fixed multiple of the samples are only a way to spell those.
        if int(self.signs) & Sign.COUNT or each != self.most_per_sample or each % 1:
            return added_up - self.skipped, added_up - self.skipped
        return added_up + self.skipped * (each - 1), self.samples

    def _differ(self, least: float, most: float) -> bool:
        # A denominator may have an epsilon added, or be summed in another order.
        slack = 1.02 if int(self.signs) & Sign.ROUNDED else 1.0001
        return most > least * slack or most == math.inf


def merged(parts: Sequence[Evidence]) -> Evidence:
    refusals, signs, samples, skipped, *bounds = zip(*parts, strict=True)
    all_signs = 0
    for each in signs:
        all_signs |= int(each)
    extremes = [pick(column) for pick, column in zip((min, max, min, max), bounds, strict=True)]
    return Evidence(max(refusals), all_signs, sum(samples), sum(skipped), *extremes)


class Tally:
    """One window's readings, on this rank."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.refusal = Refusal.NONE  # that no one reading has made
        self.is_plain = True  # each is one mean over its samples, so there is nothing to judge

    def read_devices(self) -> float:
        """Bring all counts to the host, with one wait. Returns the weight that was not there."""
        found = [
            (reading, place, count)
            for reading in self.readings
            for place, count in enumerate(reading.counts)
            if isinstance(count, Tensor)
        ]
        if not found:
            return 0.0
        numbers = torch.stack([count for *_, count in found]).tolist()
        for (reading, place, count), number in zip(found, numbers, strict=True):
            reading.counts[place] = as_count(number, count)
        return sum(float(r.counts[0]) for r, place, _ in found if not place and not r.number)

    def weights_on_device(self) -> list[Tensor]:
        weights = [reading.counts[0] for reading in self.readings if not reading.number]
        return [weight for weight in weights if isinstance(weight, Tensor)]

    def evidence(self) -> Evidence:
        """After `read_devices`. Each further loss of a block is compared with its own kind."""
        by_number: dict[int, list[Evidence]] = {0: [Evidence(self.refusal)]}
        for reading in self.readings:
            by_number.setdefault(reading.number, []).append(_evidence_of(reading))
        first, *further = map(merged, by_number.values())
        return merged([first, *(Evidence(each.verdict(), each.signs) for each in further)])


def as_count(count: Count, like: Tensor) -> Count:
    if isinstance(count, Tensor):
        return count.to(like.device, like.dtype, non_blocking=True).abs()
    return abs(count) if math.isfinite(count) else 1.0  # the loss is NaN, which is for the step


def _evidence_of(reading: Reading) -> Evidence:
    samples, over, (weight, *others) = reading.samples, reading.over, map(float, reading.counts)
    signs = Sign.BARE_METRIC * reading.has_bare_metric + Sign.ROUNDED * reading.is_rounded
    per_sample = proportion = math.inf, 0.0
    if others and (weight or any(others)):
        mean = math.prod(each ** (1 / len(others)) for each in others)
        proportion = (mean / weight if weight else math.inf,) * 2
    if reading.number:
        return Evidence(reading.refusal, signs, 0, 0, *per_sample, *proportion)
    if over is None:
        return Evidence(reading.refusal, signs, samples, samples)

    is_samples = not weight or math.isclose(weight, samples, rel_tol=0.01 * reading.is_rounded)
    if over is Over.COUNT:
        signs += Sign.COUNT + Sign.COUNT_IS_NOT_SAMPLES * (not is_samples)
    elif weight and over is Over.ROWS:
        signs += Sign.ROWS_ARE_SAMPLES if is_samples else Sign.ROWS_ARE_NOT_SAMPLES
    elif weight:
        signs += Sign.SAMPLES
    if weight and samples:
        per_sample = weight / samples, weight / samples
    return Evidence(reading.refusal, signs, samples if weight else 0, 0, *per_sample, *proportion)
