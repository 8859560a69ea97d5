"""A loss with two denominators, and the loop that gets them from `totals=`."""

from accumctx import accumulate
from tests.support.oracle import errors, make_model, sgd


def count(batch):
    return {"tokens": batch[2].sum(), "samples": len(batch[0])}


def two_means(model, batch):
    """A mean over the scored tokens, and one over the samples."""
    squares = errors(model, batch)
    return squares[batch[2]].mean(), squares[:, -1].mean()


def whole_loss(model, batch):
    """What the big batch trains on."""
    return sum(two_means(model, batch))


def share_of_loss(model, batch, totals):
    squares = errors(model, batch)
    return squares[batch[2]].sum() / totals["tokens"] + squares[:, -1].sum() / totals["samples"]


def train_on(model, loader, batch, optimizer, weight=None, **block):
    with accumulate(model, loader, **block) as micro:
        micro.backward(share_of_loss(model, batch, micro.totals), weight, reduction="sum")
        micro.step(optimizer)
    return micro


def train(loader, passes=1, model=None):
    """The model, and the windows of batches that it was given."""
    model, windows = make_model() if model is None else model, [[]]
    optimizer = sgd(model)
    for _ in range(passes):
        for batch in loader:
            windows[-1].append(batch)
            if train_on(model, loader, batch, optimizer).sync_gradients:
                windows.append([])
    return model, windows[:-1]
