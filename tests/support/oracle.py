"""The big batch in plain PyTorch, in float64 with SGD, and the small problem that tests share."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accumctx import accumulate

TOKENS = 10


def make_data(size, seed=0):
    """Inputs, targets and a mask that scores 1 to 10 tokens of each sample."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, TOKENS, 3, generator=generator, dtype=torch.float64)
    y = torch.randn(size, TOKENS, generator=generator, dtype=torch.float64)
    scored = torch.randint(1, TOKENS + 1, (size, 1), generator=generator)
    return TensorDataset(x, y, torch.arange(TOKENS) < scored)


def make_model(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def make_loader(size, batch_size, **options):
    return DataLoader(make_data(size), batch_size, **options)


def make_batches(count, batch_size=2, seed=0):
    data = make_data(count * batch_size, seed)
    return [data[n * batch_size : (n + 1) * batch_size] for n in range(count)]


def sgd(model, lr=0.1):
    params = model.parameters() if isinstance(model, nn.Module) else model
    return torch.optim.SGD(params, lr=lr, momentum=0.5)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def errors(model, batch):
    return (model(batch[0]).squeeze(-1) - batch[1]).square()


def sample_loss(model, batch):
    return errors(model, batch).mean()


def token_loss(model, batch):
    """NaN, with NaN gradients, for a batch that scores no token."""
    return (errors(model, batch) * batch[2]).sum() / batch[2].sum()


def miscounted_loss(model, batch):
    """A mean over tokens, with its samples as the weight."""
    return token_loss(model, batch), len(batch[0])


def chunked(items, size):
    items = list(items)
    return [items[start : start + size] for start in range(0, len(items), size)]


def joined(batches):
    return [torch.cat(field) for field in zip(*batches, strict=True)]


def big_batch(windows, loss_fn=sample_loss, model=None, *, clip=None, schedule=None, log=None):
    """The model after one plain update for each window, which is a list of batches."""
    model = make_model() if model is None else copy.deepcopy(model)
    optimizer = sgd(model)
    scheduler = schedule(optimizer) if schedule else None
    for window in windows:
        optimizer.zero_grad()
        loss = loss_fn(model, joined(window))
        loss.backward()
        norm = None if clip is None else nn.utils.clip_grad_norm_(model.parameters(), clip).item()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if log is not None:
            log.append((loss.item(), norm))
    return model


def train_on(model, loader, batch, optimizer, scheduler=None, *, tokens=False, clip=None, **block):
    """The ordinary block."""
    with accumulate(model, loader, **block) as micro:
        if tokens:
            micro.backward(token_loss(model, batch), weight=batch[2].sum())
        else:
            micro.backward(sample_loss(model, batch))
        micro.step(optimizer, scheduler, max_grad_norm=clip)
    return micro


def train(loader, passes=1, model=None, *, schedule=None, **options):
    """The ordinary loop."""
    model = make_model() if model is None else model
    optimizer = sgd(model)
    scheduler = schedule(optimizer) if schedule else None
    for _ in range(passes):
        for batch in loader:
            train_on(model, loader, batch, optimizer, scheduler, **options)
    return model


def flat(tensors):
    tensors = tensors.parameters() if isinstance(tensors, nn.Module) else tensors
    whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return torch.cat([tensor.detach().to_dense().flatten().cpu().double() for tensor in whole])


def distance(found, wanted):
    return ((flat(found) - flat(wanted)).norm() / flat(wanted).norm()).item()


def assert_same(found, wanted):
    assert distance(found, wanted) < 1e-10
