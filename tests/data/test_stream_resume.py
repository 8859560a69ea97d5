"""A loader with no state of its own goes on where it stopped."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from accumctx import AccumulationError, wrap
from tests.support.loaders import Unsized
from tests.support.states import consume, resumed, state_after
from tests.support.tables import by_name


class Shuffles(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(20), 20))


def cycle(loader):
    while True:
        yield from loader


@by_name(
    "make",
    {
        "an iterator": lambda: iter(range(20)),
        "a generator of texts": lambda: (f"text {n}" for n in range(20)),
        "an IterableDataset that shuffles": lambda: DataLoader(Shuffles(), 2),
        "one with workers": lambda: DataLoader(Shuffles(), 2, num_workers=2),
        "a prefetcher": lambda: Unsized(DataLoader(range(20), 2, shuffle=True)),
        "a generator over a shuffle": lambda: cycle(DataLoader(range(20), 2, shuffle=True)),
    },
)
@pytest.mark.parametrize("stop", [1, 7])
def test_the_rest_comes_with_no_generator_restored_or_disturbed(make, stop):
    def seed(number):
        torch.manual_seed(number), random.seed(number)
        return torch.get_rng_state().tolist(), random.getstate()

    seed(1)
    wanted = consume(wrap(make(), 3), 9)[stop - 1 :]
    seed(1)
    loader = resumed(wrap(make(), 3), state_after(wrap(make(), 3), stop))
    before = seed(2)
    assert consume(loader, len(wanted)) == wanted
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


@by_name(
    "batch",
    {
        "large and padded": lambda n: torch.tensor([[0] * 32 + [n] * 32] * 1024),
        "an array beside a time": lambda n: {"x": np.full(2, n), "at": random.random()},
        "records": lambda n: [{"text": f"{n}"}],
        "bf16": lambda n: [torch.tensor(n, dtype=torch.bfloat16)],
    },
)
def test_a_stream_that_the_loop_has_placed_is_told_from_one_that_it_has_not(batch):
    state = state_after(wrap(map(batch, range(9)), 2), 4)
    for start in (0, 4):
        assert len(consume(resumed(wrap(map(batch, range(start, 9)), 2), state))) == 5


def test_a_generator_that_draws_at_random_goes_on_from_where_it_is():
    def draws(count):
        return wrap((torch.rand(2) for _ in range(count)), 2)

    torch.manual_seed(0)
    wanted = consume(draws(8))
    torch.manual_seed(0)
    assert consume(resumed(draws(4), state_after(draws(8), 4))) == wanted[4:]


@pytest.mark.parametrize("peeks", [False, True])
def test_an_iterator_that_lasts_for_several_passes_resumes_again_and_again(peeks):
    def build():
        loader = wrap(itertools.count(), 2)
        if peeks:
            next(iter(loader))
        return loader

    consume(loader := build(), 4)
    for trained in (6, 8, 10):
        loader = resumed(build(), state_after(loader, 2))
        assert consume(resumed(build(), loader.state_dict()), 1) == [trained + peeks]


def test_reading_past_goes_over_a_batch_that_fails_to_load():
    def build(bad):
        return wrap(map({n: n for n in range(6) if n != bad}.__getitem__, range(6)), 2)

    assert consume(resumed(build(bad=1), state_after(build(bad=None), 4))) == [4, 5]


def test_strict_false_never_reads_past():
    (loader := wrap(iter(range(9)), 2)).load_state_dict(
        state_after(wrap(iter(range(9)), 2), 5), strict=False
    )
    assert (loader.state.global_step, consume(loader)) == (2, list(range(9)))


def test_a_stream_that_ends_before_its_place_raises():
    loader = resumed(wrap(iter(range(3)), 2), state_after(wrap(iter(range(9)), 2), 4))
    with pytest.raises(AccumulationError, match="ends before the 4 batches.*strict=False"):
        consume(loader)


def test_an_order_that_depends_on_timing_raises():
    def build():
        return wrap(DataLoader(range(8), num_workers=2, in_order=False), 2)

    with pytest.raises(ValueError, match="in_order=True.*strict=False"):
        build().load_state_dict(state_after(build(), 2))
