"""A batch is counted rightly, or the loop is told, and no loop that is right gets stopped."""

import collections
import copy
import io
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn

from accumctx import AccumulationError, AccumulationWarning, accumulate, check, wrap
from tests.support.models import Fused, normed
from tests.support.oracle import (
    TOKENS,
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_data,
    make_model,
    sample_loss,
    sgd,
    train,
    train_on,
)
from tests.support.tables import by_name


def fused_loss(model):
    return Fused.apply(model(torch.ones(1, 1)).mean())


def window_weights(batches, steps=2, weight=None, loss_fn=lambda model: model.bias.sum()):
    model, loader, found = nn.Linear(1, 1), wrap(batches, steps), []
    for _ in loader:
        with accumulate(model, loader) as micro:
            micro.backward(loss_fn(model), weight)
        found += [micro.window_weight] * micro.sync_gradients
    return found


class Callable(types.SimpleNamespace):
    def __call__(self):
        raise AssertionError("counting must not call a batch")


class Graph(Callable):
    """Shaped as torch_geometric's Data is."""

    num_nodes = property(lambda self: len(self.x))


class Graphs(Graph):
    """And as its Batch is."""

    num_graphs = property(lambda self: len(self.ptr) - 1)


class Slots:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class MoreSlots(Slots):
    __slots__ = ("note",)


def rows(n):
    return torch.zeros(n, 3)


def graphs(n):
    return Graphs(x=rows(9), ptr=torch.arange(n + 1))


@by_name(
    "make",
    {
        "beside a transform": lambda n: (rows(n), Callable(mean=torch.zeros(3))),
        "inherited slots": lambda n: MoreSlots(rows(n)),
        "deque": lambda n: collections.deque([rows(n), torch.zeros(n)]),
        "graphs": graphs,
        "two views of graphs": lambda n: [graphs(n), graphs(n)],
        "list of single graphs": lambda n: [Graph(x=rows(9))] * n,
    },
)
def test_a_batch_that_holds_tensors_is_counted(make):
    assert window_weights([make(6), make(1)]) == [7]


def test_a_single_graph_weighs_one():
    assert window_weights([Graph(x=rows(6)), Graph(x=rows(2))]) == [2]


@by_name(
    "batch",
    {
        "callable": Callable(x=rows(4)),
        "callable in a dict": {"data": Callable(x=rows(4)), "epoch": 1},
        "callables in a list": [Callable(x=rows(4)), Callable(x=rows(4))],
        "paths beside a transform": {"paths": ["a"] * 4, "f": Callable(mean=rows(9))},
        "graphs that disagree": [graphs(4), graphs(3)],
    },
)
def test_what_cannot_be_counted_asks_for_a_weight(batch):
    with pytest.raises(AccumulationError, match=r"cannot be counted.*weight=n"):
        window_weights([batch] * 2)
    assert window_weights([batch] * 2, weight=4) == [8]


def test_lists_of_indices_train_as_the_big_batch():
    data = make_data(15)
    model, loader = make_model(), wrap([[0], [1, 2, 3], [4, 5, 6, 7], [8, 9], [10]], 3)
    optimizer = sgd(model)
    for indices in loader:
        train_on(model, loader, data[indices], optimizer)
    assert_same(model, big_batch([[data[:8]], [data[8:11]]]))


def test_columns_with_the_same_keys_are_given_both_readings():
    with pytest.raises(AccumulationError, match="may be 2 or 6 samples.*weight=n"):
        window_weights([[{"ids": rows(6)}, {"ids": rows(6)}]] * 2)


def test_an_npz_file_is_counted():
    def archive(n):
        np.savez(file := io.BytesIO(), x=np.zeros((n, 3)), rate=0.5)
        file.seek(0)
        return np.load(file)

    assert window_weights([archive(6), archive(1)]) == [7]


def test_another_lazy_mapping_is_read_once_for_its_count():
    class Lazy(Mapping):
        reads = 0

        def __getitem__(self, key):
            self.reads += 1
            return np.zeros((3, 2))

        def __iter__(self):
            return iter(["x"])

        def __len__(self):
            return 1

    batches = [Lazy() for _ in range(4)]
    assert window_weights(batches) == [6, 6]
    assert batches[-1].reads == 1


Labelled = collections.namedtuple("Labelled", "labels")


@by_name(
    "make",
    {
        "dict": lambda labels: {"labels": labels},
        "array": lambda labels: {"targets": labels.numpy()},
        "object": lambda labels: types.SimpleNamespace(labels=labels),
        "namedtuple": Labelled,
        "dict in a tuple": lambda labels: (rows(2), {"labels": labels}),
    },
)
def test_ragged_labels_are_found_beside_a_loss_that_cannot_be_read(make):
    batches = [make(torch.tensor([[1, 1, -100], [1, 1, 1]]))] * 2
    with pytest.raises(AccumulationError, match=r"labels of -100.*labels\[:, 1:\]"):
        window_weights(batches, loss_fn=fused_loss)
    assert window_weights(batches, weight=5, loss_fn=fused_loss) == [10]
    assert window_weights(batches, steps=1, loss_fn=fused_loss) == [2, 2]
    assert window_weights(batches) == [4]


@by_name(
    "labels",
    {
        "none ignored": [torch.ones(2, 3, dtype=torch.long), torch.ones(1, 30, dtype=torch.long)],
        "as many in each row": [torch.tensor([[1, -100], [-100, 1]]), torch.tensor([[1, -100]])],
        "no integers": [torch.tensor([[1.0, -100], [1, 1]]), torch.ones(1, 2)],
    },
)
def test_other_labels_leave_such_a_loss_to_its_samples(labels):
    assert window_weights([{"labels": each} for each in labels], loss_fn=fused_loss) == [3]


BATCHES = make_batches(4)
COMPILERS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, BATCHES[0][0], check_trace=False),
}
tracing = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


@tracing
@pytest.mark.parametrize("tracked", [True, False])
@by_name("compiled", COMPILERS)
def test_compiled_batch_norm_is_warned_of_and_named_by_check(compiled, tracked):
    norm = nn.BatchNorm1d(TOKENS, track_running_stats=tracked).double()
    model = compiled(nn.Sequential(norm, make_model()))
    assert check(model, sample_loss, make_data(8), 2).causes == ["batch_norm"]
    assert all(layer.training for layer in model.modules())
    with pytest.warns(AccumulationWarning, match=r"BatchNorm in training mode \(0\)"):
        train(wrap(BATCHES, 2), model=model)


@tracing
def test_compiled_layers_that_ignore_the_batch_stay_quiet():
    wanted = big_batch(chunked(BATCHES, 2), model=normed().eval())
    for model in (torch.jit.script(normed()).eval(), COMPILERS["trace"](normed().eval())):
        assert_same(train(wrap(BATCHES, 2), model=model), wanted)
    model = nn.Sequential(nn.InstanceNorm1d(TOKENS), make_model())
    wanted = big_batch(chunked(BATCHES, 2), model=model)
    assert_same(train(wrap(BATCHES, 2), model=torch.jit.script(model)), wanted)


@tracing
@by_name("compiled", COMPILERS)
def test_weight_zero_leaves_compiled_statistics_alone(compiled):
    model, loader = compiled(normed()), wrap(BATCHES)
    before = copy.deepcopy(model.state_dict())
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
