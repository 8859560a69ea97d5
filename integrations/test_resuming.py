"""A run on Accelerate's or datasets' loaders, resumed anywhere, is the unbroken run."""

import copy
import itertools
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from accumctx import AccumulationError, accumulate, evaluate, wrap
from tests.support.launch import assert_passes, cases_of, over
from tests.support.oracle import assert_same, decay, make_loader, make_model, sgd, train_on
from tests.support.states import consume, resumed, state_after

SETTINGS = {
    "plain": {},
    "stateful": {"use_stateful_dataloader": True},
    "stateful seedable": {"use_stateful_dataloader": True, "use_seedable_sampler": True},
}


def prepared(settings, even_batches, **options):
    """A new process's objects. Five batches leave two ranks uneven, and six do not."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized():  # what `accelerate launch` would have set
        rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.manual_seed(0)
    config = DataLoaderConfiguration(even_batches=even_batches, **SETTINGS[settings])
    accelerator, model = Accelerator(cpu=True, dataloader_config=config), make_model()
    loader = make_loader(12 if even_batches else 10, 2, shuffle=True, **options)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    return accelerator, model, optimizer, wrap(loader, 2)


@over(*itertools.product(SETTINGS, [True, False], [0]), ("stateful", True, 1))
def case_a_shuffled_loader_resumes_after_any_batch(settings, even_batches, workers):
    def run(checkpoint=None):
        _, model, optimizer, train = prepared(settings, even_batches, num_workers=workers)
        parts, checkpoints = (model, optimizer, train), []
        if checkpoint is not None:
            for part, state in zip(parts, checkpoint[0], strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(checkpoint[1])

        def save():
            states = copy.deepcopy([part.state_dict() for part in parts])
            checkpoints.append((states, torch.get_rng_state()))

        for _ in range(train.state.epoch, 2):
            for batch in train:
                train_on(model, train, batch, optimizer)
                save()
            save()
        return model, checkpoints

    unbroken, checkpoints = run()
    for checkpoint in checkpoints[:: 1 + 2 * workers]:
        assert_same(run(checkpoint)[0], unbroken)


@over(*itertools.product(SETTINGS, [True]), ("plain", False), ("stateful", False))
def case_a_registered_loader_resumes_and_a_forgotten_scheduler_raises(settings, even_batches):
    def run(folder, *, resume, registers_scheduler=True):
        accelerator, model, optimizer, train = prepared(settings, even_batches)
        scheduler = decay(optimizer)
        accelerator.register_for_checkpointing(train, *[scheduler] * registers_scheduler)
        if resume:
            accelerator.load_state(folder)
        for _ in range(train.state.epoch, 2):
            for batch in train:
                micro = train_on(model, train, batch, optimizer, scheduler)
                if micro.updated and train.state.global_step == 1:
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
        return model

    with tempfile.TemporaryDirectory() as own_folder:
        shared = os.environ.get("CASE_FOLDER", own_folder)
        folder = f"{shared}/{settings} {even_batches}"
        assert_same(run(folder, resume=False), run(folder, resume=True))
        run(f"{folder} bare", resume=False, registers_scheduler=False)
        with pytest.raises(AccumulationError, match=r"register_for_checkpointing\(scheduler\)"):
            run(f"{folder} bare", resume=True, registers_scheduler=False)


CASES = cases_of(sys.modules[__name__])


@pytest.mark.parametrize("case", CASES)
def test_one_rank(case):
    CASES[case]()


@pytest.mark.parametrize("case", CASES)
def test_two_ranks(case):
    assert_passes(sys.modules[__name__], case, ranks=2)


READERS = {
    "by itself": lambda rows: rows,
    "DataLoader": lambda rows: DataLoader(rows, None),
    "StatefulDataLoader": lambda rows: StatefulDataLoader(rows, None),
    "persistent workers": lambda rows: StatefulDataLoader(
        rows, None, num_workers=1, persistent_workers=True
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("stop", [3, 6, None])
def test_a_stream_of_datasets_has_whole_epochs_after_a_resume(reader, stop):
    from datasets import Dataset  # which the ranks' processes need not wait for

    def build():
        return wrap(READERS[reader](Dataset.from_list(rows).to_iterable_dataset()), 2)

    rows = [{"id": n} for n in range(6)]
    train = resumed(build(), state_after(build(), stop))
    seen = [row for _ in range(train.state.epoch, 3) for row in consume(train)]
    assert seen == (rows * 3)[{3: 2, 6: 6, None: 6}[stop] :]


# An evaluation of the loader that is being trained on


class Numbers(IterableDataset):
    def __iter__(self):
        return ({"n": n} for n in range(40))


def numbers_stream():
    from datasets import Dataset

    return Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset()


def samples_evaluated(train):
    return evaluate(make_model(), lambda _, b: (0.0, None, {"n": (len(b["n"]), "sum")}), train)["n"]


def train_with_an_evaluation(train):
    """Returns the samples that were trained on, and the state after the third update."""
    model, seen, state = torch.nn.Linear(1, 1), [], None
    for batch in train:
        with accumulate(model, train) as micro:
            micro.backward(model(batch["n"].float()[:, None]).mean())
            micro.step(sgd(model))
        seen += batch["n"].tolist()
        if micro.sync_gradients and train.state.global_step == 1:
            assert samples_evaluated(train) == 40
        if micro.sync_gradients and train.state.global_step == 3:
            state = train.state_dict()
    return seen, state


def test_an_evaluation_does_not_end_the_pass_of_a_prepared_stream():
    accelerator = prepared("plain", True)[0]
    train = wrap(accelerator.prepare(DataLoader(Numbers(), 4)), 2)
    assert train_with_an_evaluation(train)[0] == list(range(40))


@pytest.mark.parametrize("make", [numbers_stream, lambda: list(Numbers())])
def test_an_evaluation_neither_spoils_a_stateful_loaders_place_nor_starts_from_it(make):
    state = train_with_an_evaluation(wrap(StatefulDataLoader(make(), 4), 2))[1]
    train = wrap(StatefulDataLoader(make(), 4), 2)
    train.load_state_dict(state)
    assert samples_evaluated(train) == 40
    assert train_with_an_evaluation(train)[0] == list(range(24, 40))
