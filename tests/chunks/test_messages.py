"""What the chunked methods refuse. Any warning fails a test by itself."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import block, train_in_chunks
from tests.support.oracle import (
    assert_same,
    big_batch,
    make_batches,
    make_model,
    sample_loss,
    sgd,
)

BATCH = make_batches(1, 6)[0]
X = BATCH[0]
CALLS = {
    "plain": lambda micro, model: micro.backward(sample_loss(model, BATCH), 6),
    "backward": lambda micro, model, size=2, **caps: micro.backward_in_chunks(
        lambda chunk: sample_loss(model, chunk), BATCH, size, **caps
    ),
    "forward": lambda micro, model, size=2, **caps: micro.forward_in_chunks(model, X, size, **caps),
    "gather": lambda micro, model: micro.all_gather(model(X)),
}


@pytest.mark.parametrize("method", ["backward", "forward"])
@pytest.mark.parametrize(
    ("size", "caps", "message"),
    [
        (None, {}, "need a cap"),
        (None, {"lengths": [1] * 6}, "need a cap"),
        (0, {}, "chunk_size"),
        (2.5, {}, "chunk_size"),
        (True, {}, "chunk_size"),
        ("all", {}, "chunk_size must be"),
        (2, {"max_tokens": 8}, "pass lengths="),
        (None, {"max_tokens": 0, "lengths": [1] * 6}, "max_tokens"),
        (2, {"lengths": [1] * 5}, "lengths has 5 entries"),
        (2, {"lengths": [1.5] * 6}, "lengths must be"),
        (2, {"lengths": iter([1] * 6)}, "lengths must be"),
        (None, {"max_tokens": 8, "lengths": [9] * 6}, "more than max_tokens"),
    ],
)
def test_bad_caps_lose_nothing(method, size, caps, message):
    model = make_model()
    with block(model) as micro:
        with pytest.raises((TypeError, ValueError), match=message):
            CALLS[method](micro, model, size, **caps)
        CALLS["backward"](micro, model)
        micro.step(sgd(model))
    assert_same(model, big_batch([[BATCH]]))


@pytest.mark.parametrize("other", CALLS)
@pytest.mark.parametrize("chunks_first", [False, True])
def test_it_is_the_blocks_one_backward(other, chunks_first):
    model, (first, second) = make_model(), ("backward", other)[:: 1 if chunks_first else -1]
    with block(model) as micro:
        CALLS[first](micro, model)
        with pytest.raises(AccumulationError, match="the block's one backward"):
            CALLS[second](micro, model)
        if first in ("forward", "gather"):
            CALLS["plain"](micro, model)
        micro.step(sgd(model))
    assert_same(model, big_batch([[BATCH]]))


@pytest.mark.parametrize("method", ["backward", "forward", "gather"])
def test_after_the_block(method):
    model, loader = make_model(), wrap([BATCH])
    for _ in loader:
        with accumulate(model, loader) as micro:
            CALLS["plain"](micro, model)
        with pytest.raises(AccumulationError, match="came after its block"):
            CALLS[method](micro, model)
        micro.step(sgd(model))


def test_auto_needs_the_batch_to_be_its_whole_window():
    model, loader = make_model(), wrap([BATCH] * 2, 2)
    optimizer = sgd(model)
    for _ in loader:
        with accumulate(model, loader) as micro:
            with pytest.raises(AccumulationError, match="its whole window"):
                CALLS["backward"](micro, model, "auto")
            CALLS["backward"](micro, model)
            micro.step(optimizer)
    assert_same(model, big_batch([[BATCH]]))


def test_auto_is_not_for_the_forward():
    model = make_model()
    with pytest.raises(ValueError, match="is for backward_in_chunks"), block(model) as micro:
        CALLS["forward"](micro, model, "auto")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss.item(), "must be a tensor"),
        (lambda loss: {"loss": loss}, "must be a tensor"),
        (lambda loss: loss.detach(), "must require grad"),
        (lambda loss: loss.expand(2), "must be a scalar"),
        (lambda loss: (loss, -1), "weight must be finite"),
        (lambda loss: (loss, torch.ones(2)), "weight must be one number"),
        (lambda loss: (loss, 1, None, None), "loss_fn must return"),
    ],
)
def test_bad_results_of_a_loss_fn(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_in_chunks(wrap([BATCH]), 2, loss_fn=lambda *both: result(sample_loss(*both)))


def test_a_bad_reduction():
    with pytest.raises(ValueError, match="reduction must be"):
        train_in_chunks(wrap([BATCH]), 2, reduction="none")


def test_weights_for_some_chunks_only():
    def loss_fn(model, chunk):
        return sample_loss(model, chunk), 2 if len(chunk[0]) == 2 else None

    with pytest.raises(AccumulationError, match="mixes given and omitted"):
        train_in_chunks(wrap([BATCH]), 4, loss_fn=loss_fn)


@pytest.mark.parametrize("failing_call", [2, 5])
def test_a_window_never_steps_on_part_of_a_batch(failing_call):
    model, loader, calls = make_model(), wrap(batches := make_batches(4, 6), 2), []
    optimizer, is_first = sgd(model), failing_call == 2

    def loss_fn(chunk):
        calls.extend([chunk] * torch.is_grad_enabled())
        if len(calls) == failing_call:
            raise OSError
        return sample_loss(model, chunk)

    def run():
        for batch in batches_left:
            with suppress(OSError), accumulate(model, loader) as micro:
                micro.backward_in_chunks(loss_fn, batch, 2)
                micro.step(optimizer)

    batches_left = iter(loader)
    if not is_first:
        with pytest.raises(AccumulationError, match="failed half-way"):
            run()
    run()
    assert_same(model, big_batch([batches[1:2]] * is_first + [batches[2:]]))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda y: {"logits": y, "loss": y.mean()}, r"output\['loss'\] is a scalar"),
        (lambda y: (y, "text"), r"output\[1\] is a str"),
        (lambda y: {"cache": object()}, r"output\['cache'\] is a.* object.*use_cache=False"),
        (lambda y: y.detach().numpy(), "output is a ndarray"),
        (lambda y: (y, y.flatten(0, 1)), r"output\[1\] has shape \(20, 1\) for a chunk of 2 rows"),
        (lambda y: y[:, : len(y)], r"A row of output has shape \(1, 1\) in one chunk"),
        (lambda y: (y, y if len(y) == 2 else None), r"output\[1\] is a tensor for some chunks"),
    ],
)
def test_outputs_that_cannot_be_joined_are_named(outputs, message):
    model = make_model()
    with pytest.raises((TypeError, ValueError), match=message), block(model) as micro:
        micro.forward_in_chunks(lambda x: outputs(model(x)), X[:5], 2)


def test_outputs_are_checked_even_when_the_batch_fits():
    model = make_model()
    with pytest.raises(ValueError, match="output is a scalar"), block(model) as micro:
        micro.forward_in_chunks(lambda x: model(x).mean(), X, 6)


def train_forward(model, fn, loader):
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            outputs = micro.forward_in_chunks(fn, batch[0], 2)
            micro.backward(outputs.logsumexp(0).mean())
            micro.step(optimizer)


@pytest.mark.parametrize(
    "draw", [random.Random(0).random, np.random.default_rng(0).random, iter(range(1, 99)).__next__]
)
@pytest.mark.parametrize("last", [False, True])
def test_a_function_that_differs_the_second_time(draw, last):
    model = make_model()
    fn = (lambda x: model(x) * draw()) if last else (lambda x: model(x * draw()))
    with pytest.raises(AccumulationError, match="another output when it ran again"):
        train_forward(model, fn, wrap([BATCH]))
    assert_same(model, make_model())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rounding_and_infinities_are_no_difference(dtype):
    model, calls = make_model().to(dtype), []

    def fn(x):
        calls.append(x)
        y = model(x.to(dtype)) * (1 + torch.finfo(dtype).eps * (len(calls) > 3))
        return torch.cat([y, torch.full_like(y, -torch.inf), torch.full_like(y, torch.nan)], -1)

    with block(model) as micro:
        micro.backward(micro.forward_in_chunks(fn, X, 2)[..., 0].mean(), 6)
        assert micro.step(sgd(model))
    assert len(calls) == 5


def test_a_contrastive_loss_in_a_longer_window_is_refused():
    model, loader = make_model(), wrap([BATCH] * 2, 2)
    with pytest.raises(AccumulationError, match="steps=1"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                vectors = micro.forward_in_chunks(model, batch[0], 2).flatten(1)
                micro.backward((vectors @ vectors.T).logsumexp(1).mean())


def test_smaller_chunks_can_be_tried_by_hand_after_a_later_one_has_failed():
    model, calls = make_model(), []

    def loss_fn(chunk):
        calls.extend([chunk] * torch.is_grad_enabled())
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return sample_loss(model, chunk)

    with block(model) as micro:
        with pytest.raises(torch.OutOfMemoryError):
            micro.backward_in_chunks(loss_fn, BATCH, 3)
        micro.backward_in_chunks(loss_fn, BATCH, 2)
        micro.step(sgd(model))
    assert_same(model, big_batch([[BATCH]]))


def test_autocast_inside_the_function_is_held_to_its_own_rounding():
    model, calls = make_model().float(), []

    def fn(x):
        calls.append(x)
        with torch.autocast("cpu"):
            return (model(x.float()) * (1 + 2**-7 * (len(calls) > 3))).float()

    with block(model) as micro:
        micro.backward(micro.forward_in_chunks(fn, X, 2).mean())
        assert micro.step(sgd(model))
