"""Chunks that do not add up raise, and `exact=False` is the way past."""

import random

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, wrap
from tests.chunks.loops import block, grads, restless, train_in_chunks
from tests.support.models import normed
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    errors,
    make_batches,
    make_model,
    miscounted_loss,
    sample_loss,
    token_loss,
)
from tests.support.tables import by_name

(BATCH,) = make_batches(1, 8)


def in_batch_negatives(model, chunk):
    scores = model(chunk[0]).squeeze(-1) @ chunk[1].T
    return nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def pairs_in_two_halves(model, chunk):
    chosen, rejected = model(chunk[0]).sum(1).chunk(2)
    return -nn.functional.logsigmoid(chosen - rejected).mean()


@by_name(
    "loss_fn",
    {
        "in-batch negatives": in_batch_negatives,
        "pairs in two halves": pairs_in_two_halves,
        "a root": lambda *both: (sample_loss(*both).sqrt(), len(both[1][0])),
        "an accuracy for a weight": lambda *both: (sample_loss(*both), 0.5),
        "samples for tokens": miscounted_loss,
    },
)
def test_a_loss_that_does_not_add_up(loss_fn):
    model = make_model()
    with pytest.raises(AccumulationError, match="forward_in_chunks.*weight.*exact=False"):
        train_in_chunks(wrap([BATCH]), 4, model=model, loss_fn=loss_fn)
    assert_same(model, make_model())

    def mean_of_chunks(model, batch):
        results = [loss_fn(model, c) for c in zip(*(f.split(4) for f in batch), strict=True)]
        return sum(each[0] if isinstance(each, tuple) else each for each in results) / 2

    train_in_chunks(wrap([BATCH]), 4, model=model, loss_fn=loss_fn, exact=False)
    assert_same(model, big_batch([[BATCH]], mean_of_chunks))


def test_in_batch_negatives_are_seen_in_the_graph_where_dropout_blinds_the_probe():
    def noisy(model, chunk):
        views = [nn.functional.dropout(model(chunk[0]).squeeze(-1), 0.1) for _ in range(2)]
        return nn.functional.cross_entropy(views[0] @ views[1].T, torch.arange(len(chunk[0])))

    with pytest.raises(AccumulationError, match="forward_in_chunks"):
        train_in_chunks(wrap([BATCH]), 4, loss_fn=noisy)
    assert train_in_chunks(wrap([BATCH]), 4, loss_fn=noisy, exact=False)[1] == [4]
    assert train_in_chunks(wrap([BATCH]), 8, loss_fn=noisy)[1] == [8]


def test_a_second_probe_sees_what_a_policy_that_equalled_its_reference_hid():
    reference, loader = make_model(), wrap([BATCH] * 101)

    def dpo(model, chunk):
        return pairs_in_two_halves(lambda x: model(x) - reference(x).detach(), chunk)

    with pytest.raises(AccumulationError, match="do not add up"):
        train_in_chunks(loader, 4, loss_fn=dpo)
    assert loader.state.global_step == 101  # a window that is lost counts too


def test_a_mean_that_is_called_a_sum():
    with pytest.raises(AccumulationError, match="do not add up"):
        train_in_chunks(wrap([BATCH]), 4, reduction="sum")


def test_the_probe_comes_when_a_function_is_first_cut_and_not_on_the_next_batches():
    calls, batches = [], [*make_batches(1, 3), *make_batches(2, 8)]

    def loss_fn(model, chunk):
        calls.append((len(chunk[0]), torch.is_grad_enabled()))
        return token_loss(model, chunk)

    train_in_chunks(wrap(batches), 4, loss_fn=loss_fn)
    assert calls == [(3, True), (4, False), (4, False), (8, False)] + [(4, True)] * 4


def takes_a_gradient(model, chunk):
    x = chunk[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean() + sample_loss(model, chunk)


def has_no_room_for_the_union(model, chunk):
    if len(chunk[0]) == 8 and not torch.is_grad_enabled():
        raise torch.OutOfMemoryError
    return sample_loss(model, chunk)


@pytest.mark.parametrize("loss_fn", [takes_a_gradient, has_no_room_for_the_union])
def test_a_function_that_raises_in_the_probe_is_not_judged(loss_fn):
    model, _ = train_in_chunks(wrap([BATCH]), 4, loss_fn=loss_fn)
    assert_same(model, big_batch([[BATCH]], loss_fn))


@pytest.mark.parametrize("noise", ["dropout", "python", "its own"])
def test_noise_is_not_judged_and_the_probe_leaves_no_trace(noise):
    def run(exact):
        model, own = restless() if noise == "dropout" else make_model(), random.Random(0)
        random.seed(0)
        torch.manual_seed(0)

        def loss_fn(model, chunk):
            if noise == "its own" and not torch.is_grad_enabled():
                return errors(model, chunk).mean() * 2  # so that both runs draw alike
            return sample_loss(model, chunk) * (own if noise == "its own" else random).random()

        train_in_chunks(wrap(make_batches(2, 8)), 4, model=model, loss_fn=loss_fn, exact=exact)
        return [*model.parameters(), *model.buffers(), torch.rand(1), torch.tensor(random.random())]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def backward(micro, model, norm, size, **options):
    micro.backward_in_chunks(lambda x: (model(x) * norm(x)).mean(), BATCH[0], size, **options)


def forward(micro, model, norm, size, **options):
    outputs = micro.forward_in_chunks(lambda x: model(x) * norm(x), BATCH[0], size, **options)
    micro.backward(outputs.mean())


def without_a_graph(micro, model, norm, size, **options):
    with torch.no_grad():
        targets = micro.forward_in_chunks(norm, BATCH[0], size, **options)
    micro.backward((model(BATCH[0]) * targets).mean())


@pytest.mark.parametrize("method", [backward, forward, without_a_graph])
@pytest.mark.parametrize("is_a_teachers", [False, True])
def test_batch_norm_in_training_mode(method, is_a_teachers):
    model, norm = make_model(), normed().requires_grad_(False)
    trained = model if is_a_teachers else [model, norm]
    with pytest.raises(AccumulationError, match="BatchNorm.*exact=False"), block(trained) as micro:
        method(micro, model, norm, 4)

    for size, training, exact in (4, True, False), (8, True, True), (4, False, True):
        model.zero_grad()
        with block(trained) as micro:
            method(micro, model, norm.train(training), size, exact=exact)
        loss = (model(BATCH[0]) * torch.cat([norm(x) for x in BATCH[0].split(size)])).mean()
        assert_same(grads(model), torch.autograd.grad(loss, list(model.parameters())))


def test_a_loss_near_zero_adds_up_in_fp32():
    """GRPO's is 0 in its first inner epoch, but for rounding."""

    def loss_fn(model, chunk):
        scores = model(chunk[0].float()).squeeze(-1)
        return (
            (scores - scores.detach()).exp() * (chunk[1] - chunk[1].mean(1, True)).float()
        ).mean()

    batches = make_batches(2, 8)
    model, _ = train_in_chunks(wrap(batches), 4, model=make_model().float(), loss_fn=loss_fn)
    wanted = big_batch(chunked(batches, 1), loss_fn, make_model().float())
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
