"""Autocast, and sums of low-precision gradients in fp32."""

import gc

import pytest
import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import distance, sgd


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_enclosing_autocast_sees_the_new_weights(by_hand):
    model, loader = nn.Linear(3, 1), wrap([torch.ones(2, 3)] * 4, 2)
    optimizer, outputs = sgd(model), []
    with torch.autocast("cpu"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                outputs.append(model(batch).float().mean())
                micro.backward(outputs[-1])
                if not by_hand:
                    micro.step(optimizer)
                elif micro.sync_gradients:
                    optimizer.step()
    assert outputs[0] == outputs[1] > outputs[2] == outputs[3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [1024, 300])
def test_fp32_sums_do_not_stall(dtype, steps):
    weight, loader = nn.Parameter(torch.zeros(3, dtype=dtype)), wrap(range(steps), steps)
    for _ in loader:
        with accumulate([weight], loader, sum_dtype=torch.float32) as micro:
            micro.backward(weight.sum())
    assert (weight.grad.dtype, weight.grad.tolist()) == (dtype, [1, 1, 1])


def bf16_error(sum_dtype):
    torch.manual_seed(0)
    model, x, y = nn.Linear(32, 32).bfloat16(), torch.randn(1024, 32), torch.randn(1024, 32)
    x = x.bfloat16()
    exact = nn.Linear(32, 32).double()
    exact.load_state_dict(model.state_dict())
    (exact(x.double()) - y).square().mean().backward()
    loader = wrap(list(zip(x.split(4), y.split(4), strict=True)), 256)
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, targets in loader:
        with accumulate(model, loader, sum_dtype=sum_dtype) as micro:
            micro.backward((model(inputs).float() - targets).square().mean())
            if micro.sync_gradients:
                error = distance([model.weight.grad], [exact.weight.grad])
            assert micro.step(optimizer) == micro.sync_gradients
    return error


def test_sums_of_256_micro_batches_with_stock_adamw():
    assert bf16_error(None) < 1e-2
    assert bf16_error(torch.float32) < 2e-3


@pytest.mark.parametrize(("steps", "most_copies"), [(32, 1), (200, 2)])
def test_only_a_long_window_takes_one_more_half_precision_copy(steps, most_copies):
    weight, sizes = nn.Parameter(torch.zeros(4099, dtype=torch.bfloat16)), []
    for place in (loader := wrap(range(steps), steps)):
        with accumulate([weight], loader) as micro:
            micro.backward(weight.mean())
        if place == steps - 2:
            alive = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            held = [each for each in (*alive, weight.grad) if each.shape == weight.shape]
            sizes = {each.data_ptr(): each.nbytes for each in held}.values()
    assert sum(sizes) == most_copies * weight.nbytes


def test_512_backwards_that_pull_one_way_stay_within_a_percent_in_bf16():
    model, exact = nn.Linear(4, 1).bfloat16(), nn.Linear(4, 1).double()
    exact.load_state_dict(model.state_dict())
    x = (torch.randn(1024, 4) + 1).bfloat16()
    (exact(x.double()) - 5).square().mean().backward()
    for rows in (loader := wrap(x.split(2), 512)):
        with accumulate(model, loader) as micro:
            micro.backward((model(rows).float() - 5).square().mean())
    assert distance(*([p.grad for p in each.parameters()] for each in (model, exact))) < 1e-2
