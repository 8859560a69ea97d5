"""Averaging gradients for `wrap(group=)`, where there is neither DDP nor FSDP to do it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._torch import is_dtensor, local
from .ranks import Ranks

_BUCKET_BYTES = 25 << 20  # as DDP's


def copy_from_first_rank(ranks: Ranks, tensors: list[Tensor]) -> None:
    """Give all replicas the same values, as DDP does."""
    # Through `.data`, as a GAN's first graph holds the generator before its block begins.
    parts = [local(tensor.data) for tensor in tensors if not is_lazy(tensor)]
    for bucket, own in _flattened([part for part in parts if part.layout is torch.strided]):
        firsts = own.clone()
        dist.broadcast(firsts.view(torch.uint8), ranks.members[0], ranks.groups[0])
        if not torch.equal(own, firsts):  # equal ones may be in a read-only file
            _unflatten(firsts, bucket)


class GroupAdapter:
    tolerates_unused = True

    def __init__(self, params: list[Tensor], ranks: Ranks) -> None:
        self.params = params
        self.ranks = ranks
        self.has_lazy_layers = any(map(is_lazy, params))  # the ranks have yet to share their values

    def average(self) -> None:
        """After the closing backward."""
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
