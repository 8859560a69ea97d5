"""Under `totals=` a loader is read one window at a time, and is otherwise read as ever."""

import copy
import itertools
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.loaders import DATA, LOADERS, Samples, Unsized
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    flat,
    make_loader,
    make_model,
    sgd,
)
from tests.support.states import consume, state_after
from tests.support.two_terms import count, share_of_loss, train, train_on, whole_loss

BATCHES = list(make_loader(13, 2))
WINDOWS = chunked(BATCHES, 3)
SLOW = ["workers", "persistent", "stateful workers", "planned persistent"]
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW)) for kind in LOADERS]


def ramp(step):
    return 1 + step % 4


def wrapped(kind, steps=3, **options):
    torch.manual_seed(0), random.seed(0)
    return wrap(LOADERS[kind](), None if "planned" in kind else steps, **options)


def plain_windows(loader, passes):
    """The windows of a loader that has no totals."""
    parameter, windows = torch.ones(1, requires_grad=True), [[]]
    for _ in range(passes):
        for batch in loader:
            windows[-1].append(batch)
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), 1)
            if micro.sync_gradients:
                windows.append([])
    return windows[:-1]


class Sized:
    """Makes its batches as they are asked for, and has a length."""

    def __init__(self, make, length):
        self.make, self.length = make, length

    def __iter__(self):
        return self.make()

    def __len__(self):
        return self.length


def as_loader(make, length, sized):
    return Sized(make, length) if sized else make()


both_kinds = pytest.mark.parametrize("sized", [False, True], ids=["stream", "sized"])


# Windows


@pytest.mark.parametrize(
    ("steps", "tail"), [*itertools.product([1, 3, 7, ramp], ["step", "drop"]), (9, "step")]
)
def test_tails_ramps_and_lengths_are_as_without_totals(steps, tail):
    plain = wrap(BATCHES, steps, tail=tail)
    loader = wrap(BATCHES, steps, tail=tail, totals=count)
    assert (len(loader), loader.total_steps(2)) == (len(plain), plain.total_steps(2))
    model, _ = train(loader, 2)
    assert loader.state.global_step == plain.total_steps(2)
    assert_same(model, big_batch(plain_windows(plain, 2), whole_loss))


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 9])
def test_a_stream_closes_its_short_window(steps):
    model, _ = train(wrap(Unsized(BATCHES), steps, totals=count), 2)
    assert_same(model, big_batch(chunked(BATCHES, steps) * 2, whole_loss))


def test_a_stream_on_a_ramp():
    windows = [BATCHES[:1], BATCHES[1:3], BATCHES[3:6], BATCHES[6:]]
    assert_same(train(wrap(iter(BATCHES), ramp, totals=count))[0], big_batch(windows, whole_loss))


@pytest.mark.slow
def test_a_stream_from_a_worker():
    loader = wrap(DataLoader(Samples(), 2, num_workers=1), 3, totals=count)
    assert_same(train(loader)[0], big_batch(WINDOWS, whole_loss))


def test_an_empty_stream_counts_nothing():
    assert list(wrap(iter([]), 3, totals=count)) == []


@pytest.mark.parametrize("caps", [{"batch_size": 1}, {"batch_size": 4}, {"max_tokens": 14}])
def test_a_window_sampler_at_any_split(caps):
    sampler = WindowSampler(DATA, 5, lengths=DATA.tensors[2].sum(1), shuffle=False, **caps)
    model, _ = train(wrap(DataLoader(DATA, batch_sampler=sampler), totals=count), 2)
    assert_same(model, big_batch(chunked(make_loader(13, 5), 1) * 2, whole_loss))


def test_a_loop_may_empty_its_batches():
    batches = [dict(enumerate(batch)) for batch in BATCHES]
    model, loader = make_model(), wrap(batches, 3, totals=count)
    optimizer = sgd(model)
    for batch in loader:
        train_on(model, loader, [batch.pop(n) for n in range(3)], optimizer)
    assert_same(model, big_batch(WINDOWS, whole_loss))


# How far it reads


@both_kinds
@pytest.mark.parametrize(
    ("steps", "wanted"),
    [(1, [1, 2, 3, 4, 5, 6, 7]), (3, [3, 3, 3, 6, 6, 6, 7]), (ramp, [1, 3, 3, 6, 6, 6, 7])],
)
def test_it_reads_and_counts_each_window_once_and_holds_no_other(steps, wanted, sized):
    def make():
        for batch in BATCHES:
            fresh = copy.deepcopy(batch)
            made.append(weakref.ref(fresh[0]))
            yield fresh

    def counting(batch):
        counted.append(len(made))
        return count(batch)

    model, made, counted, read = make_model(), [], [], []
    loader, optimizer = wrap(as_loader(make, 7, sized), steps, totals=counting), sgd(model)
    for place, batch in enumerate(loader):
        window_start = place - loader.state.micro_step
        assert all(each() is None for each in made[:window_start])
        train_on(model, loader, batch, optimizer)
        read.append(len(made))
    assert read == counted == wanted


@both_kinds
def test_batches_made_by_the_model_come_from_the_updated_weights(sized):
    def rollout(model, batch):
        return [batch[0], model(batch[0]).detach().squeeze(-1).sin() + 1, batch[2]]

    model, wanted = make_model(), make_model()
    rollouts = as_loader(lambda: (rollout(model, batch) for batch in BATCHES), 7, sized)
    loader, optimizer = wrap(rollouts, 3, totals=count), sgd(model)
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(WINDOWS, lambda m, b: whole_loss(m, rollout(m, b)), wanted))


def test_a_generator_left_at_a_windows_end_goes_on_where_it_was():
    model, loader = make_model(), wrap((batch for batch in BATCHES), 3, totals=count)
    optimizer = sgd(model)
    for _ in WINDOWS:
        for batch in loader:
            if train_on(model, loader, batch, optimizer).sync_gradients:
                break
    assert_same(model, big_batch(WINDOWS, whole_loss))


@pytest.mark.parametrize("taken", [1, 2, 4])
def test_a_generator_left_in_mid_window_keeps_what_was_read_ahead(taken):
    model, loader = make_model(), wrap((batch for batch in BATCHES), 3, totals=count)
    optimizer = sgd(model)
    for batch in itertools.islice(loader, taken):
        train_on(model, loader, batch, optimizer)
    optimizer.zero_grad()
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    windows = WINDOWS[: taken // 3] + chunked(BATCHES[taken:], 3)
    assert_same(model, big_batch(windows, whole_loss))


@pytest.mark.parametrize("peeks", [1, 2, 5])
def test_a_peek_at_a_generator_takes_one_batch(peeks):
    loader = wrap((batch for batch in BATCHES), 3, totals=count)
    for place in range(peeks):
        assert torch.equal(next(iter(loader))[0], BATCHES[place][0])
    assert_same(train(loader)[0], big_batch(chunked(BATCHES[peeks:], 3), whole_loss))


@pytest.mark.parametrize("over", ["itself", "another"])
@pytest.mark.parametrize("kind", ["sequence", "stream", "planned"])
def test_a_nested_evaluation_changes_nothing(kind, over):
    def make(**options):
        return (
            wrap(Unsized(BATCHES), 3, **options) if kind == "stream" else wrapped(kind, **options)
        )

    model, loader = make_model(), make(totals=count)
    optimizer, held_out = sgd(model), loader if over == "itself" else make(totals=count)
    for _ in range(2):
        for batch in loader:
            with accumulate(model, loader) as micro:
                assert sum(len(each[0]) for each in held_out) == 13
                micro.backward(share_of_loss(model, batch, micro.totals), reduction="sum")
                micro.step(optimizer)
            next(iter(held_out))
    assert_same(model, big_batch(plain_windows(make(), 2), whole_loss))


# Loaders that go wrong


class Unreadable:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, place):
        if place == self.bad:
            raise OSError(place)
        return BATCHES[place]


def train_past_errors(loader, model):
    optimizer, batches, failed = sgd(model), iter(loader), []
    for place in itertools.count():
        try:
            batch = next(batches)
        except OSError:
            failed.append(place)
        except StopIteration:
            return failed
        else:
            train_on(model, loader, batch, optimizer)


@pytest.mark.parametrize("bad", [0, 1, 3, 4])
def test_a_batch_that_fails_to_load_raises_in_its_turn_and_is_not_counted(bad):
    model, loader = make_model(), wrap(DataLoader(Unreadable(bad), None), 3, totals=count)
    assert train_past_errors(loader, model) == [bad]
    windows = [[batch for batch in window if batch is not BATCHES[bad]] for window in WINDOWS]
    assert_same(model, big_batch(windows, whole_loss))


def test_a_closing_batch_that_fails_to_load_has_been_skipped():
    model, loader = make_model(), wrap(DataLoader(Unreadable(5), None), 3, totals=count)
    with pytest.raises(AccumulationError, match="closes a window was skipped"):
        train_past_errors(loader, model)
    assert_same(model, big_batch(WINDOWS[:1], whole_loss))


@pytest.mark.parametrize("claimed", [5, 8])
def test_a_sampler_with_a_wrong_length_gets_the_usual_error(claimed):
    sampler = Sized(lambda: iter(range(7)), claimed)
    with pytest.raises(AccumulationError, match=f"len.loader. is {claimed}"):
        train(wrap(DataLoader(BATCHES, None, sampler=sampler), 3, totals=count))


# Checkpoints


def run(kind, checkpoint=None, saves=None, **options):
    """Two epochs. Appends a checkpoint to `saves` after each micro-batch and each pass."""
    model, loader = make_model(), wrapped(kind, totals=count, **options)
    parts = model, (optimizer := sgd(model)), loader
    if checkpoint is not None:
        *states, torch_rng, python_rng = copy.deepcopy(checkpoint)
        torch.set_rng_state(torch_rng), random.setstate(python_rng)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    def save():
        if saves is not None:
            states = [part.state_dict() for part in parts]
            saves.append(copy.deepcopy([*states, torch.get_rng_state(), random.getstate()]))

    for _ in range(loader.state.epoch, 2):
        for batch in loader:
            train_on(model, loader, batch, optimizer)
            save()
        save()
    return model, loader.state.global_step


def assert_resumes(kind, **options):
    windows = plain_windows(wrapped(kind, **options), 2)
    wanted, _ = run(kind, saves=(saves := []), **options)
    assert_same(wanted, big_batch(windows, whole_loss))
    for checkpoint in saves:
        model, global_step = run(kind, checkpoint, **options)
        assert global_step == len(windows)
        assert torch.equal(flat(model), flat(wanted))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_kind_of_loader_trains_exactly_and_resumes_from_every_micro_batch(kind):
    assert_resumes(kind)


@pytest.mark.parametrize(
    ("kind", "steps", "tail"),
    [
        *itertools.product(["shuffled", "stateful"], [3, ramp], ["drop"]),
        *itertools.product(
            ["shuffled", "stateful stream", "stateful iterable"], [ramp, 7], ["step"]
        ),
    ],
)
@pytest.mark.slow
def test_tails_and_ramps_resume(kind, steps, tail):
    assert_resumes(kind, steps=steps, tail=tail)


def test_a_window_sampler_resumes_at_another_split():
    wanted, _ = run("planned", saves=(saves := []))
    for checkpoint in saves:
        assert_same(run("planned by 5", checkpoint)[0], wanted)


def test_totals_may_be_added_at_a_resume():
    loader = wrap(BATCHES, 3, totals=count)
    loader.load_state_dict(state_after(wrap(BATCHES, 3), 4))
    assert_same(train(loader)[0], big_batch(WINDOWS[1:], whole_loss))


def test_a_window_that_began_in_an_earlier_pass_is_refused_and_the_loader_is_unharmed():
    carrying, loader = wrap(BATCHES, 3, tail="carry"), wrap(BATCHES, 3, totals=count)
    consume(carrying)
    with pytest.raises(ValueError, match="began in an earlier pass"):
        loader.load_state_dict(carrying.state_dict())
    assert_same(train(loader)[0], big_batch(WINDOWS, whole_loss))
