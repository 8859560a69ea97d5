"""Putting a model back as it was before `check` ran it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._buffers import SavedValues, writable

Base = frozenset[Tensor]  # the parameters that must not be copied on their device


def remember(model: nn.Module, base: Base) -> Callable[[], None]:
    """Returns a function that undoes whatever forwards have changed since this call.

    That covers parameters, buffers, and attributes such as the mode or a cached table's length.
    The values of `base` are left out.
    """
    modes = [(module, module.training) for module in model.modules()]
    # A module registers its buffers and layers in dicts among its attributes.
    registries = [
        (registry, registry.copy())
        for module in model.modules()
        for registry in (vars(module), *vars(module).values())
        if type(registry) in (dict, OrderedDict, set)
    ]
    tensors = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        )
    ]
    values = SavedValues(
        tensor for _, _, tensor in tensors if tensor.layout is torch.strided and tensor not in base
    )

    def reset() -> None:
        for registry, saved in registries:
            registry.clear()
            registry.update(saved)
        for module, training in modes:
            module.training = training  # a scripted module keeps it elsewhere
        for module, name, tensor in tensors:
            setattr(module, name, tensor)
        values.restore()

    return reset


@contextmanager
def frozen_base(model: nn.Module, run: Callable[[Base], object]) -> Iterator[Base]:
    """Gives the frozen parameters on accelerators that one `run` leaves unchanged.

    They may fill their device, as under LoRA, so their one copy is on the host, and they are put
    back only on leaving. Frozen ones that a forward does change, such as a teacher's moving
    average, are left to `remember`.
    """
    copies = {
        param: writable(param.data).cpu()
        for param in model.parameters()
        if param.layout is torch.strided
        and not (param.requires_grad or param.is_cpu or param.is_meta)
    }

    def put_back() -> set[Tensor]:
        changed: set[Tensor] = set()
        for param, values in copies.items():
            if not torch.equal(writable(param.data).cpu(), values):
                writable(param.data).copy_(values)
                changed.add(param)
        return changed

    try:
        if copies:
            run(frozenset(copies))
        yield frozenset(copies) - put_back()
    finally:
        put_back()
