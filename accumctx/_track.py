"""One model as it is trained on one loader: its window, and where its latest block was."""

from __future__ import annotations

from typing import Any

from torch.amp.grad_scaler import GradScaler

from . import _private
from ._model import Model
from ._passes import Pass
from ._position import Slot
from ._watch import Watch
from ._window import Options, Window


class Track:
    def __init__(self, model: Model, serial: int, options: Options) -> None:
        self.model = model
        self.window = Window(model, options, serial)
        self.watch = Watch(model)
        self.windows = 1  # this one included
        self.pass_: Pass | None = None  # with `slot`: where its latest block was
        self.slot: Slot | None = None
        self.inside = False  # that block is running
        self.interrupted = False  # it ended in an exception
        self.managed = False  # micro.step or a gated optimizer steps it
        self.checked: Any = None  # the last arguments of micro.step, and what they came to

    def stepped(self) -> bool:
        return bool(self.window.stepped) or self.watch.weights_moved(look=True)

    def closed_on_current_batch(self) -> bool:
        return self.pass_ is not None and self.pass_.slot is self.window.closed_on

    def awaits_step(self) -> bool:
        """Whether its loop is running, and has gradients that it has yet to step on."""
        if self.pass_ is None or not self.pass_.live:
            return False
        return self.window.open or (self.closed_on_current_batch() and not self.stepped())

    def wiped(self) -> bool:
        """Whether the loop has thrown away the window that it left, as with `zero_grad`."""
        if self.pass_ is None or self.pass_.training:
            return False
        held = [entry for entry in self.watch.stamps if entry[1] is not None]
        return bool(held) and len(_private.outdated(held)) == len(held)

    def needs_scale_of(self, scaler: GradScaler) -> bool:
        window = self.window
        if window.scaler is not scaler or not window.begun:
            return False
        if window.open:
            return True
        if not self.closed_on_current_batch() or window.void or not window.weight:
            return False
        # Inside its block, a second optimizer may be about to step the rest of the model.
        return not window.stepped or (self.inside and bool(self.model.grads()))

    def backward_died(self, slot: Slot) -> None:
        """Some parameters have this batch's gradient and some have not."""
        self.window.void = self.window.begun = True
        if slot.closing:
            self.window.discard()
            self.window.closed_on = slot
