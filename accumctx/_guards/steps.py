"""Errors for a step that comes at the wrong time, or not at all, or on another's gradients."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import AccumulationError
from .._torch import ById, has_values, local, params_by_id, values_of
from .._watches import Outsiders, changes
from .._window import Window

SKIPPED = (
    "The batch that closes a window was skipped, so the window's other batches made no update. To "
    "skip a batch and still update, run its block with micro.backward(loss, weight=0), and step as "
    "on any other."
)
SKIPPED_WITH_TOTALS = (
    "The batch that closes a window was skipped. With totals= the window's losses are divided by "
    "its own totals, so it makes no update. Run the block and its backward on every batch, and "
    "filter samples before wrap() sees them."
)
IDLE_REST = (
    "The rest of the resumed pass has been read twice with no block. Like an evaluation, that "
    "leaves it pending, so training will never get past it. Skip a batch with "
    "micro.backward(loss, weight=0) rather than `continue`. If these were evaluations, run them "
    "under torch.no_grad()."
)
ANOTHER_IS_OPEN = (
    "The optimizer holds a model whose window has not had its closing backward, so it would step "
    "on part of a gradient. Step after every model's micro.backward()."
)
_IN_MID_WINDOW = (
    "optimizer.step() ran in mid-window, on part of the window's gradient, so the run is not the "
    "big batch's. Use micro.step(optimizer), or `optimizer = loader.gate(optimizer)`, or step "
    "only `if micro.sync_gradients:` (skip a batch with weight=0, so that its window closes)."
)
_OUTSIDE = (
    "The optimizer trains a parameter of shape {shape} that `model` does not hold, so its gradient "
    "is not weighted with the rest. Pass everything that the loss trains: "
    "accumulate([model, parameter], loader)."
)
_NOT_THIS_LOADERS = (
    "The optimizer's gradients were not made by a block on its loader's current batch, so it would "
    "step at the wrong times. Use a gated optimizer only with the loader that gated it, and step "
    "an optimizer only from its own model's block. If the loss trains these parameters beside "
    "`model`, write accumulate([model, parameter], loader)."
)
_OWN_COUNT = (
    "Remove your own count of batches, give wrap() the steps=, and call micro.step(optimizer) on "
    "every batch. To skip an update on purpose, call optimizer.zero_grad() in its place."
)
_GAPS_IN_A_ROW = 3  # fewer may be spikes that the loop has chosen to skip


@dataclass(slots=True)
class OwnStep:
    """A step of ours, while it is running."""

    prepared: ById | None  # what we have clipped or unscaled for it, if anything
    was_reported: bool = False  # by torch's hook, for the optimizer or for one inside it


# Gradients that are no window's


def check_has_no_gradient(param: Tensor, ready: list[Window]) -> None:
    """`param` is in an optimizer of ours, but in none of the closed windows that it holds."""
    if param.grad is not None and has_values(param.grad):
        outside = _OUTSIDE.format(shape=tuple(param.shape))
        raise AccumulationError(outside if ready else _NOT_THIS_LOADERS)


def check_outsiders(outsiders: Outsiders, params: ById) -> None:
    """The loop is about to step `params`. Has a model that does not hold them reached one?"""
    for param in params.values() if outsiders.notes.given else ():
        grad = param.grad
        if grad is not None and outsiders.notes.given.pop(id(grad), None) is grad:
            if has_values(grad):
                raise AccumulationError(_OUTSIDE.format(shape=tuple(param.shape)))


def judge_unreported_step(outsiders: Outsiders, windows: Collection[Window]) -> str | None:
    """A step by hand or a compiled one fires no hook, so only afterwards does an outsider show."""
    for param in outsiders.pop_updated():
        if not any(
            w.model.history.steps_are_reported or id(param) in w.model.held for w in windows
        ):
            return _OUTSIDE.format(shape=tuple(param.shape))
    return None


def check_inner_optimizer(own: OwnStep, params: ById, windows: list[Window]) -> None:
    """An optimizer over `params` is about to step inside our step."""
    assert own.prepared is not None
    for key in params.keys() - own.prepared.keys():
        for window in windows:
            if key in window.model.held and params[key].grad is not None:
                raise AccumulationError(
                    f"The optimizer hands {window.model.name(params[key])} to another inside it, "
                    "and leaves it out of its own param_groups, so it was neither clipped nor "
                    "unscaled. Pass each inner optimizer: micro.step([first, second], ...)."
                )


# Steps on part of a window


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether this is `torch.distributed.checkpoint`, which steps once to create the state.

    It does so at a rate of 0, so if we are wrong no weight moves.
    """
    if getattr(optimizer, "state", True):
        return False
    rates = [group.get("lr") for group in optimizer.param_groups]
    # torch's zero is on the CPU, and reading a rate from a device would make the host wait.
    return all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates)


def check_step_in_mid_window(
    window: Window, optimizer: Optimizer, params: ById, is_known: bool, running: bool
) -> None:
    """The loop is about to step `params`, while their model's window is open."""
    stamps = window.stamps
    if not window.has_gradient() or is_dummy_step(optimizer):
        return
    is_intact = stamps is not None and not changes(stamps)
    if stamps is None:  # from a hook, inside our backward
        at_risk = [param for param in params.values() if param.grad is not None]
    elif running or is_intact:
        # A probe inside the model may be trained on each batch by a backward of its own.
        made = window.made_gradients()
        at_risk = [param for key, param in params.items() if key in made]
    else:
        return  # the loop has been left, and a plain one has gone on with the model
    # Under FSDP and `sum_dtype` the window may lie outside `.grad`.
    if not (at_risk or (is_known and running and is_intact)):
        return
    if is_known or type(optimizer).step.__module__.startswith("torch.optim."):
        raise AccumulationError(_IN_MID_WINDOW)
    # It may hold a gated optimizer, or ask `sync_gradients` itself, so the weights must tell.
    window.suspect = at_risk[-1], local(at_risk[-1].detach()).clone()


def check_suspect(window: Window) -> None:
    """That step has ended."""
    assert window.suspect is not None
    (param, before), window.suspect = window.suspect, None
    if not torch.allclose(local(param.detach()), before, 0, 0, equal_nan=True):
        window.fail(_IN_MID_WINDOW)


# Steps that do not come


def check_has_stepped(optimizer: Optimizer, windows: list[Window], heard_from: set[int]) -> None:
    """We have called `step()`, and torch has reported none, though it has done so before."""
    if id(optimizer) not in heard_from or any(w.weights_written() for w in windows):
        return
    grads = [param.grad for param in params_by_id([optimizer]).values() if param.grad is not None]
    if all(values_of(grad).isfinite().all() for grad in grads):  # else its own scaler has skipped
        raise AccumulationError(
            f"{type(optimizer).__name__}.step() returned without stepping, so this window made no "
            "update. It seems to count batches by itself: remove accelerator.accumulate() and "
            "gradient_accumulation_steps=, or their like."
        )


def is_due(window: Window) -> bool:
    """Whether the loop is known to step on windows such as this closed, unstepped one."""
    history = window.model.history
    if not (window.has_gradient() and history.has_stepped and window.model.grads()):
        return False
    # After an overflow the loop's scaler.step() skips the step, and update() lowers the scale.
    return window.scaler is None or window.scale_now() >= window.scale


def judge_missed_step(window: Window) -> str | None:
    """This window, or one since the last step, has had none. Returns what is wrong, if anything."""
    history, turn = window.model.history, window.closed_on
    assert turn is not None
    if window.was_stepped():
        history.has_missed_a_step, history.gaps = False, (history.gaps + 1) % _GAPS_IN_A_ROW
        if history.gaps:
            return None
        return (
            "Windows close without a step again and again, so their batches are thrown away. "
            + _OWN_COUNT
        )

    # The skips of a scaler that we were not given would look like missed steps.
    if turn.interrupted or window.skip_is_meant or history.loops_scaler is not None:
        return None
    if window.scaler is not None and window.scale_now() < window.scale:
        return None
    if any(param.grad is None or not has_values(param.grad) for param in window.ends):
        return None  # it has been zeroed since
    if history.has_stepped and turn.last and turn.micro_step + 1 < turn.steps:
        return (
            "The last pass's short last window closed without a step, so its batches were thrown "
            f'away. {_OWN_COUNT} To leave such windows out, use wrap(..., tail="drop").'
        )
    history.has_missed_a_step = True
    return None
