"""Two ranks under fully_shard or tensor parallelism."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from accumctx import AccumulationError, accumulate, wrap
from accumctx._distributed.fsdp import units_of
from tests.support import reading_on_ranks
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.meddling import FAULTS
from tests.support.models import Gan, Recomputed
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    distance,
    flat,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import assert_nothing_leaks, mine, shards, windows_of
from tests.support.sharding import assert_exact, sharded, tensor_parallel


@over(*itertools.product([None, False], [False, True], ["step", "carry"]))
def case_exact_with_filler_and_nans(every_batch, scaled, tail):
    hands = shards(7, 5)
    for batch in (hands[0][0], hands[1][3]):
        batch[0].fill_(torch.nan)
        batch[2].fill_(False)
    loader = wrap(Unsized(mine(hands)) if tail == "carry" else mine(hands), 4, tail=tail)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled)
    assert_exact(sharded(), loader, hands, 4, tail, sync_every_batch=every_batch, scaler=scaler)


@over(None, False)
def case_by_default_gradients_stay_sharded(every_batch):
    model, loader, held = sharded(), wrap(mine(shards(4, 4)), 4), []
    for batch in loader:
        train_on(model, loader, batch, sgd(model, 0), sync_every_batch=every_batch)
        held.append(model[0].weight.grad)
    if every_batch is None:
        assert [grad.to_local().shape for grad in held[:3]] == [(2, 3)] * 3
    else:
        assert held == [None] * 4
    sample_loss(model, batch).backward()  # the switches are back as they were
    assert model[0].weight.grad is not None


@over(None, False)
def case_two_losses_in_a_block(every_batch):
    hands, model = shards(4, 2), sharded()
    loader, optimizer = wrap(mine(hands), 2), sgd(model)
    wanted = big_batch(windows_of(hands, 2), lambda *a: 3 * token_loss(*a), log=(log := []))
    for batch in loader:
        with accumulate(model, loader, sync_every_batch=every_batch) as micro:
            micro.backward(token_loss(model, batch), batch[2].sum())
            micro.backward(2 * token_loss(model, batch))
            micro.step(optimizer)
    assert micro.window_loss.item() == pytest.approx(log[-1][0], rel=1e-10)
    assert_same(model, wanted)


@over(None, False)
def case_a_wider_reduce_dtype(every_batch):
    hands, policy = shards(5, 4), MixedPrecisionPolicy(torch.float32, torch.float64)
    model = sharded(mp_policy=policy)
    train(wrap(mine(hands), 3), model=model, tokens=True, sync_every_batch=every_batch)
    assert distance(model, big_batch(windows_of(hands, 3), token_loss)) < 1e-6  # fp32 compute


@over(*itertools.product([None, False], [None, torch.float32]))
def case_a_void_window_leaks_nothing_into_the_next(every_batch, param_dtype):
    hands, policy = shards(6, 6), MixedPrecisionPolicy(param_dtype, torch.float64)
    model, loader = sharded(mp_policy=policy), wrap(mine(hands), 3)
    start, optimizer = loader.state_dict(), sgd(model)
    for batch in itertools.islice(loader, 2):
        train_on(model, loader, batch, optimizer, sync_every_batch=every_batch)
    loader.load_state_dict(start)
    train(loader, model=model, sync_every_batch=every_batch)
    assert distance(model, big_batch(windows_of(hands, 3))) < (1e-6 if param_dtype else 1e-10)


def case_a_forward_with_no_backward_on_every_rank():
    hands, model = shards(4, 4), sharded()
    loader, optimizer = wrap(mine(hands), 2), sgd(model)
    for place, batch in enumerate(loader):
        with torch.no_grad():
            model(batch[0])
        if place != 2:
            train_on(model, loader, batch, optimizer)
    rows = windows_of(hands, 1)
    assert_same(model, big_batch([rows[0] + rows[1], rows[3]]))


@over("scaler", "skip_nonfinite")
def case_an_overflow_in_one_shard_skips_on_all(guard):
    model, loader = sharded(), wrap(mine(shards(2, 2)), 2)
    scaler = torch.amp.GradScaler("cpu", enabled=guard == "scaler")
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            if micro.sync_gradients and dist.get_rank() == 1:
                model[0].weight.grad.to_local().fill_(torch.inf)
            assert not micro.step(sgd(model), skip_nonfinite=guard != "scaler")
    assert_same(model, make_model())


@over(
    ("bare backward", None),
    ("bare backward", False),
    ("zero_grad", None),
    ("in-place zero_grad", None),
    ("clip", None),
    ("step", None),
    ("step", False),
)
def case_meddling_in_mid_window_raises(fault, every_batch):
    (meddle, remedy), model, loader = FAULTS[fault], sharded(), wrap(mine(shards(3, 3)), 3)
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match=remedy):
        for place, batch in enumerate(loader):
            with accumulate(model, loader, sync_every_batch=every_batch) as micro:
                if place == 1:
                    meddle(model, optimizer, batch)
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer)
    assert_same(model, make_model())


def case_settings_that_would_go_wrong_raise():
    hands = shards(2, 2)
    (model := sharded()).set_gradient_divide_factor(1.0)
    with pytest.raises(AccumulationError, match="Remove the call to set_gradient_divide_factor"):
        train(wrap(mine(hands), 2), model=model)
    with pytest.raises(AccumulationError, match="reduce_dtype=torch.float32"):
        train(
            wrap(mine(hands), 2), model=sharded(), sum_dtype=torch.float32, sync_every_batch=False
        )
    with pytest.raises(AccumulationError, match="Put it inside the wrapped module"):
        train(wrap(mine(hands), 2), model=nn.Sequential(nn.Linear(3, 3).double(), sharded()))


@over(*reading_on_ranks.CASES)
def case_reading(name):
    reading_on_ranks.CASES[name](lambda model: sharded(model=model))


def case_fp32_sums():
    model, loader = sharded(model=nn.Sequential(nn.Linear(2, 2)).bfloat16()), wrap(range(300), 300)
    for _ in loader:
        with accumulate(model, loader, sum_dtype=torch.float32) as micro:
            micro.backward(model(torch.ones(1, 2).bfloat16()).sum(1).mean())
    assert flat([model[0].weight.grad]).tolist() == [1] * 4


def case_tensor_parallel():
    mesh, hands = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")), shards(5)
    with pytest.raises(AccumulationError, match=r'group=mesh\["dp"\].get_group\(\)'):
        train(wrap(hands[0], 2), model=tensor_parallel(mesh["tp"]))
    loader = wrap(hands[0], 2, group=mesh["dp"].get_group())
    assert_exact(tensor_parallel(mesh["tp"]), loader, hands, 2)


def case_clipping_plain_parameters_beside_dtensors():
    mesh, batches = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")), make_batches(4)
    model = nn.Sequential(nn.LayerNorm(3).double(), tensor_parallel(mesh["tp"]))
    wanted = nn.Sequential(nn.LayerNorm(3).double(), make_model())
    train(wrap(batches, 2, group=mesh["dp"].get_group()), model=model, tokens=True, clip=0.1)
    assert_same(model, big_batch(chunked(batches, 2), token_loss, wanted, clip=0.1))


def case_weight_zero_and_reentrant_checkpoints():
    assert_nothing_leaks(sharded(model=Recomputed(*make_model())))


@over(None, False)
def case_inputs_may_be_the_sharded_parameters(every_batch):
    hands, model = shards(4, 4), sharded()
    loader, optimizer, params = wrap(mine(hands), 2), sgd(model), list(model.parameters())
    for batch in loader:
        with accumulate(model, loader, sync_every_batch=every_batch) as micro:
            micro.backward(sample_loss(model, batch), inputs=params)
            micro.step(optimizer)
    assert_same(model, big_batch(windows_of(hands, 2)))


def case_gan():
    hands, gan = shards(4, 3), Gan()
    gan.g, gan.d = sharded(model=nn.Sequential(gan.g)), sharded(model=gan.d)
    gan.g_optimizer, gan.d_optimizer = sgd(gan.g), sgd(gan.d)
    gan.accumulated(wrap(mine(hands), 2))
    assert_same(gan.weights(), Gan().plain(windows_of(hands, 2)).weights())


@over(False, True)
def case_parameters_without_their_sharded_module_raise(grouped):
    model, loader = sharded(), wrap(range(2), 2, group=dist.group.WORLD if grouped else None)
    with pytest.raises(AccumulationError, match="the module that fully_shard was called on"):
        for _ in loader:
            with accumulate(model.parameters(), loader):
                pass


@over("own switch", "early layer")
def case_gradients_that_stay_unreduced_raise(how):
    mesh, model, loader = init_device_mesh("cpu", (2,)), make_model(), wrap(mine(shards(2, 2)), 2)
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    with pytest.raises(AccumulationError, match="set_requires_gradient_sync.*sync_every_batch"):
        for batch in loader:
            with accumulate(model, loader, sync_every_batch=False) as micro:
                if how == "own switch":
                    model[0].set_requires_gradient_sync(False)
                used = model[0] if how == "early layer" and micro.sync_gradients else model
                micro.backward(used(batch[0]).mean())


def case_all_ranks_see_a_hand_step_though_a_shard_is_empty():
    model, loader = sharded(), wrap(mine(shards(4, 4)), 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    for place, batch in enumerate(loader, 1):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if micro.sync_gradients:
                optimizer.step()
            assert loader.state_dict()["global_step"] == place // 2


@over(False, True)
def case_torchs_get_state_dict_in_mid_window(gated):
    hands, model = shards(4, 4), sharded()
    loader = wrap(mine(hands), 2)
    optimizer = loader.gate(sgd(model)) if gated else sgd(model)
    for batch in loader:
        train_on(model, loader, batch, optimizer, sync_every_batch=False)
        get_state_dict(model, optimizer)
    assert_same(model, big_batch(windows_of(hands, 2)))


def case_a_dtensor_weight_is_the_whole_count():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    mask = distribute_tensor(torch.tensor([1.0, 1, 1, 0]), mesh["tp"], [Shard(0)])
    model, loader = make_model(), wrap(make_batches(1), group=mesh["dp"].get_group())
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight=mask.sum())
    assert micro.window_weight == 3


def case_a_divide_factor_as_older_releases_keep_it_is_refused():
    model = sharded()
    (unit,) = units_of([model])
    unit.reduce_scatter_reduce_op = dist.ReduceOp.SUM
    with pytest.raises(AccumulationError, match="Remove the call to set_gradient_divide_factor"):
        train(wrap(mine(shards(2, 2)), 2), model=model)


@over(*itertools.product([None, False], [False, True]))
def case_a_window_left_by_break_is_finished_unless_zeroed(every_batch, zeroes):
    hands, model = shards(6, 6), sharded()
    loader, optimizer = wrap(mine(hands), 3), sgd(model)
    for count in 4, 3:
        for batch in itertools.islice(loader, count):
            train_on(model, loader, batch, optimizer, sync_every_batch=every_batch)
        if zeroes:
            optimizer.zero_grad()
    rows = windows_of(hands, 1)
    first = rows[0] + rows[1] + rows[2]
    assert_same(model, big_batch([first, first if zeroes else rows[3] + rows[0] + rows[1]]))
