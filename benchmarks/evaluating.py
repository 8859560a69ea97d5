"""CPU time per batch of `evaluate` over a hand-written evaluation, and its memory."""

import statistics
import time

import torch

from accumctx import evaluate

from . import processes
from .footprint import peak_mb
from .overhead import Transformer
from .timing import ratio, table, take_turns


def by_hand(problem, model, batches):
    total = tokens = 0
    model.eval()
    with torch.no_grad():
        for x, y in batches:
            count = (y != -100).sum()
            total, tokens = total + problem.loss(model, x, y) * count, tokens + count
    model.train()
    return (total / tokens).item()


def with_evaluate(problem, model, batches):
    def loss_fn(model, batch):
        return problem.loss(model, *batch), (batch[1] != -100).sum()

    return evaluate(model, loss_fn, batches)["loss"]


def measure_memory():
    """The peak after 1,000 batches, and after 100,000."""
    peaks = []

    def loss_fn(model, number):
        if number in (1000, 99_999):
            peaks.append(peak_mb())
        loss = model(torch.ones(4, 8)).mean()
        return loss, 4, {"largest": (loss, "max")}

    evaluate(torch.nn.Linear(8, 1), loss_fn, iter(range(100_000)))
    return peaks


def main(peers):
    problem = Transformer()
    arguments = problem, problem.set_up()[0], problem.batches * 4
    assert abs(with_evaluate(*arguments) / by_hand(*arguments) - 1) < 1e-5
    contenders = {
        "by hand": lambda: by_hand(*arguments),
        "by hand again": lambda: by_hand(*arguments),
        "`evaluate`": lambda: with_evaluate(*arguments),
    }
    seconds = take_turns(contenders, 60, clock=time.process_time)
    base = seconds.pop("by hand")
    each = f"{statistics.median(base) / len(arguments[2]) * 1e6:,.0f} µs"
    ratios = [ratio(times, base) for times in seconds.values()]
    table(["model", *contenders], [["small transformer, 32 batches", each, *ratios]])
    peaks = [f"{peak:.1f} MB" for peak in processes.run(measure_memory)]
    table(["peak memory after 1,000 batches", "after 100,000"], [peaks])
