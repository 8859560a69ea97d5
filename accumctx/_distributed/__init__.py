"""Several ranks. On one process everything here does nothing.

`ranks` is the collective, `peers` is what a loader agrees with the other ranks, and `replicas` is
what a model does. This file has what they need of anything that averages gradients, and our own
such thing. The adapters for torch's wrappers each keep their own private APIs.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from typing_extensions import override

from .._torch import is_dtensor, local
from .ranks import Ranks

_BUCKET_BYTES = 25 << 20  # as DDP's


class Reduced(enum.Enum):
    """How much of the gradients a backward averaged."""

    UNKNOWN = enum.auto()
    NOTHING = enum.auto()
    SOME = enum.auto()
    ALL = enum.auto()


class Adapter:
    """Stands for one wrapper, which averages the gradients of `params` over `ranks`."""

    ranks: Ranks
    params: list[Tensor]
    reduced = Reduced.UNKNOWN  # by the latest backward
    partial_reduction = ""  # the error for `Reduced.SOME`
    # Every forward and backward holds collectives, and a sync averages only the new gradient.
    is_sharded = False
    has_static_graph = False
    must_sync = False  # the next backward syncs, wherever in the window it falls
    reduces_one_backward = False  # only the first backward after a forward is reduced
    tolerates_unused = False  # a parameter may get no gradient on some ranks
    awaits_lazy_layers = False  # whose first values the ranks have yet to share
    replaces_grads = False  # a forward may swap `.grad` for an equal tensor

    def share_buffers(self, *, is_retry: bool) -> None:
        """As a block begins, make the collectives that its forward would."""

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        """Switch reduction on or off until `undo` is closed."""

    def hold_back(self, undo: ExitStack) -> None:
        """Reduce nothing until `undo` is closed, whatever the block's switches say."""
        self.set_sync(False, undo)

    def defer_reduction(self, undo: ExitStack) -> None:
        """Let this block have any number of forwards, and reduce only after its backward."""

    def reduce_during(self, loss: Tensor) -> None:
        """Have the backward of `loss` make the deferred reduction, if it reaches all parameters."""

    def check_trunk(self, loss: Tensor, trunk: Iterable[Tensor]) -> None:
        """Raise if the backward of a chunk's `loss` would spoil the later one through `trunk`."""

    def deferred_reduction(self, undo: ExitStack) -> Tensor | None:
        """If one is due, a loss whose backward, adding nothing, makes the wrapper reduce."""
        return None

    def before_backward(self, closing: bool) -> None:
        """Note what `after_backward` needs."""

    def after_backward(self, closing: bool) -> None:
        """Finish the reduction where that is left to us, and set `reduced`."""

    def leaves(self) -> list[Tensor]:
        """The tensors into which a backward accumulates."""
        return self.params

    def stand_ins(self) -> dict[int, Tensor]:
        """The leaves that are not the parameters themselves, by the id of their parameter."""
        return {}

    def hidden_sums(self) -> list[Tensor]:
        """Unreduced gradients that are kept in no tensor's `.grad`."""
        return []

    def drop_hidden_sums(self) -> None:
        """Forget those, which `zero_grad` does not reach."""


class GroupAdapter(Adapter):
    """For `wrap(group=)` with neither DDP nor FSDP: we average after the closing backward."""

    tolerates_unused = True

    def __init__(self, params: list[Tensor], ranks: Ranks) -> None:
        self.params = params
        self.ranks = ranks

    def copy_from_first_rank(self, buffers: list[Tensor]) -> None:
        """Start all replicas from the same values, as DDP does."""
        self.awaits_lazy_layers = any(map(is_lazy, self.params))
        # Through `.data`, as a GAN's first graph holds the generator before its block begins.
        tensors = [local(t.data) for t in (*self.params, *buffers) if not is_lazy(t)]
        group, first = self.ranks.groups[0], self.ranks.members[0]
        for bucket, own in _flattened([t for t in tensors if t.layout is torch.strided]):
            firsts = own.clone()
            dist.broadcast(firsts.view(torch.uint8), first, group)
            if not torch.equal(own, firsts):  # equal ones may be in a read-only file
                _unflatten(firsts, bucket)

    @override
    def after_backward(self, closing: bool) -> None:
        if not closing:
            return
        # A parameter that no rank has used keeps None, so that weight decay leaves it alone.
        # So each rank says 0 for None, 1 for some rows, and for any other gradient more than all
        # ranks' rows could add up to.
        size = self.ranks.size
        here = [0 if p.grad is None else 1 if _is_rows(p.grad) else size + 1 for p in self.params]
        votes = self.ranks.add_up(self.ranks.from_host(here)).tolist()
        grads = []
        for param, vote in zip(self.params, votes, strict=True):
            if vote > size:
                grads.append(_dense_gradient(param))
            elif vote:
                param.grad = self._average_rows(param)
        for bucket, flat in _flattened(grads):
            _unflatten(self.ranks.add_up(flat).div_(size), bucket)

    def _average_rows(self, param: Tensor) -> Tensor:
        """A sparse gradient, by dense collectives, as NCCL has no others.

        It keeps every row that a rank has looked up, since SparseAdam moves those of zeros too.
        """
        grad = (param[:0].detach().to_sparse(1) if param.grad is None else param.grad).coalesce()
        own = grad.indices()[0]
        is_used = own.new_zeros(len(param), dtype=torch.int32).index_fill_(0, own, 1)
        rows = self.ranks.add_up(is_used).nonzero()[:, 0]
        values = param.new_zeros(len(rows), *param.shape[1:])
        values[torch.searchsorted(rows, own)] = grad.values()
        self.ranks.add_up(values).div_(self.ranks.size)
        return torch.sparse_coo_tensor(rows[None], values, param.shape, check_invariants=False)


def _is_rows(grad: Tensor) -> bool:
    """As an embedding with sparse=True gives."""
    return grad.is_sparse and grad.sparse_dim() == 1


def _dense_gradient(param: Any) -> Tensor:
    grad: Any = torch.zeros_like(param) if param.grad is None else param.grad
    if is_dtensor(grad):  # partial sums on one replica would meet zeros on another
        grad = grad.redistribute(placements=param.placements)
    param.grad = grad.to_dense() if grad.is_sparse else grad
    return local(param.grad)


def _flattened(tensors: list[Tensor]) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Buckets of one kind of tensor, each with a flat copy, so that one collective serves many."""
    buckets: defaultdict[Any, list[Tensor]] = defaultdict(list)
    sizes: Counter[Any] = Counter()
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        sizes[kind] += tensor.nbytes
        buckets[kind, sizes[kind] // _BUCKET_BYTES].append(tensor)
    for bucket in buckets.values():
        yield bucket, torch.cat([tensor.reshape(-1) for tensor in bucket])


def _unflatten(flat: Tensor, bucket: list[Tensor]) -> None:
    parts = torch.split(flat, [tensor.numel() for tensor in bucket])
    torch._foreach_copy_(bucket, [p.view_as(t) for p, t in zip(parts, bucket, strict=True)])
