"""Batches of graphs, whose tensors have a row for each node or edge and not for each sample."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch_geometric.data import Batch, Data
from torch_geometric.loader import (
    CachedLoader,
    DataLoader,
    DynamicBatchSampler,
    ImbalancedSampler,
    PrefetchLoader,
    RandomNodeLoader,
)
from torch_geometric.nn import GraphConv, global_mean_pool

from accumctx import wrap
from integrations.support import plainly_trained, trained
from tests.support.oracle import assert_same, chunked


def make_graph(nodes):
    return Data(
        x=torch.randn(nodes, 3, dtype=torch.float64),
        edge_index=torch.randint(nodes, (2, 2 * nodes)),
        y=torch.randn(1, dtype=torch.float64),
        node_y=torch.randn(nodes, dtype=torch.float64),
    )


@pytest.fixture
def graphs():
    return [make_graph(2 + n * 3 % 7) for n in range(22)]


@pytest.fixture
def model():
    return GraphConv(3, 1, aggr="mean").double()


def node_outputs(model, batch):
    return nn.functional.tanh(model(batch.x, batch.edge_index))


def graph_loss(model, batch):
    return mse_loss(global_mean_pool(node_outputs(model, batch), batch.batch)[:, 0], batch.y)


def node_loss(model, batch):
    return mse_loss(node_outputs(model, batch)[:, 0], batch.node_y)


def nodes(batch):
    return batch.num_nodes


def merged(batches, steps):
    """One batch of all the graphs in each window."""
    batches = (batch for batch in batches)  # list() would call len(), which a dynamic sampler lacks
    return [
        Batch.from_data_list([graph for batch in window for graph in batch.to_data_list()])
        for window in chunked(batches, steps)
    ]


LOADERS = {
    "plain": lambda graphs: DataLoader(graphs, 4),
    "shuffled": lambda graphs: DataLoader(graphs, 4, shuffle=True),
    "imbalanced": lambda graphs: DataLoader(
        graphs, 4, sampler=ImbalancedSampler((torch.arange(len(graphs)) < 5).long())
    ),
    "dynamic": lambda graphs: DataLoader(
        graphs, batch_sampler=DynamicBatchSampler(graphs, max_num=20, shuffle=True)
    ),
    "cached": lambda graphs: CachedLoader(DataLoader(graphs, 4, shuffle=True)),
    "prefetched": lambda graphs: PrefetchLoader(DataLoader(graphs, 4), torch.device("cpu")),
    "list": lambda graphs: list(DataLoader(graphs, 4)),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("loss_fn, weight_fn", [(graph_loss, None), (node_loss, nodes)])
def test_loaders(graphs, model, kind, loss_fn, weight_fn):
    torch.manual_seed(1)
    loader = LOADERS[kind](graphs)
    wanted = plainly_trained(model, merged(loader, 2) + merged(loader, 2), loss_fn)
    torch.manual_seed(1)
    train = wrap(LOADERS[kind](graphs), 2)
    assert_same(trained(model, train, loss_fn, weight_fn, passes=2), wanted)


def test_parts_of_one_large_graph(model):
    loader = RandomNodeLoader(make_graph(43), num_parts=5, shuffle=True)
    torch.manual_seed(1)
    wanted = plainly_trained(model, map(Batch.from_data_list, chunked(loader, 2)), node_loss)
    torch.manual_seed(1)
    assert_same(trained(model, wrap(loader, 2), node_loss, nodes), wanted)
