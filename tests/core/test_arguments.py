"""A bad argument is named with its value, and leaves the window as it was."""

import numpy as np
import pytest
import torch

from accumctx import accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    train_on,
)
from tests.support.tables import by_name


@by_name(
    ("call", "error", "message"),
    {
        "steps=0": (lambda: wrap([], 0), ValueError, "steps .* got 0"),
        "steps=2.5": (lambda: wrap([], 2.5), TypeError, "steps .* got 2.5"),
        "steps=True": (lambda: wrap([], True), TypeError, "steps .* got True"),
        "a ramp below 1": (
            lambda: list(wrap([1], lambda step: -1)),
            ValueError,
            r"steps\(0\) .* got -1",
        ),
        "unknown tail": (lambda: wrap([], tail="pad"), ValueError, "tail .* got 'pad'"),
        "drop on a stream": (
            lambda: wrap(iter([]), tail="drop"),
            ValueError,
            "tail='drop' .* got list_iterator",
        ),
        "not iterable": (lambda: wrap(7), TypeError, "loader .* got 7"),
        "wrapped twice": (lambda: wrap(wrap([])), TypeError, "already wrapped"),
        "group": (lambda: wrap([], group="dp"), TypeError, "group .* got 'dp'"),
        "negative epochs": (lambda: wrap([]).total_steps(-1), ValueError, "epochs .* got -1"),
        "gate no optimizer": (lambda: wrap([]).gate("sgd"), TypeError, "optimizer .* got 'sgd'"),
        "gate no scheduler": (
            lambda: wrap([]).gate(sgd(make_model()), 3),
            TypeError,
            "scheduler .* got int",
        ),
        "model": (lambda: accumulate("net", wrap([])).__enter__(), TypeError, "model .* got 'net'"),
        "scaler": (
            lambda: accumulate(make_model(), wrap([]), scaler=1),
            TypeError,
            "scaler .* got 1",
        ),
        "sync_every_batch": (
            lambda: accumulate([], wrap([]), sync_every_batch=1),
            TypeError,
            "sync_every.* got 1",
        ),
        "sum_dtype": (
            lambda: accumulate([], wrap([]), sum_dtype=torch.int8),
            ValueError,
            "sum_dtype .*int8",
        ),
    },
)
def test_setting_up(call, error, message):
    with pytest.raises(error, match=message):
        call()


@by_name(
    ("call", "error", "message"),
    {
        "negative weight": (
            lambda m, loss, o: m.backward(loss, -3),
            ValueError,
            "weight .* got -3",
        ),
        "NaN weight": (
            lambda m, loss, o: m.backward(loss, torch.tensor(torch.nan)),
            ValueError,
            "weight .*nan",
        ),
        "infinite weight": (
            lambda m, loss, o: m.backward(loss, np.inf),
            ValueError,
            "weight .* got inf",
        ),
        "two weights": (
            lambda m, loss, o: m.backward(loss, torch.ones(2)),
            ValueError,
            r"weight .*\(2,\)",
        ),
        "text weight": (lambda m, loss, o: m.backward(loss, "2"), TypeError, "weight .* got '2'"),
        "two losses": (
            lambda m, loss, o: m.backward(loss.expand(2)),
            ValueError,
            r"loss .* shape \(2,\)",
        ),
        "detached loss": (
            lambda m, loss, o: m.backward(loss.detach()),
            ValueError,
            "loss .* detached tensor",
        ),
        "inputs of no tensors": (
            lambda m, loss, o: m.backward(loss, inputs=o),
            TypeError,
            "inputs must be tensors",
        ),
        "float loss": (lambda m, loss, o: m.backward(1.5), TypeError, "loss .* got 1.5"),
        "unknown reduction": (
            lambda m, loss, o: m.backward(loss, reduction="none"),
            ValueError,
            "reduction .*'none'",
        ),
        "empty inputs": (
            lambda m, loss, o: m.backward(loss, inputs=[]),
            ValueError,
            r"inputs .* got \[\]",
        ),
        "no optimizer": (lambda m, loss, o: m.step(None), TypeError, "optimizer .* got None"),
        "optimizer as scheduler": (
            lambda m, loss, o: m.step(o, o),
            TypeError,
            "scheduler .* got SGD",
        ),
        "max_grad_norm=0": (
            lambda m, loss, o: m.step(o, max_grad_norm=0),
            ValueError,
            "max_grad_norm .* got 0",
        ),
        "text max_grad_norm": (
            lambda m, loss, o: m.step(o, max_grad_norm="1"),
            TypeError,
            "max_grad_norm .* got '1'",
        ),
        "every(0)": (lambda m, loss, o: m.every(0), ValueError, "n .* got 0"),
        "ReduceLROnPlateau": (
            lambda m, loss, o: m.step(o, torch.optim.lr_scheduler.ReduceLROnPlateau(o)),
            TypeError,
            r"scheduler.step\(metric\)",
        ),
    },
)
def test_in_a_block(call, error, message):
    batches = make_batches(4)
    model, loader = make_model(), wrap(batches, np.int64(2))
    optimizer = sgd(model)
    for batch in loader:
        with pytest.raises(error, match=message), accumulate(model, loader) as micro:
            call(micro, sample_loss(model, batch), optimizer)
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(batches, 2)))


@by_name(
    "weight",
    {
        "int": 3,
        "float": 3.0,
        "numpy scalar": np.int16(3),
        "array": np.array([3]),
        "tensor": torch.tensor([[3]]),
    },
)
def test_kinds_of_weight_and_a_one_element_loss(weight):
    model, loader = make_model(), wrap(make_batches(1))
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch).view(1), weight)
    assert (micro.window_weight, micro.window_loss.shape) == (3, ())
