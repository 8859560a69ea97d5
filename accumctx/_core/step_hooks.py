"""Hearing of every optimizer step in the process, through torch's public hooks.

torch raises if its table of hooks changes while any thread is running them. So loaders do not put
hooks of their own there: one pair serves all that are alive, and goes with the last of them.
"""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# The function of torch's that runs the hooks, around each step.
_HOOK_RUNNER = Optimizer.profile_hook_step(id).__code__
_CHANGING_HOOKS = threading.RLock()


class Listener(Protocol):
    def before_any_step(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None: ...

    def after_any_step(self, optimizer: Optimizer) -> None: ...


class StepHooks:
    """The pair of hooks. It keeps no listener alive, and tells them nothing of each other."""

    def __init__(self) -> None:
        self._members = 0
        self._listening: dict[int, weakref.ref[Listener]] = {}
        self._handles = (
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        )

    @classmethod
    def for_life_of(cls, listener: Listener) -> StepHooks:
        with _CHANGING_HOOKS:
            owners = [getattr(h, "__self__", None) for h in [*_global_optimizer_pre_hooks.values()]]
            hooks = next((each for each in owners if isinstance(each, cls)), None) or cls()
            hooks._join(listener)
        return hooks

    def _join(self, listener: Listener) -> None:
        self._members += 1
        weakref.finalize(listener, self._leave, id(listener)).atexit = False

    def _leave(self, key: int) -> None:
        """The garbage collector may call this inside a step. The hooks then stay, for the next."""
        with _CHANGING_HOOKS:
            self._members -= 1
            self._listening.pop(key, None)
            if not self._members and not _is_any_step_running():
                for handle in self._handles:
                    handle.remove()

    def tell(self, listener: Listener) -> None:
        self._listening[id(listener)] = weakref.ref(listener)

    def stop_telling(self, listener: Listener) -> None:
        """So that a step costs no more for the loaders that have finished."""
        self._listening.pop(id(listener), None)

    # A compiled step must stay one graph, so it counts as one that fires no hook.

    def _before(self, optimizer: Optimizer, args: Any, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for ref in list(self._listening.values()):
                if (listener := ref()) is not None:
                    listener.before_any_step(optimizer, keywords)

    def _after(self, optimizer: Optimizer, args: Any, keywords: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for ref in list(self._listening.values()):
                if (listener := ref()) is not None:
                    listener.after_any_step(optimizer)


def _is_any_step_running() -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is _HOOK_RUNNER for stack in stacks for frame, _ in stack)
