"""The scorecard's data, and the big batch that every library is held against."""

import itertools

import torch
from torch import nn
from torch.utils.data import default_collate

from .libraries import IGNORED, Classifier, Job


def make_samples(count, *, masked=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, 4, generator=generator)
    labels = torch.randint(3, (count, 8), generator=generator)
    if masked:
        labels[torch.arange(8) > torch.randint(8, (count, 1), generator=generator)] = IGNORED
    return [{"input_ids": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def make_job(samples, **options):
    torch.manual_seed(0)
    return Job(Classifier(nn.Linear(4, 3, dtype=torch.float32).double()), samples, **options)


def windows(shards, job):
    """Each window of all ranks' samples, as one batch."""
    size = job.batch_size * job.steps
    for _, start in itertools.product(range(job.passes), range(0, max(map(len, shards)), size)):
        yield default_collate([each for shard in shards for each in shard[start : start + size]])


def big_batch(shards, job):
    """Trains an untouched job in plain PyTorch."""
    optimizer = job.optimizer()
    for window in windows(shards, job):
        job.model(**window)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return job


def error(found, wanted):
    found, wanted = (nn.utils.parameters_to_vector(j.model.parameters()) for j in (found, wanted))
    return ((found - wanted).norm() / wanted.norm()).item()
