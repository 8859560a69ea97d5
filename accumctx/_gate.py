"""Optimizers and schedulers for loops that call `step()` on every micro-batch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._arguments import as_list, check_update, is_scheduler
from ._core import endings, step
from ._core.optimizers import Update, params_by_id, params_of
from ._core.run import Run
from ._errors import AccumulationError
from ._guesses.stepping import are_placeholders, is_dummy_step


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
    _has_found_its_model = False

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
        turn = None if pass_ is None else pass_.turn
        if pass_ is None or turn is None or not turn.entered or not pass_.running:
            self._step_outside_blocks()
            return
        run.guards.step_called(run, turn, inner)
        if turn.slot.closing:
            for each in run.accumulators.gathering():
                if each.is_trained_by(inner):
                    endings.close_without_backward(run, each, turn)
            step.step(run, turn, self._update)
            return
        if not self._has_found_its_model:
            self._find_its_model()
        self._clear_placeholders()

    def _find_its_model(self) -> None:
        """In mid-window: is it this loader's blocks that make our gradients?"""
        trained = [e for e in self._run.accumulators.values() if e.is_trained_by(self._inner)]
        for each in trained:
            each.note_stepped_by_us()
        vars(self)["_has_found_its_model"] = bool(trained)
        if not trained:
            self._step_outside_blocks()

    def _clear_placeholders(self) -> None:
        """Undo the zeros that torch's `get_state_dict` puts in `.grad` for a step of its own.

        It clears them with `zero_grad`, which in mid-window does nothing.
        """
        if is_dummy_step(self._inner) and are_placeholders(params := params_of([self._inner])):
            for param in params:
                param.grad = None

    def _step_outside_blocks(self) -> None:
        run, inner = self._run, self._inner
        turn = None if run.training is None else run.training.turn
        if turn is not None and turn.entered and turn.slot.closing:  # just after its loop
            if step.step(run, turn, self._update) is not None:
                return
        if any(each.is_trained_by(inner) for each in run.accumulators.gathering()):
            self._clear_placeholders()
        elif is_dummy_step(inner):
            inner.step()
        else:  # nothing to step on, but the guards may know of gradients from another loader
            step.windows_to_step(run, None, params_by_id([inner]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Never wipes a window that is yet to be stepped, but discards one left by `break`."""
        accumulators = self._run.accumulators.values()
        for each in accumulators:
            if each.is_gathering() and self._run.was_left_by_break(each):
                if each.is_trained_by(self._inner):
                    each.window.drop()
            ready = each.closed_on_current_batch() and id(self._inner) not in each.window.stepped_by
            if each.is_gathering() or ready:
                if len(accumulators) == 1 or each.is_trained_by(self._inner):
                    return
        self._inner.zero_grad(set_to_none)


class GatedScheduler(_Gate, LRScheduler):
    """Stands in for a scheduler, and moves it only after its optimizer has moved the weights."""

    _place: int

    def __init__(self, run: Run, scheduler: Any, optimizer: Optimizer) -> None:
        vars(self).update(
            _inner=scheduler, _run=run, _place=run.optimizers.add_scheduler(optimizer)
        )

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Moves only if the weights have moved since the last call."""
        optimizers = self._run.optimizers
        if optimizers.scheduler_due[self._place]:
            step.step_scheduler(self._run, self._inner, *args, **kwargs)
            optimizers.note_scheduler_moved(self._place)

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
    for item in optimizers:
        run.optimizers.add(item)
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
