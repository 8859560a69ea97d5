"""`backward_in_chunks` on tensors that have a graph: one backward takes them through the trunk."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import block, grads
from tests.support.hidden_states import (
    LOSSES,
    LanguageModel,
    chunked_head,
    whole_head,
    with_totals,
)
from tests.support.oracle import assert_same, make_batches, make_model, sgd
from tests.support.uneven_chunks import HANDS, assert_matches, run, whole_batches

X = make_batches(1, 11)[0][0]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("steps", "scaled", "options"),
    [
        (1, False, {}),
        (3, False, {}),
        (2, True, {"given": True}),
        (1, True, {"auto": True}),
    ],
)
def test_any_loss(loss, tied, steps, scaled, options):
    model, scaler = LanguageModel(tied=tied), torch.amp.GradScaler("cpu", enabled=scaled)
    wanted = whole_batches(model, whole_head(loss), HANDS[:1], steps)
    log = run(model, chunked_head(loss, **options), HANDS[0], steps, scaler=scaler)
    assert_matches(model, log, wanted)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_chunks_of_weight_0_and_a_whole_batch_of_them_with_a_nan_trunk(given, place):
    batches, model = copy.deepcopy(HANDS[0][:3]), LanguageModel()
    batches[0][2][:4] = batches[2][2][6:] = batches[place][2][:] = False
    wanted = whole_batches(model, whole_head("cross-entropy"), [batches], 3)
    batches[place][0].fill_(torch.nan)
    log = run(model, chunked_head("cross-entropy", given=given), batches, 3)
    assert_matches(model, log, wanted)


def test_totals():
    batches, model = copy.deepcopy(HANDS[0]), LanguageModel(tied=True)
    batches[0][2][:4] = False
    wanted, _ = whole_batches(model, whole_head("cross-entropy"), [batches], 2)
    assert_same(with_totals(model, batches), wanted)


def test_sum_dtype():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(2))).bfloat16()
    for param in model.parameters():
        nn.init.ones_(param)
    loader = wrap([torch.ones(256, 1, dtype=torch.bfloat16)] * 2, 2)
    for x in loader:
        with accumulate(model, loader, sum_dtype=torch.float32) as micro:
            micro.backward_in_chunks(lambda hidden: model[1](hidden).mean(), model[0](x), 1)
    assert [grad.item() for grad in grads(model)] == [1, 1]


@pytest.mark.parametrize("names", [["0.weight"], ["2.bias"], ["0.bias", "2.weight"]])
def test_inputs(names):
    model, twin = make_model(), make_model()
    twin(X).square().mean().backward(inputs=[*map(twin.get_parameter, names)])
    with block(model) as micro:
        inputs = map(model.get_parameter, names)
        micro.backward_in_chunks(
            lambda h: model[2](h).square().mean(), model[:2](X), 4, inputs=inputs
        )
    torch.testing.assert_close(grads(model), grads(twin), rtol=1e-10, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_trunk_has_one_backward_with_a_scalar_and_without_what_is_ignored(reentrant):
    def batch_of(model):
        hidden = checkpoint(model[1], model[0](X), use_reentrant=reentrant)
        return {"hidden": hidden, "scalar": hidden.square().mean(), "ignored": unused(X)}

    def loss_fn(model, chunk):
        return model[2](chunk["hidden"]).square().mean() + chunk["scalar"]

    model, twin, unused, backwards = make_model(), make_model(), make_model(), []
    loss_fn(twin, batch_of(twin)).backward()
    model[0].bias.register_hook(backwards.append)
    with block([model, unused]) as micro:
        micro.backward_in_chunks(lambda chunk: loss_fn(model, chunk), batch_of(model), 4)
    assert_same(grads(model), grads(twin))
    assert (len(backwards), grads(unused)) == (1, [None] * 4)


def test_a_leaf_of_the_batch_gets_the_whole_batchs_gradient_in_every_window():
    model, loader = make_model(), wrap(HANDS[0])
    optimizer = sgd(model)

    def loss_fn(chunk):
        return (model(chunk[0]).squeeze(-1).square() * chunk[1]).sum() / chunk[1].sum()

    for x, _, mask in loader:
        x = x.clone().requires_grad_()
        wanted = torch.autograd.grad(loss_fn((x, mask)), x)
        with accumulate(model, loader) as micro:
            micro.backward_in_chunks(loss_fn, (x, mask), 2)
            micro.step(optimizer)
        assert_same([x.grad], wanted)


def test_a_trunk_that_is_trained_but_left_out_of_the_model_is_refused():
    model, loader = make_model(), wrap(make_batches(2, 6), 2)
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match=r"accumulate\(\[model"):
        for x, *_ in loader:
            with accumulate(model[2], loader) as micro:
                micro.backward_in_chunks(lambda h: model[2](h).square().mean(), model[:2](x), 2)
                micro.step(optimizer)
    assert_same(model, make_model())
