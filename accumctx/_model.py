"""What `accumulate` was given as `model`: its parameters, its norm layers and its ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from . import _private
from ._errors import AccumulationError
from ._parallel import Sharded, Unwrapped, Wrapper, find_wrappers, refuse_parts, refuse_unknown
from ._ranks import Ranks
from ._world import world

Part = nn.Module | Tensor
HALVES = (torch.float16, torch.bfloat16)


def as_parts(model: Any) -> list[Part]:
    if isinstance(model, (nn.Module, Tensor)):
        return [model]
    parts = list(model) if isinstance(model, Iterable) else []
    if not parts or not all(isinstance(part, (nn.Module, Tensor)) for part in parts):
        raise TypeError(
            f"model must be a module, or a sequence of modules and parameters, got {model!r}."
        )
    return parts


class Model:
    def __init__(self, parts: list[Part], group: Ranks | None, alone: bool) -> None:
        self.parts = parts
        self.roots = [part for part in parts if isinstance(part, nn.Module)]
        self.strays: dict[int, Tensor] = {}  # reached by the loss, but not among `parts`
        self.wrappers: list[Wrapper] = []
        self.ranks: Ranks | None = None
        self._group = group
        self._alone = alone
        self._modules: list[nn.Module] | None = None
        self.norms: list[Any] = []
        self._renorming: list[Any] = []
        self._fp16: bool | None = None

    def refresh(self) -> None:
        """Look again, once a window: heads get replaced, and layers added or tied."""
        modules, self.held = _private.survey(self.roots)
        if len(self.roots) < len(self.parts):
            self.held.update((id(p), p) for p in self.parts if isinstance(p, Tensor))
        if modules != self._modules or self.wrappers:
            self._find_ranks(modules)
        if modules != self._modules:
            self.norms = [m for m in modules if isinstance(m, _private.RunningNorm)]
            embeddings = [m for m in modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
            self._renorming = [m for m in embeddings if m.max_norm is not None]
            self._modules = modules
        self.params = list(({**self.held, **self.strays} if self.strays else self.held).values())

    def _find_ranks(self, modules: list[nn.Module]) -> None:
        if self._alone or not (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        ):
            return
        wrappers = find_wrappers(modules, self.wrappers)
        for wrapper in wrappers:
            if isinstance(wrapper, Sharded):
                # After a forward with no backward, modules hold the unsharded stand-ins.
                for leaf in wrapper.leaves():
                    self.held.pop(id(leaf), None)
                self.held.update((id(param), param) for param in wrapper.params)
        group = self._group
        if modules != self._modules and world()[1] > 1:
            refuse_unknown(modules, wrappers, group is not None)
            if not wrappers:
                refuse_parts(list(self.held.values()), group)
            if group is not None and self.held:
                group.prefer(next(iter(self.held.values())).device)
        if not wrappers and group is not None and group.size > 1:
            wrappers = [Unwrapped(list(self.held.values()), group)]
        spans = {tuple(r.members) for r in [group, *(w.ranks for w in wrappers)] if r is not None}
        if len(spans) > 1:
            raise AccumulationError(
                f"The model's wrappers and wrap(group=) name different ranks: {sorted(spans)}. No "
                "one total weight fits them all. Use the same data-parallel group throughout."
            )
        self.wrappers = wrappers
        self.ranks = wrappers[0].ranks if wrappers and wrappers[0].ranks.size > 1 else None

    def adopt(self, stray: Tensor) -> None:
        """Scale and clear it with the model's own, so that forgetting it does no harm."""
        if id(stray) not in self.strays:
            self.strays[id(stray)] = stray
            self.params.append(stray)

    def disown(self, keys: Iterable[int]) -> None:
        """Another model has turned out to hold these."""
        if [self.strays.pop(key) for key in keys if key in self.strays]:
            self.params = list({**self.held, **self.strays}.values())

    def holders(self) -> list[Tensor]:
        """Every tensor whose `.grad` may hold part of a window."""
        if not self.wrappers:
            return self.params
        return self.params + [p for unit in self._units() for p in unit.unsharded()]

    def grads(self) -> list[Tensor]:
        grads = [grad for param in self.holders() if (grad := param.grad) is not None]
        return grads + [total for unit in self._units() for total in unit.upcast_sums()]

    def drop_grads(self) -> None:
        for param in self.holders():
            param.grad = None
        for unit in self._units():
            unit.drop_upcast_sums()

    def _units(self) -> list[_private.FSDPUnit]:
        return [unit for wrapper in self.wrappers for unit in wrapper.units()]

    def renorms(self, param: Tensor) -> bool:
        """Whether a forward itself rewrites `param`, as in an embedding with `max_norm`."""
        return any(layer.weight is param for layer in self._renorming)

    def has_dtype(self, *dtypes: torch.dtype) -> bool:
        return any(param.dtype in dtypes and param.requires_grad for param in self.params)

    def computes_in_fp16(self, loss: Tensor) -> bool:
        """Judged by the first loss, which shows autocast and FSDP's casts too."""
        if self._fp16 is None:
            dtypes = (dtype for node in _nodes_of(loss) for dtype in _private.dtypes_into(node))
            self._fp16 = torch.float16 in dtypes
        return self._fp16 or self.has_dtype(torch.float16)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Let a backward make its collectives, but add nothing, not even a NaN, to `.grad`."""
        groups = [(wrapper.leaves(), wrapper.tolerates_unused) for wrapper in self.wrappers]
        groups.append((self.not_averaged(), self.ranks is None))
        nodes = []  # a reentrant checkpoint has no graph yet to keep them, and their hooks, alive
        with ExitStack() as hooks:
            for leaves, may_be_unused in groups:
                hook = _no_gradient if may_be_unused else _zero_gradient
                for leaf in leaves:
                    if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                        nodes.append(get_gradient_edge(leaf).node)
                        hooks.callback(nodes[-1].register_prehook(hook).remove)
            yield

    def not_averaged(self) -> list[Tensor]:
        """The parameters that no wrapper holds."""
        covered = {id(param) for wrapper in self.wrappers for param in wrapper.params}
        return [param for param in self.params if id(param) not in covered]

    def in_graph(self, params: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """What a backward reaches in place of `params`: under FSDP, their unsharded stand-ins."""
        stand_ins = {key: leaf for unit in self._units() for key, leaf in unit.stand_ins().items()}
        return tuple(stand_ins.get(id(param), param) for param in params)

    def statistics(self) -> list[Tensor]:
        """The running statistics that a forward would now move."""
        # `.data`, as putting values back must not invalidate a graph that saved these tensors.
        return [
            buffer.data
            for norm in self.norms
            if norm.training
            for buffer in norm.buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def name(self, target: Part) -> str:
        """What a message calls one of the model's layers or parameters."""
        for root in self.roots:
            for name, found in (*root.named_modules(), *root.named_parameters()):
                if found is target:
                    return name or type(root).__name__
        return describe(target) if isinstance(target, Tensor) else type(target).__name__


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The leaf tensors that a loss reaches, bar those inside reentrant checkpoints."""
    return [node.variable for node in _nodes_of(loss) if type(node).__name__ == "AccumulateGrad"]


def _nodes_of(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:  # which grows
        for edge, _ in node.next_functions:
            if edge not in seen:
                seen.add(edge)
                nodes.append(edge)
    return nodes


def params_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


def params_by_id(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    return {id(param): param for param in params_of(optimizers)}


def describe(param: Tensor) -> str:
    return f"a parameter of shape {tuple(param.shape)}"


def _no_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    # Zeros would mark the parameter as used, and weight decay would then move it.
    return tuple(torch.zeros_like(g) if g is not None and g.is_sparse else None for g in grads)


def _zero_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)
