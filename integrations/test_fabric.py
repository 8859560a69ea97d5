"""Fabric sets the objects up, and accumctx accumulates."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap
from tests.support.launch import assert_passes
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    distance,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)
from tests.support.repeats import packed, trained_ids

WINDOWS = chunked(make_loader(23, 8), 1) * 2  # on two ranks, Fabric's sampler repeats one


def set_up(fabric, model):
    model, optimizer = fabric.setup(model, sgd(model))
    train = wrap(fabric.setup_dataloaders(make_loader(23, 4 // fabric.world_size)), 2)
    return model, optimizer, train


def assert_trains_as_the_big_batch(fabric):
    model, optimizer, train = set_up(fabric, make_model())
    scheduler = decay(optimizer)
    for _ in range(2):
        for batch in train:
            train_on(model, train, batch, optimizer, scheduler, tokens=True, clip=0.5)
    assert_same(model, big_batch(WINDOWS, token_loss, clip=0.5, schedule=decay))


def test_setup_and_setup_dataloaders():
    assert_trains_as_the_big_batch(Fabric(accelerator="cpu"))


def case_ddp():
    rank = str(dist.get_rank())  # the variables are those that torchrun would have set
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", TORCHELASTIC_RUN_ID="case")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    assert_trains_as_the_big_batch(fabric)
    assert_a_later_epoch_has_each_sample_once_and_resumes(fabric)


def assert_a_later_epoch_has_each_sample_once_and_resumes(fabric):
    def wrapped():
        return wrap(fabric.setup_dataloaders(DataLoader(range(17), 3, True, collate_fn=packed)))

    train, states = wrapped(), []
    trained_ids(train)
    ids = trained_ids(train, lambda: states.append(copy.deepcopy(train.state_dict())))
    dist.all_gather_object(parts := [None, None], ids)
    assert sorted(parts[0] + parts[1]) == [*range(17)]
    (resumed := wrapped()).load_state_dict(states[0])
    assert trained_ids(resumed) == ids[3:]


def test_two_ranks():
    assert_passes(sys.modules[__name__], "ddp", ranks=2)


def test_total_steps():
    _, _, train = set_up(Fabric(accelerator="cpu"), make_model())
    assert train.total_steps(2) == len(WINDOWS)


def single(batch):
    return [batch[0].float(), batch[1].float()]


def test_mixed_precision_insists_on_its_own_backward():
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer, train = set_up(fabric, make_model().float())
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        for batch in train:
            train_on(model, train, single(batch), optimizer)


def test_autocast_takes_the_place_of_its_mixed_precision():
    model, optimizer, train = set_up(Fabric(accelerator="cpu"), make_model().float())
    for _ in range(2):
        for batch in train:
            with accumulate(model, train) as micro:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = sample_loss(model, single(batch))
                micro.backward(loss)
                micro.step(optimizer)
    wanted = big_batch(WINDOWS)
    # bf16 keeps 8 bits, so the error is judged against how far the weights have moved.
    assert distance(model, wanted) < 0.01 * distance(make_model(), wanted)
