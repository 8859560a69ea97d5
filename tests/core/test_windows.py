"""Where windows end, and what each one's update is."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from accumctx import AccumulationError, AccumulationWarning, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    errors,
    flat,
    make_batches,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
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


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("tail", ["step", "carry", "drop"])
def test_short_last_batch_and_window(tail, tokens):
    batches = list(make_loader(29, 3))
    windows = {
        "step": chunked(batches, 4) * 2,
        "carry": chunked(batches * 2, 4),
        "drop": chunked(batches[:8], 4) * 2,
    }[tail]
    loader = wrap(make_loader(29, 3), 4, tail=tail)
    assert len(loader) == (8 if tail == "drop" else 10)
    model = train(loader, 2, tokens=tokens, schedule=decay, clip=0.2)
    loss_fn = token_loss if tokens else sample_loss
    assert_same(model, big_batch(windows, loss_fn, schedule=decay, clip=0.2))
    assert (loader.state.global_step, loader.state.epoch) == (len(windows), 2)


def test_passes_shorter_than_a_window_are_carried():
    batches = make_batches(3)
    loader = wrap(batches, 8, tail="carry")
    assert_same(train(loader, 8), big_batch(chunked(batches * 8, 8)))
    assert loader.state.global_step == 3


@pytest.mark.parametrize("tail", ["step", "carry", "drop"])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, lambda step: 1 + step % 4])
def test_total_steps_is_the_updates_made(tail, steps):
    model = torch.nn.Linear(1, 1)
    for length in range(21):
        loader, optimizer = wrap([torch.ones(1, 1)] * length, steps, tail=tail), sgd(model, 0)
        planned, made = loader.total_steps(3), 0
        one_cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-9, total_steps=planned or 9)
        for _ in range(3):
            expected, yielded = len(loader), 0
            for batch in loader:
                yielded += 1
                assert loader.state.end_of_dataloader == (yielded == expected)
                with accumulate(model, loader) as micro:
                    micro.backward(model(batch).mean())
                    made += micro.step(optimizer, one_cycle)
            assert yielded == expected
        assert planned == made == loader.state.global_step == one_cycle.last_epoch


def test_ramp():
    batches = make_batches(12)
    windows = [batches[:1], batches[1:3], batches[3:6], batches[6:10], batches[10:]]
    assert_same(train(wrap(batches, lambda step: np.int64(step + 1))), big_batch(windows))


def test_logged_loss_is_the_weighted_mean_and_losses_are_untouched():
    model, loader = torch.nn.Linear(1, 1), wrap([1.0, 3.0], 2)
    losses, so_far = [], []
    for value in loader:
        with accumulate(model, loader) as micro:
            losses.append(model.bias.sum() * 0 + value)
            micro.backward(losses[-1], weight=value)
        so_far.append((micro.window_loss, micro.window_weight))
    assert [loss.item() for loss in losses] == [1, 3]
    assert [(loss.item(), weight) for loss, weight in so_far] == [(1, 1), (2.5, 4)]
    assert not micro.window_loss.requires_grad


@pytest.mark.parametrize("weights", [(1, 9), (1e-9, 1e9, 1), (1e9, 1, 1e-9), (0.25, 0, 3, 0)])
def test_closing_grad_is_the_weighted_mean(weights):
    batches = make_batches(len(weights))
    model, wanted, loader = make_model(), make_model(), wrap(batches, len(weights))
    for batch, weight in zip(loader, weights, strict=True):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight)
        (sample_loss(wanted, batch) * weight / sum(weights)).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in wanted.parameters()])


def test_sum_losses():
    batches, log = list(make_loader(11, 2)), []
    wanted = big_batch(chunked(batches, 4), lambda *a: errors(*a).sum() / 50, log=log)
    model, loader = make_model(), wrap(batches, 4)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(errors(model, batch).sum() / 50, reduction="sum")
            micro.step(optimizer)
    assert_same(model, wanted)
    assert (micro.window_loss.item(), micro.window_weight) == (pytest.approx(log[-1][0]), 3)


@pytest.mark.parametrize("empty", [{0}, {1}, {2}, {0, 2}, {0, 1, 2}])
def test_zero_weight_contributes_nothing_even_from_nan(empty):
    batches, log = make_batches(6), []
    for place in empty:
        batches[place][0].fill_(torch.nan)
        batches[place][2].fill_(False)
    windows = [[b for b in window if b[2].any()] for window in chunked(batches, 3)]
    wanted = big_batch(filter(None, windows), token_loss, schedule=decay, log=log)
    model, loader = make_model(), wrap(batches, 3)
    optimizer = sgd(model)
    scheduler = decay(optimizer)
    micros = [train_on(model, loader, b, optimizer, scheduler, tokens=True) for b in loader]
    assert_same(model, wanted)
    assert micros[2].updated == (len(empty) < 3)
    assert micros[2].window_loss.item() == pytest.approx(log[0][0] if len(empty) < 3 else 0)
    assert loader.state.global_step == 2


def test_weight_zero_may_stand_among_omitted_weights():
    batches = make_batches(3)
    model, loader = make_model(), wrap(batches, 3)
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight=0 if place == 1 else None)
            micro.step(optimizer)
    assert_same(model, big_batch([batches[::2]]))


def test_every_fires_once_at_each_multiple():
    model, loader = make_model(), wrap(make_batches(67, 1), 3)
    optimizer, fired = sgd(model), []
    for _ in range(3):
        for batch in loader:
            if train_on(model, loader, batch, optimizer).every(np.int32(5)):
                fired.append(loader.state.global_step)
    assert fired == list(range(5, 70, 5))


def test_ema_is_the_same_at_any_split():
    averages = []
    for batch_size, steps in [(8, 1), (2, 4)]:
        model, loader = make_model(), wrap(make_loader(24, batch_size), steps)
        optimizer, average = sgd(model), flat(model)
        for batch in loader:
            if train_on(model, loader, batch, optimizer).updated:
                average = 0.5 * (average + flat(model))
        averages.append([average])
    assert_same(*averages)


def test_global_step_rises_in_the_first_step_or_else_at_exit():
    model, loader = make_model(), wrap(make_batches(2))
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            assert loader.state.global_step == place
            if place == 0:
                optimizer = sgd(model)
                assert [micro.step(optimizer), micro.step(optimizer)] == [True, False]
            assert loader.state.global_step == 1
        assert loader.state.global_step == place + 1


def test_step_may_follow_the_block():
    batches = make_batches(5)
    model, loader = make_model(), wrap(batches, 2)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
        micro.step(optimizer)
    assert_same(model, big_batch(chunked(batches, 2)))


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


@pytest.mark.parametrize("inside", [False, True])
def test_a_skipped_closing_batch_joins_the_next_window(inside):
    b = make_batches(9)
    loader = wrap(b, 3)
    with pytest.warns(AccumulationWarning, match="weight=0") as caught:
        model = run_skipping(loader, {2}, inside=inside)
    assert_same(model, big_batch([b[:2] + b[3:6], b[6:]], token_loss))
    assert (len(caught), caught[0].filename, loader.state.global_step) == (1, __file__, 2)


def test_a_step_without_the_closing_backward_takes_the_mean_of_the_rest():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 3)
    for place, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if place < 2:
                micro.backward(sample_loss(model, batch))
            micro.step(sgd(model))
    assert_same(model, big_batch([b[:2]]))


@pytest.mark.parametrize("wipe", [False, True])
def test_a_window_left_by_break_joins_the_next_full_one_unless_wiped(wipe):
    b = make_batches(6)
    model, loader = make_model(), wrap(b, 3)
    optimizer = sgd(model)
    for batch in itertools.islice(loader, 4):
        train_on(model, loader, batch, optimizer)
    assert loader.state.epoch == 0
    if wipe:
        optimizer.zero_grad()
    with nullcontext() if wipe else pytest.warns(AccumulationWarning, match="`break` only when"):
        for batch in loader:
            assert loader.state.epoch == 1
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch([b[:3], b[3 : 4 - wipe] + b[:3], b[3:]]))


def test_zip_that_stops_at_the_last_batch_carries_quietly():
    b = make_batches(3)
    model, loader = make_model(), wrap(b, 2, tail="carry")
    optimizer = sgd(model)
    for _ in range(2):
        for _, batch in zip(range(3), loader, strict=False):
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(chunked(b * 2, 2)))


def test_a_ramp_does_not_count_a_first_window_that_was_skipped():
    b = make_batches(7)
    model = run_skipping(wrap(b, lambda step: step + 1), {0})
    assert_same(model, big_batch([b[1:2], b[2:4], b[4:]], token_loss))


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
