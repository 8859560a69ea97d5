"""A loader whose batches a WindowSampler plans."""

import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from .. import _randomness
from .._errors import AccumulationError
from .._sampler import Planned, WindowSampler
from . import loaders
from .reader import END, Failure, Position, Reader, SourceState
from .sources import Source

# A sampler can hold one pass's plan at a time. This is no field, as a lock cannot be copied.
_LENDING = threading.RLock()


class PlannedSource(Source):
    """A loader over a WindowSampler. A reader's `note` is the `Planned` of the batch last taken.

    Any window can be planned again from two numbers, so checkpoints hold only "epoch" and "window"
    or, between passes, "epoch" and "live_workers".
    """

    kind = "WindowSampler"
    resumable = True
    plans_filler = True

    def __init__(self, loader: Any, sampler: WindowSampler) -> None:
        super().__init__(loader)
        self.sampler = sampler
        self.world_size = sampler._world_size

    def batches_at(self, position: Position | None) -> int:
        """This rank's micro-batches in the whole of a pass that is read from `position`."""
        return self.sampler._count(self.epoch_at(position))

    def total_steps(self, epochs: int, position: Position | None, passes_before: int) -> int:
        """The windows in a run's first `epochs` passes, given where one of its passes starts.

        Epochs may differ, and `set_epoch` may have started the run at any of them.
        """
        first = max(0, self.epoch_at(position) - passes_before)
        return sum(map(self.sampler._count_windows, range(first, first + epochs)))

    def epoch_at(self, position: Position | None) -> int:
        """The sampler's epoch in a pass that is read from `position`."""
        if position is not None and position.begun and position.source_state:
            return int(position.source_state["epoch"])
        return self.sampler._epoch

    def length(self) -> None:
        return None  # the plan says where windows and the pass end; counting would be slow

    def identity(self) -> dict[str, Any]:
        return {"kind of loader": self.kind, **self.sampler._identity}

    def prepare(self, position: Position | None, epoch: int) -> None:
        if position is not None and position.source_state is not None:
            self.sampler.set_epoch(position.source_state["epoch"])
        elif self.sampler._epoch == 0:  # a loop that builds one for each pass needs new orders
            self.sampler.set_epoch(epoch)

    def note_training(self, position: Position | None) -> None:
        """The pass is no evaluation, so the next gets a new order unless `set_epoch` chose one."""
        if self.sampler._epoch == self.epoch_at(position):
            self.sampler._epoch += 1

    def fingerprint(self, position: Position | None) -> tuple[int, int, int, bool]:
        """For the ranks to compare: a checksum, a rank, a world size, and if that was given."""
        sampler, epoch = self.sampler, self.epoch_at(position)
        settings = self.identity(), sampler._batch_size, sampler._max_tokens, epoch
        checksum = zlib.crc32(repr(settings).encode())
        return checksum, sampler._rank, sampler._world_size, sampler._seat_is_given

    def between_passes(self, reader: Reader) -> SourceState:
        live_workers = getattr(self.loader, "persistent_workers", False)
        epoch = self.sampler._epoch
        # A resume from an epoch's last window has no batches. It counts as trained on only once
        # it has ended, so `note_training` has yet to move the sampler on.
        if reader.note is None and self.epoch_at(Position(reader.snapshot())) == epoch:
            epoch += 1
        return {"epoch": epoch, "live_workers": live_workers}

    def _open(self, position: Position) -> Reader:
        sampler, saved = self.sampler, position.source_state or {}
        start = saved if position.begun else {"epoch": sampler._epoch, "window": 0}
        notes: deque[Planned] = deque()

        def plan() -> Iterator[list[int]]:
            for planned in sampler._plan(start["epoch"], start["window"]):
                notes.append(planned)
                yield planned.indices

        def snapshot(note: Planned | None) -> SourceState:
            return start if note is None else {**start, "window": note.window + 1}

        # `iter()` draws a seed for the workers. The run that is being resumed drew it before it
        # was saved, so drawing it again would shift the loop's randomness.
        seed_was_drawn = position.begun or saved.get("live_workers", False)
        loaders.restore_randomness(self.loader, {"passes": start["epoch"]})  # it calls set_epoch
        with _LENDING, ExitStack() as undo:
            sampler._lent = plan()
            undo.callback(setattr, sampler, "_lent", None)
            with _randomness.forked() if seed_was_drawn else nullcontext():
                iterator = iter(self.loader)
            reader = Reader(iterator, snapshot, position.index, notes)
            first = reader.peek()  # without workers the sampler starts only now
        if first is not END and not notes:  # as with a StatefulDataLoader that the loop has loaded
            if type(first) is Failure:
                raise first.release()
            raise AccumulationError(
                "The loader did not start its WindowSampler anew, so window ends are unknown. "
                "Leave saving and resuming to the wrapped loader's state_dict()."
            )
        return reader


def window_sampler_of(loader: Any) -> WindowSampler | None:
    """The WindowSampler that plans this loader's batches. It raises if its windows would be lost.

    The loader is one, or has one, or holds a DataLoader that has, as a prefetcher does.
    """
    for holder in loaders.with_held(loader):
        if isinstance(holder, WindowSampler):
            return holder
        for depth, sampler in enumerate(loaders.samplers(holder)):
            if not isinstance(sampler, WindowSampler):
                continue
            if depth > 0:
                raise ValueError(
                    "The WindowSampler is being batched again, so its window ends would be lost. "
                    "Pass it as DataLoader(dataset, batch_sampler=sampler), not as sampler=. It "
                    "shares its batches out among the ranks itself, so keep its loader out of "
                    "accelerator.prepare()."
                )
            if not getattr(holder, "in_order", True):
                raise ValueError(
                    "in_order=False lets batches cross the WindowSampler's window ends. "
                    "Build the DataLoader with in_order=True."
                )
            return sampler
    if loaders.read_by(loader, WindowSampler) is not None:
        raise AccumulationError(
            f"This {type(loader).__name__} reads from a WindowSampler that wrap() cannot follow, "
            "so its windows would be ignored and its order would never change. Wrap the DataLoader "
            "itself, and change its batches, or fetch another loader's, inside the loop. A "
            "prefetcher may stand between them if it keeps the DataLoader in an attribute."
        )
    return None
