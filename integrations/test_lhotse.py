"""lhotse's samplers are their own iterators, have no length, and batch by duration."""

import pytest
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, SimpleCutSampler
from torch.utils.data import DataLoader

from accumctx import wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_data,
    make_model,
    sgd,
    token_loss,
    train_on,
)

DATA = make_data(22)
CUTS = CutSet.from_cuts(
    MonoCut(id=str(n), start=0, duration=float(frames.sum()), channel=0)
    for n, (_, _, frames) in enumerate(DATA)
)
SAMPLERS = {
    "simple": lambda: SimpleCutSampler(CUTS, max_duration=25, shuffle=True),
    "dynamic": lambda: DynamicCutSampler(CUTS, max_duration=25, shuffle=True),
    "bucketing": lambda: DynamicBucketingSampler(
        CUTS, max_duration=25, num_buckets=2, shuffle=True
    ),
}


class Frames(torch.utils.data.Dataset):
    """As lhotse's datasets do, it turns a set of cuts into a whole batch."""

    def __getitem__(self, cuts):
        return DATA[[int(cut.id) for cut in cuts]]


def make_loader(kind):
    return DataLoader(Frames(), sampler=SAMPLERS[kind](), batch_size=None)


def wanted(kind):
    loader, windows = make_loader(kind), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        windows += chunked(loader, 3)
    return big_batch(windows, token_loss)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_each_batch_is_trained_once_in_each_epoch(kind):
    model, train = make_model(), wrap(make_loader(kind), 3)
    optimizer = sgd(model)
    for epoch in range(2):
        train.set_epoch(epoch)
        for batch in train:
            train_on(model, train, batch, optimizer, tokens=True)
    assert_same(model, wanted(kind))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_resume_in_mid_window(kind):
    model = make_model()
    optimizer = sgd(model)

    first = wrap(make_loader(kind), 3)
    for count, batch in enumerate(first, 1):
        train_on(model, first, batch, optimizer, tokens=True)
        if count == 4:
            state = first.state_dict()
            break
    model.zero_grad()  # as in a new process

    train = wrap(make_loader(kind), 3)
    train.load_state_dict(state)
    for epoch in range(train.state.epoch, 2):
        train.set_epoch(epoch)
        for batch in train:
            train_on(model, train, batch, optimizer, tokens=True)
    assert_same(model, wanted(kind))
