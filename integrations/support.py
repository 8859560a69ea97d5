"""The two loops that are compared, for any model, loss and kind of batch."""

import contextlib
import copy
import importlib
import importlib.util
import sys

from accumctx import accumulate
from tests.support.oracle import flat, sgd


@contextlib.contextmanager
def part_of_timm(name):
    """An installed part of timm, without running timm's own `__init__`.

    That imports the models, which need torchvision, and PyPI's torchvision does not load beside
    the CPU build of torch. The schedulers and the losses use neither.
    """
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    try:
        yield importlib.import_module(f"timm.{name}")
    finally:
        del sys.modules["timm"]  # transformers must not take the empty package for the whole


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
