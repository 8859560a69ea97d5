"""The reasoning behind `check`: how far a split is from the big batch, and why."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import BATCH_NORM_REMEDY, AccumulationError, listed
from .._tally import MESSAGES, Refusal
from .trials import Gradient, Trial, model_in_float64

# Coarsest first. Each is well above what rounding gives a correct model with a short window.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_NO_WEIGHT_HELPS = Refusal.SEVERAL_DENOMINATORS, Refusal.SUM_BESIDE_MEAN, Refusal.NO_MEAN
_FIT_COORDINATES = 1 << 16  # of each micro-batch's gradient, kept for fitting weights


def _distance(found: Gradient, wanted: Gradient, scale: float = 1) -> float:
    """The norm of `found / scale - wanted`, relative to that of `wanted`, which may be 0."""
    pairs = zip(found, wanted, strict=True)
    gap = math.hypot(*(float((a.double() / scale - b).norm()) for a, b in pairs))
    return gap / (math.hypot(*(float(part.double().norm()) for part in wanted)) or math.ulp(0))


def split_error(trial: Trial) -> float:
    """How far the accumulated gradient is from the big batch's."""
    return _distance(trial.split()[0], trial.whole()[0])


def _change_with_seed(trial: Trial, seed: int) -> float:
    return _distance(replace(trial, seed=seed).whole()[0], trial.whole()[0])


def tolerance_for(trial: Trial) -> float:
    """By the coarsest dtype that gradients pass through, as under autocast."""
    dtypes = trial.observe().dtypes | {p.dtype for p in trial.model.parameters() if p.requires_grad}
    coarsest = next((dtype for dtype in _TOLERANCES if dtype in dtypes), torch.float32)
    if coarsest is torch.float32 and _rounds_like_tf32(trial):
        coarsest = torch.float16  # which has as many digits
    return _TOLERANCES[coarsest]


def _rounds_like_tf32(trial: Trial) -> bool:
    """Whether an accelerator keeps far fewer digits in this backward than float32 has.

    It is measured, since torch's switches only allow TF32, and the device and the kernel decide.
    A scale that is no power of two makes every number round differently.
    """
    if all(device.type == "cpu" for device in trial.devices):
        return False
    rounding = _distance(trial.whole(scale=0.7)[0], trial.whole()[0], scale=0.7)
    return _TOLERANCES[torch.float32] / 10 < rounding < _TOLERANCES[torch.float16]


def refusal_of(trial: Trial) -> dict[str, str]:
    """The cause and its text, if `backward` refuses to weigh these losses."""
    try:
        trial.split()
    except AccumulationError as error:
        if str(error) not in MESSAGES.values():
            raise
        is_coupled = str(error) in (MESSAGES[each] for each in _NO_WEIGHT_HELPS)
        return {"coupled_loss" if is_coupled else "weight": f"micro.backward raises: {error}"}
    return {}


def explain(trial: Trial, tolerance: float) -> tuple[dict[str, str], str]:
    """Take the suspects out one at a time. Returns each cause's text, and what is unexplained."""
    causes: dict[str, str] = {}
    if not all(part.isfinite().all() for part in trial.whole()[0]):
        return causes, "This cannot be explained: the big batch's own gradient is not finite."
    if not all(part.isfinite().all() for part in trial.split()[0]):
        causes["weight"] = (
            "A micro-batch has a non-finite gradient though the big batch has not, as a mean over "
            "nothing does. Return (loss, weight) with the count, so that such a batch weighs 0."
        )
        return causes, ""
    if _change_with_seed(trial, trial.seed) > tolerance:
        return causes, (
            "This cannot be explained: the same batch and seed give a different gradient each "
            "time. Look for state that outlives a call, such as a counter, a queue or a generator."
        )

    seen = trial.observe()
    if _change_with_seed(trial, 1) > tolerance:
        causes["randomness"] = (
            "Random draws fall differently on each split. The run is statistically the same, and "
            "nothing needs fixing; to compare curves exactly, set dropout to 0, and draw any noise "
            'of your own as in the recipe "The same noise at any split".'
        )
    trial = replace(trial, pin_randomness=True)
    draws_are_pinned, error = _change_with_seed(trial, 1) <= tolerance, split_error(trial)

    if error > tolerance and seen.batch_norms:
        trial = replace(trial, freeze_norms=True)
        before, error = error, split_error(trial)
        scripted = any(isinstance(n, torch.jit.ScriptModule) for n in seen.batch_norms.values())
        if scripted or error <= tolerance or abs(before - error) > tolerance:
            causes["batch_norm"] = (
                f"BatchNorm ({listed([*seen.batch_norms])}) normalises each micro-batch by its own "
                f"statistics. {BATCH_NORM_REMEDY}"
            )
        if scripted:
            return causes, "Compiled layers could not be frozen, so they may hide another cause."

    if error > tolerance:  # a NaN, from draws held at a bad value, explains nothing
        trial, precise_error, remedy = _more_precise(trial, tolerance)
        if precise_error <= tolerance or abs(error - precise_error) > max(tolerance, error / 4):
            causes["precision"] = (
                f"Rounding: with more precision the error falls from {error:.1e} to "
                f"{precise_error:.1e}. {remedy}"
            )
        if precise_error > tolerance:
            causes.update(_weight_or_coupling(trial, tolerance_for(trial)))
    if not draws_are_pinned and "coupled_loss" in causes:  # draws for each sample look the same
        del causes["coupled_loss"]
        return causes, "The draws could not be held still, so they may hide another cause."
    if causes:
        return causes, ""
    return causes, (
        "This cannot be explained by a known cause. It goes away if buffers are reset before each "
        "micro-batch, so look for a layer that learns in its forward, such as spectral norm."
    )


def _more_precise(trial: Trial, tolerance: float) -> tuple[Trial, float, str]:
    """The trial with float32 sums or, if that is not enough, in float64; its error; the remedy."""
    summed = replace(trial, sum_dtype=torch.float32)
    if (error := split_error(summed)) > tolerance:
        # The model may not be copyable, or the device or a fused kernel may have no float64.
        with suppress(Exception):
            wide = replace(trial, model=model_in_float64(trial.model), in_float64=True)
            if any(part.any() for part in wide.whole()[0]):  # else loss_fn ignores its model
                remedy = "Compute the sensitive part of the model or the loss in a wider dtype."
                return wide, split_error(wide), remedy
    remedy = "The window's sum is at fault, so pass accumulate(..., sum_dtype=torch.float32)."
    return summed, error, remedy


def _weight_or_coupling(trial: Trial, tolerance: float) -> dict[str, str]:
    """If some weights make the parts add up to the whole, the given ones were wrong."""
    shares, residual = _fit(trial, trial.micro_batches)
    # Many parts can fit anything in a small model; two cannot.
    first = trial.micro_batches[0]
    halves, halves_residual = _fit(trial, [first, trial.samples[len(first) :]])
    slack = math.sqrt(tolerance)
    is_mean = abs(float(halves.sum()) - 1) < slack
    is_sum = bool((halves - 1).abs().max() < slack)
    if max(residual, halves_residual) > tolerance or not (is_mean or is_sum):
        return {
            "coupled_loss": "No weights make the micro-batches add up to the big batch, so a "
            "sample's loss depends on the others in its batch: contrastive negatives, a batch "
            "statistic, unmasked padding, or terms with different denominators. For the last, "
            "divide each term's sum by a total from wrap(totals=). For the first two, make the "
            "batch the whole window, get the model's outputs from micro.forward_in_chunks(), and "
            "compute the loss on all of them."
        }
    if is_sum:
        return {"weight": 'The loss is a sum. Pass micro.backward(loss, reduction="sum").'}
    given = trial.split()[1]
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
    each = math.ceil(_FIT_COORDINATES / len(gradient))
    kept = [part.abs().topk(min(len(part), each)).indices for part in gradient]

    def column(slices: Gradient, loss: float) -> Tensor:
        values = [part[places].double() for part, places in zip(slices, kept, strict=True)]
        values.append(values[0].new_tensor([loss]))
        return torch.cat(values).nan_to_num(0, 0, 0)  # a mean over nothing

    table = torch.stack([column(gradient, loss), *(column(*trial.whole(p)) for p in parts)], dim=1)
    table[-1] *= table[:-1, 0].norm() / (abs(loss) or 1)  # the loss counts as much as the gradient
    wanted, columns = table[:, :1], table[:, 1:]
    shares = torch.linalg.lstsq(columns, wanted, driver="gelsd").solution
    return shares[:, 0], _distance([columns @ shares], [wanted])
