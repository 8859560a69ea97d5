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

NO_METRICS, SAME_METRICS = 0, 1  # a larger code is the length of the text that lists other names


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
        self._names: list[str] = []  # those of the latest window, on all ranks

    def code(self, own: MetricSums) -> int:
        if not own:
            return NO_METRICS
        return SAME_METRICS if sorted(own) == self._names else len(json.dumps(sorted(own)))

    def add_up(self, ranks: Ranks, own: MetricSums, codes: list[int]) -> MetricSums:
        if max(codes) > SAME_METRICS:
            text = json.dumps(sorted(own)) if self.code(own) > SAME_METRICS else ""
            lists = _gather_json(ranks, text, [code * (code > SAME_METRICS) for code in codes])
            lists += [self._names] * (SAME_METRICS in codes)
            self._names = sorted({name for names in lists for name in names})
        sums = [number for name in self._names for number in own.get(name, (0.0, 0.0))]
        on_host = [0.0 if isinstance(number, Tensor) else number for number in sums]
        table = ranks.from_host(on_host).to(ranks.accelerator or ranks.device, non_blocking=True)
        for place, number in enumerate(sums):
            if isinstance(number, Tensor):
                table[place].copy_(number)
        pairs = ranks.add_up(table).view(-1, 2)
        return {name: (pair[0], pair[1]) for name, pair in zip(self._names, pairs, strict=True)}


def _gather_json(ranks: Ranks, text: str, lengths: list[int]) -> list[Any]:
    """What the ranks with a text have sent. JSON is ASCII, so a character is one small number."""
    seat = ranks.members.index(torch.distributed.get_rank())
    before, after = sum(lengths[:seat]), sum(lengths[seat + 1 :])
    table = ranks.from_host([0] * before + list(text.encode()) + [0] * after)
    codes = iter(ranks.add_up(table).tolist())
    texts = [bytes(map(int, itertools.islice(codes, length))) for length in lengths if length]
    return [json.loads(each) for each in texts]
