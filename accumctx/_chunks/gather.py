"""`all_gather`: every rank's rows, with gradients that find their way back."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.ranks import Occasion, Ranks, device_types
from .._errors import AccumulationError
from .outputs import tensors_in, with_tensors

_IN_FIRST_ROUND = 10  # counts of rows that fit into one of the ranks' small collectives


class _Share(NamedTuple):
    """Where this rank's rows of one tensor stand among all ranks'."""

    start: int
    rows: int  # 0 for filler
    total: int


def all_gather(outputs: Any, ranks: Ranks, *, is_filler: bool) -> Any:
    named = tensors_in(outputs, "outputs")
    seat = ranks.members.index(torch.distributed.get_rank())
    shares = [
        _Share(int(sum(rows[:seat])), int(rows[seat]), int(sum(rows)))
        for rows in _count_rows(named, ranks, is_filler=is_filler)
    ]
    gathered = _Gather.apply(ranks, shares, *named.values())  # type: ignore[no-untyped-call]
    return with_tensors(outputs, iter(gathered))


def _count_rows(
    named: dict[str, Tensor], ranks: Ranks, *, is_filler: bool
) -> list[tuple[float, ...]]:
    """Each tensor's rows on every rank. Tensors that differ otherwise would crash the backend."""
    kinds = "; ".join(_describe(name, tensor) for name, tensor in named.items())
    own = [0 if is_filler else len(tensor) for tensor in named.values()]
    # The first round has one size on every rank, even if their numbers of tensors differ.
    first_round = [zlib.crc32(kinds.encode()), *own[:_IN_FIRST_ROUND]]
    checksums, *rows = zip(*ranks.gather_numbers(Occasion.GATHERING_ROWS, first_round), strict=True)
    if len(set(checksums)) > 1:
        raise AccumulationError(
            "The ranks gave all_gather() tensors that differ in more than their numbers of rows, "
            f"so they cannot be joined. This rank has {kinds}. Pad to the same size on every "
            "rank, or pool over the tokens first."
        )
    rest = ranks.gather_numbers(Occasion.GATHERING_ROWS, own[_IN_FIRST_ROUND:])
    return [*rows, *zip(*rest, strict=True)]


def _describe(name: str, tensor: Tensor) -> str:
    gradient = "a" if tensor.requires_grad else "no"
    return f"{name}: rows of shape {tuple(tensor.shape[1:])}, {tensor.dtype}, {gradient} gradient"


def _add_up(tensor: Tensor, ranks: Ranks) -> Tensor:
    """It may overwrite `tensor`. Labels are often left on the CPU, where NCCL cannot reach them."""
    if tensor.device.type in device_types(ranks.groups[0]):
        return ranks.add_up(tensor)
    return ranks.add_up(tensor.to(ranks.device)).to(tensor.device)


class _Gather(torch.autograd.Function):
    """One node for all the tensors, so that every rank's backward has the same collectives."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, shares: list[_Share], *tensors: Tensor) -> Any:
        ctx.among, ctx.shares, ctx.shapes = ranks, shares, [tensor.shape for tensor in tensors]
        gathered = []
        for tensor, share in zip(tensors, shares, strict=True):
            # A sum over zeros takes any numbers of rows, and any mesh.
            wide = torch.int32 if tensor.dtype in (torch.bool, torch.int16) else tensor.dtype
            everything = tensor.new_zeros((share.total, *tensor.shape[1:]), dtype=wide)
            everything[share.start : share.start + share.rows] = tensor[: share.rows]
            gathered.append(_add_up(everything, ranks).to(tensor.dtype))
        pairs = zip(gathered, tensors, strict=True)
        ctx.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return tuple(gathered)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        own: list[Tensor | None] = []
        for grad, share, shape, needed in zip(
            grads, ctx.shares, ctx.shapes, ctx.needs_input_grad[2:], strict=True
        ):
            if not needed:
                own.append(None)
                continue
            # Every rank's loss depends on these rows.
            total = _add_up(grad.clone(memory_format=torch.contiguous_format), ctx.among)
            rows = total[share.start : share.start + share.rows]
            own.append(rows if share.rows else grad.new_zeros(shape))
        return None, None, *own
