"""Watching the operators that a loss runs. This rests on torch's private dispatch mode."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_DRAWS = ("rand", "normal", "uniform", "exponential")  # how those operators' names begin


class Observer(TorchDispatchMode):
    """Notes the dtypes and the random operators of a run. With `pin`, draws are made constant."""

    def __init__(self, pin: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        self.random_layers: dict[str, None] = {}  # a set that keeps its order
        self._pin = pin
        self._running = ["loss_fn"]  # the names of the layers that are running, innermost last

    def follow(self, layer: nn.Module, name: str, hooks: ExitStack) -> None:
        """Put the draws that `layer` makes down to `name`, until `hooks` closes."""

        def enter(*_: Any) -> None:
            self._running.append(name)

        def leave(*_: Any) -> None:
            self._running.pop()

        hooks.callback(layer.register_forward_pre_hook(enter).remove)
        hooks.callback(layer.register_forward_hook(leave).remove)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op.__name__
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        # A fused dropout, attention or RNN kernel is tagged as random even at a rate of 0. Its
        # backward may not be tagged at all, though it takes the rate and makes the mask again.
        rate, names = _dropout_argument(name), argument_names(op)
        if rate in names:
            named = dict(zip(names, args, strict=False)) | kwargs
            is_random = bool(named.get(rate))
            if is_random and self._pin:
                args, kwargs = (), named | {rate: 0.0}
        result = op(*args, **kwargs)
        if is_random:
            self.random_layers[self._running[-1]] = None
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if is_random and self._pin:
                return _pinned(name, result)
        return result


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _dropout_argument(op_name: str) -> str:
    """What this operator calls its dropout rate, if it has one."""
    if "attention" in op_name:
        return "dropout_p"
    return "p" if "dropout" in op_name else "dropout"


def _pinned(op_name: str, drawn: Tensor) -> Tensor:
    """A constant in place of what was drawn, for the operators that have a harmless one."""
    if op_name.startswith("randperm"):
        return drawn.sort().values
    if op_name.startswith("bernoulli"):
        drawn.fill_(1)  # a dropout mask that keeps everything
    elif op_name.startswith(_DRAWS):
        drawn.fill_(0.5)
    return drawn
