"""A loader as slow as the model: streaming, against reading each window first to count it."""

import itertools
import statistics
import time

from torch.utils.data import DataLoader

from accumctx import accumulate, wrap

from .overhead import Transformer, shares
from .timing import ratio, table, take_turns

STEPS, WINDOWS = 32, 4


class Slow:
    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return STEPS * WINDOWS

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.batches[index % len(self.batches)]


def main(peers):
    problem = Transformer()
    model, optimizer = problem.set_up()
    one = take_turns({"": lambda: problem.loss(model, *problem.batches[0]).backward()}, 50)[""]
    data = Slow(problem.batches, statistics.median(one))
    loader = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=True)
    train = wrap(loader, STEPS)

    def streaming():
        for x, y in train:
            with accumulate(model, train) as micro:
                micro.backward(problem.loss(model, x, y), (y != -100).sum())
                micro.step(optimizer)

    def window_first():
        batches = iter(loader)
        while window := list(itertools.islice(batches, STEPS)):
            for (x, y), share in zip(window, shares(problem, window), strict=True):
                (problem.loss(model, x, y) * share).backward()
            optimizer.step()
            optimizer.zero_grad()

    seconds = take_turns({"streaming": streaming, "window first": window_first}, 9)
    row = [f"{data.seconds * 1e3:.1f} ms", ratio(seconds["window first"], seconds["streaming"])]
    table(["time to load, and to train on, one batch", "speed-up from streaming"], [row])
