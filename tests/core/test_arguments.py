"""A bad argument is named with its value, and leaves the window as it was."""

import numpy as np
import pytest
import torch

import accumctx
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


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wrap([], 0), ValueError, "steps .* got 0"),
        (lambda: wrap([], 2.5), TypeError, "steps .* got 2.5"),
        (lambda: wrap([], True), TypeError, "steps .* got True"),
        (lambda: list(wrap([1], lambda step: -1)), ValueError, r"steps\(0\) .* got -1"),
        (lambda: wrap([], tail="pad"), ValueError, "tail .* got 'pad'"),
        (lambda: wrap(iter([]), tail="drop"), ValueError, "tail='drop' .* got list_iterator"),
        (lambda: wrap(7), TypeError, "loader .* got 7"),
        (lambda: wrap(wrap([])), TypeError, "already wrapped"),
        (lambda: wrap([], group="dp"), TypeError, "group .* got 'dp'"),
        (lambda: wrap([]).total_steps(-1), ValueError, "epochs .* got -1"),
        (lambda: wrap([]).gate("sgd"), TypeError, "optimizer .* got 'sgd'"),
        (lambda: wrap([]).gate(sgd(make_model()), 3), TypeError, "scheduler .* got int"),
        (lambda: accumulate("net", wrap([])).__enter__(), TypeError, "model .* got 'net'"),
        (lambda: accumulate(make_model(), wrap([]), scaler=1), TypeError, "scaler .* got 1"),
        (lambda: accumulate([], wrap([]), sync_every_batch=1), TypeError, "sync_every.* got 1"),
        (lambda: accumulate([], wrap([]), sum_dtype=torch.int8), ValueError, "sum_dtype .*int8"),
    ],
)
def test_setting_up(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, loss, o: m.backward(loss, -3), ValueError, "weight .* got -3"),
        (lambda m, loss, o: m.backward(loss, torch.tensor(torch.nan)), ValueError, "weight .*nan"),
        (lambda m, loss, o: m.backward(loss, np.inf), ValueError, "weight .* got inf"),
        (lambda m, loss, o: m.backward(loss, torch.ones(2)), ValueError, r"weight .*\(2,\)"),
        (lambda m, loss, o: m.backward(loss, "2"), TypeError, "weight .* got '2'"),
        (lambda m, loss, o: m.backward(loss.expand(2)), ValueError, r"loss .* shape \(2,\)"),
        (lambda m, loss, o: m.backward(loss.detach()), ValueError, "loss .* detached tensor"),
        (lambda m, loss, o: m.backward(loss, inputs=o), TypeError, "inputs must be tensors"),
        (lambda m, loss, o: m.backward(1.5), TypeError, "loss .* got 1.5"),
        (lambda m, loss, o: m.backward(loss, reduction="none"), ValueError, "reduction .*'none'"),
        (lambda m, loss, o: m.backward(loss, inputs=[]), ValueError, r"inputs .* got \[\]"),
        (lambda m, loss, o: m.step(None), TypeError, "optimizer .* got None"),
        (lambda m, loss, o: m.step(o, o), TypeError, "scheduler .* got SGD"),
        (lambda m, loss, o: m.step(o, max_grad_norm=0), ValueError, "max_grad_norm .* got 0"),
        (lambda m, loss, o: m.step(o, max_grad_norm="1"), TypeError, "max_grad_norm .* got '1'"),
        (lambda m, loss, o: m.every(0), ValueError, "n .* got 0"),
        (
            lambda m, loss, o: m.step(o, torch.optim.lr_scheduler.ReduceLROnPlateau(o)),
            TypeError,
            r"scheduler.step\(metric\)",
        ),
    ],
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


@pytest.mark.parametrize("weight", [3, 3.0, np.int16(3), np.array([3]), torch.tensor([[3]])])
def test_kinds_of_weight_and_a_one_element_loss(weight):
    model, loader = make_model(), wrap(make_batches(1))
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch).view(1), weight)
    assert (micro.window_weight, micro.window_loss.shape) == (3, ())


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_public_names():
    assert public(accumctx) == set(accumctx.__all__)
    assert " ".join(accumctx.__all__) == (
        "AccumulationError AccumulationLoader AccumulationWarning CheckReport GradientState "
        "MicroBatch WindowSampler accumulate check wrap"
    )
    loader = wrap([1])
    for thing, names in [
        (loader.state, "end_of_dataloader epoch global_step micro_step sync_gradients"),
        (accumctx.WindowSampler(1, 1), "set_epoch"),
        (
            loader,
            "batch_sampler batch_size dataset gate load_state_dict loader sampler set_epoch state "
            "state_dict total_steps",
        ),
        (
            accumulate(make_model(), loader),
            "backward every grad_norm is_filler step sync_gradients unscale updated window_loss "
            "window_weight",
        ),
    ]:
        assert " ".join(sorted(public(thing))) == names


def test_reprs():
    model, loader = make_model(), wrap(make_batches(2), 2)
    for batch in loader:
        micro = train_on(model, loader, batch, sgd(model))
    assert repr(micro) == (
        "MicroBatch(micro_step=1, sync_gradients=True, window_weight=4, updated=True)"
    )
    assert repr(loader) == (
        "AccumulationLoader(list, steps=2, tail='step', "
        "state=GradientState(global_step=1, micro_step=1, sync_gradients=True, epoch=1))"
    )
