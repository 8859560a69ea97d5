"""What one wrapped loader settles with the other ranks: lengths, settings and missed windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._errors import AccumulationError
from .._world import world
from .named import NamedMetrics, NamedNumbers
from .ranks import SAME_PLACE, SAME_STEPS, Occasion, Ranks
from .totals import Totals, Weighing, WindowEnd, gather_ends, totals_of

_STREAM = -1  # stands for a length of None in a collective


class PassStart(NamedTuple):
    """What a rank says at the first block of a pass."""

    steps: int
    tail: int
    global_step: int
    window_start: int  # the place in the pass of this window's first batch
    sampler_checksum: int  # these three are 0 without a WindowSampler
    sampler_rank: int
    sampler_world_size: int
    place: int
    length: int = _STREAM
    promised_epochs: int = 0  # what total_steps() was asked while it knew only this rank
    promised_steps: int = 0  # and what it answered


class PassExtent(NamedTuple):
    """What the ranks have learnt from that."""

    length: int | None  # the longest rank's; None if any reads a stream
    first_shared_place: int  # the first batch at which every rank had entered a block


class Peers:
    """The ranks that read their shares of the same data, and so end windows together."""

    def __init__(self, group: Ranks | None) -> None:
        self.group = group  # from wrap(group=)
        # Without a group the ranks are unknown until the first block of a distributed model.
        self.ranks = group if group is not None and group.size > 1 else None
        self.ignores_other_processes = False
        self.reducer_armed = False  # DDP has had a closing forward, perhaps with no backward
        self.named_totals, self.named_metrics = NamedNumbers(), NamedMetrics()
        self._longest_by_length: dict[int, int] = {}  # from the latest pass
        self._total_steps_answers: dict[int | None, tuple[int, int]] = {}  # by own length
        self._missed: tuple[object, Totals] | None = None  # the latest such turn, and the answer

    def ignore_other_processes(self) -> None:
        """Treat every model as local, for `check`, which one rank may call alone."""
        self.ignores_other_processes = True

    def include(self, ranks: Ranks | None) -> None:
        """A model is averaged over `ranks`. The first such model decides for the loader."""
        self.ranks = self.ranks or ranks

    def seat(self) -> tuple[int, int]:
        """This process's rank, and how many share the data."""
        rank, processes = world()
        return rank, processes if self.group is None else self.group.size

    def longest_length(self, own: int | None) -> int | None:
        """The length of a pass, as far as it is known. With a group, a collective."""
        if self.group is not None and self.group.size > 1:
            mine = _STREAM if own is None else own
            return _longest(self.group.gather_number(Occasion.COUNTING_TOTAL_STEPS, mine))
        return None if own is None else self._longest_by_length.get(own, own)

    def note_total_steps(self, own_length: int | None, epochs: int, answer: int) -> None:
        """Keep an answer that longer ranks may yet contradict, for `start_pass` to check."""
        if self.group is None and world()[1] > 1 and own_length not in self._longest_by_length:
            earlier = self._total_steps_answers.get(own_length, (0, 0))
            self._total_steps_answers[own_length] = max(earlier, (epochs, answer))

    def forget_lengths(self) -> None:
        """The loader has been replaced."""
        self._longest_by_length = {}

    def start_pass(
        self, mine: PassStart, length: int | None, total_steps: Callable[[int, int], int]
    ) -> PassExtent:
        """A pass's one collective. `total_steps` turns a length and epochs into updates."""
        ranks = self.ranks
        assert ranks is not None
        epochs, answer = self._total_steps_answers.pop(length, (0, 0))
        mine = mine._replace(
            length=_STREAM if length is None else length,
            promised_epochs=epochs,
            promised_steps=answer,
        )
        starts = ranks.gather(Occasion.STARTING_A_PASS, mine)
        _check_samplers(ranks, starts)
        _check_settings(ranks, starts)
        longest = _longest([start.length for start in starts])
        if longest is not None:
            _check_promises(ranks, starts, lambda epochs: total_steps(longest, epochs))
            self._longest_by_length = {mine.length: longest}
        return PassExtent(longest, int(max(start.place for start in starts)))

    def report_missed(
        self, turn: object, steps: int, place: int, open_windows: int, spoiled: bool
    ) -> Totals:
        """Say, once for each turn, that this rank ran no closing backward.

        It raises unless all ranks missed it. The answer's weight is their open windows.
        """
        assert self.ranks is not None
        if self._missed is None or self._missed[0] is not turn:
            self.reducer_armed = True
            # Noted first, so that a loop which catches the error does not ask again alone.
            self._missed = turn, Totals(False, Weighing.UNDECIDED, 0.0, 0.0)
            end = WindowEnd(steps, place, missed=True, spoiled=spoiled, weight=open_windows)
            self._missed = turn, totals_of(gather_ends(self.ranks, end))
        return self._missed[1]

    def disarm_reducer(self) -> None:
        """A backward has gone through the wrappers."""
        self.reducer_armed = False


def _longest(lengths: list[float]) -> int | None:
    return None if _STREAM in lengths else int(max(lengths))


def _check_settings(ranks: Ranks, starts: list[PassStart]) -> None:
    tails = "tail, where 0 is step, 1 carry and 2 drop"
    window_starts = "the batch at which this window starts"
    ranks.agree((start.steps for start in starts), "steps", SAME_STEPS)
    ranks.agree((start.tail for start in starts), tails, SAME_STEPS)
    ranks.agree((start.global_step for start in starts), "global_step", SAME_PLACE)
    ranks.agree((start.window_start for start in starts), window_starts, SAME_PLACE)


def _check_samplers(ranks: Ranks, starts: list[PassStart]) -> None:
    ranks.agree(
        (start.sampler_checksum for start in starts),
        "a checksum of the WindowSampler's settings and epoch",
        "Build the WindowSampler with the same data, window_size, caps and seed on each (or "
        "window_tokens and lengths).",
    )
    seats = [(int(start.sampler_rank), int(start.sampler_world_size)) for start in starts]
    has_samplers = any(world_size for _, world_size in seats)
    if has_samplers and sorted(seats) != [(rank, ranks.size) for rank in range(ranks.size)]:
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
