"""Sums and extremes over a window, and a `Meter` over many."""

import copy
import gc
import io
import math
import weakref
from contextlib import suppress

import pytest
import torch

from accumctx import AccumulationError, Meter, accumulate, wrap
from tests.chunks.loops import block
from tests.support.oracle import errors, joined, make_batches, make_model, sgd, token_loss
from tests.support.project import ROOT

BATCHES = make_batches(7, 3)


def metrics_of(model, batch):
    each = errors(model, batch).detach()
    return {
        "on samples": (each.mean(), len(each)),
        "tokens": (batch[2].sum(), "sum"),
        "worst": (each.max(), "max"),
        "best": (each.min(), "min"),
    }


def as_one_batch(batches):
    model, batch = make_model(), joined(batches)
    numbers = {name: float(pair[0]) for name, pair in metrics_of(model, batch).items()}
    return pytest.approx({"loss": token_loss(model, batch).item(), **numbers}, rel=1e-10)


def windows(train, model=None, optimizer=None):
    """Each block of a loop, which by default leaves the weights as they are."""
    model = model or make_model()
    optimizer = optimizer or sgd(model, lr=0.0)
    for batch in train:
        with accumulate(model, train) as micro:
            micro.backward(token_loss(model, batch), metrics=metrics_of(model, batch))
            micro.step(optimizer)
        yield micro


@pytest.mark.parametrize("chunk_size", [1, 2, 3])
def test_a_window_has_each_kind_over_its_batches_and_chunks(chunk_size):
    model, train = make_model(), wrap(BATCHES, 7)
    for batch in train:
        with accumulate(model, train) as micro:
            loss_fn = lambda c: (token_loss(model, c), None, metrics_of(model, c))  # noqa: E731
            micro.backward_in_chunks(loss_fn, batch, chunk_size)
    found = {"loss": micro.window_loss, **micro.window_metrics}
    assert {name: number.item() for name, number in found.items()} == as_one_batch(BATCHES)


def window_metrics(*calls):
    model, train = make_model(), wrap(calls, len(calls))
    for weight, metrics in train:
        with accumulate(model, train) as micro:
            micro.backward(token_loss(model, BATCHES[0]), weight, metrics=metrics)
    return {name: number.item() for name, number in micro.window_metrics.items()}


@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_weight_0_adds_nothing_and_a_name_with_nothing_reads_0(kind):
    skipped = 0, {"a": (math.nan, kind), "never": (5, kind)}
    assert window_metrics(skipped, (1, {"a": (-3, kind)}), skipped) == {"a": -3, "never": 0}


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("values", [(1, math.nan), (math.nan, 1)])
def test_an_extreme_hides_no_nan(kind, values):
    assert math.isnan(window_metrics(*((1, {"a": (each, kind)}) for each in values))["a"])


def test_integer_sums_are_not_rounded():
    calls = [(1, {"n": (torch.tensor(n), "sum")}) for n in (2**40, 1)]
    assert window_metrics(*calls) == {"n": 2**40 + 1}


@pytest.mark.parametrize(
    ("bad", "message"), [((1, "max"), "'sum' and as a 'max'"), (([1], "cat"), "evaluate")]
)
def test_a_bad_kind_loses_nothing(bad, message):
    model, train = make_model(), wrap(BATCHES[:2], 2)
    for batch in train:
        with accumulate(model, train) as micro:
            if micro.sync_gradients:
                with pytest.raises(ValueError, match=message):
                    micro.backward(token_loss(model, batch), metrics={"tokens": bad})
            micro.backward(token_loss(model, batch), metrics=metrics_of(model, batch))
    (meter := Meter()).add(micro)
    assert meter.read() == as_one_batch(BATCHES[:2])


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_meter_reads_its_windows_as_one_batch(steps):
    meter = Meter()
    assert meter.read() == {}
    for micro in windows(wrap(BATCHES, steps)):
        meter.add(micro)
        meter.add(micro)
    assert meter.read() == meter.pop() == as_one_batch(BATCHES)
    meter.add(micro)
    assert meter.read() == {}


def test_summed_losses_are_averaged_over_windows_and_a_metric_may_replace_the_loss():
    model, train, plain, replaced = make_model(), wrap(range(1, 6), 2), Meter(), Meter()
    for number in train:
        with accumulate(model, train) as micro:
            micro.backward(model[0].bias.sum() * 0 + number, number, reduction="sum")
        plain.add(micro)
    assert plain.read() == {"loss": (3 + 7 + 5) / 3}
    with block(model) as micro:
        micro.backward(token_loss(model, BATCHES[0]), metrics={"loss": (9, "max")})
    replaced.add(micro)
    assert replaced.read() == {"loss": 9}


def test_a_window_that_is_lost_or_weighs_0_adds_no_loss():
    model, meter = make_model(), Meter()
    with block(model) as micro:
        micro.backward(token_loss(model, BATCHES[0]) * math.nan, 0)
    meter.add(micro)
    for batch in (train := wrap(BATCHES[:2], 2)):
        with suppress(AccumulationError), accumulate(model, train) as micro:
            model.zero_grad()
            micro.backward(token_loss(model, batch))
        meter.add(micro)
    assert meter.read() == {}


def test_a_name_with_two_kinds_changes_nothing():
    model, meter = make_model(), Meter()
    meter.add(next(windows(wrap(BATCHES))))
    with block(model) as micro:
        micro.backward(token_loss(model, BATCHES[1]), metrics={"worst": (1, "min")})
    with pytest.raises(ValueError, match="'worst' was given as a 'max' and as a 'min'"):
        meter.add(micro)
    assert meter.read() == as_one_batch(BATCHES[:1])


def test_it_keeps_nothing_alive():
    model, meter = make_model(), Meter()
    for micro in windows(wrap(BATCHES, 2), model):
        meter.add(micro)
    gone = weakref.ref(model)
    del model, micro
    gc.collect()
    assert gone() is None


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("saves_before_the_step", [False, True])
def test_saved_on_any_batch_it_prints_the_unbroken_runs_numbers(saves_before_the_step):
    def run(states=None):
        model, train, meter, printed, saved = make_model(), wrap(BATCHES, 2), Meter(), {}, []
        parts = model, (optimizer := sgd(model)), train, meter
        for part, state in zip(parts, states or (), strict=False):
            part.load_state_dict(state)
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(token_loss(model, batch), metrics=metrics_of(model, batch))
                if not saves_before_the_step:
                    micro.step(optimizer)
                meter.add(micro)
                saved.append(through_a_file([part.state_dict() for part in parts]))
                micro.step(optimizer)
        printed = meter.pop()
        return printed, saved

    unbroken, saved = run()
    for states in saved:
        assert run(states)[0] == unbroken


STATE = torch.load(ROOT / "tests/fixtures/meter_1.pt", weights_only=True)


def test_format_1_loads():
    (meter := Meter()).load_state_dict(STATE)
    assert meter.read() == {"loss": 2.5, "accuracy": 0.75, "tokens": 12, "worst": 4, "best": -1}


def with_row(*row):
    return {**STATE, "sums": (*STATE["sums"][:-1], row)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({**STATE, "meter_format": 2}, "has format 2"),
        (None, "not a Meter's state"),
        (wrap([1]).state_dict(), "not a Meter's state"),
        ({"meter_format": 1}, "damaged"),
        ({**STATE, "sums": STATE["sums"][:-1]}, "damaged"),
        (with_row("a", "median", 1.0, 1.0), "damaged"),
        (with_row("a", "mean", "1", 1.0), "damaged"),
        (with_row("a", "mean", 1.0, -1.0), "damaged"),
        (with_row("a", "mean", 1.0), "damaged"),
    ],
)
def test_a_bad_state_changes_nothing(state, message):
    (meter := Meter()).add(next(windows(wrap(BATCHES))))
    with pytest.raises(ValueError, match=message):
        meter.load_state_dict(copy.deepcopy(state))
    assert meter.read() == as_one_batch(BATCHES[:1])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_fills_a_fresh_meter(tmp_path):
    from torch.distributed import checkpoint

    (meter := Meter()).load_state_dict(STATE)
    checkpoint.save({"meter": meter}, checkpoint_id=tmp_path)
    checkpoint.load({"meter": (fresh := Meter())}, checkpoint_id=tmp_path)
    assert fresh.read() == meter.read()
