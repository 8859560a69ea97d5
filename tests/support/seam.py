"""Running a loop with its guards and without, to show that they only look."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from accumctx import AccumulationError, AccumulationWarning, _loader
from accumctx._core.observer import Observer
from tests.support.oracle import flat


def bits_of(loop, guards):
    """The weights and gradients at each optimizer step; None if accumctx raised or warned."""
    steps, complaints = [], []

    def record(optimizer, args, kwargs):
        params = [p for group in optimizer.param_groups for p in group["params"]]
        tensors = params + [p.grad for p in params if p.grad is not None]
        steps.append(flat(tensors).numpy().tobytes())

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_post_hook(record):
        patch.setattr(_loader, "Guards", guards)
        for kind in (AccumulationError, AccumulationWarning):
            patch.setattr(kind, "__init__", lambda self, *args: complaints.append(args))
        torch.manual_seed(0)
        loop()
    return None if complaints else steps


def assert_guards_only_look(loop, guards=_loader.Guards):
    """Unless accumctx objects to it, `loop` passes again with no guards, with the same bits."""
    guarded = bits_of(loop, guards)
    assert guarded is None or bits_of(loop, Observer) == guarded, "the guards changed the bits"
