"""Trained tensors that `accumulate` was not given."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn


class Outsiders:
    """Picks out, among the tensors that a loss reaches outside its model, those that are trained.

    Question: does an optimizer that we cannot see step this tensor? If so its gradient must be
        scaled and cleared with the model's.
    Evidence: it is an `nn.Parameter`, or a plain tensor that a later batch's loss reaches too.
        An input that requires grad is made anew for each batch.
    If wrong: a tensor that is missed gets a gradient on the wrong scale. An input that is taken
        for trained has its `.grad` rescaled and cleared.
    """

    def __init__(self) -> None:
        self._earlier: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._current: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def start_batch(self) -> None:
        self._earlier.update(self._current)

    def trained(self, leaves: Iterable[Tensor], *, parameters_only: bool) -> list[Tensor]:
        found = []
        for leaf in leaves:
            recurs = id(leaf) in self._earlier and not parameters_only
            if isinstance(leaf, nn.Parameter) or recurs:
                found.append(leaf)
            else:
                self._current[id(leaf)] = leaf
        return found
