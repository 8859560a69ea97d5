"""How a window ends: in our step, in one of the loop's own, or in an error."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._arguments import Update
from ._errors import AccumulationError
from ._guards import gradients, schedules, steps
from ._passes import Turn
from ._run import RUNS, Run
from ._torch import ById, params_by_id, rate_of, rescale, total_norm
from ._window import Window

# Our step


def step(run: Run, turn: Turn, update: Update) -> bool | None:
    """Unscale, clip, step, scheduler, zero_grad, for the windows that `turn` has closed.

    Returns whether the weights moved, or None if the optimizers hold none of those windows.
    """
    optimizers = list(update.optimizers)
    params = params_by_id(optimizers)
    windows = windows_to_step(run, turn, params)
    if not windows:
        return None
    if any(window.stepped_by for window in windows):  # this is not the first call on this batch
        optimizers = [o for o in optimizers if any(id(o) not in w.stepped_by for w in windows)]
        if not optimizers:
            return False
        params = params_by_id(optimizers)

    if run.schedules.loaded_counts:
        run.schedules.check_loaded()
    has_weight = has_scaler = is_lost = False
    for window in windows:
        gradients.check_before_step(window, params, optimizers)
        window.updates += (update,)
        has_weight |= window.weight > 0
        has_scaler |= window.scaler is not None
        is_lost |= bool(window.lost)
    moves, clips = has_weight and not is_lost, update.max_grad_norm is not None
    if moves and (has_scaler or clips or update.skip_nonfinite):
        moves = _unscale_and_clip(run, windows, optimizers, params, update)

    run.count_window(turn)
    try:
        if moves:
            run.own_step = steps.OwnStep(params if clips or has_scaler else None)
            _move_weights(run, turn, windows, optimizers, run.own_step)
            for scheduler in update.schedulers:
                step_scheduler(scheduler)
            for window in windows:
                window.rate = rate_of(update.optimizers[0])
        else:
            for optimizer in optimizers:
                _note_stepped(run, windows, optimizer, moved=False)
    finally:
        run.own_step = None
        for optimizer in optimizers:
            _zero_grad(optimizer)
        if run.scalers.unsettled:
            run.scalers.settle(run.windows.values(), turn, run.optimizers)
    return moves


def windows_to_step(run: Run, turn: Turn | None, params: ById) -> list[Window]:
    """The windows that closed on `turn`, and that an optimizer over `params` holds."""
    ready, is_early, outside = [], False, set(params)
    for window in run.windows.values():
        if window.model.holds_any(params):
            is_early |= window.is_gathering()
            if turn is not None and window.closed_on is turn:
                ready.append(window)
                outside -= window.model.held.keys()
    if is_early and ready:
        raise AccumulationError(steps.ANOTHER_IS_OPEN)
    if is_early:
        return []
    # A GAN that trains its critic on every fifth window only may still step both optimizers on
    # each, and the critic's must not act on what the generator's loss has leaked.
    resting = list(run.windows.values()) if len(run.windows) > 1 and not ready else []
    for param in map(params.__getitem__, outside):
        if param.grad is not None and any(id(param) in w.model.held for w in resting):
            param.grad = None
        steps.check_has_no_gradient(param, ready)
    return ready


def unscale(run: Run, turn: Turn, optimizers: Sequence[Optimizer]) -> None:
    """`micro.unscale`: for each optimizer whose windows have all closed."""
    for optimizer in optimizers:
        params = params_by_id([optimizer])
        if not any(window.model.holds_any(params) for window in run.gathering()):
            windows = windows_to_step(run, turn, params)
            for window in windows:
                gradients.check_before_step(window, params, [optimizer], is_the_step=False)
                window.was_edited = True  # or it is about to be
            run.scalers.unscale(windows, optimizer)


def _unscale_and_clip(
    run: Run, windows: list[Window], optimizers: list[Optimizer], params: ById, update: Update
) -> bool:
    """Returns whether the gradient is fit for a step."""
    faults = [flag for optimizer in optimizers for flag in run.scalers.unscale(windows, optimizer)]
    if update.max_grad_norm is not None or update.skip_nonfinite:
        norm, grads = total_norm(params.values())
        if update.skip_nonfinite:
            faults.append(~norm.isfinite())
        if update.max_grad_norm is not None:
            rescale(grads, (update.max_grad_norm / (norm + 1e-6)).clamp(max=1))
            for window in windows:
                window.grad_norm = norm
    # One wait for the device, however many flags there are.
    return not (faults and sum(flag.to(faults[0].device) for flag in faults))


def _move_weights(
    run: Run, turn: Turn, windows: list[Window], optimizers: list[Optimizer], own: steps.OwnStep
) -> None:
    moved = False
    try:
        for optimizer in optimizers:  # not scaler.step(), which decides for each optimizer alone
            own.was_reported = False
            optimizer.step()
            if not own.was_reported:
                steps.check_has_stepped(optimizer, windows, run.advice.heard_from)
            else:
                run.advice.heard_from.add(id(optimizer))
            moved = True
    finally:
        # Ctrl-C, or running out of memory, may have come before any weight had moved.
        if moved or any(window.weights_written() for window in windows):
            for optimizer in optimizers:
                _note_stepped(run, windows, optimizer, moved=True)
            for window in windows:
                window.updated = True
        else:
            turn.interrupted = True  # so that a checkpoint replays the window
            for window in windows:
                window.lose()
        torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights


def _note_stepped(run: Run, windows: list[Window], optimizer: Optimizer, *, moved: bool) -> None:
    for window in windows:
        if window.model.replicas.ranks is not None and moved:
            run.peers.updates += not window.stepped_by
            run.peers.optimizer = weakref.ref(optimizer)
        window.stepped_by |= {id(optimizer)}
        window.model.history.steps_are_reported = True
    run.schedules.optimizer = weakref.ref(optimizer)
    if "initial_lr" in optimizer.param_groups[0]:
        run.schedules.follow(optimizer)
    for place, followed in enumerate(run.gated_optimizers if moved else ()):
        run.scheduler_due[place] |= followed() is optimizer


def step_scheduler(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    # Spare it torch's warning that it runs first, after a resume or behind a gate.
    if getattr(scheduler, "optimizer", None) is not None:
        scheduler.optimizer._opt_called = True
    schedules.step_once(scheduler, *args, **kwargs)


def _zero_grad(optimizer: Optimizer) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # the stock method does this, at several times the cost
        for param in group["params"]:
            param.grad = None


# A closing batch with no backward


def close_without_backward(run: Run, window: Window, turn: Turn) -> None:
    """A step has come all the same, so the window is the mean of its other batches."""
    gradients.check_untouched(window, closing=True)
    replicas = window.model.replicas
    # Only a backward can make a wrapper reduce, and totals have counted the missing batch.
    if replicas.ranks is not None or replicas.fsdp or turn.counts is not None:
        refuse_skipped(run, turn)
    else:
        window.close(turn)
        window.finish_gradients()
        window.take_stamps()
        gradients.check_not_lost(window)


def leave_block_without_backward(run: Run, window: Window, turn: Turn) -> None:
    """On one process a step may still follow the block. An empty window counts all the same."""
    if window.model.replicas.ranks is not None or turn.counts is not None:
        refuse_skipped(run, turn)
        run.count_window(turn)
    elif not window.begun:
        run.count_window(turn)


def leave_closing_batch(run: Run, turn: Turn) -> None:
    """The loop has asked for the next batch. No window outlives this."""
    if turn.is_left:
        return
    turn.is_left, turn.contents = True, None
    if not turn.number or len(run.windows) > 1:
        skipped = [window for window in run.gathering() if window.has_gradient()]
        histories = [window.model.history for window in skipped]
        if skipped and all(history.asked_for in history.updates for history in histories):
            if run.peers.ranks is None and turn.counts is None:
                _step_as_last_time(run, turn, skipped)
        was_skipped = not any(window.closed_on is turn for window in run.windows.values())
        if (was_skipped and not turn.number) or run.gathering():
            refuse_skipped(run, turn)
    run.finish_turn(turn)
    for window in run.windows.values():
        if window.updated and window.closed_on is turn and not run.gated_optimizers:
            # A scheduler that the loop steps itself would not follow a step that we made alone.
            window.had_help |= window.rate is not rate_of(window.updates[-1].optimizers[0])
        if window.owes_error:
            gradients.check_not_lost(window)


def _step_as_last_time(run: Run, turn: Turn, skipped: list[Window]) -> None:
    updates = {id(update): update for w in skipped for update in w.model.history.updates}
    for window in run.gathering():
        close_without_backward(run, window, turn)
    for update in updates.values():
        step(run, turn, update)


def refuse_skipped(run: Run, turn: Turn) -> None:
    """End the windows that missed their closing backward. It raises unless they held nothing."""
    windows = run.gathering()
    held = sum(window.has_gradient() for window in windows)
    is_unsaid = any(window.owes_error for window in windows)
    for window in windows:
        run.discard(window)
    if run.peers.ranks is not None:
        held = run.peers.report_missed(turn, turn.steps, turn.place, held)
    if turn.counts is not None and not turn.number:
        run.count_window(turn)
        raise AccumulationError(steps.SKIPPED_WITH_TOTALS)
    if held or is_unsaid:
        raise AccumulationError(steps.SKIPPED if held else gradients.LOST)


# Steps that the loop makes itself


@functools.cache
def listen_to_steps() -> None:
    """One pair of hooks serves every loader, and is never removed.

    torch raises if its table of hooks changes while any thread is running them.
    """
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)


def _listeners() -> list[Run]:
    if torch.compiler.is_dynamo_compiling():
        return []  # a compiled step must stay one graph, so it counts as one that fires no hook
    return [run for ref in list(RUNS.values()) if (run := ref()) is not None and run.hears_steps]


def _before_any_step(optimizer: Optimizer, args: Any, keywords: dict[str, Any]) -> None:
    listeners = _listeners()
    for run in listeners:
        own = run.own_step
        if own is not None and own.prepared is None:
            continue
        params, windows = params_by_id([optimizer]), list(run.windows.values())
        if own is not None:
            steps.check_inner_optimizer(own, params, windows)
            continue
        steps.check_outsiders(run.outsiders, params)
        running = run.training is not None and run.training.running
        # Another loader starts its windows from zero, and another thread's backwards overlap ours.
        is_by_hand = all(each.own_step is None for each in listeners)
        may_be_reached = running and is_by_hand and run.thread == threading.get_ident()
        for window in windows:
            if may_be_reached:
                run.outsiders.watch(params.values(), but=window.model.held)
            if not window.model.holds_any(params):
                continue
            if window.is_gathering():
                is_known = optimizer in run.optimizers
                steps.check_step_in_mid_window(window, optimizer, params, is_known, running)
            elif window.has_gradient() and id(optimizer) not in window.stepped_by:
                gradients.check_before_step_by_hand(window, optimizer, params, keywords)


def _after_any_step(optimizer: Optimizer, args: Any, keywords: dict[str, Any]) -> None:
    for run in _listeners():
        if run.own_step is not None:
            run.own_step.was_reported = True
            continue
        params = params_by_id([optimizer])
        for window in list(run.windows.values()):
            if window.suspect is not None:
                steps.check_suspect(window)
            is_ready = window.closed_on is not None and window.has_gradient()
            if is_ready and id(optimizer) not in window.stepped_by:
                if window.model.holds_any(params):
                    window.release()
                    window.had_help = True
                    _note_stepped(run, [window], optimizer, moved=True)
