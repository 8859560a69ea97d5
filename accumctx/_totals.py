"""`wrap(totals=)`: numbers that are counted over a whole window before its first batch is used."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from ._batches import is_array
from ._distributed.named import NamedNumbers
from ._distributed.ranks import Ranks

Count = Callable[[Any], Mapping[str, Any]]


class WindowCounts:
    """What the user's function has counted in one window, and in which of this rank's batches."""

    def __init__(self, count: Count, batches: Iterable[tuple[int, Any]]) -> None:
        """`batches` are this rank's, each with its place in the pass. Filler is not among them."""
        self.places: set[int] = set()  # of the batches with a number other than 0
        parts: defaultdict[str, list[float]] = defaultdict(list)
        for place, batch in batches:
            for name, number in _as_numbers(count(batch)).items():
                parts[name].append(number)
                if number:
                    self.places.add(place)
        self._set({name: math.fsum(values) for name, values in parts.items()})

    def _set(self, totals: dict[str, float]) -> None:
        self.totals: Mapping[str, float] = MappingProxyType(totals)

    def add_other_ranks(self, ranks: Ranks, named: NamedNumbers) -> None:
        self._set(named.add_up(ranks, self.totals))

    def make_filler(self) -> None:
        """The window has turned out to be one that `tail="drop"` leaves out."""
        self.places = set()
        self._set(dict.fromkeys(self.totals, 0.0))


def _as_numbers(counted: Any) -> dict[str, float]:
    if not isinstance(counted, Mapping) or not all(isinstance(name, str) for name in counted):
        raise TypeError(
            f"totals must return a mapping of names to numbers, got {counted!r}. For one total, "
            'write totals=lambda batch: {"tokens": batch.mask.sum()}.'
        )
    return {name: _as_number(name, value) for name, value in counted.items()}


def _as_number(name: str, value: Any) -> float:
    if is_array(value):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"totals returned shape {tuple(value.shape)} for {name!r}, and each must be one "
                "number. Return its sum over the batch."
            )
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"totals must return a number for {name!r}, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(
            f"totals returned {value} for {name!r}, which would spoil the whole window's total. "
            "Return 0 for a batch that has nothing to count."
        )
    return float(value)
