"""Errors for a loop that touches a window's gradients, or leaves them on the wrong scale."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._distributed.peers import Lost
from .._errors import AccumulationError
from .._graph import last_factor
from .._model import Model
from .._passes import Turn
from .._scalers import as_scaler_knows_it
from .._torch import ById, has_values, instances_of, is_dtensor, overflow_flags
from .._watches import LateBackward, Sizes, changes, ratios, reached
from .._window import Window

# A loop may catch and skip whatever mentions memory, and must not take this for such an error.
LOST = (
    "A backward of this window failed half-way, or was refused on some rank, so its other batches "
    "are lost too, and it makes no update. Let that error end the run, or make each batch fit: "
    'micro.backward_in_chunks(loss_fn, batch, "auto"). Training can go on with the next window.'
)
_FOREIGN = (
    "so the update would not be the window's gradient. Call micro.backward(loss) in place of "
    "loss.backward(), inside the block; give another model's loss "
    "inputs=that_model.parameters(); and train a model from one loader at a time."
)
_ZERO_GRAD = (
    "Remove the zero_grad() (micro.step zeroes, and each window starts from zero), or call it on "
    "`loader.gate(optimizer)`."
)
_EARLIER_LOST = f"so earlier micro-batches would be lost. {_ZERO_GRAD}"
_CLIP = (
    "Clip with micro.step(..., max_grad_norm=), or only `if micro.sync_gradients:`, after "
    "micro.unscale(optimizer) if there is a scaler."
)
_EDITED = (
    "A gradient was clipped or zeroed in mid-window, so the window makes no update. "
    f"{_CLIP} {_ZERO_GRAD}"
)
_STILL_SCALED = "The gradients are still {scale:g} times too large, as a GradScaler has scaled them"
_ROUNDING = 1.05  # more than dividing a bf16 gradient by hand could leave


def check_not_opacus(window: Window, param: Tensor) -> None:
    """After a closing backward. Opacus keeps a list on `param`, with an item for each backward."""
    if window.reduction == "mean" and window.batches > 1:
        if isinstance(getattr(param, "grad_sample", None), list):
            window.fail(
                "Opacus clips each sample's gradient and divides by itself, so weighting the "
                "micro-batches changes what it clips. Use make_private(..., loss_reduction="
                '"sum", poisson_sampling=False), a summed loss and micro.backward(loss, '
                'reduction="sum"), with the learning rate divided by the window\'s samples; or, '
                "for Poisson sampling, Opacus's BatchMemoryManager in place of accumctx."
            )


def check_not_lost(window: Window) -> None:
    """It has closed, on all ranks, so this is the time to say that it makes no update."""
    if window.owes_error:
        window.owes_error = False
        raise AccumulationError(_EDITED if window.lost is Lost.EDIT else LOST)


# While it gathers


def check_other_loaders(model: Model, others: list[tuple[Window, Turn | None]]) -> bool:
    """Before a window starts from zero. Returns whether another loader trains the model too."""
    sharing = [(window, turn) for window, turn in others if window.model.holds_any(model.held)]
    for window, turn in sharing:
        is_waiting = window.closed_on is None or (
            window.closed_on is turn and not window.was_stepped()
        )
        if turn is not None and is_waiting and window.made_gradients() & model.held.keys():
            raise AccumulationError(
                "This model's gradients belong to a window of another loader that has not been "
                "stepped, and the two would overwrite each other. Train a model from one loader at "
                "a time: to mix sources, wrap them together, and as a zip can be read only once, "
                "set train.loader = zip(a, b) before each pass."
            )
    return bool(sharing)


def check_starts_from_zero(window: Window, loss: Tensor | None) -> None:
    """Before the window's first backward. Zeros are harmless, and anything else is not."""
    model, history = window.model, window.model.history
    if model.grads():
        for param in model.holders():
            if param.grad is not None and has_values(param.grad):
                name = model.name(param)
                window.fail(f"{name} has a gradient that no micro.backward made, {_FOREIGN}")
        model.drop_grads()
    if loss is None:
        return
    if window.scaler is not None:
        if window.scaler._scale is not None and last_factor(loss) is window.scaler._scale:
            raise AccumulationError(
                "This loss has been through scaler.scale(), and micro.backward would scale it "
                "again, making the update thousands of times too large. Pass the plain loss."
            )
    elif not history.has_had_a_loss:
        history.loops_scaler = _scaler_behind(loss)
    history.has_had_a_loss = True


def _scaler_behind(loss: Tensor) -> GradScaler | None:
    """The scaler that returned `loss`, if one did."""
    factor = last_factor(loss)
    if factor is None or factor.dim() or factor.element_size() != 4:
        return None
    return next((s for s in instances_of(GradScaler) if getattr(s, "_scale", None) is factor), None)


def check_untouched(window: Window, *, closing: bool) -> None:
    """Raise if anything has changed the window since the last micro.backward."""
    stamps = window.stamps
    if not window.begun:
        check_starts_from_zero(window, None)
    elif window.closed_on is not None:  # the loop may now clip, so stamps cannot tell
        late = window.late_backward
        if late is not None and late.grads and late.grads[-1] is window.ends[-1].grad:
            window.fail(f"Another backward has added to the closed window's gradients, {_FOREIGN}")
    elif stamps is not None and not window.lost:
        for param, old in changes(stamps):
            if fault := _describe_change(window.model, param, old):
                window.fail(fault)
        if window.sizes is not None:
            window.size_pairs += tuple(window.sizes.pairs())
            window.sizes = None
            if closing:  # so that the host waits once
                _check_same_sizes(window)


def _check_same_sizes(window: Window) -> None:
    found, window.size_pairs = ratios(window.size_pairs), ()
    if any(ratio != 1 for ratio in found):
        if window.model.replicas.ranks is None:
            window.fail(_EDITED)
        # A rank whose shards are empty sees nothing, so all hear of it as the window closes.
        window.lose(Lost.EDIT, owes_error=True)


def _describe_change(model: Model, param: Tensor, old: Tensor | None) -> str | None:
    """What is wrong with a gradient that is no longer `old`, or has been written, if anything."""
    new = param.grad
    if old is None and new is not None and not has_values(new):
        return None  # zeros, which add nothing
    is_replaced = old is not None and new is not old
    if is_replaced and new is not None:
        if any(each.ddp.gradient_as_bucket_view for each in model.replicas.ddps):
            return None  # its forward may swap `.grad` for an equal tensor
    subject = f"The gradient of {model.name(param)}"  # only now, as naming walks the whole model
    if is_replaced:
        return (
            f"{subject} was cleared or replaced in mid-window, by zero_grad() or by another "
            f"loader's block, {_EARLIER_LOST}"
        )
    if old is not None and not has_values(old):
        return f"{subject} was zeroed in mid-window, {_EARLIER_LOST}"
    return f"{subject} changed in mid-window outside micro.backward, {_FOREIGN} {_CLIP}"


def watch(window: Window, *, closing: bool) -> None:
    """After a backward: set up what sees the things that stamps miss.

    Reading a device makes the host wait, so there sizes serve only a first window, or a suspicion.
    """
    history, ends = window.model.history, window.ends
    window.sizes = window.late_backward = None
    if not ends:
        return
    if closing:
        if ends[-1].requires_grad:
            window.late_backward = LateBackward(ends[-1])
        # A loop that leaves its closed gradients alone needs none, unless a scaler is involved.
        if history.edits_gradients or window.scaler is not None or history.loops_scaler is not None:
            window.sizes = Sizes(ends)
    elif ends[-1].is_cpu:
        if is_dtensor(ends[-1]):  # on the CPU, stamps see every other edit
            window.sizes = Sizes(ends)
    elif history.is_new:
        window.sizes = Sizes(ends)


# Between its closing backward and its step


def check_before_step(
    window: Window, params: ById, optimizers: list[Optimizer], *, is_the_step: bool = True
) -> None:
    """We are about to unscale `params`, or to step them."""
    check_untouched(window, closing=True)
    stamps, sizes, history = window.stamps, window.sizes, window.model.history
    if stamps is None or not window.has_gradient():
        return
    is_edited = bool(changes(stamps))
    if is_edited:
        _check_nothing_was_added(window, params)

    # A first window is read even on a device, where zeroing may count as no write.
    is_on_host = bool(window.ends) and window.ends[0].is_cpu and window.ends[-1].is_cpu
    is_read = is_on_host or (is_edited and window.scaler is not None) or not history.has_closed
    shrunk_to = ratios(sizes.pairs()) if sizes is not None and is_read else []
    window.was_edited |= is_edited or not set(shrunk_to) <= {1}  # as through `.data`
    # A gradient may rightly be all zeros, but then only a loop that always edits it would.
    may_be_zeroed = is_on_host and is_edited if sizes is None else 0 in shrunk_to
    is_zeroed = may_be_zeroed and not any(map(has_values, window.model.grads()))
    if is_zeroed or (is_edited and window.ends and not window.model.grads()):
        window.fail(
            "The gradients were cleared between the closing backward and the step, so the update "
            f"would be lost. {_ZERO_GRAD}"
        )
    if (scaler := window.scaler) is not None:
        # Masking is as right on scaled gradients as on any, but clipping takes the scale away.
        has_shrunk = shrunk_to and window.scale > 1 and 0 < max(shrunk_to) < window.scale**-0.5
        inner = [as_scaler_knows_it(optimizer, scaler) for optimizer in optimizers]
        if has_shrunk and not any(overflow_flags(scaler, optimizer) for optimizer in inner):
            window.fail(
                "The gradients were clipped or divided while the GradScaler's scale was still on "
                f"them, so the update would be thousands of times too small. {_CLIP}"
            )
    elif history.loops_scaler is not None and is_the_step:
        for optimizer in optimizers:
            if scale := _scale_left(window, history.loops_scaler, optimizer, params):
                window.fail(
                    f"{_STILL_SCALED.format(scale=scale)}, and accumulate() was not given it. Pass "
                    "accumulate(..., scaler=scaler), and the plain loss to micro.backward()."
                )
    if is_the_step:
        window.release()


def check_before_step_by_hand(
    window: Window, optimizer: Optimizer, params: ById, keywords: dict[str, Any]
) -> None:
    """The loop is about to step an optimizer that holds part of the closed window."""
    stamps, scaler = window.stamps, window.scaler or window.model.history.loops_scaler
    if stamps is not None and changes(stamps):
        # A probe inside the model may have a backward and an optimizer of its own.
        if not window.ends or any(id(param) in params for param in reached(stamps)):
            _check_nothing_was_added(window, params)
    # scaler.step() gives a fused optimizer the scale, as an attribute or as an argument.
    if scaler is not None and not keywords and getattr(optimizer, "grad_scale", None) is None:
        if scale := _scale_left(window, scaler, optimizer, params):
            window.fail(
                f"{_STILL_SCALED.format(scale=scale)}, and optimizer.step() does not unscale. "
                "Give accumulate() the scaler=, and call micro.step(optimizer)."
            )


def _check_nothing_was_added(window: Window, params: ById) -> None:
    """What lay outside `.grad` when the window closed has missed its final scale."""
    assert window.stamps is not None
    for param, old in () if window.is_unsplit() else changes(window.stamps):
        if old is None and id(param) in params and param.grad is not None:
            if has_values(param.grad):
                window.fail(
                    f"{window.model.name(param)} got its gradient after the closing backward, so "
                    "it is not weighted with the rest. Leave gradients in .grad until the step, "
                    "and give micro.backward(loss) a loss that reaches all that is trained, with "
                    "no .detach() and second backward in between."
                )


def _scale_left(
    window: Window, scaler: GradScaler, optimizer: Optimizer, params: ById
) -> float | None:
    """The scale, if the optimizer's gradients have not shrunk by it since the window closed.

    A loop may unscale through a wrapper of its optimizer, or divide by hand, so the values tell.
    """
    if window.sizes is None or overflow_flags(scaler, optimizer):
        return None
    scale = scaler.get_scale()
    # What the scaler has unscaled may be a wrapper, which as in LARC enlarges gradients again.
    slack = max(_ROUNDING, math.sqrt(scale)) if overflow_flags(scaler) else _ROUNDING
    shrunk_to = ratios(window.sizes.pairs(params))
    return scale if any(ratio * scale > slack for ratio in shrunk_to) else None


def note_batch_left(window: Window) -> None:
    """The loop has moved on from the window's closing batch."""
    window.emptied = [param for param in window.ends if param.grad is None]
    window.skip_is_meant |= bool(window.emptied)
    window.release()


def expect_leaks(windows: Iterable[Window]) -> None:
    """A loss may reach other models, as a GAN's does, so only what they have by now is stray."""
    for window in windows:
        window.emptied = [param for param in window.emptied if param.grad is not None]
