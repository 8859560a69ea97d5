"""Two ranks of DDP over a hand-written `no_sync` loop that makes the same updates."""

import functools
import gc
import itertools
import statistics
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed.nn  # if left to DDP, this import keeps the process group alive for good
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import accumctx

from . import processes
from .earlier import release
from .overhead import STEPS, LargerBatches, Tiny, Transformer
from .timing import ratio, table, take_turns

WINDOWS = 5  # in a pass, which costs one more collective


class TransformerBySample(Transformer):
    name, tokens = "small transformer, equal batches, clipping", False

    def __init__(self):
        self.batches = [(tokens, tokens) for tokens, _ in Transformer().batches]


def by_hand(problem):
    model, optimizer = problem.set_up()

    def one_window():
        factors = [1 / STEPS] * STEPS
        if problem.tokens:
            counts = [(labels != -100).sum() for _, labels in problem.batches]
            dist.all_reduce(total := sum(counts))
            factors = [count * dist.get_world_size() / total for count in counts]
        for place, (x, y) in enumerate(problem.batches):
            with model.no_sync() if place < STEPS - 1 else nullcontext():
                (problem.loss(model, x, y) * factors[place]).backward()
        if problem.clip:
            nn.utils.clip_grad_norm_(model.parameters(), problem.clip)
        optimizer.step()
        optimizer.zero_grad()

    return one_window


def with_accumctx(problem, package=accumctx):
    (model, optimizer), train = problem.set_up(), package.wrap(problem.batches * WINDOWS, STEPS)
    accumulate = package.accumulate
    batches = itertools.chain.from_iterable(itertools.repeat(train))

    def one_window():
        for x, y in itertools.islice(batches, STEPS):
            with accumulate(model, train) as micro:
                weight = (y != -100).sum() if problem.tokens else None
                micro.backward(problem.loss(model, x, y), weight)
                micro.step(optimizer, max_grad_norm=problem.clip)

    return one_window


def both_clocks():
    """CPU time counts every thread, gloo's too, but only the wall shows a wait at a collective."""
    return torch.tensor([time.process_time(), time.perf_counter()], dtype=torch.float64)


def by_pass(turns):
    """Each pass's CPU time, added up over the ranks, and its wall time, averaged over them.

    Turns are single windows, so that all loops meet the same noise. They are added up before any
    median is taken, which would otherwise leave out what is paid once a pass.
    """
    passes = torch.stack(turns).unflatten(0, (-1, WINDOWS)).sum(1)
    dist.all_reduce(passes)
    cpu, wall = passes.unbind(1)
    return {"CPU": cpu.tolist(), "wall": (wall / dist.get_world_size()).tolist()}


def on_each_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    loops = {"by hand": by_hand, "by hand again": by_hand, "accumctx": with_accumctx}
    if (earlier := release()) is not None:
        loops[f"accumctx {earlier.__version__}"] = functools.partial(with_accumctx, package=earlier)
    contests = (Transformer(), 45), (TransformerBySample(), 45), (LargerBatches(), 9), (Tiny(), 45)
    rows = []
    for problem, passes in contests:
        problem.batches = problem.batches[:STEPS]
        problem.model = lambda plain=problem.model: DistributedDataParallel(plain())
        contenders = {name: loop(problem) for name, loop in loops.items()}
        turns = take_turns(contenders, passes * WINDOWS, dist.barrier, both_clocks)
        base, *others = map(by_pass, turns.values())
        for clock, seconds in base.items():
            each = f"{statistics.median(seconds) / (WINDOWS * STEPS) * 1e6:,.0f} µs"
            rows.append([problem.name, clock, each, *(ratio(o[clock], seconds) for o in others)])
    del problem, contests, contenders  # torch may hang if a DDP module outlives its group
    gc.collect()
    dist.destroy_process_group()
    return ["model", "time", *loops], rows


def main(peers):
    table(*processes.run(on_each_rank, ranks=2, timeout=1800))
