"""Schedule-free optimizers also move the weights in `train()` and `eval()`."""

import pytest
import torch
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper, SGDScheduleFree

from accumctx import accumulate, wrap
from tests.support.oracle import assert_same, make_loader, make_model, sample_loss

OPTIMIZERS = {
    "sgd": lambda params: SGDScheduleFree(params, lr=0.1, warmup_steps=2),
    "adamw": lambda params: AdamWScheduleFree(params, lr=0.01, warmup_steps=2),
    "wrapper": lambda params: ScheduleFreeWrapper(torch.optim.SGD(params, lr=0.1), momentum=0.9),
}


def big_batch_run(kind):
    model = make_model()
    optimizer = OPTIMIZERS[kind](model.parameters())
    for _ in range(2):
        optimizer.train()
        for batch in make_loader(22, 8):
            sample_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
    return model


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_micro_step(kind):
    model, train = make_model(), wrap(make_loader(22, 4), 2)
    optimizer = OPTIMIZERS[kind](model.parameters())
    for _ in range(2):
        optimizer.train()
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(sample_loss(model, batch))
                micro.step(optimizer)
        optimizer.eval()
    assert_same(model, big_batch_run(kind))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_gate(kind):
    model, train = make_model(), wrap(make_loader(22, 4), 2)
    optimizer = train.gate(OPTIMIZERS[kind](model.parameters()))
    for _ in range(2):
        optimizer.train()
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(sample_loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        optimizer.eval()
    assert_same(model, big_batch_run(kind))
