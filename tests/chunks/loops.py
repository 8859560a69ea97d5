"""Small loops that the tests of chunks share."""

from contextlib import contextmanager

import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import TOKENS, make_model, sample_loss, sgd, token_loss


@contextmanager
def block(model, **options):
    """The one block of a window, for a test that brings its own batch."""
    loader = wrap([None])
    for _ in loader:
        with accumulate(model, loader, **options) as micro:
            yield micro


def by_tokens(model, chunk):
    return token_loss(model, chunk), chunk[2].sum()


def train_in_chunks(loader, *caps, model=None, loss_fn=sample_loss, options=None, **keywords):
    """Returns the model, and each block's `chunk_size`."""
    model = make_model() if model is None else model
    optimizer, sizes = sgd(model), []
    for batch in loader:
        with accumulate(model, loader, **(options or {})) as micro:
            micro.backward_in_chunks(lambda chunk: loss_fn(model, chunk), batch, *caps, **keywords)
            micro.step(optimizer)
        sizes.append(micro.chunk_size)
    return model, sizes


class Drift(nn.Module):
    """Its output depends on a buffer that each forward replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        self.gain = 0.5 * self.gain + x.detach().abs().mean()
        return x * self.gain


class Cached(nn.Module):
    """As dynamic RoPE does, it keeps a table in a buffer and that table's length beside it."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.zeros(()))

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], torch.tensor(1 / x.shape[1])
        return x + self.table


def restless(*, batch_norm=False):
    """A model whose forward draws random numbers and moves its buffers."""
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 8))
    norm = nn.BatchNorm1d(TOKENS) if batch_norm else nn.Identity()
    return nn.Sequential(first, norm, Drift(), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1)).double()


def grads(model):
    return [param.grad for param in model.parameters()]
