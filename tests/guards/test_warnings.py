"""Loops that run, but not as the big batch would, get one warning with the remedy."""

import pytest
import torch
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


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_ignored_labels_without_a_weight_warn_once(convert):
    labels = [convert(torch.tensor([[1, -100 * (n > 0)]] * 2)) for n in range(8)]
    batches = [(*batch, label) for batch, label in zip(BATCHES, labels, strict=True)]
    assert warnings_of(lambda: train(wrap(batches, 4), 2), r"weight=\(labels != -100\)") == 1
    train(wrap(batches, 4), tokens=True)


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
