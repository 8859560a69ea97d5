"""What a saved state records, and which batches come after it is loaded."""

import functools
import itertools
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.loaders import LOADERS, Subclassed, stateful
from tests.support.models import Dies
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    train,
    train_on,
)
from tests.support.states import consume, numbers, resumed, state_after


@pytest.mark.parametrize("stop", [1, 3, 4, 9, 10])
def test_after_a_break_the_rest_comes_in_order_with_no_rng_restored_or_disturbed(stop):
    torch.manual_seed(1)
    order = consume(numbers(shuffle=True))
    torch.manual_seed(1)
    loader = resumed(numbers(shuffle=True), state_after(numbers(shuffle=True), stop))
    before = torch.manual_seed(2).get_state()
    assert consume(loader) == order[stop if stop == 10 else stop - stop % 3 :]
    assert torch.equal(before, torch.get_rng_state())
    assert (loader.state.epoch, loader.state.global_step) == (1, 4)


@pytest.mark.parametrize("loader", ["shuffled", "stateful", "planned", "persistent"])
def test_an_evaluation_leaves_a_pending_resume_alone(loader):
    def build():
        return wrap(LOADERS[loader](), None if loader == "planned" else 3)

    state = state_after(build(), 4)
    evaluated = resumed(build(), state)
    next(iter(evaluated))
    list(evaluated)
    assert repr(evaluated.state_dict()) == repr(state)
    assert repr(consume(evaluated)) == repr(consume(resumed(build(), state)))


def test_a_nested_pass_does_not_move_a_stateful_loaders_place():
    loader, parameter = wrap(stateful(range(9), 1), 2), torch.ones(1, requires_grad=True)
    for _ in itertools.islice(loader, 4):
        with accumulate([parameter], loader) as micro:
            micro.backward(parameter.sum())
        next(iter(loader))
    rest = consume(resumed(wrap(stateful(range(9), 1), 2), loader.state_dict()))
    assert rest == [[4], [5], [6], [7], [8]]


@pytest.mark.parametrize("window_sampler", [False, True])
def test_skipped_samples_are_not_loaded(window_sampler):
    loaded = []

    def build():
        options = {"batch_size": 2, "shuffle": True}
        if window_sampler:
            options = {"batch_sampler": WindowSampler(20, 6, batch_size=2)}
        inner = DataLoader(range(20), collate_fn=loaded.extend, **options)
        return wrap(inner, None if window_sampler else 3)

    state = state_after(build(), 6)
    consume(resumed(build(), state))
    assert sorted(loaded) == list(range(20))


def test_batches_left_by_a_break_are_replayed_too():
    loader = wrap(range(7), 3)
    consume(loader, 4)
    again = resumed(wrap(range(7), 3), state_after(loader, 1))
    assert consume(again) == [3, *range(7)]
    assert (again.state.global_step, again.state.epoch) == (4, 2)


@pytest.mark.parametrize("moment", ["interrupted", "step follows the block", "stepped by hand"])
def test_a_save_round_the_step_records_whether_the_weights_have_moved(moment):
    model, loader = make_model(), wrap(make_batches(4), 2)
    optimizer = sgd(model)
    for batch in itertools.islice(loader, 2):
        try:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                if micro.sync_gradients and moment == "interrupted":
                    raise KeyboardInterrupt
                if micro.sync_gradients and moment == "stepped by hand":
                    optimizer.step()
                    state = loader.state_dict()
        except KeyboardInterrupt:
            pass
        if moment != "stepped by hand":
            state = loader.state_dict()
        if moment == "step follows the block":
            micro.step(optimizer)
    assert state["global_step"] == (moment == "stepped by hand")
    assert len(consume(resumed(wrap(make_batches(4), 2), state))) == 4 - 2 * state["global_step"]


def test_rolling_back_in_the_same_process():
    batches = make_batches(6)
    model, loader = make_model(), wrap(batches, 2)
    start, optimizer = loader.state_dict(), sgd(model)
    with pytest.raises(AccumulationError, match=r"load_state_dict\(\), has overtaken"):
        for batch in loader:
            train_on(model, loader, batch, optimizer)
            loader.load_state_dict(start)
    assert_same(train(loader, model=model), big_batch(chunked(batches, 2)))


@pytest.mark.parametrize("kind", ["sampler", "list of batches"])
def test_another_order_raises_or_starts_the_pass_again(kind):
    class Shuffled(list):
        def __iter__(self):
            return iter(self.rng.sample(range(50), 50))

    def build(seed):
        order = Shuffled(range(50))
        order.rng = random.Random(seed)
        return wrap(DataLoader(range(50), None, sampler=order) if kind == "sampler" else order, 3)

    state = state_after(build(0), 9)
    assert consume(resumed(build(0), state)) == consume(build(0))[9:]
    loader = resumed(build(1), state)
    with pytest.raises(AccumulationError, match=r"order.*strict=False.*dcp.load"):
        consume(loader)
    loader.load_state_dict(state, strict=False)
    assert sorted(consume(loader)) == list(range(50))
    assert (loader.state.global_step, loader.state.epoch) == (3 + 17, 1)


def test_a_pass_that_was_started_again_can_itself_be_resumed():
    state = state_after(numbers(sampler=range(20)), 3)
    (loader := numbers(sampler=range(19, -1, -1))).load_state_dict(state, strict=False)
    again = resumed(numbers(sampler=range(19, -1, -1)), state_after(loader, 6))
    assert consume(again) == [[7, 6], [5, 4], [3, 2], [1, 0]]


def test_strict_false_keeps_a_place_that_can_be_restored_and_else_starts_again():
    state = state_after(numbers(), 6)
    for loader, wanted in (numbers(), 4), (numbers(batch_size=4), 5), (numbers(steps=2), 10):
        loader.load_state_dict(state, strict=False)
        assert (loader.state.global_step, len(consume(loader))) == (2, wanted)
    with pytest.raises(ValueError, match="damaged"):
        numbers().load_state_dict(state | {"epoch": "text"}, strict=False)
    with pytest.raises(TypeError, match="strict must be True or False"):
        numbers().load_state_dict(state, strict="no")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_errors_way_to_pass_strict_through_dcp_works(tmp_path):
    consume(loader := numbers(), 3)
    dcp.save({"train": loader}, checkpoint_id=tmp_path)
    loader = numbers(batch_size=4)
    with pytest.raises(ValueError, match="functools.partial") as error:
        dcp.load({"train": loader}, checkpoint_id=tmp_path)
    exec(str(error.value).split("`")[-2], {"loader": loader, "functools": functools})
    dcp.load({"train": loader}, checkpoint_id=tmp_path)
    assert (loader.state.global_step, len(consume(loader))) == (1, 5)


@pytest.mark.parametrize("replaced", ["before the save", "after the load"])
def test_batches_carried_from_a_replaced_loader_are_lost_only_if_that_is_accepted(replaced):
    def resume(strict):
        again = wrap(range(10, 15) if replaced == "before the save" else range(3), 2, tail="carry")
        again.load_state_dict(loader.state_dict(), strict=strict)
        again.loader = range(10, 15)
        return consume(again), again.state.global_step

    consume(loader := wrap(range(3), 2, tail="carry"))
    if replaced == "before the save":
        loader.loader = range(10, 15)
    with pytest.raises(ValueError, match="since been replaced.*window's end.*strict=False"):
        resume(strict=True)
    assert resume(strict=False) == ([10, 11, 12, 13, 14], 4)


def test_between_passes_the_split_may_change():
    loader = resumed(numbers(8, 4, 1), state_after(numbers(), None))
    assert (len(consume(loader)), loader.state.epoch, loader.state.global_step) == (2, 2, 6)


def test_the_state_is_small(tmp_path):
    torch.save(state_after(numbers(10**6, shuffle=True), 4), file := tmp_path / "state.pt")
    assert file.stat().st_size < 10_000


@pytest.mark.parametrize("stop", [1, 2])
def test_batches_of_a_window_that_was_wiped_are_not_replayed(stop):
    model, loader = make_model(), wrap(make_batches(4), 3)
    for count in (2, stop):
        model.zero_grad()
        for batch in itertools.islice(loader, count):
            train_on(model, loader, batch, sgd(model))
    assert len(consume(resumed(wrap(make_batches(4), 3), loader.state_dict()))) == 4


def test_a_hand_step_at_a_learning_rate_of_zero_is_still_a_step():
    model, loader = make_model(), wrap(make_batches(2), 2)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if micro.sync_gradients:
                sgd(model, 0).step()
            assert loader.state_dict()["global_step"] == micro.sync_gradients


def test_a_generator_that_the_loop_seeds_for_each_pass_is_not_overruled():
    def second_pass(resume):
        loader = numbers(shuffle=True, generator=torch.Generator().manual_seed(0))
        state = state_after(loader, None)
        if resume:
            loader = resumed(numbers(shuffle=True, generator=torch.Generator()), state)
        loader.loader.generator.manual_seed(1)
        return consume(loader)

    assert second_pass(resume=True) == second_pass(resume=False)


def test_a_rest_that_the_loop_always_skips_raises():
    loader = resumed(numbers(), state_after(numbers(), 9))
    with torch.no_grad():
        assert [len(list(loader)) for _ in range(3)] == [1] * 3
    list(loader)
    with pytest.raises(AccumulationError, match=r"never get past it.*weight=0"):
        list(loader)
    assert consume(loader) == [[18, 19]]
    between_passes = resumed(numbers(), loader.state_dict())
    assert [len(list(between_passes)) for _ in range(3)] == [10] * 3


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("dies_in", ["backward", "the second model's block"])
def test_a_window_that_is_interrupted_at_its_close_is_replayed(dies_in, steps):
    models, loader = (make_model(), make_model(1)), wrap(make_batches(4), steps)
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            fatal = loader.state.sync_gradients
            with accumulate(models[0], loader) as micro:
                loss = sample_loss(models[0], batch)
                micro.backward(Dies.apply(loss) if fatal and dies_in == "backward" else loss)
            with accumulate(models[1], loader) as micro:
                if fatal:
                    raise KeyboardInterrupt
                micro.backward(sample_loss(models[1], batch))
    again = resumed(wrap(make_batches(4), steps), loader.state_dict())
    assert_same(train(again), big_batch(chunked(make_batches(4), steps)))
    assert again.state.global_step == 4 // steps


@pytest.mark.parametrize("layer", [0, 2])
def test_a_hand_step_on_any_part_of_the_model_is_recorded(layer):
    model, loader = make_model(), wrap(make_batches(6), 2)
    for place, batch in enumerate(loader, 1):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if micro.sync_gradients:
                sgd(model[layer]).step()
            assert loader.state_dict()["global_step"] == place // 2


@pytest.mark.parametrize("kind", [DataLoader, Subclassed])
def test_random_augmentation_goes_on_from_the_restored_rng(kind):
    def build():
        return wrap(kind(range(9), shuffle=True, collate_fn=lambda n: n[0] + torch.rand(1)), 3)

    torch.manual_seed(0)
    wanted = consume(build())
    torch.manual_seed(0)
    assert consume(resumed(build(), state_after(build(), 3))) == wanted[3:]


def test_a_save_before_a_hand_step_that_follows_the_block():
    model, loader, saved = make_model(), wrap(make_batches(3)), []
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
        before = loader.state_dict()
        optimizer.step()
        saved.append((before["global_step"], loader.state_dict()["global_step"]))
    assert saved[1:] == [(1, 2), (2, 3)]  # in the first window no step has been seen yet
