"""What a forward changes besides its outputs, saved so that it can be run again."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._buffers import SavedValues
from .._model import Model
from .._randomness import SavedGenerators
from .._torch import version

_SMALL = 1 << 16  # values in a buffer; statistics and counters have fewer


class SideEffects:
    """Knows where a model's forward may leave a trace: its devices' generators, and its buffers."""

    def __init__(self, model: Model) -> None:
        self.devices = {param.device for param in model.params}
        # Private, as the public walk gives no place to put a replaced buffer back.
        self.tables: list[dict[str, Any]] = [m._buffers for m in model.modules if m._buffers]
        self._generators = SavedGenerators(self.devices)

    def save_generators(self) -> SavedGenerators:
        """Chunks that draw nothing share one copy of the states."""
        if (now := SavedGenerators(self.devices)) != self._generators:
            self._generators = now
        return self._generators


class Snapshot:
    """torch's generators and a model's buffers, at one moment."""

    def __init__(self, effects: SideEffects) -> None:
        self._generators = effects.save_generators()
        self._tables = [(table, dict(table)) for table in effects.tables]
        buffers = [b for table in effects.tables for b in table.values() if _has_plain_values(b)]
        large = [buffer for buffer in buffers if buffer.numel() > _SMALL]
        self._small = SavedValues(buffer for buffer in buffers if buffer.numel() <= _SMALL)
        self._large = SavedValues(large)
        self._versions = {buffer: version(buffer) for buffer in buffers}
        self._written: set[Tensor] = set()

    def note_forward_done(self) -> None:
        self._written = {b for b, count in self._versions.items() if version(b) != count}
        # A copy for each chunk of a large table would outgrow the chunks.
        if all(buffer.numel() <= _SMALL for buffer in self._written):
            self._large = SavedValues([])

    def restore(self) -> None:
        self._generators.restore()
        self._fill_tables({})  # a forward may assign a new tensor to a buffer
        self._small.restore()
        self._large.restore()

    def lend_copies(self) -> None:
        """Give the model copies of the buffers that its forward writes, until the next `restore`.

        The graph of `y * self.gain.mul_(0.9)` keeps that tensor, so it must keep its value too.
        """
        self._fill_tables({buffer: buffer.detach().clone() for buffer in self._written})

    def _fill_tables(self, copies: dict[Tensor, Tensor]) -> None:
        for table, entries in self._tables:
            for name, buffer in entries.items():  # a scripted module's table has no update()
                table[name] = copies.get(buffer, buffer)


def _has_plain_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not (buffer.is_sparse or nn.parameter.is_lazy(buffer))
