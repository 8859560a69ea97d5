"""Optimizers and schedulers for loops that call `step()` on every micro-batch."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _step
from ._arguments import Update, as_list, check_update, is_scheduler
from ._errors import AccumulationError
from ._guards.steps import is_dummy_step
from ._run import Run
from ._torch import has_values, params_by_id
from ._window import Window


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
    """Stands in for an optimizer, and steps it once a window as `MicroBatch.step` would."""

    _update: Update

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
        turn = None if run.training is None else run.training.turn
        windows = self._windows()
        for window in windows:
            history = window.model.history
            history.asked_for, history.step_arguments = self._update, None
            history.has_stepped = True
        is_dummy = is_dummy_step(inner)
        if turn is not None and turn.closing and turn.blocks:
            for window in () if is_dummy else windows:
                if window.closed_on is None and window.model.key in turn.blocks:
                    _step.close_without_backward(run, window, turn)
            if _step.step(run, turn, self._update) is not None:
                return
        is_gathering = any(window.is_gathering() for window in windows)
        if is_dummy and is_gathering:
            self._clear_placeholders()
        elif is_dummy:
            inner.step()
        elif not is_gathering:  # nothing to step on, but there may be another loader's gradients
            _step.windows_to_step(run, None, params_by_id([inner]))

    def _windows(self) -> list[Window]:
        """Those of the models that it holds. It runs on every batch, so it stops early."""
        groups = self._inner.param_groups
        return [
            window
            for window in self._run.windows.values()
            if any(id(param) in window.model.held for group in groups for param in group["params"])
        ]

    def _clear_placeholders(self) -> None:
        """Undo the zeros that torch's `get_state_dict` puts in `.grad` for a step of its own.

        It clears them with `zero_grad`, which in mid-window does nothing.
        """
        params = params_by_id([self._inner]).values()
        is_made = any(window.made_gradients() & set(map(id, params)) for window in self._windows())
        if not is_made and not any(p.grad is not None and has_values(p.grad) for p in params):
            for param in params:
                param.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Never wipes a window that is yet to be stepped, but discards one left by `break`."""
        run, pass_ = self._run, self._run.training
        if pass_ is None:
            self._inner.zero_grad(set_to_none)
            return
        for window in self._windows():
            if window.is_gathering():
                if run.shown_pass() is not pass_ or pass_.running or pass_.carries():
                    return
                run.discard(window)
            elif window.closed_on is pass_.turn and id(self._inner) not in window.stepped_by:
                window.skip_is_meant = True  # unless its step is yet to come
                return
        self._inner.zero_grad(set_to_none)


class GatedScheduler(_Gate, LRScheduler):
    """Stands in for a scheduler, and moves it only after its optimizer has moved the weights."""

    _place: int

    def __init__(self, run: Run, scheduler: Any, optimizer: Optimizer) -> None:
        vars(self).update(_inner=scheduler, _run=run, _place=len(run.gated_optimizers))
        run.gated_optimizers.append(weakref.ref(optimizer))
        run.schedules.note_given([scheduler])
        run.scheduler_due += [False] * (len(run.gated_optimizers) - len(run.scheduler_due))

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Moves only if the weights have moved since the last call."""
        if self._run.scheduler_due[self._place]:
            _step.step_scheduler(self._inner, *args, **kwargs)
            self._run.scheduler_due[self._place] = False

    def get_lr(self) -> Any:
        return self._inner.get_lr()

    def get_last_lr(self) -> Any:
        return self._inner.get_last_lr()


def _ungated(run: Run, item: Any) -> Any:
    if not isinstance(item, _Gate):
        return item
    if item._run is not run:
        raise AccumulationError(
            "This optimizer or scheduler was gated by another loader, and follows that loader's "
            "windows. Use it with the loader that gated it, or pass the plain one."
        )
    return item._inner


def plain_optimizers(run: Run, optimizer: Any) -> list[Optimizer]:
    """Check the argument of `micro.unscale`."""
    optimizers = [_ungated(run, item) for item in as_list(optimizer)]
    check_update(Update(optimizers, [], None, False))
    return optimizers


def as_update(
    run: Run, optimizer: Any, scheduler: Any, max_grad_norm: float | None, skip_nonfinite: bool
) -> Update:
    """Check the arguments of `micro.step`. A gated optimizer brings its own settings."""
    given, schedulers = as_list(optimizer), as_list(scheduler)
    optimizers = [_ungated(run, item) for item in given]
    for settings in (item._update for item in given if isinstance(item, GatedOptimizer)):
        skip_nonfinite = skip_nonfinite or settings.skip_nonfinite
        if max_grad_norm is None:
            max_grad_norm = settings.max_grad_norm
        elif settings.max_grad_norm not in (None, max_grad_norm):
            raise ValueError(
                f"max_grad_norm is {max_grad_norm!r} here and {settings.max_grad_norm!r} in "
                "gate(). Give it in one place."
            )
    plain_schedulers = [_ungated(run, item) for item in schedulers]
    check_update(Update(optimizers, plain_schedulers, max_grad_norm, skip_nonfinite))
    run.optimizers.update(optimizers)
    run.schedules.note_given(plain_schedulers)
    # A gated scheduler stays gated, so that a call of the loop's own does not move it twice.
    return Update(optimizers, schedulers, max_grad_norm, skip_nonfinite)


def gate(
    run: Run, optimizer: Any, scheduler: Any, max_grad_norm: float | None, skip_nonfinite: bool
) -> Any:
    update = as_update(run, [optimizer], None, max_grad_norm, skip_nonfinite)
    gated = GatedOptimizer(run, update)
    if scheduler is None:
        return gated
    if not is_scheduler(scheduler):
        raise TypeError(f"scheduler must be one scheduler, got {type(scheduler).__name__}.")
    return gated, GatedScheduler(run, _ungated(run, scheduler), update.optimizers[0])
