"""Loaders that hand on a DataLoader's batches train and resume as that DataLoader does."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from accumctx import AccumulationWarning, wrap
from tests.support.loaders import DATA, LOADERS, PERSISTENT, Subclassed, Unsized, stateful
from tests.support.oracle import assert_same, big_batch, chunked, make_model, sgd, train, train_on
from tests.support.resuming import Job
from tests.support.tables import by_name


class CopiesFields:
    """Has a copy of the DataLoader's fields, and sets the sampler's epoch by itself."""

    def __init__(self, inner):
        vars(self).update(vars(inner), inner=inner, _num_iter_calls=0)

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        self.sampler.set_epoch(self._num_iter_calls)
        self._num_iter_calls += 1
        yield from self.inner


class ClaimsClass:
    """Passes for the DataLoader, reads one batch ahead, and has a state only if that has one."""

    def __init__(self, inner):
        self.inner, self.iteration = inner, 0
        self.keep_state(False)

    @property
    def __class__(self):
        return type(self.inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def keep_state(self, finished):
        if hasattr(self.inner, "state_dict"):
            self.dl_state_dict = self.inner.state_dict() | {"_iterator_finished": finished}

    def state_dict(self):
        return self.dl_state_dict

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def __iter__(self):
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.iteration)
        batches = iter(self.inner)
        following = next(batches)
        while following is not None:
            self.keep_state(False)
            batch, following = following, next(batches, None)
            if following is None:
                self.keep_state(True)
            yield batch
        self.iteration += 1


def by_epoch(kind=DataLoader):
    return kind(DATA, 2, sampler=DistributedSampler(DATA, 1, 0))


STAND_INS = {
    "copied fields": lambda: CopiesFields(by_epoch()),
    "claimed class": lambda: ClaimsClass(DataLoader(DATA, 2, shuffle=True)),
    "claimed class, by epoch": lambda: ClaimsClass(by_epoch()),
    "claimed class, with state": lambda: ClaimsClass(stateful(DATA, 2, shuffle=True)),
    "claimed class, with state, by epoch": lambda: ClaimsClass(by_epoch(stateful)),
}


@by_name("make", STAND_INS)
def test_it_trains_and_knows_its_total_steps(make):
    torch.manual_seed(0)
    plain = make()
    windows = [window for _ in range(2) for window in chunked(iter(plain), 3)]
    torch.manual_seed(0)
    loader = wrap(make(), 3)
    assert_same(train(loader, 2), big_batch(windows))
    assert loader.total_steps(2) == 6


def assert_resumes(monkeypatch, make, stride):
    monkeypatch.setitem(LOADERS, "this", make)
    job, saves = Job("this"), []
    wanted, _ = job.run(saves=saves)
    for checkpoint in [state for moment, state in saves if moment.endswith("end")][::stride]:
        assert_same(job.run(checkpoint)[0], wanted)


@by_name("make", STAND_INS)
def test_it_resumes(monkeypatch, make):
    assert_resumes(monkeypatch, make, 1)


@pytest.mark.slow
def test_a_subclass_with_persistent_workers_resumes(monkeypatch):
    assert_resumes(monkeypatch, lambda: Subclassed(DATA, 2, shuffle=True, **PERSISTENT), 4)


def test_a_resume_of_one_endless_shuffled_iterator_raises():
    class Endless(DataLoader):
        def __init__(self, shuffle):
            super().__init__(DATA, 2, shuffle)
            self.batches = (batch for _ in range(9) for batch in DataLoader.__iter__(self))

        def __iter__(self):
            return (next(self.batches) for _ in range(len(self)))

    train(loader := wrap(Endless(shuffle=True), 2))
    with pytest.raises(ValueError, match="order cannot be repeated.*strict=False"):
        wrap(Endless(shuffle=True), 2).load_state_dict(loader.state_dict())
    train(loader := wrap(Endless(shuffle=False), 2))
    wrap(Endless(shuffle=False), 2).load_state_dict(loader.state_dict())


def test_a_loader_whose_own_state_leaves_out_its_order_resumes(monkeypatch):
    assert_resumes(monkeypatch, lambda: stateful(DATA, 2, sampler=RandomSampler(DATA)), 1)


def test_it_resumes_over_a_window_sampler(monkeypatch):
    class SetsEpoch(ClaimsClass):
        def __iter__(self):
            self.batch_sampler.set_epoch(self.iteration)
            yield from self.inner
            self.iteration += 1

    monkeypatch.setitem(LOADERS, "planned here", lambda: SetsEpoch(LOADERS["planned"]()))
    job, saves = Job("planned here"), []
    wanted, _ = job.run(saves=saves)
    for _, checkpoint in saves[::7]:
        assert_same(job.run(checkpoint)[0], wanted)


@pytest.mark.parametrize("batches_read", [3, 7])
@by_name(
    ("old", "new"),
    {
        "a stream": (lambda: Unsized(by_epoch()), lambda: CopiesFields(by_epoch())),
        "its own state": (
            lambda: stateful(DATA, 2, shuffle=True),
            lambda: stateful(DATA, 2, sampler=RandomSampler(DATA)),
        ),
    },
)
def test_a_state_from_when_it_was_read_in_another_way_loads(old, new, batches_read):
    model, old, loader = make_model(), wrap(old(), 3), wrap(new(), 3)
    for batch in itertools.islice(old, batches_read):
        train_on(model, old, batch, sgd(model))
        state = old.state_dict()
    in_mid_pass = batches_read < 7
    with pytest.warns(AccumulationWarning, match="afresh") if in_mid_pass else nullcontext():
        loader.load_state_dict(state)
    assert loader.state.global_step == old.state.global_step
    assert len(list(iter(loader))) == (7 if in_mid_pass else 0)
