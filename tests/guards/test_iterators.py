"""Iterators that are shared or cached raise, with the remedy."""

import itertools
import threading

import numpy as np
import pytest
import torch

from accumctx import AccumulationError, wrap
from tests.support.meddling import BATCHES
from tests.support.oracle import assert_same, big_batch, make_loader, make_model, sgd, train_on
from tests.support.tables import by_name


@by_name("nested", {"whole": list, "peek": lambda loader: next(iter(loader))})
@pytest.mark.parametrize("kind", ["persistent", "persistent, unwrapped", "generator"])
def test_a_nested_pass_that_shares_the_iterator_raises(kind, nested):
    inner = make_loader(8, 2, num_workers=1, persistent_workers=True)
    model, loader = make_model(), wrap(iter(BATCHES) if kind == "generator" else inner, 2)
    with pytest.raises(AccumulationError, match="a loader of its own"):
        for batch in loader:
            train_on(model, loader, batch, sgd(model))
            nested(inner if "unwrapped" in kind else iter(loader))
    # The generator's second batch had been read before the nested pass.
    assert_same(model, big_batch([BATCHES[:2]] if kind == "generator" else []))


@by_name(
    "batch", {"NaN": torch.full((2,), torch.nan), "array": np.zeros(2), "list": [torch.ones(())]}
)
def test_a_stream_may_repeat_one_batch(batch):
    assert sum(1 for _ in wrap(itertools.repeat(batch, 5), 3)) == 5


def test_cycle_outside_wrap_raises():
    loader, model = wrap(BATCHES, 4), make_model()
    with pytest.raises(AccumulationError, match=r"itertools.cycle\), put wrap\(\) outside"):
        for batch in itertools.islice(itertools.cycle(loader), 20):
            train_on(model, loader, batch, sgd(model))


def test_a_prefetcher_outside_wrap_raises():
    loader, model = wrap(BATCHES, 3), make_model()
    with pytest.raises(AccumulationError, match=r"reads ahead.*put wrap\(\) outside it"):
        for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
            train_on(model, loader, batch, sgd(model))


def test_a_prefetching_thread_outside_wrap_raises_at_the_first_block():
    loader, model, ready = wrap(BATCHES, 4), make_model(), []
    batches = iter(loader)
    thread = threading.Thread(target=lambda: ready.extend(itertools.islice(batches, 2)))
    thread.start()
    thread.join()
    with pytest.raises(AccumulationError, match=r"wrap\(prefetcher\(loader\), steps\)"):
        train_on(model, loader, ready[0], sgd(model))
