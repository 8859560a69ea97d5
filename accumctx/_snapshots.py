"""What a forward reads and changes besides its batch, saved so that it can be run again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ._model import Model
from ._randomness import SavedGenerators
from ._torch import local, version

_SMALL = 1 << 14  # values in a buffer; statistics and counters have fewer
_KERNELS = ("flash", "mem_efficient", "math", "cudnn")  # of attention, on the CPU too


class SavedValues:
    """Copies of some dense tensors, each on its own device, which can be restored many times.

    On an accelerator, saving and restoring each take one `foreach` call for a dtype, and never
    wait for the device. A tensor that is given twice is copied once.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # `.data` has its own count of writes, so a graph that saved the tensor stays usable. It
        # also keeps today's memory and shape, should the tensor be given others.
        self._originals = [(tensor, tensor.data) for tensor in dict.fromkeys(tensors)]
        groups: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for _, data in self._originals:
            groups[data.device, data.dtype].append(writable(local(data)))
        self._groups = [(group, [*map(torch.empty_like, group)]) for group in groups.values()]
        for group, copies in self._groups:
            torch._foreach_copy_(copies, group)

    def restore(self) -> None:
        for group, copies in self._groups:
            if group[0].is_cpu:
                _write_if_changed(group, copies)
            else:
                torch._foreach_copy_(group, copies)
        for tensor, data in self._originals:
            # A forward may assign to `.data`, and quantization observers resize their buffers.
            tensor.data = data


def _write_if_changed(tensors: list[Tensor], copies: list[Tensor]) -> None:
    """A write to a table from `np.load(path, mmap_mode="r")` would end the process."""
    for tensor, values in zip(tensors, copies, strict=True):
        if not torch.equal(tensor, values):
            tensor.copy_(values)


def writable(tensor: Tensor) -> Tensor:
    """A view without the repeats that `expand` makes, as torch refuses to write to those."""
    if 0 not in tensor.stride() or not tensor.numel():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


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
