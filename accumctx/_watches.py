"""Ways to tell what has happened to gradients while accumctx was not looking.

These only gather evidence. `_guards` decides what it means.
"""

import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ._torch import values_of, version

# Each of some parameters, with its gradient and the number of writes to that. Every batch makes
# one and checks one, so it is a plain list.
Stamps = list[tuple[Tensor, Any, int]]


def stamp(params: list[Tensor]) -> Stamps:
    stamps: Stamps = []
    for param in params:
        if (grad := param.grad) is None:
            stamps.append((param, None, 0))
        else:
            stamps.append((param, grad, grad._version if type(grad) is Tensor else _writes(grad)))
    return stamps


def changes(stamps: Stamps) -> list[tuple[Tensor, Tensor | None]]:
    """Each parameter whose gradient has been replaced or written, with the one that it had."""
    found = []
    for param, grad, writes in stamps:
        if param.grad is not grad:
            found.append((param, grad))
        elif grad is not None:
            if writes != (grad._version if type(grad) is Tensor else _writes(grad)):
                found.append((param, grad))
    return found


def reached(stamps: Stamps) -> list[Tensor]:
    """The parameters that had a gradient."""
    return [param for param, grad, _ in stamps if grad is not None]


def _writes(grad: Any) -> int:
    """A DTensor's own count misses writes to its shard, and the shard's misses the DTensor's."""
    count: int = grad._version + getattr(grad, "_local_tensor", grad)._version
    return count


class Sizes:
    """The largest value in a few gradients, for the edits that write counts miss or cannot explain.

    On an accelerator a foreach `zero_grad(set_to_none=False)` counts as no write, nor does any
    foreach edit of a DTensor. Taking sizes does not make the host wait, but `ratios` does.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._sizes = [(param, _size(param.grad)) for param in params]

    def pairs(self, among: Container[int] | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each one's size then, and now."""
        return [
            (then, _size(param.grad))
            for param, then in self._sizes
            if param.grad is not None and (among is None or id(param) in among)
        ]


def ratios(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
    """Each size now over the size then, where that was finite and above 0."""
    if not pairs or (first := pairs[0][0]).is_meta:
        return []
    sizes = torch.stack([size.to(first) for pair in pairs for size in pair]).view(-1, 2).tolist()
    return [now / then for then, now in sizes if 0 < then < torch.inf]


def _size(grad: Any) -> Tensor:
    values = grad if type(grad) is Tensor and not grad.is_sparse else values_of(grad)
    size: Tensor = torch.linalg.vector_norm(values, torch.inf if values.numel() else 1)
    return size


class Untouched:
    """Whether some weights, and the values of their gradients, stay the same between passes."""

    def __init__(self, params: list[Tensor]) -> None:
        self._weights = [(param, (version(param), param.requires_grad)) for param in params]
        # Writes through `.data` are not counted, nor some foreach ones, so a few values must tell.
        made = [param for param in params if param.grad is not None]
        self._ends = made[:1] + made[-1:]
        self._sizes = self._measure()

    def _measure(self) -> list[Tensor]:
        return [_size(tensor) for param in self._ends for tensor in (param.detach(), param.grad)]

    def holds(self) -> bool:
        """Ask only while the stamps of their gradients are intact."""
        if any((version(param), param.requires_grad) != then for param, then in self._weights):
            return False
        return set(ratios(list(zip(self._sizes, self._measure(), strict=True)))) <= {1}


class LateBackward:
    """Sees a backward reach a parameter, where write counts would take clipping for one."""

    _hook: Any = None  # should Ctrl-C come before it is set

    def __init__(self, param: Any) -> None:
        grads: list[Tensor] = []  # as each such backward left `param.grad`
        self.grads = grads
        self._hook = param.register_post_accumulate_grad_hook(lambda p: grads.append(p.grad))

    def __del__(self) -> None:
        if self._hook is not None:
            self._hook.remove()


class Outsiders:
    """Sees our backwards give a gradient to tensors that their model does not hold.

    That is harmless until an optimizer steps on it, as for a GAN's critic or an input.
    """

    def __init__(self) -> None:
        self._hooks: Any = WeakIdKeyDictionary()
        self.notes = _Notes()
        weakref.finalize(self, _remove_hooks, self._hooks).atexit = False

    def watch(self, tensors: Iterable[Any], *, but: Container[int]) -> None:
        for tensor in tensors:
            if id(tensor) in but or tensor in self._hooks:
                continue
            if tensor.requires_grad and tensor.is_leaf:
                self._hooks[tensor] = tensor.register_post_accumulate_grad_hook(self.notes)

    def pop_updated(self) -> list[Tensor]:
        """The parameters that have been written since our backward last reached them."""
        counts, self.notes.counts = self.notes.counts, {}
        return [
            p for ref, count in counts.values() if (p := ref()) is not None and p._version != count
        ]


def _remove_hooks(hooks: Any) -> None:
    for hook in list(hooks.values()):
        hook.remove()


class _Notes:
    """The hook. It is apart from `Outsiders`, which the tensors would else keep alive."""

    def __init__(self) -> None:
        self.held: Container[int] | None = None  # by the model whose backward is running
        self.given: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.counts: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # of writes to parameters

    def __call__(self, tensor: Tensor) -> None:
        if self.held is not None and id(tensor) not in self.held and tensor.grad is not None:
            self.given[id(tensor.grad)] = tensor.grad
            if isinstance(tensor, nn.Parameter):  # a plain tensor may be an input
                self.counts[id(tensor)] = weakref.ref(tensor), tensor._version
        else:  # a backward of its own, before which a right loop has cleared ours
            self.given.pop(id(tensor.grad), None)
            self.counts.pop(id(tensor), None)
