"""With no `weight=`, a loss gives the big batch's update, or an error whose advice does."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from accumctx import AccumulationError, AccumulationWarning, accumulate, check, wrap
from tests.chunks.loops import train_in_chunks
from tests.support.losses import (
    CLAMPED,
    CLASSES,
    DATA,
    MAIN,
    UNEVEN,
    WINDOW,
    class_weighted,
    class_weights,
    count,
    each_sample,
    each_token,
    few_tokens,
    first_logits,
    fit,
    fused,
    mask_mean,
    sample_mean,
    samples,
    selection_mean,
    split,
    tagged,
    tagger,
    token_mean,
    tokens,
    two_denominators,
    two_shares,
    whole,
)
from tests.support.models import Fused, compiled
from tests.support.oracle import assert_same, big_batch, chunked, joined, sgd
from tests.support.tables import by_name

# Batches of 4, 5 and 10 have as many samples as there are steps, classes and tokens.
SPLITS = {"uneven": UNEVEN, "coincidences": [4, 5, 2, 1], "ten": [10, 2], "ones": [1] * WINDOW}


def windows(sizes=UNEVEN, data=DATA, **options):
    return wrap(split(sizes, data), len(sizes), **options)


def wanted(loss_fn, data=DATA, **options):
    return big_batch(whole(data), loss_fn, tagger(), **options)


def by_samples(loss_fn):
    """The model after updates on each batch's own loss, averaged so that a sample counts once."""

    def loss_of_window(model, window):
        parts = zip(*(field.split(UNEVEN) for field in window), strict=True)
        return sum(samples(part) * loss_fn(model, part) for part in parts) / WINDOW

    return wanted(loss_of_window)


def penalty(model):
    return sum(param.square().sum() for param in model.parameters())


def z_loss(model, batch):
    return model(batch[0])[batch[2]].logsumexp(1).square().mean()


def pixels(model, batch):
    labels = batch[3].masked_fill(~batch[2], 255).unflatten(1, (2, 5))
    return F.cross_entropy(model(batch[0]).mT.unflatten(2, (2, 5)), labels, ignore_index=255)


def offloaded(model, batch):
    with torch.autograd.graph.save_on_cpu():
        return token_mean(model, batch)


def preference(model, batch):
    scores = -F.cross_entropy(model(batch[0]).mT, batch[3], reduction="none")
    return -F.logsigmoid(scores[:, ::2].sum(1) - scores[:, 1::2].sum(1)).mean()


def each_sequence(model, batch):
    return list(map(F.cross_entropy, model(batch[0]), batch[3]))


def distillation(model, batch):
    teacher = batch[1][:, :CLASSES].softmax(1)
    return F.kl_div(first_logits(model, batch).log_softmax(1), teacher, reduction="batchmean")


OVER_TOKENS = {
    "cross-entropy": token_mean,
    "classes in the middle": lambda m, b: F.cross_entropy(m(b[0]).mT, b[3]),
    "smoothed": lambda m, b: token_mean(m, b, label_smoothing=0.1),
    "pixels, 255 ignored": pixels,
    "mask": mask_mean,
    "mask, clamped": lambda m, b: (each_token(m, b) * b[2]).sum() / tokens(b).clamp(min=1),
    "mask, as a number": lambda m, b: each_token(m, b).where(b[2], 0).sum() / int(tokens(b)),
    "summed cross-entropy": lambda m, b: token_mean(m, b, reduction="sum") / tokens(b),
    "selection": selection_mean,
    "masked_select": lambda m, b: each_token(m, b).masked_select(b[2]).mean(),
    "mse of a selection": lambda m, b: F.mse_loss(m(b[0])[b[2]][:, :3], b[0][b[2]]),
    "with a z-loss": lambda m, b: token_mean(m, b) + 0.1 * z_loss(m, b),
    "a z-loss alone": z_loss,
    "two heads halved": lambda m, b: (token_mean(m, b) + mask_mean(m, b)) / 2,
    "with a factor": lambda m, b: -0.3 * token_mean(m, b),
    "with a divisor": lambda m, b: token_mean(m, b) / 7,
    "with a penalty": lambda m, b: token_mean(m, b) + 0.01 * penalty(m),
    "with a term times 0": lambda m, b: token_mean(m, b) + 0 * each_token(m, b).sum(),
    "offloaded": offloaded,
}
OVER_SAMPLES = {
    "cross-entropy": sample_mean,
    "dense": lambda m, b: each_token(m, b).mean(),
    "dense, flattened": lambda m, b: F.mse_loss(m(b[0])[..., 0].flatten(), b[1].flatten()),
    "samples last": lambda m, b: each_token(m, b).T.mean(),
    "squeezed": lambda m, b: first_logits(m, b).squeeze().square().mean(),
    "sum / len": lambda m, b: each_sample(m, b).sum() / samples(b),
    "sum * (1 / len)": lambda m, b: each_sample(m, b).sum() * (1 / samples(b)),
    "(rows / len).sum()": lambda m, b: (each_sample(m, b) / samples(b)).sum(),
    "mean(0).sum()": lambda m, b: first_logits(m, b).square().mean(0).sum(),
    "batchmean": distillation,
    "with a penalty": lambda m, b: sample_mean(m, b) + 0.1 * m[0].weight.abs().mean(),
    "two terms": lambda m, b: sample_mean(m, b) + each_token(m, b).mean(),
    "pairs, beside labels of -100": preference,
    "each row's masked mean": lambda m, b: ((each_token(m, b) * b[2]).sum(1) / b[2].sum(1)).mean(),
    "stacked means": lambda m, b: torch.stack(each_sequence(m, b)).mean(),
    "sum() of means / len": lambda m, b: sum(each_sequence(m, b)) / samples(b),
}
READ = {
    **{f"tokens: {name}": (loss, tokens) for name, loss in OVER_TOKENS.items()},
    **{f"samples: {name}": (loss, samples) for name, loss in OVER_SAMPLES.items()},
    "class weights": (class_weighted, lambda b: class_weights(b)[b[3][:, 0]].sum()),
}


@by_name("sizes", SPLITS)
@by_name(("loss_fn", "denominator"), READ)
def test_one_mean_gives_the_big_batch_with_its_loss_and_weight(loss_fn, denominator, sizes):
    model = fit(windows(sizes), loss_fn, log=(log := []))
    assert_same(model, wanted(loss_fn, log=(big_log := [])))
    for (loss, weight), (big_loss, _), (batch,) in zip(log, big_log, whole(), strict=True):
        assert (loss, weight) == pytest.approx((big_loss, float(denominator(batch))), rel=1e-10)


@by_name("loss_fn", {name: loss for name, (loss, _) in READ.items()})
def test_check_passes_what_backward_trains(loss_fn):
    assert check(tagger(), loss_fn, tagged(WINDOW), 5).ok


@by_name("loss_fn", OVER_SAMPLES)
def test_a_mean_over_samples_has_the_bits_that_giving_them_has(loss_fn):
    read, given = fit(windows(), loss_fn), fit(windows(), loss_fn, weight=samples)
    torch.testing.assert_close(read.state_dict(), given.state_dict(), rtol=0, atol=0)


@by_name("loss_fn", MAIN)
def test_under_a_scaler(loss_fn):
    assert_same(fit(windows(), loss_fn, scaler=torch.amp.GradScaler("cpu")), wanted(loss_fn))


@pytest.mark.parametrize("chunk_size", [1, 4])
@by_name("loss_fn", MAIN)
def test_in_chunks(loss_fn, chunk_size):
    model, _ = train_in_chunks(windows([7, 5]), chunk_size, model=tagger(), loss_fn=loss_fn)
    assert_same(model, wanted(loss_fn))


@pytest.mark.parametrize("stop", [2, 4, 7])
@by_name("loss_fn", MAIN)
def test_across_a_resume(loss_fn, stop):
    def run(states=(), stop=None):
        parts = model, optimizer, loader = (model := tagger()), sgd(model), windows()
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        for place, batch in enumerate(loader, 1):
            with accumulate(model, loader) as micro:
                micro.backward(loss_fn(model, batch))
                micro.step(optimizer)
            if place == stop:
                return copy.deepcopy([part.state_dict() for part in parts])
        return model

    assert_same(run(run(stop=stop)), wanted(loss_fn))


def test_a_further_loss_over_the_same_tokens():
    model, loader = tagger(), windows()
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(token_mean(model, batch))
            micro.backward(mask_mean(model, batch))
            micro.step(optimizer)
    assert_same(model, wanted(lambda *both: token_mean(*both) + mask_mean(*both)))


def test_a_cross_entropy_weighs_its_tokens_with_no_padding_too():
    def unpadded(model, batch):
        return token_mean(model, [field[:, : int(tokens(batch))] for field in batch])

    assert_same(fit(windows([1] * WINDOW), unpadded), wanted(token_mean))


def test_dense_losses_over_shapes_that_differ_count_each_sample_once():
    def cropped(model, batch):
        return model(batch[0][:, : 10 - samples(batch)]).square().mean()

    assert_same(fit(windows(), cropped), by_samples(cropped))


def test_a_given_weight_is_taken_at_its_word():
    for loss_fn in (token_mean, two_denominators, summed, rmse):
        assert_same(fit(windows(), loss_fn, weight=samples), by_samples(loss_fn))


# Batches that add nothing


@pytest.mark.parametrize("place", range(4))
@by_name("loss_fn", {name: MAIN[name] for name in ("tokens", "mask", "selection")})
def test_a_mean_over_nothing_adds_nothing(loss_fn, place):
    data, rows = tagged(), torch.arange(WINDOW).split(UNEVEN)[place]
    data.tensors[2][rows], data.tensors[3][rows] = False, -100
    assert loss_fn(tagger(), data[rows]).isnan()
    model = fit(windows(data=data), loss_fn, log=(log := []))
    assert_same(model, wanted(loss_fn, data, log=(big_log := [])))
    assert log[0][0] == pytest.approx(big_log[0][0], rel=1e-10)


@pytest.mark.parametrize("skipped", UNEVEN)
def test_a_loss_times_zero_weighs_nothing_beside_a_count_and_else_its_samples(skipped):
    def skipping(loss_fn):
        return lambda m, b: m(b[0]).sum() * 0 if samples(b) == skipped else loss_fn(m, b)

    kept = chunked([batch for batch in split() if samples(batch) != skipped], 3)
    for loss_fn in (token_mean, mask_mean, sample_mean):
        assert_same(fit(windows(), skipping(loss_fn)), big_batch(kept, loss_fn, tagger()))
    dense = skipping(OVER_SAMPLES["dense"])
    assert_same(fit(windows(), dense), by_samples(dense))


def test_a_routers_balance_loss_takes_the_tokens_weight_and_warns_once():
    def routed(model, batch):
        gates = model(batch[0]).flatten(0, 1).softmax(1)
        load = F.one_hot(gates.argmax(1), CLASSES).double().mean(0)
        return token_mean(model, batch) + 0.1 * (gates.mean(0) * load).sum()

    def weighted_by_tokens(model, window):
        parts = zip(*(field.split(UNEVEN) for field in window), strict=True)
        return sum(tokens(part) * routed(model, part) for part in parts) / tokens(window)

    with pytest.warns(AccumulationWarning, match="depends on the split") as caught:
        model = fit(windows(), routed)
    assert len(caught) == 1 and "totals" not in str(caught[0].message)
    assert_same(model, wanted(weighted_by_tokens))


# Losses that no weight makes exact


def summed(model, batch):
    return each_sample(model, batch).sum() / 97


def sum_beside_mean(model, batch):
    return sample_mean(model, batch) + 0.01 * each_sample(model, batch).sum()


def checkpointed(model, batch):
    return checkpoint(token_mean, model, batch, use_reentrant=False)


def mixed_units(model, batch):
    return each_token(model, batch).mean() if samples(batch) in (2, 6) else token_mean(model, batch)


def similarities(first, second):
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def in_batch_negatives(model, batch):
    return similarities(model(batch[0][:, 0]), model(batch[0][:, 1]))


def rmse(model, batch):
    return each_token(model, batch).mean().sqrt()


SUMS = {
    "divided": summed,
    "scaled": lambda m, b: 0.01 * each_token(m, b).sum(),
    "torch's own": lambda m, b: token_mean(m, b, reduction="sum"),
    "a policy gradient": lambda m, b: (first_logits(m, b).log_softmax(1)[:, 0] * b[1][:, 0]).sum(),
}
UNREADABLE = {"fused": fused, "checkpointed": checkpointed}
if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):  # torch 2.6 reads it all the same
    del UNREADABLE["checkpointed"]
REFUSED = {
    "two denominators": (two_denominators, "out of proportion.*totals=", "coupled_loss"),
    "class weights and samples": (
        lambda m, b: class_weighted(m, b) + each_token(m, b).mean(),
        "out of proportion.*totals=",
        "coupled_loss",
    ),
    "a sum beside a mean": (sum_beside_mean, "adds a sum.*totals=", "coupled_loss"),
    **{f"sum: {name}": (loss, 'reduction="sum"', "weight") for name, loss in SUMS.items()},
    **{name: (loss, "cannot be read.*weight=", "weight") for name, loss in UNREADABLE.items()},
    "mixed units": (mixed_units, "counted in samples.*weight=", "weight"),
    "in-batch negatives": (in_batch_negatives, "steps=1.*forward_in_chunks", "coupled_loss"),
    "rmse": (rmse, "steps=1.*forward_in_chunks", "coupled_loss"),
}


@by_name(("loss_fn", "advice", "cause"), REFUSED)
def test_it_is_refused_before_any_update_and_check_says_the_same(loss_fn, advice, cause):
    with pytest.raises(AccumulationError, match=advice) as error:
        fit(windows(), loss_fn, model := tagger())
    assert_same(model, tagger())
    report = check(model, loss_fn, tagged(WINDOW), 5)
    assert (report.ok, report.causes) == (False, [cause])
    assert "".join(str(error.value).split()) in "".join(str(report).split())


@by_name("loss_fn", {name: row[0] for name, row in REFUSED.items()})
def test_nothing_is_refused_in_a_window_of_one_batch(loss_fn):
    assert_same(fit(windows([WINDOW]), loss_fn), wanted(loss_fn))


@pytest.mark.parametrize("name", ["two denominators", "sum: scaled", "fused"])
def test_chunks_are_refused_as_batches_are(name):
    loss_fn, advice, _ = REFUSED[name]
    with pytest.raises(AccumulationError, match=advice):
        train_in_chunks(
            windows([WINDOW]), 5, model=(model := tagger()), loss_fn=loss_fn, exact=False
        )
    assert_same(model, tagger())


def fit_with_totals(share):
    model, loader = tagger(), windows(totals=count)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(share(model, batch, micro.totals), reduction="sum")
            micro.step(optimizer)
    return model


def test_totals_serve_two_denominators_and_a_sum_beside_a_mean():
    def share(model, batch, totals):
        mean = sample_mean(model, batch, reduction="sum") / totals["samples"]
        return mean + 0.01 * each_sample(model, batch).sum()

    assert_same(fit_with_totals(two_shares), wanted(two_denominators))
    assert_same(fit_with_totals(share), wanted(sum_beside_mean))


def test_a_mean_that_ignores_the_totals_is_refused():
    with pytest.raises(AccumulationError, match='is a mean, but came with reduction="sum"'):
        fit_with_totals(lambda model, batch, totals: token_mean(model, batch))


@by_name("loss_fn", SUMS)
def test_a_sum_trains_as_a_sum_or_as_the_mean_that_it_is_said_to_be(loss_fn):
    assert_same(fit(windows(), loss_fn, reduction="sum"), wanted(loss_fn))
    model = fit(windows([4] * 3), loss_fn, reduction="mean")
    assert_same(model, wanted(lambda *both: loss_fn(*both) / 3))


def test_a_chunks_sum_may_be_said_to_be_a_mean():
    loader, loss_fn = windows([WINDOW]), SUMS["scaled"]
    options = {"reduction": "mean", "exact": False}  # as their mean is not the batch's sum
    model, _ = train_in_chunks(loader, 4, model=tagger(), loss_fn=loss_fn, **options)
    assert_same(model, wanted(lambda *both: loss_fn(*both) / 3))


def test_a_loss_that_is_said_to_be_a_mean_is_still_read():
    assert_same(fit(windows(), token_mean, reduction="mean"), wanted(token_mean))
    with pytest.raises(AccumulationError, match="out of proportion"):
        fit(windows(), two_denominators, reduction="mean")


@by_name("loss_fn", UNREADABLE)
def test_an_unreadable_loss_trains_with_its_weight(loss_fn):
    assert_same(fit(windows(), loss_fn, weight=tokens), wanted(token_mean))


def test_an_unreadable_loss_with_no_ragged_labels_counts_samples():
    data = TensorDataset(*DATA.tensors[:3])
    model = fit(windows(data=data), lambda *both: Fused.apply(each_token(*both).mean()))
    assert_same(model, wanted(OVER_SAMPLES["dense"]))


@pytest.mark.slow
def test_a_compiled_loss_is_unreadable_and_a_compiled_model_is_not():
    with pytest.raises(AccumulationError, match="cannot be read.*weight="):
        fit(windows([6, 6]), compiled(token_mean))
    assert_same(fit(windows([6, 6]), token_mean, compiled(tagger())), wanted(token_mean))


def test_mixed_units_train_with_a_weight_for_each_batch():
    assert_same(fit(windows(), mixed_units, weight=samples), by_samples(mixed_units))


@by_name("mean", {"samples": OVER_SAMPLES["dense"], "tokens": token_mean})
def test_a_mean_that_is_still_divided_by_steps(mean):
    def divided(model, batch):
        return mean(model, batch) / len(UNEVEN)

    with pytest.raises(AccumulationError, match="divided by `steps`.*weight="):
        fit(windows(), divided, model := tagger())
    assert_same(model, tagger())
    weight = tokens if mean is token_mean else samples
    assert_same(fit(windows(), divided, weight=weight), wanted(divided))


def test_two_backwards_that_are_each_halved_are_not_divided_by_steps():
    model, loader = tagger(), windows([7, 5])
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_mean(model, batch) / 2)
            micro.backward(sample_mean(model, batch) / 2)
            micro.step(optimizer)
    assert_same(model, wanted(sample_mean))


def test_in_batch_negatives_train_from_a_chunked_forward():
    model, loader = tagger(), windows([WINDOW])
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            views = [micro.forward_in_chunks(model, batch[0][:, n], 5) for n in (0, 1)]
            micro.backward(similarities(*views))
            micro.step(optimizer)
    assert_same(model, wanted(in_batch_negatives))


def test_only_the_runs_first_batch_is_judged_for_being_no_mean():
    calls = itertools.count()

    def later(model, batch):
        return rmse(model, batch) if next(calls) else each_token(model, batch).mean()

    model = fit(windows(), later)
    first = DATA[: UNEVEN[0]][0]
    mean = OVER_SAMPLES["dense"]
    assert_same(model, by_samples(lambda m, b: (mean if b[0].equal(first) else rmse)(m, b)))


# Batches whose samples cannot be counted


def packed(rows):
    """One row of the scored tokens, with no padding."""
    x, y, mask, labels = joined([[field[None] for field in row] for row in rows])
    return [field[mask][None] for field in (x, y, mask, labels)]


def test_a_count_and_a_summed_loss_need_no_samples():
    def share(model, batch):
        return token_mean(model, batch, reduction="sum") / 100

    loader = DataLoader(DATA, 3, collate_fn=packed)
    assert_same(fit(wrap(loader, 4), token_mean), wanted(token_mean))
    assert_same(fit(wrap(loader, 4), share, reduction="sum"), wanted(share))
    with pytest.raises(AccumulationError, match="cannot be counted.*weight=n"):
        fit(wrap(loader, 4), OVER_SAMPLES["dense"])


# Metrics


def window_metric(loss_fn, metric, weight=None, data=DATA):
    model, loader = tagger(), windows(data=data)
    for batch in itertools.islice(loader, len(UNEVEN)):
        with accumulate(model, loader) as micro:
            metrics = {"y": metric(batch)}
            micro.backward(loss_fn(model, batch), weight and weight(batch), metrics=metrics)
    return pytest.approx(micro.window_metrics["y"].item(), rel=1e-10)


def per_token(batch):
    return batch[1][batch[2]].mean()


def per_sample(batch):
    return batch[1].mean()


def test_a_metric_is_over_the_samples_or_the_given_weight():
    first = DATA[:WINDOW]
    assert per_sample(first).item() == window_metric(sample_mean, per_sample)
    assert per_token(first).item() == window_metric(token_mean, per_token, tokens)
    unmasked = tagged()
    unmasked.tensors[3].clamp_(min=0)
    assert per_sample(first).item() == window_metric(token_mean, per_sample, data=unmasked)


@by_name(("metric", "weight"), {"tokens": (per_token, tokens), "samples": (per_sample, samples)})
def test_a_metric_beside_a_token_mean_must_say_what_it_is_over(metric, weight):
    with pytest.raises(AccumulationError, match=r"\(value, weight\)"):
        window_metric(token_mean, metric)
    assert metric(DATA[:WINDOW]).item() == window_metric(
        token_mean, lambda b: (metric(b), weight(b))
    )


@by_name("loss_fn", CLAMPED)
def test_a_clamped_count_weighs_0_if_nothing_is_scored_and_1_for_one_token(loss_fn):
    data = few_tokens()
    assert_same(fit(windows(data=data), loss_fn, tagger()), wanted(loss_fn, data))
    model, _ = train_in_chunks(wrap(split([WINDOW], data)), 1, model=tagger(), loss_fn=loss_fn)
    assert_same(model, wanted(loss_fn, data))
