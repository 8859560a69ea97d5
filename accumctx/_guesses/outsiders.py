"""Trained tensors that `accumulate` was not given."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn


class Outsiders:
    """Picks out, among the tensors that a loss reaches outside its model, those that are trained.

    Question: does an optimizer that we cannot see step this tensor? If so its gradient must be
        scaled and cleared with the model's.
    Evidence: it is an `nn.Parameter`, or a plain tensor that a second loss reaches too. An input
        that requires grad is made anew for each batch.
    If wrong: a tensor that is missed gets a gradient on the wrong scale. An input that is taken
        for trained has its `.grad` rescaled and cleared.
    """

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def trained(self, leaves: Iterable[Tensor], *, parameters_only: bool) -> list[Tensor]:
        found = []
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter) or (id(leaf) in self._seen and not parameters_only):
                found.append(leaf)
            else:
                self._seen[id(leaf)] = leaf
        return found
