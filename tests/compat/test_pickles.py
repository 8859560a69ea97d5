"""Objects that 0.1.0 pickled must load and work in every later release.

Their pickles name `accumctx._sampler`, `accumctx._check` and `accumctx._errors`, and hold private
fields. The fixture maps a name to such a pickle and to what the object showed at the time. It was
written by running this module with `python -m`, with `accumctx/` as released in 0.1.0, and is never
rewritten.
"""

import copy
import itertools
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accumctx import AccumulationError, AccumulationWarning, CheckReport, WindowSampler, check, wrap
from tests.support.oracle import assert_same, big_batch, make_data, make_model, sgd, train, train_on

FIXTURE = Path(__file__).parents[1] / "fixtures/pickles_0_1_0.pkl"
DATA = make_data(13)
WINDOW_SIZE = 5
LENGTHS = [3, 9, 1, 7, 7, 2, 10, 4, 6, 1, 8, 5, 2]
SETTINGS = {
    "plain": {"batch_size": 2},
    "in order": {"shuffle": False, "drop_last": True},
    "lengths": {"batch_size": 2, "lengths": LENGTHS, "seed": 7},
    "max_tokens": {"max_tokens": 14, "lengths": LENGTHS, "group_by_length": True},
    "second rank": {"batch_size": 2, "lengths": LENGTHS, "rank": 1, "world_size": 2},
}
# What was done to a sampler before it was pickled, and the epoch that it reads next.
NEXT_EPOCH = {"new": 0, "set_epoch": 3, "two passes of wrap": 2, "in a pass of wrap": 1}
SAMPLERS = [
    (settings, past)
    for settings, past in itertools.product(SETTINGS, NEXT_EPOCH)
    if settings != "second rank" or "wrap" not in past
]
ONE_PROCESS = [(settings, past) for settings, past in SAMPLERS if settings != "second rank"]


def new_sampler(settings):
    return WindowSampler(DATA, WINDOW_SIZE, **SETTINGS[settings])


def wrapped(sampler):
    return wrap(DataLoader(DATA, batch_sampler=sampler))


def shown(thing):
    """Plain data on all that a user can see of it."""
    if isinstance(thing, WindowSampler):
        return repr(thing), len(thing), list(thing)
    if isinstance(thing, CheckReport):
        return repr(thing), str(thing), thing.ok, thing.relative_error, thing.causes
    return repr(thing), str(thing), thing.args


def things_to_record():
    for settings, past in SAMPLERS:
        sampler = new_sampler(settings)
        if past == "set_epoch":
            sampler.set_epoch(3)
            len(sampler)  # with max_tokens, it remembers this count
        elif past == "two passes of wrap":
            train(wrapped(sampler), 2)
        elif past == "in a pass of wrap":
            model, loader = make_model(), wrapped(sampler)
            batches = iter(loader)
            train_on(model, loader, next(batches), sgd(model))
        yield f"{settings}, {past}", sampler

    torch.manual_seed(0)
    for name, layer in {"good report": nn.Tanh(), "bad report": nn.BatchNorm1d(4)}.items():
        model = nn.Sequential(nn.Linear(3, 4), layer, nn.Linear(4, 1))
        yield name, check(model, lambda model, x: model(x).exp().mean(), torch.randn(16, 3), 4)
    yield "error", AccumulationError("The loop went wrong.")
    yield "warning", AccumulationWarning("The loop may go wrong.")


if __name__ == "__main__":
    recorded = {name: (pickle.dumps(thing), shown(thing)) for name, thing in things_to_record()}
    with FIXTURE.open("xb") as file:
        pickle.dump(recorded, file)

RELEASED = pickle.loads(FIXTURE.read_bytes())


def load(*name):
    return pickle.loads(RELEASED[", ".join(name)][0])


@pytest.mark.parametrize("name", RELEASED)
def test_it_shows_what_it_did_and_can_be_pickled_and_copied_again(name):
    thing = load(name)
    for each in (thing, pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)):
        assert shown(each) == RELEASED[name][1]


@pytest.mark.parametrize(("settings", "past"), SAMPLERS)
def test_a_sampler_gives_a_new_ones_order_in_other_epochs(settings, past):
    old, new = load(settings, past), new_sampler(settings)
    assert type(old) is WindowSampler
    for epoch in (NEXT_EPOCH[past], 5, 0):
        old.set_epoch(epoch)
        new.set_epoch(epoch)
        assert shown(old) == shown(new)


def unsplit_windows(settings, epochs):
    unsplit = SETTINGS[settings] | {"batch_size": None, "max_tokens": None}
    sampler = WindowSampler(DATA, WINDOW_SIZE, **unsplit)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        yield from ([DATA[window]] for window in sampler)


@pytest.mark.parametrize(("settings", "past"), ONE_PROCESS)
def test_a_sampler_trains_on_from_its_epoch(settings, past):
    loader, first = wrapped(load(settings, past)), NEXT_EPOCH[past]
    windows = list(unsplit_windows(settings, [first, first + 1]))
    assert_same(train(loader, 2), big_batch(windows))
    assert loader.state.global_step == loader.total_steps(2) == len(windows)


@pytest.mark.parametrize(("settings", "past"), ONE_PROCESS)
def test_a_sampler_takes_the_checkpoint_of_a_new_one(settings, past):
    saved, loader = wrapped(new_sampler(settings)), wrapped(load(settings, past))
    train(saved)
    loader.load_state_dict(saved.state_dict())
    assert loader.state_dict() == saved.state_dict()
    assert_same(train(loader), big_batch(unsplit_windows(settings, [1])))


def test_reports_keep_their_verdicts():
    good, bad = load("good report"), load("bad report")
    assert type(good) is type(bad) is CheckReport
    assert (good.ok, good.causes, bad.ok, bad.causes) == (True, [], False, ["batch_norm"])
    assert good == load("good report") != bad


def test_the_error_is_caught_and_the_warning_filtered_by_their_public_names():
    with pytest.raises(AccumulationError, match="went wrong"):
        raise load("error")
    with pytest.warns(AccumulationWarning, match="may go wrong"):
        warnings.warn(load("warning"), stacklevel=1)
