"""Opacus clips each sample's gradient and adds noise. The oracle is Opacus on the big batch."""

import pytest
import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import assert_same, errors, make_loader, make_model, sgd


class Private:
    """What `make_private` returns, with seeded noise and sampling."""

    def __init__(self, batch_size, reduction, poisson=False):
        model = make_model()
        self.engine, self.reduction = PrivacyEngine(accountant="rdp"), reduction
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=sgd(model, lr=0.02),
            data_loader=make_loader(22, batch_size, generator=torch.Generator().manual_seed(1)),
            noise_multiplier=0.5,
            noise_generator=torch.Generator().manual_seed(2),
            max_grad_norm=1.0,
            loss_reduction=reduction,
            poisson_sampling=poisson,
        )

    def loss(self, batch):
        losses = errors(self.model, batch).mean(1)
        return losses.sum() if self.reduction == "sum" else losses.mean()

    def plain(self, loader=None):
        for batch in self.loader if loader is None else loader:
            self.loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def accumulated(self, steps):
        train = wrap(self.loader, steps)
        for batch in train:
            with accumulate(self.model, train) as micro:
                micro.backward(self.loss(batch), reduction=self.reduction)
                micro.step(self.optimizer)
        return self


def assert_same_run(found, wanted):
    assert_same(found.model, wanted.model)
    assert found.engine.accountant.history == wanted.engine.accountant.history


def test_sums_give_the_big_batch_with_noise_and_accounting_once_a_window():
    found = Private(4, "sum").accumulated(2)
    assert_same_run(found, Private(8, "sum").plain())
    assert found.engine.accountant.history == [(0.5, 1 / 3, 3)]


def test_means_are_refused_with_the_way_that_is_exact():
    with pytest.raises(AccumulationError, match='reduction="sum"'):
        Private(4, "mean").accumulated(2)


@pytest.mark.parametrize("poisson", [False, True])
def test_windows_of_one_batch_are_exact_and_quiet(poisson):
    assert_same_run(Private(8, "mean", poisson).accumulated(1), Private(8, "mean", poisson).plain())


def test_opacus_refuses_to_accumulate_poisson_batches():
    with pytest.raises(ValueError, match="Poisson sampling is not compatible"):
        Private(4, "sum", poisson=True).accumulated(2)


def test_the_advice_for_poisson_batches_is_exact():
    run = Private(8, "mean", poisson=True)
    with BatchMemoryManager(
        data_loader=run.loader, max_physical_batch_size=4, optimizer=run.optimizer
    ) as loader:
        run.plain(loader)
    assert_same_run(run, Private(8, "mean", poisson=True).plain())
