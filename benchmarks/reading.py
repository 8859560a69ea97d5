"""CPU time per micro-batch of reading the loss, over giving its `weight=`."""

import statistics
import time

import accumctx

from .earlier import release
from .overhead import STEPS, Tiny, Transformer
from .timing import ratio, table, take_turns


def loop(problem, package, *, gives_weight):
    (model, optimizer), train = problem.set_up(), package.wrap(problem.batches, STEPS)
    accumulate = package.accumulate

    def run():
        for x, y in train:
            with accumulate(model, train) as micro:
                weight = None
                if gives_weight:
                    weight = (y != -100).sum() if problem.tokens else len(x)
                micro.backward(problem.loss(model, x, y), weight)
                micro.step(optimizer, max_grad_norm=problem.clip)

    return run


def main(peers):
    settings = {
        "`weight=`": (accumctx, True),
        "`weight=` again": (accumctx, True),
        "read from the loss": (accumctx, False),
    }
    if (earlier := release()) is not None:
        settings[f"`weight=` in {earlier.__version__}"] = earlier, True
    rows = []
    for problem in (Tiny(), Transformer()):
        contenders = {
            name: loop(problem, package, gives_weight=gives_weight)
            for name, (package, gives_weight) in settings.items()
        }
        seconds = take_turns(contenders, problem.rounds, clock=time.process_time)
        base = seconds.pop("`weight=`")
        each = f"{statistics.median(base) / len(problem.batches) * 1e6:,.0f} µs"
        rows.append([problem.name, each, *(ratio(times, base) for times in seconds.values())])
    table(["model", *settings], rows)
