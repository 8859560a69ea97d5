"""Telling the training pass from evaluations and peeks over the same loader."""

from __future__ import annotations

import threading
import weakref

from ._errors import AccumulationError
from ._passes import Pass
from ._position import Slot


class Visitors:
    """The running passes in which no block has been entered."""

    def __init__(self) -> None:
        # Latest batch last, each with the training pass's slot at that time.
        self._yielded: dict[Pass, Slot | None] = {}
        # Those that began from the run's present bookmark, and so may still be trained on.
        self.eligible: weakref.WeakSet[Pass] = weakref.WeakSet()

    def yielded(self, visitor: Pass, training: Pass | None) -> None:
        self._yielded.pop(visitor, None)
        visitor.thread = threading.get_ident()
        self._yielded[visitor] = training.slot if training else None

    def forget(self, visitor: Pass) -> None:
        self._yielded.pop(visitor, None)

    def newest(self, *, any_thread: bool) -> Pass | None:
        visitors, thread = list(self._yielded)[::-1], threading.get_ident()
        mine = (visitor for visitor in visitors if visitor.thread == thread)
        return next(mine, visitors[0] if any_thread and visitors else None)

    def choose(self, training: Pass | None, last_block: Slot | None) -> Pass | None:
        """The pass whose current batch a model's block is about, given where its last one was."""
        if training is not None and not training.live:
            training = None
        if not self._yielded:
            return training
        visitor = self.newest(any_thread=training is None)
        if training is None or visitor is None:
            return training or visitor
        if self._yielded.get(visitor) is not training.slot:
            return training
        # Either the visitor is a peek that is being kept, or `training` was left but is kept.
        if last_block is training.slot:
            return visitor
        self.eligible.discard(visitor)
        return training

    def promote(self, visitor: Pass) -> None:
        if visitor not in self.eligible:
            raise AccumulationError(
                "This block belongs to a pass that another pass over the same loader, or "
                "load_state_dict(), has overtaken, so its windows would be cut in the wrong "
                "places. Train on one pass of a loader at a time, enter no block in an "
                "evaluation, and let go of an iterator before you start the next."
            )
        self.forget(visitor)
        self.outdate()

    def outdate(self) -> None:
        self.eligible = weakref.WeakSet()  # not clear(): another thread may be adding to it
