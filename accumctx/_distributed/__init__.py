"""Several ranks. On one process everything here does nothing.

`ranks` is the collective, and `peers` is what a loader agrees with the other ranks. This file is
what a model does with them. `ddp`, `fsdp` and `group` each follow one way of averaging gradients.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from .ddp import DDPAdapter
from .fsdp import FSDPAdapter
from .group import GroupAdapter
from .ranks import Occasion

Filter = Callable[[Tensor], Tensor | None]


class Replicas:
    """One model's copies on the ranks: when they sync, and how a backward goes through them."""

    def __init__(
        self,
        ddps: Sequence[DDPAdapter] = (),
        fsdp: FSDPAdapter | None = None,
        group: GroupAdapter | None = None,
    ) -> None:
        self.ddps, self.fsdp, self.group = ddps, fsdp, group
        self.adapters = [each for each in (*ddps, fsdp, group) if each]  # none for a plain model
        self.size = self.adapters[0].ranks.size if self.adapters else 1
        self.ranks = self.adapters[0].ranks if self.size > 1 else None
        self.fault: str | None = None  # if the latest backward has averaged less than it had to

    def start_block(
        self, closing: bool, every_batch: bool | None, is_retry: bool, undo: ExitStack
    ) -> None:
        """Set the switches for one batch, until `undo` closes."""
        for ddp in self.ddps:
            ddp.start_block(closing or bool(every_batch), is_retry, undo)
        if self.fsdp:
            self.fsdp.set_sync(closing or every_batch is not False, undo)

    def hold_back(self, every_batch: bool | None, undo: ExitStack) -> None:
        """Set them for a chunk that does not end its batch."""
        for ddp in self.ddps:
            ddp.hold_back(undo)
        # Under FSDP all ranks have as many chunks, and reducing keeps the gradients sharded.
        if self.fsdp and every_batch is False:
            self.fsdp.set_sync(False, undo)

    def largest(self, number: float, occasion: Occasion = Occasion.IN_MID_WINDOW) -> float:
        """The largest of the ranks' numbers."""
        if self.ranks is None:
            return number
        return max(self.ranks.gather_number(occasion, number))

    def backward(
        self,
        backward: _torch.Backward,
        loss: Tensor,
        seed: Tensor | None,
        retain_graph: bool,
        inputs: tuple[Tensor, ...],
        params: list[Tensor],
        closing: bool,
    ) -> None:
        """A backward through the wrappers. With no `seed` its own loss adds nothing."""
        for ddp in self.ddps:
            ddp.before_backward(closing)
        if inputs and self.fsdp:
            stand_ins = self.fsdp.stand_ins()
            inputs = tuple(stand_ins.get(id(param), param) for param in inputs)
        if seed is not None:
            backward(loss, seed, retain_graph, inputs)
        else:
            # The other ranks wait for this backward's collectives, and their losses may reach
            # this rank's parameters through one in the forward, such as SyncBatchNorm's.
            with self._filtered(params, _without_nans, _without_zeros):
                backward(loss, torch.zeros_like(loss), retain_graph, inputs)
        for ddp in self.ddps:
            with ExitStack() as undo:
                if (stand_in := ddp.deferred_reduction(undo)) is not None:
                    undo.enter_context(self._filtered(params, torch.zeros_like, _nothing))
                    _torch.backward(stand_in, torch.ones_like(stand_in), False, ())

    def last_backward(
        self, loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]
    ) -> None:
        """That of a batch's last chunk. Where it can, a deferred reduction overlaps with it."""
        for ddp in () if inputs else self.ddps:
            ddp.reduce_during(loss)
        _torch.backward(loss, seed, retain_graph, inputs)

    def after_backward(self, closing: bool) -> None:
        faults = [each.after_backward(closing) for each in (*self.ddps, self.fsdp) if each]
        self.fault = next(filter(None, faults), None)
        if closing and self.group:
            self.group.average()

    @contextmanager
    def _filtered(
        self, params: list[Tensor], if_needed: Filter, if_optional: Filter
    ) -> Iterator[None]:
        """Pass each gradient through a filter, by whether its wrapper needs one on every rank."""
        groups = [(a.params, a.tolerates_unused) for a in (*self.ddps, self.group) if a]
        groups.append((self.fsdp.leaves() if self.fsdp else [], False))
        groups.append((self.not_averaged(params), self.ranks is None))
        nodes = []  # a reentrant checkpoint has no graph yet to keep them, and their hooks, alive
        with ExitStack() as hooks:
            for leaves, may_be_unused in groups:
                hook = functools.partial(_apply, if_optional if may_be_unused else if_needed)
                for leaf in leaves:
                    if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                        nodes.append(get_gradient_edge(leaf).node)
                        hooks.callback(nodes[-1].register_prehook(hook).remove)
            yield

    def not_averaged(self, params: list[Tensor]) -> list[Tensor]:
        """Those of `params` that no wrapper holds."""
        covered = {id(param) for adapter in self.adapters for param in adapter.params}
        return [param for param in params if id(param) not in covered]


def _apply(filter_: Filter, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else filter_(grad) for grad in grads)


def _without_nans(grad: Tensor) -> Tensor:
    """A loss that is skipped may be NaN, which a seed of 0 does not cure."""
    return (grad.coalesce() if grad.is_sparse else grad).nan_to_num(0, 0, 0)


def _without_zeros(grad: Tensor) -> Tensor | None:
    grad = _without_nans(grad)
    return grad if _torch.has_values(grad) else _nothing(grad)


def _nothing(grad: Tensor) -> Tensor | None:
    # Zeros would mark the parameter as used, and weight decay would then move it.
    return torch.zeros_like(grad) if grad.is_sparse else None
