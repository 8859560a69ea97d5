"""Scorecard: memory runs out in the middle of a backward, two updates into the run."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap

from . import libraries, processes
from .libraries import Job
from .oracle import big_batch, error, make_samples

ROWS = 16  # in an update. They fit, except that the batch of one long sample must be cut in four
LONG_SAMPLE, LONG = 2 * ROWS + 9, 4


class Limited(nn.Module):
    """Fails if rows x longest is over `memory`, once its last layer has got its gradient."""

    def __init__(self, memory):
        super().__init__()
        self.first, self.last, self.memory = nn.Linear(4, 4), nn.Linear(4, 3), memory
        self.failures = 0

    def run_out(self, _):
        self.failures += 1
        torch.empty(2**60, dtype=torch.uint8)  # so that the error is the allocator's own

    def forward(self, input_ids, labels, length):
        hidden = self.first(input_ids).tanh()
        if len(length) * length.max() > self.memory:
            hidden.register_hook(self.run_out)
        return (F.cross_entropy(self.last(hidden).flatten(0, 1), labels.flatten()),)


def make_job(memory):
    samples = [sample | {"length": 1} for sample in make_samples(4 * ROWS)]
    samples[LONG_SAMPLE]["length"] = LONG
    torch.manual_seed(0)
    return Job(Limited(memory), samples, ROWS, steps=1)


def score(way):
    way(job := make_job(memory=ROWS))
    assert job.model.failures, "memory never ran out"
    return error(job, big_batch([job.data], make_job(memory=torch.inf)))


def with_auto_chunks(job):
    train, optimizer = wrap(job.loader()), job.optimizer()
    for _ in range(job.passes):
        for batch in train:
            with accumulate(job.model, train) as micro:
                micro.backward_in_chunks(lambda chunk: job.model(**chunk)[0], batch, "auto")
                micro.step(optimizer)


def backward_in_slices(size, model, batch, backward):
    model.zero_grad()  # a failed attempt leaves a part of its gradient behind
    for start in range(0, ROWS, size):
        part = {name: field[start : start + size] for name, field in batch.items()}
        backward(model(**part)[0] * (len(part["labels"]) / ROWS))


def with_find_executable_batch_size(job):
    """Around one update. Around the whole run, as its manual has it, it would start again."""
    from accelerate import find_executable_batch_size

    accelerator, model, optimizer, loader = libraries.accelerated(job)
    backward = find_executable_batch_size(backward_in_slices, starting_batch_size=ROWS)
    for _ in range(job.passes):
        for batch in loader:
            backward(model, batch, accelerator.backward)
            optimizer.step()


def with_lightning_tuner(job):
    """Each trial is a whole pass, since the default of three batches could miss the long sample."""
    from lightning.pytorch.tuner import Tuner

    class Tunable:
        batch_size, validation_step = ROWS, None

        def train_dataloader(self):
            return DataLoader(job.data, self.batch_size)

    trainer, module = libraries.lightning_parts(job, Tunable, default_root_dir=processes.folder())
    size = Tuner(trainer).scale_batch_size(module, steps_per_trial=len(job.data), max_val=ROWS)
    libraries.with_lightning(dataclasses.replace(job, batch_size=size, steps=ROWS // size))


def backward_with_retries(model, batch, backward):
    size = ROWS
    while True:
        try:
            return backward_in_slices(size, model, batch, backward)
        except RuntimeError as failure:
            if size == 1 or "can't allocate memory" not in str(failure):
                raise
            size //= 2


class Retries:
    """For the Trainer."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        backward_with_retries(model, inputs, self.accelerator.backward)
        return torch.zeros(())  # only logged


def ignite_with_retries(job):
    from ignite.engine import Engine

    optimizer = job.optimizer()

    def update(engine, batch):
        backward_with_retries(job.model, batch, torch.Tensor.backward)
        optimizer.step()

    Engine(update).run(job.loader(), job.passes)


WAYS = {
    "accumctx": (with_auto_chunks, None),
    "Accelerate": (with_find_executable_batch_size, None),
    "Lightning": (with_lightning_tuner, None),
    "Trainer": (
        partial(libraries.with_transformers, auto_find_batch_size=True),
        partial(libraries.with_transformers, overrides=Retries),
    ),
    "Ignite": (None, ignite_with_retries),
}
