"""Errors for blocks and losses that would not add up to one window."""

from __future__ import annotations

from torch import Tensor

from .._core.accumulator import Accumulator
from .._core.progress import Turn
from .._core.run import Run
from .._core.window import UNUSABLE, Options, Term, Window
from .._errors import AccumulationError, warn
from .._guesses.ownership import foreign_owners
from .scaling import is_scaled


def check_gradients_are_free(run: Run, accumulator: Accumulator, turn: Turn) -> None:
    """Before a window starts from zero: is anyone else still using what is in `.grad`?"""
    model, own = accumulator.model, run.accumulators.values()
    for other in own:
        if other is accumulator:
            continue
        busy = other.is_gathering() or other.in_block or other.turn is turn
        if busy and not model.held.keys().isdisjoint(other.model.held):
            raise AccumulationError(
                "Two blocks in one window were given models that share parameters, so each would "
                "rescale the other's gradients. Give one block all of them, the same every time: "
                "accumulate([a, b], loader)."
            )
    for param in model.params:
        if param.grad is not None and any(map(_awaits_step, foreign_owners(param.grad, own))):
            raise AccumulationError(
                "This model's gradients belong to a window of another loader that has not been "
                "stepped, and the two would overwrite each other. Train a model from one loader at "
                "a time: to mix sources, wrap them together, and as a zip can be read only once, "
                "set train.loader = zip(a, b) before each pass."
            )


def _awaits_step(owner: Accumulator) -> bool:
    """Whether its loop is running, and has gradients that it has yet to step on."""
    if not owner.is_in_running_pass():
        return False
    return owner.is_gathering() or (owner.closed_on_current_batch() and not owner.has_stepped())


def check_options(window: Window, options: Options) -> None:
    for name, old, new in zip(Options._fields, window.options, options, strict=True):
        if old is not new:
            raise AccumulationError(
                f"{name}= changed from {old!r} to {new!r} in mid-window, so the window's gradients "
                f"would not add up. Pass the same {name}= to every block."
            )


def check_weighing(window: Window, term: Term) -> None:
    if not term.weight or window.reduction is None:
        return
    if term.reduction != window.reduction:
        raise AccumulationError(
            f"This window began with reduction={window.reduction!r}, and {term.reduction!r} would "
            "mix sums with means. Pass the same reduction= for every loss."
        )
    if term.is_first and term.weight_is_given != window.weights_are_given:
        raise AccumulationError(
            "This window mixes given and omitted weights, which would weigh tokens against "
            "samples. Pass weight= for every micro-batch or for none: for all, unless each loss "
            "is a mean over its samples. weight=0 is always allowed."
        )


def check_further_backward(accumulator: Accumulator, weight: float, first_weight: float) -> None:
    if any(adapter.reduces_one_backward for adapter in accumulator.model.replicas.adapters):
        raise AccumulationError(
            "DDP reduces only the first backward after a forward, so a second would leave the "
            "ranks with different gradients. Add the losses up: micro.backward(loss_a + loss_b)."
        )
    if weight != first_weight:
        raise AccumulationError(
            f"The losses of one block share one weight, but got weight={weight:g} after "
            f"{first_weight:g}. If they are over the same samples, pass the same weight=, or leave "
            "it out of the later calls. For terms with different denominators, use "
            "wrap(totals=), and for parts of a batch, micro.backward_in_chunks()."
        )
    if accumulator.window.stepped_by or accumulator.window.overflow:
        raise AccumulationError(
            "This window has been unscaled or stepped, so a further loss would be lost or wrongly "
            "scaled. Call micro.backward() for every loss before micro.unscale() and micro.step()."
        )
    if accumulator.window.phase in UNUSABLE:
        warn(
            "An earlier backward in this window failed half-way, so this one adds nothing, and the "
            "window makes no update. A backward cannot be tried again: let the error end the "
            "block, and if it ran out of memory, use "
            'micro.backward_in_chunks(loss_fn, batch, "auto").'
        )


def check_not_scaled(window: Window, loss: Tensor) -> None:
    if is_scaled(loss, window.scaler):
        raise AccumulationError(
            "This loss has been through scaler.scale(), and micro.backward would scale it again, "
            "making the update thousands of times too large. Pass the plain loss."
        )
