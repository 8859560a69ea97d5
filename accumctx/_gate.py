"""Optimizers and schedulers for loops that call `step()` on every micro-batch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _private, _update
from ._errors import AccumulationError
from ._guards import advice, steps
from ._model import params_by_id
from ._run import Run
from ._update import Update


class _Gate:
    """Passes everything but `step` and `zero_grad` through to the object behind it."""

    _inner: Any
    _run: Run

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # not set up yet
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Schedulers replace their optimizer's `step` with a wrapper of it.
        if name == "step":
            vars(self)[name] = value
        else:
            setattr(self._inner, name, value)

    def state_dict(self) -> Any:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._inner.load_state_dict(state_dict)

    def __reduce__(self) -> Any:
        return operator.itemgetter(0), ((self._inner,),)  # a copy belongs to no loader

    def __repr__(self) -> str:
        return f"Gated({self._inner!r})"


class GatedOptimizer(_Gate, Optimizer):
    _update: Update
    _checked = False

    def __init__(self, run: Run, update: Update) -> None:
        vars(self).update(_inner=update.optimizers[0], _run=run, _update=update)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    @property
    def _step_supports_amp_scaling(self) -> NoReturn:
        # GradScaler.step() asks this before it touches anything.
        raise AccumulationError(
            "scaler.step() would unscale the gradients on every micro-batch. Pass the scaler to "
            "accumulate(model, loader, scaler=scaler), call optimizer.step(), and remove "
            "scaler.scale(), scaler.step() and scaler.update()."
        )

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """Nothing in mid-window; the window's one update on its closing batch."""
        if closure is not None:
            raise AccumulationError(
                "A closure would recompute one micro-batch, not the window. Call "
                "micro.backward(loss) in the block, then optimizer.step() with no argument."
            )
        run, inner = self._run, self._inner
        pass_ = run.training
        slot = pass_.slot if pass_ is not None else None
        if pass_ is None or slot is None or not slot.entered or not pass_.live:
            self._step_outside_blocks()
            return
        advice.follow_learning_rate(run, inner, slot)
        if slot.closing:
            for track in list(run.tracks.values()):
                if track.window.open and track.is_trained_by(self._inner):
                    _update.close_without_backward(run, track, slot)
            _update.step(run, slot, self._update)
        elif not self._checked:
            self._check_loader()

    def _check_loader(self) -> None:
        """Once, in mid-window: is it this loader's blocks that make our gradients?"""
        tracks = [track for track in self._run.tracks.values() if track.is_trained_by(self._inner)]
        for track in tracks:
            track.managed = vars(self)["_checked"] = True
        if not tracks:
            self._step_outside_blocks()

    def _step_outside_blocks(self) -> None:
        run, inner = self._run, self._inner
        slot = run.training.slot if run.training is not None else None
        params = params_by_id([inner])
        if slot is not None and slot.entered and slot.closing:  # just after its loop
            if _update.step(run, slot, self._update) is not None:
                return
        if any(t.window.open and t.is_trained_by(self._inner) for t in run.tracks.values()):
            return
        if steps.is_dummy_step(inner):
            inner.step()
        else:
            steps.tracks_to_step(run, None, params)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Never wipes a window that has not been stepped."""
        for track in self._run.tracks.values():
            window = track.window
            current = track.closed_on_current_batch()
            if window.open or (current and id(self._inner) not in window.stepped):
                if len(self._run.tracks) == 1 or track.is_trained_by(self._inner):
                    return
        self._inner.zero_grad(set_to_none)


class GatedScheduler(_Gate, LRScheduler):
    _place: int

    def __init__(self, run: Run, scheduler: Any, optimizer: Optimizer) -> None:
        vars(self).update(_inner=scheduler, _run=run, _place=run.follow(optimizer))

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Moves only if the weights have moved since the last call."""
        if self._run.owed[self._place]:
            _private.note_optimizer_stepped(self._inner)
            self._inner.step(*args, **kwargs)
            self._run.owed[self._place] = False

    def get_lr(self) -> Any:
        return self._inner.get_lr()

    def get_last_lr(self) -> Any:
        return self._inner.get_last_lr()


def ungated(run: Run, item: Any) -> Any:
    if not isinstance(item, _Gate):
        return item
    if item._run is not run:
        raise AccumulationError(
            "This optimizer or scheduler was gated by another loader, and follows that loader's "
            "windows. Use it with the loader that gated it, or pass the plain one."
        )
    return item._inner


def as_update(
    run: Run, optimizer: Any, scheduler: Any, max_grad_norm: float | None, skip_nonfinite: bool
) -> Update:
    """Check the arguments of `micro.step`. A gated optimizer brings its own settings."""
    given, schedulers = _update.as_list(optimizer), _update.as_list(scheduler)
    optimizers = [ungated(run, item) for item in given]
    for settings in (item._update for item in given if isinstance(item, GatedOptimizer)):
        skip_nonfinite = skip_nonfinite or settings.skip_nonfinite
        if max_grad_norm is None:
            max_grad_norm = settings.max_grad_norm
        elif settings.max_grad_norm not in (None, max_grad_norm):
            raise ValueError(
                f"max_grad_norm is {max_grad_norm!r} here and {settings.max_grad_norm!r} in "
                "gate(). Give it in one place."
            )
    plain = [ungated(run, item) for item in schedulers]
    _update.check_arguments(Update(optimizers, plain, max_grad_norm, skip_nonfinite))
    for item in optimizers:
        steps.forbid_raw_steps(run, item)
    # A gated scheduler stays gated, so that a call of the loop's own does not move it twice.
    return Update(optimizers, schedulers, max_grad_norm, skip_nonfinite)


def gate(
    run: Run, optimizer: Any, scheduler: Any, max_grad_norm: float | None, skip_nonfinite: bool
) -> Any:
    update = as_update(run, [optimizer], None, max_grad_norm, skip_nonfinite)
    if scheduler is not None and (
        isinstance(scheduler, Optimizer) or not hasattr(scheduler, "step")
    ):
        raise TypeError(f"scheduler must be one scheduler, got {type(scheduler).__name__}.")
    gated = GatedOptimizer(run, update)
    if scheduler is None:
        return gated
    return gated, GatedScheduler(run, ungated(run, scheduler), update.optimizers[0])
