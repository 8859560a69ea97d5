"""Where windows end. A pass gives each batch of one `for` loop its turn, and sees no gradient."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, SupportsIndex, get_args

from ._data import PlannedSource, Position, Source
from ._distributed.peers import PassStart, Peers
from ._errors import integer
from ._feed import Feed
from ._metrics import one_number

Steps = SupportsIndex | Callable[[int], SupportsIndex]
Tail = Literal["step", "carry", "drop"]
Count = Callable[[Any], Mapping[str, Any]]  # the function given as `totals=`
TAILS: tuple[Tail, ...] = get_args(Tail)


class Rule:
    """How one wrapped loader cuts its passes, unless a `WindowSampler` has planned them."""

    def __init__(self, steps: Steps | None, tail: Tail) -> None:
        if tail not in TAILS:
            raise ValueError(f"tail must be 'step', 'carry' or 'drop', got {tail!r}.")
        self.tail = tail
        self._steps = steps
        # 0 if a function gives them.
        self.fixed_steps = 0 if callable(steps) else integer("steps", 1 if steps is None else steps)
        # Answers of `full_windows`, as a loop may ask for len() or total_steps() on each batch.
        self._walked: dict[tuple[int, int, int], tuple[int, int]] = {}

    def steps(self, global_step: int) -> int:
        """Micro-batches in the window that follows `global_step` finished ones."""
        if not callable(self._steps):
            return self.fixed_steps
        return integer(f"steps({global_step})", self._steps(global_step))

    def drops(self, length: int | None, first_place: int, steps: int) -> bool:
        """Whether a window that starts at `first_place` is left out for being short."""
        return self.tail == "drop" and length is not None and first_place + steps > length

    def full_windows(self, batches: int, global_step: int) -> tuple[int, int]:
        """How many full windows `batches` make, and how many batches are left over."""
        if self.fixed_steps:
            return divmod(batches, self.fixed_steps)
        if not batches:
            return 0, 0
        # The first size is part of the question, for a function that reads a changing setting.
        question = batches, global_step, self.steps(global_step)
        if question not in self._walked:
            windows = 0
            while batches and (steps := self.steps(global_step + windows)) <= batches:
                batches -= steps
                windows += 1
            self._walked[question] = windows, batches
        return self._walked[question]

    def total_steps(self, length: int, epochs: int) -> int:
        """The windows in `epochs` passes of `length` batches, from the start of a run."""
        if self.tail == "carry":
            return self.full_windows(length * epochs, 0)[0]
        total = 0
        for _ in range(epochs):
            windows, left_over = self.full_windows(length, total)
            total += windows + (self.tail == "step" and left_over > 0)
        return total


class Mark(NamedTuple):
    """A point from which a window can be read again. A checkpoint is one, and `global_step`."""

    epoch: int = 0
    position: Position | None = None
    # What earlier passes gave to this window, as (the first batch, how many). The position is
    # None where the loader has since been replaced.
    carried: tuple[tuple[Position | None, int], ...] = ()
    micro_step: int = 0  # the place in its window of the batch at `position`
    loaded: bool = False  # from a checkpoint: seek to `position`, and replay `carried` first

    def is_in_mid_pass(self) -> bool:
        return bool(self.carried) or (self.position is not None and self.position.begun)


class WindowCounts:
    """What `totals=` has counted in one window, and in which of this rank's batches."""

    def __init__(self, count: Count, batches: Iterable[tuple[int, Any]]) -> None:
        """`batches` are this rank's, each with its place in the pass. Filler is not among them."""
        self.places: set[int] = set()  # of the batches with a number other than 0
        parts: dict[str, list[float]] = {}
        for place, batch in batches:
            for name, number in _as_numbers(count(batch)).items():
                parts.setdefault(name, []).append(number)
                if number:
                    self.places.add(place)
        self.totals = MappingProxyType({name: math.fsum(each) for name, each in parts.items()})

    def add_other_ranks(self, peers: Peers) -> None:
        assert peers.ranks is not None
        self.totals = MappingProxyType(peers.named_totals.add_up(peers.ranks, self.totals))


def _as_numbers(counted: Any) -> dict[str, float]:
    if not isinstance(counted, Mapping) or not all(isinstance(name, str) for name in counted):
        raise TypeError(
            f"totals must return a mapping of names to numbers, got {counted!r}. For one total, "
            'write totals=lambda batch: {"tokens": batch.mask.sum()}.'
        )
    numbers = {name: float(one_number(f"totals[{name!r}]", counted[name])) for name in counted}
    for name, number in numbers.items():
        if not math.isfinite(number):
            raise ValueError(
                f"totals returned {number} for {name!r}, which would spoil the whole window's "
                "total. Return 0 for a batch that has nothing to count."
            )
    return numbers


@dataclass(eq=False, slots=True)
class Turn:
    """One batch. Its pass writes the first group of fields, and blocks write the second."""

    place: int  # in the pass, from 0; negative for a batch that is replayed from an earlier pass
    micro_step: int  # in the window, from 0
    steps: int  # the batches of a full window
    filler: bool
    samples: int | str  # or why they cannot be counted
    to_come: int = 0  # batches that the window is still expected to get
    closing: bool = False
    last: bool | None = False  # of its pass; None on a stream that has not been read ahead
    counts: WindowCounts | None = None  # of its window, under `wrap(totals=)`

    contents: Any = None  # its arrays, if its loss may be unreadable
    blocks: list[object] = field(default_factory=list)  # the keys of the models that have had one
    open_blocks: int = 0
    has_backward: bool = False
    interrupted: bool = False  # the latest block ended in an exception
    is_left: bool = False  # it closes a window, and the loop has asked for the next batch
    number: int = 0  # of the window that it closed, from 1, once that is counted


class Pass:
    """One `for` loop. Until a block is entered in it, it may be an evaluation or a peek."""

    def __init__(
        self, source: Source, rule: Rule, count: Count | None, start: Mark, global_step: int
    ) -> None:
        self.rule = rule
        self.count = count
        self.start = start
        self.identity = source.identity()
        # Where the unfinished window began. Only a load seeks: any other pass starts afresh.
        self.window_start = start if start.loaded else start._replace(position=None)
        position = self.window_start.position
        known_length = position.known_length if position else 0
        self.feed = Feed(source, known_length, reads_windows=count is not None)
        self.turn: Turn | None = None
        self.windows_before = global_step
        self.windows_cut = 0
        self.first_end: tuple[Turn, Mark] | None = None  # if it went by before any block
        self.next_position: Position | None = None  # of the next pass, once this one is finished

        # The run writes these.
        self.running = True  # its iterator is still held, and has not run out
        self.is_training = False  # a block has been entered in it
        self.generation = 0  # the run's, as it began; it may train only while that is unchanged

        self._is_open = False
        self._replay = [
            (position, number == 0)
            for position, count in (start.carried if start.loaded else ())
            for number in range(count)
        ]

    # Reading

    def advance(self, global_step: int, peers: Peers) -> Turn | None:
        """Move to the next batch, which is then `feed.batch`. None if the pass is over."""
        feed, previous = self.feed, self.turn
        if self._replay:
            return self._replay_next(global_step)
        if previous is None or not self._is_open:
            place, micro_step, steps = self._open(), self.start.micro_step, 0
        elif previous.closing:
            place, micro_step, steps = previous.place + 1, 0, 0
            self._leave_window(previous)
        else:
            place, micro_step, steps = previous.place + 1, previous.micro_step + 1, previous.steps

        length, rule = feed.length, self.rule
        if (previous is not None and previous.last) or (length is not None and place >= length):
            return None
        steps = steps or rule.fixed_steps or rule.steps(self._windows_done(global_step))
        if rule.tail == "drop" and rule.drops(length, place - micro_step, steps):
            # A short rank must reach one block to learn whether the others can fill the window.
            if not feed.may_be_longer_elsewhere(place):
                return None
        if not feed.take(place, is_evaluation=previous is not None and not self.is_training):
            return None
        # Counted now, as the loop may pop from the batch or reshape it before its backward.
        samples = feed.source.count(feed.batch, feed.reader)
        turn = Turn(place, micro_step, steps, feed.is_filler, samples)
        self._find_end(turn)
        if self.count is not None:
            turn.counts = self._counts_for(turn, self.count, peers)
        self.turn = turn
        return turn

    def _open(self) -> int:
        """Start reading the pass's own batches. Returns the place of the first."""
        position = self.feed.open(self.window_start.position)
        self.window_start, self._is_open = self.window_start._replace(position=position), True
        if self.is_training:  # since a replayed batch
            self.begin_training()
        return position.index

    def _replay_next(self, global_step: int) -> Turn:
        """After a load, yield again what earlier passes gave to the unfinished window."""
        feed, place = self.feed, -len(self._replay)
        position, starts_a_pass = self._replay.pop(0)
        if starts_a_pass:
            feed.seek(position)
        feed.hold(feed.reader.take())  # that pass's length is not this one's
        micro_step, steps = max(0, self.start.micro_step + place), self.rule.steps(global_step)
        samples = feed.source.count(feed.batch, feed.reader)
        self.turn = Turn(place, micro_step, steps, feed.is_filler, samples, steps - micro_step - 1)
        return self.turn

    def _leave_window(self, turn: Turn) -> None:
        self.windows_cut += 1
        if self.is_training:
            self.window_start = self.mark_after(turn)
        else:
            self.first_end = self.first_end or (turn, self.mark_after(turn))

    def _windows_done(self, global_step: int) -> int:
        """The count by which the current window's size is chosen."""
        if self.is_training:
            return global_step
        # An evaluation finishes no window, but must drop the batches that len() leaves out.
        return self.windows_before + (self.windows_cut if self.rule.tail == "drop" else 0)

    def _find_end(self, turn: Turn) -> None:
        """Work out whether `turn` ends its window, and whether it ends the pass."""
        feed = self.feed
        plan = feed.reader.note if feed.source.plans_filler else None  # a WindowSampler's
        if plan is not None:
            turn.micro_step, turn.steps = plan.micro_step, plan.steps
        turn.to_come = turn.steps - turn.micro_step - 1
        turn.closing = turn.to_come <= 0
        if turn.closing:
            feed.mark_window_end()  # now, as several ranks read a stream ahead even here
        may_be_short = self.rule.tail == "step" and not turn.closing
        if plan is not None:
            turn.last = turn.closing and plan.in_last_window
        elif feed.length is None:
            # Never past a window's end: the next batch may be made from the updated weights.
            turn.last = feed.stream_ends(turn.place, read_ahead=may_be_short)
        else:
            left = feed.length - turn.place - 1
            turn.last = left <= 0
            if may_be_short and left < turn.to_come:
                turn.to_come = left
        if may_be_short and turn.last:
            turn.closing = True
            feed.mark_window_end()

    def _counts_for(self, turn: Turn, count: Count, peers: Peers) -> WindowCounts:
        if turn.micro_step and self.turn is not None and self.turn.counts is not None:
            return self.turn.counts
        counts = WindowCounts(count, self.feed.read_window(turn.place, turn.to_come))
        # Here rather than at the block, which a rank may skip. `join` does the first window's.
        if self.feed.ranks is not None and self.is_training:
            counts.add_other_ranks(peers)
        return counts

    def is_last(self, global_step: int) -> bool:
        """Whether the current batch ends the pass. A stream may have to read ahead to say."""
        turn, rule = self.turn, self.rule
        if turn is None:
            return False
        if turn.last is None:
            return not self.feed.reader.has_more() if self.running else self.is_finished()
        if turn.closing and not turn.last and rule.tail == "drop":
            windows = turn.number or self._windows_done(global_step) + 1
            return rule.drops(self.feed.length, turn.place + 1, rule.steps(windows))
        return turn.last

    def is_finished(self) -> bool:
        return self.next_position is not None

    # Its first block

    def begin_training(self) -> None:
        self.is_training = True
        # If it is not open, a replay has yet to end.
        if self._is_open and isinstance(source := self.feed.source, PlannedSource):
            source.note_training(self.window_start.position)

    def start_from(self, start: Mark) -> None:
        """Take over what `start` carries. Only the first block shows if a left window is kept."""
        turn, shift = self.turn, start.micro_step - self.start.micro_step
        kept: Any = {"carried": start.carried, "micro_step": start.micro_step}
        self.start = self.start._replace(**kept)
        self.window_start = self.window_start._replace(**kept)
        if turn is not None and shift and not self.windows_cut:
            turn.micro_step += shift
            self._find_end(turn)

    def join(self, turn: Turn, peers: Peers) -> None:
        """The pass's one collective: check that the ranks agree, and learn the longest length."""
        feed, rule = self.feed, self.rule
        assert peers.ranks is not None
        sampler = 0, 0, 0, False
        if isinstance(feed.source, PlannedSource):
            sampler = feed.source.fingerprint(self.window_start.position)
        mine = PassStart(
            turn.steps,
            TAILS.index(rule.tail),
            self.windows_before,
            turn.place - turn.micro_step,
            turn.place,
            0 if self.windows_before else feed.first_batch_checksum(),
            *sampler,
        )
        extent = peers.start_pass(mine, feed.own_length, rule.total_steps)
        feed.ranks, (feed.length, feed.first_shared_place) = peers.ranks, extent
        # Before a stream is polled, which a rank that skipped its first batch does sooner.
        if turn.counts is not None:
            turn.counts.add_other_ranks(peers)
        if turn.place >= 0:
            self._find_end(turn)

    def make_filler_if_dropped(self, turn: Turn) -> None:
        """Undo a short rank's first batch, if no other rank could fill the window either."""
        if turn.place == 0 and self.rule.drops(self.feed.length, -turn.micro_step, turn.steps):
            turn.filler = True
            if (counts := turn.counts) is not None:
                counts.places = set()
                counts.totals = MappingProxyType(dict.fromkeys(counts.totals, 0.0))

    # Where a resume, or the next pass, would start

    def mark_after(self, turn: Turn) -> Mark:
        """The point that follows the current turn, which closes a window."""
        position = self.window_start.position
        if position is not None and position.index > turn.place:
            return self.window_start  # the loop has left that turn, and reading the next one failed
        return Mark(self.start.epoch, self.feed.position_after(turn.place))

    def carries(self) -> bool:
        """Whether it has reached its end in mid-window, under `tail="carry"`."""
        turn = self.turn
        if turn is None or turn.place < 0:  # it gave the window none of its own batches
            return self.is_finished() and self.window_start.micro_step > 0
        # `zip(range(len(train)), train)` takes the last batch, but never asks for another.
        has_ended = self.is_finished() or turn.last is True
        return self.rule.tail == "carry" and has_ended and not turn.closing

    def next_start(self, *, keeps_window: bool) -> Mark:
        """How the next pass starts. `keeps_window`: it finishes the one that this pass was in."""
        turn, start, epoch = self.turn, self.window_start, self.start.epoch + 1
        if not keeps_window:
            return Mark(epoch, self.next_position)
        if turn is None or start.position is None:
            return Mark(epoch, self.next_position, start.carried, start.micro_step)
        # The batch at which a loop breaks, before its backward, is no part of the window.
        is_in_it = self.carries() or (turn.has_backward and not turn.closing)
        micro_step, own = turn.micro_step + is_in_it, turn.place + is_in_it - start.position.index
        carried = (*start.carried, (start.position, own)) if own > 0 else start.carried
        return Mark(epoch, self.next_position, carried, micro_step)
