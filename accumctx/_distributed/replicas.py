"""One model's copies on the ranks: when they sync, and how a backward goes through them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from . import Adapter
from .ranks import Occasion

Filter = Callable[[Tensor], Tensor | None]


class Replicas:
    """All of a model's adapters as one. A plain model has none, and then this does nothing."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.size = adapters[0].ranks.size if adapters else 1
        self.ranks = adapters[0].ranks if self.size > 1 else None

    def start_block(
        self, closing: bool, every_batch: bool | None, is_retry: bool, undo: ExitStack
    ) -> None:
        """Set the switches for one batch, until `undo` closes."""
        for adapter in self.adapters:
            always = adapter.is_sharded if every_batch is None else every_batch
            adapter.share_buffers(is_retry=is_retry)
            adapter.set_sync(closing or always or adapter.must_sync, undo)

    def hold_back(self, every_batch: bool | None, undo: ExitStack) -> None:
        """Set them for a chunk that does not end its batch."""
        for adapter in self.adapters:
            # Under FSDP all ranks have as many chunks, and reducing keeps the gradients sharded.
            if not adapter.is_sharded or every_batch is False:
                adapter.hold_back(undo)

    def defer_reduction(self, undo: ExitStack) -> None:
        for adapter in self.adapters:
            adapter.defer_reduction(undo)

    def is_sharded(self) -> bool:
        return any(adapter.is_sharded for adapter in self.adapters)

    def has_static_graph(self) -> bool:
        return any(adapter.has_static_graph for adapter in self.adapters)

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
        for adapter in self.adapters:
            adapter.before_backward(closing)
        if inputs:
            stand_ins = self.stand_ins()
            inputs = tuple(stand_ins.get(id(param), param) for param in inputs)
        if seed is not None:
            backward(loss, seed, retain_graph, inputs)
        else:
            # The other ranks wait for this backward's collectives, and their losses may reach
            # this rank's parameters through one in the forward, such as SyncBatchNorm's.
            with self._filtered(params, _without_nans, _without_zeros):
                backward(loss, torch.zeros_like(loss), retain_graph, inputs)
        for adapter in self.adapters:
            with ExitStack() as undo:
                if (stand_in := adapter.deferred_reduction(undo)) is not None:
                    undo.enter_context(self._filtered(params, torch.zeros_like, _nothing))
                    _torch.backward(stand_in, torch.ones_like(stand_in), False, ())

    def last_backward(
        self, loss: Tensor, seed: Tensor, retain_graph: bool, inputs: tuple[Tensor, ...]
    ) -> None:
        """That of a batch's last chunk. Where it can, a deferred reduction overlaps with it."""
        for adapter in () if inputs else self.adapters:
            adapter.reduce_during(loss)
        _torch.backward(loss, seed, retain_graph, inputs)

    def check_trunk(self, loss: Tensor, trunk: Iterable[Tensor]) -> None:
        for adapter in self.adapters:
            adapter.check_trunk(loss, trunk)

    def after_backward(self, closing: bool) -> None:
        for adapter in self.adapters:
            adapter.after_backward(closing)

    @contextmanager
    def _filtered(
        self, params: list[Tensor], if_needed: Filter, if_optional: Filter
    ) -> Iterator[None]:
        """Pass each gradient through a filter, by whether its wrapper needs one on every rank."""
        groups = [(adapter.leaves(), adapter.tolerates_unused) for adapter in self.adapters]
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

    def stand_ins(self) -> dict[int, Tensor]:
        """What a backward reaches in place of a parameter, by that parameter's id."""
        return {key: leaf for each in self.adapters for key, leaf in each.stand_ins().items()}

    def without_stand_ins(self, params: dict[int, Tensor]) -> dict[int, Tensor]:
        """The real parameters. After a forward with no backward, FSDP leaves stand-ins in place."""
        stand_ins = {id(leaf) for leaf in self.stand_ins().values()}
        if not stand_ins:
            return params
        real = {key: param for key, param in params.items() if key not in stand_ins}
        return real | {id(param): param for each in self.adapters for param in each.params}

    def hidden_sums(self) -> list[Tensor]:
        return [total for adapter in self.adapters for total in adapter.hidden_sums()]

    def drop_hidden_sums(self) -> None:
        for adapter in self.adapters:
            adapter.drop_hidden_sums()

    def reduces_whole_sum(self) -> bool:
        """Whether some wrapper averages all that is in `.grad`, and nothing else."""
        return any(not adapter.is_sharded for adapter in self.adapters)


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
