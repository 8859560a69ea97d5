"""Entering a block: finding its batch, starting its window, and setting up the model."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ._data import PlannedSource, Source
from ._errors import AccumulationError
from ._guards import advice, blocks
from ._passes import Pass
from ._position import Slot
from ._run import Run
from ._track import Track
from ._watch import Watch
from ._window import Options, Window
from ._world import world

Statistics = tuple[list[Tensor], list[Tensor]] | None


def enter(run: Run, source: Source, model: Any, options: Options) -> tuple[Track, Pass, Slot]:
    track = run.tracks.get(id(model)) or run.track(model, options)
    pass_ = run.visitors.choose(run.training, track.slot) or _behind_a_prefetcher(run)
    if not pass_.training:
        run.train_on(pass_)
        advice.on_training_pass(run, pass_, source.loader)
        _check_sampler_is_local(run, source, track)
    slot = pass_.slot
    assert slot is not None
    if track.slot is slot or track.inside:
        raise AccumulationError(blocks.SECOND_BLOCK)
    if pass_.ranks is None and (run.ranks or track.model.ranks):
        run.ranks = run.ranks or track.model.ranks
        assert run.ranks is not None
        pass_.join(run.ranks, run.promised.pop(pass_.length, None), run.agreed)
    if not slot.entered and pass_.schedule.tail == "drop":
        pass_.void_if_dropped(slot)

    window = track.window
    if window.closed or not window.begun:
        _start_window(run, track, slot, options)
    else:
        if options is not window.options:
            blocks.check_options(window, options)
        if not track.managed and track.watch.thorough:
            track.probe.follow_writes()  # now, as a forward may write to weights too
    # Casts cached by an enclosing autocast may be of old weights, or from a no_grad evaluation.
    torch.clear_autocast_cache()
    return track, pass_, slot


def _behind_a_prefetcher(run: Run) -> Pass:
    """A pass whose first blocks were missing, and whose last come after its end, was read ahead."""
    pass_ = run.training
    if pass_ is None or pass_.slot is None or not pass_.following or run.skipped_at_start <= 0:
        raise AccumulationError(blocks.OUTSIDE_ITS_LOOP)
    run.skipped_at_start -= 1
    advice.on_read_ahead(run)
    last = pass_.slot
    pass_.slot = late = Slot(last.index, 0, last.steps, run.global_step)
    late.closing, late.last = False, True
    late.count = "it was read ahead" if last.count is None else last.count
    return pass_


def _check_sampler_is_local(run: Run, source: Source, track: Track) -> None:
    alone = run.ranks is None and track.model.ranks is None and world()[1] > 1
    if alone and isinstance(source, PlannedSource) and source.world_size > 1:
        raise AccumulationError(
            f"The WindowSampler shares each window among {source.world_size} ranks, but "
            "nothing averages this model's gradients over them. Pass the DDP or FSDP model to "
            "accumulate(), or build the sampler with rank=0, world_size=1."
        )


def _start_window(run: Run, track: Track, slot: Slot, options: Options) -> None:
    previous, watch, model = track.window, track.watch, track.model
    watch.release()
    track.stepped_by_hand = track.stepped_by_hand or bool(track.probe.written())
    track.probe.reset()
    model.refresh()
    blocks.start_from_zero(run, track, slot)
    track.windows += previous.begun
    # The costlier checks run in windows 1, 2, 4, 8, ...: most faults are there from the start.
    track.watch = Watch(model, thorough=track.windows.bit_count() == 1)
    track.window = Window(model, options, previous.serial)
    if model.wrappers:
        blocks.check_ranks(run, track)
    advice.on_window_start(run, track, slot)


def prepare(run: Run, track: Track, slot: Slot, undo: ExitStack) -> bool:
    """Set the wrappers' switches until `undo` closes. Returns whether a backward may reduce."""
    shared = False
    if track.model.wrappers:
        wanted = track.window.options.sync_every_batch
        for wrapper in track.model.wrappers:
            sync = wrapper.syncs_every_batch if wanted is None else wanted
            sync = sync or slot.closing or wrapper.must_sync
            wrapper.set_sync(sync, undo)
            shared |= sync
        # A forward through DDP in another model's block makes its next backward reduce.
        shared = shared or run.reducer_armed or len(run.tracks) > 1
    if slot.closing and len(run.tracks) > 1 and advice.may_use_stepped_model(run, track):
        advice.watch_other_models(run, track, slot, undo)
    return shared


def save_statistics(track: Track) -> Statistics:
    """Copy running statistics, as a weight of 0 is known only after the forward has moved them."""
    buffers = track.model.statistics()
    return (buffers, [buffer.clone() for buffer in buffers]) if buffers else None


def restore_statistics(saved: Statistics) -> None:
    for buffer, values in zip(*saved, strict=True) if saved else ():
        buffer.copy_(values)
