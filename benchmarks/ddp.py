"""Two ranks of DDP over a hand-written `no_sync` loop that makes the same updates."""

import statistics
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import processes
from .overhead import STEPS, LargerBatches, Tiny, Transformer, with_accumctx
from .timing import ratio, table, take_turns

WINDOWS = 5  # in a pass, which costs one more collective


class TransformerBySample(Transformer):
    name, tokens = "small transformer, equal batches, clipping", False

    def __init__(self):
        self.batches = [(tokens, tokens) for tokens, _ in Transformer().batches]


def by_hand(problem):
    model, optimizer = problem.set_up()

    def run():
        for start in range(0, len(problem.batches), STEPS):
            window = problem.batches[start : start + STEPS]
            factors = [1 / STEPS] * STEPS
            if problem.tokens:
                counts = [(labels != -100).sum() for _, labels in window]
                dist.all_reduce(total := sum(counts))
                factors = [count * dist.get_world_size() / total for count in counts]
            for place, (x, y) in enumerate(window):
                with model.no_sync() if place < STEPS - 1 else nullcontext():
                    (problem.loss(model, x, y) * factors[place]).backward()
            if problem.clip:
                nn.utils.clip_grad_norm_(model.parameters(), problem.clip)
            optimizer.step()
            optimizer.zero_grad()

    return run


def on_each_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    loops = {"by hand": by_hand, "by hand again": by_hand, "accumctx": with_accumctx}
    rows = []
    for problem in (Transformer(), TransformerBySample(), LargerBatches(), Tiny()):
        problem.batches = problem.batches[:STEPS] * WINDOWS
        problem.model = lambda plain=problem.model: DistributedDataParallel(plain())
        seconds = take_turns({n: loop(problem) for n, loop in loops.items()}, 45, dist.barrier)
        base = seconds.pop("by hand")
        each = f"{statistics.median(base) / len(problem.batches) * 1e6:,.0f} µs"
        rows.append([problem.name, each, *(ratio(times, base) for times in seconds.values())])
    processes.report([["model", *loops], rows])
    dist.destroy_process_group()


def main(peers):
    table(*processes.run(__name__, ranks=2, timeout=1800))


if __name__ == "__main__":
    on_each_rank()
