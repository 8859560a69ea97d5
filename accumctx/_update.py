"""The one path by which weights move: unscale, clip, step, scheduler, zero_grad."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from . import _private
from ._errors import AccumulationError
from ._guards import blocks, steps
from ._model import params_by_id, params_of
from ._parallel import share_overflow, whole
from ._position import Slot
from ._run import Run
from ._track import Track
from ._window import rescale


class Update(NamedTuple):
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    max_grad_norm: float | None
    skip_nonfinite: bool


def as_list(value: Any) -> list[Any]:
    items = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return list({id(item): item for item in items}.values())


def check_arguments(update: Update) -> None:
    optimizers, schedulers, max_grad_norm, _ = update
    for optimizer in optimizers or as_list([None]):
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer or several, got {optimizer!r}.")
    for scheduler in schedulers:
        if isinstance(scheduler, Optimizer) or not hasattr(scheduler, "step"):
            raise TypeError(
                f"scheduler must be a scheduler or several, got {type(scheduler).__name__}. "
                "Several optimizers go in a list."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError(
                "scheduler is a ReduceLROnPlateau, which needs a metric. Leave it out, and call "
                "scheduler.step(metric) after each evaluation."
            )
    if max_grad_norm is not None:
        if isinstance(max_grad_norm, bool) or not isinstance(max_grad_norm, numbers.Real):
            raise TypeError(f"max_grad_norm must be a number or None, got {max_grad_norm!r}.")
        if not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None, got {max_grad_norm!r}.")


def close_without_backward(run: Run, track: Track, slot: Slot) -> None:
    """A step on a closing batch that had no backward: the window is the mean of the rest."""
    window = track.window
    if window.closed or track.slot is not slot:
        return
    blocks.check_untouched(track, closing=True)
    if track.model.wrappers:  # only a backward can make them reduce
        if track.model.ranks is not None:
            run.report_missed(slot)
        return
    window.close(slot)
    window.finish_sums()
    track.watch.record_closed(track)


def unscale(run: Run, slot: Slot, optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        params = params_by_id([optimizer])
        if not any(t.window.open and params.keys() & t.model.held for t in run.tracks.values()):
            _unscale(run, steps.tracks_to_step(run, slot, params), optimizer)


def _unscale(run: Run, tracks: list[Track], optimizer: Optimizer) -> list[Tensor]:
    """Unscale once, and return the scaler's overflow flags."""
    scalers = {track.window.scaler for track in tracks}
    if scalers <= {None}:
        return []
    params = [param for param in params_of([optimizer]) if param.grad is not None]
    keys = {id(param) for param in params}
    tracks = [t for t in tracks if keys & t.model.held.keys() or keys & t.model.strays.keys()]
    scaler = tracks[0].window.scaler if tracks else None
    if any(track.window.scaler is not scaler for track in tracks):
        raise AccumulationError(
            "One optimizer holds models with different scalers, so some gradients would stay "
            "scaled. Pass the same scaler= to each model's accumulate()."
        )
    if scaler is None:
        return []
    if id(optimizer) in tracks[0].window.overflow:
        return tracks[0].window.overflow[id(optimizer)]
    if scaler not in run.unsettled:
        run.unsettled.append(scaler)
    if not _private.scaler_verdicts(scaler, optimizer):  # else the loop has called unscale_
        scale = scaler.get_scale()
        for track in tracks:
            if scale != track.window.scale:  # it has been updated since the window closed
                mine = [p for p in track.model.params if id(p) in keys]
                rescale([p.grad for p in mine if p.grad is not None], scale / track.window.scale)
        scaler.unscale_(optimizer)
    flags = _private.scaler_verdicts(scaler, optimizer)
    share_overflow(flags, [param.grad for param in params])
    for track in tracks:
        track.window.overflow[id(optimizer)] = flags
    return flags


def step(run: Run, slot: Slot, update: Update) -> bool | None:
    """Update from the windows that `slot` closed. None if the optimizers hold none of them."""
    params = params_by_id(update.optimizers)
    tracks = steps.tracks_to_step(run, slot, params)
    if not tracks:
        return None
    windows = [track.window for track in tracks]
    optimizers = [o for o in update.optimizers if any(id(o) not in w.stepped for w in windows)]
    if not optimizers:
        return False
    if len(optimizers) < len(update.optimizers):
        params = params_by_id(optimizers)
    for track in tracks:
        track.managed = True
        steps.check_not_wiped(track)

    move = any(window.weight for window in windows) and not any(window.void for window in windows)
    if move:
        overflow = [flag for optimizer in optimizers for flag in _unscale(run, tracks, optimizer)]
        move = not any(flag.item() for flag in overflow)
        if update.max_grad_norm is not None or update.skip_nonfinite:
            norm = _clip(params.values(), update.max_grad_norm)
            move = move and not (update.skip_nonfinite and not norm.isfinite())
            for window in windows if update.max_grad_norm is not None else ():
                window.grad_norm = norm

    for track in tracks:
        track.window.stepped.update(map(id, optimizers))
        track.window.updated |= move
        track.watch.stamps = []
    run.count_window(slot)
    try:
        if move:
            # Not scaler.step(), which decides for each optimizer alone.
            for optimizer in optimizers:
                optimizer.step()
                run.note_moved(optimizer)
            torch.clear_autocast_cache()  # an enclosing autocast holds casts of the old weights
            for scheduler in update.schedulers:
                _private.note_optimizer_stepped(scheduler)
                scheduler.step()
    finally:
        for optimizer in optimizers:
            _zero_grad(optimizer)
        if run.unsettled:
            run.settle_scalers()
    return move


def _zero_grad(optimizer: Optimizer) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for param in params_of([optimizer]):  # the stock method does this, at several times the cost
        param.grad = None


def _clip(params: Iterable[Tensor], max_norm: float | None) -> Tensor:
    """`clip_grad_norm_` that also takes sparse gradients, and plain ones beside DTensors."""
    by_mesh: defaultdict[object, list[Tensor]] = defaultdict(list)
    for param in params:
        if (grad := param.grad) is not None:
            if grad.is_sparse:
                param.grad = grad.coalesce()
                grad = param.grad.values()
            by_mesh[None if type(grad) is Tensor else getattr(grad, "device_mesh", None)].append(
                grad
            )
    norms = [whole(get_total_norm(grads)) for grads in by_mesh.values()]
    norm = norms[0] if len(norms) == 1 else get_total_norm(norms)
    if max_norm is not None:
        rescale(
            [grad for grads in by_mesh.values() for grad in grads],
            (max_norm / (norm + 1e-6)).clamp(max=1),
        )
    return norm
