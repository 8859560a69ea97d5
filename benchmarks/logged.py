"""Scorecard: a mean over tokens, logged while training on two ranks.

The learning rate is 0, so that a library's error in the gradient is not counted again. Each way
returns what it logged: a number for each window, or for each pass.
"""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F

from accumctx import Meter, accumulate, wrap

from . import libraries
from .libraries import IGNORED
from .oracle import make_job, make_samples, windows

WINDOWS = 2  # in a pass


def loss(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).double()


def score(way, metric, per_pass):
    shards = [make_samples(16 * WINDOWS, masked=True, seed=seed) for seed in (0, 1)]
    job = make_job(shards[dist.get_rank()], lr=0.0)

    @torch.no_grad()
    def values(batch):
        """The metric of each token that has a label."""
        kept = batch["labels"] != IGNORED
        return metric(job.model.network(batch["input_ids"])[kept], batch["labels"][kept])

    wanted = [values(window) for window in windows(shards, job)]
    wanted = torch.stack([torch.cat(part).mean() for part in periods(wanted, per_pass)])
    found = torch.tensor([float(value) for value in way(job, values, per_pass)])
    assert found.shape == wanted.shape
    return ((found - wanted).norm() / wanted.norm()).item()


def periods(each_window, per_pass):
    size = WINDOWS if per_pass else 1
    return [each_window[start : start + size] for start in range(0, len(each_window), size)]


def batches_in_period(job, per_pass):
    return job.steps * (WINDOWS if per_pass else 1)


def with_meter(job, values, per_pass):
    model, optimizer, train = job.replicated(), job.optimizer(), wrap(job.loader(), job.steps)
    meter, logged = Meter(), []
    for batch in itertools.chain(*[train] * job.passes):
        with accumulate(model, train) as micro:
            each = values(batch)
            micro.backward(model(**batch)[0], metrics={"metric": (each.mean(), len(each))})
            micro.step(optimizer)
        meter.add(micro)
        if micro.every(WINDOWS if per_pass else 1):
            logged.append(meter.pop()["metric"])
    return logged


def with_gather_for_metrics(job, values, per_pass):
    accelerator, model, optimizer, loader = libraries.accelerated(job)
    logged, seen = [], []
    for place, batch in enumerate(itertools.chain(*[loader] * job.passes), start=1):
        libraries.accelerate_block(accelerator, model, optimizer, batch)
        seen += accelerator.gather_for_metrics(values(batch).tolist())
        if place % batches_in_period(job, per_pass) == 0:
            logged.append(sum(seen) / len(seen))
            seen.clear()
    return logged


def with_lightning_log(job, values, per_pass):
    """`self.log` weights a pass's batches. For a window it gives only the last, so torchmetrics."""
    from torchmetrics import MeanMetric

    logged, mean = [], MeanMetric().set_dtype(torch.float64)

    class LogsPasses:
        def on_train_batch_end(self, outputs, batch, place):
            each = values(batch)
            options = {"on_step": False, "on_epoch": True, "sync_dist": True}
            self.log("metric", each.mean(), batch_size=len(each), **options)

        def on_train_epoch_end(self):
            logged.append(self.trainer.callback_metrics["metric"])

    class LogsWindows:
        def on_train_batch_end(self, outputs, batch, place):
            mean.update(values(batch))
            if (place + 1) % job.steps == 0:
                logged.append(mean.compute())
                mean.reset()

    libraries.with_lightning(job, overrides=LogsPasses if per_pass else LogsWindows)
    return logged


def with_trainer_log(job, values, per_pass):
    """In training the Trainer logs its loss, and no metric of the user's."""
    strategy = "epoch" if per_pass else "steps"
    trainer = libraries.with_transformers(job, logging_strategy=strategy, logging_steps=1)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def trainer_with_gather(job, values, per_pass):
    seen = []

    class Gathers:
        def compute_loss(self, model, inputs, **options):
            seen.append(self.accelerator.gather_for_metrics(values(inputs).tolist()))
            return super().compute_loss(model, inputs, **options)

    libraries.with_transformers(job, overrides=Gathers)
    size = batches_in_period(job, per_pass)
    parts = (itertools.chain(*seen[start : start + size]) for start in range(0, len(seen), size))
    return [torch.tensor(list(part)).mean() for part in parts]


def with_ignite_metric(job, values, per_pass):
    from ignite.engine import Events
    from ignite.metrics import Average, EpochWise, MetricUsage

    engine, logged = libraries.ignite_engine(job), []
    each_window = MetricUsage(
        started=Events.ITERATION_STARTED(lambda _, number: number % job.steps == 1),
        completed=Events.ITERATION_COMPLETED(every=job.steps),
        iteration_completed=Events.ITERATION_COMPLETED,
    )
    usage = EpochWise() if per_pass else each_window
    Average(lambda _: values(engine.state.batch)[:, None]).attach(engine, "metric", usage)
    engine.add_event_handler(usage.COMPLETED, lambda: logged.append(engine.state.metrics["metric"]))
    engine.run(job.loader(), job.passes)
    return logged


LOSS_WAYS = {
    "accumctx": (with_meter, None),
    "Accelerate": (with_gather_for_metrics, None),
    "Lightning": (with_lightning_log, None),
    "Trainer": (with_trainer_log, trainer_with_gather),
    "Ignite": (with_ignite_metric, None),
}
METRIC_WAYS = LOSS_WAYS | {"Trainer": (None, trainer_with_gather)}
