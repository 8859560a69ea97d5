"""`check`: why does my split differ from my big batch?

`CheckReport` is defined here because pickles name it as `accumctx._check.CheckReport`.
"""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, default_collate

from .._errors import integer
from .._torch import is_dtensor


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Print it for the diagnosis.

    Attributes:
        ok: The split gives the big batch's gradient, up to rounding.
        relative_error: The norm of their difference, over the norm of the big batch's.
        causes: Any of "batch_norm", "randomness", "weight", "coupled_loss" and "precision".
    """

    ok: bool
    relative_error: float
    causes: list[str]
    _diagnosis: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self._diagnosis


def check(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Any],
    samples: Iterable[Any] | Dataset[Any],
    batch_size: SupportsIndex,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> CheckReport:
    """Compare the gradient of `samples` as one batch and in micro-batches, and explain a gap.

    Parameters, gradients, buffers, train/eval modes and the RNG are left as they were.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    >>> check(model, lambda model, x: model(x).exp().mean(), torch.randn(16, 3), 4).causes
    ['batch_norm']

    Args:
        model: The module, in the mode in which it trains.
        loss_fn: `loss_fn(model, batch)` returns the mean loss, or `(loss, weight)`.
        samples: One window's samples, few enough to fit in memory as one batch.
        batch_size: Samples in each micro-batch.
        collate_fn: Makes a batch from a list of samples; by default torch's own.
    """
    # These rest on private parts of torch. If one of those moves, only `check` should fail.
    from .diagnosis import explain, refusal_of, split_error, tolerance_for
    from .trials import Trial, base_saved_on_host

    size, items = integer("batch_size", batch_size), _as_list(samples)
    micro_batches = [items[start : start + size] for start in range(0, len(items), size)]
    trial = Trial(_checked(model), loss_fn, micro_batches, collate_fn or default_collate)
    with base_saved_on_host(trial.model):
        refusal = refusal_of(trial)
        trial = replace(trial, counts_samples=bool(refusal))
        error, tolerance = split_error(trial), tolerance_for(trial)
        causes, remark = ({}, "") if error <= tolerance else explain(trial, tolerance)
    ok = error <= tolerance and not refusal
    if refusal:  # which says more than a fit of the weights can
        causes = {c: text for c, text in causes.items() if c not in ("weight", "coupled_loss")}
        causes, remark = causes | refusal, ""
    headline = (
        f"{len(items)} samples in micro-batches of {size} {'match' if ok else 'differ from'} the "
        f"big batch: relative error {error:.1e}, tolerance {tolerance:.0e}."
    )
    findings = [f"{cause}: {text}" for cause, text in causes.items()]
    if remark:
        findings.append(remark)
    lines = [textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in findings]
    return CheckReport(ok, error, list(causes), "\n".join([headline, *lines]))


def _as_list(samples: Any) -> list[Any]:
    # A map-style Dataset has a length and `__getitem__`, but no `__iter__`.
    indexed = hasattr(samples, "__len__") and not isinstance(samples, Iterable)
    if isinstance(samples, Mapping) or not (indexed or isinstance(samples, Iterable)):
        raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}.")
    items = [samples[n] for n in range(len(samples))] if indexed else list(samples)
    if not items:
        raise ValueError("samples is empty. Pass one window's samples.")
    return items


def _checked(model: Any) -> nn.Module:
    """The module to run, without a DDP wrapper around it."""
    if isinstance(model, DistributedDataParallel):
        model = model.module
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, got {model!r}. Put several in an nn.ModuleList.")
    params = list(model.parameters())
    if any(map(is_dtensor, params)) or any(
        isinstance(module, DistributedDataParallel) for module in model.modules()
    ):
        raise ValueError("model is distributed, and check() runs on one process. Pass a plain one.")
    if any(map(nn.parameter.is_lazy, params)):
        raise ValueError("model has lazy parameters. Run one forward before check().")
    if not any(param.requires_grad for param in params):
        raise ValueError("model has no parameter that requires grad, so no gradient to compare.")
    return model
