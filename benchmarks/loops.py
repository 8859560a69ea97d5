"""Scorecard: each library's usual accumulation, on uneven data and in less usual loops."""

import copy
from functools import partial

import torch.distributed as dist
from torch.utils.data import IterableDataset

from . import libraries, special_loops
from .oracle import big_batch, error, make_job, make_samples

LIBRARIES = {
    "accumctx": "accumctx",
    "Accelerate": "accelerate",
    "Accelerate, counting first": "accelerate_counting_first",
    "Lightning": "lightning",
    "Trainer": "transformers",
    "Ignite": "ignite",
}


class Stream(IterableDataset):
    """Samples with no length."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def usual(library):
    return getattr(libraries, f"with_{LIBRARIES[library]}")


def special(name, library):
    return getattr(special_loops, f"{LIBRARIES[library]}_{name}", None)


def on_samples(train, sizes, masked=False, kind=list):
    """`sizes` has the number of samples of each rank."""
    shards = [make_samples(size, masked=masked, seed=rank) for rank, size in enumerate(sizes)]
    train(job := make_job(kind(shards[dist.get_rank() if dist.is_initialized() else 0])))
    return error(job, big_batch(shards, make_job(None)))


def with_evaluation(train):
    """Against the library's own run, so that its short window is not counted again."""
    train(job := make_job(make_samples(40), evaluate=True))
    train(undisturbed := make_job(make_samples(40)))
    return error(job, undisturbed)


def on_jobs(loop, all_steps=(4,)):
    samples = make_samples(48)
    jobs = [make_job(copy.copy(samples), steps=steps) for steps in all_steps]
    loop(*jobs)
    return max(error(job, big_batch([samples], make_job(None, steps=job.steps))) for job in jobs)


# Each row has its ranks, a function that finds a library's loop, and one that scores that loop.
ROWS = {
    "short last window": (1, usual, partial(on_samples, sizes=[40])),
    "short last batch": (1, usual, partial(on_samples, sizes=[30])),
    "token mean, by default": (1, usual, partial(on_samples, sizes=[32], masked=True)),
    "evaluation left by `break`, pass ends short": (1, usual, with_evaluation),
    "`zero_grad()` first in the block": (1, partial(special, "zero_grad_first"), on_jobs),
    "two models, a block each": (
        1,
        partial(special, "two_models"),
        partial(on_jobs, all_steps=[4, 4]),
    ),
    "two loaders, 4 and 3 steps": (
        1,
        partial(special, "two_loaders"),
        partial(on_jobs, all_steps=[4, 3]),
    ),
    "resume in mid-window": (1, partial(special, "resume"), on_jobs),
    "2 ranks, token mean, by default": (2, usual, partial(on_samples, sizes=[32, 32], masked=True)),
    "2 ranks, streams of 12 and 6 batches": (
        2,
        usual,
        partial(on_samples, sizes=[48, 24], kind=Stream),
    ),
}
