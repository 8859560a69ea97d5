"""A pass whose windows, filler and end a WindowSampler has planned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ._data import END, PlannedSource, Reader
from ._passes import Pass
from ._position import Slot


class PlannedPass(Pass):
    _source: PlannedSource

    def _own_batches(self, reader: Reader, index: int) -> Iterator[Any]:
        if self.training:  # since a replayed batch
            self._advance_sampler()
        windows = self._source.windows
        while (batch := reader.take()) is not END:
            planned = reader.note
            slot = Slot(index, planned.micro_step, planned.steps, self.global_step)
            slot.last = slot.closing and planned.window + 1 == windows
            if slot.closing:
                slot.order = reader.snapshot()
            yield self._present(slot, batch, reader)
            index += 1
            if slot.closing:
                self._next_window()

    def _present(self, slot: Slot, batch: Any, reader: Reader) -> Any:
        slot.filler = batch is END or reader.note.filler
        return super()._present(slot, batch, reader)

    def _place(self, slot: Slot) -> None:
        pass

    def sampler_epoch(self) -> int:
        return self._source.epoch_at(self.start)

    def begin_training(self, global_step: int) -> None:
        super().begin_training(global_step)
        if self.slot is None or self.slot.index >= 0:  # a replay has yet to open its own epoch
            self._advance_sampler()

    def _advance_sampler(self) -> None:
        self._source.advance_past(self.sampler_epoch())

    def _sampler_row(self) -> list[int]:
        return list(self._source.fingerprint(self.sampler_epoch()))
