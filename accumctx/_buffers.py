"""Saving the values of tensors that a forward changes in place, and putting them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ._torch import local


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
