"""A loader's training state: which pass is being trained on, and each model's window."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from . import _private
from ._errors import warn
from ._model import Model, as_parts
from ._passes import Pass
from ._position import Bookmark, Slot
from ._ranks import Ranks
from ._track import Track
from ._visitors import Visitors
from ._window import Options, Report, meet

_JOINS = (
    " so no update was made. What it had gathered joins the next full window, rightly weighted, "
    "and that update covers more samples than the others. "
)


class Run:
    def __init__(self, group: Ranks | None) -> None:
        self.global_step = 0
        self.training: Pass | None = None  # the latest pass in which a block was entered
        self.visitors = Visitors()
        self.bookmark = Bookmark()  # how the next pass starts, unless `training` is unfinished
        self.replaced = False  # the loader is no longer the one that `training` read
        self.steps_seen: tuple[int, int] | None = None  # a global_step and its steps, as loaded
        self.tracks: dict[object, Track] = {}
        self.unsettled: list[GradScaler] = []  # they have unscaled, and are yet to be updated
        self.owed: list[bool] = []  # for each gated scheduler: have the weights moved since?
        self._followed: list[weakref.ref[Any]] = []  # the optimizer of each of those
        self._serial = 0

        self.group = group
        self.ranks = group if group is not None and group.size > 1 else None
        self.alone = False  # `check` runs on one process, whatever the others do
        # By this rank's length: the epochs and answer of a total_steps() that knew no other's.
        self.promised: dict[int | None, tuple[int, int]] = {}
        self.agreed: dict[int, int] = {}  # this rank's length: the longest rank's
        self.reducer_armed = False  # a closing forward may have had no backward
        self._met: Slot | None = None  # the last closing batch that this rank reported missing
        self._others_gathering = False

        # What the guards remember.
        self.warned: set[str] = set()
        self.guarded: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that have our hook
        self.rates: dict[int, tuple[Any, Slot, int, int]] = {}
        self.calls_to_stepped: set[bool] = set()
        self.had_a_window = False
        self._idle_rests = 0
        self.skipped_at_start = 0  # batches of the training pass before its first block

    # Passes

    def upcoming(self) -> Bookmark:
        """How a pass that began now would start."""
        pass_ = self.training
        bookmark = self.bookmark if pass_ is None or pass_.following else self._after(pass_)
        if self.replaced:
            carried = [(None, count) for _, count in bookmark.carried]
            bookmark = dataclasses.replace(bookmark, mark=None, carried=list(carried))
        return bookmark

    def _after(self, pass_: Pass) -> Bookmark:
        slot, micro_step = pass_.slot, pass_.start_micro_step
        if slot is not None and slot.index >= 0:
            carries = (
                pass_.schedule.tail == "carry" and not slot.closing and pass_.reached_its_end()
            )
            micro_step = slot.micro_step + 1 if carries else 0
        elif not pass_.following:
            micro_step = 0
        carried = pass_.unfinished() if micro_step or self._gathering(pass_) else []
        return Bookmark(self.global_step, pass_.epoch + 1, pass_.following, carried, micro_step)

    def _gathering(self, pass_: Pass) -> bool:
        finished = pass_.slot is not None and pass_.slot.finished
        return not finished and any(track.window.open for track in self.tracks.values())

    def shown(self) -> Pass | None:
        """The pass that `loader.state` describes."""
        if self.training is not None and self.training.live:
            return self.training
        return self.visitors.newest(any_thread=False) or self.training

    def train_on(self, pass_: Pass) -> None:
        """Make `pass_` the training pass."""
        self.visitors.promote(pass_)
        previous = self.training
        abandoned = previous is not None and not previous.following
        if previous is not None and abandoned:
            self._finish(previous)
            previous.training = False
        self.training, self.replaced = pass_, False
        pass_.begin_training(self.global_step)
        if pass_.slot is not None:
            self.skipped_at_start = pass_.slot.index - (pass_.start.index if pass_.start else 0)
        if abandoned and not pass_.bookmark.micro_step:
            if not self._leave_unfinished(
                "The last pass was left in mid-window,",
                "To avoid this, `break` only when micro.sync_gradients is true.",
            ):
                pass_.carried = []

    def end(self, pass_: Pass) -> None:
        """`pass_` has run out of batches."""
        if pass_.bookmark.resumed and not pass_.training and pass_ in self.visitors.eligible:
            if pass_.slot is None:
                self.train_on(pass_)  # an empty rest can have no block, yet must be got past
            elif torch.is_grad_enabled():
                self._rest_had_no_block()
        if pass_.training:
            self.bookmark = self._after(pass_)

    def _rest_had_no_block(self) -> None:
        """An evaluation, or a loop that skips all of it. They look alike until it is repeated."""
        self._idle_rests += 1
        if self._idle_rests == 2:
            warn(
                "The rest of the resumed pass has been read twice with no block. Like an "
                "evaluation, that leaves it pending, so training will never get past it. Skip a "
                "batch with micro.backward(loss, weight=0) rather than `continue`. If these were "
                "evaluations, run them under torch.no_grad()."
            )

    def restart(self, bookmark: Bookmark) -> None:
        """Forget the present, for a checkpoint."""
        for track in self.tracks.values():
            if track.window.open or (track.window.begun and not track.stepped()):
                track.window.discard()
            track.watch.release()
        self.settle_scalers(force=True)
        if self.training is not None:
            self.training.training = False
        self.training, self.replaced, self.bookmark = None, False, bookmark
        self.global_step, self._idle_rests = bookmark.global_step, 0
        self.visitors.outdate()

    # Models

    def track(self, model: Any, options: Options) -> Track:
        """The model's track, which is made if this is its first block."""
        parts = as_parts(model)
        key = id(parts[0]) if len(parts) == 1 else frozenset(map(id, parts))
        if key not in self.tracks:
            fresh = Model(parts, self.group, self.alone)
            fresh.refresh()
            for old_key, old in list(self.tracks.items()):
                if old.is_idle(self.global_step):  # do not keep alive a model that was replaced
                    del self.tracks[old_key]
                old.model.disown(fresh.held)
            self.tracks[key] = Track(fresh, self._serial, options)
            self._serial += 1
        return self.tracks[key]

    def between_windows(self) -> list[Track]:
        """The models whose window has closed, and which no stray backward has reached since."""
        return [t for t in self.tracks.values() if t.window.closed and not t.watch.unclaimed()]

    # Windows

    def count_window(self, slot: Slot) -> None:
        if not slot.finished:
            slot.finished = self.had_a_window = True
            self.global_step += 1

    def _finish(self, pass_: Pass) -> None:
        """No more will happen on the current batch."""
        for track in self.tracks.values():
            if track.window.closed_on is pass_.slot and pass_.slot is not None:
                self.count_window(pass_.slot)
                track.watch.finish(track)
        if self.unsettled:
            self.settle_scalers(force=True)

    def leave_closing_batch(self, pass_: Pass, slot: Slot) -> None:
        self._finish(pass_)
        pass_.global_step = self.global_step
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
            pass_.restart_after(slot)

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

    def _leave_unfinished(self, seen: str, remedy: str, *, elsewhere: bool = False) -> bool:
        """Deal with windows that missed their end. Returns whether any is kept."""
        for track in self.tracks.values():
            if track.window.open and (track.window.void or track.wiped()):
                track.window.discard()
        kept = [track for track in self.tracks.values() if track.window.open]
        # Models that the loop has given up on, while it trains others, are mentioned once.
        given_up = len(kept) < len(self.tracks) and all(t.left_at is t.slot for t in kept)
        for track in kept:
            track.left_at = track.slot
        if elsewhere or (kept and not given_up):
            warn(seen + _JOINS + remedy)
        return elsewhere or bool(kept)

    def follow(self, optimizer: Any) -> int:
        """A place in `owed` for a scheduler that is to move when `optimizer` has."""
        self._followed.append(weakref.ref(optimizer))
        self.owed += [False] * (len(self._followed) - len(self.owed))
        return len(self._followed) - 1

    def note_moved(self, optimizer: Any) -> None:
        for place, followed in enumerate(self._followed):
            self.owed[place] |= followed() is optimizer

    def settle_scalers(self, *, force: bool = False) -> None:
        """Update each scaler that has unscaled, unless gradients at its old scale are waiting."""
        for scaler in list(self.unsettled):
            if force or not any(
                t.needs_scale_of(scaler, self.guarded) for t in self.tracks.values()
            ):
                self.unsettled.remove(scaler)
                if _private.scaler_verdicts(scaler):  # the loop may have called update() itself
                    scaler.update()
