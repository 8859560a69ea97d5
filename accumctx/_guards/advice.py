"""Warnings for loops that may not be the big batch's run. Each comes once for a loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._batches import arrays_in
from .._errors import warn
from .._model import Model
from .._norms import BATCH_NORM_REMEDY, batch_norms, listed
from .._passes import Turn
from .._torch import leaves_of, rate_of
from .._window import Term, Window


class Advice:
    """Remembers what has been said, and the little that it needs in order to know what to say."""

    def __init__(self) -> None:
        self.needs_labels = True  # unless the latest loss was read, or came with a weight
        self.idle_rests = 0
        self.heard_from: set[int] = set()  # the ids of optimizers whose step has fired a hook
        self.rates: dict[int, Any] = {}  # as last seen, by the id of the optimizer
        self._topics: set[str] = set()
        self._rate_moves: dict[int, list[Turn]] = {}  # batches in a row on which one has changed
        self._early: _EarlySteps | None = None

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    # The model

    def check_batch_norm(self, model: Model, *, one_batch: bool = False) -> None:
        if not model.norms or (topic := f"batch norm {id(model.norms[0])}") in self._topics:
            return
        roots = model.roots
        if names := [n for root in roots for n in batch_norms(root, across_ranks_only=one_batch)]:
            self._warn_once(
                topic,
                f"BatchNorm in training mode ({listed(names)}) normalises each micro-batch by its "
                "own statistics, so the result depends on the split. " + BATCH_NORM_REMEDY,
            )

    def warn_of_batch_statistic(self) -> None:
        self._warn_once(
            "statistic",
            "A term of the loss is a function of its batch's means, as a router's balance loss is. "
            "It is weighted with the main term, which is exact, but itself depends on the split.",
        )

    def check_batch_is_its_window(self, turn: Turn) -> None:
        if turn.micro_step or not turn.closing:
            self._warn_once(
                "chunked forward",
                "This window has several micro-batches, and only the samples of one batch meet in "
                "its loss, so the update is not the big batch's. Make the batch the whole window, "
                "with steps=1, and let forward_in_chunks() cut it.",
            )

    def watch_stepped_models(self, windows: Iterable[Window], turn: Turn, undo: ExitStack) -> None:
        """In a new model's closing block. An alternating GAN has stepped the other one by now."""
        stepped = [w.model for w in windows if w.closed_on is turn and w.was_stepped()]
        if stepped:
            self._early = _EarlySteps(stepped)
            undo.callback(setattr, self, "_early", None)
            # A stepped model may be used under no_grad, and be in no graph.
            for root in (root for model in stepped for root in model.roots):
                undo.callback(root.register_forward_pre_hook(self._early.witness).remove)

    def check_new_model(self, turn: Turn, term: Term) -> None:
        """Before a backward, while the model is new."""
        if term.closing and self._early is not None and self._early.reach(term.loss):
            self._warn_once(
                "early step",
                "One model was stepped before another's closing backward, which uses it: this "
                "micro-batch sees its new weights and the earlier ones saw the old, so the result "
                "depends on the split. Call both micro.step() after both micro.backward().",
            )

    # The data

    def keep_labels(self, turn: Turn, batch: Any) -> None:
        """As the batch is read, since the loop may pop them or move them to a device."""
        with suppress(Exception):  # a batch that cannot be looked into is no reason to stop a loop
            turn.contents = arrays_in(batch)

    def check_idle_rest(self) -> None:
        """A resumed pass has had no block. Only repeating that shows that it is no evaluation."""
        self.idle_rests += torch.is_grad_enabled()
        if self.idle_rests == 2 and torch.is_grad_enabled():
            warn(
                "The rest of the resumed pass has been read twice with no block. Like an "
                "evaluation, that leaves it pending, so training will never get past it. Skip a "
                "batch with micro.backward(loss, weight=0) rather than `continue`. If these were "
                "evaluations, run them under torch.no_grad()."
            )

    # The schedule

    def check_rate(self, optimizer: Optimizer, turn: Turn) -> None:
        """Look at its learning rate as a block begins."""
        key, rate = id(optimizer), rate_of(optimizer)
        before, self.rates[key] = self.rates.get(key), rate
        if type(rate) is Tensor or before is None or rate == before:  # a tensor would make us wait
            return
        moves = self._rate_moves.get(key, [])
        moves = moves[-3:] if moves and moves[-1].place == turn.place - 1 else []
        moves = self._rate_moves[key] = [*moves, turn]
        # One move in mid-window is a plateau scheduler or a hand-set rate; a run of them is not.
        if len(moves) >= 3 and sum(each.micro_step > 0 for each in moves) >= 2:
            self._warn_once(
                "learning rate",
                "The learning rate changes on every micro-batch, so the schedule runs `steps` "
                "times too fast. Step the scheduler through micro.step(optimizer, scheduler), or "
                "use the one that loader.gate(optimizer, scheduler) returns.",
            )

    @contextmanager
    def counting_moves_of(self, scheduler: Any) -> Iterator[None]:
        """Around one step of a scheduler. Accelerate's moves the one inside it for each rank."""
        inner = getattr(scheduler, "scheduler", None)
        before = inner.last_epoch if isinstance(inner, LRScheduler) else None
        yield
        if inner is not None and before is not None and (moves := inner.last_epoch - before) > 1:
            self._warn_once(
                "scheduler",
                f"{type(scheduler).__name__}.step() moved its schedule {moves} times for "
                "one update, so the schedule depends on the number of ranks. Leave the scheduler "
                "out of accelerator.prepare(), and give it a length of loader.total_steps(epochs).",
            )


class _EarlySteps:
    """Whether a block uses some models that have been stepped on its batch."""

    def __init__(self, models: list[Model]) -> None:
        self._keys = {key for model in models for key in model.held}
        self._were_called = False

    def witness(self, module: nn.Module, args: Any) -> None:
        self._were_called = True

    def reach(self, loss: Tensor) -> bool:
        return self._were_called or any(id(leaf) in self._keys for leaf in leaves_of(loss))
