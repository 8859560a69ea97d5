"""Putting a model back as it was before `check` ran it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn


def remember(model: nn.Module) -> Callable[[], None]:
    """Returns a function that undoes whatever forwards have changed since this call.

    That covers parameters, buffers, and attributes such as the mode or a cached table's length.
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
        (module, name, tensor, tensor.detach().clone())
        for module in model.modules()
        for name, tensor in (
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        )
    ]

    def reset() -> None:
        for registry, saved in registries:
            registry.clear()
            registry.update(saved)
        for module, training in modes:
            module.training = training  # a scripted module keeps it elsewhere
        for module, name, tensor, values in tensors:
            setattr(module, name, tensor)
            if tensor.shape != values.shape:  # quantization observers resize theirs
                tensor.data = values.clone()
            elif tensor.layout is torch.strided and not torch.equal(tensor, values):
                tensor.data.copy_(values)  # `.data`: the caller may hold a graph that saved it

    return reset
