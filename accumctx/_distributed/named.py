"""Adding up named numbers over the ranks, where not every rank has every name."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._metrics import NEUTRAL, Sum, Sums, add_to
from .ranks import Occasion, Ranks

NO_METRICS = 0  # the code of a rank that has none
_MOST_BITS = 53  # a code travels as a float64


class NamedNumbers:
    """Adds up numbers on the host. All ranks remember the same names, and send only the values."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add_up(self, ranks: Ranks, own: Mapping[str, float]) -> dict[str, float]:
        new = {name: number for name, number in own.items() if name not in self._names}
        text = json.dumps(new) if new else ""
        known = [own.get(name, math.nan) for name in self._names]  # the numbers are finite
        rows = ranks.gather_numbers(Occasion.ADDING_UP_TOTALS, [len(text), *known])
        parts = [dict(zip(self._names, row[1:], strict=True)) for row in rows]
        if any(lengths := [int(row[0]) for row in rows]):
            added = _gather_json(ranks, text, lengths)
            self._names += sorted({name for part in added for name in part})
            parts += added
        columns = {name: [part.get(name, math.nan) for part in parts] for name in self._names}
        given = {name: [n for n in column if not math.isnan(n)] for name, column in columns.items()}
        return {name: math.fsum(numbers) for name, numbers in given.items() if numbers}


class NamedMetrics:
    """Adds up a window's metrics where they are. The window's own collective carries a `code`."""

    def __init__(self) -> None:
        self._bits: dict[str, int] = {}  # a power of two for each known name, alike on all ranks

    def code(self, own: Sums) -> int:
        """The sum of the names' bits or, if one is unknown, minus the length of their list."""
        if (keys := _keyed(own)).keys() <= self._bits.keys():
            return sum(map(self._bits.__getitem__, keys))
        return -len(json.dumps([*keys]))

    def _keys_of_all(self, ranks: Ranks, own: Sums, codes: list[int]) -> list[str]:
        sets = {code for code in codes if code > 0}
        keys = {key for key, bit in self._bits.items() if any(code & bit for code in sets)}
        if min(codes) < 0:
            text = json.dumps([*_keyed(own)]) if self.code(own) < 0 else ""
            keys.update(*_gather_json(ranks, text, [max(-code, 0) for code in codes]))
            for key in sorted(keys - self._bits.keys())[: _MOST_BITS - len(self._bits)]:
                self._bits[key] = 1 << len(self._bits)
        return sorted(keys)

    def add_up(self, ranks: Ranks, own: Sums, codes: list[int]) -> Sums:
        """Each rank fills a row of its own, so that one sum serves extremes too."""
        keys, given = self._keys_of_all(ranks, own, codes), _keyed(own)
        kinds, names = zip(*(key.split(" ", 1) for key in keys), strict=True)
        row = [
            number
            for key, kind in zip(keys, kinds, strict=True)
            for number in given.get(key, Sum(kind, NEUTRAL[kind], 0.0))[1:]
        ]
        start, on_host = ranks.seat() * len(row), [0.0] * ranks.size * len(row)
        on_host[start : start + len(row)] = [0.0 if isinstance(n, Tensor) else n for n in row]
        table = ranks.from_host(on_host).to(ranks.accelerator or ranks.device, non_blocking=True)
        for place, number in enumerate(row, start):
            if isinstance(number, Tensor):
                table[place].copy_(number)
        table = ranks.add_up(table).view(ranks.size, -1, 2)
        added, sums = table.sum(0), Sums()
        for place, (kind, name) in enumerate(zip(kinds, names, strict=True)):
            total, weight = added[place]
            if kind in ("max", "min"):
                total = table[:, place, 0].max() if kind == "max" else table[:, place, 0].min()
            add_to(sums, {name: Sum(kind, total, weight)})  # it raises for a name of two kinds
        return sums


def _keyed(sums: Sums) -> Sums:
    return {f"{each.kind} {name}": each for name, each in sums.items()}


def _gather_json(ranks: Ranks, text: str, lengths: list[int]) -> list[Any]:
    """What the ranks with a text have sent. JSON is ASCII, so a character is one small number."""
    seat = ranks.seat()
    before, after = sum(lengths[:seat]), sum(lengths[seat + 1 :])
    table = ranks.from_host([0] * before + list(text.encode()) + [0] * after)
    codes = iter(ranks.add_up(table).tolist())
    texts = [bytes(map(int, itertools.islice(codes, length))) for length in lengths if length]
    return [json.loads(each) for each in texts]
