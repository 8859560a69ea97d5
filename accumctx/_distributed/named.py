"""Adding up named numbers over the ranks, where not every rank has every name."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .ranks import Occasion, Ranks

# For each name, the sum of weight * value and the sum of weight. A device's stay tensors.
MetricSums = dict[str, tuple[float | Tensor, float | Tensor]]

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

    def code(self, own: MetricSums) -> int:
        """The sum of the names' bits or, if one is unknown, minus the length of their list."""
        if own.keys() <= self._bits.keys():
            return sum(self._bits[name] for name in own)
        return -len(_listed(own))

    def _names_of_all(self, ranks: Ranks, own: MetricSums, codes: list[int]) -> list[str]:
        sets = {code for code in codes if code > 0}
        names = {name for name, bit in self._bits.items() if any(code & bit for code in sets)}
        if min(codes) < 0:
            text = _listed(own) if self.code(own) < 0 else ""
            names.update(*_gather_json(ranks, text, [max(-code, 0) for code in codes]))
            for name in sorted(names - self._bits.keys())[: _MOST_BITS - len(self._bits)]:
                self._bits[name] = 1 << len(self._bits)
        return sorted(names)

    def add_up(self, ranks: Ranks, own: MetricSums, codes: list[int]) -> MetricSums:
        names = self._names_of_all(ranks, own, codes)
        sums = [number for name in names for number in own.get(name, (0.0, 0.0))]
        on_host = [0.0 if isinstance(number, Tensor) else number for number in sums]
        table = ranks.from_host(on_host).to(ranks.accelerator or ranks.device, non_blocking=True)
        for place, number in enumerate(sums):
            if isinstance(number, Tensor):
                table[place].copy_(number)
        pairs = ranks.add_up(table).view(-1, 2)
        return {name: (pair[0], pair[1]) for name, pair in zip(names, pairs, strict=True)}


def _listed(own: MetricSums) -> str:
    return json.dumps(sorted(own))


def _gather_json(ranks: Ranks, text: str, lengths: list[int]) -> list[Any]:
    """What the ranks with a text have sent. JSON is ASCII, so a character is one small number."""
    seat = ranks.members.index(torch.distributed.get_rank())
    before, after = sum(lengths[:seat]), sum(lengths[seat + 1 :])
    table = ranks.from_host([0] * before + list(text.encode()) + [0] * after)
    codes = iter(ranks.add_up(table).tolist())
    texts = [bytes(map(int, itertools.islice(codes, length))) for length in lengths if length]
    return [json.loads(each) for each in texts]
