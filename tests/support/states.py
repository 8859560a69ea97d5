"""Short ways to take a loader to some place, save it there and load it again."""

import itertools

import torch
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap


def consume(loader, count=None):
    """Train on `count` batches and leave the loop; returns the batches."""
    parameter, seen = torch.ones(1, requires_grad=True), []
    for batch in itertools.islice(loader, count):
        with accumulate([parameter], loader) as micro:
            micro.backward(parameter.sum(), 1)
        seen.append(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
    return seen


def state_after(loader, count):
    consume(loader, count)
    return loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def numbers(size=20, batch_size=2, steps=3, tail="step", **options):
    return wrap(DataLoader(range(size), batch_size, **options), steps, tail=tail)
