"""What `accumulate` was given as `model`: its parameters, its norm layers and its replicas."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.jit import ScriptModule

from ._distributed import Replicas
from ._distributed.discovery import find_replicas
from ._distributed.peers import Peers
from ._distributed.ranks import Occasion
from ._sums import Seeds
from ._torch import BatchNorm, ById, RunningNorm, grad_of

Part = nn.Module | Tensor


@dataclass(slots=True)
class History:
    """What one model's earlier windows on a loader have shown."""

    generation: int = 0  # the run's, at its latest block
    global_step: int = 0  # likewise
    has_had_a_loss: bool = False
    has_closed: bool = False  # a window
    is_new: bool = True  # it has yet to finish a window that was split
    has_stepped: bool = False  # or has asked us to, in mid-window
    steps_are_reported: bool = False  # they are ours, or fire torch's hooks
    asked_for: Any = None  # the update of its latest `micro.step` or gate, on any batch
    step_arguments: Any = None  # that `micro.step` was given for it, which need no second check
    updates: tuple[Any, ...] = ()  # that alone ended its last window
    blind_divisor: float = 0.0  # for a window whose weight the host cannot see; 0 until chosen
    has_had_a_reading: bool = False  # of a loss in a window that is split
    scored_labels: set[int] = field(default_factory=set)  # of samples whose loss was unreadable
    # For the guards.
    edits_gradients: bool = True  # between the closing backward and our step, or may do
    adds_up_losses: bool = False  # a block has had several with a weight each, and not slices
    has_missed_a_step: bool = False  # since its last one
    gaps: int = 0  # steps in a row that each followed a missed one
    loops_scaler: GradScaler | None = None  # one that `accumulate` was not given
    # For chunks. These change the memory and time that a block takes, and none of its arithmetic.
    chunk_size_that_fits: int | None = None
    batches_since_failure: int = 0  # of an attempt of "auto"
    wait_to_grow: int = 0  # how many of those come before it tries larger chunks
    probed: set[object] = field(default_factory=set)  # the loss functions that have been cut
    batch_norms: Any = None  # all of the process's, as a teacher's may run on a chunk
    first_snapshot: int | None = None  # the global_step at which its buffers were first saved
    written_buffers: set[int] = field(default_factory=set)  # the large ones, by id


class Model:
    """The modules and tensors that one block trains, as they were when its window began."""

    def __init__(self, parts: list[Part], key: object, serial: int, peers: Peers) -> None:
        self.key = key
        self.serial = serial  # which of the loader's models this is; the same on every rank
        self.peers = peers
        self.roots = [part for part in parts if isinstance(part, nn.Module)]
        self._loose = {id(part): part for part in parts if isinstance(part, Tensor)}
        self.modules: list[nn.Module] = []
        self.held: ById = {}  # its parameters, by id
        self.params: list[Tensor] = []
        self.norms: list[Any] = []  # the layers that may keep running statistics
        self.replicas = Replicas()
        self.seeds = Seeds()
        self.refresh(is_first=True)
        self.history = History()
        # Gradients that the loop has made beforehand, as for a captured step, keep their memory.
        self.premade = {
            p: p.grad for p in self.params if type(p.grad) is Tensor and not p.grad.is_sparse
        }

    def refresh(self, *, is_first: bool = False) -> None:
        """Look again, once a window: heads get replaced, and layers added or tied."""
        modules, self.held = self._survey()
        changed = is_first or modules != self.modules
        if changed or self.replicas.adapters:
            params = list(self.held.values())
            self.replicas = find_replicas(modules, params, self.peers, self.replicas, changed)
            if self.replicas.fsdp:
                self.held = self.replicas.fsdp.without_stand_ins(self.held)
        if changed:
            self.modules = modules
            self.norms = [module for module in modules if may_keep_statistics(module)]
        self.params = list(self.held.values())

    def has_other_parameters(self) -> bool:
        """Whether they are no longer those of `refresh`."""
        now, fsdp = self._survey()[1], self.replicas.fsdp
        return (fsdp.without_stand_ins(now) if fsdp else now).keys() != self.held.keys()

    def holders(self) -> list[Tensor]:
        """Every tensor whose `.grad` may hold part of a window."""
        return self.params + self.replicas.fsdp.leaves() if self.replicas.fsdp else self.params

    def grads(self) -> list[Tensor]:
        grads = [grad for grad in map(grad_of, self.holders()) if grad is not None]
        return grads + self.replicas.fsdp.hidden_sums() if self.replicas.fsdp else grads

    def trained(self) -> list[Tensor]:
        return [p for p in self.params if p.requires_grad and not nn.parameter.is_lazy(p)]

    def drop_grads(self) -> None:
        for param in self.holders():
            if param.grad is not None:  # reading is cheaper than writing
                param.grad = None
        if self.replicas.fsdp:
            self.replicas.fsdp.drop_hidden_sums()

    def holds_any(self, params: ById) -> bool:
        return not self.held.keys().isdisjoint(params.keys())

    def devices(self) -> set[torch.device]:
        return {param.device for param in self.params}

    def meets_ranks_in_forward(self) -> bool:
        is_synced = any(isinstance(n, nn.SyncBatchNorm) and n.training for n in self.norms)
        return bool(self.replicas.fsdp or (is_synced and self.replicas.ranks))

    def chunks_of_all_ranks(self, own: int) -> int:
        """How many forwards this rank must make for its `own` chunks, so that none waits."""
        if not self.meets_ranks_in_forward():
            return own
        return int(self.replicas.largest(own, Occasion.COUNTING_CHUNKS))

    def statistics(self) -> list[Tensor]:
        """The running statistics that a forward would now move."""
        buffers = [b for norm in self.norms if norm.training for b in norm.buffers(recurse=False)]
        return [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)]

    def name(self, param: Tensor) -> str:
        """What a message calls a parameter."""
        for root in self.roots:
            for name, found in root.named_parameters():
                if found is param:
                    return name
        return f"a parameter of shape {tuple(param.shape)}"

    def _survey(self) -> tuple[list[nn.Module], ById]:
        """`modules()`, and `parameters()` by id, in one walk that builds no names."""
        modules: list[nn.Module] = []
        params: ById = {}
        seen = set()
        stack: list[Any] = self.roots[::-1]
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
        params.update(self._loose)
        return modules, params


def may_keep_statistics(layer: nn.Module) -> bool:
    """Whether `layer` is a BatchNorm or an InstanceNorm."""
    if isinstance(layer, ScriptModule):  # it has lost its class, but not its attributes or name
        return hasattr(layer, "running_mean") or "BatchNorm" in str(layer.original_name)
    return isinstance(layer, RunningNorm)


def batch_norms(model: nn.Module, *, across_ranks_only: bool = False) -> dict[str, nn.Module]:
    """The layers that normalise with the statistics of whatever batch they are given, by name."""
    return {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if uses_batch_statistics(layer)
        and not (across_ranks_only and isinstance(layer, nn.SyncBatchNorm))
    }


def uses_batch_statistics(layer: Any) -> bool:
    is_scripted = isinstance(layer, ScriptModule) and "BatchNorm" in str(layer.original_name)
    if not (is_scripted or isinstance(layer, BatchNorm)):
        return False
    return layer.training or getattr(layer, "running_mean", None) is None
