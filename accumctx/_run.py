"""A loader's training state: which pass is being trained on, and each model's window."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any

from torch.amp.grad_scaler import GradScaler

from . import _private
from ._errors import AccumulationError, warn
from ._model import Model, as_parts
from ._passes import Pass
from ._position import Bookmark, Slot
from ._ranks import Ranks
from ._watch import Watch
from ._window import Options, Report, Window, meet

_JOINS = (
    " so no update was made. What it had gathered joins the next full window, rightly weighted, "
    "and that update covers more samples than the others. "
)


class Track:
    """One model as it is trained on one loader."""

    def __init__(self, model: Model, serial: int, options: Options) -> None:
        self.model = model
        self.window = Window(model, options, serial)
        self.watch = Watch(model)
        self.windows = 1  # this one included
        self.walk: Pass | None = None  # with `slot`: where its latest block was
        self.slot: Slot | None = None
        self.inside = False  # that block is running
        self.interrupted = False  # it ended in an exception
        self.managed = False  # micro.step or a gated optimizer steps it
        self.checked: Any = None  # the last arguments of micro.step, and what they came to

    def stepped(self) -> bool:
        return bool(self.window.stepped) or self.watch.weights_moved(look=True)


class Run:
    def __init__(self, group: Ranks | None) -> None:
        self.group = group
        self.ranks = group if group is not None and group.size > 1 else None
        self.alone = False  # `check` runs on one process, whatever the others do
        self.global_step = 0
        self.training: Pass | None = None  # the latest pass in which a block was entered
        self.bookmark = Bookmark()  # how the next pass starts, unless `training` is unfinished
        self.replaced = False  # the loader is no longer the one that `training` read
        self.tracks: dict[object, Track] = {}
        self.promised: tuple[int, int] | None = None  # a total_steps() that knew one rank only
        self.warned: set[str] = set()
        self.guarded: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.owed: list[bool] = []  # for each gated scheduler: have the weights moved since?
        self.gated: list[weakref.ref[Any]] = []  # the optimizer that each of those follows
        self.rates: dict[int, tuple[Any, Slot, int, int]] = {}
        self.calls_to_stepped: set[bool] = set()
        self.had_a_window = False
        self.steps_seen: tuple[int, int] | None = None  # a global_step and its steps, as loaded
        self.unsettled: list[GradScaler] = []
        self.reducer_armed = False  # a closing forward may have had no backward
        self.skipped_at_start = 0
        self._met: Slot | None = None
        self._others_gathering = False
        self._serial = 0
        # Live passes with no block yet, oldest batch first, each with the training slot of then.
        self._visitors: dict[Pass, Slot | None] = {}
        self._eligible: weakref.WeakSet[Pass] = weakref.WeakSet()

    # Passes

    def upcoming(self) -> Bookmark:
        """How a pass that began now would start."""
        walk = self.training
        bookmark = self.bookmark if walk is None or walk.following else self._after(walk)
        if self.replaced:
            carried = [(None, count) for _, count in bookmark.carried]
            bookmark = dataclasses.replace(bookmark, mark=None, carried=list(carried))
        return bookmark

    def _after(self, walk: Pass) -> Bookmark:
        slot, micro_step = walk.slot, walk.start_micro_step
        if slot is not None and slot.index >= 0:
            carries = walk.schedule.tail == "carry" and not slot.closing and walk.reached_its_end()
            micro_step = slot.micro_step + 1 if carries else 0
        elif not walk.following:
            micro_step = 0
        carried = walk.unfinished() if micro_step or self._gathering(walk) else []
        return Bookmark(self.global_step, walk.epoch + 1, walk.following, carried, micro_step)

    def _gathering(self, walk: Pass) -> bool:
        finished = walk.slot is not None and walk.slot.finished
        return not finished and any(track.window.open for track in self.tracks.values())

    def begin(self, walk: Pass) -> None:
        self._eligible.add(walk)

    def visit(self, walk: Pass) -> None:
        """A pass that is not being trained on has yielded a batch."""
        self._visitors.pop(walk, None)
        walk.thread = threading.get_ident()
        self._visitors[walk] = self.training.slot if self.training else None

    def leave(self, walk: Pass) -> None:
        self._visitors.pop(walk, None)
        walk.close()

    def _newest_visitor(self, *, any_thread: bool) -> Pass | None:
        visitors, thread = list(self._visitors)[::-1], threading.get_ident()
        mine = (walk for walk in visitors if walk.thread == thread)
        return next(mine, visitors[0] if any_thread and visitors else None)

    def shown(self) -> Pass | None:
        """The pass that `loader.state` describes."""
        if self.training is not None and self.training.live:
            return self.training
        return self._newest_visitor(any_thread=False) or self.training

    def pass_for_block(self, track: Track | None) -> Pass | None:
        """The pass whose current batch a block is about, if any."""
        training = self.training if self.training and self.training.live else None
        if not self._visitors:
            return training
        visitor = self._newest_visitor(any_thread=training is None)
        if training is None or visitor is None:
            return training or visitor
        if self._visitors.get(visitor) is not training.slot:
            return training
        # Either the visitor is a peek that is being kept, or `training` was left but is kept.
        if track is not None and track.slot is training.slot:
            return visitor
        self._eligible.discard(visitor)
        return training

    def train_on(self, walk: Pass) -> None:
        """Make `walk` the training pass."""
        if walk not in self._eligible:
            raise AccumulationError(
                "This block belongs to a pass that another pass over the same loader, or "
                "load_state_dict(), has overtaken, so its windows would be cut in the wrong "
                "places. Train on one pass of a loader at a time, enter no block in an "
                "evaluation, and let go of an iterator before you start the next."
            )
        previous = self.training
        abandoned = previous is not None and not previous.following
        if previous is not None and abandoned:
            self._finish(previous)
            previous.training = False
        self.training, self.replaced = walk, False
        self._visitors.pop(walk, None)
        self._eligible = weakref.WeakSet()
        walk.begin_training(self.global_step)
        if walk.slot is not None:
            self.skipped_at_start = walk.slot.index - (walk.start.position if walk.start else 0)
        if abandoned and not walk.bookmark.micro_step:
            if not self._leave_unfinished(
                "The last pass was left in mid-window,",
                "To avoid this, `break` only when micro.sync_gradients is true.",
            ):
                walk.carried = []

    def end(self, walk: Pass) -> None:
        """`walk` has run out of batches."""
        if walk.slot is None and walk.bookmark.resumed and walk in self._eligible:
            self.train_on(walk)  # an empty rest of a pass can have no block, yet must be got past
        if walk.training:
            self.bookmark = self._after(walk)

    def restart(self, bookmark: Bookmark) -> None:
        """Forget the present, for a checkpoint."""
        for track in self.tracks.values():
            if track.window.begun and not track.stepped():
                track.window.discard()
            track.watch.release()
        self.settle_scalers(force=True)
        if self.training is not None:
            self.training.training = False
        self.training, self.replaced, self.bookmark = None, False, bookmark
        self.global_step = bookmark.global_step
        self._eligible = weakref.WeakSet()

    # Models

    def track(self, model: Any, options: Options) -> Track:
        """The model's track, which is made if this is its first block."""
        parts = as_parts(model)
        key = id(parts[0]) if len(parts) == 1 else frozenset(map(id, parts))
        if key not in self.tracks:
            fresh = Model(parts, self.group, self.alone)
            fresh.refresh()
            for old_key, old in list(self.tracks.items()):
                # Do not keep alive a model that has been replaced.
                if not old.window.open and not old.inside:
                    if old.slot is None or old.slot.global_step < self.global_step - 1:
                        del self.tracks[old_key]
                old.model.disown(fresh.held)
            self.tracks[key] = Track(fresh, self._serial, options)
            self._serial += 1
        return self.tracks[key]

    # Windows

    def count_window(self, slot: Slot) -> None:
        if not slot.finished:
            slot.finished = self.had_a_window = True
            self.global_step += 1

    def _finish(self, walk: Pass) -> None:
        """No more will happen on the current batch."""
        for track in self.tracks.values():
            if track.window.closed_on is walk.slot and walk.slot is not None:
                self.count_window(walk.slot)
                track.watch.release()
        if self.unsettled:
            self.settle_scalers(force=True)

    def leave_closing_batch(self, walk: Pass, slot: Slot) -> None:
        self._finish(walk)
        walk.global_step = self.global_step
        gathering = False
        if self.ranks is not None and (not slot.finished or self._ranks_gathering()):
            gathering = self.report_missed(slot)
        if not slot.finished or len(self.tracks) > 1:
            gathering |= self._leave_unfinished(
                "The batch that closes a window was skipped,",
                "To skip a batch and still update, call micro.backward(loss, weight=0).",
                elsewhere=gathering,
            )
        if slot.finished or not gathering:
            walk.restart_after(slot)

    def _ranks_gathering(self) -> bool:
        return any(t.window.open and t.model.ranks for t in self.tracks.values())

    def report_missed(self, slot: Slot) -> bool:
        """Tell the ranks that this one ran no closing backward. Returns whether any has gathered
        something, and raises unless all missed it."""
        assert self.ranks is not None
        if self._met is not slot:
            self._met, self.reducer_armed = slot, True
            windows = [t.window for t in self.tracks.values() if t.window.open and t.model.ranks]
            report = Report(slot, -1, True, any(w.void for w in windows), 0, len(windows))
            gathering, _, void, _ = meet(self.ranks, report, 0.0)
            self._others_gathering = bool(gathering)
            for window in windows:
                window.void = void
        return self._others_gathering

    def backward_died(self, track: Track, slot: Slot) -> None:
        """Some parameters have this batch's gradient and some have not."""
        track.window.void = track.window.begun = True
        if slot.closing:
            track.window.discard()
            track.window.closed_on = slot

    def _leave_unfinished(self, seen: str, remedy: str, *, elsewhere: bool = False) -> bool:
        """Deal with windows that missed their end. Returns whether any is kept."""
        kept = elsewhere
        for track in self.tracks.values():
            window = track.window
            if window.open and (window.void or _wiped(track)):
                window.discard()
            kept |= window.open
        if kept:
            warn(seen + _JOINS + remedy)
        return kept

    def follow(self, optimizer: Any) -> int:
        """A place in `owed` for a scheduler that is to move when `optimizer` has."""
        self.gated.append(weakref.ref(optimizer))
        self.owed += [False] * (len(self.gated) - len(self.owed))
        return len(self.gated) - 1

    def note_moved(self, optimizer: Any) -> None:
        for place, followed in enumerate(self.gated):
            self.owed[place] |= followed() is optimizer

    def settle_scalers(self, *, force: bool = False) -> None:
        """Update each scaler that has unscaled, unless gradients at its old scale are waiting."""
        for scaler in list(self.unsettled):
            if force or not any(_waits_for(t, scaler) for t in self.tracks.values()):
                self.unsettled.remove(scaler)
                if _private.scaler_verdicts(scaler):  # the loop may have called update() itself
                    scaler.update()


def _wiped(track: Track) -> bool:
    """Whether the loop has thrown away the window that it left, as with `zero_grad`."""
    if track.walk is None or track.walk.training:
        return False
    held = [entry for entry in track.watch.stamps if entry[1] is not None]
    return bool(held) and len(_private.outdated(held)) == len(held)


def _waits_for(track: Track, scaler: GradScaler) -> bool:
    window = track.window
    if window.scaler is not scaler or not window.begun:
        return False
    if window.open:
        return True
    current = track.walk is not None and track.walk.slot is window.closed_on
    if not current or window.void or not window.weight:
        return False
    # Inside its block, a second optimizer may be about to step the rest of the model.
    return not window.stepped or (track.inside and bool(track.model.grads()))
