"""The private torch APIs that the core calls. Tests pin each of them.

One more is answered rather than called: see `_step_supports_amp_scaling` in `_gate`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.overrides import has_torch_function_unary
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

BatchNorm = _BatchNorm
RunningNorm = _NormBase  # BatchNorm and InstanceNorm: the layers that may keep statistics

# A parameter, its gradient, the tensor that counts writes to that gradient, and the count.
Stamp = tuple[Tensor, Any, Any, int]


def survey(roots: Iterable[nn.Module]) -> tuple[list[nn.Module], dict[int, Tensor]]:
    """`modules()`, and `parameters()` by id, in one walk that builds no names."""
    modules: list[nn.Module] = []
    params: dict[int, Tensor] = {}
    seen = set()
    stack: list[Any] = [*roots][::-1]
    while stack:
        module = stack.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        modules.append(module)
        for param in module._parameters.values():
            if param is not None:
                params[id(param)] = param
        if module._modules:
            stack.extend(reversed(module._modules.values()))
    return modules, params


def version(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def stamp(params: Iterable[Tensor]) -> list[Stamp]:
    stamps: list[Stamp] = []
    for param in params:
        grad = param.grad
        if grad is None:
            stamps.append((param, None, None, 0))
        else:
            # A DTensor's own count misses writes to its shard.
            local: Any = grad if type(grad) is Tensor else getattr(grad, "_local_tensor", grad)
            stamps.append((param, grad, local, local._version))
    return stamps


def outdated(stamps: list[Stamp]) -> list[Stamp]:
    """The stamps whose gradient has since been replaced or written."""
    found = []
    for entry in stamps:
        param, grad, local, count = entry
        if param.grad is not grad or (grad is not None and local._version != count):
            found.append(entry)
    return found


def backward(loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward` without its checks of the seed, which cost more than ours do."""
    if has_torch_function_unary(loss):
        torch.autograd.backward(loss, seed, retain_graph, inputs=inputs or None)
    else:
        _engine_run_backward(
            (loss,),
            (seed,),
            retain_graph,
            False,
            inputs,
            allow_unreachable=True,
            accumulate_grad=True,
        )


def dtypes_into(node: Any) -> list[torch.dtype]:
    """Of the gradients that a node of the graph receives."""
    try:
        return [metadata.dtype for metadata in node._input_metadata]
    except (AttributeError, RuntimeError):  # not every kind of node tells
        return []


def multiply(tensors: list[Tensor], factor: float | Tensor) -> None:
    if not tensors:
        return
    if not isinstance(factor, Tensor):  # a Python float would be rounded to bf16 for bf16 tensors
        factor = torch.tensor(factor, dtype=torch.float64, device="cpu")
    for (device, dtype), ((group,), _) in _group_tensors_by_device_and_dtype([[*tensors]]).items():
        # In the group's own dtype, where that is exact enough, no tensor needs a cast.
        wide = torch.promote_types(dtype.to_real(), torch.float32)
        torch._foreach_mul_(group, factor.to(factor.device if factor.is_cpu else device, wide))  # type: ignore[arg-type]


def note_optimizer_stepped(scheduler: Any) -> None:
    """Spare a scheduler torch's warning that it runs first, after a resume or behind a gate."""
    if getattr(scheduler, "optimizer", None) is not None:
        scheduler.optimizer._opt_called = True


# GradScaler


def scaler_verdicts(scaler: Any, optimizer: object = None) -> list[Tensor]:
    """The overflow flags that `unscale_` has left, for one optimizer or all, since `update`."""
    return [
        flag
        for key, state in scaler._per_optimizer_states.items()
        if optimizer is None or key == id(optimizer)
        for flag in state["found_inf_per_device"].values()
    ]


def is_scaled(loss: Tensor, scaler: Any) -> bool:
    """Whether `loss` is what `scaler.scale()` returned."""
    if scaler._scale is None or type(loss.grad_fn).__name__ != "MulBackward0":
        return False
    return getattr(loss.grad_fn, "_saved_other", None) is scaler._scale


# DistributedDataParallel


def ddp_reduced_params(ddp: Any) -> list[Tensor] | None:
    """The parameters that the reducer was built with, or None if they cannot be told."""
    try:
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:  # sparse buckets cannot be listed, but they can be counted
        trainable = [param for param in ddp._module_parameters if param.requires_grad]
        return trainable if len(trainable) <= len(ddp_activity(ddp)) else None
    return [param for bucket in buckets for param in bucket.parameters()]


def ddp_hides_dtensors(params: list[Tensor]) -> bool:
    """Whether these are the local parts into which DDP turns a tensor-parallel model's."""
    return any(hasattr(param, "_st_info") for param in params)


def ddp_activity(ddp: Any) -> Sequence[int]:
    """Timings, one for each parameter, that change with every backward that reduces."""
    timings: Sequence[int] = ddp.reducer.get_backward_stats()
    return timings


def ddp_finished(ddp: Any) -> bool:
    """Whether the last reduction completed; it does not if a parameter got no gradient."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def ddp_rebuild_buckets(ddp: Any) -> None:
    """Do now what DDP would do, once and with a collective, in its next forward."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def ddp_uses_reducer(ddp: Any) -> bool:
    return not getattr(ddp, "_use_python_reducer", False)


# fully_shard


class FSDPUnit:
    """The parameters that one `fully_shard` call manages."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.mesh = group.mesh_info.mesh  # data-parallel dimensions only
        self.divide_factor: float | None = getattr(group, "gradient_divide_factor", None)

    @classmethod
    def of(cls, module: Any) -> list[FSDPUnit]:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:
            groups = [state._fsdp_param_group]
        return [cls(group) for group in groups if group is not None]

    def swap_sync(self, flags: tuple[bool, bool]) -> tuple[bool, bool]:
        """Set the reduce-scatter and all-reduce switches, which have no public getter."""
        old = self._group.reduce_grads, self._group.all_reduce_grads
        self._group.reduce_grads, self._group.all_reduce_grads = flags
        return old

    def sharded(self) -> list[Tensor]:
        return [param.sharded_param for param in self._group.fsdp_params]

    def unsharded(self) -> list[Tensor]:
        """The leaves that backward really reaches; they exist from the first forward on."""
        return list(self.stand_ins().values())

    def stand_ins(self) -> dict[int, Tensor]:
        """Those leaves, by the id of their sharded parameter."""
        return {
            id(param.sharded_param): param._unsharded_param
            for param in self._group.fsdp_params
            if hasattr(param, "_unsharded_param")
        }

    def holds_unreduced(self) -> bool:
        """Whether it has gradients that are yet to reach the sharded parameters."""
        hidden = [leaf.grad for leaf in self.unsharded()] + [self._group._partial_reduce_output]
        return bool(self.upcast_sums()) or any(grad is not None for grad in hidden)

    def upcast_sums(self) -> list[Tensor]:
        """Unreduced gradients that are kept in `reduce_dtype` rather than in `.grad`."""
        sums = [param.unsharded_accumulated_grad for param in self._group.fsdp_params]
        return [total for total in sums if total is not None]

    def drop_upcast_sums(self) -> None:
        for param in self._group.fsdp_params:
            param.unsharded_accumulated_grad = None
        self._group._partial_reduce_output = None
