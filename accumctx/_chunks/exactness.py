"""Whether a function gives on chunks what it would give on the whole batch."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from .._arguments import as_chunk_result
from .._batches import owned
from .._model import Model, uses_batch_statistics
from .._randomness import SavedGenerators
from .._snapshots import leaving_no_trace
from .._tally import Refusal
from .._torch import HALVES, BatchNorm, dtypes_in, instances_of, uncompiled, version, whole
from .._window import Term, Window


class NormWatch:
    """Sees whether a BatchNorm uses its batch's statistics, be it the model's or a teacher's."""

    def __init__(self, window: Window, undo: ExitStack) -> None:
        self._window, self._was_called = window, False
        model, history = window.model, window.model.history
        if history.batch_norms is None:
            history.batch_norms = weakref.WeakSet(instances_of(BatchNorm))
        self._counters: dict[Tensor, int] = {}
        for layer in filter(uses_batch_statistics, {*model.norms, *history.batch_norms}):
            # A counter shows in compiled and scripted code too, where a hook would not.
            if (counter := getattr(layer, "num_batches_tracked", None)) is not None:
                self._counters[counter] = version(counter)
            if not isinstance(layer, torch.jit.ScriptModule):
                undo.callback(layer.register_forward_pre_hook(self._note_call).remove)

    def _note_call(self, *_: Any) -> None:
        self._was_called = True

    def check(self) -> None:
        """After a chunk's forward."""
        if self._was_called or any(version(c) != count for c, count in self._counters.items()):
            self._window.refuse(Refusal.BATCH_NORM)


class Probe:
    """Runs a `loss_fn` on two chunks and on their union, to see whether they add up.

    With no graph there is no denominator to read, so the verdict waits for the two real chunks.
    """

    def __init__(self, loss_fn: Callable[[Any], Any], batches: list[Any], model: Model) -> None:
        self.results: list[tuple[float, float | None]] = []  # each one's loss and given weight
        self._weights: list[float] = []  # of the real chunks
        # It may fail by taking a gradient of its own, or the union may not fit.
        with leaving_no_trace(model) as start, torch.no_grad(), uncompiled(), suppress(Exception):
            results, draws_noise = [], False
            for batch in batches:
                start.restore()
                loss, weight, _ = as_chunk_result(loss_fn(owned(batch)))
                results.append((float(whole(loss.detach())), weight))
                draws_noise |= SavedGenerators(model.devices()) != start.generators
            self.results = [] if draws_noise else results

    def finds_fault(self, term: Term) -> bool:
        """Show it the first real chunk, and then the second."""
        self._weights.append(float(term.weight))
        if not self.results:
            return False
        (first, _), (second, _), (union, union_weight) = self.results
        is_coarse = not (term.loss.is_cpu and dtypes_in(term.loss).isdisjoint(HALVES))
        slack = 1e-2 if is_coarse else 1e-4  # also absolute, as a loss may be a difference near 0
        if len(self._weights) == 1:
            real = float(whole(term.loss.detach()))
            if not math.isclose(real, first, rel_tol=slack, abs_tol=slack):
                self.results = []  # it keeps a generator or some other state of its own
            return False

        a, b = self._weights
        if term.reduction == "sum":
            added = first + second
        elif union_weight is not None and not math.isclose(a + b, union_weight, rel_tol=1e-2):
            return True
        else:
            added = (a * first + b * second) / (a + b) if a and b else math.nan
        return abs(added - union) > slack * max(1, abs(union))  # False for a NaN


def identity_of(function: Any) -> object:
    """What stays the same of a function that the loop makes anew for each batch."""
    function = getattr(function, "func", function)  # a partial
    return getattr(function, "__code__", type(function))
