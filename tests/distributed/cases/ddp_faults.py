"""Loops that go wrong on two DDP ranks: each is put right, or raises on both."""

import itertools
import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.meddling import FAULTS
from tests.support.models import Branches, Dies
from tests.support.oracle import (
    assert_same,
    big_batch,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import EVEN, mine, shards, windows_of


def run_skipping(loader, model, skipped, how="continue", **options):
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        if place not in skipped:
            train_on(model, loader, batch, optimizer, tokens=True, **options)
            continue
        if how != "continue":
            with accumulate(model, loader, **options) as micro:
                token_loss(model, batch)
                if how == "step":
                    micro.step(optimizer)


@over(
    *itertools.product([False, True], ["continue", "no backward", "step"], [(2, 3), (1, 1), (2, 5)])
)
def case_one_rank_missing_the_closing_block_raises_on_both(stream, how, where):
    (steps, place), model = where, DDP(make_model())
    loader = wrap(Unsized(mine(EVEN)) if stream else mine(EVEN), steps)
    with pytest.raises(AccumulationError, match=r"Rank 1 skipped.*weight=0"):
        run_skipping(loader, model, mine([(), (place,)]), how)
    assert_same(model, big_batch(windows_of(EVEN, steps)[: place // steps], token_loss))


@over(False, True)
def case_one_rank_missing_the_very_first_window_raises_on_both(stream):
    loader, model = wrap(Unsized(mine(EVEN)) if stream else mine(EVEN)), DDP(make_model())
    with pytest.raises(AccumulationError, match=r"weight=0\) rather than `continue`"):
        run_skipping(loader, model, mine([(), (0,)]))


@over(False, True)
def case_continue_in_mid_window_on_one_rank(stream):
    loader, model = wrap(Unsized(mine(EVEN)) if stream else mine(EVEN), 3), DDP(make_model())
    run_skipping(loader, model, mine([(3,), (0, 1)]))
    a, b = EVEN
    assert_same(model, big_batch([a[:3] + b[2:3], a[4:] + b[3:]], token_loss))


@over(*itertools.product(["continue", "no backward", "step"], [False, True]))
def case_all_ranks_skipping_the_closing_batch_raise_and_can_go_on(how, scaled):
    model, scaler = DDP(make_model()), torch.amp.GradScaler("cpu", enabled=scaled)
    loader = wrap(mine(EVEN), 2)
    with pytest.raises(AccumulationError, match="closes a window was skipped.*weight=0"):
        run_skipping(loader, model, (1,), how, scaler=scaler)
    run_skipping(loader, model, (), how, scaler=scaler)
    assert_same(model, big_batch(windows_of(EVEN, 2), token_loss))


@over(0, 1)
def case_a_backward_that_dies_on_one_rank_loses_its_batch_or_the_window_on_both(fatal):
    class Fragile(nn.Sequential):
        dies = False

        def forward(self, x):
            return self[2](self[1](Dies.apply(self[0](x)) if self.dies else self[0](x)))

    model, loader = DDP(Fragile(*make_model())), wrap(mine(EVEN), 3)
    optimizer, told = sgd(model), []
    for place, batch in enumerate(loader):
        model.module.dies = (place, dist.get_rank()) == (fatal, 1)
        try:
            train_on(model, loader, batch, optimizer)
        except KeyboardInterrupt:
            assert model.require_backward_grad_sync
        except AccumulationError as error:
            told.append((place, "failed half-way" in str(error)))
    first, second = windows_of(EVEN, 3)
    assert told == [(2, True)] * fatal
    assert_same(model, big_batch([second] if fatal else [first[:1] + first[2:], second]))


@over("steps", "ramp", "tail")
def case_ranks_that_disagree_raise(what):
    rank = dist.get_rank()
    steps = {"steps": 2 + rank, "ramp": lambda step: 1 + step * (1 + rank), "tail": 2}[what]
    loader = wrap(mine(EVEN), steps, tail="carry" if what == "tail" and rank else "step")
    with pytest.raises(AccumulationError, match="the same steps= and tail= on every rank"):
        train(loader, model=DDP(make_model()))


def case_ranks_that_weigh_differently_raise():
    with pytest.raises(AccumulationError, match="weight= on all ranks or none"):
        train(wrap(mine(EVEN), 2), model=DDP(make_model()), tokens=dist.get_rank() == 0)


def case_a_break_on_one_rank_raises_on_both():
    model, loader = DDP(make_model()), wrap(mine(EVEN), 2)
    with pytest.raises(AccumulationError, match="`break` on all ranks or none"):
        for _ in range(2):
            for batch in itertools.islice(loader, mine([6, 4])):
                train_on(model, loader, batch, sgd(model))


def case_total_steps_that_the_ranks_contradict_raises():
    loader = wrap(mine(shards(5, 3)), 2)
    assert loader.total_steps() == mine([3, 2])
    with pytest.raises(AccumulationError, match="group=torch.distributed.group.WORLD"):
        train(loader, model=DDP(make_model()))
    loader = wrap(mine(shards(4, 3)), 2)
    assert loader.total_steps(3) == 6
    train(loader, model=DDP(make_model()))
    loader = wrap(mine(shards(5, 3)), 2)
    train(loader, model=DDP(make_model()))
    assert loader.total_steps() == 3


@over(*itertools.product(FAULTS, ["", "gradient_as_bucket_view"]))
def case_meddling_in_mid_window_raises(fault, option):
    meddle, remedy = FAULTS[fault]
    model, loader = DDP(make_model(), **({option: True} if option else {})), wrap(mine(EVEN), 3)
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match=remedy):
        for place, batch in enumerate(loader):
            with accumulate(model, loader) as micro:
                if place == 4:
                    meddle(model.module, optimizer, batch)
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer)
    assert_same(model, big_batch(windows_of(EVEN, 3)[:1]))


@over(*itertools.product(["loose", "unfrozen", "swapped", "replaced"], [1, 2]))
def case_a_parameter_that_ddp_does_not_reduce_raises(how, steps):
    inner, extra = make_model(), nn.Parameter(torch.zeros((), dtype=torch.float64))
    inner[0].bias.requires_grad_(False)
    model = DDP(inner, find_unused_parameters=True)
    inner[0].bias.requires_grad_(how in ("unfrozen", "swapped"))
    inner[2].bias.requires_grad_(how != "swapped")
    if how == "replaced":
        inner[2] = make_model()[2]
    loader = wrap(mine(EVEN), steps)
    with pytest.raises(AccumulationError, match="wrap again after unfreezing"):
        for batch in loader:
            with accumulate([model, extra] if how == "loose" else model, loader) as micro:
                micro.backward(sample_loss(model, batch) + (extra if how == "loose" else 0))


def case_misuse_of_ddp_raises():
    model = DDP(make_model())

    def run(block, given=model):
        for batch in (loader := wrap(mine(EVEN), 2)):
            with accumulate(given, loader) as micro:
                block(micro, batch)

    with pytest.raises(AccumulationError, match=r"accumulate\(ddp, loader\)"):
        run(None, model.module)
    with pytest.raises(AccumulationError, match=r"loss_a \+ loss_b"):
        run(lambda micro, batch: [micro.backward(sample_loss(model, batch)) for _ in "ab"])
    with pytest.raises(AccumulationError, match=r"the DDP wrapper itself \(not .module\)"):
        run(lambda micro, batch: micro.backward(sample_loss(model.module, batch)))


@over("engine", "no_sync", "fsdp1", "replicate")
def case_unknown_wrappers_are_refused(kind):
    class Engine(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = make_model()

    class Syncing(nn.Sequential):
        def no_sync(self): ...

    if kind == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"))
    elif kind == "replicate":
        from torch.distributed._composable import replicate

        model = replicate(make_model())
    else:
        model = Engine() if kind == "engine" else nn.Sequential(Syncing(make_model()))
    with pytest.raises(AccumulationError, match="Use DistributedDataParallel or fully_shard"):
        train(wrap(mine(EVEN), 2), model=model)


def case_unused_parameters_without_the_option_raise():
    model, loader = DDP(Branches(map(make_model, range(2)))), wrap(mine(EVEN), 2)
    with pytest.raises(AccumulationError, match="find_unused_parameters=True"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(model(batch[0], loader.state.micro_step).mean())
    assert loader.state.micro_step == 1


@over("seed", "rank", "plain model")
def case_window_samplers_that_do_not_fit_the_ranks_raise(fault):
    options, remedy = {
        "seed": ({"seed": dist.get_rank()}, "same data, window_size, caps and seed"),
        "rank": ({"rank": 0}, "after init_process_group"),
        "plain model": ({}, "rank=0, world_size=1"),
    }[fault]
    loader = wrap(DataLoader(make_data(8), batch_sampler=WindowSampler(8, 4, **options)))
    with pytest.raises(AccumulationError, match=remedy):
        train(loader, model=DDP(make_model()) if options else make_model())


@over("a layer", "parameters")
def case_part_of_a_ddp_model_raises(part):
    model, loader = DDP(make_model()), wrap(mine(EVEN), 2)
    with pytest.raises(AccumulationError, match=r"accumulate\(ddp, loader\)"):
        for _ in loader:
            with accumulate(model.module[2] if part == "a layer" else model.parameters(), loader):
                pass


def case_a_detached_loss_raises_even_at_weight_zero():
    model, loader = DDP(make_model()), wrap(mine(EVEN), 2)
    with pytest.raises(ValueError, match="the ranks meet in its backward"):
        for _ in loader:
            with accumulate(model, loader) as micro:
                micro.backward(torch.tensor(0.0), weight=0)


@over("accumulate(ddp, loader)", "loss_a + loss_b", "the DDP wrapper itself")
def case_following_the_advice_on_ddp_gives_the_big_batch(remedy):
    hands = shards(4, 3)

    def run(mistake):
        model, loader = DDP(make_model()), wrap(mine(hands), 2)
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        given = model.module if mistake == "accumulate(ddp, loader)" else model
        called = model.module if mistake == "the DDP wrapper itself" else model
        for batch in loader:
            with accumulate(given, loader, scaler=scaler) as micro:
                loss = sample_loss(called, batch)
                if mistake == "loss_a + loss_b":
                    micro.backward(loss / 4, retain_graph=True)
                    micro.backward(loss * 3 / 4)
                else:
                    micro.backward(loss / 4 + loss * 3 / 4)
                micro.step(optimizer)
        return model

    with pytest.raises(AccumulationError, match=re.escape(remedy)):
        run(mistake=remedy)
    assert_same(run(mistake=None), big_batch(windows_of(hands, 2)))


def case_following_the_advice_on_unfreezing_gives_the_big_batch():
    inner = make_model()
    inner[0].requires_grad_(False)
    model = DDP(inner)
    inner.requires_grad_(True)
    with pytest.raises(AccumulationError, match="wrap again after unfreezing"):
        train(wrap(mine(EVEN), 2), model=model)
    model = DDP(inner)
    assert_same(train(wrap(mine(EVEN), 2), model=model), big_batch(windows_of(EVEN, 2)))


@over(*itertools.product(["micro", "gated", "by hand"], [False, True], [1, 2]))
def case_a_loss_network_may_stay_outside_ddp_unless_it_is_trained(style, trained, steps):
    def loss_fn(model, batch):
        return judge(model(batch[0])).square().mean()

    model, judge, loader = DDP(make_model()), nn.Linear(1, 1).double(), wrap(mine(EVEN), steps)
    wanted = big_batch([] if trained else windows_of(EVEN, steps), loss_fn)
    optimizer = sgd([*model.parameters(), *(judge.parameters() if trained else ())])
    optimizer = loader.gate(optimizer) if style == "gated" else optimizer
    with pytest.raises(AccumulationError, match="does not hold") if trained else nullcontext():
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(loss_fn(model, batch))
            if micro.sync_gradients:
                micro.step(optimizer) if style == "micro" else optimizer.step()
    assert_same(model, wanted)


def case_a_module_that_forwards_no_sync_to_its_ddp_trains():
    class Task(nn.Sequential):
        def no_sync(self):
            return self[0].no_sync()

    model = train(wrap(mine(EVEN), 2), model=Task(DDP(make_model())))
    assert_same(model, big_batch(windows_of(EVEN, 2)))
