"""`forward_in_chunks` gives the outputs and the gradient of the whole batch."""

import copy
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import block, grads, restless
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

Outputs = namedtuple("Outputs", "logits rest")


def whole(fn, batch):
    return fn(batch)


def graphs_kept(fn, x):
    return torch.cat([fn(chunk) for chunk in x.tensor_split(3)])


def assert_trains_as(oracle, make, loss_fn, caps=None, **options):
    """Five windows of 11 rows. The chunks are uneven."""
    batches, twin = make_batches(5, 11), make()
    optimizer = sgd(twin)
    torch.manual_seed(1)
    for batch in batches:
        loss_fn(twin, oracle, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    generator_state = torch.get_rng_state()

    model, loader = make(), wrap(batches)
    optimizer, caps = sgd(model), caps or {"chunk_size": 4}
    torch.manual_seed(1)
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


@pytest.mark.filterwarnings("ignore:BatchNorm in training mode")
def test_batch_norm_moves_its_statistics_once():
    assert_trains_as(graphs_kept, lambda: restless(batch_norm=True), dice)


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


@pytest.mark.filterwarnings("ignore:BatchNorm in training mode")
def test_a_scripted_model_with_buffers():
    def make():
        return torch.jit.script(nn.Sequential(nn.BatchNorm1d(TOKENS).double(), *make_model()))

    assert_trains_as(graphs_kept, make, dice)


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
    assert counts == [24, 20, 20]  # once the block's calls are known, the last graph is kept
    rows.clear()
    with block(model) as micro:
        with torch.no_grad():
            teacher = micro.forward_in_chunks(model, batch[0], 4)
        micro.backward((model[0].bias * teacher).mean(), 12)
        micro.step(optimizer)
    assert rows == [4, 4, 4]


def test_a_function_that_takes_another_path_the_second_time_raises_in_any_window():
    model, loader, depths = make_model(), wrap(make_batches(3, 6)), [1]

    def encode(x):
        outputs = model(x)
        for _ in range(depths[-1]):
            outputs = outputs.relu()  # so that the values stay the same
        return outputs

    with pytest.raises(AccumulationError, match="took another path"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                loss = micro.forward_in_chunks(encode, batch[0], 2).mean()
                depths.append(1 + (loader.state.global_step == 2))
                micro.backward(loss)
    assert loader.state.global_step == 3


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
    with pytest.raises(AccumulationError, match="in place"), block(model) as micro:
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
