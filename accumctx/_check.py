"""`check`: why does my split differ from my big batch?"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, default_collate

from ._errors import integer
from ._guards.advice import listed
from ._parallel import is_dtensor
from ._trials import Trial, in_float64

# Coarsest first. Each is well above what rounding gives a correct model with a short window.
_TOLERANCES = (
    (torch.bfloat16, 1e-2),
    (torch.float16, 2e-3),
    (torch.float32, 1e-4),
    (torch.float64, 1e-9),
)
_FIT_COORDINATES = 1 << 16  # of each micro-batch's gradient, kept for fitting weights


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
    size, items = integer("batch_size", batch_size), _as_list(samples)
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    trial = Trial(_checked(model), loss_fn, chunks, collate_fn or default_collate)
    error, tolerance = _error(trial), _tolerance(trial)
    ok = error <= tolerance
    headline = (
        f"{len(items)} samples in micro-batches of {size} {'match' if ok else 'differ from'} the "
        f"big batch: relative error {error:.1e}, tolerance {tolerance:.0e}."
    )
    causes, remark = ({}, "") if ok else _explain(trial, tolerance)
    findings = [f"{cause}: {text}" for cause, text in causes.items()] + [remark] * bool(remark)
    lines = [textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in findings]
    return CheckReport(ok, error, list(causes), "\n".join([headline, *lines]))


def _as_list(samples: Any) -> list[Any]:
    indexed = hasattr(samples, "__len__") and not isinstance(samples, Iterable)
    if isinstance(samples, Mapping) or not (indexed or isinstance(samples, Iterable)):
        raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}.")
    items = [samples[n] for n in range(len(samples))] if indexed else list(samples)
    if not items:
        raise ValueError("samples is empty. Pass one window's samples.")
    return items


def _checked(model: Any) -> nn.Module:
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


def _distance(found: Tensor, wanted: Tensor) -> float:
    gap = float((found - wanted).norm())
    return gap and gap / (float(wanted.norm()) or math.ulp(0))


def _error(trial: Trial) -> float:
    return _distance(trial.split(), trial.whole()[0])


def _tolerance(trial: Trial) -> float:
    """By the coarsest dtype that gradients pass through, as under autocast."""
    dtypes = trial.observe().dtypes | {p.dtype for p in trial.model.parameters() if p.requires_grad}
    return next((limit for dtype, limit in _TOLERANCES if dtype in dtypes), 1e-4)


def _explain(trial: Trial, tolerance: float) -> tuple[dict[str, str], str]:
    """Take the suspects out one at a time. Returns each cause's text, and what is unexplained."""
    causes: dict[str, str] = {}
    gradient = trial.whole()[0]
    if not (gradient.isfinite().all() and trial.split().isfinite().all()):
        return _explain_nonfinite(gradient)
    if _distance(trial.whole()[0], gradient) > tolerance:
        return causes, (
            "This cannot be explained: the same batch and seed give a different gradient each "
            "time. Look for state that outlives a call, such as a counter, a queue or a generator."
        )

    if _distance(replace(trial, seed=1).whole()[0], gradient) > tolerance:
        layers = listed(list(trial.observe().random_layers)) or "Python's or NumPy's generator"
        causes["randomness"] = (
            f"Random draws ({layers}) fall differently on each split. The run is statistically "
            "the same, and nothing needs fixing; to compare curves exactly, set dropout to 0."
        )
    trial = replace(trial, pin_randomness=True)
    still = _distance(replace(trial, seed=1).whole()[0], trial.whole()[0]) <= tolerance
    error = _error(trial)

    if error > tolerance and (layers := listed(trial.observe().batch_norms)):
        trial = replace(trial, freeze_norms=True)
        before, error = error, _error(trial)
        if error <= tolerance or abs(before - error) > tolerance:
            causes["batch_norm"] = (
                f"BatchNorm ({layers}) normalises each micro-batch by its own statistics. Use "
                "GroupNorm or LayerNorm, or put those layers in eval() mode."
            )

    if error > tolerance:  # a NaN, from draws held at a bad value, explains nothing
        trial, finer = _more_precise(trial)
        if finer <= tolerance or abs(error - finer) > max(tolerance, error / 4):
            causes["precision"] = (
                f"Rounding: with more precision the error falls from {error:.1e} to {finer:.1e}. "
                "For bf16 or fp16 parameters pass accumulate(..., sum_dtype=torch.float32); "
                "otherwise compute the sensitive part of the model or the loss in a wider dtype."
            )
        if finer > tolerance:
            causes.update(_weight_or_coupling(trial, _tolerance(trial)))
    if not still and "coupled_loss" in causes:  # draws for each sample look the same
        del causes["coupled_loss"]
        return causes, "The draws could not be held still, so they may hide another cause."
    if causes:
        return causes, ""
    return causes, (
        "This cannot be explained by a known cause. It goes away if buffers are reset before each "
        "micro-batch, so look for a layer that learns in its forward, such as spectral norm."
    )


def _explain_nonfinite(gradient: Tensor) -> tuple[dict[str, str], str]:
    if gradient.isfinite().all():
        text = (
            "A micro-batch has a non-finite gradient though the big batch has not, as a mean over "
            "nothing does. Return (loss, weight) with the count, so that such a batch weighs 0."
        )
        return {"weight": text}, ""
    return {}, "This cannot be explained: the big batch's own gradient is not finite."


def _more_precise(trial: Trial) -> tuple[Trial, float]:
    with suppress(RuntimeError, TypeError):  # the loss fixes a dtype, or the model cannot be copied
        wide = replace(trial, model=in_float64(trial.model), double_inputs=True)
        gradient = wide.whole()[0]
        if gradient.any():  # else loss_fn ignores the model that it is given
            return wide, _distance(wide.split(), gradient)
    summed = replace(trial, sum_dtype=torch.float32)
    return summed, _error(summed)


def _weight_or_coupling(trial: Trial, tolerance: float) -> dict[str, str]:
    """If some weights make the parts add up to the whole, the given ones were wrong."""
    shares, residual = _fit(trial, trial.chunks)
    # Many parts can fit anything in a small model; two cannot.
    halves, halves_residual = _fit(trial, [trial.chunks[0], trial.samples[len(trial.chunks[0]) :]])
    slack = math.sqrt(tolerance)
    is_mean = abs(float(halves.sum()) - 1) < slack
    is_sum = bool((halves - 1).abs().max() < slack)
    if max(residual, halves_residual) > tolerance or not (is_mean or is_sum):
        return {
            "coupled_loss": "No weights make the micro-batches add up to the big batch, so a "
            "sample's loss depends on the others in its batch: contrastive negatives, a batch "
            "statistic, unmasked padding, or terms with different denominators. Compute such a "
            "term on the whole window at once, or keep the micro-batch size fixed."
        }
    if is_sum:
        return {"weight": 'The loss is a sum. Pass micro.backward(loss, reduction="sum").'}
    given = trial.weights()
    used = ", ".join(f"{weight / (sum(given) or 1):.2f}" for weight in given[:6])
    needed = ", ".join(f"{abs(share):.2f}" for share in shares[:6].tolist())
    return {
        "weight": f"The micro-batches got shares of {used}, and the big batch gives them {needed}. "
        "Pass what each mean was taken over (scored tokens, boxes, the targets' class weights): "
        "return (loss, weight) here, and call micro.backward(loss, weight=weight)."
    }


def _fit(trial: Trial, parts: list[list[Any]]) -> tuple[Tensor, float]:
    """The weights by which the parts' gradients and losses best give the whole's; the misfit."""
    gradient, loss = trial.whole()
    kept = gradient.abs().topk(min(len(gradient), _FIT_COORDINATES)).indices
    loss_unit = float(gradient[kept].norm()) / (abs(loss) or 1)

    def column(part_gradient: Tensor, part_loss: float) -> Tensor:
        values = torch.cat([part_gradient[kept], gradient.new_tensor([part_loss * loss_unit])])
        return values.nan_to_num(0, 0, 0)  # a mean over nothing

    wanted = column(gradient, loss)
    columns = torch.stack([column(*trial.whole(part)) for part in parts], dim=1)
    shares = torch.linalg.lstsq(columns, wanted[:, None], driver="gelsd").solution[:, 0]
    return shares, _distance(columns @ shares, wanted)
