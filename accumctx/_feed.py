"""One pass's batches on this rank, drawn out with filler to the length of the longest rank's."""

from typing import Any

from ._batches import checksum
from ._data import END, Failure, Position, Source, loaders
from ._data.reader import AFRESH, SourceState, copy_of
from ._data.stateful import StatefulSource
from ._distributed.ranks import Occasion, Ranks
from ._errors import AccumulationError
from ._torch import world


class Feed:
    def __init__(self, source: Source, known_length: int, *, reads_windows: bool) -> None:
        self.batch = END  # the one last taken
        self.is_filler = False
        self.ranks: Ranks | None = None  # once they have met; the longest's then sets `length`
        self._known_length = known_length  # what some rank has at least, by a checkpoint or a poll
        self._set_length(source.length())
        self._reads_windows = reads_windows
        self.first_shared_place = 0  # the first batch at which every rank had entered a block
        self._has_peers = world()[1] > 1
        self._window_end: tuple[SourceState | None, bool] | None = None
        self._spare = END  # a batch to make filler from
        # These two keep a loader's workers alive, so `close` lets go of them.
        self.source: Any = source
        self.reader: Any = None

    def _set_length(self, own_length: int | None) -> None:
        self.own_length = own_length
        self.length = None if own_length is None else max(own_length, self._known_length)

    # Opening and closing

    def seek(self, position: Position | None) -> None:
        """Start reading there, in this pass or in an earlier one that gave to its first window."""
        self._close_reader()
        self.reader = self.source.open(position or AFRESH)

    def open(self, position: Position | None) -> Position:
        """Start reading the pass itself. Returns a point from which it could be read again."""
        self.seek(position)
        reader = self.reader
        if self.ranks is None:  # a sampler that packs its batches anew may have changed it
            self._set_length(reader.length)
        reader.length = self.own_length
        is_read_ahead = self._reads_windows or self.own_length is None
        if is_read_ahead and loaders.may_reuse_memory(self.source.loader):
            reader.keep_copies()
        if position is not None and position.begun and reader.start_state is None:
            return position  # else it was not found, and the pass starts again
        return Position(reader.start_state or reader.snapshot())

    def finish(self) -> Position:
        """Run the loader to its end, as a plain loop would. Returns the next pass's start."""
        reader = self.reader
        while reader.length is not None and reader.taken <= reader.length:
            batch = reader.take()
            if batch is END:
                break
            if type(batch) is Failure:  # even of a batch that tail="drop" leaves out
                raise batch.release()
        self._check_length()
        self.source.check_not_used_up(reader)
        return Position(self.source.between_passes(reader), begun=False)

    def finish_unread(self) -> Position | None:
        """The same for a loop that has taken its last batch, and asks for no more."""
        reader = self.reader
        if isinstance(self.source, StatefulSource) and reader.taken < (reader.length or 0):
            return None  # its own state would resume with the batches that tail="drop" leaves out
        return Position(self.source.between_passes(reader), begun=False)

    def close(self) -> None:
        self._close_reader()
        self.source = None
        self.batch = self._spare = END

    def _close_reader(self) -> None:
        if self.reader is not None:
            self.source.close(self.reader)
            self.reader = None

    # Batches

    def take(self, place: int, *, is_evaluation: bool) -> bool:
        """Move to the next batch, and say whether there was one."""
        # An evaluation may gather the ranks' batches, and then needs them to be of one size.
        self.reader.keeps_repeats = is_evaluation
        batch = self.reader.take()
        if batch is END:
            self._check_length()
            if self.length is None and place >= self._known_length:
                return False
        elif self._has_peers and self._spare is END and not self.source.plans_filler:
            self._spare = END if type(batch) is Failure else copy_of(batch)
        self.hold(batch)
        return True

    def hold(self, batch: Any) -> None:
        """Make what the reader gave the current batch, with filler in place of END."""
        if batch is END and self._spare is END:  # this rank resumed with no batch left
            self._spare = self.source.any_batch()
        # A copy, as loops pop from batches and edit them.
        self.batch = copy_of(self._spare) if batch is END else batch
        self.is_filler = batch is END or self.reader.is_filler
        self._window_end = None

    def _check_length(self) -> None:
        reader = self.reader
        if reader.length is not None and reader.taken != reader.length:
            got = "more" if reader.taken > reader.length else reader.taken
            raise AccumulationError(
                f"len(loader) is {reader.length}, but it yielded {got} batches, so the last window "
                "ends in the wrong place. Correct its sampler's __len__, or remove it to have a "
                "stream. If an error cut it short, catch that in the dataset's __getitem__."
            )

    def read_window(self, place: int, batches_to_come: int) -> list[tuple[int, Any]]:
        """The batch last taken and the rest of its window, by place, without filler."""
        is_real = not self.is_filler and type(self.batch) is not Failure
        window = [(0, self.batch)] * is_real + self.reader.read_ahead(batches_to_come)
        return [(place + distance, batch) for distance, batch in window]

    def samples_fetched(self) -> int | None:
        """How many the loader put into the batch last taken, if it is known."""
        is_known = self.reader is not None and not self.is_filler
        return self.source.samples_fetched(self.reader) if is_known else None

    def stacks_samples(self) -> bool:
        return self.source is not None and self.source.stacks_samples

    # Samples that would count twice

    def first_batch_checksum(self) -> int:
        """For the ranks to compare, if nothing says that they read different data; else 0."""
        # The spare is that batch as it was before the loop could change it.
        return checksum(self._spare) if loaders.has_default_sampler(self.source.loader) else 0

    def explain(self, error: BaseException) -> AccumulationError | None:
        """A better error, if the loop's came of cutting the batch last taken down to one row."""
        reader = self.reader
        is_one_row = reader is not None and reader.real_samples.get(reader.taken) == 1
        if not (is_one_row and "more than 1 value per channel" in str(error)):
            return None
        return AccumulationError(
            "Without the samples that are repeated to even out the ranks, this rank's last batch "
            f"has one row, which BatchNorm refuses in training mode. {reader.repeats.remedy}"
        )

    # The end of the pass

    def may_be_longer_elsewhere(self, place: int) -> bool:
        """Whether other ranks, which have yet to be asked, may make the pass longer."""
        return self._has_peers and place == 0 and self.batch is END

    def stream_ends(self, place: int, *, read_ahead: bool) -> bool | None:
        """Whether the batch last taken is a stream's last; None if that was not looked into."""
        if self.ranks is None and not read_ahead:
            return None
        if self.ranks is None:
            return place + 1 >= self._known_length and not self.reader.has_more()
        # A rank that skipped its first batches has seen more, and was not there to be asked.
        last = place >= self.first_shared_place and not any(
            self.ranks.gather_number(Occasion.READING_A_STREAM, self.reader.has_more())
        )
        self._known_length = place + (1 if last else 2)
        return last

    # Checkpoints

    def mark_window_end(self) -> None:
        """Remember the point after the batch last taken."""
        if self._window_end is None:
            self._window_end = self.reader.snapshot(), self.reader.exhausted

    def position_after(self, place: int) -> Position:
        """The point that follows the batch last taken, which closes a window."""
        source_state, exhausted = self._window_end or (None, False)
        known_length = self._known_length if self.length is None else self.length
        return Position(source_state, place + 1, True, exhausted, known_length)
