"""One `for` loop over a wrapped loader."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from .._data import Position, Source
from .._distributed.peers import PassStart, Peers
from .._errors import AccumulationError
from .counts import Count, WindowCounts
from .feed import Feed
from .progress import Carried, Progress, ResumePoint, Turn
from .rules import TAILS, Slot, WindowRule


class PassPhase(enum.Enum):
    """READING -> TRAINING -> ENDED or LEFT. Another pass or a load makes it OVERTAKEN."""

    READING = enum.auto()  # no block so far: an evaluation or a peek, which changes nothing
    TRAINING = enum.auto()
    ENDED = enum.auto()  # its batches ran out
    LEFT = enum.auto()  # by `break` or an exception
    OVERTAKEN = enum.auto()


READING, TRAINING, ENDED, LEFT, OVERTAKEN = PassPhase
TRAINED_ON = (TRAINING, ENDED, LEFT)  # in these a block's `step` may still follow


class Pass:
    """Gives each batch its turn, and knows where the unfinished window began."""

    def __init__(
        self,
        source: Source,
        rule: WindowRule,
        count: Count | None,
        start: ResumePoint,
        progress: Progress,
        peers: Peers,
    ) -> None:
        self.phase = READING
        self.running = True  # its iterator is still held, and has not run out
        self.rule = rule
        self.start = start
        # Where the unfinished window began. Only a load seeks: any other pass starts afresh.
        self.window_start = start if start.loaded else start._replace(position=None)
        self.next_pass_position: Position | None = None  # known once the batches have run out
        self.turn: Turn | None = None
        self.identity = source.identity()
        position = self.window_start.position
        self.feed = Feed(source, position.known_length if position else 0)
        self.windows_before = progress.global_step
        self.windows_cut = 0
        self._progress, self._peers = progress, peers
        self._count = count  # the function given as `totals=`

    # Reading

    def turns(self) -> Iterator[Turn]:
        """Each turn, while `feed.batch` is its batch."""
        if self.start.loaded:
            yield from self._replay_carried()
        feed, rule = self.feed, self.rule
        position = feed.open(self.window_start.position)
        self.window_start = self.window_start._replace(position=position)
        if self.phase is TRAINING:  # since a replayed batch
            feed.source.note_training(position)
        previous, global_step = Slot.before(position.index, self.start.micro_step), self._windows()
        while (slot := rule.next_slot(feed, previous, global_step)) is not None:
            # Counted now, as the loop may pop from the batch or reshape it before its backward.
            turn = Turn(slot, feed.count_samples())
            if self._count is not None:
                turn.note_counts(self._counts_for(slot, self._count))
            self.turn = turn
            yield turn
            previous = turn.slot  # meeting the other ranks may have revised it
            if previous.closing:
                self.windows_cut += 1
                if self.phase is READING:
                    feed.postpone_snapshots()
                global_step = self._windows()
        self.next_pass_position = feed.finish()

    def _counts_for(self, slot: Slot, count: Count) -> WindowCounts:
        if slot.micro_step and self.turn is not None and self.turn.counts is not None:
            return self.turn.counts
        counts = WindowCounts(count, self.feed.read_window(slot.place, slot.batches_to_come))
        # Here rather than at the block, which a rank may skip. `join` does the first window's.
        if self.feed.ranks is not None and self.phase is TRAINING:
            counts.add_other_ranks(self.feed.ranks, self._peers.named_totals)
        return counts

    def _replay_carried(self) -> Iterator[Turn]:
        """After a load, yield again what earlier passes gave to the unfinished window."""
        feed, steps = self.feed, self.rule.steps(self._windows())
        place = -sum(count for _, count in self.start.carried)
        for position, count in self.start.carried:
            feed.open_earlier_pass(position)
            for _ in range(count):
                feed.take_again()
                micro_step = max(0, self.start.micro_step + place)
                slot = Slot.in_mid_window(place, micro_step, steps, feed.is_filler)
                self.turn = Turn(slot, feed.count_samples())
                yield self.turn
                place += 1

    def _windows(self) -> int:
        """The `global_step` by which the current window's size is chosen."""
        if self.phase is not READING:
            return self._progress.global_step
        # An evaluation finishes no window, but must drop the batches that len() leaves out.
        return self.windows_before + (self.windows_cut if self.rule.tail == "drop" else 0)

    def samples(self, turn: Turn) -> int:
        """The current batch's samples. It raises if they cannot be counted."""
        samples = self.feed.count_samples(needed=True) if turn.samples is None else turn.samples
        assert samples is not None
        turn.note_samples(samples)
        if isinstance(samples, str):
            raise AccumulationError(
                f"The samples in this batch cannot be counted: {samples}. A wrong count would "
                "weight the batch wrongly. Pass what the loss was averaged over: "
                "micro.backward(loss, weight=n)."
            )
        return samples

    def is_last(self) -> bool:
        """Whether the current batch ends the pass. A stream may have to read ahead to say."""
        if self.turn is None:
            return False
        slot = self.turn.slot
        if slot.last is None:
            return not self.feed.has_more() if self.running else self.has_run_out()
        if slot.closing and not slot.last and self.rule.tail == "drop":
            windows = self.turn.finished_window or self._windows() + 1
            return self.rule.drops(self.feed.length, slot.place + 1, self.rule.steps(windows))
        return slot.last

    def has_run_out(self) -> bool:
        return self.next_pass_position is not None

    # Phases

    def begin_training(self) -> None:
        self.phase = TRAINING
        self.feed.resume_snapshots()
        if self.turn is None or self.turn.slot.place >= 0:  # a replay has yet to open this pass
            self.feed.source.note_training(self.window_start.position)

    def overtake(self) -> None:
        self.phase = OVERTAKEN

    def close(self) -> None:
        """The loop has ended or been left."""
        self.running, self._count = False, None
        self.feed.close()
        if self.phase is TRAINING:
            self.phase = ENDED if self.has_run_out() else LEFT

    # Blocks

    def join(self, turn: Turn) -> None:
        """The pass's one collective: check that the ranks agree, and learn the longest length."""
        feed, peers, slot = self.feed, self._peers, turn.slot
        assert peers.ranks is not None
        checksum, sampler_rank, world_size = feed.source.fingerprint(self.window_start.position)
        mine = PassStart(
            steps=slot.steps,
            tail=TAILS.index(self.rule.tail),
            global_step=self.windows_before,
            window_start=slot.place - slot.micro_step,
            sampler_checksum=checksum,
            sampler_rank=sampler_rank,
            sampler_world_size=world_size,
            place=slot.place,
        )
        feed.join(peers.ranks, peers.start_pass(mine, feed.own_length, self.rule.total_steps))
        # Before a stream is polled, which a rank that skipped its first batch does sooner.
        if turn.counts is not None:
            turn.counts.add_other_ranks(peers.ranks, peers.named_totals)
        if slot.place >= 0:
            turn.revise(self.rule.revised(feed, slot))

    def make_filler_if_dropped(self, turn: Turn) -> None:
        """Undo a short rank's first batch, if no other rank could fill the window either."""
        if turn.slot.place == 0 and self.rule.drops(self.feed.length, 0, turn.slot.steps):
            turn.revise(turn.slot._replace(filler=True))
            if turn.counts is not None:
                turn.counts.make_filler()

    def add_late_turn(self) -> None:
        """Make a turn for a batch that a prefetcher took before the pass ended."""
        assert self.turn is not None
        last = self.turn
        slot = Slot.in_mid_window(last.slot.place, 0, last.slot.steps, False)._replace(last=True)
        self.turn = Turn(slot, "it was read ahead" if last.samples is None else last.samples)

    # Where a resume would start

    def point_after(self, turn: Turn) -> ResumePoint:
        """The point that follows the current turn, which closes a window."""
        position = self.window_start.position
        if position is not None and position.index > turn.slot.place:
            return self.window_start  # the loop has left that turn, and reading the next one failed
        return ResumePoint(self.start.epoch, self.feed.position_after(turn.slot.place))

    def move_window_start(self, point: ResumePoint) -> None:
        """Nothing before `point` will ever need a replay."""
        self.window_start = point

    def next_pass_start(self, *, gathering: bool) -> ResumePoint:
        """How the pass after this one starts. `gathering`: some model has an open window."""
        slot = None if self.turn is None else self.turn.slot
        if slot is not None and slot.place >= 0:
            carries = self.rule.tail == "carry" and not slot.closing and self._reached_its_end()
            micro_step = slot.micro_step + 1 if carries else 0
        else:  # it gave the window none of its own batches
            micro_step = self.window_start.micro_step if self.has_run_out() else 0
        carried = self._unfinished() if micro_step or gathering else ()
        return ResumePoint(self.start.epoch + 1, self.next_pass_position, carried, micro_step)

    def _reached_its_end(self) -> bool:
        # `zip(range(len(train)), train)` takes the last batch, but never asks for another.
        return self.has_run_out() or (self.turn is not None and self.turn.slot.last is True)

    def _unfinished(self) -> Carried:
        """The batches of the unfinished window."""
        turn, position, carried = self.turn, self.window_start.position, self.window_start.carried
        if turn is None or turn.slot.place < 0 or position is None:
            return carried
        # The batch at which a loop breaks, before its block, is no part of the window.
        includes_current = turn.entered or self._reached_its_end()
        count = turn.slot.place + includes_current - position.index
        return (*carried, (position, count)) if count > 0 else carried
