"""Who made the gradients that are in `.grad`, which a tensor does not say."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from typing_extensions import Self

from .. import _torch

_SAMPLE_SIZE = 4  # so that the cost of a micro-batch does not grow with the model


class _Claim(weakref.ref):  # type: ignore[type-arg]
    """Marks a gradient as some window's.

    Another loader finds it through `getweakrefs`, which needs neither shared state nor an
    attribute that would be pickled with the tensor.
    """

    owner: weakref.ref[Any]

    def made_by(self, owner: weakref.ref[Any]) -> Self:
        self.owner = owner
        return self


class _LateGradients(dict[int, Tensor | None]):
    """A hook that notes, by parameter, the gradients that a backward has reached."""

    def __call__(self, param: Tensor) -> None:
        self[id(param)] = param.grad


def post_accumulate_hooks(param: Any) -> dict[int, Any]:
    """The table behind `register_post_accumulate_grad_hook`, which is slow for once a window."""
    if param._post_accumulate_grad_hooks is None:
        param.register_post_accumulate_grad_hook(id).remove()
    hooks: dict[int, Any] = param._post_accumulate_grad_hooks
    return hooks


def is_claimed(grad: Tensor) -> bool:
    return any(isinstance(ref, _Claim) for ref in weakref.getweakrefs(grad))


def foreign_owners(grad: Tensor, own: Collection[object]) -> list[Any]:
    """The living owners of `grad`, apart from those in `own`."""
    owners = [ref.owner() for ref in weakref.getweakrefs(grad) if isinstance(ref, _Claim)]
    return [owner for owner in owners if owner is not None and owner not in own]


class Ownership:
    """Follows a few of one model's gradients through a window, and until the next begins.

    Question: is what `.grad` holds still this window's, or has the loop wiped it, or put a
        gradient of its own there?
    Evidence: the identity and the write count of a sample of the gradients, and after the closing
        backward a hook that sees any further one.
    If wrong: a window that the loop meant to keep after a `break` is discarded, or a gradient
        from a stray backward is cleared without an error.
    """

    def __init__(self, owner: object) -> None:
        self.sample: list[Tensor] = []  # parameters that have had a gradient in this window
        self.stamps: list[_torch.Stamp] = []  # of the sample, after a backward in mid-window
        self.has_leaks = False  # from another model, since the window closed
        self._owner = weakref.ref(owner)
        self._claims: list[_Claim] = []
        self._late = _LateGradients()
        self._hooks: list[dict[int, Any]] = []  # the tables of hooks in which `_late` stands

    def start_window(self) -> None:
        self.release()
        self.sample, self._claims, self.has_leaks = [], [], False

    def choose_sample(self, candidates: Iterable[Tensor]) -> None:
        """Claim a few gradients, spread evenly over those `candidates` that have one."""
        params = [param for param in candidates if param.grad is not None]
        if len(params) > _SAMPLE_SIZE:
            last = len(params) - 1
            params = [params[n * last // (_SAMPLE_SIZE - 1)] for n in range(_SAMPLE_SIZE)]
        self.sample, self._claims = params, []
        self._claim(params)

    def note_backward(self) -> None:
        """A backward in mid-window has ended."""
        self.stamps = _torch.stamp(self.sample)

    def note_closed(self, candidates: Iterable[Tensor]) -> None:
        """From here the loop may clip or replace gradients, so watch for a backward alone."""
        self.release()
        self.choose_sample(candidates)
        for param in self.sample:
            if param.requires_grad:
                hooks = post_accumulate_hooks(param)
                hooks[id(self)] = self._late
                self._hooks.append(hooks)

    def note_batch_left(self) -> None:
        """What the loop has left in `.grad`, clipped or not, is the closed window's."""
        if self._hooks and not self.saw_late_backward():
            self._claim(self.sample)
        self.release()

    def claim_leaks(self) -> None:
        """Another model's loss has reached this one between its windows, as a GAN's does."""
        leaks = self.unclaimed()
        self.has_leaks |= bool(leaks)
        self._claim(leaks)

    def saw_late_backward(self) -> bool:
        """Whether `.grad` holds something that a backward added after the closing one."""
        late = self._late
        return bool(late) and any(id(p) in late and late[id(p)] is p.grad for p in self.sample)

    def unclaimed(self) -> list[Tensor]:
        """The sampled parameters with a gradient that no window has made."""
        return [p for p in self.sample if p.grad is not None and not is_claimed(p.grad)]

    def is_wiped(self) -> bool:
        """Whether the loop has thrown the open window's gradients away, as with `zero_grad`."""
        held = [entry for entry in self.stamps if entry[1] is not None]
        return bool(held) and len(_torch.outdated(held)) == len(held)

    def _claim(self, params: list[Tensor]) -> None:
        for param in params:
            if (grad := param.grad) is not None:
                self._claims.append(_Claim(grad).made_by(self._owner))

    def release(self) -> None:
        """Let go of gradients, so that `zero_grad` frees them, and take the hooks off."""
        self.stamps = []
        self._late.clear()
        while self._hooks:
            self._hooks.pop().pop(id(self), None)

    __del__ = release
