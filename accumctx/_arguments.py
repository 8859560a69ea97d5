"""Checking what a block is given, before it can touch the window."""

import inspect
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ._errors import AccumulationError
from ._metrics import Metric, one_number
from ._model import Model, Part
from ._torch import HALVES
from ._window import Options

DETACHED = (
    "loss must require grad, got the detached {loss!r}. Compute it outside no_grad(), without "
    ".detach(), from parameters that are not frozen."
)


class Update(NamedTuple):
    """The checked arguments of `micro.step` or `loader.gate`."""

    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    max_grad_norm: float | None
    skip_nonfinite: bool


def as_parts(model: Any) -> list[Part]:
    if isinstance(model, (nn.Module, Tensor)):
        return [model]
    parts = list(model) if isinstance(model, Iterable) else []
    if not parts or not all(isinstance(part, (nn.Module, Tensor)) for part in parts):
        raise TypeError(
            f"model must be a module, or a sequence of modules and parameters, got {model!r}."
        )
    return parts


def as_options(scaler: Any, sync_every_batch: Any, sum_dtype: Any) -> Options:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}.")
    if sync_every_batch is not None and not isinstance(sync_every_batch, bool):
        raise TypeError(f"sync_every_batch must be True, False or None, got {sync_every_batch!r}.")
    if sum_dtype not in (None, torch.float32):
        raise ValueError(f"sum_dtype must be torch.float32 or None, got {sum_dtype!r}.")
    return Options(scaler, sync_every_batch, sum_dtype)


def as_weight(weight: Any) -> float:
    """A number, or a one-element tensor or array, as a float of 0 or more."""
    if isinstance(weight, Tensor) and weight.requires_grad:
        raise ValueError(
            "weight requires grad, but it is taken as a constant, so the update would not be the "
            "big batch's. If it is a second loss, add the two up. If the loss is divided by it, "
            "divide by weight.detach() and pass that."
        )
    number = float(weight if type(weight) in (int, float) else one_number("weight", weight))
    if not 0 <= number < math.inf:
        raise ValueError(
            f"weight must be finite and 0 or more, got {number:g}. Pass the count that the loss "
            "was averaged over, or weight=0 to skip this batch."
        )
    return number


def _as_scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, got {loss!r}. Pass it without .item().")
    if loss.numel() != 1:
        raise ValueError(f"loss must be a scalar, got shape {tuple(loss.shape)}. Take its mean.")
    if loss.dtype in HALVES or not loss.is_floating_point():  # a scale of 65536 is no fp16 number
        loss = loss.float()
    return cast(Tensor, loss.reshape(()) if loss.dim() else loss)


def as_loss(loss: Any, weight: SupportsFloat | None, model: Model) -> Tensor:
    if (scalar := _as_scalar(loss)).requires_grad:
        return scalar
    message = DETACHED.format(loss=loss)
    if weight is not None and not as_weight(weight):
        if model.params and not model.replicas.adapters:
            return torch.zeros((), device=model.params[0].device)  # a scaler settles on this device
        message += " Under DDP or FSDP weight=0 needs that too, as the ranks meet in its backward."
    raise ValueError(message)


def as_reduction(reduction: Any, *, has_totals: bool) -> str:
    if reduction is None and has_totals:
        raise AccumulationError(
            "This loader has totals=, and a loss that is divided by a total and then averaged "
            'would be too small. Pass reduction="sum" for such a loss, or reduction="mean" for '
            "a mean over this batch."
        )
    if reduction is not None and reduction != "mean" and reduction != "sum":
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}.")
    return str(reduction or "mean")


def as_metrics(metrics: Any, loss_dtype: torch.dtype) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            f"metrics must map names to this batch's means, or to (mean, weight), got {metrics!r}."
        )
    return {name: _as_metric(name, given, loss_dtype) for name, given in metrics.items()}


def _as_metric(name: str, given: Any, loss_dtype: torch.dtype) -> Metric:
    """On a device, which may have no float64, a whole number becomes as wide as the loss."""
    number, weight = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    kind, weight = (weight, None) if isinstance(weight, str) else (None, weight)
    if kind not in (None, "sum", "max", "min"):
        raise ValueError(
            f'The second item of metrics[{name!r}] must be a weight, "sum", "max" or "min", got '
            f'{kind!r}. Only evaluate() takes "cat".'
        )
    dtype = torch.float64
    if isinstance(number, Tensor) and number.is_floating_point():
        dtype = torch.promote_types(number.dtype, torch.float32)
    elif isinstance(number, Tensor) and not number.is_cpu:
        dtype = torch.int64 if kind == "sum" else loss_dtype
    value = one_number(f"metrics[{name!r}]", number)
    if isinstance(value, Tensor):
        value = value.to(dtype)
    if weight is not None:
        weight = one_number(f"The weight of metrics[{name!r}]", weight)
        if not isinstance(weight, Tensor) and not 0 <= weight < math.inf:
            raise ValueError(
                f"The weight of metrics[{name!r}] must be finite and 0 or more, got {weight!r}. "
                "Pass the count that its mean was taken over."
            )
    return Metric(value, weight, dtype, kind or "mean")


def as_chunk_result(result: Any) -> tuple[Tensor, float | None, dict[str, Metric]]:
    """What a `loss_fn` has returned."""
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3:
        raise TypeError(
            "loss_fn must return loss, (loss, weight) or (loss, weight, metrics), got "
            f"{len(parts)} values."
        )
    loss, weight, metrics = (*parts, None, None)[:3]
    loss, weight = _as_scalar(loss), None if weight is None else as_weight(weight)
    return loss, weight, {} if metrics is None else as_metrics(metrics, loss.dtype)


def as_inputs(inputs: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    several = isinstance(inputs, Iterable) and not isinstance(inputs, Tensor)
    leaves: list[Any] = [*inputs] if several else [inputs]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"inputs must be tensors, such as model.parameters(), got {inputs!r}.")
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not leaves:
        raise ValueError(
            f"inputs holds no tensor that requires grad, got {inputs!r}. A generator can be used "
            "only once: pass list(model.parameters())."
        )
    return tuple(leaves)


def as_list(value: Any) -> list[Any]:
    items = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return list({id(item): item for item in items}.values())


def is_optimizer(thing: Any) -> bool:
    """Some wrappers, such as schedulefree's, act as an Optimizer without being one."""
    return all(hasattr(thing, name) for name in ("param_groups", "step", "zero_grad"))


def is_scheduler(thing: Any) -> bool:
    return hasattr(thing, "step") and not is_optimizer(thing)


def _required_arguments(method: Any) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in named if p.default is p.empty and p.name != "self"]


def check_update(update: Update) -> None:
    optimizers, schedulers, max_grad_norm, _ = update
    for optimizer in optimizers or as_list([None]):
        if not is_optimizer(optimizer):
            raise TypeError(f"optimizer must be an Optimizer or several, got {optimizer!r}.")
        if "closure" in _required_arguments(optimizer.step):
            raise TypeError(
                f"{type(optimizer).__name__}.step() needs a closure that computes the whole "
                "window's loss again, which batches that have gone by cannot give. Use steps=1, "
                "and in the block call optimizer.step(closure) yourself, with "
                "optimizer.zero_grad() and micro.backward(loss) in the closure."
            )
    for scheduler in schedulers:
        if not is_scheduler(scheduler):
            raise TypeError(
                f"scheduler must be a scheduler or several, got {type(scheduler).__name__}. "
                "Several optimizers go in a list."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError(
                "scheduler is a ReduceLROnPlateau, which needs a metric. Leave it out, and call "
                "scheduler.step(metric) after each evaluation."
            )
        if required := _required_arguments(scheduler.step):
            raise TypeError(
                f"{type(scheduler).__name__}.step() needs the argument {required[0]!r}, which "
                "micro.step cannot know. Leave the scheduler out, and move it yourself `if "
                "micro.updated:`; for timm's, with scheduler.step_update(train.state.global_step)."
            )
    if max_grad_norm is not None:
        if isinstance(max_grad_norm, bool) or not isinstance(max_grad_norm, numbers.Real):
            raise TypeError(f"max_grad_norm must be a number or None, got {max_grad_norm!r}.")
        if not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None, got {max_grad_norm!r}.")
