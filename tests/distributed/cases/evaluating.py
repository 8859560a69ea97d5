"""`evaluate`, meters and the kinds of metric on several ranks."""

import io
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, default_collate
from tqdm import tqdm

from accumctx import AccumulationError, Meter, WindowSampler, accumulate, evaluate, wrap
from tests.support.evaluating import assert_is_whole_set, scored
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.models import normed
from tests.support.oracle import flat, make_data, make_model, sample_loss, sgd, token_loss
from tests.support.sharding import sharded

DATA = make_data(13)
MODELS = {"ddp": lambda: DDP(make_model()), "fsdp": sharded, "ema": make_model}


def uneven(size):
    """The last rank has one sample."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    return DataLoader(Subset(DATA, [12] if rank == last else range(rank, 12, last)), size)


LOADERS = {
    "sampler": lambda size: DataLoader(DATA, size, sampler=DistributedSampler(DATA)),
    "windows": lambda size: wrap(
        DataLoader(DATA, batch_sampler=WindowSampler(DATA, 6, batch_size=size))
    ),
    "stream": lambda size: Unsized(list(uneven(size))),
    "all of it on each rank": lambda size: DataLoader(DATA, size),
}


@over(*itertools.product(MODELS, LOADERS))
def case_each_sample_counts_once(wrapper, kind):
    model, group = MODELS[wrapper](), None
    if wrapper == "ema" and kind not in ("sampler", "windows"):
        with pytest.raises(AccumulationError, match="group="):
            evaluate(model, scored, LOADERS[kind](2))
        group = dist.group.WORLD
    for size in (1, 2, 13):
        found = evaluate(model, scored, LOADERS[kind](size), group=group)
        dist.all_gather_object(losses := [None] * dist.get_world_size(), found["loss"])
        assert len(set(losses)) == 1
        assert_is_whole_set(found, make_model(), DATA, in_order=False)


def case_ranks_that_shuffle_the_whole_set_by_their_own_seeds_count_it_once():
    def masked_at_random(samples):
        return [*default_collate(samples), torch.rand(len(samples))]

    model = DDP(make_model())
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(DATA, 2, shuffle=True, collate_fn=masked_at_random)
    found = evaluate(model, lambda model, batch: scored(model, batch[:3]), loader)
    assert_is_whole_set(found, make_model(), DATA, in_order=False)


@over("sampler", "windows", "all of it on each rank")
def case_a_progress_bar_hides_nothing_and_moves(kind):
    bar = tqdm(LOADERS[kind](2), file=io.StringIO())
    found = evaluate(DDP(make_model()), scored, bar)
    assert_is_whole_set(found, make_model(), DATA, in_order=False)
    assert 0 < bar.n <= bar.total


def case_a_generator_that_hides_repeats_is_refused():
    model, loader = DDP(make_model()), LOADERS["sampler"](2)
    for hiding in (batch for batch in loader), map(list, loader):
        with pytest.raises(
            AccumulationError, match="hides a DistributedSampler.*DataLoader itself"
        ):
            evaluate(model, scored, hiding)
    assert (
        len(evaluate(model, scored, itertools.islice(loader, 1))["rows"])
        == 2 * dist.get_world_size()
    )


def case_a_collate_function_that_leaves_no_row_to_cut_off():
    def packed(samples):
        return [torch.cat(field)[None] for field in zip(*samples, strict=True)]

    loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA), collate_fn=packed)
    found = evaluate(DDP(make_model()), lambda *both: scored(*both)[:2], loader)
    assert found["loss"] == pytest.approx(token_loss(make_model(), DATA[:]).item(), 1e-10)


def case_one_rank_evaluates_alone():
    group = dist.new_group([0])
    if dist.get_rank() == 0:
        model = make_model()
        assert_is_whole_set(evaluate(model, scored, DataLoader(DATA, 4), group=group), model, DATA)


@over("ddp", "fsdp")
def case_a_rank_with_no_batch(wrapper):
    model, loader = MODELS[wrapper](), [] if dist.get_rank() == 1 else uneven(2)
    if wrapper == "fsdp":
        with pytest.raises(AccumulationError, match="Rank 1 has no batch"):
            evaluate(model, scored, loader)
    else:
        rest = Subset(DATA, range(12) if dist.get_world_size() == 2 else range(0, 13, 2))
        assert_is_whole_set(evaluate(model, scored, loader), make_model(), rest)
    with pytest.raises(ValueError, match="The loader is empty"):
        evaluate(model, scored, [])


@over("ddp", "fsdp")
def case_an_error_on_one_rank_comes_on_all(wrapper):
    def loss_fn(model, batch):
        return scored(model, batch)[0 if dist.get_rank() == 1 else slice(2)]

    model = MODELS[wrapper]()
    kind, words = (TypeError, "weight") if dist.get_rank() == 1 else (AccumulationError, "Rank 1")
    with pytest.raises(kind, match=words):
        evaluate(model, loss_fn, uneven(2))
    with pytest.raises(ValueError, match="'a' was given as a 'max' and as a 'sum'"):
        evaluate(model, lambda *_: (0.0, 1, {"a": (1, "sum" if dist.get_rank() else "max")}), [0])
    assert_is_whole_set(evaluate(model, scored, uneven(2)), make_model(), DATA, in_order=False)


@over("ddp", "fsdp")
def case_training_has_the_same_bits(wrapper):
    warnings.filterwarnings("ignore", "BatchNorm in training mode")

    def run(place):
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(*normed(), nn.Dropout(0.2))
        model = DDP(model) if wrapper == "ddp" else sharded(model=model)
        train, optimizer = wrap(LOADERS["sampler"](1), 2), sgd(model)

        def at(here):
            if here == place:
                evaluate(model, scored, uneven(6))

        for batch in train:
            at("start")
            with accumulate(model, train) as micro:
                at("block")
                loss = token_loss(model, batch)
                at("forward")
                micro.backward(loss)
                at("backward")
                micro.step(optimizer, max_grad_norm=1.0)
        return flat([*model.parameters(), *model.buffers()])

    without = run(None)
    for place in ("start", "block", "forward", "backward"):
        assert torch.equal(run(place), without), place


def case_under_ddp_all_use_the_first_ranks_buffers():
    model, first = DDP(normed()), normed().eval()
    for buffer in model.buffers():
        buffer += dist.get_rank()
    before = flat(model.buffers())
    assert_is_whole_set(evaluate(model, scored, uneven(2)), first, DATA, in_order=False)
    assert torch.equal(flat(model.buffers()), before)


def case_a_meter_on_one_rank_has_the_numbers_of_all():
    model, meter, train = DDP(make_model()), Meter(), wrap(uneven(2), 2)
    for batch in train:
        with accumulate(model, train) as micro:
            loss, weight, metrics = scored(model, batch)
            metrics = {
                name: each for name, each in metrics.items() if name not in ("rows", "targets")
            }
            metrics |= {"of one rank": (-7, "max")} if dist.get_rank() == 1 else {}
            micro.backward(loss, weight, metrics=metrics)
        if dist.get_rank() == 0:
            meter.add(micro)
    if dist.get_rank() == 0:
        found = meter.read()
        assert found.pop("of one rank") == -7
        _, _, whole = scored(make_model(), DATA[:])
        found |= {name: whole[name][0] for name in ("rows", "targets")}
        assert_is_whole_set(found, make_model(), DATA)


def case_ranks_that_give_a_name_two_kinds_all_raise():
    model, train = DDP(make_model()), wrap(uneven(13))
    for batch in train:
        with pytest.raises(ValueError, match="'a' was given as"), accumulate(model, train) as micro:
            metrics = {"a": (1, "sum" if dist.get_rank() else "max")}
            micro.backward(sample_loss(model, batch), metrics=metrics)
