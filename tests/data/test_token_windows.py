"""Windows of a number of tokens: which samples they hold, counting them, and resuming."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from accumctx import WindowSampler, wrap
from tests.data.test_damaged_states import damaged
from tests.data.test_planning_cost import CountedReads
from tests.data.test_sampler import members, plan
from tests.support.oracle import assert_same, big_batch, make_model, sgd, token_loss, train_on
from tests.support.states import consume, resumed, state_after
from tests.support.tables import by_name
from tests.support.token_windows import (
    DATA,
    LENGTHS,
    big_batches,
    greedy_windows,
    token_loader,
    token_sampler,
)

SPLITS = [{}, {"batch_size": 1}, {"batch_size": 3, "max_tokens": 12}]


def in_order(lengths, window_tokens, **options):
    options |= {"window_tokens": window_tokens, "lengths": lengths, "shuffle": False}
    return members(plan(WindowSampler(lengths, **options)))


# Which samples share an update


@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_windows_are_pinned_at_every_split_and_rank_count(split, ranks):
    def windows(seed, epoch):
        lengths, plans = [5, 1, 9, 3, 7, 2, 8, 6, 4, 0], []
        for rank in range(ranks):
            seat = {"rank": rank, "world_size": ranks}
            sampler = WindowSampler(
                10, window_tokens=16, lengths=lengths, seed=seed, **seat, **split
            )
            sampler.set_epoch(epoch)
            plans.append(plan(sampler))
        return members(*plans)

    assert windows(seed=0, epoch=0) == [[1, 3, 5, 7, 8, 9], [0, 2], [4, 6]]
    assert windows(seed=7, epoch=3) == [[0, 4], [6, 7], [2, 3, 8, 9], [1, 5]]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 8), max_size=40),
    window_tokens=st.integers(8, 30),
    batch_size=st.none() | st.integers(1, 4),
    max_tokens=st.none() | st.integers(8, 24),
    ranks=st.integers(1, 4),
    flags=st.fixed_dictionaries(dict.fromkeys(["shuffle", "drop_last"], st.booleans())),
)
def test_a_window_is_as_many_of_the_next_samples_as_fit(
    lengths, window_tokens, batch_size, max_tokens, ranks, flags
):
    wanted = greedy_windows(lengths, window_tokens, 0, **flags)
    options = {"window_tokens": window_tokens, "lengths": lengths, "world_size": ranks, **flags}
    samplers = [
        WindowSampler(lengths, batch_size=batch_size, max_tokens=max_tokens, rank=rank, **options)
        for rank in range(ranks)
    ]
    claimed = [(len(sampler), wrap(sampler).total_steps()) for sampler in samplers]
    plans = list(map(plan, samplers))
    assert members(*plans) == list(map(sorted, wanted))
    assert claimed == [(sum(map(len, windows)), len(wanted)) for windows in plans]
    for hands in zip(*plans, strict=True):
        assert len(set(map(len, hands))) == 1
        for batch in filter(None, itertools.chain(*hands)):
            assert len(batch) <= (batch_size or len(lengths))
            assert len(batch) * max(lengths[index] for index in batch) <= (max_tokens or 10**9)


def test_drop_last_keeps_only_a_last_window_that_is_exactly_full():
    assert in_order([3, 4, 2, 3], 6) == [[0], [1, 2], [3]]
    assert in_order([3, 4, 2, 3], 6, drop_last=True) == [[0], [1, 2]]
    assert in_order([3, 4, 2, 3, 3], 6, drop_last=True) == [[0], [1, 2], [3, 4]]
    assert in_order([2, 3], 6, drop_last=True) == []


def test_samples_of_no_length_join_the_window_before_them():
    assert in_order([0, 6, 0, 0, 1, 0], 6, max_tokens=6) == [[0, 1, 2, 3], [4, 5]]
    assert in_order([6, 0], 6, drop_last=True) == [[0, 1]]
    assert in_order([0, 0, 0], 6, batch_size=2) == [[0, 1, 2]]
    assert in_order([0, 0, 0], 6, drop_last=True) == in_order([], 6) == []


# Training and counting


def one_cycle(total_steps):
    return lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=total_steps)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("split", "options"),
    [
        (SPLITS[0], {}),
        (SPLITS[1], {"kind": StatefulDataLoader}),
        (SPLITS[2], {"num_workers": 1, "persistent_workers": True}),
    ],
    ids=["unsplit", "one by one", "packed, with workers"],
)
def test_three_epochs_of_one_cycle_are_the_big_batchs(split, options, drop_last):
    epochs = [big_batches([epoch], drop_last=drop_last) for epoch in range(3)]
    windows = list(itertools.chain(*epochs))
    assert len(windows) not in [3 * len(epoch) for epoch in epochs]
    model, loader = make_model(), token_loader(options, drop_last=drop_last, **split)
    optimizer = sgd(model)
    scheduler = one_cycle(loader.total_steps(3))(optimizer)
    for _ in range(3):
        length = len(loader)
        for place, batch in enumerate(loader, 1):
            assert (len(loader), loader.state.end_of_dataloader) == (length, place == length)
            train_on(model, loader, batch, optimizer, scheduler, tokens=True)
            assert (len(loader), loader.total_steps(3)) == (length, len(windows))
        assert (place, loader.total_steps(3)) == (length, len(windows))
    assert loader.state.global_step == scheduler.last_epoch == scheduler.total_steps
    assert_same(model, big_batch(windows, token_loss, schedule=one_cycle(len(windows))))


@pytest.mark.parametrize("first", [0, 4])
def test_total_steps_counts_from_the_runs_first_epoch_whenever_it_is_asked(first):
    def totals(loader):
        return [loader.total_steps(epochs) for epochs in range(7)]

    wanted = [len(big_batches(range(first, first + epochs))) for epochs in range(7)]
    loader = token_loader()
    loader.set_epoch(first)
    assert totals(loader) == wanted
    # A break, a whole pass, and a pass that is left on its last batch, each after a peek.
    for batches in (2, None, len(big_batches([first + 2]))):
        next(iter(loader))
        consume(loader, batches)
        assert totals(loader) == wanted
        later = resumed(token_loader(batch_size=2), loader.state_dict())
        for _ in range(2):
            assert totals(later) == wanted
            consume(later)
    loader.set_epoch(first + 3)
    assert totals(loader) == wanted


def test_a_sampler_that_is_built_for_each_pass_keeps_the_total():
    loader, wanted = token_loader(), len(big_batches(range(3)))
    for _ in range(3):
        loader.loader = token_loader().loader
        assert loader.total_steps(3) == wanted
        consume(loader)
    assert loader.state.global_step == wanted


def test_nothing_plans_an_epoch_until_it_is_counted_and_then_only_once():
    sampler = WindowSampler(5000, window_tokens=10, lengths=[1] * 5000, batch_size=5)
    sampler._lengths = lengths = CountedReads(sampler._lengths)
    loader = wrap(DataLoader(range(5000), batch_sampler=sampler))
    for _ in range(2):
        assert loader and not loader.state.end_of_dataloader
        loader.load_state_dict(state_after(loader, 4))
    assert 0 < lengths.reads < 500
    assert (len(loader), loader.total_steps(2)) == (1000, 1000)
    reads = lengths.reads
    assert (len(loader), loader.total_steps(2), lengths.reads) == (1000, 1000, reads)


def test_it_can_be_shown_copied_and_pickled():
    sampler = token_sampler(batch_size=2)
    assert repr(sampler) == (
        "WindowSampler(14, window_tokens=22, batch_size=2, max_tokens=None, seed=3, rank=0, "
        "world_size=1)"
    )
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert (repr(twin), list(twin)) == (repr(sampler), list(sampler))


# Checkpoints


def run(split, checkpoint=None, saves=None):
    """Three epochs of OneCycleLR, whose length is asked for after the loader has been loaded."""
    model, loader = make_model(), token_loader(**split)
    if checkpoint is not None:
        loader.load_state_dict(checkpoint[0])
    optimizer = sgd(model)
    scheduler = one_cycle(loader.total_steps(3))(optimizer)
    assert scheduler.total_steps == len(big_batches(range(3)))
    parts = [loader, model, optimizer, scheduler]
    for part, state in zip(parts[1:], copy.deepcopy(checkpoint or [])[1:], strict=False):
        part.load_state_dict(state)

    def save():
        if saves is not None:
            saves.append(copy.deepcopy([part.state_dict() for part in parts]))

    for _ in range(loader.state.epoch, 3):
        ends = []
        for batch in loader:
            train_on(model, loader, batch, optimizer, scheduler, tokens=True)
            ends.append(loader.state.end_of_dataloader)
            save()
        assert ends == [place == len(ends) for place in range(1, len(ends) + 1)]
        save()
    assert loader.state.global_step == scheduler.total_steps
    return model


def test_a_resume_from_every_micro_batch_may_change_the_split():
    windows = big_batches(range(3))
    wanted = big_batch(windows, token_loss, schedule=one_cycle(len(windows)))
    run({"batch_size": 2}, saves=(saves := []))
    assert len(saves) > len(windows) + 3
    for checkpoint, split in zip(saves, itertools.cycle(SPLITS)):
        assert_same(run(split, checkpoint), wanted)


@by_name(
    ("change", "message"),
    {
        "lengths": ({"lengths": LENGTHS[::-1]}, "checksum of lengths"),
        "window_tokens": ({"window_tokens": 30}, "window_tokens 22, but this loader has 30"),
        "drop_last": ({"drop_last": True}, "drop_last False"),
        "to samples": ({"window_tokens": None, "window_size": 22}, "window_tokens 22, .* None"),
    },
)
def test_a_state_of_other_windows_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        token_loader(**change).load_state_dict(state_after(token_loader(), 1))
    with pytest.raises(ValueError, match="would repeat or lose samples"):
        token_loader().load_state_dict(state_after(token_loader(**change), 1))


def test_damage_to_the_samplers_settings_is_refused():
    states = [bad for path, bad in damaged(state_after(token_loader(), 1)) if "source" in path]
    assert len(states) > 50
    for state in states:
        with pytest.raises(ValueError, match="truncated or damaged"):
            token_loader().load_state_dict(state)


@by_name(
    ("arguments", "error", "message"),
    {
        "neither": ({"window_tokens": None}, ValueError, "one of window_size= and window_tokens="),
        "both": ({"window_size": 4}, ValueError, "window_size=4 and window_tokens=22"),
        "no lengths": ({"lengths": None}, ValueError, "window_tokens=22 .* pass lengths="),
        "a long sample": (
            {"lengths": torch.arange(len(DATA)), "window_tokens": 12, "max_tokens": 99},
            ValueError,
            r"lengths\[13\] is 13, more than window_tokens=12.* raise window_tokens",
        ),
        "grouping": ({"group_by_length": True}, ValueError, "group_by_length=True .* Leave it out"),
        "no tokens": ({"window_tokens": 0}, ValueError, "window_tokens .* got 0"),
        "a float": ({"window_tokens": 1e3}, TypeError, "window_tokens .* got 1000.0"),
    },
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        token_sampler(**arguments)
