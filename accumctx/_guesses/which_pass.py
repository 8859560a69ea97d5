"""Telling the training pass from evaluations and peeks over the same loader."""

from __future__ import annotations

import threading
import weakref
from typing import Any, Generic, NamedTuple, Protocol, TypeVar


class PassLike(Protocol):
    """All that is looked at of a pass."""

    turn: Any
    running: bool


Pass = TypeVar("Pass", bound=PassLike)


class _Sighting(NamedTuple):
    """The circumstances in which a visitor yielded its latest batch."""

    thread: int
    training_turn: object  # where the training pass stood


class Visitors(Generic[Pass]):
    """The running passes in which no block has been entered.

    Question: `accumulate` is given the loader, not the batch. Which of the loader's running
        passes is a block about?
    Evidence: which pass yielded last and in which thread, and whether the model has already had a
        block on the training pass's batch.
    If wrong: windows are cut at another pass's places. The pass that was passed over is
        overtaken, so its next block raises.
    """

    def __init__(self) -> None:
        self.sightings: dict[Pass, _Sighting] = {}  # the latest comes last
        # Those that began at the run's present resume point, and so may still be trained on.
        self._eligible: weakref.WeakSet[Pass] = weakref.WeakSet()

    def began(self, visitor: Pass) -> None:
        self._eligible.add(visitor)

    def yielded(self, visitor: Pass, training: Pass | None) -> None:
        self.sightings.pop(visitor, None)
        turn = None if training is None else training.turn
        self.sightings[visitor] = _Sighting(threading.get_ident(), turn)

    def forget(self, visitor: Pass) -> None:
        self.sightings.pop(visitor, None)

    def is_eligible(self, visitor: Pass) -> bool:
        return visitor in self._eligible

    def overtake_all(self) -> None:
        """The run has moved on from where they began."""
        self._eligible = weakref.WeakSet()  # not clear(): another thread may be adding to it

    def ran_in_another_thread(self, visitor: Pass) -> bool:
        sighting = self.sightings.get(visitor)
        return sighting is not None and sighting.thread != threading.get_ident()

    def newest(self, *, any_thread: bool) -> Pass | None:
        """The visitor that yielded last in this thread, or else, if allowed, in any."""
        sightings, thread = list(self.sightings.items())[::-1], threading.get_ident()
        mine = (visitor for visitor, sighting in sightings if sighting.thread == thread)
        return next(mine, sightings[0][0] if any_thread and sightings else None)

    def choose(self, training: Pass | None, turn_of_last_block: object) -> Pass | None:
        """The pass whose current batch a model's block is about."""
        if training is not None and not training.running:
            training = None
        visitor = self.newest(any_thread=training is None)
        if training is None or visitor is None:
            return training or visitor
        if self.sightings[visitor].training_turn is not training.turn:
            return training  # it has moved since the visitor did
        # Both iterators are being kept, and the visitor moved last. Either the old pass was left:
        #     old = iter(train); block(next(old)); for batch in train: block(batch)
        if turn_of_last_block is training.turn:
            return visitor
        # or the visitor is a peek between a batch and its block:
        #     for batch in train: peek = iter(train); next(peek); block(batch)
        self._eligible.discard(visitor)
        return training


class ReadAhead:
    """Notices a prefetcher outside `wrap`.

    Question: a block has come after its pass has ended. Is its batch one that was read ahead?
    Evidence: as many batches at the start of that pass had no block.
    If wrong: a block outside its loop trains, with a warning, where it should have raised.
    """

    def __init__(self) -> None:
        self._late_blocks_due = 0

    def training_began(self, batches_without_block: int) -> None:
        self._late_blocks_due = batches_without_block

    def is_suspected(self) -> bool:
        return self._late_blocks_due > 0

    def note_late_block(self) -> None:
        self._late_blocks_due -= 1
