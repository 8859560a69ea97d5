"""Warnings for loops that may not be the big batch's run. Each comes once for a loader."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor

from .._batches import arrays_in
from .._errors import BATCH_NORM_REMEDY, listed, warn
from .._model import Model, batch_norms
from .._passes import Turn
from .._torch import leaves_of
from .._window import Window


class Advice:
    """Remembers what has been said, and the little that it needs in order to know what to say."""

    def __init__(self) -> None:
        self.needs_labels = True  # unless the latest loss was read, or came with a weight
        self.heard_from: set[int] = set()  # the ids of optimizers whose step has fired a hook
        self._topics: set[str] = set()
        self._stepped: set[int] = set()  # the ids of parameters stepped before the running block
        self._has_called_stepped = False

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

    def watch_stepped_models(self, windows: Iterable[Window], turn: Turn, undo: ExitStack) -> None:
        """In a new model's closing block. An alternating GAN has stepped the other one by now."""
        self._has_called_stepped = False
        undo.callback(self._stepped.clear)
        for model in (w.model for w in windows if w.closed_on is turn and w.was_stepped()):
            self._stepped.update(model.held)
            for root in model.roots:  # it may be used under no_grad, and be in no graph
                undo.callback(root.register_forward_pre_hook(self._note_call).remove)

    def _note_call(self, *_: Any) -> None:
        self._has_called_stepped = True

    def check_uses_no_stepped_model(self, loss: Tensor) -> None:
        """Before that block's backward."""
        reached = map(id, leaves_of(loss) if self._stepped else ())
        if self._stepped and (self._has_called_stepped or self._stepped.intersection(reached)):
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
