"""Scorecard loops beyond the ordinary one, for each library that can express them."""

import dataclasses
import itertools
from contextlib import suppress

import torch

from accumctx import accumulate, wrap

from . import libraries, processes
from .libraries import accelerate_block, accelerated, ignite_engine

SAVE_AFTER = 6  # micro-batches: half-way through the second window


class Killed(Exception):
    pass


def forget(job):
    """As in a new process: the weights must come from the checkpoint, and gradients are gone."""
    job.model.zero_grad()
    job.model.network.reset_parameters()


def accumctx_block(job, train, optimizer, batch):
    with accumulate(job.model, train) as micro:
        micro.backward(job.model(**batch)[0])
        micro.step(optimizer)


def accumctx_zero_grad_first(job):
    train = wrap(job.loader(), job.steps)
    optimizer = train.gate(job.optimizer())
    for batch in itertools.chain(*[train] * job.passes):
        with accumulate(job.model, train) as micro:
            optimizer.zero_grad()
            micro.backward(job.model(**batch)[0])
            optimizer.step()


def accumctx_two_models(*jobs):
    train, optimizers = wrap(jobs[0].loader(), jobs[0].steps), [job.optimizer() for job in jobs]
    for batch in itertools.chain(*[train] * jobs[0].passes):
        for job, optimizer in zip(jobs, optimizers, strict=True):
            accumctx_block(job, train, optimizer, batch)


def accumctx_two_loaders(*jobs):
    runs = [(job, wrap(job.loader(), job.steps), job.optimizer()) for job in jobs]
    for _ in range(jobs[0].passes):
        for batches in zip(*(run[1] for run in runs), strict=True):
            for run, batch in zip(runs, batches, strict=True):
                accumctx_block(*run, batch)


def accumctx_resume(job):
    train, path = wrap(job.loader(), job.steps), processes.folder() / "state.pt"
    for batch in itertools.islice(train, SAVE_AFTER):
        accumctx_block(job, train, job.optimizer(), batch)
    torch.save([job.model.state_dict(), train.state_dict()], path)
    forget(job)
    train = wrap(job.loader(), job.steps)
    for part, state in zip((job.model, train), torch.load(path), strict=True):
        part.load_state_dict(state)
    libraries.with_accumctx(job, train)


def accelerate_zero_grad_first(job):
    accelerator, model, optimizer, loader = accelerated(job)
    for batch in itertools.chain(*[loader] * job.passes):
        with accelerator.accumulate(model):
            optimizer.zero_grad()
            accelerator.backward(model(**batch)[0])
            optimizer.step()


def accelerate_two_models(first, second):
    accelerator, *one, loader = accelerated(first)
    other = accelerator.prepare(second.model, second.optimizer())
    for batch in itertools.chain(*[loader] * first.passes):
        accelerate_block(accelerator, *one, batch)
        accelerate_block(accelerator, *other, batch)


def accelerate_two_loaders(*jobs):
    runs = list(map(accelerated, jobs))
    for _ in range(jobs[0].passes):
        for batches in zip(*(run[3] for run in runs), strict=True):
            for run, batch in zip(runs, batches, strict=True):
                accelerate_block(*run[:3], batch)


def accelerate_resume(job):
    accelerator, *parts, loader = accelerated(job)
    for batch in itertools.islice(loader, SAVE_AFTER):
        accelerate_block(accelerator, *parts, batch)
    accelerator.save_state(processes.folder())
    forget(job)
    accelerator, *parts, loader = accelerated(job)
    accelerator.load_state(processes.folder())
    rest = accelerator.skip_first_batches(loader, SAVE_AFTER)
    for batch in itertools.chain(rest, *[loader] * (job.passes - 1)):
        accelerate_block(accelerator, *parts, batch)


def lightning_resume(job):
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    path = processes.folder() / "lightning.ckpt"

    class Save(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, place):
            if place + 1 == SAVE_AFTER:
                trainer.save_checkpoint(path)
                raise Killed

    with suppress(Killed):
        libraries.with_lightning(job, [Save()], job.loader(StatefulDataLoader))
    forget(job)
    libraries.with_lightning(job, loader=job.loader(StatefulDataLoader), ckpt_path=path)


def transformers_resume(job):
    import transformers

    class Save(transformers.TrainerCallback):
        """The Trainer saves only between windows, so the request waits for the next one."""

        def on_step_end(self, arguments, state, control, **_):
            control.should_save = state.global_step * job.steps >= SAVE_AFTER

        def on_save(self, *_, **__):
            raise Killed

    with suppress(Killed):
        libraries.with_transformers(job, callbacks=[Save()], folder=processes.folder())
    forget(job)
    libraries.with_transformers(job, folder=processes.folder(), resume=True)


def ignite_two_loaders(first, second):
    from ignite.engine import Events

    engine, other = ignite_engine(first), ignite_engine(second)
    other.add_event_handler(Events.ITERATION_COMPLETED, other.interrupt)
    loader = second.loader()
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: other.run(loader, second.passes))
    engine.run(first.loader(), first.passes)


def ignite_resume(job):
    from ignite.engine import Events

    engine = ignite_engine(job)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=SAVE_AFTER), engine.terminate)
    engine.run(job.loader(), job.passes)
    job.model.zero_grad()
    (resumed := ignite_engine(job)).load_state_dict(engine.state_dict())
    done = SAVE_AFTER * job.batch_size  # an Engine starts its loader afresh
    resumed.run(dataclasses.replace(job, data=job.data[done:] + job.data[:done]).loader())
