"""Scorecard: a loss of two terms, each a mean over its own labels."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from accumctx import accumulate, wrap

from . import libraries
from .libraries import IGNORED, Job
from .oracle import big_batch, error, make_samples


def counts(batch):
    return torch.stack([(batch[name] != IGNORED).sum() for name in ("labels", "tags")])


class TwoTerms(nn.Module):
    """Divides each term by its count in this batch, unless it is given two others."""

    def __init__(self):
        super().__init__()
        self.network = nn.Linear(4, 6)

    def forward(self, input_ids, labels, tags, num_items_in_batch=None, **_):
        heads = self.network(input_ids).flatten(0, 1).chunk(2, dim=1)
        sums = [
            F.cross_entropy(logits, targets.flatten(), reduction="sum")
            for logits, targets in zip(heads, (labels, tags), strict=True)
        ]
        if num_items_in_batch is None:
            num_items_in_batch = counts({"labels": labels, "tags": tags})
        return ((torch.stack(sums) / num_items_in_batch).sum(),)


def make_job():
    words, tags = (make_samples(32, masked=True, seed=seed) for seed in (0, 1))
    samples = [word | {"tags": tag["labels"]} for word, tag in zip(words, tags, strict=True)]
    torch.manual_seed(0)
    return Job(TwoTerms(), samples, count=counts)


def score(way):
    way(job := make_job())
    return error(job, big_batch([job.data], make_job()))


def with_totals(job):
    def totals(batch):
        return dict(zip(("labels", "tags"), counts(batch), strict=True))

    train, optimizer = wrap(job.loader(), job.steps, totals=totals), job.optimizer()
    for _ in range(job.passes):
        for batch in train:
            with accumulate(job.model, train) as micro:
                both = torch.tensor([micro.totals["labels"], micro.totals["tags"]])
                micro.backward(job.model(**batch, num_items_in_batch=both)[0], reduction="sum")
                micro.step(optimizer)


class CountsBoth:
    """For the Trainer, which hands the model whatever this method counts."""

    def get_batch_samples(self, *arguments):
        window, _ = super().get_batch_samples(*arguments)
        return window, sum(map(counts, window))


def counted_in_the_data(train, job):
    """Each batch brings its window's counts, over the steps that the library will divide by."""
    batches = list(job.loader())
    for start in range(0, len(batches), job.steps):
        window = batches[start : start + job.steps]
        for batch in window:
            batch["num_items_in_batch"] = sum(map(counts, window)) / job.steps
    train(dataclasses.replace(job, data=batches, batch_size=None))


WAYS = {
    "accumctx": (with_totals, None),
    "Accelerate": (libraries.with_accelerate_counting_first, None),
    "Lightning": (libraries.with_lightning, partial(counted_in_the_data, libraries.with_lightning)),
    "Trainer": (partial(libraries.with_transformers, overrides=CountsBoth), None),
    "Ignite": (libraries.with_ignite, partial(counted_in_the_data, libraries.with_ignite)),
}
