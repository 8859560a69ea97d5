"""How loaders and streams are read: their lengths, their ends, and reading ahead."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from accumctx import AccumulationError, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_data,
    make_loader,
    make_model,
    sgd,
    train,
    train_on,
)


class Stream(IterableDataset):
    def __init__(self, items, claimed_length=None):
        self.items, self.claimed_length, self.read = items, claimed_length, 0

    def __iter__(self):
        for item in self.items:
            self.read += 1
            yield item

    def __len__(self):
        if self.claimed_length is None:
            raise TypeError("no length")
        return self.claimed_length


@pytest.mark.parametrize("claimed_length", [None, 3, 50])
def test_streams_with_no_length_or_a_wrong_one(claimed_length):
    batches = make_batches(7)
    loader = wrap(DataLoader(Stream(batches, claimed_length), batch_size=None), 3)
    assert_same(train(loader, 2), big_batch(chunked(batches, 3) * 2))
    with pytest.raises(TypeError, match="stop on loader.state.global_step"):
        loader.total_steps()


@pytest.mark.parametrize(
    ("tail", "read"), [("step", [2, 3, 3, 5, 6, 6, 7]), ("carry", [1, 2, 3, 4, 5, 6, 7])]
)
def test_a_stream_is_never_read_past_a_window(tail, read):
    stream = Stream(range(7))
    assert [stream.read for _ in wrap(stream, 3, tail=tail)] == read


def test_a_map_style_loader_is_never_read_ahead():
    fetched = []
    loader = wrap(DataLoader(range(7), collate_fn=fetched.append), 3)
    assert [(loader.state.end_of_dataloader, len(fetched)) for _ in loader] == [
        (n == 7, n) for n in range(1, 8)
    ]


@pytest.mark.parametrize("tail", ["step", "carry"])
def test_end_of_dataloader_on_a_stream(tail):
    loader = wrap(Stream(range(4)), 2, tail=tail)
    assert [(b, loader.state.end_of_dataloader) for b in loader] == [(n, n == 3) for n in range(4)]


def test_an_error_met_while_reading_ahead_waits_for_its_batch():
    def failing():
        yield "first"
        raise OSError("disk")

    batches = iter(wrap(failing(), 4))
    assert next(batches) == "first"
    with pytest.raises(OSError, match="disk"):
        next(batches)


def test_a_generator_loses_no_batch_to_a_break():
    loader = wrap((n for n in range(6)), 4)
    assert next(iter(loader)) == 0
    assert list(iter(loader)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("claimed", [2, 4])
def test_a_map_style_loader_with_a_wrong_length_raises(claimed):
    class Wrong(list):
        def __len__(self):
            return claimed

    with pytest.raises(AccumulationError, match="Correct its sampler's __len__"):
        train(wrap(DataLoader(make_data(3), batch_sampler=Wrong([[0], [1], [2]])), 2))


@pytest.mark.parametrize("tail", ["step", "carry"])
def test_the_loader_may_be_replaced_between_passes(tail):
    stages = [make_batches(3), make_batches(5, 3, seed=1)]
    model, loader = make_model(), wrap(stages[0], 2, tail=tail)
    optimizer = sgd(model)
    for stage in (stages[0], iter(stages[1])):
        loader.loader = stage
        for batch in loader:
            train_on(model, loader, batch, optimizer)
    apart = chunked(stages[0], 2) + chunked(stages[1], 2)
    assert_same(model, big_batch(apart if tail == "step" else chunked(itertools.chain(*stages), 2)))
    assert loader.state.epoch == 2


def test_attributes_read_through():
    data = make_data(8)
    sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    inner = DataLoader(data, 3, sampler=sampler)
    loader = wrap(inner, 2)
    loader.set_epoch(4)
    assert (loader.loader, loader.dataset, loader.sampler) == (inner, data, sampler)
    assert (loader.batch_sampler, loader.batch_size, len(loader)) == (inner.batch_sampler, 3, 3)
    assert sampler.epoch == 4
    with pytest.raises(AttributeError):
        loader.state.global_step = 1


def test_a_loader_that_keeps_one_endless_iterator():
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class MultiEpochs(DataLoader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            vars(self)["batch_sampler"] = Repeat(self.batch_sampler)
            self.endless = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            return itertools.islice(self.endless, len(self))

    model = train(wrap(MultiEpochs(make_data(9), 2), 3), 2)
    assert_same(model, big_batch(chunked(make_loader(9, 2), 3) * 2))


def test_a_sampler_whose_length_changes_as_each_pass_starts():
    class Repacking:
        def __init__(self):
            self.sizes, self.batches = iter([1, 4, 2]), [[0]] * 5

        def __iter__(self):
            self.batches = chunked(range(7), next(self.sizes))
            return iter(self.batches)

        def __len__(self):
            return len(self.batches)

    data = make_data(7)
    windows = [w for size in (1, 4, 2) for w in chunked(DataLoader(data, size), 3)]
    assert_same(train(wrap(DataLoader(data, batch_sampler=Repacking()), 3), 3), big_batch(windows))
