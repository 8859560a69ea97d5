"""Two ranks under DistributedDataParallel."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from accumctx import AccumulationWarning, WindowSampler, accumulate, check, wrap
from tests.support import reading_on_ranks
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.models import Branches, Gan, Lookup, Recomputed, compiled, normed
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    distance,
    errors,
    make_batches,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import (
    EVEN,
    Collectives,
    assert_nothing_leaks,
    count_reductions,
    mine,
    shards,
    windows_of,
)


@over(
    "plain",
    "compile(DDP)",
    "DDP(compile)",
    "children",
    "static_graph",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph gradient_as_bucket_view",
)
def case_exact_with_one_reduction_a_window(kind):
    model, log = make_model(), []
    if kind == "children":
        ddps = [DDP(model[0]), DDP(model[2])]
        wrapped = nn.Sequential(ddps[0], model[1], ddps[1])
    else:
        options = dict.fromkeys(kind.split(), True) if "_" in kind else {}
        ddps = [DDP(compiled(model) if kind == "DDP(compile)" else model, **options)]
        wrapped = compiled(ddps[0]) if kind == "compile(DDP)" else ddps[0]
    calls = list(map(count_reductions, ddps))
    wanted = big_batch(windows_of(EVEN, 2), token_loss, clip=0.2, schedule=decay, log=log)
    loader, optimizer, seen = wrap(mine(EVEN), 2), sgd(model), []
    scheduler = decay(optimizer)
    for batch in loader:
        micro = train_on(wrapped, loader, batch, optimizer, scheduler, tokens=True, clip=0.2)
        if micro.sync_gradients:
            seen.append((micro.window_loss.item(), micro.grad_norm.item()))
    assert_same(model, wanted)
    assert torch.allclose(torch.tensor(seen), torch.tensor(log), rtol=1e-6, atol=0)
    assert [each.count(0) for each in calls] == [3 + ("static_graph" in kind)] * len(ddps)


def case_token_mean_and_logged_loss():
    counts, values = [[1, 2], [7, 30]], [[1.0, 3.0], [5.0, 7.0]]
    model, loader = DDP(nn.Linear(1, 1).double()), wrap(range(2), 2)
    for place in loader:
        with accumulate(model, loader) as micro:
            output = model(torch.zeros(1, 1).double()).sum()
            micro.backward(
                (output - output.detach() + 1) * mine(values)[place], mine(counts)[place]
            )
    assert (micro.window_loss.item(), micro.window_weight) == (252 / 40, 40)
    assert model.module.bias.grad.item() == pytest.approx(252 / 40, rel=1e-12)


def case_sum_losses():
    model, loader = DDP(make_model()), wrap(mine(hands := shards(5, 2)), 2)
    optimizer, log = sgd(model), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(errors(model, batch).sum() / 99, reduction="sum")
            micro.step(optimizer)
    assert_same(model, big_batch(windows_of(hands, 2), lambda *a: errors(*a).sum() / 99, log=log))
    assert micro.window_loss.item() == pytest.approx(log[-1][0], rel=1e-10)


@over(
    *itertools.product(
        ["sized", "stream", "mixed"], ["step", "carry", "drop"], [(5, 3), (6, 12), (1, 9), (3, 1)]
    )
)
def case_uneven_ranks(kind, tail, counts):
    if tail == "drop" and kind != "sized":
        kind, counts = "sized", (counts[0] + (kind == "mixed"), counts[1] + 1)
    hands = shards(*counts)
    stream = kind == "stream" or (kind == "mixed" and dist.get_rank() == 1)
    loader = wrap(Unsized(mine(hands)) if stream else mine(hands), 4, tail=tail)
    model, fillers = DDP(make_model()), 0
    optimizer = sgd(model)
    for _ in range(2):
        for batch in loader:
            micro = train_on(model, loader, batch, optimizer, tokens=True)
            fillers += micro.is_filler
            if micro.is_filler and batch is not mine(hands)[0]:
                batch.clear()  # the next filler must not suffer
    windows = windows_of(hands, 4, tail, 2)
    assert_same(model, big_batch(windows, token_loss))
    assert (loader.state.global_step, loader.state.epoch) == (len(windows), 2)
    assert tail == "drop" or fillers == 2 * (max(counts) - mine(counts))


@over(*itertools.product([False, True], [False, True], [1, 3]))
def case_scalers_and_syncing_every_batch(scaled, every_batch, steps):
    hands = shards(7, 4)
    hands[0][1][2].fill_(False)
    model, scaler = (
        DDP(make_model()),
        torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled),
    )
    calls = count_reductions(model)
    options = {"scaler": scaler, "sync_every_batch": every_batch}
    train(wrap(mine(hands), steps), model=model, tokens=True, **options)
    windows = windows_of(hands, steps)
    assert_same(model, big_batch(windows, token_loss))
    assert len(calls) == (7 if every_batch else len(windows))


@over(*itertools.product(["", "find_unused_parameters", "gradient_as_bucket_view"], [0, 1]))
def case_one_rank_passes_weight_zero_with_nans(option, place):
    hands = shards(4, 4)
    hands[1][place][0].fill_(torch.nan)
    hands[1][place][2].fill_(False)
    model = DDP(make_model(), **({option: True} if option else {}))
    train(wrap(mine(hands), 2), model=model, tokens=True)
    windows = [[batch for batch in window if batch[2].any()] for window in windows_of(hands, 2)]
    assert_same(model, big_batch(windows, token_loss))


def case_a_window_that_weighs_nothing_anywhere_moves_nothing():
    hands = shards(4, 4)
    for batch in hands[0][:2] + hands[1][:2]:
        batch[2].fill_(False)
    model = train(wrap(mine(hands), 2), model=DDP(make_model()), tokens=True, schedule=decay)
    assert_same(model, big_batch(windows_of(hands, 2)[1:], token_loss))


def case_sparse_gradients_and_filler():
    hands = shards(4, 3)
    model = train(wrap(mine(hands), 2), model=DDP(Lookup(True)), tokens=True, clip=0.1)
    assert_same(model, big_batch(windows_of(hands, 2), token_loss, Lookup(False), clip=0.1))


def case_unused_parameters():
    model = DDP(Branches(map(make_model, range(4))), find_unused_parameters=True)
    wanted, loader = Branches(map(make_model, range(4))), wrap(mine(EVEN)[:3], 3)
    # The third branch is never used, and the fourth only at weight 0.
    for branch, batch in zip((0, 1, 3), loader, strict=True):
        with accumulate(model, loader) as micro:
            micro.backward(model(batch[0], branch).mean(), 0 if branch == 3 else None)
    for hand, branch in itertools.product(EVEN, (0, 1)):
        (wanted(hand[branch][0], branch).mean() / 4).backward()
    assert_same(*([p.grad for p in m[:2].parameters()] for m in (model.module, wanted)))
    assert all(param.grad is None for param in model.module[2:].parameters())


def case_filler_leaves_running_statistics_alone():
    hands, model = shards(1, 4), DDP(normed())
    with pytest.warns(AccumulationWarning, match="BatchNorm"):
        train(wrap(mine(hands), 4), model=model)
    alone = normed()
    for batch in mine(hands):
        alone(batch[0])
    assert_same(model.buffers(), list(alone.buffers()))


@over(1, 2)
def case_buffers_and_filler(steps):
    hands = shards(5, 2)
    model = train(wrap(Unsized(mine(hands)), steps), model=DDP(normed().eval()))
    assert_same(model, big_batch(windows_of(hands, steps), model=normed().eval()))


@over("scaler", "skip_nonfinite")
def case_an_overflow_on_one_rank_skips_on_all(guard):
    hands, model = shards(4, 4), DDP(make_model())
    hands[1][0][1].fill_(torch.inf)
    loader, optimizer = wrap(mine(hands), 2), sgd(model)
    scaler, moved = torch.amp.GradScaler("cpu", enabled=guard == "scaler"), []
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            moved.append(micro.step(optimizer, skip_nonfinite=guard != "scaler"))
    assert moved == [False, False, False, True]
    assert_same(model, big_batch(windows_of(hands, 2)[1:]))


def case_zero_redundancy_optimizer():
    hands, model = shards(5, 3), DDP(make_model())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    loader, scheduler = wrap(mine(hands), 2), decay(zero)
    for batch in loader:
        train_on(model, loader, batch, zero, scheduler, clip=0.1)
    assert_same(model, big_batch(windows_of(hands, 2), clip=0.1, schedule=decay))


@over(False, True)
def case_gan(scaled):
    hands, gan = shards(4, 3), Gan()
    gan.g, gan.d = DDP(gan.g), DDP(gan.d)
    gan.accumulated(wrap(mine(hands), 3), scaler=torch.amp.GradScaler("cpu", enabled=scaled))
    assert_same(gan.weights(), Gan().plain(windows_of(hands, 3)).weights())


def case_a_group_and_no_wrapper():
    hands = shards(5, 3)
    loader = wrap(mine(hands), 2, group=dist.group.WORLD)
    assert loader.total_steps(2) == 6
    assert_same(train(loader, tokens=True), big_batch(windows_of(hands, 2), token_loss))


def case_a_plain_model_stays_on_its_own_rank():
    hands = shards(5, 3)
    with Collectives() as seen:
        model = train(wrap(mine(hands), 2))
    assert not seen.counts
    assert_same(model, big_batch(chunked(mine(hands), 2)))


def case_one_small_collective_a_window_and_one_a_pass():
    model, loader = DDP(make_model()), wrap(mine(shards(6, 4)), 3)
    train(loader, model=model)  # DDP rebuilds its buckets
    with Collectives() as seen:
        train(loader, 2, model, clip=1.0)
    assert seen.counts == {"allreduce_": 4, "_allgather_base_": 4 + 2}  # DDP's, and ours
    with Collectives() as control:
        torch.ones(()).item()
    assert control.counts == {"_local_scalar_dense": 1}


@over(False, True)
def case_an_evaluation_on_one_rank_makes_no_collective(stream):
    hands, model = shards(5, 3), DDP(make_model())
    loader = wrap(Unsized(mine(hands)) if stream else mine(hands), 2)
    optimizer, other = sgd(model), wrap(Unsized(hands[0]), 2, group=dist.group.WORLD)
    for batch in itertools.chain(loader, loader):
        train_on(model, loader, batch, optimizer)
        if dist.get_rank() == 0:
            with Collectives() as seen:
                assert [len(list(iter(each))) for each in (loader, other)] == [5, 5]
                loader.state_dict()
            assert not seen.counts
            assert check(model, sample_loss, make_data(4), 2).ok
    assert_same(model, big_batch(windows_of(hands, 2, passes=2)))


@over(False, True)
def case_fp32_sums(every_batch):
    torch.manual_seed(0)
    inner, x = nn.Linear(32, 32).bfloat16(), torch.randn(2, 256, 2, 32).bfloat16()
    exact, model, loader = copy.deepcopy(inner).double(), DDP(inner), wrap(mine(x), 256)
    (exact(x.double()) - 1).square().mean().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in loader:
        with accumulate(
            model, loader, sum_dtype=torch.float32, sync_every_batch=every_batch
        ) as micro:
            micro.backward((model(batch).float() - 1).square().mean())
    # Three roundings of at most 2**-9 each, root mean square; a bf16 sum is several times worse.
    assert distance([inner.weight.grad], [exact.weight.grad]) < 3**0.5 * 2**-9
    assert micro.step(optimizer)


@over((13, 4), (5, 1), (5, 8), (1, 1))
def case_window_sampler(window_size, batch_size):
    data, model = make_data(27), DDP(make_model())
    unsplit, windows = WindowSampler(data, window_size, rank=0, world_size=1), []
    for epoch in range(2):
        unsplit.set_epoch(epoch)
        windows += [[data[indices]] for indices in unsplit]
    lengths = data.tensors[2].sum(1)
    sampler = WindowSampler(data, window_size, batch_size=batch_size, lengths=lengths)
    train(wrap(DataLoader(data, batch_sampler=sampler)), 2, model, schedule=decay)
    assert_same(model, big_batch(windows, schedule=decay))


@over("DDP", "group")
def case_weight_zero_and_reentrant_checkpoints(kind):
    model = Recomputed(*make_model())
    assert_nothing_leaks(DDP(model) if kind == "DDP" else model, group=dist.group.WORLD)


def case_weight_zero_and_a_loose_parameter_on_one_rank():
    alone, (first, second) = mine([dist.new_group([rank]) for rank in range(2)]), make_batches(2)
    model = make_model()
    parts = nn.Sequential(DDP(model[0], process_group=alone), *model[1:])
    poisoned = [second[0] * torch.nan, second[1], second[2] & False]
    train(wrap([first, poisoned], 2), model=parts, tokens=True)
    assert_same(model, big_batch([[first]], token_loss))


def case_heavy_weights_in_fp16_without_a_scaler():
    model, loader = DDP(make_model().float()), wrap(mine(EVEN), 3)
    optimizer = sgd(model)
    for x, y, _ in loader:
        with accumulate(model, loader) as micro:
            with torch.autocast("cpu", torch.float16):
                loss = sample_loss(model, (x.float(), y.float()))
            micro.backward(loss, weight=len(x) * 2**20)
            micro.step(optimizer)
    assert distance(model, big_batch(windows_of(EVEN, 3))) < 2**-10  # fp16's rounding


def case_a_gan_that_keeps_each_forward_in_its_block_reduces_once_a_window():
    gan, loader = Gan(), wrap(mine(EVEN), 3)
    g, d = DDP(gan.g), DDP(gan.d)
    calls = count_reductions(g), count_reductions(d)
    for x, _, _ in loader:
        with accumulate(g, loader) as generator:
            fake = g(x.flip(-1))
            generator.backward((d.module(fake) - 1).square().mean(), inputs=g.parameters())
        with accumulate(d, loader) as critic:
            critic.backward((d(x) - 1).square().mean() + d(fake.detach()).square().mean())
        generator.step(gan.g_optimizer)
        critic.step(gan.d_optimizer)
    assert_same(gan.weights(), Gan().plain(windows_of(EVEN, 3)).weights())
    assert calls == ([0, 0], [0, 0])


def case_filler_is_whole_though_the_loop_pops_from_its_batches():
    hands, model = shards(3, 1), DDP(make_model())
    loader, optimizer = wrap(dict(enumerate(batch)) for batch in mine(hands)), sgd(model)
    for batch in loader:
        train_on(model, loader, [batch.pop(0), batch.pop(1)], optimizer)
    assert_same(model, big_batch(windows_of(hands, 1)))


def case_total_steps_of_several_stages():
    stages, model, total = [mine(shards(2, 2)), mine(EVEN)], DDP(make_model()), 0
    loader = wrap([], 2)
    for loader.loader in stages:
        total += loader.total_steps()
    for loader.loader in stages:
        train(loader, model=model)
    assert total == loader.state.global_step == 4


@over(*reading_on_ranks.CASES)
def case_reading(name):
    reading_on_ranks.CASES[name](DDP)
