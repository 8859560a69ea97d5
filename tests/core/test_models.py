"""The models that users really have, each with uneven weights so that `.grad` is rescaled."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accumctx import AccumulationError, accumulate, wrap
from tests.support.models import Lookup, compiled
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    joined,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)

BATCHES = make_batches(8)
WINDOWS = chunked(BATCHES, 3)


def assert_exact(model, wrapped=lambda model: model, **options):
    wanted = big_batch(WINDOWS, token_loss, model, **options)
    train(wrap(BATCHES, 3), model=wrapped(model), tokens=True, **options)
    assert_same(model, wanted)


def test_a_weight_tied_across_a_sequence_of_modules():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), make_model()).double()
    model[1].weight = model[0].weight
    wanted, optimizer, loader = big_batch(WINDOWS, token_loss, model), sgd(model), wrap(BATCHES, 3)
    for batch in loader:
        with accumulate([*model, model[0].weight], loader) as micro:
            micro.backward(token_loss(model, batch), batch[2].sum())
            micro.step(optimizer)
    assert_same(model, wanted)


def test_frozen_then_unfrozen_then_given_a_new_head():
    def run(loader, block):
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = sgd(model)
        for change in (lambda: None, lambda: model[0].requires_grad_(), None):
            if change is None:
                model[2] = make_model(1)[2]
                optimizer.add_param_group({"params": model[2].parameters()})
            else:
                change()
            for batch in loader:
                block(model, loader, batch, optimizer)
        return model

    def plain(model, _, window, optimizer):
        token_loss(model, joined(window)).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert_same(run(wrap(BATCHES, 3), lambda *a: train_on(*a, tokens=True)), run(WINDOWS, plain))


def test_lazy_parameters():
    def build():
        torch.manual_seed(3)
        return nn.Sequential(nn.LazyLinear(1, dtype=torch.float64))

    wanted = build()
    wanted(BATCHES[0][0])
    assert_same(
        train(wrap(BATCHES, 3), model=build(), tokens=True), big_batch(WINDOWS, token_loss, wanted)
    )


def test_sparse_gradients_with_clipping():
    wanted = big_batch(WINDOWS, token_loss, Lookup(False), clip=0.05)
    assert_same(train(wrap(BATCHES, 3), model=Lookup(True), tokens=True, clip=0.05), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(self[1], self[0](x), use_reentrant=reentrant)
            return self[2](x)

    assert_exact(Checkpointed(nn.Linear(3, 3), nn.Linear(3, 3), make_model()).double())


@pytest.mark.slow
def test_compiled():
    assert_exact(make_model(), compiled)


def test_a_parameter_that_only_some_micro_batches_use():
    model, loader = nn.ParameterList([*torch.ones(3, 1)]), wrap([(0, 1), (1, 3)], 2)
    for used, weight in loader:
        with accumulate(model, loader) as micro:
            micro.backward(model[used].sum(), weight)
    assert [p.grad if p.grad is None else p.grad.item() for p in model] == [0.25, 0.75, None]


def test_a_trained_tensor_that_model_does_not_hold_raises():
    model, offset = make_model(), torch.zeros((), dtype=torch.float64, requires_grad=True)
    before, loader = copy.deepcopy(model), wrap(BATCHES, 3)
    optimizer = sgd([*model.parameters(), offset])
    with pytest.raises(AccumulationError, match=r"accumulate\(\[model, parameter\]"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(token_loss(model, batch) + offset, batch[2].sum())
                micro.step(optimizer)
    assert_same(model, before)


@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (1, 1, 5, 1)])
def test_a_scalar_whose_gradient_is_the_backwards_own_seed(weights):
    offset, loader = nn.Parameter(torch.zeros(())), wrap(weights * 2, 4)
    for weight in loader:
        with accumulate([offset], loader) as micro:
            micro.backward(offset.sum(), weight)
        assert not micro.sync_gradients or offset.grad == 1


def graphed(model):
    """As under a CUDA graph, each backward returns the parameters' gradients in the same memory."""
    params = list(model.parameters())
    memory = [torch.empty_like(param) for param in params]

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *_):
            ctx.twin = copy.deepcopy(model)
            with torch.enable_grad():
                ctx.output = ctx.twin(x)
            return ctx.output.detach()

        @staticmethod
        def backward(ctx, grad):
            grads = torch.autograd.grad(ctx.output, list(ctx.twin.parameters()), grad)
            return None, *(old.copy_(new).detach() for old, new in zip(memory, grads, strict=True))

    return lambda x: Replay.apply(x, *params)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("made_in_block", [False, True])
def test_a_graphed_backward_with_gradients_made_beforehand(made_in_block, by_hand):
    def make_gradients():
        for param in model.parameters():
            param.grad = torch.zeros_like(param)

    model, loader, unused = make_model(), wrap(BATCHES, 3), nn.Parameter(torch.ones(1))
    optimizer, forward = sgd(model), graphed(model)
    made_in_block or make_gradients()
    for place, batch in enumerate(loader):
        with accumulate([model, unused], loader) as micro:
            if made_in_block and not place:
                make_gradients()
            micro.backward(token_loss(forward, batch), batch[2].sum())
            assert unused.grad is None
            if not by_hand:
                micro.step(optimizer)
            elif micro.sync_gradients:
                optimizer.step(), optimizer.zero_grad(set_to_none=False)
    assert_same(model, big_batch(WINDOWS, token_loss))


def test_a_graphed_backward_with_no_gradients_made_beforehand():
    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer, forward = sgd(model), graphed(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(token_loss(forward, batch))
            micro.step(optimizer)
    assert_same(model, big_batch(WINDOWS, token_loss))


def test_a_captured_step_finds_each_windows_gradient_in_the_memory_made_for_it():
    model, twin, loader = make_model(), make_model(), wrap(BATCHES, 3)
    # The twin's optimizer stands for a replay: it knows the memory, and never looks at the model.
    for param, captured in zip(model.parameters(), twin.parameters(), strict=True):
        param.grad = torch.zeros_like(param)
        captured.data, captured.grad = param.data, param.grad.data
    replay = sgd(twin)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(token_loss(model, batch))
        if micro.sync_gradients:
            replay.step()
    assert_same(model, big_batch(WINDOWS, token_loss))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_seed_that_became_a_gradient_and_was_clipped_is_not_used_again(scaled):
    def loss_fn(both, batch):
        return sample_loss(both[0], batch) + both[1][0].sum()

    both = nn.ModuleList([make_model(), nn.ParameterList([torch.zeros((), dtype=torch.float64)])])
    wanted = big_batch(chunked(BATCHES, 1), loss_fn, both, clip=0.1)
    loader, optimizer, scaler = (
        wrap(BATCHES),
        sgd(both),
        torch.amp.GradScaler("cpu", enabled=scaled),
    )
    for batch in loader:
        with accumulate(both, loader, scaler=scaler) as micro:
            micro.backward(loss_fn(both, batch))
            micro.step(optimizer, max_grad_norm=0.1)
    assert_same(both, wanted)


@pytest.mark.slow
def test_a_block_inside_a_compiled_function_is_exact_and_its_forward_is_compiled():
    def loss_fn(model, batch):
        return model(batch[0]).square().mean()

    def step(batch):
        with accumulate(model, loader) as micro:
            micro.backward(loss_fn(model, batch))
            micro.step(optimizer)

    torch.compiler.reset()
    model, loader, graphs = make_model(), wrap(BATCHES, 3), []
    optimizer = sgd(model)
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for batch in loader:
        compiled(batch)
    assert_same(model, big_batch(WINDOWS, loss_fn))
    assert any("linear" in code for code in graphs)
