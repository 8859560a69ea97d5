"""Warnings for windows that make no update, or another one than the loop means them to."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._core.accumulator import Accumulator
from .._core.optimizers import params_of
from .._core.window import READY
from .._torch import local
from .advice import Advice

_GAPS_IN_A_ROW = 3  # fewer may be spikes that the loop has chosen to skip


class UnsteppedWindows:
    """Notices a loop that keeps its old `if i % 4 == 0`, and so steps on some windows only."""

    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._has_missed = False  # a window since the last step
        self._gaps = 0  # steps in a row that each followed a missed window

    def note_window_left(self, accumulator: Accumulator) -> None:
        window = accumulator.window
        if window.stepped_by or accumulator.steps.was_reported:
            self._gaps, self._has_missed = (self._gaps + 1) * self._has_missed, False
        elif window.phase is READY and window.weight and accumulator.ownership.sample:
            # After an overflow, scaler.step() skips the step and scaler.update() lowers the scale.
            scaler = window.scaler if accumulator.steps.hook_has_fired else None
            self._has_missed |= scaler is None or scaler.get_scale() >= window.scale
        if self._gaps >= _GAPS_IN_A_ROW:
            self._advice.warn_once(
                "unstepped",
                "Windows close without a step again and again, so their batches are thrown away. "
                "Remove your own count of batches, give wrap() the steps=, and call "
                "micro.step(optimizer) on every batch.",
            )


class Wrappers:
    """Notices other libraries' optimizers and schedulers doing an accumulation of their own."""

    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._heard_from: set[int] = set()  # the ids of optimizers whose step has fired a hook
        self._scheduler_count: int | None = None

    def check_optimizer_stepped(self, optimizer: Optimizer, was_reported: bool) -> None:
        if was_reported:
            self._heard_from.add(id(optimizer))
        elif id(optimizer) in self._heard_from and not self._advice.has_warned("no step"):
            grads = [param.grad for param in params_of([optimizer]) if param.grad is not None]
            values = [grad.coalesce().values() if grad.is_sparse else local(grad) for grad in grads]
            if all(part.isfinite().all() for part in values):  # else its own scaler has skipped
                self._advice.warn_once(
                    "no step",
                    f"{type(optimizer).__name__}.step() returned without stepping, so this window "
                    "made no update. It seems to count batches by itself: remove "
                    "accelerator.accumulate() and gradient_accumulation_steps=, or their like.",
                )

    def before_scheduler(self, scheduler: Any) -> None:
        self._scheduler_count = _count_inside(scheduler)

    def after_scheduler(self, scheduler: Any) -> None:
        before, after = self._scheduler_count, _count_inside(scheduler)
        if before is not None and after is not None and after - before > 1:
            self._advice.warn_once(
                "scheduler",
                f"{type(scheduler).__name__}.step() moved its schedule {after - before} times for "
                "one update, so the schedule depends on the number of ranks. Leave the scheduler "
                "out of accelerator.prepare(), and give it a length of loader.total_steps(epochs).",
            )

    def check_per_sample_gradients(self, accumulator: Accumulator) -> None:
        """After a closing backward. Opacus keeps a list of them, with an item for each backward."""
        if accumulator.window.reduction != "mean" or not accumulator.ownership.sample:
            return
        if isinstance(getattr(accumulator.ownership.sample[0], "grad_sample", None), list):
            self._advice.warn_once(
                "opacus",
                "Opacus clips each sample's gradient and divides by itself, so weighting the "
                "micro-batches changes what it clips. Use make_private(..., loss_reduction="
                '"sum", poisson_sampling=False), a summed loss and micro.backward(loss, '
                'reduction="sum"), with the learning rate divided by the window\'s samples; or, '
                "for Poisson sampling, Opacus's BatchMemoryManager in place of accumctx.",
            )


def _count_inside(scheduler: Any) -> int | None:
    """The steps so far of the torch scheduler that a wrapper, such as Accelerate's, holds."""
    inner = getattr(scheduler, "scheduler", None)
    return inner.last_epoch if isinstance(inner, LRScheduler) else None
