"""`metrics=`: every logged number is the mean that the window would give as one batch."""

import math
import weakref

import numpy as np
import pytest
import torch

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    errors,
    joined,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)
from tests.support.two_terms import count, share_of_loss, whole_loss

WINDOWS = chunked(make_loader(17, 6), 1)


def measured(model, batch):
    """The token loss and its weight, with means over the tokens, the samples and a rare subset."""
    squares, mask = errors(model, batch), batch[2]
    rare = batch[1] > 1.7
    metrics = {
        "accuracy": (squares[mask] < 1).double().mean(),
        "last": (squares[:, -1].mean(), len(mask)),
        "rare": (squares[rare].mean(), rare.sum()),  # NaN where there is none
    }
    return token_loss(model, batch), mask.sum(), metrics


def of_one_batch(model, batch):
    metrics = measured(model, batch)[2]
    means = {name: each[0] if type(each) is tuple else each for name, each in metrics.items()}
    return pytest.approx(
        {name: mean.nan_to_num().item() for name, mean in means.items()}, rel=1e-10
    )


def of_big_batches(loss_fn=token_loss):
    models = [big_batch(WINDOWS[:n], loss_fn) for n in range(len(WINDOWS))]
    return [of_one_batch(m, joined(window)) for m, window in zip(models, WINDOWS, strict=True)]


def numbers(micro):
    return {name: mean.item() for name, mean in micro.window_metrics.items()}


def logged(rows, steps, **options):
    """`window_metrics` after each of `rows`, which are a weight and metrics, or None to skip."""
    parameter, loader, seen = torch.ones(1, requires_grad=True), wrap(rows, steps, **options), []
    for row in loader:
        if row is not None:
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), row[0], metrics=row[1])
            seen.append(micro.window_metrics)
    return seen


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "chunk_size"), [(1, None), (2, None), (6, None), (3, 2), (6, 1), (6, "auto")]
)
def test_metrics_are_the_big_batchs_at_any_split(batch_size, chunk_size, scaled):
    model, loader, found = make_model(), wrap(make_loader(17, batch_size), 6 // batch_size), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=scaled)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            if chunk_size is None:
                loss, weight, metrics = measured(model, batch)
                micro.backward(loss, weight, metrics=metrics)
            else:
                micro.backward_in_chunks(lambda chunk: measured(model, chunk), batch, chunk_size)
        if micro.step(optimizer):
            found.append(numbers(micro))
    assert found == of_big_batches()
    assert_same(model, big_batch(WINDOWS, token_loss))


@pytest.mark.parametrize("dies_in", ["forward", "backward"])
@pytest.mark.parametrize("failing_calls", [{1}, {1, 3}])
def test_metrics_count_once_when_auto_starts_again(failing_calls, dies_in):
    """Call 3 is the second of two chunks, so the first has been counted by then."""

    def run_out(*_):
        raise torch.OutOfMemoryError("out of memory")

    def loss_fn(chunk):
        calls.append(len(chunk[0]))
        result = measured(model, chunk)
        if len(calls) in failing_calls:
            run_out() if dies_in == "forward" else result[0].register_hook(run_out)
        return result

    model, loader, calls, found = make_model(), wrap(make_loader(17, 6)), [], []
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward_in_chunks(loss_fn, batch, "auto")
            micro.step(optimizer)
        found.append(numbers(micro))
    assert calls[:3] == [6, 3, 3]
    assert found == of_big_batches()
    assert_same(model, big_batch(WINDOWS, token_loss))


def test_beside_totals_a_metric_is_still_a_mean():
    model, loader, found = make_model(), wrap(make_loader(17, 2), 3, totals=count), []
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            _, weight, metrics = measured(model, batch)
            loss = share_of_loss(model, batch, micro.totals)
            micro.backward(loss, weight, metrics=metrics, reduction="sum")
            if micro.step(optimizer):
                found.append(numbers(micro))
    assert found == of_big_batches(whole_loss)


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_default_weight_is_the_samples_and_in_mid_window_the_mean_is_so_far(
    reduction, in_chunks
):
    def loss_fn(chunk):
        loss = sample_loss(model, chunk)
        return loss * len(chunk[0]) if reduction == "sum" else loss, None, {"loss": loss}

    model, loader, so_far = make_model(), wrap(make_loader(8, 3), 3), []
    for batch in loader:
        so_far.append(batch)
        with accumulate(model, loader) as micro:
            if in_chunks:
                micro.backward_in_chunks(loss_fn, batch, 2, reduction=reduction, exact=False)
            else:
                loss, _, metrics = loss_fn(batch)
                micro.backward(loss, metrics=metrics, reduction=reduction)
        wanted = sample_loss(model, joined(so_far)).item()
        assert numbers(micro) == pytest.approx({"loss": wanted}, rel=1e-10)


def test_names_are_those_of_any_batch_of_this_window():
    rows = [(1, None), (1, {"a": 2}), (3, {"b": 5}), (3, {"a": 6}), (2, {}), (2, {"c": 1})]
    assert logged(rows, 4) == [{}, {"a": 2}, {"a": 2, "b": 5}, {"a": 5, "b": 5}, {}, {"c": 1}]


def test_weight_0_adds_nothing_and_a_paired_weight_counts_where_the_blocks_is_0():
    rows = [
        (0, {"plain": math.nan, "paired": (4, 1), "never": math.inf}),
        (2, {"plain": 3, "paired": (math.nan, 0), "never": (math.nan, torch.tensor(0))}),
        (0, {"plain": torch.tensor(math.nan), "paired": (8, 3)}),
    ]
    assert logged(rows, 3) == [
        {"plain": 0, "paired": 4, "never": 0},
        {"plain": 3, "paired": 4, "never": 0},
        {"plain": 3, "paired": 7, "never": 0},
    ]


def test_a_window_that_weighs_nothing_has_its_paired_metrics():
    assert logged([(0, {"a": (2, 1)}), (0, {"a": (4, 1), "b": 9})], 2)[-1] == {"a": 3, "b": 0}


def test_a_nan_that_weighs_something_shows_and_only_in_its_own_window():
    first, second = logged([(1, {"a": math.nan, "b": 1}), (1, {"a": 2})], 1)
    assert first["a"].isnan() and first["b"] == 1 and second == {"a": 2}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, torch.float64),
        (True, torch.float64),
        (np.float32(1), torch.float64),
        (np.ones((1, 1)), torch.float64),
        (torch.tensor([1]), torch.float64),
        (torch.ones(1, 1, requires_grad=True), torch.float32),
        (torch.ones((), dtype=torch.bfloat16), torch.float32),
        (torch.ones((), dtype=torch.float64), torch.float64),
    ],
)
def test_any_one_number_comes_back_as_a_detached_scalar(value, dtype):
    metrics = logged([(1, {"a": value, "b": (value, value)})], 1)[0]
    assert metrics == {"a": 1, "b": 1}
    assert {(m.shape, m.dtype, m.requires_grad) for m in metrics.values()} == {((), dtype, False)}


def test_half_precision_values_are_not_summed_in_half_precision():
    rows = [(1000, {"a": torch.tensor(value, dtype=torch.float16)}) for value in (100, 201)]
    assert logged(rows, 2)[-1] == {"a": 150.5}


def test_neither_what_was_given_nor_what_was_read_is_kept():
    parameter, loader = torch.ones((), requires_grad=True), wrap([2.0, 4.0], 2)
    for number in loader:
        with accumulate([parameter], loader) as micro:
            value = parameter * number
            micro.backward(parameter * 1, 1, metrics={"a": value})
        value.detach().zero_()
        micro.window_metrics["a"].zero_()
        given = weakref.ref(value)
        del value
        assert given() is None
    assert micro.window_metrics == {"a": 3}


def test_metrics_follow_a_carried_window_and_a_resume_replays_them():
    def last_of_a_pass(loader):
        for number in loader:
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), 1, metrics={"a": number})
        return micro.window_metrics

    parameter, loader = torch.ones(1, requires_grad=True), wrap([1, 2, 6], 6, tail="carry")
    assert last_of_a_pass(loader) == {"a": 3}
    loader.load_state_dict(loader.state_dict())
    assert last_of_a_pass(loader) == {"a": 3}


def test_each_model_has_its_own_metrics():
    parameters, loader = [torch.ones(1, requires_grad=True) for _ in range(2)], wrap([1, 3], 2)
    for number in loader:
        blocks = []
        for factor, parameter in enumerate(parameters, 1):
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), 1, metrics={"a": factor * number})
            blocks.append(micro)
    assert [micro.window_metrics for micro in blocks] == [{"a": 2}, {"a": 4}]


def test_a_window_that_a_step_closes_keeps_its_metrics():
    model, loader = make_model(), wrap(make_loader(4, 2), 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            if not micro.sync_gradients:
                micro.backward(sample_loss(model, batch), metrics={"a": 2})
            micro.step(optimizer)
    assert micro.updated and micro.window_metrics == {"a": 2}


def test_a_name_given_twice_in_a_block_raises_and_loses_nothing():
    model, loader = make_model(), wrap(make_loader(5, 3), 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            rows = len(batch[0])
            micro.backward(sample_loss(model, batch) / 2, metrics={"a": rows})
            with pytest.raises(AccumulationError, match="'a' was given twice"):
                micro.backward(sample_loss(model, batch) / 2, metrics={"b": 99, "a": 99})
            micro.backward(sample_loss(model, batch) / 2, metrics={"b": -rows})
            micro.step(optimizer)
    assert numbers(micro) == pytest.approx({"a": 13 / 5, "b": -13 / 5}, rel=1e-10)
    assert_same(model, big_batch([make_loader(5, 5)]))


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ([1], TypeError, "must map names"),
        ({1: 1}, TypeError, "must map names"),
        ({"a": 9, "b": "1"}, TypeError, r"metrics\['b'\] must be a number"),
        ({"a": None}, TypeError, "must be a number"),
        ({"a": (1, 2, 3)}, TypeError, "must be a number"),
        ({"a": torch.ones(2)}, ValueError, r"shape \(2,\)"),
        ({"a": (1, torch.ones(2))}, ValueError, "weight of metrics"),
        ({"a": (1, "2")}, ValueError, "must be a weight"),
        ({"a": (1, [2])}, TypeError, "weight of metrics"),
        ({"a": (1, -1)}, ValueError, "0 or more"),
        ({"a": (1, math.nan)}, ValueError, "finite"),
        ({"a": (1, torch.tensor(math.inf))}, ValueError, "finite"),
    ],
)
def test_bad_metrics_raise_and_lose_nothing(bad, error, message, in_chunks):
    def block(batch, metrics):
        with accumulate(model, loader) as micro:
            if in_chunks:
                micro.backward_in_chunks(lambda c: (sample_loss(model, c), None, metrics), batch, 2)
            else:
                micro.backward(sample_loss(model, batch), metrics=metrics)
            micro.step(optimizer)
        return micro

    model, loader = make_model(), wrap(make_loader(5, 3), 2)
    optimizer = sgd(model)
    for batch in loader:
        with pytest.raises(error, match=message):
            block(batch, bad)
        micro = block(batch, {"a": 2})
    assert micro.window_metrics == {"a": 2}
    assert_same(model, big_batch([make_loader(5, 5)]))
