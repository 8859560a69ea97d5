"""The data-parallel ranks, and the one small collective through which they talk."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._errors import AccumulationError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_WIDTH = 13


class Occasion(enum.IntEnum):
    """Why a rank is in the collective. All share one shape, so a mix-up is seen, not a crash."""

    STARTING_A_PASS = 1
    READING_A_STREAM = 2
    IN_MID_WINDOW = 3
    CLOSING_A_WINDOW = 4
    COUNTING_TOTAL_STEPS = 5


def collective_device(config: str, preferred: torch.device | None) -> torch.device:
    """The device for a group whose backends are `config`, such as "cpu:gloo,cuda:nccl"."""
    types = [pair.split(":")[0] for pair in config.split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    if preferred is not None and preferred.type in types:
        return preferred
    return torch.device(types[0])  # no index: the current device


class Ranks:
    """The ranks that share a window: one process group, or one for each dimension of a mesh."""

    def __init__(
        self, groups: Sequence[ProcessGroup], members: Sequence[int], device: torch.device | None
    ) -> None:
        self.groups = groups
        self.members = sorted(members)
        self.size = len(self.members)
        self.prefer(device)

    def prefer(self, device: torch.device | None) -> None:
        """Use the model's device for collectives, if the backend needs such a one."""
        self.device = collective_device(dist.get_backend_config(self.groups[0]), device)

    @classmethod
    def of_group(cls, group: Any, device: torch.device | None = None) -> Ranks:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group must be a process group that this rank belongs to, got {group!r}. "
                'For a device mesh, pass mesh["dp"].get_group().'
            )
        return cls([group], dist.get_process_group_ranks(group), device)

    def gather(self, occasion: Occasion, values: Sequence[Any]) -> list[tuple[float, ...]]:
        """For each of `values`, what every rank has. The last may be a scalar on any device."""
        pending = isinstance(values[-1], Tensor)
        row = [dist.get_rank(), occasion, *values[: len(values) - pending]]
        table = torch.tensor(
            row + [0] * (_WIDTH - len(row)), dtype=torch.float64, device=self.device
        )
        if pending:
            table[len(row)].copy_(values[-1])
        # A gather takes half the round trips of an all-reduce. Newer releases rename it.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        for group in self.groups:
            part, table = table, table.new_empty(len(table) * group.size())
            gather(table, part, group=group)
        _, occasions, *columns = zip(*sorted(table.view(-1, _WIDTH).tolist()), strict=True)
        if len(set(occasions)) > 1:
            doing = [Occasion(int(code)).name.lower().replace("_", " ") for code in occasions]
            raise AccumulationError(
                f"The ranks are out of step ({self.describe(doing)}), so their gradients would "
                "belong to different windows. Give every rank the same steps=, `break` on all "
                "ranks or none, and skip a batch with micro.backward(loss, weight=0)."
            )
        return columns

    def agree(self, column: Sequence[float], what: str, remedy: str) -> None:
        """Raise on every rank unless all have the same value."""
        if len(set(column)) > 1:
            raise AccumulationError(
                f"The ranks disagree on {what} ({self.describe([int(v) for v in column])}), so "
                f"their gradients would not add up to one batch. {remedy}"
            )

    def describe(self, column: Sequence[object]) -> str:
        """Each distinct value with the first rank that has it."""
        first: dict[object, int] = {}
        for rank, value in zip(self.members, column, strict=True):
            first.setdefault(value, rank)
        return ", ".join(f"rank {rank}: {value}" for value, rank in first.items())

    def average(self, tensor: Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        tensor.div_(self.size)
