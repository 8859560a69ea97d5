"""Meters and `evaluate` on a device: exact sums, and no wait before they are read."""

import contextlib

import pytest
import torch

from accumctx import Meter, accumulate, evaluate, wrap
from tests.support.devices import STAND_IN, device, host_waits, needs_float64, no_float64, to_device
from tests.support.evaluating import assert_is_whole_set
from tests.support.launch import over
from tests.support.oracle import errors, make_data, make_model, token_loss

DATA = make_data(13)
BATCHES = [DATA[start : start + 3] for start in range(0, 13, 3)]


def on_device(model, batch):
    """Only the weight is on the host."""
    moved = to_device(batch)
    each = errors(model, moved).detach()
    metrics = {
        "on tokens": (each.sqrt() * moved[2]).sum() / moved[2].sum(),
        "on samples": (each.mean(), len(each)),
        "tokens": (moved[2].sum(), "sum"),
        "worst": (each.max(), "max"),
        "best": (each.min(), "min"),
    }
    return token_loss(model, moved), batch[2].sum(), metrics, each


def case_evaluate_waits_once():
    needs_float64()
    model = to_device(make_model())
    results = iter([on_device(model, batch) for batch in BATCHES])

    def loss_fn(_, batch):
        loss, weight, metrics, each = next(results)
        rows = {"rows": (each[:, :2], "cat"), "targets": (batch[1][:, 0].tolist(), "cat")}
        return loss, weight, metrics | rows

    with host_waits() as waits:
        found = evaluate(model, loss_fn, BATCHES)
    assert len(waits) == 1
    assert_is_whole_set(found, make_model(), DATA)


@over(True, False)
def case_a_meter_adds_without_a_wait_and_rounds_no_integer(with_float64):
    narrows = not with_float64 and device().type == STAND_IN
    with no_float64() if narrows else contextlib.nullcontext():
        model, meter, train = to_device(make_model().float()), Meter(), wrap(BATCHES, 2)
        for batch in train:
            with accumulate(model, train) as micro:
                loss, weight, metrics, _ = on_device(
                    model, [batch[0].float(), batch[1].float(), batch[2]]
                )
                metrics["many"] = torch.full((), 2**30 + 1, device=device()), "sum"
                micro.backward(loss, weight, metrics=metrics)
            with host_waits() as waits:
                meter.add(micro)
            assert waits == []
        found = meter.read()
    each = errors(make_model(), DATA[:])
    assert (found["many"], found["tokens"]) == (5 * (2**30 + 1), DATA[:][2].sum())
    wanted = token_loss(make_model(), DATA[:]).item(), each.max().item()
    assert (found["loss"], found["worst"]) == pytest.approx(wanted, 1e-5)
