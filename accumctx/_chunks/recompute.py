"""A forward that keeps no activations, and is run again when its backward needs them.

`torch.utils.checkpoint` does the same, but keeps several objects for each saved tensor. With a
small model that costs half as much as the second forward itself, and for every chunk it holds
more memory than the chunk's outputs do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._errors import AccumulationError
from .._torch import version

_AUTOCAST_DEVICES = ("cpu", "cuda")  # a function may move its work to these by itself


class Recomputation:
    """The chunks of one call. It holds the activations of one of them at a time."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        # The backward runs outside the loop's autocast, and perhaps in another thread.
        kinds = {*_AUTOCAST_DEVICES, *(device.type for device in devices)}
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        }
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._default_device = torch.get_default_device()
        # By the order in which they were saved, each with the version that it had then.
        self._activations: dict[int, tuple[Tensor, int]] = {}
        self._their_chunk: object = None

    def run(self, first: Callable[[], Any], again: Callable[[], Any]) -> Any:
        """`first()`, with a graph that calls `again()` for the tensors that it would have saved."""
        numbers, chunk, saved_at_first = itertools.count(), object(), None

        def unpack(number: int) -> Tensor:
            if chunk is not self._their_chunk or number not in self._activations:
                self._run_again(chunk, again, saved_at_first)
            tensor, saved_at = self._activations.pop(number)
            if version(tensor) != saved_at:  # torch leaves this check out for hooked tensors
                raise AccumulationError(
                    f"The function changed a tensor of shape {tuple(tensor.shape)} in place that "
                    "its backward needs, so the gradient would be wrong. Write h = h / n rather "
                    "than h /= n, and likewise for other in-place operations."
                )
            return tensor

        # The hook is `next(numbers, tensor)`: no Python runs, so torch.compile has none to trace.
        with saved_tensors_hooks(functools.partial(next, numbers), unpack):
            outputs = first()
        saved_at_first = next(numbers)
        return outputs

    def _run_again(self, chunk: object, again: Callable[[], Any], expected: int | None) -> None:
        activations: dict[int, tuple[Tensor, int]] = {}
        self._activations, self._their_chunk = {}, None

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def pack(tensor: Tensor) -> Tensor:
            kept = tensor.detach()
            activations[len(activations)] = kept, version(kept)
            return kept

        with ExitStack() as conditions:
            self._restore_conditions(conditions)
            conditions.enter_context(saved_tensors_hooks(pack, Tensor.detach))
            again()
        if expected is not None and len(activations) != expected:
            raise AccumulationError(
                "The function took another path when it ran again on the same chunk, so its "
                "gradient cannot be computed. Draw random numbers with torch rather than Python's "
                "random or NumPy, and change nothing that it reads until after micro.backward()."
            )
        self._activations, self._their_chunk = activations, chunk

    def _restore_conditions(self, conditions: ExitStack) -> None:
        conditions.enter_context(torch.enable_grad())
        if self._default_device.type != "cpu":
            conditions.enter_context(self._default_device)
        for kind, dtype in self._autocast.items():
            if dtype is not None or torch.is_autocast_enabled(kind):
                autocast = torch.autocast(kind, dtype, dtype is not None, self._caches_casts)
                conditions.enter_context(autocast)
