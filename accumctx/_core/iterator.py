"""The iterator that a loop over a wrapped loader holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .._data import Failure
from .endings import leave_closing_batch
from .passes import TRAINING, Pass
from .progress import Turn
from .run import Run


class BatchIterator(Iterator[Any]):
    """Yields one pass's batches, and tells the run how far the loop has come.

    It is not a generator, as it must outlive a batch that fails to load, like a DataLoader's:

        try:
            batch = next(batches)
        except OSError:
            continue

    Such a batch keeps its place in its window, as one that the loop skipped.
    """

    def __init__(self, run: Run, open_pass: Callable[[], Pass]) -> None:
        self._run = run
        self._open_pass = open_pass
        self._pass: Pass | None = None  # from the first `next` until it is closed
        self._turns: Iterator[Turn] = iter(())
        self._turn: Turn | None = None
        self._closed = False
        self._busy = False

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        if self._busy:
            raise ValueError("This iterator is already executing. Read it from one thread.")
        self._busy = True
        run, pass_, turn = self._run, self._pass, self._turn
        try:
            if pass_ is None:
                pass_ = self._pass = self._open_pass()
                self._turns = pass_.turns()
            elif turn is not None and turn.slot.closing and pass_.phase is TRAINING:
                leave_closing_batch(run, pass_, turn)
            turn = self._turn = next(self._turns, None)
            if turn is None:
                run.end_pass(pass_)
                raise StopIteration
            if not pass_.windows_cut:
                run.guards.first_batch_read(pass_, turn)
            if pass_.phase is not TRAINING:
                run.note_visit(pass_)
        except BaseException:
            self.close()
            raise
        finally:
            self._busy = False
        batch = pass_.feed.batch
        if type(batch) is Failure:
            del self  # or the traceback would keep open a pass whose `for` loop the error ends
            raise batch.release()
        return batch

    def close(self) -> None:
        """Leave the pass, as `break` does, and let go of the loader's workers."""
        pass_, self._pass = self._pass, None
        self._closed, self._turns = True, iter(())
        if pass_ is not None:
            self._run.close_pass(pass_)

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A pass cannot be copied or pickled. Save the loader's state_dict().")
