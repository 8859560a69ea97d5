"""The windows that a WindowSampler plans, and training on them."""

import pickle
import pydoc_data.topics
import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from accumctx import WindowSampler, accumulate, wrap
from tests.support.oracle import assert_same, big_batch, make_data, make_model, sgd, train, train_on
from tests.support.tables import by_name


def plan(sampler):
    """Each window's micro-batches, as `wrap` presents them, with None for filler."""
    loader, parameter, windows = wrap(sampler), torch.ones(1, requires_grad=True), [[]]
    for indices in loader:
        with accumulate([parameter], loader) as micro:
            assert indices
            windows[-1].append(None if micro.is_filler else indices)
        windows += [[]] * micro.sync_gradients
    return windows[:-1]


def members(*plans):
    return [
        sorted(index for hand in hands for batch in hand for index in batch or ())
        for hands in zip(*plans, strict=True)
    ]


def test_orders_are_pinned():
    lengths = [5, 1, 9, 3, 7, 2, 8, 6, 4, 0, 5]
    assert members(plan(WindowSampler(10, 4))) == [[3, 5, 7, 8], [0, 1, 2, 9], [4, 6]]
    sampler = WindowSampler(10, 4, seed=7)
    sampler.set_epoch(3)
    assert members(plan(sampler)) == [[0, 4, 6, 7], [2, 3, 8, 9], [1, 5]]
    assert members(plan(WindowSampler(11, 3, lengths=lengths, group_by_length=True))) == [
        [7, 8, 10],
        [1, 3, 9],
        [2, 4, 6],
        [0, 5],
    ]
    assert next(iter(WindowSampler(10**6, 4, seed=-1))) == [910712, 835208, 910808, 273875]
    assert members(plan(WindowSampler(5, 2, shuffle=False, drop_last=True))) == [[0, 1], [2, 3]]


def test_the_shuffle_is_uniform():
    orders = [tuple(next(iter(WindowSampler(3, 3, seed=seed)))) for seed in range(1200)]
    assert all(150 < orders.count(order) < 250 for order in set(orders))
    assert len(set(orders)) == 6


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 20), max_size=120),
    window_size=st.integers(1, 17),
    batch_size=st.none() | st.integers(1, 6),
    max_tokens=st.none() | st.integers(20, 60),
    ranks=st.integers(1, 4),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["group_by_length", "shuffle", "drop_last"], st.booleans())
    ),
    pack=st.booleans(),
)
def test_any_split_gives_the_same_windows(
    lengths, window_size, batch_size, max_tokens, ranks, flags, pack
):
    size = len(lengths)
    wanted = members(plan(WindowSampler(size, window_size, lengths=lengths, **flags)))
    used = [index for window in wanted for index in window]
    assert len(used) == len(set(used)) == size - flags["drop_last"] * (size % window_size)
    assert all(len(window) == window_size for window in wanted[:-1])

    given = lengths if pack or max_tokens or flags["group_by_length"] else None
    split = {"batch_size": batch_size, "lengths": given, "max_tokens": max_tokens, **flags}
    samplers = [
        WindowSampler(size, window_size, **split, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    claimed = list(map(len, samplers))
    plans = list(map(plan, samplers))
    assert members(*plans) == wanted
    assert claimed == [sum(map(len, windows)) for windows in plans]
    for hands in zip(*plans, strict=True):
        assert len(set(map(len, hands))) == 1
        batches = [batch for hand in hands for batch in hand]
        assert None not in batches or all(len(batch) == 1 for batch in batches if batch)
        for batch in filter(None, batches):
            assert len(batch) <= (batch_size or window_size)
            assert len(batch) * max(lengths[i] for i in batch) <= (max_tokens or 10**9)


@pytest.mark.parametrize("group_by_length", [False, True])
def test_windows_owe_nothing_to_the_split_or_the_global_rng(group_by_length):
    lengths = torch.randint(1, 99, (1500,))

    def windows(batch_size, ranks):
        torch.manual_seed(batch_size + ranks), random.seed(batch_size), np.random.seed(ranks)
        before = torch.get_rng_state()
        split = {"batch_size": batch_size, "world_size": ranks, "group_by_length": group_by_length}
        found = members(
            *(
                plan(WindowSampler(1500, 512, lengths=lengths, rank=r, **split))
                for r in range(ranks)
            )
        )
        assert torch.equal(before, torch.get_rng_state())
        return found

    assert windows(32, 1) == windows(64, 1) == windows(32, 2)


def help_text_lengths():
    text = "\n\n".join(pydoc_data.topics.topics.values())
    return [min(len(part.encode()), 512) for part in text.split("\n\n") if part.strip()]


def padded(batch, lengths):
    return len(batch) * max(lengths[index] for index in batch)


def test_packing_all_but_removes_padding():
    lengths = help_text_lengths()

    def waste(**options):
        sampler = WindowSampler(lengths, 128, batch_size=8, **options)
        return sum(padded(batch, lengths) for batch in sampler) / sum(lengths)

    assert waste() > 2.4
    assert waste(lengths=lengths) < 1.1
    assert waste(lengths=lengths, group_by_length=True) < 1.02


@pytest.mark.parametrize("caps", [{"batch_size": 8}, {"max_tokens": 1024}])
def test_ranks_get_similar_work(caps):
    lengths = help_text_lengths()
    plans = [
        plan(WindowSampler(lengths, 256, lengths=lengths, rank=rank, world_size=4, **caps))
        for rank in range(4)
    ]
    costs = torch.tensor([[sum(padded(b, lengths) for b in hand) for hand in p] for p in plans])
    assert costs.amax(0).sum() < 1.1 * costs.double().mean(0).sum()


def test_lengths_may_be_a_list_an_array_or_a_tensor():
    lengths = help_text_lengths()[:50]
    plans = [
        plan(pickle.loads(pickle.dumps(WindowSampler(50, 9, lengths=given, max_tokens=600))))
        for given in (lengths, np.array(lengths, np.uint16), torch.tensor(lengths), tuple(lengths))
    ]
    assert plans[1:] == plans[:-1]


def test_ten_million_samples_take_little_memory():
    lengths = torch.full((10**7,), 9, dtype=torch.int8)
    tracemalloc.start()
    next(iter(WindowSampler(10**7, 512, batch_size=8, lengths=lengths, group_by_length=True)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_training_is_the_big_batch_and_epochs_advance(kind, workers):
    data, unsplit, windows = make_data(30), WindowSampler(30, 13), []
    for epoch in range(3):
        unsplit.set_epoch(epoch)
        windows += [[data[indices]] for indices in unsplit]
    sampler = WindowSampler(data, 13, batch_size=4, lengths=data.tensors[2].sum(1), max_tokens=24)
    model, loader = make_model(), wrap(kind(data, batch_sampler=sampler, **workers))
    optimizer = sgd(model)
    next(iter(loader))
    for _ in range(3):
        expected = len(loader)
        for place, batch in enumerate(loader, 1):
            train_on(model, loader, batch, optimizer)
            assert (len(loader), loader.state.end_of_dataloader) == (expected, place == expected)
            if place == 2 and "persistent_workers" not in workers:
                assert sum(len(batch[0]) for batch in loader) == 30
    assert loader.total_steps(3) == loader.state.global_step == 9
    assert_same(model, big_batch(windows))


def test_epochs_follow_set_epoch_a_break_and_a_rebuilt_sampler():
    def first_window(loader):
        for indices in loader:
            with accumulate(make_model(), loader):
                return indices

    def of_epoch(epoch):
        sampler = WindowSampler(99, 5)
        sampler.set_epoch(epoch)
        return next(iter(sampler))

    loader = wrap(WindowSampler(99, 5))
    assert [first_window(loader), first_window(loader)] == [of_epoch(0), of_epoch(1)]
    loader.loader = WindowSampler(99, 5)
    assert first_window(loader) == of_epoch(2)
    loader.set_epoch(8)
    assert [first_window(loader), first_window(loader)] == [of_epoch(8), of_epoch(9)]


def test_the_sampler_is_found_inside_a_prefetcher():
    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(list(self.loader))

    data = make_data(9)
    inner = DataLoader(data, batch_sampler=WindowSampler(data, 5, batch_size=2, shuffle=False))
    assert_same(train(wrap(Prefetcher(inner))), big_batch([[data[:5]], [data[5:]]]))


def over(sampler, **options):
    return DataLoader(range(4), batch_sampler=sampler, **options)


@by_name(
    ("call", "error", "message"),
    {
        "too few lengths": (
            lambda: WindowSampler(3, 2, lengths=[1, 2]),
            ValueError,
            "2 entries, but data has 3",
        ),
        "negative length": (
            lambda: WindowSampler(2, 2, lengths=[1, -2]),
            ValueError,
            r"lengths\[1\] is -2",
        ),
        "fractional length": (
            lambda: WindowSampler(2, 2, lengths=[1, 2.5]),
            TypeError,
            "lengths must be one integer",
        ),
        "lengths in two dimensions": (
            lambda: WindowSampler(2, 2, lengths=torch.ones(2, 2)),
            TypeError,
            "must be one integer",
        ),
        "length over max_tokens": (
            lambda: WindowSampler(2, 2, lengths=[9, 1], max_tokens=8),
            ValueError,
            "is 9, .*=8",
        ),
        "max_tokens without lengths": (
            lambda: WindowSampler(2, 2, max_tokens=8),
            ValueError,
            "max_tokens=8 .* lengths=",
        ),
        "grouping without lengths": (
            lambda: WindowSampler(2, 2, group_by_length=True),
            ValueError,
            "pass lengths=",
        ),
        "rank too high": (
            lambda: WindowSampler(2, 2, rank=2, world_size=2),
            ValueError,
            "world_size=2, got 2",
        ),
        "negative rank": (lambda: WindowSampler(2, 2, rank=-1), ValueError, "rank .* got -1"),
        "window_size=0": (lambda: WindowSampler(2, 0), ValueError, "window_size .* got 0"),
        "batch_size=0": (
            lambda: WindowSampler(2, 2, batch_size=0),
            ValueError,
            "batch_size .* got 0",
        ),
        "data with no length": (
            lambda: WindowSampler(iter([]), 2),
            TypeError,
            "data .* got <list_iterator",
        ),
        "given as sampler": (
            lambda: wrap(DataLoader([], sampler=WindowSampler(4, 2))),
            ValueError,
            "batch_sampler=",
        ),
        "with steps": (
            lambda: wrap(over(WindowSampler(4, 2)), 2),
            ValueError,
            "steps=2 would contradict",
        ),
        "with drop": (
            lambda: wrap(over(WindowSampler(4, 2)), tail="drop"),
            ValueError,
            "tail='drop' would",
        ),
        "out of order": (
            lambda: wrap(over(WindowSampler(4, 2), in_order=False)),
            ValueError,
            "in_order=True",
        ),
    },
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
