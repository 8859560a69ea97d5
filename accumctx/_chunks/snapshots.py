"""What a forward reads and changes besides its batch, saved so that it can be run again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._buffers import SavedValues, writable
from .._model import Model
from .._randomness import SavedGenerators
from .._torch import local, version

_SMALL = 1 << 14  # values in a buffer; statistics and counters have fewer
_KERNELS = ("flash", "mem_efficient", "math", "cudnn")  # of attention, on the CPU too


class Snapshot:
    """The random generators, the attention switches and a model's buffers, at one moment.

    A module's plain attributes go with its buffers, as one may hold the length of a cached table.
    """

    def __init__(self, model: Model) -> None:
        self._history = history = model.history
        self.generators = SavedGenerators(model.devices())
        self._switches = [getattr(torch.backends.cuda, f"{k}_sdp_enabled")() for k in _KERNELS]
        # `_buffers` is private, but the public walk gives no place to put a replaced one back.
        self._modules: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = [
            (m, dict(vars(m)), dict(m._buffers)) for m in model.modules if m._buffers
        ]
        buffers = [b for *_, table in self._modules for b in table.values() if _is_plain(b)]
        self._small = SavedValues(buffer for buffer in buffers if buffer.numel() <= _SMALL)

        # Large ones are mostly constant, and may fill their device, as quantised weights do. So
        # their copies are on the host, and after one window only of those that were written.
        if history.first_snapshot is None:
            history.first_snapshot = history.global_step
        copies_all = history.first_snapshot == history.global_step
        self._versions = {buffer: version(buffer) for buffer in buffers if buffer.numel() > _SMALL}
        self._large = {
            buffer: _values(buffer).to("cpu", copy=True)
            for buffer in self._versions
            if copies_all or id(buffer) in history.written_buffers
        }

    def note_writes(self) -> None:
        """After a forward."""
        counted = [buffer for buffer, count in self._versions.items() if version(buffer) != count]
        self._history.written_buffers.update(map(id, counted + self._changed()))
        self._large = {
            b: v for b, v in self._large.items() if id(b) in self._history.written_buffers
        }

    def _changed(self) -> list[Tensor]:
        return [b for b, values in self._large.items() if not torch.equal(_values(b).cpu(), values)]

    def restore(self) -> None:
        self.generators.restore()
        for kernel, is_on in zip(_KERNELS, self._switches, strict=True):
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_on)
        for module, attributes, buffers in self._modules:
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():  # a scripted module's table has no update()
                module._buffers[name] = buffer
        self._small.restore()
        for buffer in self._changed():
            _values(buffer).copy_(self._large[buffer])


@contextmanager
def leaving_no_trace(model: Model) -> Iterator[Snapshot]:
    now = Snapshot(model)
    try:
        yield now
    finally:
        now.restore()


def _is_plain(buffer: Tensor | None) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer):
        return False
    return not (buffer.is_sparse or buffer.is_meta)


def _values(buffer: Tensor) -> Tensor:
    return writable(local(buffer.data))
