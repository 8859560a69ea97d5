"""Short ways to take a loader to some place, save it there and load it again."""

import itertools
import weakref

import torch
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap

TRAINED = weakref.WeakKeyDictionary()  # one parameter for each loader


def consume(loader, count=None, after_block=lambda: None):
    """Train on `count` batches and leave the loop; returns the batches."""
    parameter, seen = TRAINED.setdefault(loader, torch.ones(1, requires_grad=True)), []
    for batch in itertools.islice(loader, count):
        with accumulate([parameter], loader) as micro:
            micro.backward(parameter.sum(), 1)
        seen.append(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
        after_block()
    return seen


def state_after(loader, count):
    """As saved inside the loop, or after it if `count` is more than it has."""
    states = []
    consume(loader, count, lambda: states.append(loader.state_dict()))
    return states[-1] if states and len(states) == count else loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def numbers(size=20, batch_size=2, steps=3, tail="step", **options):
    return wrap(DataLoader(range(size), batch_size, **options), steps, tail=tail)
