"""What `state_dict()` saves in format 1: every key, value and type, and the count of items.

The fixture is text (read it with `xzcat`): for each run, a line for every moment at which a loop
could save. RNG states stand in it as digests. It was written by running this module with
`python -m`, with `accumctx/` as released in 0.1.0, and is never rewritten. If a test here fails,
the format has changed: undo that, or start a new format as docs/checkpoints.md describes.
"""

import hashlib
import itertools
import json
import lzma
import random
from importlib.metadata import version
from pathlib import Path

import numpy
import pytest
import torch

from accumctx import accumulate, wrap
from accumctx._checkpoint import format_1
from tests.support.loaders import LOADERS
from tests.support.oracle import decay, make_loader, make_model, sgd, token_loss

FIXTURE = Path(__file__).parents[1] / "fixtures/saved_states_1.json.xz"
EPOCHS = 3
# A pass has 7 batches, so a window of 20 is carried twice.
STEPS = {"3": 3, "20": 20, "ramp": lambda step: 1 + step % 4}


class PlainStream:
    def __iter__(self):
        return iter(list(make_loader(13, 2)))


KINDS = {**LOADERS, "plain stream": PlainStream}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:8]


def describe(value):
    """Text that differs if any key, value or type does. The order of keys is no part of it."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        return f"{kind}({value.dtype}, {list(value.shape)}, {digest(value.numpy().tobytes())})"
    if isinstance(value, dict):
        items = sorted(f"{key!r}: {describe(item)}" for key, item in value.items())
        return f"{kind}({', '.join(items)})"
    if isinstance(value, (list, tuple)):
        items = ", ".join(map(describe, value))
        if len(value) > 100:  # the words of Python's or NumPy's generator
            items = f"{len(value)} items, {digest(items.encode())}"
        return f"{kind}({items})"
    return repr(value) if type(value) in (type(None), bool, int, str) else f"{kind}({value!r})"


class Run:
    """A training run that notes its loader's state at every chance.

    `loop` is "gated", or names the one way in which the loop differs from that.
    """

    def __init__(self, kind, tail, steps, loop):
        torch.manual_seed(0)
        random.seed(0)
        numpy.random.seed(0)
        self.kind, self.tail, self.steps, self.loop = kind, tail, steps, loop
        self.model, self.lines, self.states = make_model(), [], []
        self.optimizer = sgd(self.model)
        self.build()

    def build(self):
        steps = None if "planned" in self.kind else STEPS[self.steps]
        self.loader = wrap(KINDS[self.kind](), steps, tail=self.tail)
        if self.loop not in ("micro.step", "by hand"):
            self.gated, self.per_update = self.loader.gate(self.optimizer, decay(self.optimizer))
            _, self.per_epoch = self.loader.gate(self.optimizer, decay(self.optimizer))

    def save(self, moment):
        self.states.append(self.loader.state_dict())
        self.lines.append(f"{moment}: {describe(self.states[-1])}")

    def train(self):
        self.save("start")
        for epoch in range(EPOCHS):
            if "distributed" in self.kind:
                self.loader.set_epoch(epoch)
            if self.loop in ("break", "resume"):
                self.read(5)
                self.save("after a break")
            if self.loop == "resume":
                self.resume()
            self.read(None)
            self.save("pass end")
            if self.loop == "gated":
                self.per_epoch.step()
                self.save("after the epoch's scheduler")
            elif self.loop == "resume":
                self.resume()
            elif self.loop == "new loader":
                self.loader.loader = KINDS[self.kind]()
                self.save("with a new loader")
        return self.lines

    def resume(self):
        state = self.loader.state_dict()
        self.build()
        self.loader.load_state_dict(state)
        self.save("after a load")

    def read(self, count):
        for batch in itertools.islice(self.loader, count):
            self.save("before the block")
            with accumulate(self.model, self.loader) as micro:
                micro.backward(token_loss(self.model, batch), batch[2].sum())
                if micro.sync_gradients:
                    self.save("before the step")
                self.step(micro)
            self.save("window end" if micro.sync_gradients else "mid-window")

    def step(self, micro):
        if self.loop == "micro.step":
            micro.step(self.optimizer)
        elif self.loop != "by hand":
            self.gated.step()
        elif micro.sync_gradients:
            self.optimizer.step()
        if micro.sync_gradients:
            self.save("after the step")
        if self.loop not in ("micro.step", "by hand"):
            self.per_update.step()


def runs_to_record():
    for kind in KINDS:
        stream = kind in ("stateful iterable", "stateful stream", "plain stream")
        tails = ["step"] if "planned" in kind else ["step", "carry"] + ["drop"] * (not stream)
        yield from ((kind, tail, "3", "gated") for tail in tails)
    yield from (("shuffled", tail, "ramp", "gated") for tail in ("step", "carry", "drop"))
    for kind in ("sequence", "shuffled", "stateful", "stateful stream", "planned"):
        tail = "step" if kind == "planned" else "carry"
        for loop in ("micro.step", "by hand", "break", "resume", "new loader"):
            yield kind, tail, "3", loop
        if tail == "carry":
            yield kind, tail, "20", "gated"


if __name__ == "__main__":
    recorded = {", ".join(run): Run(*run).train() for run in runs_to_record()}
    with lzma.open(FIXTURE, "xt") as file:
        json.dump({"torchdata": version("torchdata"), "runs": recorded}, file, indent=1)

RELEASED = json.loads(lzma.decompress(FIXTURE.read_bytes()))


@pytest.mark.filterwarnings("ignore:The last pass was left in mid-window")
@pytest.mark.parametrize("name", RELEASED["runs"])
@pytest.mark.slow
def test_the_saved_state_is_the_released_one(name):
    run = Run(*name.split(", "))
    if type(run.loader.loader).__name__ == "StatefulDataLoader":
        if version("torchdata") != RELEASED["torchdata"]:
            pytest.skip(f"The nested states are those of torchdata {RELEASED['torchdata']}.")
    for found, wanted in zip(run.train(), RELEASED["runs"][name], strict=True):
        assert found == wanted
    assert [fault for state in run.states for fault in format_1.faults(state, "rank0")] == []
