"""Errors for blocks, losses and settings that would not add up to one window."""

from collections.abc import Iterable

from torch import Tensor

from .._data import PlannedSource
from .._errors import AccumulationError
from .._graph import last_factor
from .._model import Model
from .._passes import Pass, Turn
from .._torch import world
from .._watches import Outsiders
from .._window import Options, Term, Window

NO_BATCH = (
    "accumulate() was entered while its loader had no current batch, so there is no telling which "
    "window this is. Enter it inside `for batch in loader:`, or after next() on an iterator that "
    "you keep. If something reads ahead or caches (a prefetcher, itertools.cycle), put wrap() "
    "outside it."
)
OVERTAKEN = (
    "This block belongs to a pass that another pass over the same loader, or load_state_dict(), "
    "has overtaken, so its windows would be cut in the wrong places. Train on one pass of a loader "
    "at a time, enter no block in an evaluation, and let go of an iterator before you start the "
    "next."
)
SECOND_BLOCK = (
    "This model has already had a block on the current batch, and a second would count the batch "
    "twice. Take a new batch from the loader for each block; for several losses, call "
    "micro.backward() for each in one block, and for parts of a batch, "
    "micro.backward_in_chunks(). If something reads ahead, put wrap() outside it."
)
LEFT_IN_MID_WINDOW = (
    "The last pass was left in mid-window. With a WindowSampler or totals= no other batches can "
    "finish that window, so it made no update. `break` only when micro.sync_gradients is true, or "
    "call optimizer.zero_grad() afterwards to say that its batches may go."
)
STEPPED_FIRST = (
    "The step came before this batch's backward, so the window has closed without the batch. Call "
    "micro.backward(loss) first, and then micro.step() or the gated optimizer.step()."
)
_IN_SLICES = "for parts of a batch, micro.backward_in_chunks()."

# As a block begins


def check_not_read_ahead(pass_: Pass, *, in_another_thread: bool) -> None:
    """At a pass's first block. In one thread, a prefetcher looks like a loop that skips."""
    position, turn = pass_.window_start.position, pass_.turn
    if in_another_thread and turn is not None and turn.place > (position.index if position else 0):
        raise AccumulationError(
            "Something outside wrap() reads batches ahead of the blocks, so window ends and sample "
            "counts would belong to later batches than those being trained on. Put wrap() outside "
            "it: wrap(prefetcher(loader), steps)."
        )


def check_shares_nothing(model: Model, windows: Iterable[Window], turn: Turn) -> None:
    for other in windows:
        is_busy = other.is_gathering() or other.model.key in turn.blocks
        if is_busy and other.model is not model and other.model.holds_any(model.held):
            raise AccumulationError(
                "Two blocks in one window were given models that share parameters, so each would "
                "rescale the other's gradients. Give one block all of them, the same every time: "
                "accumulate([a, b], loader)."
            )


def check_options(window: Window, options: Options) -> None:
    for name, old, new in zip(Options._fields, window.options, options, strict=True):
        if old is not new:
            raise AccumulationError(
                f"{name}= changed from {old!r} to {new!r} in mid-window, so the window's gradients "
                f"would not add up. Pass the same {name}= to every block."
            )


def check_sampler_is_local(pass_: Pass, model: Model) -> None:
    source = pass_.feed.source
    alone = model.peers.ranks is None and model.replicas.ranks is None
    if alone and world()[1] > 1 and isinstance(source, PlannedSource) and source.world_size > 1:
        raise AccumulationError(
            f"The WindowSampler shares each window among {source.world_size} ranks, but nothing "
            "averages this model's gradients over them. Pass the DDP or FSDP model to "
            "accumulate(), or build the sampler with rank=0, world_size=1."
        )


def check_settings_of_ranks(window: Window) -> None:
    replicas, options = window.model.replicas, window.options
    ranks, first = replicas.ranks, window.model.peers.ranks
    if ranks is not None and first is not None and ranks.members != first.members:
        raise AccumulationError(
            f"This model spans ranks {ranks.members}, but the loader's first spans "
            f"{first.members}, so they cannot share windows. Give each its own wrapped loader."
        )
    if replicas.fsdp and options.sum_dtype and options.sync_every_batch is False:
        raise AccumulationError(
            "With sync_every_batch=False FSDP keeps its own sums, and sum_dtype= would do nothing. "
            "Use MixedPrecisionPolicy(reduce_dtype=torch.float32), or leave sync_every_batch out."
        )


# Before a backward


def check_weighing(window: Window, term: Term) -> None:
    if window.reduction is None or ((term.weight_is_given or term.is_first) and not term.weight):
        return
    if term.reduction != window.reduction:
        raise AccumulationError(
            f"This window began with reduction={window.reduction!r}, and {term.reduction!r} would "
            "mix sums with means. Pass the same reduction= for every loss."
        )
    if term.is_first and term.weight_is_given != window.weights_given:
        raise AccumulationError(
            "This window mixes given and omitted weights, which may be in different units. Pass "
            "weight= for every micro-batch or for none. weight=0 is always allowed."
        )


def check_further_backward(window: Window, term: Term, first_weight: float | Tensor) -> None:
    if window.model.replicas.ddps:
        raise AccumulationError(
            "DDP reduces only the first backward after a forward, so a second would leave the "
            "ranks with different gradients. Add the losses up: micro.backward(loss_a + loss_b)."
        )
    if term.weight_is_given and term.weight != first_weight:
        raise AccumulationError(
            f"The losses of one block share one weight, but got weight={term.weight:g} after "
            f"{first_weight:g}. If they are over the same samples, pass the same weight=, or leave "
            "it out of the later calls. For terms with different denominators, use "
            f"wrap(totals=), and {_IN_SLICES}"
        )
    if window.updates or window.overflow:
        raise AccumulationError(
            "This window has been unscaled or stepped, so a further loss would be lost or wrongly "
            "scaled. Call micro.backward() for every loss before micro.unscale() and micro.step()."
        )


def check_not_relayed(window: Window, loss: Tensor, outsiders: Outsiders) -> None:
    if id(last_factor(loss, summed=True)) in outsiders.notes.given:
        window.fail(
            "This loss hands on a gradient that micro.backward has weighted already, so it would "
            "be weighted twice. Give micro.backward a loss that reaches all that is trained, with "
            "no .detach() in between, or get that gradient from torch.autograd.grad()."
        )


def check_not_slices(window: Window, turn: Turn, weight: float, losses: int) -> None:
    """The block has had `losses` backwards, each with this weight and its own graph."""
    if losses * weight == turn.samples:
        window.fail(
            f"The weights of this block's {losses} losses add up to the batch's samples, as for "
            "slices of it, but the losses of one block are added up and not averaged. If each is "
            f"over the whole batch, leave weight= out of the later calls; {_IN_SLICES}"
        )


# After a backward


def check_reduced(window: Window, *, closing: bool) -> None:
    """Did the wrappers average all of the gradient when that was needed?"""
    model, replicas = window.model, window.model.replicas
    if replicas.fault:
        window.fail(replicas.fault)
    for param in replicas.not_averaged(model.params) if closing and replicas.ranks else ():
        if param.grad is not None:
            window.fail(
                f"The loss trains {model.name(param)}, which DDP or FSDP does not average, so "
                "the ranks would drift apart. Put it inside the wrapped module, and wrap again "
                "after unfreezing or replacing a layer. If it is not meant to train, call "
                "requires_grad_(False) on it."
            )
