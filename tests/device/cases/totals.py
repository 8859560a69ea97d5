"""`wrap(totals=)` and `metrics=` with the model on the device, and what they make the host wait."""

import contextlib
import math

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import accumulate, wrap
from tests.support.devices import (
    DEVICE_ONLY,
    WITH_CPU,
    assert_close,
    device,
    has_float64,
    host_waits,
    no_float64,
    on_ranks,
    to_device,
)
from tests.support.launch import over
from tests.support.oracle import big_batch, errors, make_model, sample_loss, sgd, token_loss
from tests.support.ranks import shards, windows_of
from tests.support.sharding import sharded

STEPS = 2


def hands_of(*counts):
    """A fourth field masks a rare task, which only some of rank 0's batches have."""
    hands = shards(*counts)
    for rank, hand in enumerate(hands):
        for place, batch in enumerate(hand):
            batch.append((batch[1] > 0) & (rank == 0 and place in (0, 4, 5)))
    return hands


def count(pair):
    _, on_host = pair
    return {"tokens": on_host[2].sum(), "rows": len(on_host[0])}


def metrics_of(each, batch, on_host):
    """Values and weights on the device, on the host, and one of each. "rare" is often 0 / 0."""
    tokens, rare = batch[2].sum(), batch[3].sum()
    error = (each * batch[2]).sum() / tokens
    metrics = {
        "by the block": each.mean(),
        "device, device": (error, tokens),
        "device, host": (error, on_host[2].sum()),
        "host, device": (on_host[1][on_host[2]].mean().item(), tokens.to(each.dtype)),
        "host, host": (on_host[1].mean(), len(each)),
        "integer": (tokens, 1),
        "rare": ((each * batch[3]).sum() / rare, rare),
        "never": (each.mean() * math.nan, 0),
    }
    return metrics | ({"rare name": metrics["rare"]} if on_host[3].any() else {})


def oracle(windows):
    """The trained model, and each window's metrics."""
    wanted, batches = [], map(len, windows)

    def loss(model, batch):
        each, (_, y, scored, rare) = errors(model, batch).detach(), batch
        means = {
            "by the block": each.mean(),
            "device, device": each[scored].mean(),
            "device, host": each[scored].mean(),
            "host, device": y[scored].mean(),
            "host, host": y.mean(),
            "integer": int(scored.sum()) / next(batches),
            "rare": each[rare].mean() if rare.any() else 0,
            "never": 0,
        }
        wanted.append(floats(means | ({"rare name": means["rare"]} if rare.any() else {})))
        return token_loss(model, batch) + sample_loss(model, batch)

    return big_batch(windows, loss), wanted


def floats(means):
    return {name: float(mean) for name, mean in means.items()}


def train_and_compare(model, hands, features):
    """Returns each window's waits. Without "totals" the loop knows its windows' sums by itself."""
    own, windows = hands[dist.get_rank() if len(hands) > 1 else 0], windows_of(hands, STEPS)
    pairs = list(zip(to_device(own), own, strict=True))
    loader = wrap(pairs, STEPS, totals=count if "totals" in features else None)
    known = [
        {"tokens": sum(int(b[2].sum()) for b in window), "rows": sum(len(b[0]) for b in window)}
        for window in windows
    ]
    optimizer, seen, by_window = sgd(model), [], []
    with host_waits() as waits:
        for batch, on_host in loader:
            with accumulate(model, loader) as micro:
                n = micro.totals if "totals" in features else known[len(seen)]
                each = errors(model, batch)
                loss = (each * batch[2]).sum() / n["tokens"] + each.mean(1).sum() / n["rows"]
                metrics = metrics_of(each, batch, on_host) if "metrics" in features else None
                micro.backward(loss, metrics=metrics, reduction="sum")
                micro.step(optimizer)
            means = micro.window_metrics  # in mid-window too
            if micro.sync_gradients:
                seen.append(means)
                by_window.append(waits.copy())
                waits.clear()
        loss.item()
        assert len(waits) == 1, "the loop's own read was missed"
    trained, wanted = oracle(windows)
    assert_close(model, trained)
    if "metrics" in features:
        tolerance = {"rel": 1e-10, "abs": 0} if has_float64() else {"rel": 1e-5, "abs": 1e-7}
        for found, means in zip(map(floats, seen), wanted, strict=True):
            assert found == pytest.approx(means, **tolerance), (found, means)
    return by_window


@over("float64", "no float64")
def case_no_wait_on_one_process(precision):
    def waits(features):
        return train_and_compare(to_device(make_model()), hands_of(9), features)

    with no_float64() if precision == "no float64" else contextlib.nullcontext():
        plain, (first, *later) = waits(""), waits("totals, metrics")
    assert len(first) == len(plain[0]), (first, plain[0])
    assert not any(later), later


def case_a_metrics_device_does_not_depend_on_its_weight():
    """So that a loop can stack or add up the means of its windows."""
    model, loader = to_device(make_model()), wrap(to_device(shards(2)[0]))
    for weight, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            loss = sample_loss(model, batch)
            micro.backward(loss, metrics={"loss": (loss, weight)})
            micro.step(sgd(model))
        mean = micro.window_metrics["loss"]
        assert (mean.device, mean.dtype) == (loss.device, loss.dtype), (weight, mean.device)


def added_waits(wrapper, features):
    """In each window, over the same loop without the features."""

    def waits(features):
        model = to_device(make_model())
        mesh = init_device_mesh(device().type, (2,))
        model = DDP(model) if wrapper == "ddp" else sharded(mesh, model)
        return map(len, train_and_compare(model, hands_of(9, 5), features))

    return [with_them - plain for with_them, plain in zip(waits(features), waits(""), strict=True)]


@on_ranks(WITH_CPU)
@over("ddp", "fsdp")
def case_no_wait_if_the_group_has_a_cpu_backend(wrapper):
    assert (added := added_waits(wrapper, "totals, metrics")) == [0] * 5, added


@on_ranks(DEVICE_ONLY)
@over(("ddp", "totals", 1), ("ddp", "metrics", 0), ("fsdp", "totals, metrics", 1))
def case_totals_wait_once_a_window_if_it_has_not(wrapper, features, each_window):
    """Each feature also waits to exchange new names, which here all come in the first window."""
    new_names = 4 * ("totals" in features) + 3 * ("metrics" in features)
    added = added_waits(wrapper, features)
    assert added == [each_window + new_names] + [each_window] * 4, added
