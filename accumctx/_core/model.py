"""What `accumulate` was given as `model`: its parameters, its norm layers and its replicas."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._distributed.discovery import find_replicas
from .._distributed.peers import Peers
from .._distributed.replicas import Replicas
from .._guesses.precision import passes_through_fp16
from .._norms import may_keep_statistics
from .._torch import is_dtensor

Part = nn.Module | Tensor


class Model:
    """The modules and tensors that one block trains, as they were when its window began."""

    def __init__(self, parts: list[Part], peers: Peers) -> None:
        self.roots = [part for part in parts if isinstance(part, nn.Module)]
        self.held: dict[int, Tensor] = {}  # the parameters of `parts`, by id
        self.adopted: dict[int, Tensor] = {}  # trained by the loss, but not among those
        self.lasting: set[int] = set()  # adopted parameters that have outlived a window
        self.params: list[Tensor] = []  # held or adopted
        self.norms: list[Any] = []  # the layers that may keep running statistics
        self.replicas = Replicas((), peers.named_metrics)
        self._loose = {id(part): part for part in parts if isinstance(part, Tensor)}
        self._peers = peers
        self.modules: list[nn.Module] = []
        self._is_new = True
        self._renormed_embeddings: list[Any] = []
        self._graph_uses_fp16: bool | None = None
        self.refresh()

    def refresh(self) -> None:
        """Look again, once a window: heads get replaced, and layers added or tied."""
        modules, self.held = survey(self.roots)
        self.held.update(self._loose)
        changed = self._is_new or modules != self.modules
        if changed or self.replicas.adapters:
            params = list(self.held.values())
            self.replicas = find_replicas(modules, params, self._peers, self.replicas, changed)
            self.held = self.replicas.without_stand_ins(self.held)
        if changed:
            self.modules, self._is_new = modules, False
            self.norms = [module for module in modules if may_keep_statistics(module)]
            tables = [m for m in modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
            self._renormed_embeddings = [table for table in tables if table.max_norm is not None]
        if self.adopted:
            self._keep_only_living_outsiders()
        self._list_params()

    def _keep_only_living_outsiders(self) -> None:
        """A loop may make an `nn.Parameter` for each batch, as an adversarial one does."""
        living = weakref.WeakValueDictionary(self.adopted)
        self.adopted, self.params = {}, []
        self.adopted = dict(living)
        self.lasting = {key for key, tensor in living.items() if isinstance(tensor, nn.Parameter)}

    def _list_params(self) -> None:
        self.params = list((self.held | self.adopted if self.adopted else self.held).values())

    def adopt(self, outsider: Tensor) -> None:
        """Scale and clear it with the model's own, so that leaving it out does no harm."""
        self.adopted[id(outsider)] = outsider
        self.params.append(outsider)

    def disown(self, keys: Iterable[int]) -> None:
        """Another model has turned out to hold these."""
        for key in self.adopted.keys() & keys:
            del self.adopted[key]
        self._list_params()

    def has_any(self, keys: set[int]) -> bool:
        """Whether it holds, or has adopted, a tensor with one of these ids."""
        return not (keys.isdisjoint(self.held) and keys.isdisjoint(self.adopted))

    # Gradients

    def holders(self) -> list[Tensor]:
        """Every tensor whose `.grad` may hold part of a window."""
        if not self.replicas.adapters:
            return self.params
        return [*self.params, *self.replicas.stand_ins().values()]

    def grads(self) -> list[Tensor]:
        grads = [grad for param in self.holders() if (grad := param.grad) is not None]
        return grads + self.replicas.hidden_sums()

    def drop_grads(self) -> None:
        for param in self.holders():
            if param.grad is not None:  # reading is cheaper than writing
                param.grad = None
        if self.replicas.adapters:
            self.replicas.drop_hidden_sums()

    # What it is made of

    def is_rewritten_by_forward(self, param: Tensor) -> bool:
        """Whether a forward itself writes to `param`, as in an embedding with `max_norm`."""
        return any(table.weight is param for table in self._renormed_embeddings)

    def trains_dtype(self, *dtypes: torch.dtype) -> bool:
        return any(param.dtype in dtypes and param.requires_grad for param in self.params)

    def has_dtensors(self) -> bool:
        return any(map(is_dtensor, self.params))

    def computes_in_fp16(self, loss: Tensor) -> bool:
        if self._graph_uses_fp16 is None:
            self._graph_uses_fp16 = passes_through_fp16(loss)
        return self._graph_uses_fp16 or self.trains_dtype(torch.float16)

    def statistics(self) -> list[Tensor]:
        """The running statistics that a forward would now move."""
        buffers = [b for norm in self.norms if norm.training for b in norm.buffers(recurse=False)]
        return [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)]

    def name(self, param: Tensor) -> str:
        """What a message calls one of the model's parameters."""
        for root in self.roots:
            for name, found in root.named_parameters():
                if found is param:
                    return name
        return describe(param)


def describe(param: Tensor) -> str:
    return f"a parameter of shape {tuple(param.shape)}"


def survey(roots: list[nn.Module]) -> tuple[list[nn.Module], dict[int, Tensor]]:
    """`modules()`, and `parameters()` by id, in one walk that builds no names."""
    modules: list[nn.Module] = []
    params: dict[int, Tensor] = {}
    seen = set()
    stack: list[Any] = roots[::-1]
    while stack:
        module = stack.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        modules.append(module)
        for param in module._parameters.values():
            if param is not None:
                params[id(param)] = param
        if module._modules:
            stack.extend(reversed(module._modules.values()))
    return modules, params
