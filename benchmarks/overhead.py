"""CPU time per micro-batch over a hand-written loop that makes the same updates."""

import functools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import accumctx

from .earlier import release
from .timing import ratio, table, take_turns

STEPS = 8


class Problem:
    """Batches in memory, so that no loader hides the overhead."""

    tokens = False
    clip = None

    def loss(self, model, x, y):
        return F.mse_loss(model(x), y)

    def set_up(self):
        torch.manual_seed(0)
        model = self.model()
        return model, torch.optim.SGD(model.parameters(), lr=1e-3)


class Tiny(Problem):
    name, rounds = "`Linear(8, 1)`", 200

    def __init__(self):
        self.batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(16 * STEPS)]

    def model(self):
        return nn.Linear(8, 1)


class Transformer(Problem):
    name, rounds = "small transformer, token weights, clipping", 60
    tokens, clip = True, 1.0

    def __init__(self):
        tokens = torch.randint(256, (STEPS, 8, 32))
        labels = tokens.masked_fill(torch.arange(32) > torch.randint(32, (STEPS, 8, 1)), -100)
        self.batches = list(zip(tokens, labels, strict=True))

    def model(self):
        layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)]
        return nn.Sequential(nn.Embedding(256, 64), *layers, nn.Linear(64, 256))

    def loss(self, model, x, y):
        return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


class LargerBatches(Transformer):
    name = "small transformer, token weights, clipping, batches 6 times as large"

    def __init__(self):
        self.batches = [(x.repeat(6, 1), y.repeat(6, 1)) for x, y in Transformer().batches]


class ManyTensors(Problem):
    name, rounds = "1,000 parameter tensors", 60

    def __init__(self):
        self.batches = [(torch.randn(4, 8), torch.randn(4, 8)) for _ in range(STEPS)]

    def model(self):
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(500)))


class ManyTensorsWeighted(ManyTensors):
    name, rounds = "1,000 parameter tensors, token weights, clipping", 30
    tokens, clip = True, 1.0

    def __init__(self):
        self.batches = [tuple(torch.randint(8, (2, 4, 1))) for _ in range(STEPS)]
        for _, labels in self.batches[::3]:
            labels[0, 0] = -100

    def model(self):
        return nn.Sequential(nn.Embedding(8, 8), *super().model())

    loss = Transformer.loss


def shares(problem, window):
    """What each loss is multiplied by. An exact token mean has to count the window first."""
    if not problem.tokens:
        return None
    counts = [int((labels != -100).sum()) for _, labels in window]
    return [count / sum(counts) for count in counts]


def by_hand(problem):
    model, optimizer = problem.set_up()

    def run():
        for start in range(0, len(problem.batches), STEPS):
            window = problem.batches[start : start + STEPS]
            factors = shares(problem, window)
            for place, (x, y) in enumerate(window):
                loss = problem.loss(model, x, y)
                (loss / STEPS if factors is None else loss * factors[place]).backward()
            if problem.clip:
                nn.utils.clip_grad_norm_(model.parameters(), problem.clip)
            optimizer.step()
            optimizer.zero_grad()

    return run


def with_accumctx(problem, package=accumctx):
    (model, optimizer), train = problem.set_up(), package.wrap(problem.batches, STEPS)
    accumulate = package.accumulate

    def run():
        for x, y in train:
            with accumulate(model, train) as micro:
                weight = (y != -100).sum() if problem.tokens else None
                micro.backward(problem.loss(model, x, y), weight)
                micro.step(optimizer, max_grad_norm=problem.clip)

    return run


def with_accelerate(problem):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=STEPS)
    model, optimizer = accelerator.prepare(*problem.set_up())

    def run():
        for start in range(0, len(problem.batches), STEPS):
            window = problem.batches[start : start + STEPS]
            factors = shares(problem, window)
            for place, (x, y) in enumerate(window):
                with accelerator.accumulate(model):
                    loss = problem.loss(model, x, y)
                    accelerator.backward(
                        loss if factors is None else loss * (factors[place] * STEPS)
                    )
                    if problem.clip and accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), problem.clip)
                    optimizer.step()
                    optimizer.zero_grad()

    return run


def with_fabric(problem):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(*problem.set_up())

    def run():
        for start in range(0, len(problem.batches), STEPS):
            window = problem.batches[start : start + STEPS]
            factors = shares(problem, window)
            for place, (x, y) in enumerate(window):
                with fabric.no_backward_sync(model, enabled=place < STEPS - 1):
                    loss = problem.loss(model, x, y)
                    fabric.backward(loss / STEPS if factors is None else loss * factors[place])
            if problem.clip:
                fabric.clip_gradients(model, optimizer, max_norm=problem.clip)
            optimizer.step()
            optimizer.zero_grad()

    return run


def main(peers):
    loops = {"by hand": by_hand, "by hand again": by_hand, "accumctx": with_accumctx}
    if (earlier := release()) is not None:
        loops[f"accumctx {earlier.__version__}"] = functools.partial(with_accumctx, package=earlier)
    if peers:
        loops |= {"Accelerate": with_accelerate, "Fabric": with_fabric}
    rows = []
    for problem in (Tiny(), Transformer(), ManyTensors(), ManyTensorsWeighted()):
        # A turn is a whole pass, so that what is paid once a pass counts too.
        contenders = {name: loop(problem) for name, loop in loops.items()}
        seconds = take_turns(contenders, problem.rounds, clock=time.process_time)
        base = seconds.pop("by hand")
        each = f"{statistics.median(base) / len(problem.batches) * 1e6:,.0f} µs"
        rows.append([problem.name, each, *(ratio(times, base) for times in seconds.values())])
    table(["model", *loops], rows)
