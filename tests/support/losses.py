"""A small tagger, and losses on it for each thing that a loss can be the mean of."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accumctx import accumulate
from tests.support.models import Fused
from tests.support.oracle import make_data, sgd

CLASSES, WINDOW = 5, 12
UNEVEN = [3, 1, 6, 2]


def tagged(size=2 * WINDOW):
    """Inputs, targets, a mask, and labels that are -100 outside the mask."""
    x, y, mask = make_data(size).tensors
    return TensorDataset(x, y, mask, ((7 * y).long() % CLASSES).masked_fill(~mask, -100))


DATA = tagged()


def tagger():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, CLASSES)).double()


def split(sizes=UNEVEN, data=DATA):
    """A DataLoader that cuts every window of 12 samples into batches of these sizes."""
    rows = torch.arange(len(data)).split(sizes * (len(data) // WINDOW))
    return DataLoader(data, batch_sampler=[each.tolist() for each in rows])


def whole(data=DATA):
    """The windows, for `big_batch`."""
    return [[batch] for batch in DataLoader(data, WINDOW)]


def fit(loader, loss_fn, model=None, *, weight=None, scaler=None, log=None, **options):
    """The ordinary loop. `weight` is a function of the batch."""
    model = tagger() if model is None else model
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(loss_fn(model, batch), weight and weight(batch), **options)
            micro.step(optimizer)
        if log is not None and micro.sync_gradients:
            log.append((micro.window_loss.item(), micro.window_weight))
    return model


def samples(batch):
    return len(batch[0])


def tokens(batch):
    return batch[2].sum()


def class_weights(batch):
    return torch.arange(1, CLASSES + 1, device=batch[0].device).to(batch[0].dtype) / 3


def each_token(model, batch):
    return (model(batch[0]) - batch[1][..., None]).square().sum(-1)


def each_sample(model, batch):
    return each_token(model, batch).mean(1)


def first_logits(model, batch):
    return model(batch[0][:, 0])


def token_mean(model, batch, **options):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[3].flatten(), **options)


def sample_mean(model, batch, **options):
    return F.cross_entropy(first_logits(model, batch), batch[3][:, 0], **options)


def class_weighted(model, batch):
    return sample_mean(model, batch, weight=class_weights(batch))


def mask_mean(model, batch):
    return (each_token(model, batch) * batch[2]).sum() / tokens(batch)


def selection_mean(model, batch):
    return each_token(model, batch)[batch[2]].mean()


def fused(model, batch):
    return Fused.apply(token_mean(model, batch))


def two_denominators(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[3].flatten()) + logits[:, 0].square().mean()


def count(batch):
    return {"tokens": tokens(batch), "samples": samples(batch)}


def two_shares(model, batch, totals):
    """What `two_denominators` becomes under `totals=count`."""
    logits = model(batch[0])
    summed = F.cross_entropy(logits.flatten(0, 1), batch[3].flatten(), reduction="sum")
    return summed / totals["tokens"] + logits[:, 0].square().mean(1).sum() / totals["samples"]


MAIN = {
    "tokens": token_mean,
    "mask": mask_mean,
    "selection": selection_mean,
    "class weights": class_weighted,
}


def clamped(total):
    """A mean over tokens, with the usual guard against a batch that has none."""
    return lambda model, batch: total(model, batch) / batch[2].sum().clamp(min=1)


CLAMPED = {
    "mask": clamped(lambda model, batch: (each_token(model, batch) * batch[2]).sum()),
    "selection": clamped(lambda model, batch: each_token(model, batch)[batch[2]].sum()),
    "labels": clamped(
        lambda model, b: F.cross_entropy(model(b[0]).flatten(0, 1), b[3].flatten(), reduction="sum")
    ),
}


def few_tokens():
    """Of a window's batches, the first scores nothing and the last one token."""
    data, rows = tagged(), torch.arange(WINDOW).split(UNEVEN)
    _, _, scored, labels, *_ = data.tensors
    for emptied in rows[0], rows[-1]:
        scored[emptied], labels[emptied] = False, -100
    scored[WINDOW - 1, 0], labels[WINDOW - 1, 0] = True, 1
    return data
