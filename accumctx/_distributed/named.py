"""Adding up named numbers over the ranks, where not every rank has every name.

All ranks remember the same names, so that only a window with a new one has to send any.
"""

import math
from collections.abc import Mapping

from torch import Tensor

from .._metrics import NEUTRAL, Sum, Sums, add_to
from .ranks import Occasion, Ranks

Key = tuple[str, str]  # a metric's name and kind
_HAS_NEW = -1
_MOST_BITS = 53  # a code travels as a float64


class NamedNumbers:
    """For `totals=`, whose numbers are finite and on the host."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add_up(self, ranks: Ranks, own: Mapping[str, float]) -> dict[str, float]:
        row = [not own.keys() <= {*self._names}, *(own.get(n, math.nan) for n in self._names)]
        has_new, *columns = zip(*ranks.gather_numbers(Occasion.ADDING_UP_TOTALS, row), strict=True)
        if any(has_new):
            self._names = sorted(set(self._names).union(*ranks.exchange([*own])))
            return self.add_up(ranks, own)
        given = ([number for number in column if not math.isnan(number)] for column in columns)
        return {name: math.fsum(ns) for name, ns in zip(self._names, given, strict=True) if ns}


class NamedMetrics:
    """Adds up a window's metrics where they are. The window's own collective carries a `code`."""

    def __init__(self) -> None:
        self._bits: dict[Key, int] = {}  # a power of two for each known key

    def code(self, own: Sums) -> int:
        """Which ones this rank has; 0 for none."""
        bits = [self._bits.get((name, each.kind), 0) for name, each in own.items()]
        return sum(bits) if all(bits) else _HAS_NEW

    def _keys_of_all(self, ranks: Ranks, own: list[Key], codes: list[int]) -> list[Key]:
        if _HAS_NEW not in codes:
            return [key for key, bit in self._bits.items() if any(code & bit for code in codes)]
        keys: set[Key] = set().union(*ranks.exchange(own))
        for key in sorted(keys - self._bits.keys())[: _MOST_BITS - len(self._bits)]:
            self._bits[key] = 1 << len(self._bits)
        return sorted(keys)

    def add_up(self, ranks: Ranks, own: Sums, codes: list[int]) -> Sums:
        """Each rank fills a row of its own, so that one sum serves extremes too."""
        given = {(name, each.kind): each[1:] for name, each in own.items()}
        keys = self._keys_of_all(ranks, [*given], codes)
        row = [number for key in keys for number in given.get(key, (NEUTRAL[key[1]], 0.0))]
        start, on_host = ranks.seat() * len(row), [0.0] * ranks.size * len(row)
        on_host[start : start + len(row)] = [0.0 if isinstance(n, Tensor) else n for n in row]
        table = ranks.from_host(on_host).to(ranks.accelerator or ranks.device, non_blocking=True)
        for place, number in enumerate(row, start):
            if isinstance(number, Tensor):
                table[place].copy_(number)
        table = ranks.add_up(table).view(ranks.size, -1, 2)
        added, sums = table.sum(0), Sums()
        for place, (name, kind) in enumerate(keys):
            total, weight = added[place]
            if kind in ("max", "min"):
                total = table[:, place, 0].max() if kind == "max" else table[:, place, 0].min()
            add_to(sums, {name: Sum(kind, total, weight)})  # it raises for a name of two kinds
        return sums
