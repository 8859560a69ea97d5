"""How often the host waits for the device in a window. docs/accelerators.md has the table."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import accumulate, wrap
from tests.support.devices import DEVICE_ONLY, WITH_CPU, device, host_waits, on_ranks, to_device
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.models import normed
from tests.support.oracle import decay, make_batches, make_model, sample_loss, sgd, token_loss
from tests.support.sharding import sharded

STEPS = 3
HELD = range(2, 10)
FIRST_WINDOW_EXTRA = 6  # the guards read some values once, and the ranks start their pass
CONTROL = 10  # in this window the loop itself reads a number


def build_model(features):
    model = to_device(normed() if "batch norm" in features else make_model())
    if "fsdp" in features:
        return sharded(init_device_mesh(device().type, (2,)), model)
    return DDP(model) if "ddp" in features else model


def waits_by_window(description):
    """Each window's waits, from the end of the one before, in a loop with the listed features."""
    warnings.filterwarnings("ignore", "BatchNorm in training mode")
    features = description.split(", ")
    model, on_host = build_model(features), make_batches(STEPS * (CONTROL + 1))
    pairs = list(zip(to_device(on_host), on_host, strict=True))
    group = dist.group.WORLD if "no wrapper" in features else None
    loader = wrap(Unsized(pairs) if "stream" in features else pairs, STEPS, group=group)
    scaler = torch.amp.GradScaler(device().type) if "scaler" in features else None
    scheduler = decay(optimizer := sgd(model))
    if "gate" in features:
        optimizer, scheduler = loader.gate(optimizer, scheduler)
    options = {
        "max_grad_norm": 0.1 if "clipping" in features else None,
        "skip_nonfinite": "skip_nonfinite" in features,
    }
    has_tokens = any(feature.endswith("weight") for feature in features)
    loss_fn, windows, losses = token_loss if has_tokens else sample_loss, {}, []
    with host_waits() as waits:
        for batch, host_batch in loader:
            number = len(windows) + 1
            weight = host_batch[2].sum() if "host weight" in features else None
            weight = batch[2].sum() if "device weight" in features else weight
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(loss := loss_fn(model, batch), weight)
                if "gate" in features:
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                elif "hand step" not in features:
                    micro.step(optimizer, scheduler, **options)
                elif micro.sync_gradients and scaler:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                elif micro.sync_gradients:
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if "window_loss" in features:
                losses.append(micro.window_loss)
            if micro.sync_gradients:
                if number == CONTROL:
                    loss.item()
                windows[number] = waits.copy()
                waits.clear()
                if number == CONTROL:
                    return windows


def assert_waits(description, at_most):
    windows = waits_by_window(description)
    assert len(windows[1]) <= at_most + FIRST_WINDOW_EXTRA, f"window 1: {windows[1]}"
    for number in HELD:
        assert len(windows[number]) <= at_most, f"window {number}: {windows[number]}"
    assert len(windows[CONTROL]) == len(windows[CONTROL - 1]) + 1, "the loop's own read was missed"


@over(
    "plain",
    "clipping, window_loss",
    "gate",
    "hand step",
    "stream",
    "host weight",
    "batch norm",
    "stream, host weight, clipping, window_loss",
)
def case_none_on_one_process(description):
    assert_waits(description, 0)


@over(
    "scaler",
    "scaler, clipping, skip_nonfinite, host weight, window_loss",
    "scaler, gate",
    "scaler, hand step",
)
def case_two_with_a_scaler(description):
    assert_waits(description, 2)


@over(("skip_nonfinite", 1), ("device weight", STEPS), ("read weight, window_loss", 1))
def case_one_for_each_decision_that_the_host_must_make(description, decisions):
    assert_waits(description, decisions)


def case_a_weight_that_is_read_adds_one_to_a_scalers():
    assert_waits("scaler, read weight", 3)


@on_ranks(WITH_CPU)
@over("ddp, read weight", "fsdp, read weight, clipping, window_loss")
def case_one_on_ranks_for_a_weight_that_is_read(description):
    assert_waits(description, 1)


ON_RANKS = [
    "ddp",
    "ddp, host weight, clipping, window_loss",
    "ddp, hand step, batch norm",
    "fsdp, host weight, clipping, window_loss",
]


@on_ranks(WITH_CPU)
@over(*ON_RANKS, "ddp, stream", "no wrapper")
def case_none_if_the_group_has_a_cpu_backend(description):
    assert_waits(description, 0)


@on_ranks(DEVICE_ONLY)
@over(*ON_RANKS)
def case_one_if_it_has_not(description):
    assert_waits(description, 1)


@on_ranks(DEVICE_ONLY)
def case_a_stream_adds_one_for_each_batch_if_it_has_not():
    """The ranks must tell each other whether they have another batch."""
    assert_waits("ddp, stream", 1 + STEPS)


@on_ranks(DEVICE_ONLY)
def case_a_model_with_no_wrapper_adds_one_if_it_has_not():
    """The ranks must tell each other which parameters they have used."""
    assert_waits("no wrapper", 2)


@on_ranks(WITH_CPU)
def case_a_scaler_and_a_cpu_backend():
    assert_waits("ddp, scaler, clipping", 2)


@on_ranks(DEVICE_ONLY)
def case_a_scaler_and_no_cpu_backend():
    assert_waits("ddp, scaler, clipping", 3)
