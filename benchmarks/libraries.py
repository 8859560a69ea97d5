"""One training job, written for each library as its own documentation advises."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from accumctx import accumulate, wrap

IGNORED = -100


class Classifier(nn.Module):
    """Gives a network the interface of a transformers model."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        logits = self.network(input_ids).flatten(0, 1)
        count = (labels != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
        return (F.cross_entropy(logits, labels.flatten(), reduction="sum") / count,)


def tokens(batch):
    return (batch["labels"] != IGNORED).sum()


@dataclass
class Job:
    """What to train. The model takes a batch's fields, and its first output is the loss."""

    model: nn.Module
    data: Any  # this rank's samples, in order
    batch_size: int = 4
    steps: int = 4
    passes: int = 3
    collate_fn: Callable | None = None
    evaluate: bool = False  # start an evaluation in mid-window, and leave it after one batch
    lr: float = 0.5
    count: Callable = tokens  # for the loops that count each window first

    def loader(self, kind=DataLoader):
        return kind(self.data, self.batch_size, collate_fn=self.collate_fn)

    def optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.lr)

    def replicated(self):
        return DistributedDataParallel(self.model) if dist.is_initialized() else self.model


def with_accumctx(job, train=None):
    model, optimizer = job.replicated(), job.optimizer()
    train = wrap(job.loader(), job.steps) if train is None else train
    for _ in range(job.passes):
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(model(**batch)[0])
                micro.step(optimizer)
            if job.evaluate and train.state.micro_step == 1:
                next(iter(wrap(job.loader())))


def accelerated(job, steps=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=steps or job.steps)
    model, optimizer = accelerator.prepare(job.model, job.optimizer())
    # The ranks' data is split already, and a prepared loader would split it again.
    loader = job.loader() if dist.is_initialized() else accelerator.prepare(job.loader())
    return accelerator, model, optimizer, loader


def accelerate_block(accelerator, model, optimizer, batch):
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)[0])
        optimizer.step()
        optimizer.zero_grad()


def with_accelerate(job):
    accelerator, model, optimizer, loader = accelerated(job)
    validation = accelerator.prepare(job.loader())
    for _ in range(job.passes):
        for place, batch in enumerate(loader):
            accelerate_block(accelerator, model, optimizer, batch)
            if job.evaluate and place % job.steps == 1:
                next(iter(validation))


def count_first(job, loader, model, optimizer, backward, no_sync):
    """Read a window, count its tokens on all ranks, then train on it."""
    for _ in range(job.passes):
        batches = iter(loader)
        while window := list(itertools.islice(batches, job.steps)):
            count, ranks = sum(map(job.count, window)), 1
            if dist.is_initialized():
                dist.all_reduce(count)
                ranks = dist.get_world_size()
            for place, batch in enumerate(window):
                with no_sync(model) if place + 1 < len(window) else nullcontext():
                    backward(model(**batch, num_items_in_batch=count)[0] * ranks)
                if job.evaluate and place == 1:
                    next(iter(job.loader()))
            optimizer.step()
            optimizer.zero_grad()


def with_accelerate_counting_first(job):
    accelerator, model, optimizer, loader = accelerated(job, steps=1)
    count_first(job, loader, model, optimizer, accelerator.backward, accelerator.no_sync)


def with_fabric(job):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(job.model, job.optimizer())
    loader = fabric.setup_dataloaders(job.loader())
    count_first(job, loader, model, optimizer, fabric.backward, fabric.no_backward_sync)


class NoOverrides:
    """A scenario passes a class of its own, with the methods that a user would override."""


def lightning_parts(job, overrides=NoOverrides, **options):
    import lightning

    class Usual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return self.model(**batch)[0]

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return job.optimizer()

    class Module(overrides, Usual):
        pass

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size() if dist.is_initialized() else 1,
        strategy="ddp" if dist.is_initialized() else "auto",
        max_epochs=job.passes,
        accumulate_grad_batches=job.steps,
        use_distributed_sampler=False,
        val_check_interval=2 if job.evaluate else None,
        limit_val_batches=int(job.evaluate),
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    return trainer, Module()


def with_lightning(job, callbacks=(), loader=None, overrides=NoOverrides, **fit):
    trainer, module = lightning_parts(job, overrides, callbacks=list(callbacks))
    trainer.fit(module, loader or job.loader(), job.loader() if job.evaluate else None, **fit)


def with_transformers(
    job,
    order="sequential",
    callbacks=(),
    folder=None,
    resume=None,
    overrides=NoOverrides,
    **options,
):
    import transformers

    class Trainer(overrides, transformers.Trainer):
        def get_train_dataloader(self):  # as in `accelerated`
            return job.loader() if dist.is_initialized() else super().get_train_dataloader()

    optimizer = job.optimizer()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            folder or scratch,
            use_cpu=True,
            per_device_train_batch_size=job.batch_size,
            gradient_accumulation_steps=job.steps,
            num_train_epochs=job.passes,
            max_steps=3 * job.passes if isinstance(job.data, IterableDataset) else -1,
            train_sampling_strategy=order,
            max_grad_norm=0,
            eval_strategy="steps" if job.evaluate else "no",
            eval_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
            **{"logging_strategy": "no"} | options,
        )
        trainer = Trainer(
            job.model,
            arguments,
            job.collate_fn or torch.utils.data.default_collate,
            job.data,
            job.data[:1] if job.evaluate else None,
            optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)),
            callbacks=list(callbacks),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume)
    return trainer


def ignite_engine(job):
    from ignite.engine import create_supervised_trainer

    model = job.replicated()
    return create_supervised_trainer(
        model,
        job.optimizer(),
        lambda loss, _: loss,
        prepare_batch=lambda batch, **_: (batch, None),
        model_fn=lambda model, batch: model(**batch)[0],
        gradient_accumulation_steps=job.steps,
    )


def with_ignite(job):
    from ignite.engine import Engine, Events

    engine, evaluator = ignite_engine(job), Engine(lambda engine, batch: None)
    if job.evaluate:
        event = Events.ITERATION_COMPLETED(every=2)
        engine.add_event_handler(event, lambda: evaluator.run(job.loader(), epoch_length=1))
    engine.run(job.loader(), job.passes)
