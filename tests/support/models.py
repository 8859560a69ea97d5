"""Models, and parts of models, that tests of several areas train."""

import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumctx import accumulate
from tests.support.oracle import TOKENS, joined, make_model, sgd


class Dies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise KeyboardInterrupt


class Fused(torch.autograd.Function):
    """Hides how a loss was made, as a compiled or fused one does."""

    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def normed():
    return nn.Sequential(nn.BatchNorm1d(TOKENS).double(), make_model())


class Lookup(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.rest = nn.Embedding(9, 3, sparse=sparse).double(), make_model()

    def forward(self, x):
        return self.rest(self.table(x[..., 0].abs().mul(2).long()))


def compiled(module):
    # Inductor needs a C++ compiler and far longer, so it is run on request.
    return torch.compile(module, backend=os.environ.get("COMPILE_BACKEND", "aot_eager"))


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


class Recomputed(nn.Sequential):
    """The shared model, with its last layer in a reentrant checkpoint."""

    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)


class Gan:
    def __init__(self):
        torch.manual_seed(0)
        self.g, self.d = nn.Linear(3, 3).double(), make_model()
        self.g_optimizer, self.d_optimizer = sgd(self.g), sgd(self.d)

    def d_loss(self, batch):
        fake = self.g(batch[0].flip(-1)).detach()
        return (self.d(batch[0]) - 1).square().mean() + self.d(fake).square().mean()

    def g_loss(self, batch):
        return (self.d(self.g(batch[0].flip(-1))) - 1).square().mean()

    def plain(self, windows, *, alternate=False):
        for window in windows:
            self.d_loss(joined(window)).backward()
            if alternate:
                self.d_optimizer.step()
            self.g_loss(joined(window)).backward(inputs=list(self.g.parameters()))
            if not alternate:
                self.d_optimizer.step()
            self.g_optimizer.step()
            self.g.zero_grad()
            self.d.zero_grad()
        return self

    def accumulated(self, loader, *, isolate=True, alternate=False, scaler=None):
        for batch in loader:
            with accumulate(self.d, loader, scaler=scaler) as d:
                d.backward(self.d_loss(batch))
                if alternate:
                    d.step(self.d_optimizer)
            with accumulate(self.g, loader, scaler=scaler) as g:
                g.backward(self.g_loss(batch), inputs=self.g.parameters() if isolate else None)
            if not alternate:
                scale = scaler and scaler.get_scale()
                d.step(self.d_optimizer)
                assert scale == (scaler and scaler.get_scale())
            g.step(self.g_optimizer)
        return self

    def weights(self):
        return [*self.g.parameters(), *self.d.parameters()]


def deep():
    """Twelve parameters. The four that the guards always watch leave out layers 2 and 4."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)), nn.Linear(3, 1)).double()
