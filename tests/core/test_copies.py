"""Copies and pickles of states and of fresh loaders."""

import copy
import itertools
import pickle

import pytest
import torch

from accumctx import GradientState, wrap
from tests.support.loaders import LOADERS
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sgd,
    train,
    train_on,
)

COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda thing: pickle.loads(pickle.dumps(thing))}
each_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


def values(state):
    names = "global_step", "micro_step", "sync_gradients", "end_of_dataloader", "epoch"
    return [getattr(state, name) for name in names]


@each_copier
def test_a_copy_of_the_state_is_frozen(copier):
    model, loader, copies, wanted = make_model(), wrap(make_batches(5), 2), [], []
    for batch in itertools.chain(loader, loader):
        train_on(model, loader, batch, sgd(model))
        copies.append(copier(copier(loader.state)))
        wanted.append(values(loader.state))
    assert list(map(values, copies)) == wanted and wanted[-1] == [6, 0, True, True, 1]
    assert type(copies[0]) is GradientState
    with pytest.raises(AttributeError):
        copies[0].epoch = 1


def test_shallow_copies_follow_the_original():
    loader = wrap(make_batches(4), 2)
    copies = copy.copy(loader.state), copy.copy(loader).state
    train(loader)
    assert [state.global_step for state in copies] == [2, 2]


@each_copier
@pytest.mark.parametrize("kind", ["sequence", "shuffled", "stateful stream", "planned"])
def test_a_fresh_loaders_copy_trains_as_it_would(kind, copier):
    loader = wrap(LOADERS[kind](), None if kind == "planned" else 3)
    list(loader)
    loader.gate(sgd(make_model()))
    twin, models = copier(loader), []
    for each in (twin, loader):
        assert loader.state.global_step == 0
        torch.manual_seed(0)
        models.append(train(each, 2))
    assert_same(*models)
    assert values(twin.state) == values(loader.state) and twin.state.global_step == 6


@each_copier
def test_a_pending_resume_is_copied_but_a_trained_loader_is_refused(copier):
    batches = make_batches(6)
    model, first, loaded = make_model(), wrap(batches, 2), wrap(batches, 2)
    for batch in itertools.islice(first, 3):
        train_on(model, first, batch, sgd(model))
    with pytest.raises(TypeError, match=r"Save loader.state_dict\(\)"):
        copier(first)
    loaded.load_state_dict(first.state_dict())
    assert_same(train(twin := copier(loaded)), big_batch(chunked(batches[2:], 2)))
    assert (twin.state.global_step, loaded.state.global_step) == (3, 1)


def train_in_a_child(rank, loader):
    assert_same(train(loader), big_batch(chunked(loader.loader, 2)))
    assert loader.state.global_step == 2


@pytest.mark.slow
def test_a_fresh_loader_goes_through_mp_spawn():
    torch.multiprocessing.spawn(train_in_a_child, (wrap(make_batches(4), 2),))
