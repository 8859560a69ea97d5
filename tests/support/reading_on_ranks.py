"""Losses with no `weight=` on two uneven ranks. Each case takes a function that wraps a model."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from accumctx import AccumulationError, wrap
from tests.support.losses import (
    MAIN,
    each_token,
    fit,
    fused,
    tagged,
    tagger,
    token_mean,
    tokens,
    two_denominators,
)
from tests.support.models import Fused
from tests.support.oracle import assert_same, big_batch, joined
from tests.support.ranks import mine, windows_of


def uneven_hands():
    """Five batches and three, so the second rank has filler in two windows of two batches."""
    rows = [each.tolist() for each in torch.arange(24).split([3, 1, 6, 2, 3, 2, 4, 3])]
    batches = list(DataLoader(tagged(), batch_sampler=rows))
    return batches[:5], batches[5:]


def on_each_rank(*loss_fns):
    return loss_fns[dist.get_rank()]


def dense(model, batch):
    return each_token(model, batch).mean()


def one_mean(loss_fn, wrapper):
    hands = uneven_hands()
    if loss_fn is not MAIN["class weights"]:  # and one mean is over nothing
        hands[1][1][2].fill_(False), hands[1][1][3].fill_(-100)
    model = fit(wrap(mine(hands), 2), loss_fn, wrapper(tagger()), log=(log := []))
    assert_same(model, big_batch(windows_of(hands, 2), loss_fn, tagger(), log=(big_log := [])))
    assert [loss for loss, _ in log] == pytest.approx([loss for loss, _ in big_log], rel=1e-10)
    if loss_fn is token_mean:
        assert [weight for _, weight in log] == [tokens(joined(w)) for w in windows_of(hands, 2)]


def refused(loss_fns, steps, advice, wrapper):
    """Every rank raises in the same window, so their collectives still meet afterwards."""
    hands, model = uneven_hands(), wrapper(tagger())
    with pytest.raises(AccumulationError, match=advice):
        fit(wrap(mine(hands), steps), on_each_rank(*loss_fns), model)
    assert_same(model, tagger())
    model = fit(
        wrap(mine(hands), 2), on_each_rank(token_mean, fused), wrapper(tagger()), weight=tokens
    )
    assert_same(model, big_batch(windows_of(hands, 2), token_mean, tagger()))


def unreadable_on_one_rank_with_no_labels(wrapper):
    hands = [[batch[:3] for batch in hand] for hand in uneven_hands()]
    loss_fn = on_each_rank(dense, lambda *both: Fused.apply(dense(*both)))
    model = fit(wrap(mine(hands), 2), loss_fn, wrapper(tagger()))
    assert_same(model, big_batch(windows_of(hands, 2), dense, tagger()))


REFUSALS = {
    "two denominators": ([two_denominators] * 2, 2, "out of proportion.*totals="),
    # With one batch each, neither rank can see it by itself.
    "two denominators between ranks": ([two_denominators] * 2, 1, "out of proportion.*totals="),
    "samples on one rank": ([token_mean, dense], 1, "counted in samples.*weight="),
    "unreadable on one rank": ([token_mean, fused], 2, "cannot be read.*weight="),
    "a sum on one rank": ([lambda *both: each_token(*both).sum(), dense], 2, 'reduction="sum"'),
}
CASES = {
    **{name: functools.partial(one_mean, loss_fn) for name, loss_fn in MAIN.items()},
    **{name: functools.partial(refused, *row) for name, row in REFUSALS.items()},
    "unreadable on one rank, with no labels": unreadable_on_one_rank_with_no_labels,
}
