"""Fails when a private torch API changes. DDP's and FSDP's are in tests/distributed."""

import contextvars
import importlib.util
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from accumctx import _graph, _sums, _torch
from accumctx._check.trials import Observer, doubled
from accumctx._chunks.forward import _next_node_number
from accumctx._data import loaders, map_style
from accumctx._data.reader import pass_token
from accumctx._data.stateful import point_state_at
from accumctx._distributed.peers import Peers
from accumctx._model import Model
from accumctx._step import step_scheduler
from accumctx._torch import overflow_flags
from accumctx._watches import changes, stamp
from tests.support.models import Fused
from tests.support.oracle import decay, make_model, sgd


def test_survey_is_modules_and_parameters():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(make_model(), shared, nn.Sequential(shared))
    model.register_module("empty", None)
    found = Model([model, shared], None, 0, Peers(None))
    assert found.modules == list(model.modules())
    assert list(found.held) == list(map(id, model.parameters()))


def test_stamps_see_writes_and_replacements():
    params = [torch.ones(1, requires_grad=True) for _ in range(4)]
    sum(params[:3]).backward()
    stamps, version = stamp(params), _torch.version(params[0])
    assert not changes(stamps)
    (params[1] + params[3]).backward()
    params[2].grad = params[2].grad.clone()
    assert [id(entry[0]) for entry in changes(stamps)] == list(map(id, params[1:]))
    params[0].detach().add_(1)
    assert _torch.version(params[0]) > version


def test_backward_takes_a_seed_inputs_and_a_kept_graph():
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    loss = (a * b).sum()
    assert _torch._engine is not None  # else the public function serves, more slowly
    _torch.backward(loss, torch.tensor(3.0), True, (a,))
    with torch.device("cpu"):  # a torch function mode
        _torch.backward(loss, torch.tensor(2.0), False, ())
    assert (a.grad.tolist(), b.grad.tolist()) == ([5, 5], [2, 2])


def test_backward_leaves_out_only_what_torchs_own_does_for_logs_and_context_variables():
    assert set(torch.autograd.graph._engine_run_backward.__code__.co_names) <= {
        *("log", "getEffectiveLevel", "logging", "DEBUG", "_register_logging_hooks_on_whole_graph"),
        *(
            "torch",
            "_C",
            "_stash_obj_in_tls",
            "_remove_obj_from_tls",
            "contextvars",
            "copy_context",
        ),
        *("Variable", "_execution_engine", "run_backward"),
    }
    leaf, context = torch.ones((), requires_grad=True), contextvars.Context()
    _torch.backward(leaf * 2, torch.tensor(3.0), False, ())
    context.run(contextvars.ContextVar("setting").set, 1)
    context.run(_torch.backward, leaf * 2, torch.tensor(4.0), False, ())
    assert leaf.grad == 14


@pytest.mark.skipif(_sums.storage_users is None, reason="it does not count a storage's users")
def test_a_seed_is_reused_until_something_shares_its_memory():
    seeds, loss = _sums.Seeds(), torch.zeros(())
    first = seeds.like(loss, 0.5)
    assert seeds.like(loss, 0.5) is first
    alias = first.detach()
    assert seeds.like(loss, 0.5).data_ptr() != alias.data_ptr()


def test_rescale_does_not_round_its_factor():
    values = torch.randn(100_000).bfloat16()
    _torch.rescale([scaled := values.clone()], 1.003)
    assert abs((scaled.double() / values.double()).nanmean() - 1.003) < 2e-4


def test_norm_classes():
    assert all(issubclass(kind, _torch.BatchNorm) for kind in (nn.SyncBatchNorm, nn.BatchNorm3d))
    assert issubclass(nn.InstanceNorm1d, _torch.RunningNorm)
    assert not issubclass(nn.InstanceNorm1d, _torch.BatchNorm)


def test_operator_helpers():
    with Observer(pin=True):  # it finds the rate by the name of its argument
        assert torch.native_dropout(torch.ones(64), 0.5, True)[0].eq(1).all()
    batch = doubled({"x": [torch.ones(3), "a"]})
    assert (batch["x"][0].dtype, batch["x"][1]) == (torch.float64, "a")


def test_an_operator_says_whether_it_makes_a_view_or_writes():
    weight = torch.ones(2, 2)
    with Observer(widen=True):
        view, product, written = weight.t(), torch.ones(2, 2) @ weight.t(), weight.add_(1)
    assert (view.dtype, product.dtype) == (torch.float32, torch.float64)
    assert written is weight and weight.eq(2).all()


def test_a_scheduler_told_of_a_step_does_not_warn():
    schedulers = decay(sgd(make_model())), decay(sgd(make_model()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step_scheduler(schedulers[0])
        assert not caught
        schedulers[1].step()
        assert len(caught) == 1


def test_a_scalers_overflow_flags():
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    finite, infinite = sgd(model[0]), sgd(model[2])
    scaler.scale(model[0].bias.sum() + model[2].bias.sum() * torch.inf).backward()
    assert not overflow_flags(scaler)
    scaler.unscale_(finite), scaler.unscale_(infinite)
    assert [overflow_flags(scaler, o) for o in (finite, infinite, None)] == [
        [0],
        [1],
        [0, 1],
    ]
    scaler.update()
    assert not overflow_flags(scaler)


def test_dataloader_internals():
    loader = DataLoader(range(3), collate_fn=list, num_workers=1, persistent_workers=True)
    assert list(loader._index_sampler) == [[0], [1], [2]]
    assert not map_style.has_live_workers(loader)
    for _ in ("new workers", "live ones"):
        assert list(map_style.iterate_with(loader, [[2, 0]])) == [[2, 0]]
        assert map_style.has_live_workers(loader) and list(loader) == [[0], [1], [2]]
    token = pass_token(iterator := iter(loader))
    assert token is pass_token(iterator) and token is not pass_token(iter(loader))
    assert pass_token(iter(DataLoader(range(3)))) is None


def test_following_a_stateful_loaders_iterator():
    loader = StatefulDataLoader(range(5))
    next(first := iter(loader))
    state = loader.state_dict()
    iter(loader)
    assert loader.state_dict() != state
    point_state_at(loader, first)
    assert loader.state_dict() == state


def test_dropping_the_pass_that_a_stateful_loaders_state_has_started():
    loader = StatefulDataLoader(range(2), sampler=(order := [0, 1]), num_workers=1)
    loader.state_dict()
    order.reverse()
    loaders.drop_early_iterator(loader)
    assert [batch.item() for batch in loader] == [1, 0]


def test_a_stateful_loader_tells_of_a_pass_that_it_has_begun_or_been_loaded_for():
    loader = StatefulDataLoader(range(5))
    state = loader.state_dict()
    assert loader._initial_iter_for_state_dict and loader.next_iter_state is None
    loader.load_state_dict({})
    assert not loader._initial_iter_for_state_dict and loader._iterator is None
    loader.load_state_dict(state)
    assert loader.next_iter_state is state


def test_a_graph_node_tells_its_gradients_dtypes():
    half = torch.ones(1, requires_grad=True).half()
    assert _torch.dtypes_in(half.float().sum()) == {torch.float16, torch.float32}


def test_graph_nodes_are_numbered_in_order_and_leaves_come_after_all():
    leaf = torch.ones(1, requires_grad=True)
    older, began = leaf.exp(), _next_node_number()
    newer = older * leaf
    assert older.grad_fn._sequence_nr() < began <= newer.grad_fn._sequence_nr()
    assert newer.grad_fn._sequence_nr() < _next_node_number()
    assert newer.grad_fn.next_functions[1][0]._sequence_nr() > 2**62
    assert _torch.leaves_of(newer) == [leaf]


def test_a_tensor_tells_of_its_hooks():
    leaf = torch.ones(1, requires_grad=True)
    assert not leaf._backward_hooks
    with leaf.register_hook(print):
        assert leaf._backward_hooks
    assert not leaf._backward_hooks


def test_a_modules_table_of_buffers_can_be_written():
    for module in nn.BatchNorm1d(2), torch.jit.script(nn.BatchNorm1d(2)):
        assert dict(module._buffers).keys() == dict(module.named_buffers()).keys()
        module._buffers["running_mean"] = ones = torch.ones(2)
        assert module.running_mean is ones


def test_a_product_tells_its_constant_factor():
    leaf, factor = torch.ones(2, requires_grad=True), torch.ones(2)
    assert _graph.last_factor(leaf * factor) is factor
    assert _graph.last_factor((leaf * factor).sum(), summed=True) is factor
    assert _graph.last_factor(leaf * leaf) is None


# What reading a loss rests on

SHOWS_HOOKS = torch.__version__ >= "2.13" or hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
LABELS = torch.tensor([0, -100, 1])


def matrix():
    return torch.ones(3, 2, requires_grad=True) * 2


def edge_of(tensor):
    return tensor.grad_fn, tensor.output_nr


def test_operations_have_the_names_that_the_reader_knows():
    x, rows = matrix(), torch.tensor([0, 2])
    mask, image = x > 0, x[None, None]
    made = {
        _graph.RESHAPES: [
            *(x.view(6), x.T.reshape(6), x[None].squeeze(), x.unsqueeze(0), x.expand(1, 3, 2)),
            *(x[...], x.clone(), x.double(), x.t(), x.transpose(0, 1), x.permute(1, 0)),
        ],
        _graph.REDUCTIONS: [
            *(x.mean(), x.sum(0), x.nansum(), x.norm(), x.var(), x.std(), x.logsumexp(0)),
            *(x.max(), x.min(), x.amax(0), x.amin(0)),
        ],
        _graph.SELECTIONS: [x[mask], x.index_select(0, rows), x.masked_select(mask)],
        _graph._LAYERS: [
            *(F.linear(x, x, x[:, 0]), x @ x.T, x[None].bmm(x.T[None])),
            *(F.conv2d(image, image), F.embedding(rows, x)),
        ],
    }
    for known, tensors in made.items():
        assert {_graph.kind_of(tensor.grad_fn) for tensor in tensors} <= known
    x[0] = 1
    others = {
        "Add": x + 1,
        "Sub": x - 1,
        "Rsub": 1 - x,
        "Neg": -x,
        "Mul": x * 2,
        "Div": x / 2,
        "Where": x.where(mask, 0),
        "MaskedFill": x.masked_fill(mask, 0),
        "Relu": x.relu(),
        "NanToNum": x.nan_to_num(),
        "Clamp": x.clamp(0, 1),
        "ClampMin": x.clamp_min(0),
        "ClampMax": x.clamp_max(0),
        "Stack": torch.stack([x]),
        "Cat": torch.cat([x]),
        "Select": x[0],
        "Unbind": x.unbind()[0],
        "Diagonal": x.diagonal(),
        "CopySlices": x,
        "Gather": x.gather(0, rows[None]),
        "NllLoss": F.nll_loss(x, LABELS),
        "NllLoss2D": F.nll_loss(x[..., None], LABELS[:, None], reduction="sum"),
        _graph.FUNCTION: Fused.apply(x),
    }
    assert [_graph.kind_of(tensor.grad_fn) for tensor in others.values()] == list(others)


def test_a_node_tells_the_shape_of_each_output():
    parts = matrix().split([1, 2])
    assert [_graph.shape_of(edge_of(part)) for part in parts] == [[1, 2], [2, 2]]
    assert _graph.shape_of(edge_of(matrix().sum())) == []


def test_a_loss_tells_its_reduction_and_a_cross_entropy_its_total():
    for loss_fn, target in ((F.cross_entropy, LABELS), (F.mse_loss, torch.ones(3, 2))):
        losses = [loss_fn(matrix(), target, reduction=how) for how in ("none", "mean", "sum")]
        assert [loss.grad_fn._saved_reduction for loss in losses] == [0, 1, 2]
    loss = F.cross_entropy(matrix(), LABELS, torch.tensor([2.0, 5.0]))
    assert _graph.saved(loss.grad_fn, "total_weight") == 7


def test_a_reduction_tells_its_dimensions():
    x = matrix()
    reduced = x.sum(), x.sum(-1), x.mean((0, -1)), x.logsumexp(0), x.max(-1).values
    assert [_graph.reduced_dims(y.grad_fn, 2) for y in reduced] == [[0, 1], [1], [0, 1], [0], [1]]


def test_a_python_number_is_told_from_a_tensor():
    x = matrix()
    for constant in (3, 0.5, torch.tensor(3), torch.tensor(0.5, dtype=torch.float64)):
        for result in (x * constant, constant * x, x / constant):
            found = _graph.constant_of(result.grad_fn)
            assert (type(found), found) == (type(constant), constant)


@pytest.mark.skipif(not SHOWS_HOOKS, reason="it does not show a saved tensor's hook")
def test_an_index_tells_which_dimensions_it_picks_from():
    rows = torch.tensor([0, 1])
    by_rows, by_columns = matrix()[rows], matrix()[:, rows]
    assert by_rows.grad_fn._saved_indices[0] is not None
    assert by_columns.grad_fn._saved_indices[0] is None
    assert by_rows.grad_fn._raw_saved_indices[-1].unpack_hook is None


@pytest.mark.skipif(not SHOWS_HOOKS, reason="it does not show a saved tensor's hook")
def test_a_saved_tensor_tells_of_its_hook_without_running_it():
    calls = []

    def loss_fn(x):
        calls.append(x)
        return F.cross_entropy(x, LABELS)

    loss = checkpoint(loss_fn, matrix(), use_reentrant=False)
    assert _graph.saved(loss.grad_fn, "total_weight") is None and len(calls) == 1
    with torch.autograd.graph.save_on_cpu():
        loss = loss_fn(matrix())
    assert _graph.saved(loss.grad_fn, "total_weight") == 2


def test_the_functions_that_only_hand_their_inputs_on():
    layer = nn.Identity()
    layer.register_full_backward_hook(lambda *_: None)
    assert _graph.kind_of(layer(matrix()).grad_fn) == "Alias"
    assert nn.parallel.distributed._DDPSink._backward_cls.__name__ in _graph._HANDS_ON


@pytest.mark.skipif(_sums.storage_users is None, reason="it does not count a storage's users")
def test_a_gradient_is_copied_only_if_its_memory_has_another_user(monkeypatch):
    assert importlib.util.find_spec("torch._inductor.cudagraph_trees") is not None
    monkeypatch.delitem(sys.modules, "torch._inductor.cudagraph_trees", raising=False)
    alone, shared, unreached = (torch.ones(2, requires_grad=True) for _ in range(3))
    (alone * shared).sum().backward()
    address, other_user = alone.grad.data_ptr(), shared.grad.detach()
    (left,) = _sums.own_new_gradients([alone, shared, unreached], {})
    assert left is unreached and alone.grad.data_ptr() == address
    assert shared.grad.data_ptr() != other_user.data_ptr()
