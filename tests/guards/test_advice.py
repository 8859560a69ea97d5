"""A loop that gets a message, and does what it says, makes the big batch's updates.

Each loop below takes `advice`. With None it makes its mistake. Otherwise it follows those words of
the message, and returns what it trained and what plain PyTorch trains.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accumctx import AccumulationError, AccumulationWarning, WindowSampler, accumulate, check, wrap
from tests.support.loaders import Unsized
from tests.support.models import Fused, Gan
from tests.support.oracle import (
    TOKENS,
    assert_same,
    big_batch,
    chunked,
    decay,
    errors,
    joined,
    make_data,
    make_loader,
    make_model,
    miscounted_loss,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.two_terms import count, share_of_loss, two_means, whole_loss

DATA = make_data(15)
BATCHES = list(make_loader(15, 2))  # the last is short, so equal weights would be wrong
WINDOWS = chunked(BATCHES, 4)
CASES = []


def told(seen, *remedies):
    """Register a loop whose message holds `seen`, and offers each of `remedies`."""

    def register(loop):
        CASES.extend(pytest.param(loop, seen, r, id=f"{loop.__name__}: {r}") for r in remedies)
        return loop

    return register


def start(batches=BATCHES, steps=4, model=None, **options):
    model = make_model() if model is None else model
    return model, sgd(model), wrap(batches, steps, **options)


def run(batches, backward, model=None, **options):
    """The ordinary loop around `backward(micro, model, batch)`."""
    model, optimizer, loader = start(batches, model=model, **options)
    for batch in loader:
        with accumulate(model, loader) as micro:
            backward(micro, model, batch)
            micro.step(optimizer)
    return model


# Weights


@told("cannot be counted", "weight=n")
def batches_with_a_table(advice):
    def backward(micro, model, batch):
        micro.backward(sample_loss(model, batch), len(batch[0]) if advice else None)

    return run([(*batch, torch.zeros(9)) for batch in BATCHES], backward), big_batch(WINDOWS)


@told("share one weight", "For terms with different denominators, use wrap(totals=)")
def two_terms_with_a_weight_each(advice):
    def backward(micro, model, batch):
        if advice:
            micro.backward(share_of_loss(model, batch, micro.totals), reduction="sum")
        else:
            over_tokens, over_samples = two_means(model, batch)
            micro.backward(over_tokens, batch[2].sum(), retain_graph=True)
            micro.backward(over_samples, len(batch[0]))

    return run(BATCHES, backward, totals=count if advice else None), big_batch(WINDOWS, whole_loss)


@told("share one weight", "for parts of a batch, micro.backward_in_chunks()")
def halves_of_a_batch_with_a_weight_each(advice):
    def backward(micro, model, batch):
        def loss_fn(half):
            return token_loss(model, half), half[2].sum()

        if advice:
            micro.backward_in_chunks(loss_fn, batch, 1)
        else:
            micro.backward(*loss_fn([field[:1] for field in batch]))
            micro.backward(*loss_fn([field[1:] for field in batch]))

    return run(BATCHES, backward), big_batch(WINDOWS, token_loss)


@told("share one weight", "pass the same weight=", "leave it out of the later calls")
def two_losses_over_the_same_tokens(advice):
    def backward(micro, model, batch):
        tokens = batch[2].sum()
        later = len(batch[0]) if advice is None else tokens if "same" in advice else None
        micro.backward(token_loss(model, batch) / 4, tokens)
        micro.backward(token_loss(model, batch) * 3 / 4, later)

    return run(BATCHES, backward), big_batch(WINDOWS, token_loss)


@told("This loader has totals=", 'reduction="sum"', 'reduction="mean"')
def totals_with_no_reduction(advice):
    def backward(micro, model, batch):
        if advice == 'reduction="mean"':
            micro.backward(sample_loss(model, batch), reduction="mean")
        else:
            micro.backward(share_of_loss(model, batch, micro.totals), reduction=advice and "sum")

    wanted = big_batch(WINDOWS, sample_loss if advice == 'reduction="mean"' else whole_loss)
    return run(BATCHES, backward, totals=count), wanted


@told("had counted was left out", "filter samples before wrap() sees them")
def leaving_out_a_counted_batch(advice):
    def backward(micro, model, batch):
        weight = 0 if batch is BATCHES[1] else None
        micro.backward(share_of_loss(model, batch, micro.totals), weight, reduction="sum")

    kept = BATCHES[:1] + BATCHES[2:]
    found = run(kept if advice else BATCHES, backward, totals=count)
    return found, big_batch(chunked(kept, 4), whole_loss)


@told("labels of -100", "weight=(labels != -100).sum()", "labels[:, 1:]")
def a_fused_language_model(advice):
    """It shifts its labels if the advice that it follows is for such models."""
    torch.manual_seed(0)
    shift, model = int(advice == "labels[:, 1:]"), nn.Embedding(9, 9).double()
    ids = torch.randint(9, (8, 9))
    labels = ids.masked_fill(torch.arange(9) > torch.arange(1, 9)[:, None], -100)

    def loss_fn(model, batch):
        logits = model(batch[0][:, : batch[0].shape[1] - shift])
        return Fused.apply(F.cross_entropy(logits.flatten(0, 1), batch[1][:, shift:].flatten()))

    def backward(micro, model, batch):
        weight = (batch["labels"][:, shift:] != -100).sum() if advice else None
        micro.backward(loss_fn(model, (batch["ids"], batch["labels"])), weight)

    batches = [{"ids": ids[[n]], "labels": labels[[n]]} for n in range(8)]
    wanted = big_batch([[(ids[:4], labels[:4])], [(ids[4:], labels[4:])]], loss_fn, model)
    return run(batches, backward, model), wanted


@told("mixes given and omitted", "for every micro-batch", "for none")
def a_weight_for_the_short_batch_alone(advice):
    def backward(micro, model, batch):
        size = len(batch[0])
        given = advice == "for every micro-batch" if advice else size == 1
        micro.backward(sample_loss(model, batch), size if given else None)

    return run(BATCHES, backward), big_batch(WINDOWS)


@told("mix sums with means", "the same reduction=")
def sums_and_means(advice):
    def backward(micro, model, batch):
        reduction = "sum" if advice or len(batch[0]) == 2 else "mean"
        micro.backward(errors(model, batch).sum() / 100, reduction=reduction)

    return run(BATCHES, backward), big_batch(WINDOWS, lambda *both: errors(*both).sum() / 100)


@told("must be one number", "weight=mask.sum()")
def a_mask_as_the_weight(advice):
    def backward(micro, model, batch):
        micro.backward(token_loss(model, batch), batch[2].sum() if advice else batch[2])

    return run(BATCHES, backward), big_batch(WINDOWS, token_loss)


@told("must be finite", "weight=0")
def a_weight_that_is_nan(advice):
    def backward(micro, model, batch):
        bad = batch is BATCHES[1]
        weight = (0 if advice else torch.nan) if bad else len(batch[0])
        micro.backward(sample_loss(model, batch) * (torch.nan if bad else 1), weight)

    return run(BATCHES, backward), big_batch([[BATCHES[0], *BATCHES[2:4]], BATCHES[4:]])


@told("must be a scalar", "Take its mean")
def an_unreduced_loss(advice):
    def backward(micro, model, batch):
        micro.backward(errors(model, batch).mean() if advice else errors(model, batch))

    return run(BATCHES, backward), big_batch(WINDOWS)


# The model


@told("BatchNorm in training mode", "GroupNorm", "LayerNorm", "eval() mode")
def batch_norm(advice):
    others = {"GroupNorm": nn.GroupNorm(2, TOKENS), "LayerNorm": nn.LayerNorm(3)}
    model = nn.Sequential(others.get(advice, nn.BatchNorm1d(TOKENS)).double(), make_model())
    model[0].train(advice is None or advice in others)
    wanted = big_batch(WINDOWS, model=model)
    return train(wrap(BATCHES, 4), model=model), wanted


@told("that `model` does not hold", "accumulate([model, parameter], loader)")
def a_parameter_outside_the_model(advice):
    def loss_fn(both, batch):
        return sample_loss(both[0], batch) * both[1][0].exp()

    both = nn.ModuleList([make_model(), nn.ParameterList([torch.zeros((), dtype=torch.float64)])])
    wanted, (model, (parameter,)) = big_batch(WINDOWS, loss_fn, both), both
    loader = wrap(BATCHES, 4)
    optimizer = loader.gate(sgd(both))
    for place, batch in enumerate(loader):
        with accumulate([model, parameter] if advice else model, loader) as micro:
            # It joins the loss too late to be found there.
            late = not advice and place == 0
            micro.backward(sample_loss(model, batch) if late else loss_fn(both, batch))
            optimizer.step()
    return both, wanted


@told("share parameters", "accumulate([a, b], loader)")
def two_heads_on_one_trunk(advice):
    def loss_fn(both, batch):
        return sum(sample_loss(each, batch) for each in both)

    a, b = make_model(), make_model(1)
    b[0] = a[0]
    both, optimizer, loader = start(model=nn.ModuleList([a, b]))
    wanted = big_batch(WINDOWS, loss_fn, both)
    for batch in loader:
        for group in [[a, b]] if advice else [[a], [b]]:
            with accumulate(group, loader) as micro:
                micro.backward(loss_fn(group, batch))
        micro.step(optimizer)
    return both, wanted


@told("already had a block", "micro.backward() for each in one block")
def a_block_for_each_loss(advice):
    model, optimizer, loader = start()
    for batch in loader:
        for losses in [2] if advice else [1, 1]:
            with accumulate(model, loader) as micro:
                for _ in range(losses):
                    micro.backward(sample_loss(model, batch) / 2)
                micro.step(optimizer)
    return model, big_batch(WINDOWS)


@told("outside micro.backward", "inputs=that_model.parameters()")
def a_generators_loss_that_reaches_the_discriminator(advice):
    gan = Gan().accumulated(wrap(BATCHES, 4), isolate=bool(advice))
    return gan.weights(), Gan().plain(WINDOWS).weights()


@told("stepped before another's", "both micro.step() after both micro.backward()")
def an_alternating_gan(advice):
    gan = Gan().accumulated(wrap(BATCHES, 4), alternate=not advice)
    return gan.weights(), Gan().plain(WINDOWS).weights()


# Gradients and steps


@told("no micro.backward made", "micro.backward(loss) in place of loss.backward()")
def a_bare_backward(advice):
    def backward(micro, model, batch):
        loss = sample_loss(model, batch)
        micro.backward(loss) if advice else loss.backward()

    return run(BATCHES, backward), big_batch(WINDOWS)


@told("cleared or replaced", "Remove the zero_grad()", "loader.gate(optimizer)")
def zero_grad_on_every_batch(advice):
    model, optimizer, loader = start()
    if advice == "loader.gate(optimizer)":
        optimizer = loader.gate(optimizer)
    for batch in loader:
        if advice != "Remove the zero_grad()":
            optimizer.zero_grad()
        train_on(model, loader, batch, optimizer)
    return model, big_batch(WINDOWS)


@told("ran in mid-window", "micro.step(optimizer)", "loader.gate(optimizer)", "sync_gradients")
def a_step_on_every_batch(advice):
    model, optimizer, loader = start()
    if advice == "loader.gate(optimizer)":
        optimizer = loader.gate(optimizer)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if advice == "micro.step(optimizer)":
                micro.step(optimizer)
            elif advice != "sync_gradients" or micro.sync_gradients:
                optimizer.step()
    return model, big_batch(WINDOWS)


@told("changed in mid-window", "max_grad_norm=", "sync_gradients")
def clipping_on_every_batch(advice):
    model, optimizer, loader = start()
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
            if advice is None or (advice == "sync_gradients" and micro.sync_gradients):
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            micro.step(optimizer, max_grad_norm=0.01 if advice == "max_grad_norm=" else None)
    return model, big_batch(WINDOWS, clip=0.01)


@told("schedule moves on every", "micro.step(optimizer, scheduler)", "gate(optimizer, scheduler)")
def a_scheduler_on_every_batch(advice):
    model, optimizer, loader = start()
    scheduler = decay(optimizer)
    if advice == "gate(optimizer, scheduler)":
        optimizer, scheduler = loader.gate(optimizer, scheduler)
    for place, batch in enumerate(loader):
        if advice == "micro.step(optimizer, scheduler)":
            train_on(model, loader, batch, optimizer, scheduler)
        else:
            train_on(model, loader, batch, optimizer)
            if advice or place >= 3:  # torch itself warns of a scheduler that steps first
                scheduler.step()
    return model, big_batch(WINDOWS, schedule=decay)


@told("has been through scaler.scale()", "Pass the plain loss")
def a_scaled_loss(advice):
    (model, optimizer, loader), scaler = start(), torch.amp.GradScaler("cpu")
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            loss = sample_loss(model, batch)
            micro.backward(loss if advice else scaler.scale(loss))
            micro.step(optimizer)
    return model, big_batch(WINDOWS)


@told("scaler.step() would unscale", "accumulate(model, loader, scaler=scaler)")
def a_scaler_that_steps_a_gated_optimizer(advice):
    (model, optimizer, loader), scaler = start(), torch.amp.GradScaler("cpu")
    optimizer = loader.gate(optimizer)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            optimizer.step() if advice else scaler.step(optimizer)
    return model, big_batch(WINDOWS)


@told("A closure would", "optimizer.step() with no argument")
def a_closure(advice):
    model, optimizer, loader = start()
    optimizer = loader.gate(optimizer)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(loss := sample_loss(model, batch))
            optimizer.step() if advice else optimizer.step(loss.item)
    return model, big_batch(WINDOWS)


@told("has not had its closing backward", "Step after every model's micro.backward()")
def one_optimizer_for_two_models(advice):
    both, optimizer, loader = start(model=nn.ModuleList([make_model(), make_model(1)]))
    wanted = big_batch(WINDOWS, lambda ms, batch: sum(sample_loss(m, batch) for m in ms), both)
    for batch in loader:
        for model in both:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                if not advice or model is both[1]:
                    micro.step(optimizer)
    return both, wanted


# Loops and loaders


@told("closes a window was skipped", "micro.backward(loss, weight=0)")
def skipping_with_continue(advice):
    model, optimizer, loader = start()
    for place, batch in enumerate(loader):
        if place == 3 and not advice:
            continue
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), weight=0 if place == 3 else None)
            micro.step(optimizer)
    return model, big_batch([BATCHES[:3], BATCHES[4:]])


def prefetcher(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


@told("reads ahead", "put wrap() outside it")
def reading_ahead(advice):
    model, optimizer, loader = start(prefetcher(BATCHES) if advice else BATCHES)
    for batch in loader if advice else prefetcher(loader):
        train_on(model, loader, batch, optimizer)
    return model, big_batch(WINDOWS)


@told("had no current batch", "put wrap() outside it")
def cycling(advice):
    model, optimizer, loader = start(itertools.cycle(BATCHES) if advice else BATCHES)
    for batch in itertools.islice(loader if advice else itertools.cycle(loader), 16):
        train_on(model, loader, batch, optimizer)
    return model, big_batch(WINDOWS * 2)


@told("a window of another loader", "zip(a, b)")
def two_sources(advice):
    a, b = BATCHES[:4], BATCHES[4:]
    model, optimizer, loader = start(zip(a, b, strict=True) if advice else a, 2)
    if advice:
        for pair in loader:
            batch = joined(pair)
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch), weight=len(batch[0]))
                micro.step(optimizer)
    else:
        for first, second in zip(loader, other := wrap(b, 2), strict=True):
            train_on(model, loader, first, optimizer)
            train_on(model, other, second, optimizer)
    return model, big_batch([a[:2] + b[:2], a[2:] + b[2:]])


@told("but it yielded", "Correct its sampler's __len__", "remove it")
def a_wrong_length(advice):
    class Indices:
        def __iter__(self):
            return iter(range(15))

    if advice != "remove it":
        Indices.__len__ = lambda self: 15 if advice else 20
    return train(wrap(DataLoader(DATA, 2, sampler=Indices()), 4)), big_batch(WINDOWS)


@told("tail='drop' needs a length", "tail='step'", "tail='carry'")
def dropping_the_tail_of_a_stream(advice):
    tail = advice[6:-1] if advice else "drop"
    return train(wrap(Unsized(BATCHES), 4, tail=tail)), big_batch(WINDOWS)


@told("is being batched again", "batch_sampler=sampler")
def a_window_sampler_as_the_sampler(advice):
    sampler = WindowSampler(DATA, 8, batch_size=3, shuffle=False)
    loader = DataLoader(DATA, **{"batch_sampler" if advice else "sampler": sampler})
    return train(wrap(loader)), big_batch(WINDOWS)


@told("decides where windows end", "Leave it out")
def steps_beside_a_window_sampler(advice):
    loader = DataLoader(DATA, batch_sampler=WindowSampler(DATA, 8, batch_size=3, shuffle=False))
    return train(wrap(loader) if advice else wrap(loader, 4)), big_batch(WINDOWS)


@pytest.mark.parametrize(("loop", "seen", "remedy"), CASES)
def test_following_a_message_gives_the_big_batch(loop, seen, remedy):
    # The tests' settings turn a warning into an error.
    with pytest.raises((AccumulationError, AccumulationWarning, ValueError)) as message:
        loop(None)
    assert seen in str(message.value) and remedy in str(message.value)
    found, wanted = loop(remedy)
    assert_same(found, wanted)


def test_following_checks_advice_on_weights_gives_the_big_batch():
    def weighed(model, batch):
        return token_loss(model, batch), batch[2].sum()

    assert "return (loss, weight)" in " ".join(
        str(check(make_model(), miscounted_loss, DATA, 2)).split()
    )
    assert check(make_model(), weighed, DATA, 2).ok
    found = run(BATCHES, lambda micro, *both: micro.backward(*weighed(*both)))
    assert_same(found, big_batch(WINDOWS, token_loss))


def test_following_checks_advice_on_sums_gives_the_big_batch():
    def summed(model, batch):
        return errors(model, batch).sum() / 100

    assert 'reduction="sum"' in str(check(make_model(), summed, DATA, 2))
    found = run(BATCHES, lambda micro, *both: micro.backward(summed(*both), reduction="sum"))
    assert_same(found, big_batch(WINDOWS, summed))


def test_following_checks_advice_on_two_denominators_gives_the_big_batch():
    def backward(micro, model, batch):
        micro.backward(share_of_loss(model, batch, micro.totals), reduction="sum")

    report = " ".join(str(check(make_model(), whole_loss, DATA, 2)).split())
    assert "wrap(..., totals=), divide each term's sum by its micro.totals" in report
    assert_same(run(BATCHES, backward, totals=count), big_batch(WINDOWS, whole_loss))


def test_following_checks_advice_on_a_mean_over_nothing_gives_the_big_batch():
    data = make_data(15)
    data.tensors[2][2:4] = False
    assert "weighs 0" in " ".join(str(check(make_model(), miscounted_loss, data, 2)).split())
    batches = list(DataLoader(data, 2))
    assert_same(train(wrap(batches, 4), tokens=True), big_batch(chunked(batches, 4), token_loss))
