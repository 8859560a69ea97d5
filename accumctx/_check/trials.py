"""The experiments behind `check`: gradients of one set of samples, with suspects taken out.

They rest on torch's private dispatch modes and pytrees.
"""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from .. import _randomness
from .._arguments import as_weight
from .._block import accumulate
from .._buffers import SavedValues, writable
from .._errors import AccumulationWarning
from .._loader import wrap
from .._norms import batch_norms
from .._torch import BatchNorm, leaves_of

Base = frozenset[Tensor]  # the parameters that must not be copied on their device
_DRAWS = ("rand", "normal", "uniform", "exponential")  # how those operators' names begin


class Outcome(NamedTuple):
    """What one batch gives in plain PyTorch."""

    gradient: Tensor  # of all trained parameters, flat and in float64
    loss: float


class Observation(NamedTuple):
    """What was seen in one forward of the big batch."""

    dtypes: set[torch.dtype]
    random_layers: list[str]
    batch_norms: dict[str, nn.Module]  # those that used the batch's own statistics, by name


@dataclass(frozen=True)
class Trial:
    """A model, its loss and its samples, under one set of conditions."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    micro_batches: list[list[Any]]  # the samples of each
    collate_fn: Callable[[list[Any]], Any]
    base: Base = frozenset()
    seed: int = 0
    pin_randomness: bool = False  # this also resets buffers between micro-batches
    freeze_norms: bool = False  # BatchNorm acts as in eval() mode
    double_inputs: bool = False  # batches are cast to float64, and so is the base at each use
    sum_dtype: torch.dtype | None = None
    counts_samples: bool = False  # for a loss that `backward` refuses to weigh

    def whole(self, samples: list[Any] | None = None, *, scale: float = 1.0) -> Outcome:
        """Run `samples`, or else all of them, as one batch in plain PyTorch.

        The backward runs at `scale` times its size, which changes only how it rounds.
        """
        with self._conditions() as (compute, _):
            loss = compute(self.samples if samples is None else samples)[0]
            (loss * scale).backward()  # type: ignore[no-untyped-call]
            return Outcome(self._gradient() / scale, float(loss.detach()))

    def split(self) -> Tensor:
        """The gradient through accumctx."""
        return self._accumulate()[0]

    def weights(self) -> list[float]:
        """The weight that each micro-batch is given."""
        return self._accumulate()[1]

    def _accumulate(self) -> tuple[Tensor, list[float]]:
        loader, weights = wrap(self.micro_batches, len(self.micro_batches)), []
        run = loader._run
        run.peers.ignores_other_processes = True

        def collate(samples: list[Any]) -> Any:
            batch = self.collate_fn(samples)
            assert run.training is not None
            assert run.training.turn is not None
            run.training.turn.samples = len(samples)  # as if the loader had yielded this batch
            run.advice.keep_labels(run.training.turn, batch)
            return batch

        with replace(self, collate_fn=collate)._conditions() as (compute, _):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", AccumulationWarning)
                for samples in loader:
                    with accumulate(self.model, loader, sum_dtype=self.sum_dtype) as micro:
                        loss, weight = compute(samples)
                        is_counted = weight is None and self.counts_samples
                        micro.backward(loss, len(samples) if is_counted else weight)
                        weights.append(float(micro._weight or 0))
            return self._gradient(), weights

    def observe(self) -> Observation:
        """Watch a forward of the big batch."""
        with self._conditions(observe=True) as (compute, observer), ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    observer.follow(module, name or type(module).__name__, hooks)
            compute(self.samples)
            return Observation(observer.dtypes, [*observer.random_layers], batch_norms(self.model))

    @property
    def samples(self) -> list[Any]:
        return [sample for samples in self.micro_batches for sample in samples]

    @property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in (*self.model.parameters(), *self.model.buffers())}

    def _gradient(self) -> Tensor:
        trained = [param for param in self.model.parameters() if param.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        grads = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in grads]
        return torch.cat([grad.flatten().cpu().double() for grad in grads])

    @contextmanager
    def _conditions(
        self, *, observe: bool = False
    ) -> Iterator[tuple[Callable[[list[Any]], tuple[Tensor, float | None]], Observer]]:
        """Set the conditions up, and afterwards put back everything that a run can change."""
        observer, devices = Observer(self.pin_randomness), self.devices
        with ExitStack() as undo:
            undo.enter_context(_randomness.forked(devices))
            undo.enter_context(torch.enable_grad())
            if self.freeze_norms:
                _freeze_norms(self.model, undo)
            reset_model = _remember(self.model, self.base)
            undo.callback(reset_model)
            borrowed: set[Tensor] = set()

            def borrow(params: Any) -> None:
                """Clear these gradients, and give the caller's back afterwards."""
                for param in set(params) - borrowed:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
                    borrowed.add(param)

            def compute(samples: list[Any]) -> tuple[Tensor, float | None]:
                if self.pin_randomness:
                    _randomness.seed(self.seed, devices)
                    reset_model()
                batch = self.collate_fn(list(samples))
                if self.double_inputs:
                    batch = batch_in_float64(batch)
                loss, weight = _unpack(self.loss_fn(self.model, batch))
                borrow(leaves_of(loss))  # the loss may have parameters of its own
                return loss, weight

            borrow(self.model.parameters())
            _randomness.seed(self.seed, devices)
            if self.pin_randomness or observe:  # in backward too, where checkpoints draw again
                undo.enter_context(observer)
            if self.double_inputs and self.base:
                undo.enter_context(WideBase(self.base))
            yield compute, observer


def _unpack(result: Any) -> tuple[Tensor, float | None]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise TypeError(
            f"loss_fn must return a scalar that requires grad, or (loss, weight), got {loss!r}."
        )
    return loss, None if weight is None else as_weight(weight)


def _freeze_norms(model: nn.Module, undo: ExitStack) -> None:
    for layer in batch_norms(model).values():
        if isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
    for norm in model.modules():
        if isinstance(norm, BatchNorm):
            # In a hook, as loss_fn may call train().
            hook = norm.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
            undo.callback(hook.remove)
            if norm.running_mean is None:  # it would use the batch's statistics in eval mode too
                like = next(model.parameters())
                for name, value in (("running_mean", 0.0), ("running_var", 1.0)):
                    undo.callback(setattr, norm, name, None)
                    setattr(norm, name, like.new_full((norm.num_features,), value))


# Putting the model back as it was


def _remember(model: nn.Module, base: Base) -> Callable[[], None]:
    """Returns a function that undoes whatever forwards have changed since this call.

    That covers parameters, buffers, and attributes such as the mode or a cached table's length.
    The values of `base` are left out.
    """
    modes = [(module, module.training) for module in model.modules()]
    # A module registers its buffers and layers in dicts among its attributes.
    registries = [
        (registry, registry.copy())
        for module in model.modules()
        for registry in (vars(module), *vars(module).values())
        if type(registry) in (dict, OrderedDict, set)
    ]
    tensors = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        )
    ]
    values = SavedValues(
        tensor for _, _, tensor in tensors if tensor.layout is torch.strided and tensor not in base
    )

    def reset() -> None:
        for registry, saved in registries:
            registry.clear()
            registry.update(saved)
        for module, training in modes:
            module.training = training  # a scripted module keeps it elsewhere
        for module, name, tensor in tensors:
            setattr(module, name, tensor)
        values.restore()

    return reset


@contextmanager
def frozen_base(model: nn.Module, run: Callable[[Base], object]) -> Iterator[Base]:
    """Gives the frozen parameters on accelerators that one `run` leaves unchanged.

    They may fill their device, as under LoRA, so their one copy is on the host, and they are put
    back only on leaving. Frozen ones that a forward does change, such as a teacher's moving
    average, are left to `_remember`.
    """
    copies = {
        param: writable(param.data).cpu()
        for param in model.parameters()
        if param.layout is torch.strided
        and not (param.requires_grad or param.is_cpu or param.is_meta)
    }

    def put_back() -> set[Tensor]:
        changed: set[Tensor] = set()
        for param, values in copies.items():
            if not torch.equal(writable(param.data).cpu(), values):
                writable(param.data).copy_(values)
                changed.add(param)
        return changed

    try:
        if copies:
            run(frozenset(copies))
        yield frozenset(copies) - put_back()
    finally:
        put_back()


# Watching the operators that a loss runs


class Observer(TorchDispatchMode):
    """Notes the dtypes and the random operators of a run. With `pin`, draws are made constant."""

    def __init__(self, pin: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        self.random_layers: dict[str, None] = {}  # a set that keeps its order
        self._pin = pin
        self._running = ["loss_fn"]  # the names of the layers that are running, innermost last

    def follow(self, layer: nn.Module, name: str, hooks: ExitStack) -> None:
        """Put the draws that `layer` makes down to `name`, until `hooks` closes."""

        def enter(*_: Any) -> None:
            self._running.append(name)

        def leave(*_: Any) -> None:
            self._running.pop()

        hooks.callback(layer.register_forward_pre_hook(enter).remove)
        hooks.callback(layer.register_forward_hook(leave).remove)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op.__name__
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        # A fused dropout, attention or RNN kernel is tagged as random even at a rate of 0. Its
        # backward may not be tagged at all, though it takes the rate and makes the mask again.
        rate, names = _dropout_argument(name), argument_names(op)
        if rate in names:
            named = dict(zip(names, args, strict=False)) | kwargs
            is_random = bool(named.get(rate))
            if is_random and self._pin:
                args, kwargs = (), named | {rate: 0.0}
        result = op(*args, **kwargs)
        if is_random:
            self.random_layers[self._running[-1]] = None
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if is_random and self._pin:
                return _pinned(name, result)
        return result


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _dropout_argument(op_name: str) -> str:
    """What this operator calls its dropout rate, if it has one."""
    if "attention" in op_name:
        return "dropout_p"
    return "p" if "dropout" in op_name else "dropout"


def _pinned(op_name: str, drawn: Tensor) -> Tensor:
    """A constant in place of what was drawn, for the operators that have a harmless one."""
    if op_name.startswith("randperm"):
        return drawn.sort().values
    if op_name.startswith("bernoulli"):
        drawn.fill_(1)  # a dropout mask that keeps everything
    elif op_name.startswith(_DRAWS):
        drawn.fill_(0.5)
    return drawn


# Running in float64, to see what rounding did


def model_in_float64(model: nn.Module, base: Base) -> nn.Module:
    """A copy that shares `base` with `model`, in its own dtype. Run it under `WideBase`."""
    wide = copy.deepcopy(model, {id(param): param for param in base})
    if not base:
        return wide.double()
    for tensor in (*wide.parameters(), *wide.buffers()):
        if tensor not in base:
            tensor.data = _doubled(tensor.data)
    return wide


def batch_in_float64(batch: Any) -> Any:
    return tree_map_only(Tensor, _doubled, batch)


class WideBase(TorchDispatchMode):
    """Runs in float64 each operator that reads a frozen base.

    The cast comes after autograd has saved its inputs, so it lasts for that one operator only.
    """

    def __init__(self, base: Base) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = {param.untyped_storage().data_ptr() for param in base}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        computes = not (op.is_view or op._schema.is_mutable)
        if computes and tree_any_only(Tensor, self._is_of_base, args):
            args = batch_in_float64(args)
        return op(*args, **(kwargs or {}))

    def _is_of_base(self, tensor: Tensor) -> bool:
        """By its memory, as a linear layer reads a transposed view of its weight."""
        is_dense = tensor.layout is torch.strided
        return is_dense and tensor.untyped_storage().data_ptr() in self._memory


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
