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
from ._parallel import Sharded, Unwrapped, Wrapper, find_wrappers, is_dtensor, refuse_unknown
from ._ranks import Ranks, world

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
            if not wrappers and group is None and any(map(is_dtensor, self.held.values())):
                raise AccumulationError(
                    "The model is tensor parallel, and does not reveal which ranks see different "
                    'data. Name them: wrap(loader, group=mesh["dp"].get_group()), with a "dp" '
                    "dimension of size 1 if every rank sees the same data."
                )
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

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Let a backward make its collectives, but add nothing, not even a NaN, to `.grad`."""
        with ExitStack() as hooks:
            for wrapper in self.wrappers:
                hook = _no_gradient if wrapper.tolerates_unused else _zero_gradient
                for leaf in wrapper.leaves():
                    if leaf.requires_grad:
                        node = get_gradient_edge(leaf).node
                        hooks.callback(node.register_prehook(hook).remove)
            yield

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
    leaves: list[Tensor] = []
    stack, seen = [loss.grad_fn], set()
    while stack:
        node: Any = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if edges := node.next_functions:
            for edge, _ in edges:
                stack.append(edge)
        elif (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
    return leaves


def params_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


def describe(param: Tensor) -> str:
    return f"a parameter of shape {tuple(param.shape)}"


def _no_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    # Zeros would mark the parameter as used, and weight decay would then move it.
    return tuple(torch.zeros_like(g) if g is not None and g.is_sparse else None for g in grads)


def _zero_gradient(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)
