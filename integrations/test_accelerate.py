"""Accelerate prepares the objects, and accumctx accumulates. Each case runs on 1 and 2 ranks."""

import copy
import itertools
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from sklearn.metrics import f1_score
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from accumctx import AccumulationError, AccumulationWarning, accumulate, evaluate, wrap
from tests.support import repeats
from tests.support.evaluating import assert_is_whole_set, scored
from tests.support.launch import assert_passes, cases_of, over
from tests.support.loaders import Samples
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    flat,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)

SAMPLES, WINDOW, STEPS = 20, 8, 2  # so that each pass ends in a short window
LOADERS = {
    "plain": {},
    "stateful": {"use_stateful_dataloader": True},
    "seedable": {"use_seedable_sampler": True},
    "stateful seedable": {"use_stateful_dataloader": True, "use_seedable_sampler": True},
    "dispatched": {"dispatch_batches": True},
    "split": {"split_batches": True},
}


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def make_accelerator(loader="plain", even_batches=True, **options):
    # Its state is shared by the whole process, and would outlive the case.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized():  # what `accelerate launch` would have set
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(ranks()), LOCAL_WORLD_SIZE=str(ranks()))
    config = DataLoaderConfiguration(even_batches=even_batches, **LOADERS[loader])
    accelerator = Accelerator(cpu=True, dataloader_config=config, **options)
    assert accelerator.num_processes == ranks()
    return accelerator


def prepared(accelerator, samples=SAMPLES, **loader_options):
    model = make_model()
    batch_size = WINDOW // STEPS // (1 if accelerator.split_batches else ranks())
    loader = make_loader(samples, batch_size, **loader_options)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    return model, optimizer, wrap(loader, STEPS)


def wanted(samples=SAMPLES, passes=2, loss_fn=sample_loss, **options):
    return big_batch(chunked(make_loader(samples, WINDOW), 1) * passes, loss_fn, **options)


def case_an_fp16_optimizer_does_not_unscale_a_second_time():
    accelerator = make_accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)  # as fp16 makes on a GPU
    model, optimizer, train = prepared(accelerator)
    for batch in train:
        train_on(model, train, batch, optimizer, clip=0.5, scaler=accelerator.scaler)
    assert_same(model, wanted(passes=1, clip=0.5))
    assert accelerator.scaler.get_scale() == 2**17


def case_its_own_accumulation_with_another_count_raises():
    accelerator = make_accelerator(gradient_accumulation_steps=2 * STEPS)
    model, optimizer, train = prepared(accelerator, samples=6 * WINDOW)
    with pytest.raises(AccumulationError, match="gradient_accumulation_steps="):
        for batch in train:
            with accelerator.accumulate():
                train_on(model, train, batch, optimizer)


@over(*LOADERS)
def case_prepared_model_optimizer_and_loader(loader):
    model, optimizer, train = prepared(make_accelerator(loader))
    scheduler = decay(optimizer)
    for _ in range(2):
        for batch in train:
            train_on(model, train, batch, optimizer, scheduler, tokens=True, clip=0.5)
    assert_same(model, wanted(loss_fn=token_loss, clip=0.5, schedule=decay))
    assert train.state.global_step == 6


@over("plain", "stateful")
def case_total_steps(loader):
    _, _, train = prepared(make_accelerator(loader))
    assert train.total_steps(2) == 6


def case_gated_optimizer_and_scheduler():
    model, optimizer, train = prepared(make_accelerator())
    optimizer, scheduler = train.gate(optimizer, decay(optimizer))
    for _ in range(2):
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(sample_loss(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    assert_same(model, wanted(schedule=decay))


def case_no_sample_is_repeated_without_even_batches():
    model, optimizer, train = prepared(make_accelerator(even_batches=False), samples=21)
    for _ in range(2):
        for batch in train:
            train_on(model, train, batch, optimizer)
    assert_same(model, wanted(samples=21))


@over(*itertools.product(LOADERS, [17, 18, 19]))
def case_each_sample_counts_once(loader, samples):
    model, optimizer, train = prepared(make_accelerator(loader), samples)
    for _ in range(2):
        for batch in train:
            train_on(model, train, batch, optimizer)
    assert_same(model, wanted(samples))
    assert len(train) == 5


def prepared_ids(loader, samples, **options):
    accelerator = make_accelerator(loader)
    size = 6 // (1 if accelerator.split_batches else ranks())
    return accelerator.prepare(DataLoader(range(samples), size, **options))


def on_all_ranks(ids):
    if ranks() == 1:
        return sorted(ids)
    dist.all_gather_object(parts := [None] * ranks(), ids)
    return sorted(itertools.chain(*parts))


@over(*itertools.product(["plain", "split", "stateful", "stateful seedable"], [0, 1]))
def case_shuffled_and_packed_samples_count_once(loader, workers):
    # The ranks get their order from rank 0, but a seedable sampler needs the same seed on each.
    torch.manual_seed(dist.get_rank() if ranks() > 1 and "seedable" not in loader else 0)
    options = {"shuffle": True, "collate_fn": repeats.packed, "num_workers": workers}
    for samples in (14, 17):
        train = wrap(prepared_ids(loader, samples, **options), 2, totals=repeats.count)
        assert on_all_ranks(repeats.trained_ids(train)) == [*range(samples)]


def case_an_evaluation_in_mid_pass_does_not_change_which_samples_are_cut():
    inner = prepared_ids("plain", 14, shuffle=True, collate_fn=repeats.packed)
    ids = repeats.trained_ids(wrap(inner, 2), after_each=lambda: list(inner))
    assert on_all_ranks(ids) == [*range(14)]


@over("plain", "stateful seedable")
def case_a_resumed_pass_cuts_the_same_samples(loader):
    def wrapped():
        torch.manual_seed(0)
        return wrap(prepared_ids(loader, 17, shuffle=True, collate_fn=repeats.packed), 1)

    train, states = wrapped(), []
    repeats.trained_ids(train)
    ids = repeats.trained_ids(train, lambda: states.append(copy.deepcopy(train.state_dict())))
    for batches, state in enumerate(states, 1):
        (resumed := wrapped()).load_state_dict(state)
        assert repeats.trained_ids(resumed) == ids[batches * 6 // ranks() :]


def case_an_evaluation_keeps_the_batches_that_accelerate_gathers():
    accelerator = make_accelerator()
    valid = wrap(accelerator.prepare(DataLoader(range(7), 2)))
    assert torch.cat([accelerator.gather_for_metrics(ids) for ids in valid]).tolist() == [*range(7)]


@over(*itertools.product(LOADERS, [3, 13]))
def case_evaluate_counts_each_sample_once(loader, samples):
    model, _, valid = prepared(make_accelerator(loader), samples, shuffle=True)
    for model_, loader_ in (model, valid), (make_model(), valid.loader):  # then an EMA copy
        found = evaluate(model_, scored, loader_)
        assert_is_whole_set(found, make_model(), make_data(samples), in_order=False)


@over("plain", "stateful", "seedable")
def case_evaluating_the_training_loader_changes_no_bit(loader):
    def run(evaluates):
        torch.manual_seed(0)
        model, optimizer, train = prepared(make_accelerator(loader), 19, shuffle=True)
        for batch in itertools.chain(train, train):
            train_on(model, train, batch, optimizer)
            if evaluates:
                evaluate(model, scored, train)
        return flat(model)

    assert torch.equal(run(True), run(False))


def case_scikit_learns_f1_is_that_of_one_process():
    def loss_fn(model, batch):
        found, true = model(batch[0])[:, 0, 0] > 0.2, batch[1][:, 0] > 0
        return 0.0, None, {"found": (found, "cat"), "true": (true, "cat")}

    model, _, valid = prepared(make_accelerator(), 37)
    rows, whole = evaluate(model, loss_fn, valid), loss_fn(make_model(), make_data(37)[:])[2]
    assert (
        0 < f1_score(rows["true"], rows["found"]) == f1_score(whole["true"][0], whole["found"][0])
    )


@over(17, 19)
def case_a_dispatched_stream_counts_each_sample_once(samples):
    model, loader = make_model(), DataLoader(Samples(make_data(samples)), 4 // ranks())
    model, optimizer, loader = make_accelerator().prepare(model, sgd(model), loader)
    for batch in (train := wrap(loader, STEPS)):
        train_on(model, train, batch, optimizer)
    assert_same(model, wanted(samples, passes=1))


def case_a_stream_that_each_rank_fills_up_needs_drop_last():
    def run(drop_last):
        accelerator, model = make_accelerator(), make_model()
        accelerator.dataloader_config.dispatch_batches = False
        loader = DataLoader(Samples(make_data(17)), 4 // ranks(), drop_last=drop_last)
        model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
        for batch in (train := wrap(loader, STEPS)):
            train_on(model, train, batch, optimizer)
        return model

    if ranks() > 1:
        with pytest.raises(AccumulationError, match="count twice.*drop_last=True"):
            run(drop_last=False)
    assert_same(run(drop_last=True), big_batch(chunked(make_loader(17, WINDOW), 1)[:2]))


def case_prepare_after_wrap_raises():
    if ranks() == 1:
        pytest.skip("one rank may read all the data")
    model, train = DDP(make_model()), make_accelerator().prepare(wrap(make_loader(8, 2), 2))
    with pytest.raises(AccumulationError, match=r"wrap\(\) after prepare\(\)"):
        for batch in train:
            train_on(model, train, batch, sgd(model))


def train_with_prepared_scheduler(accelerator):
    model, optimizer, train = prepared(accelerator)
    scheduler = accelerator.prepare(decay(optimizer.optimizer))
    for _ in range(2):
        for batch in train:
            train_on(model, train, batch, optimizer, scheduler)
    return model


def case_prepared_scheduler_is_right_on_one_rank_and_refused_on_two():
    if ranks() == 1:
        assert_same(train_with_prepared_scheduler(make_accelerator()), wanted(schedule=decay))
    else:
        with pytest.raises(AccumulationError, match="scheduler"):
            train_with_prepared_scheduler(make_accelerator())


def case_prepared_scheduler_that_is_told_to_step_once():
    accelerator = make_accelerator(step_scheduler_with_optimizer=False)
    assert_same(train_with_prepared_scheduler(accelerator), wanted(schedule=decay))


def case_its_own_accumulation_left_in_is_reported():
    accelerator = make_accelerator(gradient_accumulation_steps=4)
    model, optimizer, train = prepared(accelerator, samples=48)
    with pytest.raises((AccumulationError, AccumulationWarning)):  # warnings are errors here
        for batch in train:
            with accelerator.accumulate(model):
                train_on(model, train, batch, optimizer)


def run_and_save(loader, shuffle, checkpoint=None):
    """The model after two passes, and a checkpoint from after each batch."""
    torch.manual_seed(0)
    model, optimizer, train = prepared(make_accelerator(loader), 19, shuffle=shuffle)
    parts, checkpoints = {"model": model, "optimizer": optimizer, "train": train}, []
    if checkpoint is not None:
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["rng"])
    for _ in range(train.state.epoch, 2):
        for batch in train:
            train_on(model, train, batch, optimizer)
            states = {name: part.state_dict() for name, part in parts.items()}
            checkpoints.append(copy.deepcopy(states) | {"rng": torch.get_rng_state()})
    return model, checkpoints


# Accelerate's own state of a shuffled loader holds the order only with the seedable sampler.
@over(
    ("plain", False),
    ("plain", True),
    ("seedable", True),
    ("stateful", False),
    ("stateful seedable", True),
)
def case_resume_after_any_batch(loader, shuffle):
    uninterrupted, checkpoints = run_and_save(loader, shuffle)
    assert len(checkpoints) == 10
    for checkpoint in checkpoints:
        resumed, _ = run_and_save(loader, shuffle, checkpoint)
        assert_same(resumed, uninterrupted if shuffle else wanted(19))


def case_save_state_and_load_state():
    def run(folder, resume):
        torch.manual_seed(0)
        accelerator = make_accelerator()
        model, optimizer, train = prepared(accelerator, shuffle=True)
        # register_for_checkpointing(train) would keep the first rank's place alone.
        place = Path(folder, f"train{accelerator.process_index}.pt")
        if resume:
            accelerator.load_state(folder)
            train.load_state_dict(torch.load(place))
            assert train.state.global_step == 2
        for _ in range(train.state.epoch, 2):
            for batch in train:
                micro = train_on(model, train, batch, optimizer)
                if micro.updated and train.state.global_step == 2:
                    accelerator.save_state(folder)
                    torch.save(train.state_dict(), place)
        return model

    with tempfile.TemporaryDirectory() as own_folder:
        folder = os.environ.get("CASE_FOLDER", own_folder)  # the ranks share the former
        assert_same(run(folder, resume=False), run(folder, resume=True))


CASES = cases_of(sys.modules[__name__])


@pytest.mark.parametrize("case", CASES)
def test_one_rank(case):
    CASES[case]()


@pytest.mark.parametrize("case", CASES)
def test_two_ranks(case):
    assert_passes(sys.modules[__name__], case, ranks=2)
