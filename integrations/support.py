"""The two loops that are compared, for any model, loss and kind of batch."""

import copy

from accumctx import accumulate
from tests.support.oracle import flat, sgd


def plainly_trained(model, big_batches, loss_fn):
    """A copy of the model after one update in plain PyTorch for each big batch."""
    model = copy.deepcopy(model)
    start, optimizer = flat(model), sgd(model)
    for batch in big_batches:
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not flat(model).equal(start), "a comparison of untrained models would prove nothing"
    return model


def trained(model, train, loss_fn, weight_fn=None, passes=1):
    """A copy of the model after the ordinary loop over a wrapped loader."""
    model = copy.deepcopy(model)
    optimizer = sgd(model)
    for _ in range(passes):
        for batch in train:
            with accumulate(model, train) as micro:
                weight = weight_fn(batch) if weight_fn else None
                micro.backward(loss_fn(model, batch), weight=weight)
                micro.step(optimizer)
    return model
