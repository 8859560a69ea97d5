"""Reading one pass: the next batch, a careful look ahead, and the point that it has reached."""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._batches import owned
from .._errors import AccumulationError
from .repeats import Repeats

# What a source needs to repeat a pass: plain data of its own design, which checkpoints hold.
SourceState = dict[str, Any]


class Position(NamedTuple):
    """A point in a loader's data from which reading can start again.

    Checkpoints hold its fields in this order.
    """

    source_state: SourceState | None  # from `Reader.snapshot`, or from `Source.between_passes`
    # The batches of the pass that lie behind it, filler included.
    index: int = 0  # type: ignore[assignment]  # it hides tuple.index
    begun: bool = True  # False between passes, where the next pass's order is yet to be drawn
    exhausted: bool = False  # this rank has no data left in the pass
    known_length: int = 0  # the batches that the pass is known to have on its longest rank


AFRESH = Position(None, begun=False)


class _NoBatch(enum.Enum):
    """Stands where a batch would. None may be a batch, and an enum keeps its identity in a copy."""

    END = enum.auto()


END: Any = _NoBatch.END


class Failure:
    """Stands for a batch whose loading raised. It has a place in the pass, as any batch has."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def release(self) -> Exception:
        """Give the error up. Its traceback leads back here, and that cycle would keep workers."""
        return self._errors.pop()


class Reader:
    """One pass over a loader. It counts the batches, and can tell whether another follows.

    Each sample comes once: repeats are cut off, and a batch of nothing else `is_filler`.

    A sampler runs ahead of the workers, so its `notes` on the batches wait for them in a queue.
    `snapshot` makes the source's state from the note on the batch last taken.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        snapshot: Callable[[Any], SourceState | None] = lambda note: None,
        taken: int = 0,
        notes: deque[Any] | None = None,
    ) -> None:
        self.iterator = iterator
        self._attempts = _attempts(iterator)
        self.taken = taken  # it starts with the batches that came before the iterator's first
        self.length: int | None = None  # batches in the pass; None for a stream
        self.note: Any = None  # on the batch last taken
        self.is_filler = False  # that batch only keeps the ranks in step
        self.repeats: Repeats | None = None
        self.keeps_repeats = False  # where they share a batch with real samples
        self.real_samples: dict[int, int] = {}  # of a batch that had repeats, by its `taken`
        self.exhausted = False  # the iterator has been seen to end
        self.iterator_reused = False  # a later pass has been handed the same iterator
        self.start_state: SourceState | None = None  # a snapshot from before `peek` moved it
        self._snapshot = snapshot
        self._notes = notes
        self._pass_token = pass_token(iterator)
        self._ahead: deque[Any] = deque()  # batches, Failures and perhaps END: read, but not taken
        self._copies = False

    def take(self) -> Any:
        """The next batch, a `Failure` in its place, or END."""
        batch = self._ahead.popleft() if self._ahead else self._pull()
        if batch is not END:
            self.taken += 1
            if self._notes:
                self.note = self._notes.popleft()
            self.is_filler = self.real_samples.get(self.taken) == 0 or (
                self.note is not None and self.note.filler
            )
        return batch

    def has_more(self) -> bool:
        """Whether a batch follows the one last taken. Only a stream has to read it to know."""
        if self.length is not None:
            return self.taken < self.length
        if not self._ahead and not self.exhausted:
            with suppress(AccumulationError):  # `take` raises it again: let this batch train first
                self._ahead.append(self._pull())
        return self._ahead[0] is not END if self._ahead else not self.exhausted

    def read_ahead(self, count: int) -> list[tuple[int, Any]]:
        """Read the next `count` batches, or as many as there are, and keep them.

        Returns those that are no filler and did not fail, each with its distance from here.
        """
        if self.length is not None:
            count = min(count, self.length - self.taken)
        while len(self._ahead) < count and not (self._ahead and self._ahead[-1] is END):
            self._ahead.append(self._pull())
        notes = itertools.chain(self._notes or (), itertools.repeat(None))
        return [
            (distance, batch)
            for distance, batch, note in zip(range(1, count + 1), self._ahead, notes, strict=False)
            if not isinstance(batch, (_NoBatch, Failure))
            and self.real_samples.get(self.taken + distance) != 0
            and not (note is not None and note.filler)
        ]

    def keep_copies(self) -> None:
        """Copy each batch before the next is read, which may refill the same buffer."""
        self._copies = True
        self._ahead = deque(copy_of(batch) for batch in self._ahead)

    def snapshot(self) -> SourceState | None:
        """What is needed to go on after the batch last taken. Ask before looking ahead."""
        return self._snapshot(self.note)

    def leave_out(self, repeats: Repeats | None) -> None:
        """Start cutting these off, in a batch that has been read already too."""
        self.repeats = repeats
        if self._ahead:
            self._ahead[0] = self._without_repeats(self._ahead[0], self.taken + 1)

    def check_repeats(self) -> None:
        """Its samples are about to be counted."""
        if type(self.repeats) is Repeats:
            raise AccumulationError(
                f"This {type(self.repeats.loader).__name__} repeats samples to even out the ranks, "
                "and wrap() cannot tell where they are in its batches, so they would count twice. "
                f"{self.repeats.remedy}"
            )

    def put_back(self, *batches: Any) -> None:
        self._ahead.extendleft(reversed(batches))

    def peek(self) -> Any:
        """What `take` will give. Reading it now makes a lazy loader draw its order."""
        if not self._ahead:
            self._ahead.append(self._pull())
            self.exhausted = False  # only a pass that has asked for more has seen the end
        return self._ahead[0]

    def close(self) -> list[Any]:
        """Give up the batches that were read ahead."""
        ahead, self._ahead = self._ahead, deque()
        return [batch for batch in ahead if not isinstance(batch, (_NoBatch, Failure))]

    def _pull(self) -> Any:
        if self.exhausted:
            return END
        token = self._pass_token
        if self.iterator_reused or (token is not None and pass_token(self.iterator) is not token):
            # That does no harm if this pass had all of its batches:
            #     for batch in train:
            #         if train.state.end_of_dataloader:
            #             evaluate(train)
            if self.taken == self.length:
                self.exhausted = True
                return END
            raise AccumulationError(
                "Another pass over this loader has used this pass's iterator, so batches would be "
                "lost or repeated. A DataLoader with persistent_workers=True, like a generator, "
                "has only one. Give the nested loop a loader of its own."
            )
        batch = next(self._attempts)
        self.exhausted = batch is END
        if self.repeats is not None:
            batch = self._without_repeats(batch, self.taken + len(self._ahead) + 1)
        return copy_of(batch) if self._copies else batch

    def _without_repeats(self, batch: Any, number: int) -> Any:
        if self.repeats is None or isinstance(batch, (_NoBatch, Failure)):
            return batch
        real = self.repeats.real_samples(is_last=number == self.length)
        if real is None or (real and self.keeps_repeats):
            return batch
        self.real_samples[number] = len(real)
        return self.repeats.cut(batch, real) if real else batch


def copy_of(batch: Any) -> Any:
    try:
        return batch if isinstance(batch, (_NoBatch, Failure)) else owned(batch)
    except Exception:  # a batch that cannot be looked into is no reason to stop a loop
        return batch


def _attempts(iterator: Iterator[Any]) -> Iterator[Any]:
    """Each batch, or a `Failure` to be raised in its turn, and then END for ever.

    An error's traceback keeps all of its callers alive, but only as far up as a generator.
    """
    while True:
        try:
            yield next(iterator, END)
        except Exception as error:
            yield Failure(error)


def pass_token(iterator: object) -> object:
    """An object that is replaced when persistent workers' iterator is rewound, else None.

    It shows a loop over the unwrapped DataLoader, of which the source knows nothing. Both
    attributes are private to torch.
    """
    if getattr(iterator, "_persistent_workers", False):
        return getattr(iterator, "_sampler_iter", None)
    return None
