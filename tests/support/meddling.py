"""A loop that can be meddled with, and the faults that the guards' tests put into it."""

import itertools

from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import make_batches, make_model, sample_loss, sgd, token_loss

BATCHES = make_batches(8)


WINDOW = 3  # in which meddling begins: any but the first, in which the guards may read a device
STYLES = ["micro", "gated", "by hand"]


def batches_for(window, steps=4):
    """The batches of the windows before `window`, and eight more."""
    return list(itertools.islice(itertools.cycle(BATCHES), (window - 1) * steps + len(BATCHES)))


def loop(
    meddle,
    where,
    *,
    steps=4,
    model=None,
    style="micro",
    optimizer=None,
    window=1,
    only=None,
    move=list,
):
    """The ordinary loop, with `meddle(model, optimizer, batch)` called at one point in it.

    The meddling begins with `window`. It comes on every batch from there on, or just once, `only`
    batches after that window's first. `move` is given the batches, to put them on a device.
    """
    model = make_model() if model is None else model
    loader, raw = wrap(move(batches_for(window, steps)), steps), optimizer or sgd(model)
    gated = loader.gate(raw) if style == "gated" else None

    def at(point):
        if point == where and place >= 0 and only in (None, place):
            meddle(model, raw, batch)

    for place, batch in enumerate(loader, start=(1 - window) * steps):  # noqa: B007
        at("before")
        with accumulate(model, loader) as micro:
            at("first")
            micro.backward(token_loss(model, batch), batch[2].sum())
            at("between")
            if style == "micro":
                micro.step(raw)
            elif style == "gated":
                gated.step()
            elif micro.sync_gradients:
                raw.step()
        at("after")
    return model


def bare_backward(model, optimizer, batch):
    sample_loss(model, batch).backward()


FAULTS = {
    "bare backward": (bare_backward, r"micro.backward\(loss\) in place of loss.backward"),
    "zero_grad": (lambda m, o, b: m.zero_grad(), r"Remove the zero_grad\(\)"),
    "in-place zero_grad": (lambda m, o, b: o.zero_grad(False), r"Remove the zero_grad\(\)"),
    "one layer's zero_grad": (lambda m, o, b: m[2].zero_grad(), r"2.weight.*Remove the zero_grad"),
    "step": (lambda m, o, b: o.step(), r"Use micro.step\(optimizer\)"),
    "clip": (lambda m, o, b: nn.utils.clip_grad_norm_(m.parameters(), 0.01), "max_grad_norm="),
}
