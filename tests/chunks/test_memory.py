"""Peak memory is one chunk's activations, counted as the bytes of the tensors that are alive."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accumctx import accumulate, wrap
from tests.support.oracle import sgd

CHUNK = 4


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self._alive |= storages(result) - storages((args, kwargs))
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._alive))
        return result


def storages(tree):
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def encoder():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())


def plain(micro, model, x):
    micro.backward(model(x).mean(1).square().mean())


def backward(micro, model, x):
    micro.backward_in_chunks(lambda chunk: model(chunk).mean(1).square().mean(), x, CHUNK)


def forward(micro, model, x):
    pooled = micro.forward_in_chunks(lambda chunk: model(chunk).mean(1), x, CHUNK)
    micro.backward(pooled.logsumexp(0).mean())


def first_token(micro, model, x):
    """The output is a view, which would keep every token's activations."""
    pooled = micro.forward_in_chunks(lambda chunk: model(chunk)[:, 0], x, CHUNK)
    micro.backward(pooled.logsumexp(0).mean())


def two_towers(micro, model, x):
    a, b = (micro.forward_in_chunks(lambda chunk: model(chunk).mean(1), x, CHUNK) for _ in "ab")
    micro.backward((a * b).logsumexp(0).mean())


def hidden_states(micro, model, x):
    """The trunk is narrow, and the head is wide."""
    micro.backward_in_chunks(lambda h: model[1](h).log_softmax(-1).mean(), model[0](x), CHUNK)


def peak_of(body, rows, model):
    """Over three windows."""
    loader, optimizer = wrap([torch.randn(rows, 1024, 1)] * 3), sgd(model)
    with Peak() as peak:
        for x in loader:
            with accumulate(model, loader) as micro:
                body(micro, model, x)
                micro.step(optimizer)
    return peak.bytes


@pytest.mark.parametrize("body", [backward, forward, first_token, two_towers])
def test_eight_chunks_take_the_memory_of_one(body):
    one_chunk = peak_of(plain, CHUNK, encoder())
    assert peak_of(body, 8 * CHUNK, encoder()) < 1.1 * one_chunk


def test_the_count_sees_a_whole_batch():
    assert peak_of(plain, 8 * CHUNK, encoder()) > 7 * peak_of(plain, CHUNK, encoder())


@pytest.mark.parametrize("size", [10_000, 100_000])
def test_a_constant_buffer_is_not_kept_for_each_chunk(size):
    model = encoder()
    model.register_buffer("table", torch.zeros(size))
    assert peak_of(forward, 8 * CHUNK, model) < 1.1 * peak_of(forward, 2 * CHUNK, model)


def auto(micro, model, x):
    micro.backward_in_chunks(lambda chunk: model(chunk).mean(), x, "auto")


@pytest.mark.parametrize("body", [auto, forward])
def test_a_large_constant_buffer_is_copied_in_the_first_window_only(body):
    model = encoder()
    model.register_buffer("table", torch.zeros(1 << 22))
    loader, optimizer = wrap([torch.randn(2 * CHUNK, 8, 1)] * 2), sgd(model)
    for x in loader:
        with Peak() as peak, accumulate(model, loader) as micro:
            body(micro, model, x)
            micro.step(optimizer)
    assert peak.bytes < model.table.nbytes / 100


def test_only_one_chunks_logits_are_alive():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 256))
    assert peak_of(hidden_states, 8 * CHUNK, model) < 1.1 * peak_of(hidden_states, 2 * CHUNK, model)


def test_a_failed_attempt_leaves_nothing_alive():
    def run_out(gradient):
        if len(gradient) > CHUNK:
            raise torch.OutOfMemoryError

    def loss_fn(chunk):
        assert all(storage() is None for storage in earlier)
        hidden = model[:2](chunk)
        earlier.append(weakref.ref(hidden.untyped_storage()))
        output = model[2:](hidden)
        output.register_hook(run_out)
        return output.mean() + hidden.square().mean()

    model, earlier, loader = encoder(), [], wrap([torch.randn(4 * CHUNK, 2, 1)])
    for x in loader:
        with accumulate(model, loader) as micro:
            micro.backward_in_chunks(loss_fn, x, "auto", exact=False)  # with no probe to count
            micro.step(sgd(model))
    assert len(earlier) == 2 + 4
