"""The warning for a scheduler that is stepped on every micro-batch."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._core.progress import Progress, Turn
from .advice import Advice


class RateWatch:
    """Follows one optimizer's learning rate from one batch to the next."""

    def __init__(self, advice: Advice) -> None:
        self._turn: Turn | None = None  # on which it was last seen
        self.steady_rate: Any = None  # while the rate is this very object, there is nothing to see
        self._advice = advice
        self._rate: Any = None
        self._global_step = 0  # at that time
        self._moves = 0  # batches in a row on which it had changed
        self._moves_in_mid_window = 0

    def look(self, optimizer: Optimizer, turn: Turn, progress: Progress) -> None:
        rate, last_turn = optimizer.param_groups[0].get("lr"), self._turn
        if last_turn is turn:
            return
        if last_turn is None or type(rate) is Tensor or rate == self._rate:  # a tensor would wait
            self._moves = self._moves_in_mid_window = 0
            self.steady_rate = None if last_turn is None else rate
        else:
            self.steady_rate = None
            window_then = last_turn.finished_window or self._global_step + 1
            self._moves += 1
            self._moves_in_mid_window += progress.windows_before(turn) + 1 == window_then
        self._turn, self._rate, self._global_step = turn, rate, progress.global_step
        # One move is a plateau scheduler or a hand-set rate; a run of them is a stray scheduler.
        if self._moves >= 3 and self._moves_in_mid_window >= 2:
            self._advice.warn_once(
                "learning rate",
                "The learning rate changes on every micro-batch, so the schedule runs `steps` "
                "times too fast. Step the scheduler through micro.step(optimizer, scheduler), or "
                "use the one that loader.gate(optimizer, scheduler) returns.",
            )
