"""Batches that are cut unevenly over ranks, blocks that cut them, and the whole batch's run."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import (
    assert_same,
    chunked,
    errors,
    joined,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)

CHUNK = 4


def hands_of(*rows):
    """Different batches for each rank, with these numbers of rows."""
    seeds = itertools.count()
    return [[list(make_data(size, next(seeds))[:]) for size in sizes] for sizes in rows]


# Each rank in turn has more chunks, or only one. Rank 1 ends with a whole window of filler.
HANDS = hands_of([13, 3, 9, 6, 5], [6, 11, 2])


class Counting(nn.Sequential):
    """The shared model, with a buffer that counts the rows it has seen."""

    def __init__(self, *layers):
        super().__init__(*(layers or make_model()))
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Encoder(nn.Module):
    """A tower, and a temperature that its forward does not use."""

    def __init__(self, tower=None):
        super().__init__()
        self.tower = Counting() if tower is None else tower
        self.temperature = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))

    def forward(self, x):
        return self.tower(x)


def temperature_of(model):
    return next((p for name, p in model.named_parameters() if "temperature" in name), 0.3)


# Each of these returns a loss and its weight.


def per_sample(model, batch):
    return sample_loss(model, batch), None


def per_token(model, batch):
    return token_loss(model, batch), batch[2].sum()


def summed(model, batch):
    return (errors(model, batch) * batch[2]).sum() / 100, None


def info_nce(model, queries, keys, reduction="mean"):
    logits = queries.squeeze(-1) @ keys.squeeze(-1).T * temperature_of(model)
    loss = (logits.logsumexp(1) - logits.diagonal()).sum()
    return loss / (len(logits) if reduction == "mean" else 10)


def contrastive(model, batch):
    return info_nce(model, model(batch[0]), batch[1]), None


# Blocks


def backward_in_chunks(loss_fn=per_token, size=CHUNK, *, sort=False, reduction=None):
    def block(micro, model, batch):
        lengths = batch[2].sum(1) if sort else None
        micro.backward_in_chunks(
            lambda chunk: loss_fn(model, chunk), batch, size, lengths=lengths, reduction=reduction
        )

    return block


def chunked_contrastive(micro, model, batch):
    queries = micro.forward_in_chunks(model, batch[0], CHUNK, lengths=batch[2].sum(1))
    micro.backward(info_nce(model, *micro.all_gather((queries, batch[1]))))


def plain_contrastive(micro, model, batch):
    micro.backward(info_nce(model, *micro.all_gather((model(batch[0]), batch[1]))))


# The comparison


def whole_batches(start, loss_fn, hands, steps, *, samples_meet=False, reduction="mean"):
    """Plain PyTorch's model, and each window's loss and weight.

    Where `samples_meet`, the ranks' batches at one place in the window make one loss.
    """
    model, log = copy.deepcopy(start), []
    optimizer = sgd(model)
    places = [joined(filter(None, place)) for place in itertools.zip_longest(*hands)]
    for window in chunked(places, steps):
        optimizer.zero_grad()
        losses, weights = [], []
        for batch in window if samples_meet else [joined(window)]:
            loss, weight = loss_fn(model, batch)
            losses.append(loss)
            weights.append(len(batch[0]) if weight is None else float(weight))
        shares = [weight / sum(weights) if reduction == "mean" else 1 for weight in weights]
        loss = sum(loss * share for loss, share in zip(losses, shares, strict=True))
        loss.backward()
        optimizer.step()
        log += [loss.item(), sum(weights)]
    return model, log


def run(model, block, batches=None, steps=1, group=None, **options):
    """Trains the model, and returns each window's loss and weight."""
    batches = HANDS[dist.get_rank()] if batches is None else batches
    loader, optimizer, log = wrap(batches, steps, group=group), sgd(model), []
    for batch in loader:
        with accumulate(model, loader, **options) as micro:
            block(micro, model, batch)
            micro.step(optimizer)
        if micro.sync_gradients:
            log += [micro.window_loss.item(), micro.window_weight]
    return log


def assert_matches(model, log, wanted):
    assert log == pytest.approx(wanted[1], rel=1e-10), (log, wanted[1])
    assert_same(model, wanted[0])
