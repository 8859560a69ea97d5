"""Errors round a block and its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .. import _private
from .._errors import AccumulationError
from .._model import leaves_of
from .._parallel import local
from .._position import Slot
from .._run import Run
from .._track import Track
from .._watch import owners
from .._window import Options, Window

OUTSIDE_ITS_LOOP = (
    "accumulate() was entered while its loader had no current batch, so there is no telling which "
    "window this is. Enter it inside `for batch in loader:`, or after next() on an iterator that "
    "you keep. If something reads ahead or caches (a prefetcher, itertools.cycle), put wrap() "
    "outside it."
)
SECOND_BLOCK = (
    "This model has already had a block on the current batch, and a second would count the batch "
    "twice. Take a new batch from the loader for each block; for several losses, call "
    "micro.backward() for each in one block. If something reads ahead, put wrap() outside it."
)
STALE_MICRO_BATCH = (
    "The loader has moved on from this MicroBatch's batch, so it would act on the wrong window. "
    "Finish with a micro-batch before taking the next batch; to prefetch, put wrap() outside the "
    "prefetcher."
)
RAW_STEP = (
    "optimizer.step() ran in mid-window, on part of the window's gradient, so the run is not the "
    "big batch's. Use micro.step(optimizer), or `optimizer = loader.gate(optimizer)`, or step "
    "only `if micro.sync_gradients:` (skip a batch with weight=0, so that its window closes)."
)
_FOREIGN = (
    "so the update would not be the window's gradient. Call micro.backward(loss) in place of "
    "loss.backward(), inside the block; give another model's loss "
    "inputs=that_model.parameters(); and train a model from one loader at a time."
)
ZERO_GRAD = (
    "Remove the zero_grad() (micro.step zeroes, and each window starts from zero), or call it on "
    "`loader.gate(optimizer)`."
)
OTHER_LOADER = (
    "This model's gradients belong to a window of another loader that has not been stepped, and "
    "the two would overwrite each other. Train a model from one loader at a time: to mix sources, "
    "wrap them together, as in wrap(zip(a, b), steps)."
)


def fail(track: Track, message: str) -> NoReturn:
    """Raise, and make sure that a loop which catches it does not step on these gradients."""
    window = track.window
    if window.closed:
        window.discard()
    else:
        window.void = window.begun
    track.watch.release()
    raise AccumulationError(message)


# The start of a window


def start_from_zero(run: Run, track: Track, slot: Slot) -> None:
    """Clear what earlier windows left in `.grad`, unless someone else is still using it."""
    model = track.model
    for other in run.tracks.values() if len(run.tracks) > 1 else ():
        busy = other.window.open or other.inside or other.slot is slot
        if other is not track and busy and not model.held.keys().isdisjoint(other.model.held):
            raise AccumulationError(
                "Two blocks in one window were given models that share parameters, so each would "
                "rescale the other's gradients. Give one block all of them, the same every time: "
                "accumulate([a, b], loader)."
            )
    stale = [grad for param in model.params if (grad := param.grad) is not None]
    if any(owner.awaits_step() for grad in stale for owner in foreign_owners(run, grad)):
        raise AccumulationError(OTHER_LOADER)
    # A gradient that no window made came from a backward between blocks. It is left for
    # `check_untouched`, as the block may yet zero it.
    if stale and track.window.closed and track.watch.unclaimed():
        return
    if stale or model.wrappers:
        model.drop_grads()


def foreign_owners(run: Run, grad: Tensor) -> list[Track]:
    return [t for t in owners(grad) if t is not None and t not in run.tracks.values()]


def check_options(window: Window, options: Options) -> None:
    for name, old, new in zip(Options._fields, window.options, options, strict=True):
        if old is not new:
            raise AccumulationError(
                f"{name}= changed from {old!r} to {new!r} in mid-window, so the window's gradients "
                f"would not add up. Pass the same {name}= to every block."
            )


def check_ranks(run: Run, track: Track) -> None:
    ranks, options = track.model.ranks, track.window.options
    if ranks is not None and run.ranks is not None and ranks.members != run.ranks.members:
        raise AccumulationError(
            f"This model spans ranks {ranks.members}, but the loader's first spans "
            f"{run.ranks.members}, so they cannot share windows. Give each its own wrapped loader."
        )
    hidden = any(not wrapper.reduces_whole_sum for wrapper in track.model.wrappers)
    if hidden and options.sum_dtype is not None and options.sync_every_batch is False:
        raise AccumulationError(
            "With sync_every_batch=False FSDP keeps its own sums, and sum_dtype= would do nothing. "
            "Use MixedPrecisionPolicy(reduce_dtype=torch.float32), or leave sync_every_batch out."
        )


# Round each backward


def check_untouched(track: Track, *, closing: bool) -> None:
    """Raise if anything has changed the window since the last micro.backward."""
    window, watch = track.window, track.watch
    if not window.begun:
        for param in track.model.holders():
            if (grad := param.grad) is not None:
                if has_values(grad):
                    name = track.model.name(param)
                    fail(track, f"{name} has a gradient that no micro.backward made, {_FOREIGN}")
                param.grad = None
        return
    if window.void:
        return
    if window.closed:
        if watch.saw_late_backward():
            fail(track, f"Another backward has added to the closed window's gradients, {_FOREIGN}")
        return
    if not track.managed:
        probe = track.probe
        worth_a_look = probe.is_cheap and (watch.thorough or watch.stamps is watch.first)
        if (worth_a_look or probe.written()) and probe.moved(beyond_rounding=True):
            fail(track, RAW_STEP)
    changed = _private.outdated(watch.stamps)
    if closing and watch.first is not watch.stamps:
        # Our own backwards write in place, so by now only a replacement tells.
        changed += [
            entry
            for entry in watch.first
            if entry[0].grad is not entry[1] and entry[1] is not None and not entry[1].is_sparse
        ]
    for param, old, _, _ in changed:
        new, name = param.grad, track.model.name(param)
        if old is None and new is not None and not has_values(new):
            param.grad = None  # torch.distributed.checkpoint leaves these after its dummy step
            continue
        if old is not None and new is not old:
            if new is not None and any(wrapper.replaces_grads for wrapper in track.model.wrappers):
                continue
            fail(
                track,
                f"The gradient of {name} was cleared or replaced in mid-window, by zero_grad() or "
                f"by another loader's block, so earlier micro-batches would be lost. {ZERO_GRAD}",
            )
        if old is not None and not has_values(old):
            fail(
                track,
                f"The gradient of {name} was zeroed in mid-window, so earlier micro-batches would "
                f"be lost. {ZERO_GRAD}",
            )
        fail(
            track,
            f"The gradient of {name} changed in mid-window outside micro.backward, {_FOREIGN} Clip "
            "with micro.step(..., max_grad_norm=), or only `if micro.sync_gradients:`.",
        )


def has_values(grad: Tensor) -> bool:
    """False for the zeros that `zero_grad` may leave. It reads the device, so ask on suspicion."""
    return not grad.is_meta and bool(
        (grad.coalesce().values() if grad.is_sparse else local(grad)).any()
    )


def check_weighing(window: Window, given: bool, reduction: str) -> None:
    if reduction != window.reduction:
        raise AccumulationError(
            f"This window began with reduction={window.reduction!r}, and {reduction!r} would mix "
            "sums with means. Pass the same reduction= for every loss."
        )
    if given != window.given:
        raise AccumulationError(
            "This window mixes given and omitted weights, which would weigh tokens against "
            "samples. Pass weight= for every micro-batch or for none (weight=0 is always allowed)."
        )


def ambiguous_count(reason: str) -> AccumulationError:
    return AccumulationError(
        f"The samples in this batch cannot be counted: {reason}. A wrong count would weight the "
        "batch wrongly. Pass what the loss was averaged over: micro.backward(loss, weight=n)."
    )


def check_further_backward(track: Track, weight: float, first_weight: float) -> None:
    window = track.window
    if any(wrapper.one_backward for wrapper in track.model.wrappers):
        raise AccumulationError(
            "DDP reduces only the first backward after a forward, so a second would leave the "
            "ranks with different gradients. Add the losses up: micro.backward(loss_a + loss_b)."
        )
    if weight != first_weight:
        raise AccumulationError(
            f"The losses of one block share one weight, but got weight={weight:g} after "
            f"{first_weight:g}. Pass the same weight=, or leave it out of the later calls."
        )
    if window.stepped or window.overflow:
        raise AccumulationError(
            "This window has been unscaled or stepped, so a further loss would be lost or wrongly "
            "scaled. Call micro.backward() for every loss before micro.unscale() and micro.step()."
        )


def check_reduction(track: Track, closing: bool, shared: bool) -> None:
    """After a backward: did the wrappers reduce exactly when that was safe and needed?"""
    window, model = track.window, track.model
    for wrapper in model.wrappers:
        try:
            reduced = wrapper.after_backward(closing)
        except AccumulationError as error:
            fail(track, str(error))
        if model.ranks is None:
            continue
        if closing and reduced is False and any(p.grad is not None for p in wrapper.params):
            fail(
                track,
                "DDP did not average the gradients in the closing backward, so the ranks would "
                "drift apart. In every block, call the DDP wrapper itself (not .module), outside "
                "any no_sync() of your own. If it is one of several that the batches choose "
                "among, put them all in one DDP with find_unused_parameters=True.",
            )
        if reduced and window.narrow and not shared and not closing:
            fail(
                track,
                "DDP averaged gradients in mid-window, while the ranks had scaled them "
                "differently. It does so after a forward outside the block: move that forward "
                "into the block, or run it under torch.no_grad().",
            )
    if closing and model.ranks is not None:
        for param in model.not_averaged():
            if param.grad is not None:
                fail(
                    track,
                    f"The loss trains {model.name(param)}, which DDP or FSDP does not average, so "
                    "the ranks would drift apart. Put it inside the wrapped module, and wrap again "
                    "after unfreezing or replacing a layer. If it is not meant to train, call "
                    "requires_grad_(False) on it.",
                )


def adopt_strays(run: Run, track: Track, loss: Tensor, inputs: Sequence[Tensor]) -> None:
    """Find trained tensors that `model` leaves out, where no optimizer will show them to us."""
    model = track.model
    outside = [leaf for leaf in inputs or leaves_of(loss) if id(leaf) not in model.held]
    if not outside:
        return
    taken = {id(param) for other in run.tracks.values() for param in other.model.holders()}
    for leaf in outside:
        if id(leaf) in taken:
            continue
        if isinstance(leaf, torch.nn.Parameter):
            leaf.grad = None
            model.adopt(leaf)
        # A plain tensor is an input, unless the next batch's loss reaches it too.
        elif id(leaf) in track.leaves_seen and model.ranks is None:
            model.adopt(leaf)
        else:
            track.leaves_seen[id(leaf)] = leaf


def check_not_scaled(window: Window, loss: Tensor) -> None:
    if _private.is_scaled(loss, window.scaler):
        raise AccumulationError(
            "This loss has been through scaler.scale(), and micro.backward would scale it again, "
            "making the update thousands of times too large. Pass the plain loss."
        )
