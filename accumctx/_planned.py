"""A pass whose windows, filler and end a WindowSampler has planned."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from ._passes import Pass
from ._position import Slot
from ._reader import END, Reader
from ._resumable import PlannedSource


class PlannedPass(Pass):
    _source: PlannedSource

    def _own_batches(self, reader: Reader, index: int) -> Iterator[Any]:
        if self.training:  # since a replayed batch
            self._advance_sampler()
        windows = self._source.sampler._windows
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
        order = self.start.order if self.start and self.start.begun else None
        return int(order["epoch"]) if order else self._source.sampler._epoch

    def begin_training(self, global_step: int) -> None:
        super().begin_training(global_step)
        if self.slot is None or self.slot.index >= 0:  # a replay has yet to open its own epoch
            self._advance_sampler()

    def _advance_sampler(self) -> None:
        sampler = self._source.sampler
        if sampler._epoch == self.sampler_epoch():
            sampler._epoch += 1

    def _sampler_row(self) -> list[int]:
        sampler = self._source.sampler
        settings = self.identity, sampler._batch_size, sampler._max_tokens, self.sampler_epoch()
        checksum = zlib.crc32(repr(settings).encode())
        return [checksum, sampler._rank, sampler._world_size]
