"""Errors for an optimizer that steps at the wrong time, or on gradients that are no window's."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from .._core.accumulator import Accumulator
from .._core.model import describe
from .._core.optimizers import params_of
from .._core.run import Run
from .._errors import AccumulationError, warn
from .._guesses.ownership import foreign_owners
from .._guesses.stepping import is_dummy_step
from .._torch import has_values
from .gradients import RAW_STEP, GradientWatch


def check_outsider(param: Tensor, *, has_window: bool) -> None:
    """`param` is in the optimizer but in no closed window. `has_window`: others of its are."""
    if param.grad is None or not has_values(param.grad):
        return
    if not has_window:
        raise AccumulationError(
            "The optimizer's gradients were not made by a block on its loader's current batch, so "
            "it would step at the wrong times. Use a gated optimizer only with the loader that "
            "gated it, and step an optimizer only from its own model's block."
        )
    raise AccumulationError(
        f"The optimizer trains {describe(param)} that `model` does not hold, so its gradient is "
        "not weighted with the rest. Pass everything that the loss trains: "
        "accumulate([model, parameter], loader)."
    )


def check_mid_window_step(
    run: Run, accumulator: Accumulator, optimizer: Optimizer, watch: GradientWatch
) -> None:
    """The loop is about to step an optimizer while this model's window is open."""
    model, is_known = accumulator.model, optimizer in run.optimizers.known
    held = [param for param in params_of([optimizer]) if id(param) in model.held]
    # A probe inside the model may be trained on each batch by a backward of its own.
    at_risk = held if is_known else watch.with_windows_gradient(held)
    if not (accumulator.window.weight and at_risk) or is_dummy_step(optimizer):
        return
    # The open window is history once its loop has been left and its gradients replaced, as when
    # a plain loop goes on with the model, or once another loader has made the gradients.
    has_left = not accumulator.is_in_running_pass()
    if has_left and watch.has_seen_changes():
        return
    if any(foreign_owners(grad, run.accumulators.values()) for grad in model.grads()):
        return
    if not is_known and not type(optimizer).step.__module__.startswith("torch.optim."):
        # It may hold a gated optimizer, or ask `sync_gradients` itself, so the weights must tell.
        if accumulator.thorough or at_risk[-1].is_cpu:
            watch.suspect_of_moving(at_risk[-1])
    elif has_left and not is_known:  # a last step after the loop, to use what is left over
        warn(RAW_STEP)
    else:
        raise AccumulationError(RAW_STEP)
