"""One model's copies on the ranks: when they sync, and what they add up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from .._errors import AccumulationError
from .adapter import Adapter
from .named import NamedMetrics
from .ranks import Occasion
from .totals import Totals, WindowEnd, gather_ends, totals_of


class Replicas:
    """All of a model's adapters as one. A plain model has none, and then this does nothing."""

    def __init__(self, adapters: Sequence[Adapter], metrics: NamedMetrics) -> None:
        self._metrics = metrics
        self.adapters = adapters
        self.size = adapters[0].ranks.size if adapters else 1
        self.ranks = adapters[0].ranks if self.size > 1 else None

    def set_sync(self, closing: bool, every_batch: bool | None, undo: ExitStack) -> bool:
        """Set the switches for one batch, until `undo` closes. Returns whether any is on."""
        any_on = False
        for adapter in self.adapters:
            always = adapter.syncs_every_batch if every_batch is None else every_batch
            sync = closing or always or adapter.must_sync
            adapter.set_sync(sync, undo)
            any_on |= sync
        return any_on

    def hold_back(self, every_batch: bool | None, undo: ExitStack) -> bool:
        """Set them for a chunk that does not end its batch. Returns whether any is still on."""
        # Under FSDP all ranks have as many chunks, and reducing keeps the gradients sharded.
        held = [each for each in self.adapters if not each.is_sharded or every_batch is False]
        for adapter in held:
            adapter.hold_back(undo)
        return len(held) < len(self.adapters)

    def defer_reduction(self, undo: ExitStack) -> None:
        for adapter in self.adapters:
            adapter.defer_reduction(undo)

    def give_up(self, steps: int, place: int, model: int) -> None:
        """Make the other ranks raise where they wait for this one's totals."""
        if self.ranks is not None:
            with suppress(AccumulationError):  # this rank has a better one to raise
                gather_ends(self.ranks, WindowEnd(steps, place, model, gave_up=True))

    def is_sharded(self) -> bool:
        return any(adapter.is_sharded for adapter in self.adapters)

    def has_static_graph(self) -> bool:
        return any(adapter.has_static_graph for adapter in self.adapters)

    def total(self, own: Totals, steps: int, place: int, model: int) -> Totals:
        """The window's totals over all ranks. The numbers say which window, for them to compare."""
        ranks, metrics = self.ranks, own.metrics or {}
        if ranks is None:
            return own
        end = WindowEnd(
            steps,
            place,
            model,
            spoiled=own.spoiled,
            left_out=own.left_out,
            weighing=own.weighing,
            metrics_code=self._metrics.code(metrics),
            weight=own.weight,
            # Where the weights meet on the CPU, taking the loss there would wait for the forward.
            loss=own.loss if ranks.accelerator is None else 0.0,
        )
        ends = gather_ends(ranks, end)
        totals = totals_of(ends)
        if ranks.accelerator is not None:
            loss = torch.zeros((), dtype=torch.float64, device=ranks.accelerator)
            loss += own.loss.to(loss.device) if isinstance(own.loss, Tensor) else own.loss
            totals = totals._replace(loss=ranks.add_up(loss))
        if any(codes := [int(end.metrics_code) for end in ends]):
            totals = totals._replace(metrics=self._metrics.add_up(ranks, metrics, codes))
        return totals

    def largest(self, number: float, occasion: Occasion = Occasion.IN_MID_WINDOW) -> float:
        """The largest of the ranks' numbers."""
        if self.ranks is None:
            return number
        return max(self.ranks.gather_number(occasion, number))

    def backward(
        self,
        loss: Tensor,
        seed: Tensor | None,
        retain_graph: bool,
        inputs: tuple[Tensor, ...],
        params: list[Tensor],
    ) -> None:
        """A backward through the wrappers. With no `seed` it adds nothing to `params`."""
        for adapter in self.adapters:
            adapter.before_backward()
        if inputs:
            stand_ins = self.stand_ins()
            inputs = tuple(stand_ins.get(id(param), param) for param in inputs)
        if seed is not None:
            _torch.backward(loss, seed, retain_graph, inputs)
        else:
            with self._muted(params):  # the other ranks wait for this backward's collectives
                _torch.backward(loss, torch.ones_like(loss), retain_graph, inputs)
        for adapter in self.adapters:
            with ExitStack() as undo:
                if (stand_in := adapter.deferred_reduction(undo)) is not None:
                    undo.enter_context(self._muted(params))
                    _torch.backward(stand_in, torch.ones_like(stand_in), False, ())

    def after_backward(self, closing: bool) -> None:
        for adapter in self.adapters:
            adapter.after_backward(closing)

    @contextmanager
    def _muted(self, params: list[Tensor]) -> Iterator[None]:
        """Keep a backward from adding anything to `.grad`, even a NaN."""
        groups = [(adapter.leaves(), adapter.tolerates_unused) for adapter in self.adapters]
        groups.append((self.not_averaged(params), self.ranks is None))
        nodes = []  # a reentrant checkpoint has no graph yet to keep them, and their hooks, alive
        with ExitStack() as hooks:
            for leaves, may_be_unused in groups:
                hook = _no_gradient if may_be_unused else _zero_gradient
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
        return any(adapter.reduces_whole_sum for adapter in self.adapters)


def _no_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    # Zeros would mark the parameter as used, and weight decay would then move it.
    return tuple(torch.zeros_like(g) if g is not None and g.is_sparse else None for g in grads)


def _zero_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)
