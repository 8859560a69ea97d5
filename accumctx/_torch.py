"""Small things that several modules need of torch.

A private API with a single user sits beside that user. tests/compat/test_private.py fails when any
of them changes.
"""

import contextlib
import contextvars
import gc
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary

HALVES = (torch.float16, torch.bfloat16)

# torch does not export these base classes, so they are reached through a public subclass.
BatchNorm: Any = nn.BatchNorm1d.__base__
RunningNorm: Any = BatchNorm.__base__  # with InstanceNorm: the layers that may keep statistics

_engine = getattr(torch.autograd.Variable, "_execution_engine", None)

# Every batch maps these over all of a model, which a function in Python would make slow.
grad_of = operator.attrgetter("grad")
write_count_of = operator.attrgetter("_version")

Kind = TypeVar("Kind")
ById = dict[int, Tensor]  # parameters, by their id
Backward = Callable[[Tensor, Tensor, bool, tuple[Tensor, ...]], None]  # as `backward` below


def world() -> tuple[int, int]:
    """This process's rank and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def instances_of(kind: type[Kind]) -> list[Kind]:
    """A search of the whole heap, for what nothing else points to. It is for a run's start only."""
    # Not isinstance(), which a dead proxy refuses.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def params_by_id(optimizers: Iterable[Optimizer]) -> ById:
    return {
        id(p): p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]
    }


def rate_of(optimizer: Optimizer) -> Any:
    """The first group's learning rate: a number, a tensor, or None."""
    return optimizer.param_groups[0].get("lr")


def overflow_flags(scaler: Any, optimizer: object = None) -> list[Tensor]:
    """The flags that `unscale_` has left since the last `update`, for one optimizer or for all."""
    return [
        flag
        for key, state in scaler._per_optimizer_states.items()
        if optimizer is None or key == id(optimizer)
        for flag in state["found_inf_per_device"].values()
    ]


def version(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


# Graphs


def backward(loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]) -> None:
    """`torch.autograd.backward`, without the steps that cost more than all of our bookkeeping.

    Those check the seed, log the graph, and hand context variables to the devices' threads. Where
    there is a variable to hand over, the public function does it.
    """
    if _engine is None or contextvars.copy_context() or has_torch_function_unary(loss):
        torch.autograd.backward(loss, seed, retain_graph, inputs=inputs or None)
    else:
        create_graph, allow_unreachable, accumulate_grad = False, True, True
        _engine.run_backward(
            (loss,), (seed,), retain_graph, create_graph, inputs, allow_unreachable, accumulate_grad
        )


def nodes_of(*tensors: Tensor) -> list[Any]:
    """The graph behind some tensors, apart from what reentrant checkpoints hide."""
    nodes: list[Any] = [*dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn)]
    seen = {None, *nodes}
    for node in nodes:  # which grows
        for edge, _ in node.next_functions:
            if edge not in seen:
                seen.add(edge)
                nodes.append(edge)
    return nodes


def leaves_among(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors to which a backward of this one would give a gradient."""
    return [tensor] if tensor.is_leaf else leaves_among(nodes_of(tensor))


def dtypes_in(loss: Tensor) -> set[torch.dtype]:
    """Those that gradients have on their way back, as far as an uncompiled graph shows."""
    dtypes: set[torch.dtype] = set()
    for node in nodes_of(loss):
        with contextlib.suppress(AttributeError, RuntimeError):  # not every kind of node tells
            dtypes.update(metadata.dtype for metadata in node._input_metadata)
    return dtypes


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Inside it, compiled code runs eagerly, and so is neither compiled again nor given up on."""
    has_compiler = "torch._dynamo" in sys.modules  # importing it takes seconds
    return torch.compiler.set_stance("force_eager") if has_compiler else contextlib.nullcontext()


# Gradients, which may be sparse or sharded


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


def values_of(grad: Tensor) -> Tensor:
    """This rank's numbers, as a dense tensor."""
    return grad.coalesce().values() if grad.is_sparse else local(grad)


def has_values(grad: Tensor) -> bool:
    """False for the zeros that `zero_grad` may leave. It reads the device, so ask on suspicion."""
    return not grad.is_meta and bool(values_of(grad).any())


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


def total_norm(params: Iterable[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The norm, and the gradients' values. Unlike torch's, it takes sparse and mixed ones."""
    by_mesh: defaultdict[Any, list[Any]] = defaultdict(list)
    grad: Any
    for param in params:
        if (grad := param.grad) is not None:
            if grad.is_sparse:
                param.grad = grad.coalesce()
                grad = param.grad.values()
            by_mesh[grad.device_mesh if is_dtensor(grad) else None].append(grad)
    norms = [
        _norm_of_offloaded(mesh, grads)
        if mesh is not None and grads[0].device.type != mesh.device_type
        else whole(get_total_norm(grads))
        for mesh, grads in by_mesh.items()
    ]
    norm = norms[0] if len(norms) == 1 else get_total_norm(norms)
    return norm, [grad for grads in by_mesh.values() for grad in grads]


def _norm_of_offloaded(mesh: Any, grads: list[Any]) -> Tensor:
    """FSDP's CPU offload leaves the shards where the group may have no backend to add them up."""
    by_layout: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_layout[grad.placements].append(local(grad))
    squares = []
    for placements, shards in by_layout.items():
        squares.append(get_total_norm(shards).square().to(mesh.device_type))
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                dist.all_reduce(squares[-1], group=mesh.get_group(dimension))
    return torch.stack(squares).sum().sqrt()
