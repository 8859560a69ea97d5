"""`forward_in_chunks` gives the outputs and the gradient of the whole batch."""

import copy
import functools
import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import Cached, block, grads, restless
from tests.support.models import compiled
from tests.support.oracle import (
    TOKENS,
    assert_same,
    big_batch,
    distance,
    make_batches,
    make_model,
    sgd,
)
from tests.support.tables import by_name

Outputs = namedtuple("Outputs", "logits rest")
INEXACT = {"chunk_size": 4, "exact": False}


def whole(fn, batch):
    return fn(batch)


def graphs_kept(fn, x):
    return torch.cat([fn(chunk) for chunk in x.tensor_split(3)])


def seed_all():
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(1)


def assert_trains_as(oracle, make, loss_fn, caps=None, **options):
    """Five windows of 11 rows. The chunks are uneven."""
    batches, twin = make_batches(5, 11), make()
    optimizer = sgd(twin)
    seed_all()
    for batch in batches:
        loss_fn(twin, oracle, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    generator_state = torch.get_rng_state()

    model, loader = make(), wrap(batches)
    optimizer, caps = sgd(model), caps or {"chunk_size": 4}
    seed_all()
    for batch in loader:
        with accumulate(model, loader, **options) as micro:
            forward = lambda fn, rows: micro.forward_in_chunks(fn, rows, **caps)  # noqa: E731
            micro.backward(loss_fn(model, forward, batch))
            micro.step(optimizer)
    assert torch.equal(torch.get_rng_state(), generator_state)
    for found, wanted in zip(model.buffers(), twin.buffers(), strict=True):
        assert_same([found], [wanted])
    assert_same(model, twin)


class Towers(nn.Module):
    def __init__(self, make=make_model):
        super().__init__()
        self.queries, self.documents = make(), make()
        self.log_scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))


def info_nce(model, forward, batch):
    queries = forward(model.queries, batch[0]).flatten(1)
    documents = forward(model.documents, batch[0].roll(1, -1)).flatten(1)
    logits = functional.normalize(queries) @ functional.normalize(documents).T
    return functional.cross_entropy(logits * model.log_scale.exp(), torch.arange(len(logits)))


def dice(model, forward, batch):
    found, wanted = forward(model, batch[0]).squeeze(-1).sigmoid(), batch[2]
    return 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(3, 4).double()
        self.experts = nn.ModuleList(make_model(seed) for seed in range(4))

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        share, choice = shares.max(-1)
        y = torch.zeros_like(share)
        for number, expert in enumerate(self.experts):
            y[choice == number] = expert(x[choice == number]).squeeze(-1)
        return {"y": y * share, "shares": shares, "choice": choice}


def load_balancing(model, forward, batch):
    out = forward(model, batch[0])
    load = functional.one_hot(out["choice"], 4).double().mean((0, 1))
    return (out["y"] - batch[1]).square().mean() + 4 * load @ out["shares"].mean((0, 1))


@pytest.mark.parametrize(
    ("make", "loss_fn"), [(Towers, info_nce), (make_model, dice), (Experts, load_balancing)]
)
@pytest.mark.parametrize(
    "caps",
    [
        {"chunk_size": 4},
        {"chunk_size": 11},
        {"lengths": [3, 9, 1, 4, 4, 8, 2, 7, 5, 1, 6], "max_tokens": 18},
    ],
)
def test_losses_in_which_samples_meet(make, loss_fn, caps):
    assert_trains_as(whole, make, loss_fn, caps)


def test_a_scaler():
    assert_trains_as(whole, Towers, info_nce, scaler=torch.amp.GradScaler("cpu"))


def test_dropout_and_spectral_norm_equal_the_same_chunks_with_graphs_kept():
    assert_trains_as(graphs_kept, lambda: Towers(restless), info_nce)


def test_batch_norm_moves_its_statistics_once():
    assert_trains_as(graphs_kept, lambda: restless(batch_norm=True), dice, INEXACT)


@pytest.mark.parametrize("size", [1, 70_000])
def test_a_buffer_that_the_forward_writes_and_the_backward_reads(size):
    class Scaled(nn.Sequential):
        def forward(self, x):
            gain = self.table.add_(0.1)[0]
            return super().forward(x) * (gain.clone() if self.keeps_graphs else gain)

    def make():
        model = Scaled(*make_model())
        model.register_buffer("table", torch.ones(size, dtype=torch.float64))
        return model

    def loss_fn(model, forward, batch):
        model.keeps_graphs = forward is graphs_kept
        return dice(model, forward, batch)

    assert_trains_as(graphs_kept, make, loss_fn)


def test_a_scripted_model_with_buffers():
    def make():
        return torch.jit.script(nn.Sequential(nn.BatchNorm1d(TOKENS).double(), *make_model()))

    assert_trains_as(graphs_kept, make, dice, INEXACT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_inside_the_model(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    def make():
        first, *rest = make_model()
        return Checkpointed(first, nn.Sequential(nn.Dropout(0.3), *rest))

    assert_trains_as(graphs_kept, lambda: Towers(make), info_nce)


@pytest.mark.slow
def test_a_compiled_model_that_is_compiled_again_for_a_shorter_chunk():
    def make():
        torch.compiler.reset()
        return compiled(nn.Sequential(nn.Dropout(0.3), *make_model()))

    assert_trains_as(graphs_kept, make, dice)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_under_autocast_the_chunks_gradients_are_summed_in_fp32(backward_inside):
    model, x = make_model().float(), torch.randn(64, 3)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu", cache_enabled=False):
        wanted = torch.cat([twin(row) for row in x.split(1)])
    wanted.float().logsumexp(0).sum().backward()
    with block(model) as micro:
        with torch.autocast("cpu"):
            found = micro.forward_in_chunks(model, x, 1)
        with torch.autocast("cpu", enabled=backward_inside):
            micro.backward(found.float().logsumexp(0).sum(), 64)
        assert found.dtype == torch.bfloat16
        assert torch.equal(found, wanted)
        assert distance(grads(model), grads(twin)) < 1e-6  # in bf16 it would be about 1e-2
        micro.step(sgd(model))


def test_outputs_keep_their_structure_and_the_batchs_order():
    model, x = make_model(), torch.randn(7, 3, dtype=torch.float64)

    def fn(rows):
        return Outputs(model(x[rows]), OrderedDict(rows=rows, nothing=None, more=(x[rows], None)))

    with block(model) as micro:
        found = micro.forward_in_chunks(fn, torch.arange(7), 2, lengths=[1, 9, 2, 8, 3, 7, 4])
        assert (type(found), type(found.rest)) == (Outputs, OrderedDict)
        torch.testing.assert_close(found, fn(torch.arange(7)), rtol=1e-10, atol=0)
        assert micro.all_gather(found) is found
        micro.backward(found.logits.mean())
        micro.step(sgd(model))
    assert micro.window_weight == 7


def test_gradient_reaches_the_inputs_and_whatever_the_function_used():
    def loss_fn(model, forward, batch):
        gain = model.log_scale.exp()
        outputs = forward(lambda x: model.documents(x * gain), batch[0] + model.queries(batch[0]))
        return outputs.logsumexp(0).mean()

    assert_trains_as(whole, Towers, loss_fn)


def test_the_function_and_the_loop_may_change_the_batchs_containers():
    def loss_fn(model, forward, batch):
        def encode(chunk):
            return model(chunk["views"].pop("x")).flatten(1)

        batch = {"views": {"x": batch[0]}, "other": batch[0].flip(-1)}
        first = forward(encode, batch)
        batch["views"]["x"] = batch.pop("other")
        return (first @ forward(encode, batch).T).logsumexp(0).mean()

    assert_trains_as(whole, make_model, loss_fn)


def test_it_costs_at_most_one_more_forward_and_none_without_gradients():
    model, rows = make_model(), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    loader, optimizer, counts = wrap(make_batches(3, 12)), sgd(model), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(micro.forward_in_chunks(model, batch[0], 4).logsumexp(0).mean())
            micro.step(optimizer)
        counts.append(sum(rows) - sum(counts))
    assert counts == [20, 20, 20]  # the last chunk's graph is kept
    rows.clear()
    with block(model) as micro:
        with torch.no_grad():
            teacher = micro.forward_in_chunks(model, batch[0], 4)
        micro.backward((model[0].bias * teacher).mean(), 12)
        micro.step(optimizer)
    assert rows == [4, 4, 4]


def test_a_function_may_take_a_gradient_of_its_own():
    def slopes(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    def loss_fn(model, batch):
        return slopes(model, batch[0]).std() + model[2].bias.sum()

    model, loader = make_model(), wrap(batches := make_batches(3, 6))
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            outputs = micro.forward_in_chunks(lambda x: slopes(model, x), batch[0], 2)
            micro.backward(outputs.std() + model[2].bias.sum())
            micro.step(optimizer)
    assert_same(model, big_batch([[batch] for batch in batches], loss_fn))


def test_an_in_place_change_to_what_the_backward_needs_is_refused_as_torch_refuses_it():
    model, x = make_model(), make_batches(1, 11)[0][0]

    def normalized(rows):
        hidden = model(rows)
        hidden /= hidden.norm(dim=-1, keepdim=True)
        return hidden

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        normalized(x).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"), block(model) as micro:
        micro.backward(micro.forward_in_chunks(normalized, x, 4).sum())


def test_a_call_inside_the_function_of_another():
    def loss_fn(model, forward, batch):
        def in_pairs(rows):  # twice the rows, so that the inner call has several chunks too
            return forward(model, rows.repeat(2, *[1] * (rows.dim() - 1)))[: len(rows)]

        return forward(in_pairs, batch[0]).mean(0).square().sum()

    assert_trains_as(whole, make_model, loss_fn)


def test_a_forward_without_a_graph_can_come_before_backward_in_chunks():
    model, twin, teacher = make_model(), make_model(), make_model()
    x = make_batches(1, 11)[0][0]
    (twin(x) - 2 * teacher(x).detach()).square().mean().backward()
    with block(model) as micro:
        with torch.no_grad():
            targets = 2 * micro.forward_in_chunks(teacher, x, 4)
        micro.backward_in_chunks(lambda c: (model(c[0]) - c[1]).square().mean(), (x, targets), 4)
    assert_same(grads(model), grads(twin))


def test_the_generators_of_python_and_numpy_go_back():
    def loss_fn(model, forward, batch):
        outputs = forward(lambda x: model(x * random.random() + np.random.rand()), batch[0])
        return outputs.logsumexp(0).mean()

    assert_trains_as(graphs_kept, make_model, loss_fn)


def test_a_generator_that_is_reseeded_only_when_torchs_is_set(monkeypatch):
    """That of cuDNN's RNN dropout."""
    own, masks, set_state = [], [], torch.set_rng_state
    monkeypatch.setattr(torch, "set_rng_state", lambda state: (own.clear(), set_state(state)))

    def encode(x):
        own[:] = own or [torch.Generator().manual_seed(torch.randint(2**62, ()).item())]
        masks.append(torch.rand(x.shape, generator=own[0]) < 0.8)
        return model(x * masks[-1])

    model, twin, x = make_model(), make_model(), make_batches(1, 12)[0][0]
    encode(x)
    with block(model) as micro:
        micro.backward(micro.forward_in_chunks(encode, x, 4).logsumexp(0).mean())
    twin(x * torch.cat(masks[1:4])).logsumexp(0).mean().backward()
    assert_same(grads(model), grads(twin))


def test_a_modules_attributes_go_back_with_its_buffers():
    assert_trains_as(whole, lambda: nn.Sequential(Cached(), *make_model()), dice)


def test_the_attention_kernel_is_that_of_the_call():
    def make():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(3, 1, 4, 0.0, batch_first=True).double()

    def encode(model, x):
        assert not torch.backends.cuda.flash_sdp_enabled()
        return model(x)

    def loss_fn(model, forward, batch):
        with sdpa_kernel(SDPBackend.MATH):
            outputs = forward(lambda x: encode(model, x), batch[0])
        return outputs.pow(3).mean()

    assert_trains_as(whole, make, loss_fn)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_function_whose_every_forward_overwrites_its_activations():
    """As one from `make_graphed_callables` does."""

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, model, x, *params):
            ctx.model = model
            with torch.enable_grad():
                model.static = model(x)
            return model.static.detach()

        @staticmethod
        def backward(ctx, grad):
            return None, None, *torch.autograd.grad(ctx.model.static, ctx.model.parameters(), grad)

    def loss_fn(model, forward, batch):
        outputs = forward(lambda x: Graphed.apply(model, x, *model.parameters()), batch[0])
        return outputs.logsumexp(0).mean()

    assert_trains_as(whole, make_model, loss_fn)


def test_a_scalar_that_is_the_same_for_every_chunk_comes_back_once():
    def loss_fn(model, forward, batch):
        outputs, scale = forward(lambda x: (model.queries(x), model.log_scale.exp()), batch[0])
        assert scale.shape == ()
        return (outputs * scale).logsumexp(0).mean() + model.documents(batch[0]).mean()

    assert_trains_as(whole, Towers, loss_fn)


def test_batch_norm_after_the_chunks_sees_the_whole_batch():
    def loss_fn(model, forward, batch):
        return model[1](forward(model[0], batch[0])).logsumexp(0).mean()

    assert_trains_as(
        whole, lambda: nn.Sequential(make_model(), nn.BatchNorm1d(TOKENS).double()), loss_fn
    )


def test_a_parameters_hook_runs_for_each_chunk():
    model, seen = make_model(), []
    model[0].bias.register_hook(lambda grad: seen.append(grad.clone()))
    with block(model) as micro:
        micro.backward(micro.forward_in_chunks(model, make_batches(1, 12)[0][0], 4).std())
    assert sum(bool(grad.any()) for grad in seen) == 3
    assert_same([sum(seen)], [model[0].bias.grad])


def through_a_trunk(model, forward, x):
    return forward(model[2], model[:2](x)).logsumexp(0).mean()


def directly(model, forward, x):
    return forward(model, x).logsumexp(0).mean()


def sam(loss_of, backward, model, x):
    params = list(model.parameters())
    ascent = torch.autograd.grad(loss_of(x), params)
    with torch.no_grad():
        torch._foreach_add_(params, ascent, alpha=0.05)
    backward(loss_of(x))


def penalised(loss_of, backward, model, x):
    loss = loss_of(x)
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    backward(loss + sum(slope.square().sum() for slope in slopes))


def adversarial(loss_of, backward, model, x):
    (slope,) = torch.autograd.grad(loss_of(x := x.clone().requires_grad_()), x)
    backward(loss_of(x.detach() + slope))


def twice(loss_of, backward, model, x):
    backward(loss := loss_of(x), retain_graph=True)
    backward(loss.square())


def some_inputs(loss_of, backward, model, x):
    backward(loss_of(x), inputs=[model[0].weight, model[2].bias])


@pytest.mark.parametrize("recipe", [sam, penalised, adversarial, twice, some_inputs])
@pytest.mark.parametrize("loss_fn", [directly, through_a_trunk])
def test_other_backwards(recipe, loss_fn):
    model, twin, x = make_model(), make_model(), make_batches(1, 11)[0][0]
    recipe(lambda x: loss_fn(twin, whole, x), torch.Tensor.backward, twin, x)
    with block(model) as micro:
        forward = functools.partial(micro.forward_in_chunks, chunk_size=4)
        recipe(lambda x: loss_fn(model, forward, x), micro.backward, model, x)
    torch.testing.assert_close(grads(model), grads(twin), rtol=1e-10, atol=1e-14)


TEACHER = make_model(1).requires_grad_(False)


def distilled(model, forward, batch):
    return (model(batch[0]) - forward(TEACHER, batch[0])).square().mean()


def row_by_row(model, forward, batch):
    def losses(chunk):
        return (model[2](chunk[0]).squeeze(-1) - chunk[1]).square().mean(1)

    return forward(losses, (model[:2](batch[0]), batch[1])).mean()


@by_name("loss_fn", {"a teacher": distilled, "a head": row_by_row})
def test_a_loss_in_which_rows_do_not_meet_is_exact_in_a_longer_window(loss_fn):
    model, loader = make_model(), wrap(batches := make_batches(4, 5), 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            forward = functools.partial(micro.forward_in_chunks, chunk_size=2)
            micro.backward(loss_fn(model, forward, batch))
            micro.step(optimizer)
    assert_same(model, big_batch([batches[:2], batches[2:]], lambda m, b: loss_fn(m, whole, b)))


def test_a_loss_that_a_layer_leaves_in_an_attribute_is_refused():
    def encode(x):
        outputs = model(x)
        model.side_loss = outputs.square().mean()
        return outputs

    model = make_model()
    with pytest.raises(AccumulationError, match="last chunk"), block(model) as micro:
        outputs = micro.forward_in_chunks(encode, make_batches(1, 11)[0][0], 4)
        micro.backward(outputs.mean() + model.side_loss)
