"""Which library gives the big batch's result, scenario by scenario."""

import multiprocessing
import sys
from functools import partial

import torch
import torch.distributed as dist

from . import contrastive, denominators, logged, loops, out_of_memory, processes
from .timing import table

# A run on two ranks takes about a second, as it is forked from a process with the imports done.
HANG_SECONDS = 12
NOT_TRIED = "not tried"  # "n/a" is only for a library that has no tool for the task
PEER_MODULES = [
    "accelerate",
    "ignite.engine",
    "ignite.metrics",
    "lightning",
    "sentence_transformers",
    "torchdata.stateful_dataloader",
    "transformers.trainer",
]

# Each row has its ranks, its ways and a function that scores a way. A library has two ways: with
# its own tools, and with code that the user adds. The second is tried if the first is not exact.
TOOL_ROWS = {
    "two denominators": (1, denominators.WAYS, denominators.score),
    "contrastive loss, a quarter of the batch fits": (
        1,
        contrastive.WAYS,
        partial(contrastive.score, rows_that_fit=contrastive.PAIRS // 4),
    ),
    "2 ranks, contrastive loss, the batch fits": (
        2,
        contrastive.WAYS,
        partial(contrastive.score, rows_that_fit=contrastive.PAIRS),
    ),
    "2 ranks, contrastive loss, a quarter fits": (
        2,
        contrastive.WAYS,
        partial(contrastive.score, rows_that_fit=contrastive.PAIRS // 4),
    ),
    "out of memory in mid-backward": (1, out_of_memory.WAYS, out_of_memory.score),
    "2 ranks, logged loss of each window": (
        2,
        logged.LOSS_WAYS,
        partial(logged.score, metric=logged.loss, per_pass=False),
    ),
    "2 ranks, logged accuracy of each window": (
        2,
        logged.METRIC_WAYS,
        partial(logged.score, metric=logged.accuracy, per_pass=False),
    ),
    "2 ranks, logged accuracy of each pass": (
        2,
        logged.METRIC_WAYS,
        partial(logged.score, metric=logged.accuracy, per_pass=True),
    ),
}


def on_each_rank(score, way, ranks):
    torch.set_default_dtype(torch.float64)  # for models, data and the libraries' own sums
    if ranks > 1:
        dist.init_process_group("gloo")
    error = score(way)
    if dist.is_initialized():
        dist.barrier()  # a rank that finishes early must not end its peer's wait by exiting
    return error


def outcome(score, way, ranks):
    """Each way has processes of its own, since several libraries keep state in globals."""
    options = {"timeout": HANG_SECONDS if ranks > 1 else 600, "start_method": "forkserver"}
    try:
        error = processes.run(on_each_rank, score, way, ranks, ranks=ranks, **options)
    except RuntimeError as failure:
        print(failure, file=sys.stderr)
        return "crash"
    if error == processes.HUNG:
        return error
    return "ok" if error < 1e-12 else f"{error:.1g}" if error < 0.01 else f"{error:.2f}"


def loop_cell(library, ranks, find_way, score):
    way = find_way(library)
    return NOT_TRIED if way is None else outcome(score, way, ranks)


def tool_cell(library, ranks, ways, score):
    if library not in ways:
        return NOT_TRIED
    own, by_hand = ways[library]
    first = "n/a" if own is None else outcome(score, own, ranks)
    if first == "ok" or by_hand is None:
        return first
    return f"{first}; {outcome(score, by_hand, ranks)} by hand"


def main(peers):
    preloaded = [__name__, "torch._dynamo", *(PEER_MODULES if peers else [])]
    multiprocessing.set_forkserver_preload(preloaded)
    for cell, libraries, rows in (
        (loop_cell, loops.LIBRARIES, loops.ROWS),
        (tool_cell, contrastive.WAYS, TOOL_ROWS),
    ):
        columns = list(libraries) if peers else ["accumctx"]
        lines = [[name, *(cell(column, *row) for column in columns)] for name, row in rows.items()]
        table(["scenario", *columns], lines)
