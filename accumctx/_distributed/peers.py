"""What one wrapped loader settles with the other ranks: lengths, settings and totals."""

import enum
import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import AccumulationError
from .._metrics import NEUTRAL, Sum, Sums, add_to
from .._tally import Evidence, merged
from .._torch import rate_of, world
from .ranks import SAME_PLACE, SAME_STEPS, Occasion, Ranks

_STREAM = -1  # stands for a length of None in a collective
Key = tuple[str, str]  # a metric's name and kind
_HAS_NEW = -1
_MOST_BITS = 53  # a code travels as a float64


class PassStart(NamedTuple):
    """What a rank says at the first block of a pass."""

    steps: int
    tail: int
    global_step: int
    window_start: int  # the place in the pass of this window's first batch
    place: int
    first_batch: int  # of the run, as a checksum; 0 unless torch's default sampler chose it
    sampler_checksum: int  # these four are 0 without a WindowSampler
    sampler_rank: int
    sampler_world_size: int
    sampler_seat_is_given: bool
    updates: int = 0
    length: int = _STREAM
    promised_epochs: int = 0  # what total_steps() was asked while it knew only this rank
    promised_steps: int = 0  # and what it answered


class Weighing(enum.IntEnum):
    """How a window's losses are combined. The first batch that weighs anything settles it."""

    UNDECIDED = 0
    SUMS = 1
    MEANS_OVER_SAMPLES = 2
    MEANS_OVER_GIVEN_WEIGHTS = 3


class Lost(enum.IntEnum):
    """Why a window makes no update."""

    NO = 0
    BACKWARD = 1  # one failed half-way, or a guard raised
    EDIT = 2  # to shards of its gradients, which not every rank can see


class Totals(NamedTuple):
    """What a window has gathered, on one rank or on all."""

    lost: Lost
    weighing: Weighing
    weight: float
    loss: Tensor | float  # the sum of weight * loss, or of the losses if they are sums
    left_out: bool = False  # something that `wrap(totals=)` has counted is not in it
    metrics: Sums | None = None
    evidence: Evidence | None = None  # of the weights that were read from losses


class WindowEnd(NamedTuple):
    """What a rank says at a window's end, whether or not it ran the closing backward."""

    steps: int
    place: int  # of the closing batch in its pass
    model: int = -1  # which of the loader's models this is
    missed: bool = False  # this rank ran no closing backward
    gave_up: bool = False  # its block raised an error, which the others must hear of
    lost: Lost = Lost.NO
    left_out: bool = False
    weighing: Weighing = Weighing.UNDECIDED
    metrics_code: int = 0
    updates: int = 0
    rate: float = 0.0
    weight: float = 0.0
    evidence: Evidence = Evidence()
    loss: Tensor | float = 0.0


class Peers:
    """The ranks that read their shares of the same data, and so end windows together."""

    def __init__(self, group: Ranks | None, *, ignores_other_processes: bool = False) -> None:
        self.group = group  # from wrap(group=)
        # Without a group the ranks are unknown until the first block of a distributed model.
        self.ranks = group if group is not None and group.size > 1 else None
        self.ignores_other_processes = ignores_other_processes  # as `check` on one rank does
        self.named_totals, self._named_metrics = NamedNumbers(), NamedMetrics()
        self.updates = 0  # that this rank has made since the ranks last compared
        self.optimizer: weakref.ref[Any] | None = None  # that made the latest
        self.longest_by_length: dict[int, int] = {}  # from the latest pass
        self._total_steps_answers: dict[int | None, tuple[int, int]] = {}  # by own length
        self._missed: object = None  # the latest turn on which this rank ran no closing backward

    def seat(self) -> tuple[int, int]:
        """This process's rank, and how many share the data."""
        rank, processes = world()
        return rank, processes if self.group is None else self.group.size

    def longest_length(self, own: int | None) -> int | None:
        """The length of a pass, as far as it is known. With a group, a collective."""
        if self.group is not None and self.group.size > 1:
            mine = _STREAM if own is None else own
            return _longest(self.group.gather_number(Occasion.COUNTING_TOTAL_STEPS, mine))
        return None if own is None else self.longest_by_length.get(own, own)

    def note_total_steps(self, own_length: int | None, epochs: int, answer: int) -> None:
        """Keep an answer that longer ranks may yet contradict, for `start_pass` to check."""
        if self.group is None and world()[1] > 1 and own_length not in self.longest_by_length:
            earlier = self._total_steps_answers.get(own_length, (0, 0))
            self._total_steps_answers[own_length] = max(earlier, (epochs, answer))

    def start_pass(
        self, mine: PassStart, length: int | None, total_steps: Callable[[int, int], int]
    ) -> tuple[int | None, int]:
        """A pass's one collective. `total_steps` turns a length and epochs into updates.

        Returns the longest length, or None for a stream, and the latest place of a first block.
        """
        ranks = self.ranks
        assert ranks is not None
        epochs, answer = self._total_steps_answers.pop(length, (0, 0))
        mine = mine._replace(length=_STREAM if length is None else length, updates=self.updates)
        mine = mine._replace(promised_epochs=epochs, promised_steps=answer)
        self.updates = 0
        starts = list(map(PassStart._make, ranks.gather_numbers(Occasion.STARTING_A_PASS, mine)))
        _check_samplers(ranks, starts)
        _check_settings(ranks, starts)
        _check_updates(ranks, [start.updates for start in starts])
        longest = _longest([start.length for start in starts])
        if longest is not None:
            _check_promises(ranks, starts, lambda epochs: total_steps(longest, epochs))
            self.longest_by_length = {mine.length: longest}
        return longest, int(max(start.place for start in starts))

    def agree_on_left_window(self, keeps: bool, weight: float) -> tuple[bool, float]:
        """After a `break`. It is kept if all ranks would keep it. Returns that, and its weight."""
        assert self.ranks is not None
        rows = self.ranks.gather_numbers(Occasion.FOLLOWING_A_BREAK, [keeps, weight])
        return all(row[0] for row in rows), sum(row[1] for row in rows)

    def close_window(self, own: Totals, steps: int, place: int, model: int) -> Totals:
        """The window's totals over all ranks. The numbers say which window, for them to compare."""
        ranks, metrics = self.ranks, own.metrics or {}
        assert ranks is not None
        ends = self._gather_ends(
            WindowEnd(
                steps,
                place,
                model,
                lost=own.lost,
                left_out=own.left_out,
                weighing=own.weighing,
                metrics_code=self._named_metrics.code(metrics),
                weight=own.weight,
                evidence=own.evidence or Evidence(),
                # Where the weights meet on the CPU, taking the loss there would wait for it.
                loss=own.loss if ranks.accelerator is None else 0.0,
            )
        )
        totals = Totals(
            lost=Lost(int(max(end.lost for end in ends))),
            weighing=Weighing(int(max(end.weighing for end in ends))),
            weight=math.fsum(end.weight for end in ends),
            loss=sum(end.loss for end in ends),
            left_out=any(end.left_out for end in ends),
            evidence=merged([end.evidence for end in ends]),
        )
        if ranks.accelerator is not None:
            loss = torch.zeros((), dtype=torch.float64, device=ranks.accelerator)
            loss += own.loss.to(loss.device) if isinstance(own.loss, Tensor) else own.loss
            totals = totals._replace(loss=ranks.add_up(loss))
        if any(codes := [int(end.metrics_code) for end in ends]):
            totals = totals._replace(metrics=self._named_metrics.add_up(ranks, metrics, codes))
        return totals

    def report_missed(self, turn: object, steps: int, place: int, held: int) -> int:
        """Say, once for each turn, that this rank ran no closing backward.

        It raises unless all ranks missed it. Returns how many of their windows `held` something.
        """
        if self._missed is turn:
            return 0
        self._missed = turn  # first, so that a loop which catches the error does not ask again
        ends = self._gather_ends(WindowEnd(steps, place, missed=True, weight=held))
        return int(sum(end.weight for end in ends))

    def give_up(self, steps: int, place: int, model: int) -> None:
        """Make the other ranks raise where they wait for this one's totals."""
        with suppress(AccumulationError):  # this rank has a better one to raise
            self._gather_ends(WindowEnd(steps, place, model, gave_up=True))

    def _gather_ends(self, mine: WindowEnd) -> list[WindowEnd]:
        """Every rank's. It raises on all of them unless all are closing the same window."""
        assert self.ranks is not None
        optimizer = None if self.optimizer is None else self.optimizer()
        rate = None if optimizer is None else rate_of(optimizer)
        # A rate that is a tensor may be on a device, and reading it would make the host wait.
        mine = mine._replace(updates=self.updates, rate=rate if isinstance(rate, float) else 0.0)
        self.updates = 0
        *fields, evidence, loss = mine
        rows = self.ranks.gather_numbers(Occasion.CLOSING_A_WINDOW, [*fields, *evidence, loss])
        cut = len(fields)
        ends = [WindowEnd._make([*row[:cut], Evidence._make(row[cut:-1]), row[-1]]) for row in rows]
        _check_ends(self.ranks, ends)
        return ends


def _check_ends(ranks: Ranks, ends: list[WindowEnd]) -> None:
    ranks.agree((end.steps for end in ends), "steps", SAME_STEPS)
    if failed := [rank for rank, end in zip(ranks.members, ends, strict=True) if end.gave_up]:
        raise AccumulationError(
            f"Rank {', '.join(map(str, failed))} raised an error in its block, so this "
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
    _check_updates(ranks, [end.updates for end in ends])
    # Hosts may round a cosine differently, and a rank whose optimizer is gone says 0.
    if rates := [end.rate for end in ends if end.rate]:
        if not math.isclose(min(rates), max(rates), rel_tol=1e-9):
            raise AccumulationError(
                f"The ranks disagree on the learning rate ({ranks.describe([e.rate for e in ends])}"
                "), so their replicas would drift apart. Give each the same schedule: take its "
                "length from loader.total_steps(epochs), with wrap(..., group=), rather than from "
                "len(loader), and step a plateau scheduler on a metric that all ranks share."
            )


def _check_updates(ranks: Ranks, updates: list[int]) -> None:
    if len(set(updates)) > 1:
        raise AccumulationError(
            f"Only some ranks stepped on the last window ({ranks.describe([*map(int, updates)])} "
            "updates), so their replicas have drifted apart. Call micro.step(optimizer) on every "
            "batch, and decide on a skip by a number that all ranks share, such as "
            "micro.window_loss."
        )


def _longest(lengths: list[float]) -> int | None:
    return None if _STREAM in lengths else int(max(lengths))


def _check_settings(ranks: Ranks, starts: list[PassStart]) -> None:
    tails = "tail, where 0 is step, 1 carry and 2 drop"
    window_starts = "the batch at which this window starts"
    ranks.agree((start.steps for start in starts), "steps", SAME_STEPS)
    ranks.agree((start.tail for start in starts), tails, SAME_STEPS)
    ranks.agree((start.global_step for start in starts), "global_step", SAME_PLACE)
    ranks.agree((start.window_start for start in starts), window_starts, SAME_PLACE)
    if starts[0].first_batch and len({start.first_batch for start in starts}) == 1:
        raise AccumulationError(
            "All ranks read the same batches, so each sample would count once for each rank. Give "
            "the DataLoader sampler=DistributedSampler(dataset) or, with Accelerate, call wrap() "
            "after prepare(). If that is meant, pass sampler=range(len(dataset))."
        )


def _check_samplers(ranks: Ranks, starts: list[PassStart]) -> None:
    ranks.agree(
        (start.sampler_checksum for start in starts),
        "a checksum of the WindowSampler's settings and epoch",
        "Build the WindowSampler with the same data, window_size, caps and seed on each (or "
        "window_tokens and lengths).",
    )
    seats = [(int(start.sampler_rank), int(start.sampler_world_size)) for start in starts]
    shares = max(world_size for _, world_size in seats)
    if not shares:
        return
    # Under context parallelism several ranks take one seat, and each a part of its sequences.
    copies = ranks.size // shares if all(s.sampler_seat_is_given for s in starts) else 1
    if sorted(seats) != [(n, shares) for n in range(shares) for _ in range(copies)]:
        described = ranks.describe([f"{rank} of {world_size}" for rank, world_size in seats])
        raise AccumulationError(
            f"The WindowSamplers ({described}) do not match the model's {ranks.size} ranks, so "
            "samples would be lost or repeated. Build them after init_process_group, or pass "
            "rank= and world_size= of the data-parallel group."
        )


def _check_promises(ranks: Ranks, starts: list[PassStart], updates: Callable[[int], int]) -> None:
    promises = {(int(start.promised_epochs), int(start.promised_steps)) for start in starts}
    for epochs, promised in sorted(promises):
        if updates(epochs) != promised:
            lengths = ranks.describe([int(start.length) for start in starts])
            raise AccumulationError(
                f"total_steps({epochs}) answered {promised} on some rank, but their lengths "
                f"differ ({lengths}) and they will make {updates(epochs)} updates, so their "
                "schedules would differ. Let it ask them all: "
                "wrap(loader, steps, group=torch.distributed.group.WORLD)."
            )


# Named numbers, where not every rank has every name. All ranks remember the same names, so that
# only a window with a new one has to send any.


class NamedNumbers:
    """For `totals=`, whose numbers are finite and on the host."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add_up(self, ranks: Ranks, own: Mapping[str, float]) -> dict[str, float]:
        row = [not own.keys() <= {*self._names}, *(own.get(n, math.nan) for n in self._names)]
        has_new, *columns = zip(*ranks.gather_numbers(Occasion.ADDING_UP_TOTALS, row), strict=True)
        if any(has_new):
            self._names = sorted(set(self._names).union(*ranks.exchange([*own])))
            return self.add_up(ranks, own)
        given = ([number for number in column if not math.isnan(number)] for column in columns)
        return {name: math.fsum(ns) for name, ns in zip(self._names, given, strict=True) if ns}


class NamedMetrics:
    """Adds up a window's metrics where they are. The window's own collective carries a `code`."""

    def __init__(self) -> None:
        self._bits: dict[Key, int] = {}  # a power of two for each known key

    def code(self, own: Sums) -> int:
        """Which ones this rank has; 0 for none."""
        bits = [self._bits.get((name, each.kind), 0) for name, each in own.items()]
        return sum(bits) if all(bits) else _HAS_NEW

    def _keys_of_all(self, ranks: Ranks, own: list[Key], codes: list[int]) -> list[Key]:
        if _HAS_NEW not in codes:
            return [key for key, bit in self._bits.items() if any(code & bit for code in codes)]
        keys: set[Key] = set().union(*ranks.exchange(own))
        for key in sorted(keys - self._bits.keys())[: _MOST_BITS - len(self._bits)]:
            self._bits[key] = 1 << len(self._bits)
        return sorted(keys)

    def add_up(self, ranks: Ranks, own: Sums, codes: list[int]) -> Sums:
        """Each rank fills a row of its own, so that one sum serves extremes too."""
        given = {(name, each.kind): each[1:] for name, each in own.items()}
        keys = self._keys_of_all(ranks, [*given], codes)
        row = [number for key in keys for number in given.get(key, (NEUTRAL[key[1]], 0.0))]
        start, on_host = ranks.seat() * len(row), [0.0] * ranks.size * len(row)
        on_host[start : start + len(row)] = [0.0 if isinstance(n, Tensor) else n for n in row]
        table = ranks.from_host(on_host).to(ranks.accelerator or ranks.device, non_blocking=True)
        for place, number in enumerate(row, start):
            if isinstance(number, Tensor):
                table[place].copy_(number)
        table = ranks.add_up(table).view(ranks.size, -1, 2)
        added, sums = table.sum(0), Sums()
        for place, (name, kind) in enumerate(keys):
            total, weight = added[place]
            if kind in ("max", "min"):
                total = table[:, place, 0].max() if kind == "max" else table[:, place, 0].min()
            add_to(sums, {name: Sum(kind, total, weight)})  # it raises for a name of two kinds
        return sums
