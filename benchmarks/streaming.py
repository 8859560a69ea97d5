"""A loader as slow as the model: streaming, against reading each window first to count it."""

import itertools
import statistics
import time

from torch.utils.data import DataLoader

from accumctx import accumulate, wrap

from .overhead import LargerBatches, Transformer, shares
from .timing import ratio, table, take_turns

STEPS, WINDOWS = 32, 3


class Slow:
    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return STEPS * WINDOWS

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.batches[index % len(self.batches)]


def slow_loader(problem, sleep):
    """The loader, and the seconds that it really takes for a batch."""
    data = Slow(problem.batches, sleep)
    loader = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=True)
    passes = take_turns({"": lambda: sum(1 for _ in loader)}, 1)[""]
    return loader, statistics.median(passes) / len(data)


def measure(problem):
    model, optimizer = problem.set_up()
    one = take_turns({"": lambda: problem.loss(model, *problem.batches[0]).backward()}, 50)[""]
    target = statistics.median(one)
    # Sleeping overshoots and a worker's queue takes time too, so measure the whole and correct it.
    loader, too_slow = slow_loader(problem, target)
    loader, actual = slow_loader(problem, max(0, 2 * target - too_slow))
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

    seconds = take_turns({"streaming": streaming, "window first": window_first}, 3)
    times = [f"{each * 1e3:.1f} ms" for each in (actual, target)]
    return [*times, ratio(seconds["window first"], seconds["streaming"])]


def main(peers):
    rows = [measure(Transformer()), measure(LargerBatches())]
    table(["loading a batch", "training on it", "speed-up from streaming"], rows)
