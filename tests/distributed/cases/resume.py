"""Two ranks saving and resuming through torch.distributed.checkpoint."""

import itertools
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from accumctx import WindowSampler, wrap
from tests.support.launch import over
from tests.support.loaders import stateful
from tests.support.oracle import (
    assert_same,
    big_batch,
    make_batches,
    make_data,
    make_model,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import mine
from tests.support.token_windows import big_batches, token_loader

FOLDERS = (f"{os.environ.get('CASE_FOLDER')}/dcp{n}" for n in itertools.count())
DATA = make_data(22)


def run(loader, model, folder=None, saves=None, group=None):
    optimizer = loader.gate(sgd(model))

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    if folder is not None:
        dcp.load(loaded := state(), checkpoint_id=folder, process_group=group)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    state()  # it creates the optimizer's state, which it cannot do in mid-window
    for _ in range(loader.state.epoch, 2):
        for batch in loader:
            train_on(model, loader, batch, optimizer, tokens=True)
            if saves is not None:
                saves.append(next(FOLDERS))
                dcp.save(state(), checkpoint_id=saves[-1])
    return model


@over(
    *itertools.product(["shuffled", "stateful stream", "stream"], ["step", "carry"]),
    ("shuffled", "drop"),
)
def case_uneven_ranks_resume_from_every_micro_batch(kind, tail):
    def build():
        data = make_data(mine([13, 5]), seed=dist.get_rank())
        if kind == "shuffled":
            generator = torch.Generator().manual_seed(dist.get_rank())
            return wrap(DataLoader(data, 2, shuffle=True, generator=generator), 3, tail=tail)
        return wrap((DataLoader if kind == "stream" else stateful)(Samples(data), 2), 3, tail=tail)

    wanted = run(build(), DDP(make_model()), saves=(saves := []))
    for folder in saves[:9]:
        assert_same(run(build(), DDP(make_model(1)), folder), wanted)


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def case_saved_at_2x2x2_resumed_at_8x1x1():
    def build(**split):
        return wrap(DataLoader(DATA, batch_sampler=WindowSampler(DATA, 8, **split)))

    wanted = run(build(batch_size=2), DDP(make_model()), saves=(saves := []))
    alone = mine([dist.new_group([rank]) for rank in range(2)])
    for folder in saves:
        assert_same(run(build(batch_size=1), DDP(make_model()), folder), wanted)
        if dist.get_rank() == 0:
            loader = build(batch_size=8, rank=0, world_size=1)
            assert_same(
                run(loader, DDP(make_model(), process_group=alone), folder, group=alone), wanted
            )


def case_token_windows_are_the_big_batch_and_resume_on_one_rank():
    wanted = big_batch(windows := big_batches(range(2)), token_loss)
    loader = token_loader(batch_size=1)  # a window with an odd number of samples needs filler
    assert any(len(batch[0]) % 2 for (batch,) in windows)
    assert loader.total_steps(2) == len(windows)
    assert_same(run(loader, DDP(make_model()), saves=(saves := [])), wanted)
    alone = mine([dist.new_group([rank]) for rank in range(2)])
    for folder in saves[::4]:
        assert_same(run(token_loader(max_tokens=16), DDP(make_model()), folder), wanted)
        if dist.get_rank() == 0:  # torch 2.6 loads only in a group that holds rank 0
            loader = token_loader(rank=0, world_size=1)
            model = DDP(make_model(), process_group=alone)
            assert_same(run(loader, model, folder, group=alone), wanted)


@over("DistributedSampler", "shuffle")
def case_rank_zeros_state_serves_all_only_if_the_order_is_shared(order):
    def build():
        options = {"shuffle": True} if order == "shuffle" else {"sampler": DistributedSampler(DATA)}
        return wrap(DataLoader(DATA, 2, **options), 2)

    torch.manual_seed(dist.get_rank())  # or both would read the same batches
    loader, model = build(), DDP(make_model())
    for batch in itertools.islice(loader, 2):
        train_on(model, loader, batch, sgd(model))
    dist.broadcast_object_list(states := [loader.state_dict()], 0)
    if order == "shuffle" and dist.get_rank() == 1:
        with pytest.raises(ValueError, match="saved with rank 0, but this loader has 1"):
            build().load_state_dict(states[0])
    else:
        (loader := build()).load_state_dict(states[0])
        assert len(list(loader)) == len(loader) - 2


def case_another_rank_count_in_mid_pass_raises():
    alone = mine([dist.new_group([rank]) for rank in range(2)])
    loader, model = wrap(make_batches(4), 2), DDP(make_model())
    for batch in itertools.islice(loader, 2):
        train_on(model, loader, batch, sgd(model))
    with pytest.raises(ValueError, match="rank count 2, but this loader has 1"):
        wrap(make_batches(4), 2, group=alone).load_state_dict(loader.state_dict())


def case_rank_zeros_generator_does_not_serve_another_rank_between_passes():
    def build():
        generator = torch.Generator().manual_seed(dist.get_rank())
        return wrap(DataLoader(DATA, 2, True, generator=generator), 2)

    train(loader := build(), model=DDP(make_model()))
    dist.broadcast_object_list(states := [loader.state_dict()], 0)
    with mine([nullcontext(), pytest.raises(ValueError, match="a state on each rank")]):
        build().load_state_dict(states[0])
    (loader := build()).load_state_dict(states[0], strict=False)
    assert loader.state.epoch == 1


def case_rank_zeros_place_in_a_stream_does_not_serve_another_rank():
    def build():
        return wrap(DataLoader(Samples(make_data(8, seed=dist.get_rank())), 2), 2)

    loader, model = build(), DDP(make_model())
    for batch in itertools.islice(loader, 2):
        train_on(model, loader, batch, sgd(model))
    dist.broadcast_object_list(states := [loader.state_dict()], 0)
    with mine([nullcontext(), pytest.raises(ValueError, match="each rank.*strict=False")]):
        build().load_state_dict(states[0])
    (loader := build()).load_state_dict(states[0], strict=False)
    assert_same(train(loader, model=DDP(make_model())), train(build(), model=DDP(make_model())))
