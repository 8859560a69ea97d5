"""Replicas stay equal: one scale, the same collectives, and a comparison of what must agree."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.launch import over
from tests.support.models import deep
from tests.support.oracle import (
    assert_same,
    big_batch,
    joined,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import EVEN, Collectives, mine, shards, windows_of

UNEVEN = shards(5, 4)


def case_a_schedule_from_len_raises_on_every_rank():
    loader = wrap(mine(UNEVEN), 2)

    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, math.ceil(len(loader) / 2))

    with pytest.raises(AccumulationError, match=r"learning rate.*total_steps\(epochs\)"):
        train(loader, model=DDP(make_model()), schedule=cosine)
    assert loader.state.global_step == 2


@over(1, 4)
def case_a_step_that_one_rank_misses_raises_on_every_rank(missed):
    model, loader = DDP(make_model()), wrap(mine(UNEVEN), 2)
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match="Only some ranks stepped"):
        for _ in range(2):
            for place, batch in enumerate(loader):
                with accumulate(model, loader) as micro:
                    micro.backward(sample_loss(model, batch))
                if (place, dist.get_rank()) != (missed, 1):
                    micro.step(optimizer)


def case_a_group_starts_from_the_first_ranks_weights_and_buffers():
    model = make_model(seed=dist.get_rank())
    model.register_buffer("mask", torch.tensor([dist.get_rank() == 0]))
    train(wrap(mine(EVEN), 2, group=dist.group.WORLD), model=model)
    assert model.mask
    assert_same(model, big_batch(windows_of(EVEN, 2), model=make_model(seed=0)))


def case_a_group_reduces_in_buckets():
    model, loader = deep(), wrap(mine(EVEN), 2, group=dist.group.WORLD)
    optimizer, batches = sgd(model), iter(loader)
    for _ in range(3):
        with Collectives() as seen:
            for _ in range(2):
                train_on(model, loader, next(batches), optimizer)
    assert seen.counts.total() - seen.counts["_local_scalar_dense"] == 3
    assert_same(model, big_batch(windows_of(EVEN, 2), model=deep()))


@over(
    ("ddp", [0, 4], False),
    ("unused", [0, 4], False),
    ("group", [0, 4], False),
    ("ddp", [40, 30], True),
)
def case_a_backward_may_cross_the_ranks(kind, second_ranks_weights, scaled):
    """As through SyncBatchNorm. Rank 1's first loss reaches rank 0's weights, and the reverse."""

    def centred(outputs, mean):
        return (outputs - mean).square().mean() + outputs.mean()

    hands, weights = shards(4, 4), [[10, 20] * 2, second_ranks_weights * 2]
    model = make_model()
    model = model if kind == "group" else DDP(model, find_unused_parameters=kind == "unused")
    loader = wrap(mine(hands), 2, group=dist.group.WORLD)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=scaled)
    for batch, weight in zip(loader, mine(weights), strict=True):
        with accumulate(model, loader, scaler=scaler) as micro:
            outputs = model(batch[0])
            micro.backward(centred(outputs, all_reduce(outputs.square().mean()) / 2), weight)
            micro.step(optimizer)

    optimizer = sgd(wanted := make_model())
    for places in (0, 1), (2, 3):
        total = sum(own[place] for own in weights for place in places)
        for place in places:
            outputs = [wanted(hand[place][0]) for hand in hands]
            mean = sum(each.square().mean() for each in outputs) / 2
            terms = (
                centred(each, mean) * w[place] for each, w in zip(outputs, weights, strict=True)
            )
            (sum(terms) / total).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_same(model, wanted)


def case_after_the_first_window_every_backward_is_on_about_one_scale():
    """FP8's delayed scaling rounds each at the scale that suited the one before."""
    model, loader, seeds = DDP(make_model()), wrap(mine(EVEN), 3), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            (loss := sample_loss(model, batch)).register_hook(
                lambda seed: seeds.append(seed.item())
            )
            micro.backward(loss, weight=3000)
    assert 1 <= max(seeds[3:]) / min(seeds[3:]) < 2


@over("before", "in", "after")
def case_one_rank_may_try_a_forward_again_in_a_model_with_buffers(moment):
    def fail_once(now):
        if now == moment and failures:
            raise failures.pop()

    model, failures = make_model(), []
    model.register_buffer("mask", torch.ones(1))
    model.register_forward_pre_hook(lambda *_: fail_once("in"))
    model = DDP(model)
    optimizer, loader = sgd(model), wrap(mine(EVEN), 2)
    for place, batch in enumerate(loader):
        failures += [OSError()] * (dist.get_rank() == 1 and place in (2, 5))
        for _ in range(2):
            try:
                with accumulate(model, loader) as micro:
                    fail_once("before")
                    loss = sample_loss(model, batch)
                    fail_once("after")
                    micro.backward(loss)
                    micro.step(optimizer)
                break
            except OSError:
                continue
    assert_same(model, big_batch(windows_of(EVEN, 2)))


def case_a_forward_before_the_block_is_right():
    if torch.__version__ < "2.7":
        dist.barrier()  # or one rank may end the group while the other is still joining it
        pytest.skip("its broadcast of the buffers counts as a write to what the forward has saved")

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(10).double().eval(), make_model())

    model, loader, scaler = DDP(build()), wrap(mine(UNEVEN), 2), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    for batch in loader:
        loss = sample_loss(model, batch)
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(loss)
            micro.step(optimizer)
    assert_same(model, big_batch(windows_of(UNEVEN, 2), model=build()))


def case_equal_timings_are_no_sign_that_ddp_has_not_reduced():
    with mock.patch.object(dist.Reducer, "get_backward_stats", lambda reducer: [1]):
        model = train(wrap(mine(EVEN), 2), model=DDP(make_model()))
    assert_same(model, big_batch(windows_of(EVEN, 2)))


def case_ranks_may_share_a_seat_of_the_sampler():
    """As under context parallelism, where each takes a part of what the seat gets."""
    data, model = make_data(16), DDP(make_model())
    sampler = WindowSampler(data, 8, batch_size=4, shuffle=False, rank=0, world_size=1)
    optimizer, loader = sgd(model), wrap(DataLoader(data, batch_sampler=sampler))
    for batch in loader:
        part = [field.chunk(2)[dist.get_rank()] for field in batch]
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, part), weight=2)
            micro.step(optimizer)
    assert_same(model, big_batch([[data[:8]], [data[8:]]]))


@over("nothing", "zero_grad", "one rank's weights")
def case_the_ranks_agree_on_a_window_left_by_break(between):
    hands, model = shards(5, 3), DDP(make_model(), find_unused_parameters=True)
    optimizer, loader = sgd(model), wrap(mine(hands), 3)
    for _ in range(2):
        for batch in itertools.islice(loader, 4):  # rank 1 has only filler in the second window
            train_on(model, loader, batch, optimizer)
        if between == "zero_grad":
            optimizer.zero_grad()
        elif between != "nothing" and dist.get_rank() == 0:
            model.load_state_dict(model.state_dict())
    rows = windows_of(hands, 1)
    first = rows[0] + rows[1] + rows[2]
    second = rows[3] + rows[0] + rows[1] if between == "nothing" else first
    assert_same(model, big_batch([first, second]))


@over("forward before the block", "lazy")
def case_a_groups_replicas_become_equal(kind):
    torch.manual_seed(dist.get_rank())
    layer = nn.LazyLinear(1) if kind == "lazy" else nn.Linear(4, 1)
    model = nn.Sequential(nn.Linear(3, 4), layer).double()
    optimizer, loader = sgd(model), wrap(mine(EVEN), 2, group=dist.group.WORLD)
    for batch in loader:
        early = None if kind == "lazy" else sample_loss(model, batch)
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch) if early is None else early)
            micro.step(optimizer)
    for param in model.parameters():
        assert torch.equal(all_reduce(param.detach()), 2 * param)


class Table(nn.Module):
    """Most rows are looked up on one rank or none, and some only by tokens that are not scored."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(300, 1, sparse=True).double()

    def forward(self, x):
        return self.table(x[..., 0].abs().mul(60).long())


@over((5, 5), (5, 2))  # in the second, rank 1 ends with windows of filler
def case_sparse_gradients_stay_sparse_with_no_wrapper(*counts):
    hands, model, wanted = shards(*counts), Table(), Table()
    loader = wrap(mine(hands), 2, group=dist.group.WORLD)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1, eps=0.1)  # so that scale matters
    for batch in loader:
        train_on(model, loader, batch, optimizer, tokens=True)
    optimizer = torch.optim.SparseAdam(wanted.parameters(), 0.1, eps=0.1)
    for window in windows_of(hands, 2):
        optimizer.zero_grad()
        token_loss(wanted, joined(window)).backward()
        optimizer.step()
    assert_same(model, wanted)


@over("dense", "none")
def case_a_gradient_that_is_sparse_on_one_rank_only(on_the_other):
    model, rows = Table(), torch.tensor([3, 3, 7])
    weight = model.table.weight
    for _ in (loader := wrap(range(1), group=dist.group.WORLD)):
        with accumulate([model, other := nn.Parameter(torch.ones(()))], loader) as micro:
            loss = weight.sum() if on_the_other == "dense" else other * 1
            micro.backward(mine([model.table(rows).sum(), loss]), 1)
    wanted = (rows.bincount(minlength=300) + (on_the_other == "dense")) / 2
    assert weight.grad.is_sparse == (on_the_other == "none")
    assert_same([weight.grad], [wanted])
