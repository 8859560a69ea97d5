"""One wrapped loader's training state."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from .._data import Source
from .._distributed.peers import Peers
from .._errors import AccumulationError
from .._guesses.which_pass import ReadAhead, Visitors
from .accumulator import Accumulator
from .accumulators import Accumulators
from .counts import Count
from .model import Part
from .observer import Observer
from .optimizers import Optimizers, params_by_id
from .passes import LEFT, READING, TRAINED_ON, Pass
from .progress import Progress, ResumePoint, Turn
from .rules import WindowRule
from .scalers import Scalers
from .step_hooks import StepHooks
from .window import GATHERING, Options, Term


class Run:
    """Knows which pass is being trained on, and which window a block belongs to.

    It holds no loader, so that keeping a `MicroBatch` or a state keeps no workers alive.
    """

    def __init__(self, peers: Peers, guards: Observer) -> None:
        self.peers = peers
        self.guards = guards
        self.progress = Progress()
        self.training: Pass | None = None  # the latest pass in which a block was entered
        self.accumulators = Accumulators()
        self.optimizers = Optimizers()
        self.scalers = Scalers()
        self.loader_replaced = False  # since `training` began
        self.loaded_steps: tuple[int, int] | None = None  # a global_step and its steps, as saved
        self._next_start = ResumePoint()  # it holds unless `training` is unfinished
        self._visitors: Visitors[Pass] = Visitors()
        self._read_ahead = ReadAhead()
        self._step_hooks: StepHooks | None = None  # from the first block on

    # Passes

    def open_pass(self, source: Source, rule: WindowRule, count: Count | None) -> Pass:
        """A new pass. It changes nothing here until a block is entered on one of its batches."""
        pass_ = Pass(source, rule, count, self.next_start(), self.progress, self.peers)
        self._visitors.began(pass_)
        return pass_

    def next_start(self) -> ResumePoint:
        """How a pass that began now would start."""
        pass_ = self.training
        start = self._next_start if pass_ is None or pass_.has_run_out() else self._after(pass_)
        if self.loader_replaced:
            lost = tuple((None, count) for _, count in start.carried)
            return start._replace(position=None, carried=lost)
        return start

    def _after(self, pass_: Pass) -> ResumePoint:
        finished = pass_.turn is not None and pass_.turn.finished_window
        gathering = not finished and bool(self.accumulators.gathering())
        return pass_.next_pass_start(gathering=gathering)

    def note_visit(self, visitor: Pass) -> None:
        """A pass that has had no block is about to yield a batch."""
        self._visitors.yielded(visitor, self.training)

    def end_pass(self, pass_: Pass) -> None:
        """`pass_` has run out of batches."""
        if pass_.phase is READING and self._visitors.is_eligible(pass_):
            if pass_.start.loaded and pass_.turn is None:
                # A save on an epoch's last batch resumes as a pass with no batches, so that what
                # follows the loop still runs. No block can show that this is the training pass.
                self._train_on(pass_)
            else:
                self.guards.pass_ran_out(self, pass_)
        if pass_.phase in TRAINED_ON:
            self._next_start = self._after(pass_)

    def close_pass(self, pass_: Pass) -> None:
        self._visitors.forget(pass_)
        pass_.close()
        if pass_ is self.training and self._step_hooks is not None:
            if not any(each.may_be_stepped() for each in self.accumulators.values()):
                self._step_hooks.stop_telling(self)

    def shown_pass(self) -> Pass | None:
        """The pass that `loader.state` describes."""
        if self.training is not None and self.training.running:
            return self.training
        return self._visitors.newest(any_thread=False) or self.training

    def epoch(self) -> int:
        pass_ = self.shown_pass()
        return (self._next_start if pass_ is None or pass_.has_run_out() else pass_.start).epoch

    def _train_on(self, pass_: Pass) -> None:
        """Make a visitor the training pass."""
        if not self._visitors.is_eligible(pass_):
            raise AccumulationError(
                "This block belongs to a pass that another pass over the same loader, or "
                "load_state_dict(), has overtaken, so its windows would be cut in the wrong "
                "places. Train on one pass of a loader at a time, enter no block in an "
                "evaluation, and let go of an iterator before you start the next."
            )
        self._visitors.forget(pass_)
        self._visitors.overtake_all()
        previous = self.training
        abandoned = previous is not None and not previous.has_run_out()
        if previous is not None and abandoned:
            self.finish_turn(previous.turn)
            previous.overtake()
        self.training, self.loader_replaced = pass_, False
        pass_.begin_training()
        if self._step_hooks is not None:
            self._step_hooks.tell(self)
        if pass_.turn is not None:
            position = pass_.window_start.position
            first_place = position.index if position else 0
            self._read_ahead.training_began(pass_.turn.slot.place - first_place)
        if abandoned and pass_.turn is not None and pass_.turn.counts is not None:
            pass_.move_window_start(pass_.window_start._replace(carried=()))
            self.accumulators.drop_counted_windows()
        elif abandoned and not pass_.start.micro_step:
            kept = self.accumulators.keep_open_windows(
                "The last pass was left in mid-window,",
                "To avoid this, `break` only when micro.sync_gradients is true.",
            )
            if not kept:
                pass_.move_window_start(pass_.window_start._replace(carried=()))

    # Blocks

    def accumulator_for(self, parts: list[Part], options: Options) -> Accumulator:
        """The model's accumulator, which is made if this is its first block."""
        if self._step_hooks is None:
            self._step_hooks = StepHooks.for_life_of(self)
        return self.accumulators.for_model(parts, options, self.peers, self.progress.global_step)

    def place_block(self, accumulator: Accumulator, options: Options) -> tuple[Pass, Turn]:
        """Find the batch that a block is about, and give the block a window."""
        pass_ = self.training
        if pass_ is None or not pass_.running or self._visitors.sightings:
            pass_ = self._visitors.choose(pass_, accumulator.turn) or self._pass_read_ahead()
        if pass_.phase not in TRAINED_ON:
            in_another_thread = self._visitors.ran_in_another_thread(pass_)
            self._train_on(pass_)
            if in_another_thread and self._read_ahead.is_suspected():
                self.guards.read_ahead_seen()
            self.guards.training_began(self, pass_, accumulator)
        turn = pass_.turn
        assert turn is not None
        if accumulator.turn is turn or accumulator.in_block:
            raise AccumulationError(
                "This model has already had a block on the current batch, and a second would "
                "count the batch twice. Take a new batch from the loader for each block; for "
                "several losses, call micro.backward() for each in one block, and for parts of a "
                "batch, micro.backward_in_chunks(). If something reads ahead, put wrap() "
                "outside it."
            )
        if pass_.feed.ranks is None and (self.peers.ranks or accumulator.model.replicas.ranks):
            self.peers.include(accumulator.model.replicas.ranks)
            pass_.join(turn)
        if not turn.entered and pass_.rule.tail == "drop":
            pass_.make_filler_if_dropped(turn)
        if accumulator.window.phase not in GATHERING:
            accumulator.prepare_window()
            self.guards.before_window(self, accumulator, turn)
            accumulator.start_window(options, self.progress.windows_before(turn))
        # Casts cached by an enclosing autocast may be of old weights, or from a no_grad evaluation.
        torch.clear_autocast_cache()
        return pass_, turn

    def _pass_read_ahead(self) -> Pass:
        """The pass of a block that comes when none is running."""
        pass_ = self.training
        ended = pass_ is not None and pass_.turn is not None and pass_.has_run_out()
        if pass_ is None or not ended or not self._read_ahead.is_suspected():
            raise AccumulationError(
                "accumulate() was entered while its loader had no current batch, so there is no "
                "telling which window this is. Enter it inside `for batch in loader:`, or after "
                "next() on an iterator that you keep. If something reads ahead or caches (a "
                "prefetcher, itertools.cycle), put wrap() outside it."
            )
        self._read_ahead.note_late_block()
        self.guards.read_ahead_seen()
        pass_.add_late_turn()
        return pass_

    def prepare_backward(self, accumulator: Accumulator, term: Term) -> list[Accumulator]:
        """Get ready for a backward. Returns the models that it may leak into without harm."""
        if not (accumulator.window.begun and accumulator.stepped_by_us):
            accumulator.prepare_backward(term, self.accumulators.values())
        if term.closing and accumulator.window.scaler is not None:
            self.scalers.note_closing(accumulator)
        if accumulator.model.replicas.adapters:
            self.peers.disarm_reducer()
        return self.accumulators.resting() if len(self.accumulators) > 1 else []

    # The end of a window

    def finish_turn(self, turn: Turn | None) -> None:
        """Nothing more will happen on this batch."""
        for each in self.accumulators.values():
            if turn is not None and each.window.closed_on is turn:
                self.progress.count_window(turn)
                each.ownership.note_batch_left()
                self.guards.closing_batch_left(each)
        if self.scalers.unsettled:
            self.scalers.settle_all()

    def was_left_by_break(self, accumulator: Accumulator) -> bool:
        """Whether its open window belongs to a loop that was left, with no other begun since."""
        pass_ = accumulator.pass_
        if pass_ is None or pass_.phase is not LEFT or self.shown_pass() is not pass_:
            return False
        return not self.next_start().micro_step  # else `tail="carry"` keeps the window

    def settle_scalers(self) -> None:
        self.scalers.settle(self.accumulators.values(), self.optimizers.known)

    # Steps that the loop makes itself

    def before_any_step(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        if not self.optimizers.is_stepping:
            keys = set(params_by_id([optimizer]))
            for each in list(self.accumulators.values()):  # the step may be another thread's
                if each.model.has_any(keys):
                    self.guards.before_raw_step(self, each, optimizer, keywords)

    def after_any_step(self, optimizer: Optimizer) -> None:
        if self.optimizers.is_stepping:
            self.optimizers.note_reported()
            return
        for each in list(self.accumulators.values()):
            window = each.window
            is_waiting = each.closed_on_current_batch() and window.has_gradient()
            if is_waiting and each.is_trained_by(optimizer):
                each.steps.note_reported()
                # A gated scheduler follows its optimizer's steps by hand too.
                if optimizer in self.optimizers.known and id(optimizer) not in window.stepped_by:
                    window.note_stepped([optimizer], updated=False)
                    self.optimizers.note_moved(optimizer)

    # Checkpoints, and another loader

    def resume_point(self) -> tuple[int, ResumePoint]:
        """A `global_step` and a point: the window's end if it is in the weights, else its start."""
        pass_ = self.training
        if pass_ is None or pass_.turn is None or pass_.has_run_out():
            return self.progress.global_step, self.next_start()
        turn = pass_.turn
        closed = [each for each in self.accumulators.values() if each.window.closed_on is turn]
        stepped = any(each.has_stepped() for each in closed)
        step_to_come = turn.interrupted or any(each.expects_step() for each in closed)
        windows_before = self.progress.windows_before(turn)
        if stepped or (turn.finished_window and not step_to_come):
            return windows_before + 1, pass_.point_after(turn)
        return windows_before, pass_.window_start

    def restart(
        self, global_step: int, start: ResumePoint, loaded_steps: tuple[int, int] | None
    ) -> None:
        """Forget the present, for a checkpoint."""
        for each in self.accumulators.values():
            if each.is_gathering() or (each.window.begun and not each.has_stepped()):
                each.window.drop()
            each.ownership.release()
        self.scalers.settle_all()
        if self.training is not None:
            self.training.overtake()
        self._visitors.overtake_all()
        self.training, self.loader_replaced = None, False
        self.progress = Progress(global_step)
        self._next_start, self.loaded_steps = start, loaded_steps
        self.guards.restarted()

    def note_loader_replaced(self) -> None:
        """Positions in the old loader's data mean nothing in the new one's."""
        self.loader_replaced = True

    def revise_next_start(self, start: ResumePoint) -> None:
        self._next_start = start

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a run that has had no block is copied, so what there is came from a load."""
        if self.accumulators.models_seen:
            raise TypeError(
                "A wrapped loader that has trained cannot be copied or pickled, as its windows "
                "belong to its models. Save loader.state_dict(), or copy loader.state."
            )
        place = self.progress.global_step, self.next_start(), self.loaded_steps
        return Run, (self.peers, self.guards), (place, self.optimizers.scheduler_due)

    def __setstate__(self, state: tuple[tuple[Any, ...], list[bool]]) -> None:
        place, scheduler_due = state
        self.restart(*place)
        self.optimizers.load_scheduler_due(scheduler_due)
