"""Watching a window's gradients for changes that accumctx did not make. The guards judge them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _private
from ._model import Model

_SAMPLE = 4  # gradients watched on every micro-batch; all are looked at twice a window


class Claim(weakref.ref):  # type: ignore[type-arg]
    """Marks a gradient as some window's. Another loader finds it through `getweakrefs`, which
    needs neither shared state nor an attribute that would be pickled with the tensor."""

    owner: weakref.ref[Any]


def owners(grad: Tensor) -> Iterator[Any]:
    """Whoever has claimed `grad`; None for an owner that is gone."""
    return (ref.owner() for ref in weakref.getweakrefs(grad) if isinstance(ref, Claim))


class Watch:
    def __init__(self, model: Model, thorough: bool) -> None:
        self.thorough = thorough  # watch every gradient on every micro-batch
        self.sample: list[Tensor] = []
        self.stamps: list[_private.Stamp] = []  # as the last backward left them
        self.first: list[_private.Stamp] = []  # every gradient, as the first backward left it
        self._model = model
        self._claims: list[Claim] = []
        self._late: dict[int, Tensor | None] = {}  # gradients that a backward reached after closing
        self._hooks: list[RemovableHandle] = []

    def record(self, owner: Any) -> None:
        """Note the gradients after a backward in mid-window."""
        if self._claims:
            self.stamps = _private.stamp(self._model.holders() if self.thorough else self.sample)
        else:
            self.stamps = self.first = _private.stamp(self._model.holders())
            self._claim(owner, [entry[0] for entry in self.first if entry[1] is not None])

    def record_closed(self, owner: Any) -> None:
        """From here the loop may clip or edit gradients, so watch for a backward alone."""
        self.release()
        params = self.sample if self._claims and not self._model.wrappers else self._model.params
        self._claim(owner, [param for param in params if param.grad is not None])
        if self.thorough and not self._model.wrappers:
            self.stamps = _private.stamp(self.sample)
        late = self._late

        def hook(param: Any) -> None:
            late[id(param)] = param.grad

        trained: list[Any] = [param for param in self.sample if param.requires_grad]
        self._hooks = [param.register_post_accumulate_grad_hook(hook) for param in trained]

    def saw_late_backward(self) -> bool:
        late = self._late
        return bool(late) and any(late.get(id(p), late) is p.grad for p in self.sample)

    def edited_since_closing(self) -> bool:
        """Whether to look at the values, which is worth it only where that costs no wait."""
        edited = _private.outdated(self.stamps)
        return bool(edited) and all(entry[0].is_cpu for entry in edited)

    def finish(self, owner: Any) -> None:
        """The loop has moved on. What it left in `.grad`, clipped or not, is the window's."""
        if self._hooks and not self.saw_late_backward():
            if left := [param for param in self.sample if param.grad is not None]:
                self._claims += _claims(owner, left)
        self.release()

    def unclaimed(self) -> list[Tensor]:
        """The sampled parameters with a gradient that no window has made."""
        return [p for p in self.sample if p.grad is not None and not list(owners(p.grad))]

    def claim_leaks(self, owner: Any) -> None:
        """Another model's loss has reached this one between its windows, as a GAN's does."""
        self._claims += _claims(owner, self.unclaimed())

    def _claim(self, owner: Any, params: list[Tensor]) -> None:
        if self._model.strays:
            params = [param for param in params if id(param) not in self._model.strays]
        if len(params) > _SAMPLE:
            params = [params[n * (len(params) - 1) // (_SAMPLE - 1)] for n in range(_SAMPLE)]
        self.sample, self._claims = params, _claims(owner, params)

    def release(self) -> None:
        """Let go of gradients, so that `zero_grad` frees them, and take our hooks off."""
        self.stamps = self.first = []
        self._late.clear()
        while self._hooks:
            self._hooks.pop().remove()

    __del__ = release


def _claims(owner: Any, params: list[Tensor]) -> list[Claim]:
    claims = [Claim(param.grad) for param in params]
    for claim in claims:
        claim.owner = weakref.ref(owner)
    return claims
