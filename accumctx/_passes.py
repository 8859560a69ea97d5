"""One pass over a loader: it gives each batch its slot, and keeps short ranks going on filler."""

from __future__ import annotations

import copy
import threading
from collections.abc import Generator, Iterator
from typing import Any, get_args

from ._batches import arrays_in
from ._data import END, Position, Reader, Source
from ._errors import AccumulationError
from ._position import Bookmark, Slot
from ._ranks import Occasion, Ranks
from ._schedule import Schedule, Tail
from ._world import world

SAME_STEPS = "Give wrap() the same steps= and tail= on every rank."
SAME_PLACE = (
    "Load the same checkpoint on every rank, and skip a batch with "
    "micro.backward(loss, weight=0) rather than `continue`."
)


class Pass:
    """Until a block is entered on one of its batches, a pass changes nothing outside itself."""

    def __init__(self, source: Source, schedule: Schedule, bookmark: Bookmark) -> None:
        self.schedule = schedule
        self.bookmark = bookmark
        self.epoch = bookmark.epoch
        self.global_step = bookmark.global_step
        self.slot: Slot | None = None
        self.live = True  # its loop is still running
        self.training = False
        self.thread = threading.get_ident()
        self.ranks: Ranks | None = None
        self.counting = True  # False while the loop gives its own weights
        self.inspecting = True  # keep each batch's tensors for the first window's guards
        # Where the unfinished window began.
        self.start = bookmark.mark if bookmark.resumed else None
        self.carried = bookmark.carried
        self.start_micro_step = bookmark.micro_step
        self.following: Position | None = (
            None  # the start of the next pass, once this one has ended
        )
        self.identity = source.identity()
        self.reach = self.start.known_length if self.start else 0
        self._set_length(source.length())
        self._first_polled = 0
        self._has_peers = world()[1] > 1
        # These keep workers alive, and `close` lets go of them.
        self._source: Any = source
        self._reader: Any = None
        self._batch = self._spare = END

    def _set_length(self, length: int | None) -> None:
        self.length = length
        self.longest = None if length is None else max(length, self.reach)

    def batches(self) -> Generator[Any, None, None]:
        source = self._source
        if self.bookmark.resumed:
            yield from self._replay_carried()
        reader = self._reader = source.open(self.start)
        if self.ranks is None:  # a sampler that packs its batches anew may have changed it
            self._set_length(reader.length)
        reader.expect(self.length)
        if self.start is None or not self.start.begun:
            self.start = Position(reader.start_state or reader.snapshot())
        yield from self._own_batches(reader, self.start.index)
        self.following = Position(source.between_passes(reader), begun=False)

    def close(self) -> None:
        if self._reader is not None:
            self._source.close(self._reader)
        self.live = False
        self._source = self._reader = None
        self._batch = self._spare = END

    def _replay_carried(self) -> Iterator[Any]:
        """After a resume, yield again what earlier passes gave to the unfinished window."""
        steps = self.schedule.steps(self.global_step)
        left = sum(count for _, count in self.carried)
        for mark, count in self.carried:
            reader = self._reader = self._source.open(mark)
            for _ in range(count):
                micro_step = max(0, self.start_micro_step - left)
                slot = Slot(-left, micro_step, steps, self.global_step)
                slot.closing = slot.last = False
                yield self._present(slot, reader.take(), reader)
                left -= 1
            self._source.close(reader)
            self._reader = None

    def _own_batches(self, reader: Reader, index: int) -> Iterator[Any]:
        micro_step, steps = self.start_micro_step, 0
        dropping = self.schedule.tail == "drop"
        while self.longest is None or index < self.longest:
            steps = steps or self.schedule.steps(self.global_step)
            # A short rank must reach one block to learn that others can fill the window.
            if dropping and not self._fits(index - micro_step, steps):
                if not (self._has_peers and self.slot is None and index == 0):
                    break
            batch = reader.take()
            if batch is END:
                self._check_length(reader)
                if self.longest is None and index >= self.reach:
                    return
            elif self._has_peers and self._spare is END:
                self._spare = _copied(batch)
            slot = Slot(index, micro_step, steps, self.global_step)
            batch = self._present(slot, batch, reader)
            if slot.closing or self._has_peers or index + steps >= (self.longest or 0):
                self._place(slot)
            else:
                slot.last = False  # in mid-window and far from the end: nothing to decide
            yield batch
            index += 1
            micro_step += 1
            if slot.closing:
                micro_step = steps = 0
                self._next_window()
            if slot.last:
                break
        # Run the loader to its end, as a plain loop would: stateful ones depend on it.
        while reader.length is not None and reader.taken <= reader.length:
            if reader.take() is END:
                break
        self._check_length(reader)

    def _next_window(self) -> None:
        # A training pass is told the real count. An evaluation must drop what len() says.
        self.global_step += not self.training and self.schedule.tail == "drop"
        self.inspecting = False

    def _fits(self, index: int, steps: int) -> bool:
        return self.longest is None or index + steps <= self.longest

    def _check_length(self, reader: Reader) -> None:
        if reader.length is not None and reader.taken != reader.length:
            got = "more" if reader.taken > reader.length else reader.taken
            raise AccumulationError(
                f"len(loader) is {reader.length}, but it yielded {got} batches, so the last window "
                "ends in the wrong place. Correct its sampler's __len__, or remove it, so that "
                "the loader is read as a stream."
            )

    def _present(self, slot: Slot, batch: Any, reader: Reader) -> Any:
        """Make `slot` the current one, with `batch`, or with filler if that is END."""
        if batch is END:
            slot.filler = True
            if self._spare is END:
                self._spare = self._source.any_batch()
            batch = _copied(self._spare)
        else:
            # Now, as the loop may pop from the batch or reshape it before its backward.
            if self.counting:
                slot.count = self._source.count(batch, reader)
            if self.inspecting:
                slot.tensors = arrays_in(batch)
        self.slot, self._batch = slot, batch
        return batch

    def count(self, slot: Slot) -> int | str:
        """The current batch's samples, or why they cannot be counted."""
        self.counting = True
        if slot.count is None:
            slot.count = self._source.count(self._batch, self._reader)
        return slot.count

    def _place(self, slot: Slot) -> None:
        """Decide whether `slot` ends the pass and closes its window."""
        reader, tail = self._reader, self.schedule.tail
        full = slot.micro_step + 1 >= slot.steps
        if full and slot.order is None:
            slot.order, slot.exhausted = reader.snapshot(), reader.exhausted
        if self.longest is not None:
            left = self.longest - slot.index - 1
            slot.last = left <= 0
            if tail == "step":
                slot.remaining = min(slot.steps - slot.micro_step - 1, left)
        elif self.ranks is not None:
            slot.last = slot.index >= self._first_polled and not self._anyone_has_more(self.ranks)
            self.reach = slot.index + (1 if slot.last else 2)
        elif not full and tail == "step":
            slot.last = slot.index + 1 >= self.reach and not reader.has_more(self._batch)
        slot.closing = full or (tail == "step" and slot.last is True)
        if slot.closing and not full and slot.order is None:
            slot.order, slot.exhausted = reader.snapshot(), reader.exhausted

    def _anyone_has_more(self, ranks: Ranks) -> bool:
        more = self._reader.has_more(self._batch)
        return any(ranks.gather(Occasion.READING_A_STREAM, [more])[0])

    def is_last(self) -> bool:
        """Whether the current batch ends the pass. A stream may have to read ahead to say."""
        slot = self.slot
        if slot is None:
            return False
        if slot.last is None:
            return not self._reader.has_more(self._batch) if self.live else bool(self.following)
        if self.schedule.tail == "drop" and slot.closing and not slot.last:
            return not self._fits(slot.index + 1, self.schedule.steps(slot.global_step + 1))
        return slot.last

    def begin_training(self, global_step: int) -> None:
        self.training = True
        self.global_step = global_step
        if self.slot is not None:
            self.slot.global_step = global_step

    def void_if_dropped(self, slot: Slot) -> None:
        """Undo a short rank's first batch, if no other rank could fill the window either."""
        slot.filler |= slot.index == 0 and not self._fits(0, slot.steps)

    def join(self, ranks: Ranks, promised: tuple[int, int] | None, agreed: dict[int, int]) -> None:
        """The pass's one collective: check that the ranks agree, and learn the longest length.

        `promised` is the epochs and the answer of a `total_steps` that knew only this rank.
        `agreed` is given the longest length, under this rank's own.
        """
        slot = self.slot
        assert slot is not None
        values = [
            slot.steps,
            get_args(Tail).index(self.schedule.tail),
            self.bookmark.global_step,
            slot.index - slot.micro_step,
            slot.index,
            -1 if self.length is None else self.length,
            *(promised or (0, 0)),
            *self._sampler_row(),
        ]
        steps, tails, global_steps, starts, indices, lengths, epochs, totals, *sampler = (
            ranks.gather(Occasion.STARTING_A_PASS, values)
        )
        self._check_samplers(ranks, *sampler[:3])
        ranks.agree(steps, "steps", SAME_STEPS)
        ranks.agree(tails, "tail, where 0 is step, 1 carry and 2 drop", SAME_STEPS)
        ranks.agree(global_steps, "global_step", SAME_PLACE)
        ranks.agree(starts, "the batch at which this window starts", SAME_PLACE)
        longest = None if min(lengths) < 0 else int(max(lengths))
        for passes, total in sorted(set(zip(epochs, totals, strict=True))):
            real = total if longest is None else self.schedule.total_steps(longest, int(passes))
            if real != total:
                raise AccumulationError(
                    f"total_steps({int(passes)}) answered {int(total)} on some rank, but their "
                    f"lengths differ ({ranks.describe([int(n) for n in lengths])}) and they will "
                    f"make {real} updates, so their schedules would differ. Let it ask them all: "
                    "wrap(loader, steps, group=torch.distributed.group.WORLD)."
                )
        self.ranks, self.longest, self._first_polled = ranks, longest, int(max(indices))
        if self.length is not None and longest is not None:
            agreed.clear()
            agreed[self.length] = longest
        if slot.index >= 0:
            self._place(slot)

    def _sampler_row(self) -> list[int]:
        return [0, 0, 0]

    def _check_samplers(
        self, ranks: Ranks, checksums: Any, sampler_ranks: Any, world_sizes: Any
    ) -> None:
        remedy = "Build the WindowSampler with the same data, window_size, caps and seed on each."
        ranks.agree(checksums, "a checksum of the WindowSampler's settings and epoch", remedy)
        if any(world_sizes) and (
            set(world_sizes) != {ranks.size} or len(set(sampler_ranks)) != ranks.size
        ):
            seats = [
                f"{int(r)} of {int(n)}" for r, n in zip(sampler_ranks, world_sizes, strict=True)
            ]
            raise AccumulationError(
                f"The WindowSamplers ({ranks.describe(seats)}) do not match the model's "
                f"{ranks.size} ranks, so samples would be lost or repeated. Build them after "
                "init_process_group, or pass rank= and world_size= of the data-parallel group."
            )

    def mark_after(self, slot: Slot) -> Position:
        """The point that follows a closing slot."""
        reach = self.reach if self.longest is None else self.longest
        return Position(slot.order, slot.index + 1, True, slot.exhausted, reach)

    def restart_after(self, slot: Slot) -> None:
        """Nothing up to this closing slot will ever need a replay."""
        self.start, self.carried, self.start_micro_step = self.mark_after(slot), [], 0

    def reached_its_end(self) -> bool:
        return bool(self.following or (self.slot is not None and self.slot.last))

    def unfinished(self) -> list[tuple[Position | None, int]]:
        """The batches of the unfinished window, for the next pass to carry."""
        slot = self.slot
        if slot is None or slot.index < 0 or self.start is None:
            return self.carried
        count = slot.index + (slot.entered or self.reached_its_end()) - self.start.index
        return [*self.carried, (self.start, count)] if count > 0 else self.carried


def _copied(batch: Any) -> Any:
    """Loops pop from batches and edit them, so filler is a copy wherever one can be made."""
    try:
        return copy.deepcopy(batch)
    except Exception:
        return batch
