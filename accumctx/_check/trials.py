"""The experiments behind `check`: gradients of one set of samples, with suspects taken out.

They rest on torch's private dispatch modes and pytrees.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .. import _randomness
from .._arguments import as_weight
from .._block import accumulate
from .._errors import AccumulationWarning
from .._loader import wrap
from .._model import batch_norms
from .._snapshots import SavedValues, writable
from .._torch import BatchNorm, leaves_of, uncompiled

# That of all trained parameters: on the host, in its own dtype, and in slices that can be widened.
Gradient = list[Tensor]
_SLICE = 1 << 20
_DRAWS = ("rand", "normal", "uniform", "exponential")  # how those operators' names begin


@dataclass(frozen=True)
class Trial:
    """A model, its loss and its samples, under one set of conditions."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    micro_batches: list[list[Any]]  # the samples of each
    collate_fn: Callable[[list[Any]], Any]
    seed: int = 0
    pin_randomness: bool = False  # this also resets buffers between micro-batches
    freeze_norms: bool = False  # BatchNorm acts as in eval() mode; needs `pin_randomness`
    in_float64: bool = False  # for a model from `model_in_float64`; needs `pin_randomness`
    sum_dtype: torch.dtype | None = None
    counts_samples: bool = False  # for a loss that `backward` refuses to weigh

    def whole(self, samples: list[Any] | None = None, scale: float = 1) -> tuple[Gradient, float]:
        """The gradient and loss of `samples`, or else all of them, as one batch in plain PyTorch.

        The backward runs at `scale` times its size.
        """
        with self._conditions() as compute:
            loss, _ = compute(self.collate_fn(self.samples if samples is None else [*samples]))
            (loss * scale).backward()  # type: ignore[no-untyped-call]
            return self._gradient(), float(loss.detach())

    def split(self) -> tuple[Gradient, list[float]]:
        """The gradient through accumctx, and the weight that each micro-batch was given."""
        loader, weights = wrap(self.micro_batches, len(self.micro_batches)), []
        run = loader._run
        run.peers.ignores_other_processes = True
        with self._conditions() as compute, warnings.catch_warnings():
            warnings.simplefilter("ignore", AccumulationWarning)
            for samples in loader:
                with accumulate(self.model, loader, sum_dtype=self.sum_dtype) as micro:
                    batch = self.collate_fn([*samples])
                    turn: Any = run.training and run.training.turn
                    turn.samples = len(samples)  # as if the loader had yielded this batch
                    run.advice.keep_labels(turn, batch)
                    loss, weight = compute(batch)
                    is_counted = weight is None and self.counts_samples
                    micro.backward(loss, len(samples) if is_counted else weight)
                    weights.append(float(micro._weight or 0))
            return self._gradient(), weights

    def observe(self) -> "Observer":
        """Watch a forward of the big batch."""
        observer = Observer()
        with self._conditions() as compute, observer:
            compute(self.collate_fn(self.samples))
            observer.batch_norms = batch_norms(self.model)  # only now, as loss_fn may call train()
        return observer

    @property
    def samples(self) -> list[Any]:
        return [sample for samples in self.micro_batches for sample in samples]

    @property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in (*self.model.parameters(), *self.model.buffers())}

    def _gradient(self) -> Gradient:
        slices: Gradient = []
        for param in self.model.parameters():
            if param.requires_grad:
                grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                grad = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
                slices += torch.split(grad.cpu().flatten(), _SLICE)
        return slices

    @contextmanager
    def _conditions(self) -> Iterator[Callable[[Any], tuple[Tensor, float | None]]]:
        """Set the conditions up, and afterwards put back everything that a run can change."""
        devices = self.devices
        # Code that the compiler meets under a dispatch mode would never be compiled again.
        with uncompiled(), _randomness.forked(devices), torch.enable_grad(), ExitStack() as undo:
            reset_model = _remember(self.model)
            undo.callback(reset_model)
            borrowed: set[Tensor] = set()

            def borrow(params: Any) -> None:
                """Clear these gradients, and give the caller's back afterwards."""
                for param in set(params) - borrowed:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
                    borrowed.add(param)

            def compute(batch: Any) -> tuple[Tensor, float | None]:
                if self.pin_randomness:
                    _randomness.seed(self.seed, devices)
                    reset_model()
                if self.freeze_norms:
                    _freeze_norms(self.model)
                batch = doubled(batch) if self.in_float64 else batch
                loss, weight = _unpack(self.loss_fn(self.model, batch))
                borrow(leaves_of(loss))  # the loss may have parameters of its own
                return loss, weight

            borrow(self.model.parameters())
            _randomness.seed(self.seed, devices)
            if self.pin_randomness:  # in backward too, where checkpoints draw again
                undo.enter_context(Observer(pin=True, widen=self.in_float64))
            yield compute


def _unpack(result: Any) -> tuple[Tensor, float | None]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise TypeError(
            f"loss_fn must return a scalar that requires grad, or (loss, weight), got {loss!r}."
        )
    return loss, None if weight is None else as_weight(weight)


def _freeze_norms(model: nn.Module) -> None:
    for norm in model.modules():
        if isinstance(norm, BatchNorm):
            # In a hook, as loss_fn may call train().
            norm.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
            if norm.running_mean is None:  # it would use the batch's statistics in eval mode too
                norm.running_mean = next(model.parameters()).new_zeros(norm.num_features)
                norm.running_var = norm.running_mean + 1


def _remember(model: nn.Module) -> Callable[[], None]:
    """Returns a function that undoes what has changed since this call, but for the frozen base.

    That covers parameters, buffers, hooks, and attributes such as the mode or a table's length.
    """
    # A module registers its buffers, layers and hooks in dicts among its attributes.
    registries = [
        (registry, registry.copy())
        for module in model.modules()
        for registry in (vars(module), *vars(module).values())
        if type(registry) in (dict, OrderedDict, set)
    ]
    base, tensors = frozen_base(model), (*model.parameters(), *model.buffers())
    values = SavedValues(t for t in tensors if t.layout is torch.strided and t not in base)

    def reset() -> None:
        for registry, saved in registries:
            registry.clear()
            registry.update(saved)
        values.restore()

    return reset


def frozen_base(model: nn.Module) -> set[Tensor]:
    """The frozen parameters on accelerators. Under LoRA there is no room there to copy them."""
    dense = (param for param in model.parameters() if param.layout is torch.strided)
    return {param for param in dense if not (param.requires_grad or param.is_cpu or param.is_meta)}


@contextmanager
def base_saved_on_host(model: nn.Module) -> Iterator[None]:
    """A forward may change even frozen parameters, such as a teacher's moving average."""
    copies = {param: writable(param.data).cpu() for param in frozen_base(model)}
    try:
        yield
    finally:
        for param, values in copies.items():
            writable(param.data).copy_(values)


def model_in_float64(model: nn.Module) -> nn.Module:
    """A copy that shares the frozen base, which `Observer` widens for one operator at a time."""
    base = frozen_base(model)
    wide = copy.deepcopy(model, {id(param): param for param in base})
    for tensor in {*wide.parameters(), *wide.buffers()} - base:
        tensor.data = doubled(tensor.data)
    return wide


def doubled(tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, tensors)


class Observer(TorchDispatchMode):
    """Notes a run's dtypes. `pin` makes draws constant; `widen` computes in float64."""

    supports_higher_order_operators = True  # such as flex_attention

    def __init__(self, *, pin: bool = False, widen: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        self.batch_norms: dict[str, nn.Module] = {}  # those that used the batch's own statistics
        self._pin, self._widen = pin, widen

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op.__name__
        if not hasattr(op, "_schema"):  # a higher-order operator
            return op(*args, **kwargs)
        if self._widen and not (op.is_view or op._schema.is_mutable):
            args = doubled(args)  # autograd has saved the narrow ones, so these do not last
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        # A fused dropout, attention or RNN kernel is tagged as random even at a rate of 0. Its
        # backward may not be tagged at all, though it takes the rate and makes the mask again.
        rate = "dropout_p" if "attention" in name else "p" if "dropout" in name else "dropout"
        if rate in (names := [argument.name for argument in op._schema.arguments]):
            named = dict(zip(names, args, strict=False)) | kwargs
            is_random = bool(named.get(rate))
            if is_random and self._pin:
                args, kwargs = (), named | {rate: 0.0}
        result = op(*args, **kwargs)
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if is_random and self._pin:
                return _pinned(name, result)
        return result


def _pinned(op_name: str, drawn: Tensor) -> Tensor:
    """A constant in place of what was drawn, for the operators that have a harmless one."""
    if op_name.startswith("randperm"):
        return drawn.sort().values
    if op_name.startswith("bernoulli"):
        drawn.fill_(1)  # a dropout mask that keeps everything
    elif op_name.startswith(_DRAWS):
        drawn.fill_(0.5)
    return drawn
