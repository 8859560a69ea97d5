"""Hearing of every optimizer step in the process, through torch's public hooks."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

Listener = Callable[[Optimizer, dict[str, Any]], None]  # a method; it gets the step's keywords

# The function of torch's that runs the hooks, around each step.
_HOOK_RUNNER = Optimizer.profile_hook_step(id).__code__


class _Hook:
    """Calls a method without keeping its object alive, and does nothing once that is gone."""

    def __init__(self, listener: Listener) -> None:
        method: Any = listener  # weakref.WeakMethod would do, at several times the cost of a call
        self.owner, self._function = weakref.ref(method.__self__), method.__func__

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        # A compiled step must stay one graph, so it counts as one that fires no hook.
        if not torch.compiler.is_dynamo_compiling() and (owner := self.owner()) is not None:
            self._function(owner, optimizer, kwargs)


def listen(owner: object, before: Listener, after: Listener) -> None:
    """Have two methods of `owner` called around every optimizer's step, for as long as it lives."""
    handles = (
        register_optimizer_step_pre_hook(_Hook(before)),
        register_optimizer_step_post_hook(_Hook(after)),
    )
    weakref.finalize(owner, _remove_dead_hooks, handles).atexit = False


def _remove_dead_hooks(handles: tuple[RemovableHandle, ...]) -> None:
    """Ours, and any that an earlier owner had to leave.

    torch raises if its table of hooks changes while it is running them, and the garbage collector
    may end an owner at just that moment.
    """
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    if any(frame.f_code is _HOOK_RUNNER for stack in stacks for frame, _ in stack):
        return
    for handle in handles:
        table = handle.hooks_dict_ref() or {}
        for key, hook in list(table.items()):
            if isinstance(hook, _Hook) and hook.owner() is None:
                table.pop(key, None)
