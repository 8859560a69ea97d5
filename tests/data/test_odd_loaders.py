"""Whatever a plain `for` can read, `wrap` reads, with the same batches in the same order."""

import gc
import io
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from accumctx import (
    AccumulationError,
    AccumulationLoader,
    AccumulationWarning,
    WindowSampler,
    accumulate,
    wrap,
)
from tests.support.loaders import StatefulStream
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
from tests.support.tables import by_name

IDS = torch.arange(8)


class Rewinding:
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 8:
            raise StopIteration
        self.at += 2
        return [self.at - 2, self.at - 1]


class RefusesLength(Rewinding):
    def __len__(self):
        raise ValueError("not known")


class Backwards(list):
    def __iter__(self):
        return reversed(self)


class ByIndex:
    def __getitem__(self, index):
        return IDS[index]

    def __len__(self):
        raise NotImplementedError


class Uninitialised(DataLoader):
    def __init__(self):
        pass

    def __iter__(self):
        return iter(IDS)


@by_name(
    "make",
    {
        "a sampler that is its own iterator": lambda: DataLoader(IDS, batch_sampler=Rewinding()),
        "a sampler that refuses len": lambda: DataLoader(IDS, batch_sampler=RefusesLength()),
        "a tensor as the sampler": lambda: DataLoader(IDS, None, sampler=IDS.flip(0)),
        "a list with its own order": lambda: Backwards(IDS),
        "a dataset that refuses len": ByIndex,
        "a DataLoader in name only": Uninitialised,
    },
)
def test_the_batches_are_the_plain_loops(make):
    loader, wanted = wrap(make(), 3), [batch.tolist() for batch in make()]
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == wanted


class GoesOn:
    def __init__(self):
        self.passes = self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        return self.at


class CountsAndRewinds(GoesOn):
    def __iter__(self):
        self.passes += 1
        self.at = 0
        return self


class SavesItsPlace(GoesOn):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class SharesAnIterator:
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return self.numbers


@pytest.mark.parametrize("kind", [GoesOn, CountsAndRewinds, SavesItsPlace, SharesAnIterator])
def test_a_break_in_mid_window_loses_and_adds_no_batch(kind):
    def read(loader):
        return [list(itertools.islice(loader, 2)) for _ in range(3)]

    assert read(wrap(kind(), 4)) == read(kind())


class Corrupt:
    """Ready-made batches, of which one cannot be loaded."""

    def __init__(self, bad):
        self.batches, self.bad = make_batches(6), bad

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("corrupt")
        return self.batches[index]


def train_past_errors(loader):
    model, batches, errors = make_model(), iter(loader), 0
    optimizer = sgd(model)
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return model, errors
        except OSError:
            errors += 1
        else:
            train_on(model, loader, batch, optimizer)


@by_name(
    "make",
    {
        "DataLoader": lambda data: DataLoader(data, None),
        "own sampler": lambda data: DataLoader(data, None, sampler=range(6)),
        "sequence": lambda data: data,
        "stream": lambda data: map(data.__getitem__, range(6)),
    },
)
@pytest.mark.parametrize("bad", [0, 4, 5])
def test_a_batch_that_fails_to_load_counts_as_skipped(make, bad):
    data = Corrupt(bad)
    windows = [[0, 1, 2], [3, 4, 5]]
    model, errors = train_past_errors(wrap(make(data), 3))
    assert errors == 1
    assert_same(model, big_batch([[data[n] for n in ids if n != bad] for ids in windows]))


def test_a_loader_that_an_error_ends_short_of_its_length_raises():
    class Generating(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(AccumulationError, match="If an error cut it short"):
        train_past_errors(wrap(Generating(Corrupt(1), None), 3))


@pytest.mark.parametrize("ending", ["dropped", "closed"])
@pytest.mark.parametrize("bad", [0, 1, None])
def test_the_loaders_iterator_is_freed_without_the_collector(ending, bad):
    class Watched:
        def __iter__(self):
            iterator = iter(DataLoader(Corrupt(bad), None))
            self.iterator = weakref.ref(iterator)
            return iterator

    loader = wrap(Watched(), 3)
    gc.disable()
    try:
        batches = iter(loader)
        try:
            next(batches)
        except OSError:
            assert bad == 0
        assert loader.iterator() is not None
        if ending == "closed":
            batches.close()
            assert list(batches) == []
        else:
            del batches
        assert loader.iterator() is None
    finally:
        gc.enable()


def npz(number):
    np.savez(file := io.BytesIO(), ids=np.full(2, number))
    return np.load(io.BytesIO(file.getvalue()))


def test_lazy_batches_are_not_taken_for_reused_buffers():
    assert [batch["ids"][0] for batch in wrap(map(npz, range(4)), 3)] == [0, 1, 2, 3]


def test_public_attributes_read_and_write_through():
    inner = GoesOn()
    inner._private = 1
    loader = wrap(inner, 2)
    loader.at, loader.note = 10, "mine"
    assert (inner.at, loader.passes, loader.note) == (10, 0, "mine")
    assert not hasattr(inner, "note") and not hasattr(loader, "_private")
    over_a_list = wrap([1])
    over_a_list.count = 3
    assert over_a_list.count == 3


class ReadOnce:
    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


@by_name(
    "once",
    {
        "generator": lambda loader: (batch for batch in loader),
        "map": lambda loader: map(tuple, loader),
        "iter": iter,
        "class": ReadOnce,
    },
)
@pytest.mark.parametrize("tail", ["step", "carry"])
def test_a_used_up_iterator_raises_and_the_advice_works(once, tail):
    inner, model = make_loader(8, 2), make_model()
    loader, optimizer = wrap(once(inner), 2, tail=tail), sgd(model)

    def one_pass():
        for batch in loader:
            train_on(model, loader, batch, optimizer)

    one_pass()
    for _ in range(2):
        with pytest.raises(AccumulationError, match=r"only once.*train.loader = zip\(a, b\)"):
            one_pass()
    loader.loader = once(inner)
    one_pass()
    assert_same(model, big_batch(chunked(inner, 2) * 2))
    assert loader.state.epoch == 2


def test_the_pass_that_finds_a_generators_end_may_be_empty():
    loader = wrap((n for n in range(4)), 2)
    assert [list(itertools.islice(loader, 2)) for _ in range(3)] == [[0, 1], [2, 3], []]
    with pytest.raises(AccumulationError, match="only once"):
        next(iter(loader))


def test_an_iterator_that_never_had_a_batch_is_not_used_up():
    loader = wrap(iter([]), 2)
    assert list(iter(loader)) == list(iter(loader)) == []


def test_an_iterator_that_rewinds_itself_may_have_an_empty_pass():
    class Rounds(ReadOnce):
        def __init__(self, *rounds):
            self.rounds = iter(rounds)

        def __iter__(self):
            self.batches = iter(next(self.rounds))
            return self

    loader = wrap(Rounds([0, 1], [], [2]), 2)
    assert [list(iter(loader)) for _ in range(3)] == [[0, 1], [], [2]]


def passed_on(loader):
    yield from loader


@by_name(
    "hide",
    {
        "expression": lambda loader: (batch for batch in loader),
        "function": passed_on,
        "map": lambda loader: map(list, loader),
        "islice of zip": lambda loader: itertools.islice(zip(loader, IDS, strict=False), 2),
        "iter": iter,
    },
)
def test_a_hidden_window_sampler_raises(hide):
    with pytest.raises(AccumulationError, match="reads from a WindowSampler.*Wrap the DataLoader"):
        wrap(hide(DataLoader(IDS, batch_sampler=WindowSampler(8, 4, batch_size=2))))
    assert next(iter(wrap(hide(DataLoader(IDS, 2))))) is not None


def test_a_window_sampler_that_another_wrapped_loader_follows_is_not_hidden():
    inner = wrap(DataLoader(IDS, batch_sampler=WindowSampler(8, 4, batch_size=2, shuffle=False)))
    assert torch.cat(list(iter(wrap(batch for batch in inner)))).equal(IDS)


def test_a_prefetcher_that_holds_the_loader_follows_its_window_sampler():
    class Prefetcher(ReadOnce):
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            self.batches = iter(list(self.loader))
            return self

    data = make_data(8)
    sampler = WindowSampler(data, 5, batch_size=2, shuffle=False)
    loader = wrap(Prefetcher(DataLoader(data, batch_sampler=sampler)))
    assert_same(train(loader, 2), big_batch([[data[:5]], [data[5:]]] * 2))


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_pass_whose_first_block_comes_late_saves_its_place(looks_ahead):
    model, loader, resumed = make_model(), wrap(StatefulStream(), 1), wrap(StatefulStream(), 1)
    batches = iter(loader)
    batch = [next(batches) for _ in range(3)][-1]
    assert not (looks_ahead and loader.state.end_of_dataloader)
    train_on(model, loader, batch, sgd(model))
    resumed.load_state_dict(loader.state_dict())
    assert len(list(iter(resumed))) == 4


def test_a_state_dict_that_fails_does_not_stop_training():
    class Broken(DataLoader):
        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    batches = make_batches(4)
    model, loader, resumed = make_model(), *(wrap(Broken(batches, None), 2) for _ in range(2))
    with pytest.warns(AccumulationWarning, match="could not be taken"):
        for batch in itertools.islice(loader, 2):
            train_on(model, loader, batch, sgd(model))
    assert_same(model, big_batch([batches[:2]]))
    with pytest.raises(ValueError, match="had failed.*strict=False"):
        resumed.load_state_dict(loader.state_dict())
    resumed.load_state_dict(loader.state_dict(), strict=False)
    with pytest.warns(AccumulationWarning, match="could not be taken"):
        assert_same(train(resumed), big_batch(chunked(batches, 2)))


def test_a_batch_is_counted_before_the_loop_pops_from_it_whatever_came_before():
    model, weights = torch.nn.Linear(1, 1), []
    loader = wrap([{"x": torch.ones(3, 1, dtype=model.weight.dtype)} for _ in range(4)], 2)
    for batch in loader:
        x = batch.pop("x")
        with accumulate(model, loader) as micro:
            micro.backward(model(x).mean(), None if loader.state.global_step else 3)
            micro.step(sgd(model))
        if micro.sync_gradients:
            weights.append(micro.window_weight)
    assert weights == [6, 6]


def test_counting_never_raises():
    class Refusing(dict):
        def values(self):
            raise OSError

    assert len(list(wrap([IDS, Refusing()]))) == 2


def first_sample(items):
    return [field[:1] for field in items[0]]


@pytest.mark.parametrize("bad", [0, 1])
def test_a_window_sampler_goes_on_after_a_batch_that_fails_to_load(bad):
    data, sampler = Corrupt(bad), WindowSampler(6, 3, batch_size=1, shuffle=False)
    loader = wrap(DataLoader(data, batch_sampler=sampler, collate_fn=first_sample))
    model, batches = make_model(), iter(loader)
    optimizer = sgd(model)
    for number in range(6):
        if number == bad:
            with pytest.raises(OSError, match="corrupt"):
                next(batches)
        else:
            train_on(model, loader, next(batches), optimizer)
    windows = [[first_sample([data[n]]) for n in ids] for ids in ([1 - bad, 2], [3, 4, 5])]
    assert_same(model, big_batch(windows))


def test_a_subclass_keeps_its_own_attributes():
    class Own(AccumulationLoader):
        def __init__(self, loader):
            super().__init__(loader, 2)
            self.generator, self.drop_last = "mine", True

    loader = Own(DataLoader(range(3), 2))
    assert (loader.generator, loader.loader.generator, len(list(loader))) == ("mine", None, 2)
