"""The experiments behind `check`: gradients of one set of samples, with suspects taken out."""

from __future__ import annotations

import copy
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _order, _private
from ._block import accumulate
from ._errors import AccumulationWarning
from ._guards.advice import batch_norms
from ._loader import wrap
from ._model import leaves_of
from ._weights import as_weight


class Observer(_private.DispatchMode):
    """Notes the dtypes and the random operations of a run, and can make the latter constant."""

    def __init__(self, pin: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pin = pin
        self.dtypes: set[torch.dtype] = set()
        self.stack: list[str] = ["loss_fn"]  # the layers that are running
        self.random_layers: dict[str, None] = {}
        self.batch_norms: list[str] = []  # that used the batch's statistics

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op.__name__
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random:
            named = dict(zip(_private.argument_names(op), args, strict=False)) | kwargs
            rate = "p" if "dropout" in name else "dropout_p" if "attention" in name else "dropout"
            if "attention" in name or rate in named:  # a fused kernel with a dropout rate
                is_random = bool(named.get(rate))
                if is_random and self.pin:
                    args, kwargs = (), named | {rate: 0.0}
        result = op(*args, **kwargs)
        if is_random:
            self.random_layers[self.stack[-1]] = None
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if is_random and self.pin:
                if name.startswith("randperm"):
                    return result.sort().values
                if name.startswith(("rand", "normal", "uniform", "bernoulli", "exponential")):
                    result.fill_(1 if name.startswith("bernoulli") else 0.5)
        return result


@dataclass(frozen=True)
class Trial:
    """A model, its loss and its samples, under one set of conditions."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    chunks: list[list[Any]]
    collate_fn: Callable[[list[Any]], Any]
    seed: int = 0
    pin_randomness: bool = False  # this also resets buffers between micro-batches
    freeze_norms: bool = False
    double_inputs: bool = False
    sum_dtype: torch.dtype | None = None

    def whole(self, samples: list[Any] | None = None) -> tuple[Tensor, float]:
        """The gradient and the loss of one batch, in plain PyTorch."""
        with self._conditions() as (compute, _):
            loss = compute(self.samples if samples is None else samples)[0]
            loss.backward()  # type: ignore[no-untyped-call]
            return self._gradient(), float(loss.detach())

    def split(self) -> Tensor:
        """The gradient through accumctx."""
        loader = wrap(self.chunks, len(self.chunks))
        loader._run.alone = True
        with self._conditions() as (compute, _), warnings.catch_warnings():
            warnings.simplefilter("ignore", AccumulationWarning)
            for chunk in loader:
                with accumulate(self.model, loader, sum_dtype=self.sum_dtype) as micro:
                    micro.backward(*compute(chunk))
            return self._gradient()

    def weights(self) -> list[float]:
        with self._conditions() as (compute, _):
            return [compute(chunk)[1] for chunk in self.chunks]

    def observe(self) -> Observer:
        with self._conditions(observe=True) as (compute, observer), ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    _follow(module, name or type(module).__name__, observer.stack, hooks)
            compute(self.samples)
            observer.batch_norms = batch_norms(self.model)
            return observer

    @property
    def samples(self) -> list[Any]:
        return [sample for chunk in self.chunks for sample in chunk]

    def _gradient(self) -> Tensor:
        trained = [param for param in self.model.parameters() if param.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        grads = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in grads]
        return torch.cat([grad.flatten().cpu().double() for grad in grads])

    @contextmanager
    def _conditions(
        self, *, observe: bool = False
    ) -> Iterator[tuple[Callable[[list[Any]], tuple[Tensor, float]], Observer]]:
        """Set the conditions up, and afterwards put back everything that a run can change."""
        observer = Observer(self.pin_randomness)
        with ExitStack() as undo:
            undo.enter_context(_order.forked_randomness())
            devices = {param.device for param in self.model.parameters() if not param.is_cpu}
            for device in devices:
                undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
            undo.enter_context(torch.enable_grad())
            if self.freeze_norms:
                _freeze_norms(self.model, undo)
            reset_buffers = _keep_values(self.model, undo)
            borrowed: set[Tensor] = set()

            def borrow(params: Any) -> None:
                for param in set(params) - borrowed:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
                    borrowed.add(param)

            def compute(samples: list[Any]) -> tuple[Tensor, float]:
                if self.pin_randomness:
                    _seed(self.seed, devices)
                    reset_buffers()
                batch = self.collate_fn(list(samples))
                if self.double_inputs:
                    batch = _private.map_tensors(_doubled, batch)
                loss, weight = _unpack(self.loss_fn(self.model, batch), len(samples))
                borrow(leaves_of(loss))  # the loss may have parameters of its own
                return loss, weight

            borrow(self.model.parameters())
            _seed(self.seed, devices)
            if self.pin_randomness or observe:  # in backward too, where checkpoints draw again
                undo.enter_context(observer)
            yield compute, observer


def in_float64(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).double()


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _unpack(result: Any, samples: int) -> tuple[Tensor, float]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise TypeError(
            f"loss_fn must return a scalar that requires grad, or (loss, weight), got {loss!r}."
        )
    return loss, samples if weight is None else as_weight(weight)


def _seed(seed: int, devices: set[torch.device]) -> None:
    torch.default_generator.manual_seed(seed)
    for device in devices:
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
    random.seed(seed)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        numpy.seed(seed)


def _follow(module: nn.Module, name: str, stack: list[str], hooks: ExitStack) -> None:
    def leave(*_: Any) -> None:
        stack.pop()

    hooks.callback(module.register_forward_pre_hook(lambda *_: stack.append(name)).remove)
    hooks.callback(module.register_forward_hook(leave).remove)


def _freeze_norms(model: nn.Module, undo: ExitStack) -> None:
    for norm in model.modules():
        if isinstance(norm, _private.BatchNorm):
            # In a hook, as loss_fn may call train().
            hook = norm.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
            undo.callback(hook.remove)
            if norm.running_mean is None:  # it would use the batch's statistics in eval mode too
                like = next(model.parameters())
                for name, value in (("running_mean", 0.0), ("running_var", 1.0)):
                    undo.callback(setattr, norm, name, None)
                    setattr(norm, name, like.new_full((norm.num_features,), value))


def _keep_values(model: nn.Module, undo: ExitStack) -> Callable[[], None]:
    """Restore what a forward may change when `undo` closes: parameters, buffers, and attributes
    such as the mode or the length of a cached table."""
    modes = [(module, module.training) for module in model.modules()]
    # A module registers its buffers and layers in dicts among its attributes.
    registries = [
        (registry, registry.copy())
        for module in model.modules()
        for registry in (vars(module), *vars(module).values())
        if type(registry) in (dict, OrderedDict, set)
    ]
    slots = [
        (module, name, tensor, tensor.detach().clone())
        for module in model.modules()
        for name, tensor in (
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        )
    ]

    def reset() -> None:
        for registry, saved in registries:
            registry.clear()
            registry.update(saved)
        for module, training in modes:
            module.training = training  # a scripted module keeps it elsewhere
        for module, name, tensor, values in slots:
            setattr(module, name, tensor)
            if tensor.shape != values.shape:  # quantization observers resize theirs
                tensor.data = values.clone()
            elif tensor.layout is torch.strided and not torch.equal(tensor, values):
                tensor.data.copy_(values)  # `.data`: the caller may hold a graph that saved it

    undo.callback(reset)
    return reset
