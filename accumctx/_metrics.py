"""`metrics=`: means over a window, which stay on their device until someone reads them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._distributed.named import MetricSums

Number = float | Tensor  # a tensor only if it is on a device


class Metric(NamedTuple):
    """One batch's checked mean."""

    value: Number
    weight: Number | None  # None: `weight=`, or else the samples
    dtype: torch.dtype  # of what the user gave, and gets back


class Metrics:
    """One window's sums of weight * value, and of weight, on this rank."""

    def __init__(self) -> None:
        self.sums: MetricSums = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, metrics: Mapping[str, Metric], default_weight: Number) -> None:
        for name, (value, paired, dtype) in metrics.items():
            weight: Any = default_weight if paired is None else paired
            total, total_weight = self.sums.get(name, (0.0, 0.0))
            # Weight 0 adds nothing, not even a NaN.
            if isinstance(weight, Tensor):
                total = total + torch.where(weight > 0, weight * value, 0)
            elif weight:
                total = total + value * weight
            elif isinstance(value, Tensor):  # so that the mean is on its device all the same
                total = total + torch.zeros_like(value)
            self.sums[name] = total, total_weight + weight
            self._dtypes[name] = dtype

    def means(self, sums: MetricSums | None) -> dict[str, Tensor]:
        """From all ranks' `sums`, or else from this rank's."""
        means = {}
        for name, (total, weight) in (self.sums if sums is None else sums).items():
            if isinstance(weight, Tensor):
                mean = torch.where(weight > 0, total / weight, 0)
            else:
                mean = torch.as_tensor(total / (weight or 1), dtype=self._dtypes[name])
            means[name] = mean.to(self._dtypes.get(name, mean.dtype)) if mean.is_cpu else mean
        return means


def weighed(metrics: Mapping[str, Metric], factor: float) -> dict[str, Metric]:
    """The same with their own weights times `factor`: 0 for filler, or one rank's share."""
    return {
        name: each if each.weight is None else each._replace(weight=factor and each.weight * factor)
        for name, each in metrics.items()
    }
