"""A schedule moves once for each update, also across a resume, or the loop stops."""

import copy
import gc
import itertools

import pytest
from torch.optim import lr_scheduler

from accumctx import AccumulationError, accumulate, wrap
from tests.support.meddling import STYLES, loop
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    train,
    train_on,
)
from tests.support.tables import by_name

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

BATCHES = make_batches(16)
EVERY_BATCH = r"every micro-batch.*micro.step\(optimizer, scheduler\)"
SCHEDULES = {
    "rare moves": lambda optimizer: lr_scheduler.StepLR(optimizer, 3),
    "no move yet": lambda optimizer: lr_scheduler.StepLR(optimizer, 100),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler([decay(optimizer)]),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [decay(o), decay(o)], [1]),
}


def run(schedule, style, steps, moves):
    """The loop steps a plain scheduler on the batches of which `moves(state)` is true."""
    model, loader = make_model(), wrap(BATCHES, steps)
    scheduler = schedule(optimizer := sgd(model))
    gated = loader.gate(optimizer) if style == "gated" else None
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if style == "micro":
                micro.step(optimizer)
            elif style == "gated":
                gated.step()
            elif micro.sync_gradients:
                optimizer.step(), optimizer.zero_grad()
        if moves(loader.state):
            scheduler.step()
    return model


@by_name("schedule", SCHEDULES)
@pytest.mark.parametrize(("style", "steps"), [*zip(STYLES, [2, 4, 3], strict=True)])
def test_a_scheduler_may_move_once_a_window_but_not_on_every_batch(schedule, style, steps):
    wanted = big_batch(chunked(BATCHES, steps), schedule=schedule)
    assert_same(run(schedule, style, steps, lambda state: state.sync_gradients), wanted)
    with pytest.raises(AccumulationError, match=EVERY_BATCH):
        run(schedule, style, steps, lambda state: True)


def test_a_scheduler_may_move_on_every_batch_that_is_a_window():
    wanted = big_batch(chunked(BATCHES, 1), schedule=decay)
    assert_same(run(decay, "micro", 1, lambda state: True), wanted)


def test_a_scheduler_that_begins_to_move_late_raises():
    with pytest.raises(AccumulationError, match=EVERY_BATCH):
        run(SCHEDULES["no move yet"], "by hand", 2, lambda state: state.global_step > 4)


@pytest.mark.parametrize("style", STYLES)
def test_a_rate_that_is_set_anew_on_every_batch_raises(style):
    def decay_by_hand(model, optimizer, batch):
        optimizer.param_groups[0]["lr"] *= 0.9

    with pytest.raises(AccumulationError, match="function of loader.state.global_step"):
        loop(decay_by_hand, "after", style=style)


def test_a_given_scheduler_is_watched_without_a_search(monkeypatch):
    monkeypatch.delattr(gc, "get_objects")
    model, loader = make_model(), wrap(BATCHES, 4)
    scheduler = SCHEDULES["no move yet"](optimizer := sgd(model))
    with pytest.raises(AccumulationError, match=EVERY_BATCH):
        for batch in loader:
            train_on(model, loader, batch, optimizer, scheduler)
            scheduler.step()


def test_a_scheduler_that_moves_once_for_each_rank_raises():
    class Prepared:
        def __init__(self, scheduler):
            self.scheduler = scheduler

        def step(self):
            self.scheduler.step(), self.scheduler.step()

    with pytest.raises(AccumulationError, match="2 times for one update.*accelerator.prepare"):
        train(wrap(BATCHES, 2), schedule=lambda optimizer: Prepared(decay(optimizer)))


@by_name("schedule", SCHEDULES)
@pytest.mark.parametrize("gated", [False, True])
def test_a_scheduler_that_starts_again_after_a_load_raises(schedule, gated):
    def go(states=(), stop=None, **options):
        model, loader = make_model(), wrap(BATCHES, 2)
        scheduler = schedule(optimizer := sgd(model))
        if gated:
            optimizer, scheduler = loader.gate(optimizer, scheduler)
        parts = [loader, model, optimizer, scheduler]
        for part, state in zip(parts, copy.deepcopy(states), strict=False):
            part.load_state_dict(state, **(options if part is loader else {}))
        for batch in itertools.islice(loader, stop):
            train_on(model, loader, batch, optimizer, None if gated else scheduler)
            if gated:
                scheduler.step()
        return model, copy.deepcopy([part.state_dict() for part in parts])

    states = go(stop=5)[1]
    assert_same(go(states)[0], big_batch(chunked(BATCHES, 2), schedule=schedule))
    for saved in states, go(states[:3], stop=1)[1]:  # a save before the first step keeps the count
        with pytest.raises(AccumulationError, match="started again.*2 times.*strict=False"):
            go(saved[:3])
    assert go(states[:3], strict=False)[1][0]["global_step"] == 8


def test_a_scheduler_that_the_run_had_finished_with_is_not_missed():
    def go(states=(), stop=None):
        model, loader = make_model(), wrap(BATCHES, 2)
        first, second = decay(optimizer := sgd(model)), decay(optimizer)
        parts = [loader, model, optimizer, second]
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        for batch in itertools.islice(loader, stop):
            scheduler = first if loader.state.global_step < 4 else second
            train_on(model, loader, batch, optimizer, scheduler)
        return model, [part.state_dict() for part in parts]

    assert_same(go(go(stop=10)[1])[0], big_batch(chunked(BATCHES, 2), schedule=decay))
