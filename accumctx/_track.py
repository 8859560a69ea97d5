"""One model as it is trained on one loader: its window, and where its latest block was."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from . import _private
from ._model import Model, params_of
from ._passes import Pass
from ._position import Slot
from ._probe import Probe
from ._watch import Watch
from ._window import Options, Window


class Track:
    def __init__(self, model: Model, serial: int, options: Options) -> None:
        self.model = model
        self.window = Window(model, options, serial)
        self.watch = Watch(model, thorough=True)
        self.probe = Probe(model)
        self.windows = 1  # this one included
        self.pass_: Pass | None = None  # with `slot`: where its latest block was
        self.slot: Slot | None = None
        self.left_at: Slot | None = None  # that slot, when its window last missed its end
        self.inside = False  # that block is running
        self.managed = False  # micro.step or a gated optimizer steps it
        self.stepped_by_hand = False  # an earlier window was seen to be
        self.leaves_seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.checked: Any = None  # the last arguments of micro.step, and what they came to

    def stepped(self) -> bool:
        """Whether an optimizer, ours or the loop's own, has stepped since the closing backward."""
        if self.window.stepped or self.managed:
            return bool(self.window.stepped)
        return bool(self.probe.written()) or self.probe.moved()

    def expects_step(self) -> bool:
        """Whether the loop is known to step on windows such as this closed one."""
        if self.window.void or not self.window.weight:
            return False
        return self.managed or (self.stepped_by_hand and bool(self.model.grads()))

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return any(id(param) in self.model.held for param in params_of([optimizer]))

    def closed_on_current_batch(self) -> bool:
        return self.pass_ is not None and self.pass_.slot is self.window.closed_on

    def is_idle(self, global_step: int) -> bool:
        """Whether it holds nothing, and has had no block in a running pass's last two windows."""
        if self.window.open or self.inside:
            return False
        running = self.pass_ is not None and self.pass_.live
        return not (running and self.slot is not None and self.slot.global_step >= global_step - 1)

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

    def needs_scale_of(self, scaler: GradScaler, optimizers: Iterable[Optimizer]) -> bool:
        window = self.window
        if window.scaler is not scaler or not window.begun:
            return False
        if window.open:
            return True
        if not self.closed_on_current_batch() or window.void or not window.weight:
            return False
        if not window.stepped:
            return True
        # A second optimizer, known or not, may be about to step the rest of the model.
        waiting = [o for o in optimizers if id(o) not in window.stepped]
        params = self.model.params if self.inside else params_of(waiting)
        return any(param.grad is not None and id(param) in self.model.held for param in params)

    def backward_died(self, slot: Slot) -> None:
        """Some parameters have this batch's gradient and some have not."""
        self.window.void = self.window.begun = True
        if slot.closing:
            self.window.discard()
            self.window.closed_on = slot
