"""Loops that skip a batch, leave in mid-window, or are interrupted."""

import copy
import itertools
import random
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import accumctx
from accumctx import AccumulationError, accumulate, wrap
from tests.support.loaders import LOADERS
from tests.support.meddling import BATCHES, bare_backward
from tests.support.models import Dies
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    distance,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)
from tests.support.tables import by_name

# Skipped batches


def run_skipping(loader, skipped, *, inside=False):
    model = make_model()
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        if place not in skipped:
            train_on(model, loader, batch, optimizer, tokens=True)
        elif inside:
            with accumulate(model, loader):
                continue
    return model


@pytest.mark.parametrize("inside", [False, True])
def test_continue_leaves_the_mean_of_the_rest(inside):
    b = make_batches(6)
    model = run_skipping(wrap(b, 3), {0, 4}, inside=inside)
    assert_same(model, big_batch([b[1:3], [b[3], b[5]]], token_loss))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_the_loader_makes_the_step_of_a_skipped_closing_batch(inside, gated, scaled):
    b, model, scaler = make_batches(12), make_model(), torch.amp.GradScaler("cpu", enabled=scaled)
    loader, skipped = wrap(b, 3), {5, 8, 11}
    scheduler = decay(optimizer := sgd(model))
    if gated:
        optimizer, scheduler = loader.gate(optimizer, scheduler, max_grad_norm=0.3)
    for place, batch in enumerate(loader):
        if place in skipped and not inside:
            continue
        with accumulate(model, loader, scaler=scaler) as micro:
            if place in skipped:
                continue
            micro.backward(token_loss(model, batch), batch[2].sum())
            if gated:
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            else:
                micro.step(optimizer, scheduler, max_grad_norm=0.3)
    windows = [b[:3], b[3:5], b[6:8], b[9:11]]
    assert_same(model, big_batch(windows, token_loss, clip=0.3, schedule=decay))
    assert loader.state.global_step == 4


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "why",
    ["first window", "clips by hand", "clamps data", "steps by hand", "unscales", "moves the rate"],
)
def test_where_that_step_is_not_known_it_raises_and_the_pass_goes_on(why, inside):
    def run():
        for batch, place in zip(batches, places, strict=False):
            if place == skipped and not inside:
                continue
            with accumulate(model, loader) as micro:
                if place == skipped:
                    continue
                micro.backward(sample_loss(model, batch))
                if why == "clips by hand" and micro.sync_gradients:
                    nn.utils.clip_grad_value_(model.parameters(), 99)
                if why == "clamps data" and micro.sync_gradients:
                    model[2].bias.grad.data.mul_(1 + 1e-14)
                if why == "unscales":
                    micro.unscale(optimizer)
                if why != "steps by hand":
                    micro.step(optimizer)
                elif micro.sync_gradients:
                    optimizer.step()
                if why == "moves the rate" and micro.updated:
                    optimizer.param_groups[0]["lr"] += 1e-15

    b, model, skipped = make_batches(9), make_model(), 2 if why == "first window" else 5
    optimizer, batches, places = sgd(model), iter(loader := wrap(b, 3)), itertools.count()
    with pytest.raises(AccumulationError, match="closes a window was skipped.*weight=0"):
        run()
    run()
    assert_same(model, big_batch([w for n, w in enumerate(chunked(b, 3)) if n != skipped // 3]))
    assert loader.state.global_step == 2


def test_nor_is_it_known_once_the_loop_has_changed_its_optimizer():
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizers = sgd(model), sgd(model[2])
    with pytest.raises(AccumulationError, match="weight=0"):
        for place, batch in enumerate(loader):
            if place != 7:
                train_on(model, loader, batch, optimizers[place // 4])
    assert_same(model, big_batch([BATCHES[:4]]))


def test_each_of_two_models_gets_the_step_of_a_skipped_closing_batch():
    models, loader = (make_model(), make_model(1)), wrap(BATCHES, 4)
    optimizers = list(map(sgd, models))
    for place, batch in enumerate(loader):
        for model, optimizer in zip(models, optimizers, strict=True) if place != 7 else ():
            train_on(model, loader, batch, optimizer)
    for seed, model in enumerate(models):
        assert_same(model, big_batch([BATCHES[:4], BATCHES[4:7]], model=make_model(seed)))


def test_a_step_without_the_closing_backward_takes_the_mean_of_the_rest():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 3)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if place < 2:
                micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
    assert_same(model, big_batch([b[:2]]))


def test_a_ramp_does_not_count_a_first_window_that_was_skipped():
    b = make_batches(7)
    model = run_skipping(wrap(b, lambda step: step + 1), {0})
    assert_same(model, big_batch([b[1:2], b[2:4], b[4:]], token_loss))


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_skipped_batch_needs_no_forward(skipped):
    batches, model, log = make_batches(3), make_model(), []
    loader = wrap(batches, 3)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if place == skipped:
                micro.backward(torch.tensor(0.0), weight=0)
            else:
                micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
    del batches[skipped]
    assert_same(model, big_batch([batches], log=log))
    assert micro.window_loss.item() == pytest.approx(log[0][0], rel=1e-10)


# Passes that are left


@pytest.mark.parametrize("at_the_top", [False, True])
@pytest.mark.parametrize("limit", [1, 3, 5, 7])
def test_the_next_pass_finishes_a_window_left_by_break(limit, at_the_top):
    model, loader = make_model(), wrap(BATCHES + BATCHES, 4)
    optimizer = sgd(model)
    for epoch in range(4):
        for place, batch in enumerate(loader):
            assert loader.state.epoch == epoch
            if place == limit:
                break
            train_on(model, loader, batch, optimizer)
            if place + 1 == limit and not at_the_top:
                break
    assert_same(model, big_batch(chunked(BATCHES[:limit] * 4, 4)))


def rewrite_through_data(model, optimizer):
    for param in model.parameters():
        param.data.mul_(2)


def replace_the_head(model, optimizer):
    model[2] = copy.deepcopy(model[2])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("sum_dtype", [None, torch.float32])
@by_name(
    "drop",
    {
        "zero_grad": lambda model, optimizer: optimizer.zero_grad(),
        "in place": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        "the head's": lambda model, optimizer: model[2].zero_grad(),
        "reloaded": lambda model, optimizer: model.load_state_dict(model.state_dict()),
        "one weight": lambda model, optimizer: nn.init.zeros_(model[0].bias),
        "through data": rewrite_through_data,
        "frozen": lambda model, optimizer: model[0].requires_grad_(False),
        "new head": replace_the_head,
    },
)
def test_a_window_left_by_break_is_dropped(drop, sum_dtype, late):
    dtype = torch.bfloat16 if sum_dtype else torch.float64
    b = [[field.to(dtype) for field in batch] for batch in make_batches(6)]
    model, loader = make_model().to(dtype), wrap(b, 3)
    optimizer = sgd(model)
    for batch in itertools.islice(loader, 5):
        train_on(model, loader, batch, optimizer, sum_dtype=sum_dtype)
    late or drop(model, optimizer)
    weights = []
    for place, batch in enumerate(loader):
        if late and not place:
            drop(model, optimizer)
        weights.append(
            train_on(model, loader, batch, sgd(model), sum_dtype=sum_dtype).window_weight
        )
    assert weights == [2, 4, 6] * 2


@pytest.mark.parametrize("other", ["model", "scaler", "weights before the break"])
def test_a_pass_that_trains_something_else_starts_afresh(other):
    b = make_batches(6)
    model, loader, scaler = make_model(), wrap(b, 3), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        train_on(model, loader, batch, optimizer, scaler=scaler)
        if place == 4:
            if other == "weights before the break":
                model.load_state_dict(model.state_dict())
            break
    if other == "model":
        model, optimizer = copy.deepcopy((model, optimizer))
    scaler = torch.amp.GradScaler("cpu") if other == "scaler" else scaler
    for batch in loader:
        train_on(model, loader, batch, optimizer, scaler=scaler)
    assert_same(model, big_batch([b[:3], b[:3], b[3:]]))


@pytest.mark.parametrize(
    "habit", ["clamps a weight", "has no gradient", "has an unused lazy layer"]
)
def test_a_window_left_by_break_is_kept_by_a_loop_that(habit):
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizer = sgd(model)
    parts = [model, nn.LazyLinear(1)] if "lazy" in habit else model
    for _ in range(4):
        for batch in itertools.islice(loader, 3):
            with accumulate(parts, loader) as micro:
                micro.backward(sample_loss(model, batch) * (habit != "has no gradient"))
                micro.step(optimizer)
            if habit == "clamps a weight":
                model[2].bias.detach().clamp_(-9, 9)
    assert loader.state.global_step == 3


@pytest.mark.parametrize("tail", ["step", "carry"])
def test_a_left_window_whose_closing_batch_the_next_pass_skips_joins_no_other(tail):
    b = make_batches(5 if tail == "carry" else 6)
    model, loader = make_model(), wrap(b, 3, tail=tail)
    optimizer = sgd(model)
    for start, stop in (0, 5), (1, 4):
        for batch in itertools.islice(loader, start, stop):
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch([b[:3], b[3:5], b[1:4]]))


def test_a_pass_beside_a_kept_iterator_finishes_its_window():
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizer, kept = sgd(model), iter(loader)
    for batch in itertools.chain(itertools.islice(kept, 3), itertools.islice(loader, 5)):
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(BATCHES[:3] + BATCHES[:5], 4)))


def test_zip_that_stops_at_the_last_batch_carries_quietly():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 2, tail="carry")
    optimizer = sgd(model)
    for _ in range(2):
        for _, batch in zip(range(3), loader, strict=False):
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(b * 2, 2)))


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        *((kind, "step") for kind in LOADERS if "stream" not in kind),
        *itertools.product(["sequence", "generator"], ["carry", "drop"]),
        ("stateful", "carry"),
    ],
)
@pytest.mark.slow
def test_a_save_after_a_loop_has_stopped_on_its_last_batch_resumes_as_the_unbroken_run(kind, tail):
    def run(saved=None):
        torch.manual_seed(0), random.seed(0)
        model, source = make_model(), LOADERS[kind]()
        loader = wrap(source) if "planned" in kind else wrap(source, 3, tail=tail)
        parts, states = (model, optimizer := sgd(model), scheduler := decay(optimizer), loader), []
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        if saved:
            torch.set_rng_state(saved[-1][0]), random.setstate(saved[-1][1])
        for _ in range(loader.state.epoch, 3):
            for batch in loader:
                train_on(model, loader, batch, optimizer)
                if loader.state.end_of_dataloader:
                    break
            scheduler.step()
            generators = torch.get_rng_state(), random.getstate()
            states.append(copy.deepcopy([*(part.state_dict() for part in parts), generators]))
        return model, states

    unbroken, states = run()
    assert states[0][3]["epoch"] == 1
    assert_same(run(states[0])[0], unbroken)


def test_a_backward_between_two_passes_is_no_part_of_either():
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizer = sgd(model)
    for _ in range(2):
        for batch in loader:
            train_on(model, loader, batch, optimizer)
        bare_backward(model, optimizer, BATCHES[0])  # as for a saliency map
    assert_same(model, big_batch(chunked(BATCHES * 2, 4)))


# Errors and Ctrl-C


def die_in_backward(model, loader, batch, scaler=None):
    with suppress(KeyboardInterrupt), accumulate(model, loader, scaler=scaler) as micro:
        micro.backward(model[2](Dies.apply(model[0](batch[0]))).mean())
        pytest.fail("the backward has not died")


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fatal", [0, 1, 3])
def test_a_backward_that_dies_loses_its_batch_or_else_its_window_and_says_so_once(fatal, scaled):
    model, loader, errors = make_model(), wrap(BATCHES, 4), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=scaled)
    batches, places = iter(loader), itertools.count()
    while True:
        try:
            if (batch := next(batches, None)) is None:
                break
            if next(places) == fatal:
                die_in_backward(model, loader, batch, scaler)
            else:
                train_on(model, loader, batch, optimizer, scaler=scaler)
        except AccumulationError as error:
            errors.append(str(error))
    assert_same(model, big_batch([BATCHES[1:4]] * (fatal == 0) + [BATCHES[4:]]))
    assert ["backward" in error and "memory" not in error for error in errors] == [True] * (
        fatal > 0
    )


@pytest.mark.parametrize("steps", [1, 4])
def test_a_windows_first_backward_may_be_tried_again(steps):
    model, loader = make_model(), wrap(BATCHES, steps)
    optimizer = sgd(model)
    for batch in loader:
        if loader.state.micro_step == 0:
            die_in_backward(model, loader, batch)
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(BATCHES, steps)))


def test_an_epoch_may_be_run_again_while_a_traceback_keeps_the_last_ones_iterator():
    def epoch(fails_at=None):
        kept.append(bar := enumerate(loader))
        for place, batch in bar:
            with accumulate(model, loader) as micro:
                if place == fails_at:
                    raise KeyboardInterrupt
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer)

    model, loader, kept = make_model(), wrap(BATCHES, 2), []
    optimizer = sgd(model)
    with pytest.raises(KeyboardInterrupt):
        epoch(fails_at=2)
    epoch()
    assert_same(model, big_batch(chunked(BATCHES[:2] + BATCHES, 2)))


@pytest.mark.parametrize("place", [2, 3])
def test_the_next_pass_trains_after_ctrl_c_at_any_call_in_a_block(place):
    def tracer(frame, event, argument):
        code = frame.f_code
        # Python ignores an error in a finalizer, and in a generator that is being closed.
        if code.co_filename.startswith(package) and code.co_name not in ("__del__", "<genexpr>"):
            if next(calls) == moment:
                raise KeyboardInterrupt

    package, previous = str(Path(accumctx.__file__).parent), sys.gettrace()
    for moment in itertools.count():  # noqa: B007
        model, loader, calls = make_model(), wrap(BATCHES[:4], 2), itertools.count()
        optimizer = sgd(model)
        with suppress(KeyboardInterrupt):
            for number, batch in enumerate(loader):
                sys.settrace(tracer if number == place else previous)
                try:
                    train_on(model, loader, batch, optimizer)
                finally:
                    sys.settrace(previous)
            break
        before = copy.deepcopy(model)
        for batch in loader:
            train_on(model, loader, batch, optimizer)
        assert distance(model, before) > 1e-3
    assert moment > 20
