"""The warning for a model that is stepped before another, which uses it, has closed its window."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._core.accumulator import Accumulator
from .._core.progress import Turn
from .._core.run import Run
from .._torch import leaves_of
from .advice import Advice

_TOPIC = "early step"


class _Witness:
    """A forward hook that survives pickling, in case the model is saved inside the block."""

    def __init__(self) -> None:
        self.called = False

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.called = True


class EarlySteps:
    """Catches an alternating GAN, in which a window's last batch alone sees the new weights."""

    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._witness = _Witness()
        self.hooks: dict[int, list[RemovableHandle]] = {}  # by the serial of the block's model

    def watch_forwards(self, run: Run, accumulator: Accumulator, turn: Turn) -> None:
        """In a closing block. A stepped model may be used under no_grad, and be in no graph."""
        self._witness = _Witness()
        stepped = self._stepped_others(run, accumulator, turn)
        roots = [root for other in stepped for root in other.model.roots]
        hooks = [root.register_forward_pre_hook(self._witness) for root in roots]
        self.hooks[accumulator.serial] = hooks

    def stop_watching(self, accumulator: Accumulator) -> None:
        for hook in self.hooks.pop(accumulator.serial, ()):
            hook.remove()

    def check_closing_backward(
        self, run: Run, accumulator: Accumulator, turn: Turn, loss: Tensor
    ) -> None:
        stepped = self._stepped_others(run, accumulator, turn)
        if not stepped:
            return
        in_graph = (id(leaf) in other.model.held for leaf in leaves_of(loss) for other in stepped)
        if self._witness.called or any(in_graph):
            self._advice.warn_once(
                _TOPIC,
                "One model was stepped before another's closing backward, which uses it: this "
                "micro-batch sees its new weights and the earlier ones saw the old, so the result "
                "depends on the split. Call both micro.step() after both micro.backward().",
            )

    def _stepped_others(self, run: Run, accumulator: Accumulator, turn: Turn) -> list[Accumulator]:
        is_split = accumulator.is_gathering()
        if not (is_split and accumulator.thorough) or self._advice.has_warned(_TOPIC):
            return []
        others = [each for each in run.accumulators.values() if each is not accumulator]
        return [each for each in others if each.window.closed_on is turn and each.has_stepped()]
