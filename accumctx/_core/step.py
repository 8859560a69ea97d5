"""The one path by which accumctx moves weights: unscale, clip, step, scheduler, zero_grad."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import AccumulationError
from .._guesses.ownership import foreign_owners
from .._torch import rescale
from .accumulator import Accumulator
from .norm import total_norm
from .optimizers import Update, note_optimizer_called, params_by_id
from .progress import Turn
from .run import Run
from .window import DROPPED, Window


def windows_to_step(run: Run, turn: Turn | None, params: dict[int, Tensor]) -> list[Accumulator]:
    """The models that closed a window on `turn`, and that an optimizer over `params` holds."""
    ready: list[Accumulator] = []
    unmatched = set(params)
    for each in run.accumulators.values():
        if not each.model.has_any(unmatched):
            continue
        if each.is_gathering():
            if ready or _any_closed_on(run, turn, unmatched):
                raise AccumulationError(
                    "The optimizer holds a model whose window has not had its closing backward, so "
                    "it would step on part of a gradient. Step after every model's "
                    "micro.backward()."
                )
            return []  # its closing batch was skipped, or is yet to come
        if turn is not None and each.window.closed_on is turn:
            ready.append(each)
            unmatched.difference_update(each.model.held, each.model.adopted)
    outsiders = list(map(params.__getitem__, unmatched))
    if outsiders:
        _clear_leftovers(run, outsiders, with_leaks=not ready)
    run.guards.before_unscale(ready, outsiders)
    return ready


def _any_closed_on(run: Run, turn: Turn | None, keys: set[int]) -> bool:
    closed = [each for each in run.accumulators.values() if each.window.closed_on is turn]
    return any(not keys.isdisjoint(each.model.held) for each in closed)


def _clear_leftovers(run: Run, params: list[Tensor], *, with_leaks: bool) -> None:
    """Clear the gradients of the loader's models that had no block on this batch.

    A GAN that trains its critic on every fifth window only may still step both optimizers on
    each, and the critic's must not act on what the generator's loss has leaked. But one optimizer
    over both models would train on that leak, so there it is left for the guards.
    """
    own = run.accumulators.values()
    if len(own) < 2:
        return
    resting = [each for each in own if with_leaks or not each.ownership.has_leaks]
    for param in params:
        if param.grad is not None and not foreign_owners(param.grad, own):
            if any(id(param) in each.model.held for each in resting):
                param.grad = None


def unscale(run: Run, turn: Turn, optimizers: Sequence[Optimizer]) -> None:
    """Unscale each optimizer whose windows have all closed."""
    for optimizer in optimizers:
        params = params_by_id([optimizer])
        if all(params.keys().isdisjoint(each.model.held) for each in run.accumulators.gathering()):
            run.scalers.unscale(windows_to_step(run, turn, params), optimizer)


def step(run: Run, turn: Turn, update: Update) -> bool | None:
    """Update from the windows that `turn` closed.

    Returns whether the weights moved, or None if the optimizers hold none of those windows.
    """
    params = params_by_id(update.optimizers)
    accumulators = windows_to_step(run, turn, params)
    if not accumulators:
        return None
    windows, optimizers = [each.window for each in accumulators], list(update.optimizers)
    has_weight = has_scaler = is_dropped = was_stepped = False
    for window in windows:
        has_weight |= window.weight > 0
        has_scaler |= window.scaler is not None
        is_dropped |= window.phase is DROPPED
        was_stepped |= bool(window.stepped_by)
    if was_stepped:  # this is not the first call on this batch
        optimizers = [o for o in optimizers if any(id(o) not in w.stepped_by for w in windows)]
        if not optimizers:
            return False
        params = params_by_id(optimizers)
    for each in accumulators:
        each.note_stepped_by_us()
        run.guards.before_step(each, optimizers)

    moves = has_weight and not is_dropped
    if moves:
        faults: list[Tensor] = []
        for optimizer in optimizers if has_scaler else ():
            faults += run.scalers.unscale(accumulators, optimizer)
        if update.max_grad_norm is not None or update.skip_nonfinite:
            norm = _clip(windows, params.values(), update.max_grad_norm)
            faults += [~norm.isfinite()] if update.skip_nonfinite else []
        moves = not (faults and _any(faults))

    run.progress.count_window(turn)
    try:
        if moves:
            _move_weights(run, turn, accumulators, optimizers)
            for scheduler in update.schedulers:
                step_scheduler(run, scheduler)
        else:
            for window in windows:
                window.note_stepped(optimizers, updated=False)
    finally:
        for optimizer in optimizers:
            _zero_grad(optimizer)
        if run.scalers.unsettled:
            run.settle_scalers()
    return moves


def _move_weights(
    run: Run, turn: Turn, accumulators: list[Accumulator], optimizers: list[Optimizer]
) -> None:
    for each in accumulators:
        each.steps.watch(each.ownership.sample)
    moved = False
    try:
        for optimizer in optimizers:  # not scaler.step(), which decides for each optimizer alone
            was_reported, moved = run.optimizers.step(optimizer), True
            run.guards.after_own_step(accumulators, optimizer, was_reported)
    finally:
        # Ctrl-C, or running out of memory, may have come before any weight had moved.
        moved = moved or any(each.has_stepped() for each in accumulators)
        for each in accumulators:
            if moved:
                each.window.note_stepped(optimizers, updated=True)
            else:
                each.window.drop()
                turn.note_interrupted()  # so that a checkpoint replays the window
        torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights


def step_scheduler(run: Run, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    run.guards.before_scheduler(scheduler)
    note_optimizer_called(scheduler)
    scheduler.step(*args, **kwargs)
    run.guards.after_scheduler(scheduler)


def _any(flags: list[Tensor]) -> bool:
    """With one wait for the device, however many flags there are."""
    total: Any = sum(flag.to(flags[0].device) for flag in flags[1:])
    return bool(flags[0] + total)


def _clip(windows: list[Window], params: Iterable[Tensor], max_norm: float | None) -> Tensor:
    """Returns the norm from before."""
    norm, grads = total_norm(params)
    if max_norm is not None:
        rescale(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        for window in windows:
            window.note_grad_norm(norm)
    return norm


def _zero_grad(optimizer: Optimizer) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # the stock method does this, at several times the cost
        for param in group["params"]:
            param.grad = None
