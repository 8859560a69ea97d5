"""`all_gather`: every rank's rows, with gradients that find their way back."""

import math
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._denominators import Over
from .._distributed.ranks import Occasion, Ranks
from .._errors import AccumulationError
from .._metrics import weighed
from .._tally import Refusal
from .._window import Term, Window
from .outputs import Named, not_rows, tensors_in, with_tensors

_MOST_TERMS = 16  # of a loss, whose denominators the ranks compare


class _Share(NamedTuple):
    """Where this rank's rows of one tensor stand among all ranks'."""

    start: int
    rows: int  # 0 for filler
    total: int


class Gathers:
    """What one block has gathered. A gather moves rows, and each rank's loss keeps its weight."""

    def __init__(self, window: Window, *, is_filler: bool) -> None:
        self._window, self._ranks, self._is_filler = window, window.model.replicas.ranks, is_filler
        self.rows: int | None = None  # this rank's, in the first gather with a graph that had any
        self.total_rows = 0  # and all ranks'
        self.adds_nothing = [is_filler]  # this rank's loss; a list, which the graph shares
        self._copies = 1  # how many ranks have counted the block's one weight

    def gather(self, outputs: Any, *, has_graph: bool) -> Any:
        named, ranks = tensors_in(outputs, "outputs"), self._ranks
        for name, tensor in named.items():
            if not tensor.dim():
                raise not_rows(name)
        if ranks is None or not named:
            shares = [_Share(0, len(tensor), len(tensor)) for tensor in named.values()]
        else:
            seat = ranks.seat()
            shares = [
                _Share(int(sum(rows[:seat])), int(rows[seat]), int(sum(rows)))
                for rows in _count_rows(named, ranks, is_filler=self._is_filler)
            ]
            gathered = _Gather.apply(ranks, shares, self.adds_nothing, *named.values())  # type: ignore[no-untyped-call]
            outputs = with_tensors(outputs, iter(gathered))
        if has_graph and not self.rows:
            _, self.rows, self.total_rows = next((s for s in shares if s.rows), shares[0])
        return outputs

    def share(self, term: Term) -> None:
        """Count a loss once if every rank has computed it on all the rows."""
        ranks, reading = self._ranks, term.reading
        if ranks is None or self.rows is None:
            return
        counts = [*map(float, [term.weight] if reading is None else reading.counts)]
        padded = (counts + [0] * _MOST_TERMS)[:_MOST_TERMS]
        own = [bool(term.weight), *padded, term.loss.detach()]
        table = ranks.gather_numbers(Occasion.WEIGHING_GATHERED_ROWS, own)
        real = [row[1:] for row in table if row[0]]
        *all_counts, losses = [*zip(*real, strict=True)] or [()]
        self.adds_nothing[0] = not own[0]

        if term.reduction == "sum":
            if losses and max(losses) - min(losses) > 1e-4 * abs(losses[0]):
                raise AccumulationError(
                    'After all_gather(), reduction="sum" is for a loss that every rank computes on '
                    f"all the rows, but the ranks' losses differ ({ranks.describe(losses)}). A "
                    "local loss, of a rank's own rows, must be a mean."
                )
            term.loss = term.loss / (len(real) or 1)
        elif len({each for each in losses if not math.isnan(each)}) > 1:
            if reading is not None and term.is_first and own[0]:
                # A term of all the rows is right at any weight, so the rank's own terms decide.
                pairs = zip(counts, all_counts, strict=False)
                local = [n for n, column in pairs if n == term.samples or len(set(column)) > 1]
                reading.counts = [*(local or counts)]
                term.weight = reading.counts[0]
            return

        if not own[0]:
            return
        is_counted = term.weight_is_given or (reading is not None and reading.over is Over.COUNT)
        if term.is_first:
            self._copies = len(real) if is_counted and len(set(all_counts[0])) == 1 else 1
        if term.is_first or term.weight_is_given:
            term.weight = (counts[0] if is_counted else self.rows) / self._copies
        term.metrics, term.reading = weighed(term.metrics or {}, 1 / len(real)), None
        for name, metric in () if term.weight_is_given else term.metrics.items():
            if metric.weight is None:
                term.metrics[name] = metric._replace(weight=self.rows)
        if reading is not None and reading.refusal == Refusal.NO_MEAN:
            self._window.refuse(Refusal.NO_MEAN)


def _count_rows(named: Named, ranks: Ranks, *, is_filler: bool) -> list[tuple[float, ...]]:
    """Each tensor's rows on every rank. Tensors that differ otherwise would crash the backend."""
    kinds = "; ".join(_describe(name, tensor) for name, tensor in named.items())
    own = [0 if is_filler else len(tensor) for tensor in named.values()]
    table = ranks.gather_numbers(Occasion.GATHERING_ROWS, [zlib.crc32(kinds.encode()), *own])
    checksums, *rows = zip(*table, strict=True)
    if len(set(checksums)) > 1:
        raise AccumulationError(
            "The ranks gave all_gather() tensors that differ in more than their numbers of rows, "
            f"so they cannot be joined. This rank has {kinds}. Pad to the same size on every "
            "rank, or pool over the tokens first."
        )
    return rows


def _describe(name: str, tensor: Tensor) -> str:
    gradient = "a" if tensor.requires_grad else "no"
    return f"{name}: rows of shape {tuple(tensor.shape[1:])}, {tensor.dtype}, {gradient} gradient"


def _add_up(tensor: Tensor, ranks: Ranks) -> Tensor:
    """It may overwrite `tensor`. Labels are often left on the CPU, where NCCL cannot reach them."""
    if tensor.device.type in ranks.device_types:
        return ranks.add_up(tensor)
    return ranks.add_up(tensor.to(ranks.device)).to(tensor.device)


class _Gather(torch.autograd.Function):
    """One node for all the tensors, so that every rank's backward has the same collectives."""

    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, shares: list[_Share], adds_nothing: list[bool], *tensors: Tensor
    ) -> Any:
        ctx.adds_nothing = adds_nothing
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
        needs = ctx.needs_input_grad[3:]
        for grad, share, shape, needed in zip(grads, ctx.shares, ctx.shapes, needs, strict=True):
            if not needed:
                own.append(None)
                continue
            # Every rank's loss may depend on these rows. One that weighs 0 may be NaN.
            total = grad.clone(memory_format=torch.contiguous_format)
            total = _add_up(total.zero_() if ctx.adds_nothing[0] else total, ctx.among)
            rows = total[share.start : share.start + share.rows]
            own.append(rows if share.rows else grad.new_zeros(shape))
        return None, None, None, *own
