"""A window's totals, and the one collective that adds them up over the ranks."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from torch import Tensor

from .._errors import AccumulationError
from .named import NO_METRICS, MetricSums
from .ranks import SAME_PLACE, SAME_STEPS, Occasion, Ranks


class Weighing(enum.IntEnum):
    """How a window's losses are combined. The first batch that weighs anything settles it."""

    UNDECIDED = 0
    SUMS = 1
    MEANS_OVER_SAMPLES = 2
    MEANS_OVER_GIVEN_WEIGHTS = 3


class Totals(NamedTuple):
    """What a window has gathered, on one rank or on all."""

    spoiled: bool
    weighing: Weighing
    weight: float
    loss: Tensor | float  # the sum of weight * loss, or of the losses if they are sums
    left_out: bool = False  # something that `wrap(totals=)` has counted is not in it
    metrics: MetricSums | None = None


class WindowEnd(NamedTuple):
    """What a rank says at a window's end, whether or not it ran the closing backward."""

    steps: int
    place: int  # of the closing batch in its pass
    model: int = -1  # which of the loader's models this is
    missed: bool = False  # this rank ran no closing backward
    gave_up: bool = False  # its chunks raised an error, which the others must hear of
    spoiled: bool = False
    left_out: bool = False
    weighing: Weighing = Weighing.UNDECIDED
    metrics_code: int = NO_METRICS
    weight: float = 0.0
    loss: Tensor | float = 0.0


def gather_ends(ranks: Ranks, mine: WindowEnd) -> list[WindowEnd]:
    """Every rank's. It raises on all of them unless all are closing the same window."""
    ends = ranks.gather(Occasion.CLOSING_A_WINDOW, mine)
    ranks.agree((end.steps for end in ends), "steps", SAME_STEPS)
    if failed := [rank for rank, end in zip(ranks.members, ends, strict=True) if end.gave_up]:
        raise AccumulationError(
            f"Rank {', '.join(map(str, failed))} raised an error in backward_in_chunks(), so this "
            "window makes no update on any rank. That rank's error gives the cause."
        )
    absent = [rank for rank, end in zip(ranks.members, ends, strict=True) if end.missed]
    if 0 < len(absent) < ranks.size:
        raise AccumulationError(
            f"Rank {', '.join(map(str, absent))} skipped the backward that closes this window, so "
            "the ranks' gradients cannot be averaged. To skip a batch on one rank, run its block "
            "and call micro.backward(loss, weight=0)."
        )
    ranks.agree((end.place for end in ends), "the batch that closes this window", SAME_PLACE)
    same_blocks = "Enter the same blocks on every rank."
    ranks.agree((end.model for end in ends), "which model's window this is", same_blocks)
    if len({end.weighing for end in ends} - {Weighing.UNDECIDED}) > 1:
        raise AccumulationError(
            "The ranks weigh their losses differently, so their gradients would not add up to one "
            "batch. Pass weight= on all ranks or none, and the same reduction= on each."
        )
    return ends


def totals_of(ends: list[WindowEnd]) -> Totals:
    return Totals(
        spoiled=any(end.spoiled for end in ends),
        weighing=Weighing(int(max(end.weighing for end in ends))),
        weight=math.fsum(end.weight for end in ends),
        loss=sum(end.loss for end in ends),
        left_out=any(end.left_out for end in ends),
    )
