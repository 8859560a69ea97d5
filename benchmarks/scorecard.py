"""Which library gives the big batch's weights, scenario by scenario."""

import copy
import itertools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, default_collate

from . import libraries, processes, special_loops
from .libraries import IGNORED, Classifier, Job
from .timing import table

HANG_SECONDS = 45  # a run that does not hang takes a fraction of this, imports included
LIBRARIES = {
    "accumctx": "accumctx",
    "Accelerate": "accelerate",
    "Accelerate, counting first": "accelerate_counting_first",
    "Lightning": "lightning",
    "Trainer": "transformers",
    "Ignite": "ignite",
}


def make_samples(count, *, masked=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, 4, generator=generator, dtype=torch.float64)
    labels = torch.randint(3, (count, 8), generator=generator)
    if masked:
        labels[torch.arange(8) > torch.randint(8, (count, 1), generator=generator)] = IGNORED
    return [{"input_ids": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def make_job(samples, **options):
    torch.manual_seed(0)
    return Job(Classifier(nn.Linear(4, 3).double()), samples, **options)


def big_batch(shards, steps=4):
    """Plain PyTorch on each window of all ranks' samples."""
    job = make_job(None, steps=steps)
    optimizer, size = job.optimizer(), job.batch_size * steps
    for _, start in itertools.product(range(job.passes), range(0, max(map(len, shards)), size)):
        window = [sample for shard in shards for sample in shard[start : start + size]]
        job.model(**default_collate(window))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return job


def error(found, wanted):
    found, wanted = (nn.utils.parameters_to_vector(j.model.parameters()) for j in (found, wanted))
    return ((found - wanted).norm() / wanted.norm()).item()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def on_one_process(library):
    train, errors = getattr(libraries, f"with_{library}"), {}
    for name, samples in {
        "short last window": make_samples(40),
        "short last batch": make_samples(30),
        "token mean": make_samples(32, masked=True),
    }.items():
        train(job := make_job(samples))
        errors[name] = error(job, big_batch([samples]))

    # Against the library's own run, so that its short window is not counted again.
    train(job := make_job(make_samples(40), evaluate=True))
    train(undisturbed := make_job(make_samples(40)))
    errors["evaluation left by `break`, pass ends short"] = error(job, undisturbed)

    samples = make_samples(48)
    for name, loop, all_steps in [
        ("`zero_grad()` first in the block", "zero_grad_first", [4]),
        ("two models, a block each", "two_models", [4, 4]),
        ("two loaders, 4 and 3 steps", "two_loaders", [4, 3]),
        ("resume in mid-window", "resume", [4]),
    ]:
        errors[name] = None
        if loop := getattr(special_loops, f"{library}_{loop}", None):
            jobs = [make_job(copy.copy(samples), steps=steps) for steps in all_steps]
            loop(*jobs)
            errors[name] = max(error(job, big_batch([samples], job.steps)) for job in jobs)
    return errors


def on_two_ranks(library, scenario):
    dist.init_process_group("gloo")
    if scenario == "tokens":
        shards = [make_samples(32, masked=True, seed=seed) for seed in (0, 1)]
        job = make_job(shards[dist.get_rank()])
    else:
        shards = [make_samples(48), make_samples(24, seed=1)]
        job = make_job(Stream(shards[dist.get_rank()]))
    getattr(libraries, f"with_{library}")(job)
    if dist.is_initialized():
        dist.barrier()  # a rank that finishes early must not end its peer's wait by exiting
    return error(job, big_batch(shards))


def cell(library, *scenario):
    try:
        return processes.run(__name__, library, *scenario, ranks=2, timeout=HANG_SECONDS)
    except RuntimeError as failure:
        print(failure, file=sys.stderr)
        return "crash"


def shown(value):
    if value is None or isinstance(value, str):
        return value or "n/a"
    return "ok" if value < 1e-12 else f"{value:.1g}" if value < 0.01 else f"{value:.2f}"


def main(peers):
    columns = {}
    for title, library in itertools.islice(LIBRARIES.items(), None if peers else 1):
        columns[title] = processes.run(__name__, library) | {
            "2 ranks, token mean": cell(library, "tokens"),
            "2 ranks, streams of 12 and 6 batches": cell(library, "streams"),
        }
    rows = [[row, *(shown(c[row]) for c in columns.values())] for row in columns["accumctx"]]
    table(["scenario", *columns], rows)


if __name__ == "__main__":
    processes.report((on_two_ranks if sys.argv[2:] else on_one_process)(*sys.argv[1:]))
