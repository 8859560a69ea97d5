"""Adding up named numbers, for windows, meters and `evaluate`. They stay on their device."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ._batches import is_array
from ._torch import whole

Number = float | Tensor  # a tensor only if it is on a device
NEUTRAL = {"mean": 0, "sum": 0, "max": -math.inf, "min": math.inf, "cat": 0}  # by kind


class Metric(NamedTuple):
    """One batch's checked number."""

    value: Number
    weight: Number | None  # None: that of its batch
    dtype: torch.dtype  # of what the user gave, and gets back
    kind: str = "mean"

    def as_sum(self, batch_weight: Number) -> "Sum":
        """Weight 0 adds nothing, not even a NaN."""
        value: Any = _widened(self.value)
        weight: Any = _widened(batch_weight if self.weight is None else self.weight)
        total, neutral = value * weight if self.kind == "mean" else value, NEUTRAL[self.kind]
        if isinstance(weight, Tensor):
            total = torch.where(weight > 0, total, neutral)
        elif not weight:
            total = torch.full_like(total, neutral) if isinstance(total, Tensor) else neutral
        return Sum(self.kind, total, weight)


class Sum(NamedTuple):
    """What one name has gathered."""

    kind: str
    total: Any  # for a mean, of weight * value; else the sum or the extreme
    weight: Any  # 0 if nothing has been added

    def plus(self, other: "Sum") -> "Sum":
        a, b = self.total, other.total
        a, b = (b, a) if isinstance(b, Tensor) else (a, b)
        if self.kind not in ("max", "min"):
            total = a + b
        elif isinstance(a, Tensor):
            total = a.clamp(min=b) if self.kind == "max" else a.clamp(max=b)
        else:  # Python's would drop a NaN that comes second
            total = b if math.isnan(b) else max(a, b) if self.kind == "max" else min(a, b)
        return Sum(self.kind, total, self.weight + other.weight)

    def result(self) -> Any:
        kind, total, weight = self
        if isinstance(weight, Tensor):
            return torch.where(weight > 0, total / weight if kind == "mean" else total, 0)
        if not weight:
            return torch.zeros_like(total) if isinstance(total, Tensor) else 0.0
        return total / weight if kind == "mean" else total


Sums = dict[str, Sum]


def check_kinds(sums: Sums, more: Mapping[str, Metric | Sum]) -> None:
    for name, each in more.items():
        if name in sums and sums[name].kind != each.kind:
            raise ValueError(
                f"The metric {name!r} was given as a {sums[name].kind!r} and as a {each.kind!r}, "
                "which cannot be combined. Give it the same kind each time, or use two names."
            )


def add_to(sums: Sums, more: Mapping[str, Sum]) -> None:
    check_kinds(sums, more)
    for name, each in more.items():
        sums[name] = sums[name].plus(each) if name in sums else each


def on_host(sums: Sums) -> Sums:
    """The same in Python's numbers, with one wait for each device and dtype."""
    tensors = defaultdict(list)
    for each in sums.values():
        for number in each[1:]:
            if isinstance(number, Tensor):
                tensors[number.device, number.dtype].append(number)
    read: dict[int, float] = {}
    for group in tensors.values():
        read.update(zip(map(id, group), torch.stack(group).tolist(), strict=True))
    return {
        name: Sum(kind, read.get(id(total), total), read.get(id(weight), weight))
        for name, (kind, total, weight) in sums.items()
    }


def weighed(metrics: Mapping[str, Metric], factor: float) -> dict[str, Metric]:
    """The same with their own weights times `factor`: 0 for filler, or one rank's share."""
    return {
        name: each if each.weight is None else each._replace(weight=factor and each.weight * factor)
        for name, each in metrics.items()
    }


def one_number(what: str, value: Any) -> float | Tensor:
    """A float, unless reading it would make the host wait for a device."""
    if type(value) is Tensor and value.is_cpu and not value.ndim:  # the usual case, in short
        return float(value.item())
    if is_array(value):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"{what} must be one number, got shape {tuple(value.shape)}. Take a value's mean, "
                "and for a weight the total that it is over, such as weight=mask.sum()."
            )
        if isinstance(value, Tensor):
            value = whole(value.detach()).reshape(())
            if not value.is_cpu:
                return cast(Tensor, value)
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number or a one-element tensor, got {value!r}.")
    return float(value)


def _widened(number: Number) -> Number:
    """A long sum would drift in fp32."""
    try:
        return number.double() if isinstance(number, Tensor) else number
    except (TypeError, RuntimeError):  # MPS has no float64
        return number
