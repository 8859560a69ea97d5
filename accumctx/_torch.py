"""The private tensor and autograd APIs that several modules need.

One with a single user sits beside that user. tests/compat/test_private.py fails when any changes.
"""

from __future__ import annotations

import contextvars
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

HALVES = (torch.float16, torch.bfloat16)

# torch does not export these base classes, so they are reached through a public subclass.
BatchNorm: Any = nn.BatchNorm1d.__base__
RunningNorm: Any = BatchNorm.__base__  # with InstanceNorm: the layers that may keep statistics

_engine = getattr(torch.autograd.Variable, "_execution_engine", None)
_storage_users: Any = getattr(torch._C, "_storage_Use_Count", None)  # not in all older builds
_autograd_log = logging.getLogger("torch.autograd.graph")

# A parameter, its gradient, the tensor that counts writes to that gradient, and the count.
Stamp = tuple[Tensor, Any, Any, int]


def version(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def stamp(params: Iterable[Tensor]) -> list[Stamp]:
    """Note each parameter's gradient, so that `outdated` can tell if it changes."""
    stamps: list[Stamp] = []
    for param in params:
        grad = param.grad
        if grad is None:
            stamps.append((param, None, None, 0))
        else:
            # A DTensor's own count misses writes to its shard.
            shard: Any = grad if type(grad) is Tensor else getattr(grad, "_local_tensor", grad)
            stamps.append((param, grad, shard, shard._version))
    return stamps


def outdated(stamps: list[Stamp]) -> list[Stamp]:
    """The stamps whose gradient has since been replaced or written."""
    found = []
    for entry in stamps:
        param, grad, shard, count = entry
        if param.grad is not grad or (grad is not None and shard._version != count):
            found.append(entry)
    return found


def backward(loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward`, without the steps that cost more than all of our bookkeeping.

    Those check the seed, log the graph, and hand context variables to the devices' threads. Where
    there is a log to write or a variable to hand over, the public function does it.
    """
    needs_those_steps = contextvars.copy_context() or _autograd_log.isEnabledFor(logging.DEBUG)
    if _engine is None or needs_those_steps or has_torch_function_unary(loss):
        torch.autograd.backward(loss, seed, retain_graph, inputs=inputs or None)
    else:
        create_graph, allow_unreachable, accumulate_grad = False, True, True
        _engine.run_backward(
            (loss,), (seed,), retain_graph, create_graph, inputs, allow_unreachable, accumulate_grad
        )


class Seeds:
    """Makes the scalars from which backwards start, and reuses one for as long as it can."""

    def __init__(self) -> None:
        self._key: tuple[float, torch.dtype, int] | None = None  # of the latest seed
        self._is_reusable = False

    def like(self, loss: Tensor, value: float) -> Tensor:
        if _storage_users is None:
            return torch.full_like(loss, value)
        key = value, loss.dtype, loss.get_device()
        if key != self._key or not self._is_reusable:
            self._key, self._seed = key, torch.full_like(loss, value)
            self._storage: int = local(self._seed).untyped_storage()._cdata
            self._own_uses: int = _storage_users(self._storage)
        self._is_reusable = False  # until its backward has ended
        return self._seed

    def keep_if_unshared(self) -> None:
        """After the backward. The seed itself may now be the `.grad` of a scalar that was simply
        added to the loss, or a hook may have changed it in place."""
        if self._key is not None and _storage_users(self._storage) == self._own_uses:
            self._is_reusable = not self._seed._version
        else:
            self._key = None


def nodes_of(loss: Tensor) -> list[Any]:
    """The graph behind a loss, apart from what reentrant checkpoints hide."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:  # which grows
        for edge, _ in node.next_functions:
            if edge not in seen:
                seen.add(edge)
                nodes.append(edge)
    return nodes


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors to which a backward of `loss` would give a gradient."""
    return [node.variable for node in nodes_of(loss) if type(node).__name__ == "AccumulateGrad"]


def is_dtensor(tensor: Tensor) -> bool:
    # Not isinstance(): importing DTensor is slow, and most programs never need it.
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, as a view."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """All ranks' parts of a tensor, which for a DTensor may take a collective."""
    full: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return full


def has_values(grad: Tensor) -> bool:
    """False for the zeros that `zero_grad` may leave. It reads the device, so ask on suspicion."""
    if grad.is_meta:
        return False
    return bool((grad.coalesce().values() if grad.is_sparse else local(grad)).any())


def rescale(grads: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply gradients in place, with one call for each device and dtype."""
    if not isinstance(factor, Tensor):  # a Python float would be rounded to bf16 for bf16 tensors
        factor = torch.tensor(factor, dtype=torch.float64, device="cpu")
    groups: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for grad in grads:
            part = grad if type(grad) is Tensor else local(grad)
            groups[part.device, part.dtype].append(part)
        for (device, dtype), group in groups.items():
            # The fast path needs a factor of the group's own dtype, so use one if that is exact.
            real = dtype.to_real()
            exact = real if factor.dtype is real else torch.promote_types(real, torch.float32)
            torch._foreach_mul_(group, factor.to(factor.device if factor.is_cpu else device, exact))
