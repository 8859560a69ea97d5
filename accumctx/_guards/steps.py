"""Errors round an optimizer's step."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _private
from .._errors import AccumulationError
from .._model import describe
from .._position import Slot
from .._run import Run
from .._track import Track
from .blocks import RAW_STEP, ZERO_GRAD, check_untouched, fail, foreign_owners, has_values


def tracks_to_step(run: Run, slot: Slot | None, params: dict[int, Tensor]) -> list[Track]:
    """The windows that an optimizer over `params` would step; they must all be fit for it."""
    ready: list[Track] = []
    unowned = set(params)
    for track in run.tracks.values():
        model, window = track.model, track.window
        if unowned.isdisjoint(model.held) and unowned.isdisjoint(model.strays):
            continue
        if window.open:
            if not ready and not any(
                t.window.closed_on is slot and unowned & t.model.held.keys()
                for t in run.tracks.values()
            ):
                return []  # its closing batch was skipped, or is yet to come
            raise AccumulationError(
                "The optimizer holds a model whose window has not had its closing backward, so it "
                "would step on part of a gradient. Step after every model's micro.backward()."
            )
        if slot is not None and window.closed_on is slot:
            check_untouched(track, closing=True)
            ready.append(track)
            unowned -= model.held.keys()
            unowned.difference_update(model.strays)
    for key in unowned:
        if (grad := params[key].grad) is not None and not _stale_in(run, key, grad):
            _refuse_outsider(run, ready, params[key], grad)
    return ready


def _stale_in(run: Run, key: int, grad: Tensor) -> bool:
    """Whether this is a leak into one of the loader's models that had no block this time."""
    if foreign_owners(run, grad) or len(run.tracks) < 2:
        return False
    for track in run.tracks.values():
        if key in track.model.held:
            track.model.held[key].grad = None
            return True
    return False


def _refuse_outsider(run: Run, ready: list[Track], param: Tensor, grad: Tensor) -> None:
    if not has_values(grad):
        return
    if not ready:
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


def check_not_wiped(track: Track) -> None:
    window, sample = track.window, track.watch.sample
    if sample and not window.stepped and not window.void:
        cleared = all(param.grad is None for param in sample) and not track.model.grads()
        if cleared or (
            track.watch.edited_since_closing() and not any(map(has_values, track.model.grads()))
        ):
            fail(
                track,
                "The gradients were cleared between the closing backward and the step, so the "
                f"update would be lost. {ZERO_GRAD}",
            )


def forbid_raw_steps(run: Run, optimizer: Optimizer) -> None:
    """Make `optimizer.step()` raise in mid-window, before it moves anything, and note it later."""
    if optimizer in run.guarded:
        return
    run_ref = weakref.ref(run)

    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (run := run_ref()) is not None:
            for track in run.tracks.values():
                _before_raw_step(run, track, optimizer)

    with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ takes no hooks
        weakref.finalize(run, optimizer.register_step_pre_hook(hook).remove)
    run.guarded.add(optimizer)


def _before_raw_step(run: Run, track: Track, optimizer: Optimizer) -> None:
    window = track.window
    if not window.weight or window.stepped or not track.is_trained_by(optimizer):
        return
    if track.closed_on_current_batch():  # stepped by hand, which a gated scheduler follows too
        window.stepped.add(id(optimizer))
        run.note_moved(optimizer)
    elif window.open and not is_dummy_step(optimizer):
        # The window is history once its loop is left and its gradients replaced, or once
        # another loader has made the gradients.
        live = track.pass_ is not None and track.pass_.live
        if live or not _private.outdated(track.watch.stamps):
            if not any(foreign_owners(run, grad) for grad in track.model.grads()):
                raise AccumulationError(RAW_STEP)


def is_dummy_step(optimizer: Optimizer) -> bool:
    """torch.distributed.checkpoint creates an optimizer's state with a step at a rate of 0."""
    return not optimizer.state and all(group.get("lr") == 0 for group in optimizer.param_groups)
