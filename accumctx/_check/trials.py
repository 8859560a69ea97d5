"""The experiments behind `check`: gradients of one set of samples, with suspects taken out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _randomness
from .._arguments import as_weight
from .._block import accumulate
from .._errors import AccumulationWarning
from .._loader import wrap
from .._norms import batch_norms
from .._torch import BatchNorm, leaves_of
from . import restoring
from .observer import Observer
from .widening import WideBase, batch_in_float64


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
    base: restoring.Base = frozenset()
    seed: int = 0
    pin_randomness: bool = False  # this also resets buffers between micro-batches
    freeze_norms: bool = False  # BatchNorm acts as in eval() mode
    double_inputs: bool = False  # batches are cast to float64, and so is the base at each use
    sum_dtype: torch.dtype | None = None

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
        loader = wrap(self.micro_batches, len(self.micro_batches))
        loader._run.peers.ignore_other_processes()
        with self._conditions() as (compute, _), warnings.catch_warnings():
            warnings.simplefilter("ignore", AccumulationWarning)
            for samples in loader:
                with accumulate(self.model, loader, sum_dtype=self.sum_dtype) as micro:
                    micro.backward(*compute(samples))
            return self._gradient()

    def weights(self) -> list[float]:
        """The weight that each micro-batch is given."""
        with self._conditions() as (compute, _):
            return [compute(samples)[1] for samples in self.micro_batches]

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
    ) -> Iterator[tuple[Callable[[list[Any]], tuple[Tensor, float]], Observer]]:
        """Set the conditions up, and afterwards put back everything that a run can change."""
        observer, devices = Observer(self.pin_randomness), self.devices
        with ExitStack() as undo:
            undo.enter_context(_randomness.forked(devices))
            undo.enter_context(torch.enable_grad())
            if self.freeze_norms:
                _freeze_norms(self.model, undo)
            reset_model = restoring.remember(self.model, self.base)
            undo.callback(reset_model)
            borrowed: set[Tensor] = set()

            def borrow(params: Any) -> None:
                """Clear these gradients, and give the caller's back afterwards."""
                for param in set(params) - borrowed:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
                    borrowed.add(param)

            def compute(samples: list[Any]) -> tuple[Tensor, float]:
                if self.pin_randomness:
                    _randomness.seed(self.seed, devices)
                    reset_model()
                batch = self.collate_fn(list(samples))
                if self.double_inputs:
                    batch = batch_in_float64(batch)
                loss, weight = _unpack(self.loss_fn(self.model, batch), len(samples))
                borrow(leaves_of(loss))  # the loss may have parameters of its own
                return loss, weight

            borrow(self.model.parameters())
            _randomness.seed(self.seed, devices)
            if self.pin_randomness or observe:  # in backward too, where checkpoints draw again
                undo.enter_context(observer)
            if self.double_inputs and self.base:
                undo.enter_context(WideBase(self.base))
            yield compute, observer


def _unpack(result: Any, samples: int) -> tuple[Tensor, float]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise TypeError(
            f"loss_fn must return a scalar that requires grad, or (loss, weight), got {loss!r}."
        )
    return loss, samples if weight is None else as_weight(weight)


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
