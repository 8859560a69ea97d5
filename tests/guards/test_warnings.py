"""Loops that run, but not as the big batch would, get one warning with the remedy."""

import pytest
from torch import nn

from accumctx import AccumulationWarning, wrap
from tests.support.meddling import BATCHES
from tests.support.models import normed
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    train,
)


def warnings_of(run, match):
    with pytest.warns(AccumulationWarning, match=match) as caught:
        run()
    return len(caught)


def test_batch_norm_in_a_split_window_warns_once_and_names_the_layers():
    model = nn.Sequential(nn.Identity(), normed())
    assert warnings_of(lambda: train(wrap(BATCHES, 4), 2, model), r"\(1.0\).*GroupNorm") == 1
    assert_same(
        train(wrap(BATCHES), model=normed()), big_batch(chunked(BATCHES, 1), model=normed())
    )
    wanted = big_batch(chunked(BATCHES, 4), model=normed().eval())
    assert_same(train(wrap(BATCHES, 4), model=normed().eval()), wanted)


def test_models_that_take_turns_by_epoch_warn_once_each():
    models, loader = [normed(), normed()], wrap(BATCHES, 4)
    assert warnings_of(lambda: [train(loader, model=m) for m in models * 3], "BatchNorm") == 2
