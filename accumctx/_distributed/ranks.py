"""The data-parallel ranks, and the one small collective through which they talk."""

import enum
import itertools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import AccumulationError

SAME_STEPS = "Give wrap() the same steps= and tail= on every rank."
SAME_PLACE = (
    "Load the same checkpoint on every rank, and skip a batch with "
    "micro.backward(loss, weight=0) rather than `continue`."
)
_WIDTH = 35  # the rank, the occasion and the longest record, which has room for 32 totals


class Occasion(enum.IntEnum):
    """Why a rank is in the collective. All share one shape, so a mix-up is seen, not a crash."""

    STARTING_A_PASS = 1
    READING_A_STREAM = 2
    IN_MID_WINDOW = 3
    CLOSING_A_WINDOW = 4
    COUNTING_TOTAL_STEPS = 5
    COUNTING_CHUNKS = 6
    GATHERING_ROWS = 7
    WEIGHING_GATHERED_ROWS = 8
    ADDING_UP_TOTALS = 9
    FOLLOWING_A_BREAK = 10
    EVALUATING = 11
    EXCHANGING = 12


def collective_device(types: list[str], *preferred: torch.device | None) -> torch.device:
    """Where to exchange numbers that the host needs. On the CPU that waits for no device."""
    if "cpu" in types:
        return torch.device("cpu")
    usable = (device for device in preferred if device is not None and device.type in types)
    return next(usable, torch.device(types[0]))  # no index: the current device


class Ranks:
    """The ranks that share a window: one process group, or one for each dimension of a mesh."""

    def __init__(self, groups: list[Any], members: list[int], device: torch.device | None) -> None:
        self.groups = groups
        self.members = sorted(members)
        self.size = len(self.members)
        # Not by the group's config, which after a split can name a backend that it lacks.
        self.device_types = [each.type for each in groups[0]._device_types]
        self.prefer(device)

    @classmethod
    def of_group(cls, group: Any, device: torch.device | None = None) -> "Ranks":
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group must be a process group that this rank belongs to, got {group!r}. "
                'For a device mesh, pass mesh["dp"].get_group().'
            )
        return cls([group], dist.get_process_group_ranks(group), device)

    def prefer(self, device: torch.device | None) -> None:
        """Choose devices for the collectives, given the model's."""
        types = self.device_types
        # A loop that gives init_process_group a device_id need never set the current device.
        self.device = collective_device(types, device, self.groups[0].bound_device_id)
        # Numbers that the host does not need, such as the loss, are added up where they are.
        on_both = device is not None and device.type in types and device.type != self.device.type
        self.accelerator = device if on_both else None

    def seat(self) -> int:
        """This rank's place among the members."""
        return self.members.index(dist.get_rank())

    def gather_number(self, occasion: Occasion, number: float) -> list[float]:
        """Every rank's `number`, in rank order."""
        return [row[0] for row in self._gather_rows(occasion, [number])]

    def gather_numbers(self, occasion: Occasion, numbers: Sequence[Any]) -> list[list[float]]:
        """Every rank's `numbers`, of which all have as many. A long list takes several rounds."""
        rows: list[list[float]] = [[] for _ in self.members]
        for start in range(0, len(numbers), _WIDTH - 2):
            parts = self._gather_rows(occasion, numbers[start : start + _WIDTH - 2])
            rows = [row + part for row, part in zip(rows, parts, strict=True)]
        return rows

    def _gather_rows(self, occasion: Occasion, values: Sequence[Any]) -> list[list[float]]:
        """The last of `values` may be a scalar tensor on any device."""
        ends_in_tensor = isinstance(values[-1], Tensor)
        row = [dist.get_rank(), occasion, *(values[:-1] if ends_in_tensor else values)]
        padding = [0] * (_WIDTH - len(row))
        table = self.from_host(row + padding)
        if ends_in_tensor:
            table[len(row)].copy_(values[-1])
        # A gather takes half the round trips of an all-reduce. Newer releases rename it.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        for group in self.groups:
            part, table = table, table.new_empty(len(table) * group.size())
            gather(table, part, group=group)
        rows = sorted(table.view(-1, _WIDTH).tolist())
        doing = [Occasion(int(row[1])).name.lower().replace("_", " ") for row in rows]
        if len(set(doing)) > 1:
            raise AccumulationError(
                f"The ranks are out of step ({self.describe(doing)}), so their gradients would "
                "belong to different windows. Give every rank the same steps=, `break` on all "
                "ranks or none, and skip a batch with micro.backward(loss, weight=0)."
            )
        return [row[2 : 2 + len(values)] for row in rows]

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's object. torch's own way needs NumPy, and a current device."""
        data, seat = bytearray(pickle.dumps(own)), self.seat()
        sizes = self.gather_number(Occasion.EXCHANGING, len(data))
        ends = [*itertools.accumulate(map(int, sizes), initial=0)]
        received = bytearray(ends[seat]) + data + bytearray(ends[-1] - ends[seat + 1])
        view = torch.frombuffer(received, dtype=torch.uint8)
        view.copy_(self.add_up(view.to(self.device)))
        return [pickle.loads(received[start:end]) for start, end in itertools.pairwise(ends)]

    def agree(self, values: Iterable[float], what: str, remedy: str) -> None:
        """Raise on every rank unless all have the same value."""
        column = [int(value) for value in values]
        if len(set(column)) > 1:
            raise AccumulationError(
                f"The ranks disagree on {what} ({self.describe(column)}), so their gradients "
                f"would not add up to one batch. {remedy}"
            )

    def describe(self, column: Sequence[object]) -> str:
        """Each distinct value with the first rank that has it."""
        first: dict[object, int] = {}
        for rank, value in zip(self.members, column, strict=True):
            first.setdefault(value, rank)
        return ", ".join(f"rank {rank}: {value}" for value, rank in first.items())

    def from_host(self, numbers: Sequence[float]) -> Tensor:
        """The numbers on the collectives' device, without waiting for it."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return tensor.to(self.device, non_blocking=True)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with the sum of all ranks', and return it."""
        for group in self.groups:
            dist.all_reduce(tensor, group=group)
        return tensor
