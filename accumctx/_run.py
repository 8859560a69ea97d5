"""One wrapped loader's training: which pass is trained on, and which window a block belongs to."""

import threading
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ._data import Source
from ._distributed.peers import Peers
from ._errors import AccumulationError
from ._guards import blocks, gradients, steps
from ._guards.advice import Advice
from ._guards.schedules import Schedules
from ._model import Model, Part
from ._passes import Count, Mark, Pass, Rule, Turn
from ._scalers import Scalers
from ._watches import Outsiders
from ._window import Options, Window

# Every run that has trained, by id. It is a plain dict, which any thread can list in one step.
RUNS: dict[int, weakref.ref["Run"]] = {}


class Run:
    """It holds no loader, so that keeping a `MicroBatch` or a state keeps no workers alive."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.global_step = 0
        self.training: Pass | None = None  # the latest pass in which a block was entered
        self.generation = 0  # it rises with each training pass, and with each load
        self.windows: dict[object, Window] = {}  # each model's latest, by its key
        self.models_seen = 0
        self.loader_replaced = False  # since `training` began
        self.loaded_steps: tuple[int, int] | None = None  # a global_step and its steps, as saved
        self.idle_rests = 0  # passes over the rest of a resumed one that had no block
        self.first_start = Mark()  # of the next pass, while there is no `training`
        # The running passes that have had no block. With each is the thread in which it last
        # yielded, and the training pass's turn at that time. The latest comes last.
        self.visitors: dict[Pass, tuple[int, Turn | None]] = {}

        # `_step` writes these.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that we were shown
        self.gated_optimizers: list[weakref.ref[Optimizer]] = []  # of each gated scheduler
        # For each gated scheduler: have the weights moved since its last call? A load may come
        # before `gate`, so this may be the longer list.
        self.scheduler_due: list[bool] = []
        self.own_step: steps.OwnStep | None = None  # while it is running
        self.scalers = Scalers()
        self.schedules = Schedules()

        self.thread = 0  # in which it trains
        self.hears_steps = False  # its loop is running, or has left a window that may be stepped
        self.outsiders = Outsiders()
        self.advice = Advice()

    # Passes

    def open_pass(self, source: Source, rule: Rule, count: Count | None) -> Pass:
        """A new pass. It changes nothing here until a block is entered on one of its batches."""
        start = self.next_start(can_finish_window=_can_finish_window(source, count))
        pass_ = Pass(source, rule, count, start, self.global_step)
        pass_.generation = self.generation
        return pass_

    def next_start(self, *, can_finish_window: bool = True) -> Mark:
        """How a pass that began now would start."""
        pass_, start = self.training, self.first_start
        if pass_ is not None:
            # While that pass is running, a new one is most likely an evaluation.
            may_keep = can_finish_window and not pass_.running
            keeps = pass_.carries() or (may_keep and self._can_go_on() and bool(self.gathering()))
            start = pass_.next_start(keeps_window=keeps)
        return self._for_this_loader(start)

    def _for_this_loader(self, start: Mark) -> Mark:
        if not self.loader_replaced:
            return start
        # Positions in the old loader's data mean nothing in the new one's.
        return start._replace(position=None, carried=tuple((None, n) for _, n in start.carried))

    def _can_go_on(self) -> bool:
        """Whether the loop has left its pass, and then left the open windows alone."""
        was_left = self.training is not None and not self.training.is_finished()
        return was_left and all(window.can_be_finished() for window in self.gathering())

    def note_visit(self, visitor: Pass) -> None:
        """A pass that has had no block is about to yield a batch."""
        self.visitors.pop(visitor, None)
        turn = None if self.training is None else self.training.turn
        self.visitors[visitor] = threading.get_ident(), turn

    def end_pass(self, pass_: Pass) -> None:
        """`pass_` has run out of batches."""
        pass_.next_position = pass_.feed.finish()
        if not pass_.is_training and pass_.generation == self.generation and pass_.start.loaded:
            if pass_.turn is None:
                # A save on an epoch's last batch resumes as a pass with no batches, so that what
                # follows the loop still runs. No block can show that this is the training pass.
                self._train_on(pass_, is_same_training=False)
            elif pass_.start.is_in_mid_pass() and torch.is_grad_enabled():
                self.idle_rests += 1
                if self.idle_rests > 1:  # only repeating it shows that it is no evaluation
                    raise AccumulationError(steps.IDLE_REST)

    def close_pass(self, pass_: Pass) -> None:
        """Its loop has ended or been left."""
        self.visitors.pop(pass_, None)
        pass_.running, pass_.count = False, None
        try:
            if pass_ is self.training:
                turn, windows = pass_.turn, self.windows.values()
                self.hears_steps = any(w.has_gradient() and not w.stepped_by for w in windows)
                for window in () if pass_.carries() else self.gathering():
                    window.note_pass_left()
                # `zip(range(len(train)), train)` trains on every batch, but never asks for more.
                if turn and turn.last is not None and not pass_.is_finished():
                    if pass_.is_last(self.global_step) and self._is_done_with(turn):
                        pass_.next_position = pass_.feed.finish_unread()
        finally:
            pass_.feed.close()

    def shown_pass(self) -> Pass | None:
        """The pass that `loader.state` describes."""
        if self.training is not None and self.training.running:
            return self.training
        return self._newest_visitor(any_thread=False) or self.training

    def epoch(self) -> int:
        pass_ = self.shown_pass()
        return self.first_start.epoch if pass_ is None else pass_.start.epoch + pass_.is_finished()

    def _newest_visitor(self, *, any_thread: bool) -> Pass | None:
        """The visitor that yielded last in this thread, or else, if allowed, in any."""
        visitors, thread = list(self.visitors.items())[::-1], threading.get_ident()
        mine = (visitor for visitor, (its_thread, _) in visitors if its_thread == thread)
        return next(mine, visitors[0][0] if any_thread and visitors else None)

    def _choose_pass(self, model: Model) -> Pass:
        """`accumulate` is given the loader, not the batch. Which running pass is a block about?"""
        training = self.training if self.training is not None and self.training.running else None
        visitor = self._newest_visitor(any_thread=training is None)
        if visitor is None:
            if training is None:
                raise AccumulationError(blocks.NO_BATCH)
            return training
        if training is None or (turn := training.turn) is None:
            return visitor
        if self.visitors[visitor][1] is not turn:
            return training  # it has moved since the visitor did
        # Both iterators are being kept, and the visitor moved last. Either the old pass was left:
        #     old = iter(train); block(next(old)); for batch in train: block(batch)
        if model.key in turn.blocks or turn.interrupted or turn.is_left:
            return visitor
        # or the visitor is a peek between a batch and its block:
        #     for batch in train: peek = iter(train); next(peek); block(batch)
        visitor.generation = -1
        return training

    def _train_on(self, pass_: Pass, is_same_training: bool) -> bool:
        """Make a visitor the training pass. Returns whether it has a left window to finish."""
        if pass_.generation != self.generation:
            raise AccumulationError(blocks.OVERTAKEN)
        self.thread = threading.get_ident()
        thread, _ = self.visitors.pop(pass_, (self.thread, None))
        pass_.feed.reader.check_repeats()
        blocks.check_not_read_ahead(pass_, in_another_thread=thread != self.thread)

        previous, keeps, is_losing = self.training, False, False
        if previous is not None:
            self.finish_turn(previous.turn)
            keeps = is_same_training and (previous.carries() or self._can_go_on())
            weight = sum(window.weight_so_far() for window in self.gathering())
            if self.peers.ranks is not None and not previous.is_finished():
                keeps, weight = self.peers.agree_on_left_window(keeps, weight)
            if not _can_finish_window(pass_.feed.source, pass_.count):
                keeps, is_losing = False, keeps and weight > 0
            keeps = keeps and (weight > 0 or bool(self.gathering()))
            start = previous.next_start(keeps_window=keeps or previous.carries())
            pass_.start_from(self._for_this_loader(start))
        for window in list(self.windows.values()):
            window.emptied = ()  # between passes a loop may do as it likes with gradients
            if window.is_gathering() and not keeps:
                self.discard(window)

        self.generation += 1
        pass_.generation, self.training, self.loader_replaced = self.generation, pass_, False
        pass_.begin_training()
        self.hears_steps = True
        if is_losing:
            raise AccumulationError(blocks.LEFT_IN_MID_WINDOW)
        return keeps

    # Blocks

    def window_of(self, parts: list[Part], options: Options) -> Window:
        """The model's latest window. At its first block that is an empty one."""
        key = id(parts[0]) if len(parts) == 1 else frozenset(map(id, parts))
        if key not in self.windows:
            model = Model(parts, key, self.models_seen, self.peers)
            self.windows = {k: w for k, w in self.windows.items() if not self._is_idle(w)}
            self.windows[key] = Window(model, options)
            self.models_seen += 1
            if id(self) not in RUNS:
                RUNS[id(self)] = weakref.ref(self)
                weakref.finalize(self, RUNS.pop, id(self)).atexit = False
        return self.windows[key]

    def _is_idle(self, window: Window) -> bool:
        """Whether its model can be forgotten, as when a search trains one after another."""
        history, training = window.model.history, self.training
        if window.is_gathering():
            return False
        if training is None or not training.running or history.generation != self.generation:
            return True
        return history.global_step + 1 < self.global_step

    def find_pass(self, model: Model, options: Options) -> Turn | None:
        """Make a block's pass the training one.

        Returns the batch that should have closed a left window, if the loop has skipped it.
        """
        pass_ = self._choose_pass(model)
        if pass_ is self.training:
            return None
        is_same = model.history.generation == self.generation
        has_window = self._train_on(pass_, is_same and options == self.windows[model.key].options)
        blocks.check_sampler_is_local(pass_, model)
        if not has_window or pass_.first_end is None:
            return None
        skipped, pass_.window_start = pass_.first_end
        return skipped

    def place_block(self, model: Model, options: Options) -> tuple[Pass, Turn, Window]:
        """Give a block on the training pass's current batch its window."""
        pass_ = self.training
        assert pass_ is not None
        turn = pass_.turn
        assert turn is not None
        if model.key in turn.blocks:
            raise AccumulationError(blocks.SECOND_BLOCK)
        if pass_.feed.ranks is None and (self.peers.ranks or model.replicas.ranks):
            self.peers.ranks = self.peers.ranks or model.replicas.ranks  # the first model decides
            pass_.join(turn, self.peers)
        if pass_.rule.tail == "drop" and not turn.blocks:
            pass_.make_filler_if_dropped(turn)
        schedules = self.schedules
        if schedules.optimizer and not turn.blocks and (optimizer := schedules.optimizer()):
            if schedules.watched or optimizer.param_groups[0].get("lr") is not schedules.rate:
                schedules.check_pace(optimizer, turn)

        window = self.windows[model.key]
        if window.closed_on is not turn and not window.is_gathering():
            window = self._start_window(window, turn, options)
        elif options is not window.options:
            blocks.check_options(window, options)
        model.history.generation, model.history.global_step = self.generation, self.global_step
        return pass_, turn, window

    def _start_window(self, last: Window, turn: Turn, options: Options) -> Window:
        model = last.model
        model.refresh()
        if len(self.windows) > 1:
            blocks.check_shares_nothing(model, self.windows.values(), turn)
        is_fine = last.closed_on is None or last.retire()
        complaint = None if is_fine else steps.judge_missed_step(last)
        if self.outsiders.notes.counts:
            of_outsiders = steps.judge_unreported_step(self.outsiders, self.windows.values())
            complaint = of_outsiders or complaint
        if model.grads():
            is_shared = gradients.check_other_loaders(model, self._other_loaders_windows())
            # What a backward between two blocks has left stays, for the block to zero, or for
            # its backward to refuse. All else is what the last window has left.
            if is_shared or all(param.grad is None for param in last.emptied):
                model.drop_grads()
        window = self.windows[model.key] = Window(model, options)
        if complaint is not None:
            turn.interrupted = True
            raise AccumulationError(complaint)
        if model.replicas.adapters:
            blocks.check_settings_of_ranks(window)
        if model.norms and (model.replicas.ranks or not turn.closing):
            self.advice.check_batch_norm(model, one_batch=turn.closing)
        return window

    def _other_loaders_windows(self) -> list[tuple[Window, Turn | None]]:
        """Each with its loader's current batch, or with None if that loop is not running."""
        return [
            (window, run.training.turn if run.training and run.training.running else None)
            for ref in list(RUNS.values())
            if (run := ref()) is not None and run is not self
            for window in list(run.windows.values())
        ]

    # The end of a window

    def gathering(self) -> list[Window]:
        return [window for window in self.windows.values() if window.is_gathering()]

    def count_window(self, turn: Turn) -> None:
        """Count the window that `turn` closes, once however many models it has."""
        if not turn.number:
            self.global_step += 1
            turn.number = self.global_step

    def windows_before(self, turn: Turn) -> int:
        """`global_step` as it was when the training pass yielded its current `turn`."""
        return turn.number - 1 if turn.number else self.global_step

    def finish_turn(self, turn: Turn | None) -> None:
        """No block will follow on this batch."""
        for window in self.windows.values():
            if turn is not None and window.closed_on is turn:
                self.count_window(turn)
                gradients.note_batch_left(window)
        if self.scalers.unsettled:
            self.scalers.settle_all()

    def discard(self, window: Window) -> None:
        """End a window with no update, and put an empty one in its place."""
        window.lose()
        self.windows[window.model.key] = Window(window.model, window.options)

    # Checkpoints

    def _is_done_with(self, turn: Turn) -> bool:
        """Whether all that will ever come of this batch has happened."""
        if not turn.closing:
            return turn.has_backward and not turn.interrupted
        closed = [window for window in self.windows.values() if window.closed_on is turn]
        if any(window.was_stepped() for window in closed):
            return True
        if turn.interrupted or any(map(steps.is_due, closed)):
            return False
        # An update through `.data` shows only in the `zero_grad` that follows it.
        return bool(turn.number) or any(w.ends and not w.model.grads() for w in closed)

    def resume_point(self) -> tuple[int, Mark]:
        """A `global_step` and a mark: the window's end if it is in the weights, else its start."""
        pass_ = self.training
        if pass_ is None or (turn := pass_.turn) is None or pass_.is_finished():
            return self.global_step, self.next_start()
        if turn.closing and self._is_done_with(turn):
            return self.windows_before(turn) + 1, pass_.mark_after(turn)
        return self.windows_before(turn), pass_.window_start

    def restart(self, global_step: int, start: Mark, loaded_steps: tuple[int, int] | None) -> None:
        """Forget the present, for a checkpoint."""
        for window in list(self.windows.values()):
            self.discard(window)
        self.scalers.settle_all()
        self.generation += 1
        self.training, self.loader_replaced, self.hears_steps = None, False, False
        self.global_step, self.first_start, self.loaded_steps = global_step, start, loaded_steps
        self.peers.updates = self.idle_rests = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a run that has had no block is copied, so what there is came from a load."""
        if self.models_seen:
            raise TypeError(
                "A wrapped loader that has trained cannot be copied or pickled, as its windows "
                "belong to its models. Save loader.state_dict(), or copy loader.state."
            )
        place = self.global_step, self.next_start(), self.loaded_steps
        return Run, (self.peers,), (place, self.scheduler_due, self.schedules.counts_to_save())

    def __setstate__(self, state: tuple[tuple[Any, ...], list[bool], list[int]]) -> None:
        self.restart(*state[0])
        self.scheduler_due, self.schedules.loaded_counts = list(state[1]), state[2]


def _can_finish_window(source: Source, count: Count | None) -> bool:
    """A planned window has its own samples, and a counted one has been divided by its totals."""
    return count is None and not source.plans_filler
