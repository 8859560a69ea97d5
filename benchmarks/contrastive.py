"""Scorecard: a loss in which each query meets every document of the update, on every rank."""

import dataclasses
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_with_gradient
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumctx import accumulate, wrap

from . import libraries
from .libraries import Job
from .oracle import big_batch, error

PAIRS, SCALE = 16, 5.0  # an update has this many pairs on each rank


def info_nce(queries, documents):
    scores = SCALE * F.normalize(queries) @ F.normalize(documents).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


class Retriever(nn.Module):
    """Computes the whole loss. A way may replace how it encodes, and how it gathers."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def encode(self, rows):
        return self.network(rows)

    def gather(self, vectors):
        return vectors

    def forward(self, queries, documents):
        return (info_nce(*(self.gather(self.encode(side)) for side in (queries, documents))),)


def make_job(samples, rows_that_fit):
    torch.manual_seed(0)
    return Job(Retriever(), samples, rows_that_fit, PAIRS // rows_that_fit, lr=0.1)


def score(way, rows_that_fit):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(1)
    pairs = torch.randn(ranks, 2 * PAIRS, 2, 4)
    shards = [[{"queries": q, "documents": d} for q, d in shard] for shard in pairs]
    way(job := make_job(shards[rank], rows_that_fit))
    return error(job, big_batch(shards, make_job(None, PAIRS)))


def in_one_batch(job):
    return dataclasses.replace(job, batch_size=PAIRS, steps=1)


def with_forward_in_chunks(job):
    job.model = job.model.network
    model, optimizer, train = job.replicated(), job.optimizer(), wrap(in_one_batch(job).loader())
    for _ in range(job.passes):
        for batch in train:
            with accumulate(model, train) as micro:
                q = micro.forward_in_chunks(model, batch["queries"], job.batch_size)
                d = micro.forward_in_chunks(model, batch["documents"], job.batch_size)
                micro.backward(info_nce(*micro.all_gather((q, d))))
                micro.step(optimizer)


def with_torch_gather(train, job):
    """For the libraries whose own gather carries no gradient."""
    if dist.is_initialized():
        job.model.gather = lambda vectors: torch.cat(dist_with_gradient.all_gather(vectors))
    train(job)


def with_lightning_gather(job):
    class Gathers:
        def gather(self, vectors):
            return self.all_gather(vectors, sync_grads=True).flatten(end_dim=-2)

        def on_train_start(self):
            self.model.gather = self.gather

    libraries.with_lightning(job, overrides=Gathers)


def with_checkpoints(train, job):
    """No accumulation: torch's checkpoint holds the activations of one slice at a time."""

    def encode(rows):
        slices = rows.split(job.batch_size)
        return torch.cat([checkpoint(job.model.network, s, use_reentrant=False) for s in slices])

    job.model.encode = encode
    train(in_one_batch(job))


def with_sentence_transformers(job):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import (
        CachedMultipleNegativesRankingLoss,
    )

    class Embeds(nn.Sequential):
        def forward(self, features):
            return {"sentence_embedding": super().forward(features["input_ids"])}

    job.model = SentenceTransformer(modules=[Embeds(*job.model.network)], device="cpu")
    loss = CachedMultipleNegativesRankingLoss(
        job.model,
        scale=SCALE,
        mini_batch_size=job.batch_size,
        gather_across_devices=dist.is_initialized(),
    )
    loss.model, optimizer = job.replicated(), job.optimizer()  # as its trainer does
    for _ in range(job.passes):
        for batch in in_one_batch(job).loader():
            loss([{"input_ids": batch[side]} for side in ("queries", "documents")], None).backward()
            optimizer.step()
            optimizer.zero_grad()


_ACCUMULATING = {
    "Accelerate": partial(with_torch_gather, libraries.with_accelerate),
    "Lightning": with_lightning_gather,
    "Trainer": partial(with_torch_gather, libraries.with_transformers),
    "Ignite": partial(with_torch_gather, libraries.with_ignite),
}
WAYS = {
    "accumctx": (with_forward_in_chunks, None),
    **{name: (way, partial(with_checkpoints, way)) for name, way in _ACCUMULATING.items()},
    "sentence-transformers": (with_sentence_transformers, None),
}
