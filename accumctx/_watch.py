"""Watching a window's gradients for changes that accumctx did not make. The guards judge them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _private
from ._model import Model
from ._parallel import local

_SAMPLE = 4  # gradients watched on every micro-batch; all are looked at twice a window
_PROBE = 64  # weights that are copied, to tell an optimizer's step from a harmless write


class Claim(weakref.ref):  # type: ignore[type-arg]
    """Marks a gradient as some window's. Another loader finds it through `getweakrefs`, which
    needs neither shared state nor an attribute that would be pickled with the tensor."""

    owner: weakref.ref[Any]


def owners(grad: Tensor) -> Iterator[Any]:
    """Whoever has claimed `grad`; None for an owner that is gone."""
    return (ref.owner() for ref in weakref.getweakrefs(grad) if isinstance(ref, Claim))


class Watch:
    def __init__(self, model: Model) -> None:
        self.sample: list[Tensor] = []
        self.stamps: list[_private.Stamp] = []  # as the last backward left them
        self.first: list[_private.Stamp] = []  # every gradient, as the first backward left it
        self.late: set[bool] = set()  # not empty: a backward came after the closing one
        self._model = model
        self._claims: list[Claim] = []
        self._hooks: list[RemovableHandle] = []
        self._probe: tuple[Tensor, int, Tensor] | None = None

    def record(self, owner: Any) -> None:
        """Note the gradients after a backward in mid-window."""
        if self._claims:
            self.stamps = _private.stamp(self.sample)
        else:
            self.stamps = self.first = _private.stamp(self._model.holders())
            self._choose(owner, [entry[0] for entry in self.first if entry[1] is not None])

    def record_closed(self, owner: Any) -> None:
        """From here the loop may clip or edit gradients, so watch for a backward alone."""
        self.release()
        params = self.sample if self._claims and not self._model.wrappers else self._model.params
        self._choose(owner, [param for param in params if param.grad is not None])
        late = self.late
        late.clear()
        self._hooks = [
            param.register_post_accumulate_grad_hook(lambda _: late.add(True))  # type: ignore[no-untyped-call]
            for param in self.sample
            if param.requires_grad
        ]

    def _choose(self, owner: Any, params: list[Tensor]) -> None:
        if self._model.strays:
            params = [param for param in params if id(param) not in self._model.strays]
        if len(params) > _SAMPLE:
            params = [params[n * (len(params) - 1) // (_SAMPLE - 1)] for n in range(_SAMPLE)]
        self.sample = params
        self._claims = [Claim(param.grad) for param in params]
        for claim in self._claims:
            claim.owner = weakref.ref(owner)

    def release(self) -> None:
        """Let go of gradients, so that `zero_grad` frees them, and take our hooks off."""
        self.stamps = self.first = []
        while self._hooks:
            self._hooks.pop().remove()

    __del__ = release

    def take_probe(self) -> None:
        """For a loop that steps by hand, whose optimizer we never see."""
        if self._probe is None:
            for param in reversed(self.sample or self._model.params):
                if param.requires_grad and id(param) in self._model.held:
                    if not torch.nn.parameter.is_lazy(param):
                        self._probe = param, _private.version(param), _head(param).clone()
                        return

    def weights_moved(self, *, look: bool) -> bool:
        """Whether an optimizer has stepped. Fused ones leave no sign but the values, which are
        read without one only if `look` is set."""
        if self._probe is None:
            return False
        param, version, values = self._probe
        if param.is_meta or not (look or _private.version(param) != version):
            return False
        now = _head(param).to(values)
        return not torch.equal(now, values) and not torch.allclose(now, values, 0, 0, True)

    @property
    def probe_is_cheap(self) -> bool:
        return self._probe is not None and self._probe[0].is_cpu


def _head(param: Tensor) -> Tensor:
    return local(param.detach()).flatten()[:_PROBE]
