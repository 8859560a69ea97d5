"""Each sample counts once, however a loader evens out the ranks."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset

from accumctx import AccumulationError, accumulate, wrap
from tests.support import two_terms
from tests.support.launch import over
from tests.support.oracle import assert_same, big_batch, chunked, make_data, make_model, train


def shared_out(data, **options):
    return DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False, **options))


# With 1 a rank has nothing else, with 21 the repeat is a batch, and with 23 it shares one.
@over(*itertools.product([1, 21, 23], ["step", "carry"]), (23, "drop"))
def case_a_distributed_sampler_gives_the_big_batch(samples, tail):
    data = make_data(samples)
    rounds = list(DataLoader(data, 4))
    windows = chunked(rounds * 3, 3) if tail == "carry" else chunked(rounds, 3) * 3
    loader = wrap(shared_out(data), 3, tail=tail)
    assert_same(train(loader, 3, DDP(make_model())), big_batch(windows))
    assert len(loader) == len(rounds)


@over((21, 2), (23, 2), (23, 6))
def case_totals_count_no_repeat(samples, steps):
    data, model = make_data(samples), DDP(make_model())
    two_terms.train(wrap(shared_out(data), steps, totals=two_terms.count), model=model)
    assert_same(model, big_batch(chunked(DataLoader(data, 4), steps), two_terms.whole_loss))


def case_one_row_for_batch_norm_raises_on_every_rank_and_the_advice_works():
    def run(**options):
        warnings.filterwarnings("ignore", "BatchNorm in training mode")
        model, loader = DDP(nn.BatchNorm1d(3)), wrap(shared_out(torch.randn(7, 3), **options), 2)
        for batch in itertools.islice(loader, 1 if options else 2):
            with accumulate(model, loader) as micro:
                micro.backward(model(batch).square().mean())

    words = ["Rank 1 raised an error", "has one row.*drop_last=True"][dist.get_rank()]
    with pytest.raises(AccumulationError, match=words):
        run()
    run(drop_last=True)


@over(False, True)
def case_ranks_that_read_the_same_batches_raise(shuffle):
    with pytest.raises(AccumulationError, match=r"same batches.*sampler=range"):
        train(wrap(DataLoader(make_data(8), 2, shuffle), 2), model=DDP(make_model()))


def case_ranks_may_read_the_same_batches_from_a_sampler_of_their_own():
    data = make_data(8)
    model = train(wrap(DataLoader(data, 2, sampler=range(8)), 2), model=DDP(make_model()))
    assert_same(model, big_batch(chunked(DataLoader(data, 2), 2)))


def case_a_dataset_for_each_rank_needs_no_sampler():
    data = make_data(8)
    share = Subset(data, range(dist.get_rank(), 8, 2))
    model = train(wrap(DataLoader(share, 2), 2), model=DDP(make_model()))
    assert_same(model, big_batch([[data[:]]]))


def case_batches_that_differ_only_in_what_the_loop_pops_are_not_the_same():
    model = DDP(make_model())
    loader = wrap(DataLoader([{"x": torch.ones(3).double(), "text": f"{dist.get_rank()}"}]))
    for batch in loader:
        batch.pop("text")
        with accumulate(model, loader) as micro:
            micro.backward(model(batch["x"]).mean())
    assert micro.window_weight == 2
