"""What each rank makes of a DistributedSampler's repeats. tests/distributed puts them together."""

import copy
import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, get_worker_info

from accumctx import AccumulationError, accumulate, wrap
from tests.support.loaders import stateful
from tests.support.oracle import assert_same, big_batch, make_data, make_model, sgd, train_on
from tests.support.repeats import count, packed, trained_ids
from tests.support.tables import by_name


class ByLists(list):
    def __getitem__(self, ids):
        return packed(ids)


def with_stateful_sampler(sampler, size):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    own = StatefulDistributedSampler(sampler.dataset, sampler.num_replicas, sampler.rank)
    return stateful(sampler.dataset, size, sampler=own, collate_fn=packed)


def plain(sampler, size, kind=DataLoader, **options):
    return kind(sampler.dataset, size, sampler=sampler, collate_fn=packed, **options)


KINDS = {
    "plain": plain,
    "stateful": lambda sampler, size: plain(sampler, size, stateful),
    "stateful sampler": with_stateful_sampler,
    "lists of indices": lambda sampler, size: DataLoader(
        ByLists(sampler.dataset), None, sampler=BatchSampler(sampler, size, False)
    ),
}


@by_name("build", KINDS)
@pytest.mark.parametrize("totals", [None, count])
def test_the_ranks_together_train_on_each_sample_once(build, totals):
    for samples, ranks, size in itertools.product([1, 7, 8, 13], [2, 3], [1, 2, 3, 8]):
        samplers = [DistributedSampler(range(samples), ranks, rank) for rank in range(ranks)]
        loaders = [wrap(build(sampler, size), 2, totals=totals) for sampler in samplers]
        for epoch in range(2):
            for loader in loaders:
                loader.set_epoch(epoch)
            assert sorted(itertools.chain(*map(trained_ids, loaders))) == [*range(samples)]
        assert {len(loader) for loader in loaders} == {len(plain(samplers[0], size))}


@by_name("build", KINDS)
@pytest.mark.parametrize(("steps", "tail"), [(1, "step"), (2, "step"), (3, "carry")])
def test_a_resumed_pass_cuts_the_same_sample_though_the_loop_sets_no_epoch(build, steps, tail):
    def wrapped():
        return wrap(build(DistributedSampler(range(23), 2, 1), 3), steps, tail=tail)

    loader, states = wrapped(), []
    loader.set_epoch(5)
    ids = trained_ids(loader, lambda: states.append(copy.deepcopy(loader.state_dict())))
    assert len(ids) == 11
    for batches, state in enumerate(states, 1):
        (resumed := wrapped()).load_state_dict(state)
        assert trained_ids(resumed) == ids[batches // steps * steps * 3 :]


class OnlyInWorkers(list):
    def __getitem__(self, index):
        assert get_worker_info() is not None
        return index


def test_a_dataset_that_is_read_in_workers_is_never_read_outside_one():
    sampler = DistributedSampler(OnlyInWorkers(range(7)), 2, 1, shuffle=False)
    loader = wrap(plain(sampler, 2, num_workers=1, persistent_workers=True), 2)
    assert trained_ids(loader) == trained_ids(loader) == [1, 3, 5]


def test_cutting_draws_none_of_the_loops_random_numbers():
    inner = plain(DistributedSampler(range(7), 2, 1), 2)
    torch.manual_seed(0), list(inner)
    wanted = torch.get_rng_state()
    torch.manual_seed(0), trained_ids(wrap(inner, 2))
    assert torch.equal(torch.get_rng_state(), wanted)


def test_a_loader_that_drops_short_batches_yields_none():
    inner = plain(DistributedSampler(range(7), 2, 1, shuffle=False), 2, drop_last=True)
    assert trained_ids(wrap(inner, 2)) == [1, 3]


def test_an_evaluation_keeps_the_ranks_batches_of_one_size():
    inner = plain(DistributedSampler(range(7), 2, 1, shuffle=False), 2)
    assert [batch["ids"].tolist() for batch in wrap(inner, 2)] == [[[1, 3]], [[0, 5]]]


def test_a_cut_batch_of_a_custom_collate_function_is_counted():
    data, model = make_data(7), make_model()
    sampler = DistributedSampler(data, 2, 1, shuffle=False)
    collate = torch.utils.data.default_collate
    loader = wrap(DataLoader(data, 2, sampler=sampler, collate_fn=lambda rows: collate(rows)), 2)
    for batch in loader:
        train_on(model, loader, batch, sgd(model))
    assert_same(model, big_batch([[data[1::2]]]))


def test_a_subclass_that_pads_in_its_own_way_loses_no_sample():
    class InRuns(DistributedSampler):
        def __iter__(self):
            return iter([[0, 1, 2], [3, 4, 5], [6, 0, 1]][self.rank])

    assert trained_ids(wrap(plain(InRuns(range(7), 3, 1), 2), 2)) == [3, 4, 5]


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Reshaping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Buckets(BatchSampler):
    pass


@by_name(
    "build",
    {
        "prefetcher": lambda sampler: Prefetcher(plain(sampler, 2)),
        "own __iter__": lambda sampler: plain(sampler, 2, Reshaping),
        "out of order": lambda sampler: plain(sampler, 2, in_order=False),
        "own batch sampler": lambda sampler: DataLoader(
            range(7), batch_sampler=Buckets(sampler, 2, False), collate_fn=packed
        ),
    },
)
@pytest.mark.parametrize("rank", [0, 1])
def test_repeats_that_cannot_be_found_raise_at_every_ranks_first_block(build, rank):
    loader = wrap(build(DistributedSampler(range(7), 2, rank)), 2)
    assert len(list(iter(loader))) == 2
    with pytest.raises(AccumulationError, match=r"DistributedSampler\(..., drop_last=True\)"):
        for _ in loader:
            accumulate(make_model(), loader).__enter__()
    sampler = DistributedSampler(range(7), 2, rank, shuffle=False, drop_last=True)
    assert trained_ids(wrap(build(sampler), 2)) == [*range(rank, 6, 2)]
