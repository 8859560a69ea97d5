"""`evaluate` gives the whole set's numbers, and leaves no trace for the training around it."""

import gc
import itertools
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from accumctx import AccumulationError, WindowSampler, accumulate, evaluate, wrap
from tests.support.evaluating import assert_is_whole_set, scored
from tests.support.loaders import Unsized
from tests.support.oracle import (
    TOKENS,
    flat,
    make_batches,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)

DATA = make_data(13)
LOADERS = {
    "DataLoader": lambda size: DataLoader(DATA, size),
    "wrapped, with a tail that training drops": lambda size: wrap(
        DataLoader(DATA, size), 4, tail="drop"
    ),
    "stream": lambda size: Unsized(list(DataLoader(DATA, size))),
    "generator": lambda size: iter(DataLoader(DATA, size)),
    "WindowSampler": lambda size: DataLoader(
        DATA, batch_sampler=WindowSampler(DATA, 6, batch_size=size, shuffle=False)
    ),
}


@pytest.mark.parametrize("size", [1, 4, 13])
@pytest.mark.parametrize("kind", LOADERS)
def test_it_is_the_whole_set_as_one_batch(kind, size):
    assert_is_whole_set(evaluate(make_model(), scored, LOADERS[kind](size)), make_model(), DATA)


def test_a_weight_of_none_is_the_samples_before_the_function_pops_them():
    def loss_fn(model, batch):
        return sample_loss(model, (batch.pop("x"), batch.pop("y"))), None

    samples = [{"x": x, "y": y} for x, y, _ in DATA]
    wanted = sample_loss(make_model(), DATA[:]).item()
    assert evaluate(make_model(), loss_fn, DataLoader(samples, 5)) == {
        "loss": pytest.approx(wanted, 1e-10)
    }


def test_a_batch_of_weight_0_adds_no_nan_but_keeps_its_rows():
    def loss_fn(model, batch):
        loss = token_loss(model, batch)
        return loss, batch[2].sum(), {"worst": (loss, "max"), "rows": (batch[1], "cat")}

    good, bad = make_batches(2)
    bad[2].fill_(False)
    found, wanted = (
        evaluate(make_model(), loss_fn, [bad, good]),
        token_loss(make_model(), good).item(),
    )
    assert len(found.pop("rows")) == 4
    assert found == pytest.approx({"loss": wanted, "worst": wanted}, 1e-10)


def test_rows_outlive_a_buffer_that_the_loader_refills():
    def refills(buffer):
        for number in range(3):
            yield buffer.fill_(number)

    def loss_fn(_, x):
        return 0.0, None, {"tensor": (x, "cat"), "list": ([{"x": x}], "cat")}

    found = evaluate(nn.Identity(), loss_fn, refills(torch.empty(1)))
    assert found["tensor"].tolist() == [row["x"].item() for row in found["list"]] == [0, 1, 2]


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        x, *rest = DATA[index]
        return x + random.random() + np.random.rand() + torch.rand(()), *rest


def run(seed, evaluates):
    """A seeded loop, with or without evaluations at random places, some of which fail."""
    draw, places = random.Random(seed), random.Random(seed)
    for seed_generator in (torch.manual_seed, random.seed, np.random.seed):
        seed_generator(seed)
    model = nn.Sequential(
        nn.BatchNorm1d(TOKENS), nn.Dropout(0.3), nn.BatchNorm1d(TOKENS), make_model()
    ).double()
    model[2].eval()
    generator = draw.choice([None, torch.Generator().manual_seed(seed)])
    sampler = draw.choice([{"shuffle": True}, {"sampler": DistributedSampler(DATA, 1, 0)}])
    loader = DataLoader(Augmented(), 3, generator=generator, **sampler)
    train = wrap(loader, draw.randint(1, 3), tail=draw.choice(["step", "carry"]))
    valid, optimizer, states = (
        draw.choice([train, loader, DataLoader(Augmented(), 5)]),
        sgd(model),
        [],
    )

    def loss_fn(model, batch):
        loss = sample_loss(model, batch) * torch.rand(())
        if places.random() < 0.1:
            raise OSError
        return loss, None

    def maybe_evaluate():
        if evaluates and places.random() < 0.3:
            with suppress(OSError):
                evaluate(model, loss_fn, valid)

    for _ in range(2):
        maybe_evaluate()
        for batch in train:
            maybe_evaluate()
            with accumulate(model, train) as micro:
                maybe_evaluate()
                loss = token_loss(model, batch)
                maybe_evaluate()
                micro.backward(loss)
                maybe_evaluate()
                micro.step(optimizer)
            maybe_evaluate()
            states.append(repr(train.state))
    return (
        flat([*model.parameters(), *model.buffers()]).tolist(),
        states,
        [m.training for m in model.modules()],
    )


@pytest.mark.filterwarnings("ignore:BatchNorm in training mode")
@pytest.mark.parametrize("seed", range(16))
def test_training_has_the_same_bits_with_and_without_it(seed):
    assert run(seed, evaluates=True) == run(seed, evaluates=False)


def test_it_runs_in_eval_mode_without_a_graph_and_undoes_what_train_does():
    class Merges(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    def loss_fn(model, _):
        return 0.0, 1, {"as asked": model[0].is_merged and not torch.is_grad_enabled()}

    model = nn.Sequential(Merges(1, 1))
    assert evaluate(model, loss_fn, [None])["as asked"] == 1
    assert not model[0].is_merged


def test_an_enclosing_autocast_keeps_no_cast_without_a_graph():
    model, x = nn.Linear(3, 1), torch.ones(2, 3)
    with torch.autocast("cpu"):
        evaluate(model, lambda model, x: (model(x).mean(), None), [x])
        model(x).sum().backward()
    assert model.weight.grad.tolist() == [[2, 2, 2]]


def alternating(first, second):
    metrics = itertools.cycle([first, second])
    return lambda *_: (0.0, 1, {"a": next(metrics)})


@pytest.mark.parametrize(
    ("loss_fn", "kind", "message"),
    [
        (sample_loss, TypeError, r"must return \(loss, weight\).*what it is the mean of"),
        (lambda *_: (0.0, -1), ValueError, "weight must be finite"),
        (lambda *_: (torch.ones(2), 1), ValueError, "loss must be one number"),
        (lambda *_: (0.0, 1, [1]), TypeError, "metrics must map names"),
        (lambda *_: (0.0, 1, {"a": (1, "median")}), ValueError, '"sum", "max" or "min"'),
        (lambda *_: (0.0, 1, {"a": (1, "cat")}), TypeError, "a row for each sample"),
        (alternating((1, "max"), 1), ValueError, "'a' was given as a 'max' and as a 'mean'"),
        (alternating(([1], "cat"), (1, "sum")), ValueError, "as a 'cat' and as a 'sum'"),
        (
            alternating((torch.ones(1, 2), "cat"), (torch.ones(1, 3), "cat")),
            ValueError,
            "as a list",
        ),
    ],
)
def test_bad_results_leave_the_modes_and_the_loader_as_they_were(loss_fn, kind, message):
    model, generator = make_model(), torch.Generator().manual_seed(0)
    loader, before = (
        wrap(DataLoader(DATA, 4, shuffle=True, generator=generator)),
        generator.get_state(),
    )
    with pytest.raises(kind, match=message):
        evaluate(model, loss_fn, loader)
    assert model.training
    assert torch.is_grad_enabled()
    assert torch.equal(generator.get_state(), before)
    assert_is_whole_set(evaluate(model, scored, loader), model, DATA, in_order=False)


def test_an_empty_loader():
    with pytest.raises(ValueError, match="The loader is empty"):
        evaluate(make_model(), scored, [])


def test_a_batch_that_cannot_be_counted_needs_its_weight():
    batches = [(torch.ones(2), torch.ones(3))]
    with pytest.raises(AccumulationError, match="cannot be counted"):
        evaluate(nn.Identity(), lambda *_: (1.0, None), batches)
    assert evaluate(nn.Identity(), lambda *_: (1.0, 2), batches) == {"loss": 1.0}


def test_it_keeps_nothing_for_each_batch():
    sizes = []

    def loss_fn(_, number):
        if number in (500, 2999):
            gc.collect(0)
            sizes.append(tracemalloc.get_traced_memory()[0])
        return torch.tensor(1.0), None, {"count": (1, "sum")}

    tracemalloc.start()
    try:
        assert evaluate(nn.Identity(), loss_fn, iter(range(3000)))["count"] == 3000
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000
