"""`all_gather`: every rank's rows, with gradients that find their way back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.ranks import Occasion, Ranks
from .outputs import tensors_in, with_tensors


class _Share(NamedTuple):
    """Where this rank's rows of one tensor stand among all ranks'."""

    start: int
    rows: int  # 0 for filler
    total: int


def all_gather(outputs: Any, ranks: Ranks, *, is_filler: bool) -> Any:
    tensors = list(tensors_in(outputs, "outputs").values())
    own_rows = [0 if is_filler else len(tensor) for tensor in tensors]
    columns = zip(*ranks.gather_numbers(Occasion.GATHERING_ROWS, own_rows), strict=True)
    seat = ranks.members.index(torch.distributed.get_rank())
    shares = [_Share(int(sum(each[:seat])), int(each[seat]), int(sum(each))) for each in columns]
    gathered = _Gather.apply(ranks, shares, *tensors)  # type: ignore[no-untyped-call]
    return with_tensors(outputs, iter(gathered))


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
            gathered.append(ranks.add_up(everything).to(tensor.dtype))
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
            total = ctx.among.add_up(grad.clone(memory_format=torch.contiguous_format))
            rows = total[share.start : share.start + share.rows]
            own.append(rows if share.rows else grad.new_zeros(shape))
        return None, None, *own
