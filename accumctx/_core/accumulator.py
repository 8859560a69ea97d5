"""One model as it is trained on one loader."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._guesses.outsiders import Outsiders
from .._guesses.ownership import Ownership
from .._guesses.stepping import Steps
from .chunk_history import ChunkHistory
from .model import Model
from .optimizers import Update, params_of
from .own_memory import OwnMemory
from .passes import OVERTAKEN, Pass
from .progress import Turn
from .window import CLOSED, GATHERING, Options, Term, Window


class Accumulator:
    """Owns a model's gradients: it starts each window from zero, and runs each backward."""

    def __init__(self, model: Model, serial: int, options: Options) -> None:
        self.model = model
        self.serial = serial  # which of the loader's models this is; the same on every rank
        self.window = Window(model, options)
        self.ownership = Ownership(self)
        self.steps = Steps(model)
        self.stepped_by_us = False  # by micro.step or a gated optimizer, rather than by hand
        self.step_arguments: Any = None  # the latest of micro.step
        self.update: Update | None = None  # and what they came to
        # Where its latest block was, and whether that block is still running.
        self.pass_: Pass | None = None
        self.turn: Turn | None = None
        self.in_block = False
        # Looking at every parameter on every batch is left to windows 1, 2, 4, 8, ...: most of
        # what there is to find is there from the start.
        self.thorough = True
        self._window_number = 1
        self._window_began_at = 0  # by the run's count
        self._missed_end_after: Turn | None = None
        self.chunk_history = ChunkHistory()
        self._outsiders = Outsiders()
        self._has_looked_outside = False
        self._seeds = _torch.Seeds()
        self._own_memory = OwnMemory()
        if any(param.grad is not None for param in model.params):
            self._own_memory.note_premade_gradients()

    # Blocks

    def prepare_window(self) -> None:
        """Let go of the last window, and find the parameters for the next."""
        self.steps.start_window()
        self.model.refresh()

    def start_window(self, options: Options, global_step: int) -> None:
        # A gradient that no window made came from a backward between blocks. It stays until the
        # first backward, so that the guards can see whether the block zeroes it.
        if not (self.window.phase in CLOSED and self.ownership.unclaimed()):
            self.model.drop_grads()
        self.ownership.start_window()
        self._window_number += self.window.begun
        self.thorough = self._window_number.bit_count() == 1
        self.window, self._window_began_at = Window(self.model, options), global_step

    def rewind_window(self) -> None:
        self.ownership.start_window()
        self.window.rewind()

    def enter_block(self, pass_: Pass, turn: Turn) -> None:
        self.pass_, self.turn, self.in_block = pass_, turn, True
        turn.note_entered()

    def leave_block(self) -> None:
        self.in_block = False

    def allow_retry(self) -> None:
        """Its block raised before it had added anything, so the batch may have another."""
        self.turn = None

    # Backward

    def prepare_backward(self, term: Term, models: Collection[Accumulator]) -> None:
        """Make sure that the tensors which `term` trains are ours, and start from zero."""
        window = self.window
        if not window.begun:
            for param in self.model.holders():  # the loop's own `zero_grad` may have left zeros
                if param.grad is not None:
                    param.grad = None
                    self._own_memory.note_premade_gradients()
            if self._own_memory.is_needed:
                self._own_memory.start_window(self.model.params)
        # In a window of one batch on one rank, any gradient is on the right scale by itself.
        if not window.begun and term.closing and self.model.replicas.ranks is None:
            return
        if self.stepped_by_us:  # we see its optimizers, but the loop may have another
            worth_a_look = not self._has_looked_outside
        else:
            worth_a_look = self.thorough or not window.weight
        if worth_a_look:
            self._adopt_outsiders(term, models)

    def _adopt_outsiders(self, term: Term, models: Collection[Accumulator]) -> None:
        """Find trained tensors that the model leaves out, where no optimizer will show them."""
        model, self._has_looked_outside = self.model, True
        leaves = term.inputs or _torch.leaves_of(term.loss)
        outside = {id(leaf): leaf for leaf in leaves if id(leaf) not in model.held}
        if not outside:
            return
        taken = {id(param) for other in models for param in other.model.holders()}
        free = [leaf for key, leaf in outside.items() if key not in taken]
        if term.is_first:
            self._outsiders.start_batch()
        parameters_only = self.stepped_by_us or model.replicas.ranks is not None
        for leaf in self._outsiders.trained(free, parameters_only=parameters_only):
            if isinstance(leaf, nn.Parameter):  # a plain tensor has this window's first part
                leaf.grad = None
            model.adopt(leaf)

    def backward(self, term: Term, factor: float | None) -> None:
        """Add `factor` times the term's gradient to `.grad` or, with None, nothing."""
        # Seeding is cheaper than multiplying the loss, which adds to the graph.
        seed = None if factor is None else self._seeds.like(term.loss, factor)
        model, window, closing = self.model, self.window, term.closing
        if model.replicas.adapters:
            model.replicas.backward(term.loss, seed, term.retain_graph, term.inputs, model.params)
        elif seed is not None:
            _torch.backward(term.loss, seed, term.retain_graph, term.inputs)
        self._seeds.keep_if_unshared()
        if self._own_memory.is_needed:
            self._own_memory.copy_new_gradients()
        if closing:
            window.finish_gradients()
        elif window.options.sum_dtype is not None:
            window.move_to_fp32_sums(averaged=term.may_reduce)
        if model.replicas.adapters:
            model.replicas.after_backward(closing)

        ownership = self.ownership
        if closing:
            self.claim_closed_window()
        else:
            if not ownership.sample:
                ownership.choose_sample(self._own(model.holders()))
            ownership.note_backward()
        if not self.stepped_by_us:
            every_parameter = closing or self.thorough
            self.steps.note_backward(ownership.sample, every_parameter=every_parameter)

    def claim_closed_window(self) -> None:
        # A wrapper may have moved the gradients since the sample was chosen.
        same_sample = self.ownership.sample and not self.model.replicas.adapters
        params = self.ownership.sample if same_sample else self._own(self.model.params)
        self.ownership.note_closed(params)

    def _own(self, params: list[Tensor]) -> list[Tensor]:
        adopted = self.model.adopted
        return [param for param in params if id(param) not in adopted] if adopted else params

    def spoil_window(self) -> None:
        """Make sure that a loop which catches an error does not step on these gradients."""
        self.window.spoil()
        self.ownership.release()

    # Steps

    def note_stepped_by_us(self) -> None:
        if not self.stepped_by_us:
            self.stepped_by_us = True
            self.steps.watch([])

    def remember_step(self, arguments: tuple[Any, ...], update: Update) -> None:
        """Keep checked arguments of `micro.step`, which a loop repeats on every batch."""
        # Lists are copied, as the loop may add an optimizer to its own.
        self.step_arguments = tuple(list(v) if isinstance(v, list) else v for v in arguments)
        self.update = update
        self.note_stepped_by_us()

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return any(id(param) in self.model.held for param in params_of([optimizer]))

    def has_stepped(self) -> bool:
        """Whether an optimizer, ours or the loop's own, has stepped since the closing backward."""
        return bool(self.window.stepped_by) or self.steps.has_stepped()

    def may_be_stepped(self) -> bool:
        """Whether its window still has a gradient that no step is known to have used."""
        was_stepped = self.window.stepped_by or self.steps.was_reported
        return self.window.has_gradient() and not was_stepped

    def expects_step(self) -> bool:
        """Whether the loop is known to step on windows such as this closed one."""
        if not self.window.has_gradient():
            return False
        if self.stepped_by_us:
            return True
        return self.steps.seen_before and bool(self.model.grads()) and not self._has_overflowed()

    def _has_overflowed(self) -> bool:
        """Whether the loop's own scaler.step() has skipped this window, and update() followed."""
        window = self.window
        if window.scaler is None or window.scale_now() >= window.scale:
            return False
        grads = [grad.to_dense() if grad.is_sparse else grad for grad in self.model.grads()]
        # A rank's shard may be finite though another's is not, and all must agree.
        return self.model.has_dtensors() or not all(grad.isfinite().all() for grad in grads)

    # Where it stands

    def is_gathering(self) -> bool:
        return self.window.phase in GATHERING

    def is_in_running_pass(self) -> bool:
        return self.pass_ is not None and self.pass_.running

    def closed_on_current_batch(self) -> bool:
        return self.pass_ is not None and self.pass_.turn is self.window.closed_on

    def is_idle(self, global_step: int) -> bool:
        """Whether it holds nothing, and has had no block in a running pass's last two windows."""
        if self.is_gathering() or self.in_block:
            return False
        if self.turn is None or not self.is_in_running_pass():
            return True
        return max(self._window_began_at + 1, self.turn.finished_window) < global_step

    def is_given_up(self) -> bool:
        """Whether it was left in mid-window, and another model has trained since."""
        has_missed_an_end = self._missed_end_after is self.turn and self.is_gathering()
        return has_missed_an_end and not self.is_in_running_pass()

    def is_wiped(self) -> bool:
        """Whether the loop has left its pass, and then thrown the open window away."""
        left = self.pass_ is not None and self.pass_.phase is OVERTAKEN
        return left and self.ownership.is_wiped()

    def note_missed_end(self) -> bool:
        """Its window's end has passed. Returns whether it has had a block since the last such."""
        has_had_a_block = self._missed_end_after is not self.turn
        self._missed_end_after = self.turn
        return has_had_a_block
