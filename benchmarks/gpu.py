"""python -m benchmarks.gpu: overhead and peak memory on a GPU. `make test-gpu` ends with it.

With --rehearse it runs once on the CPU, at sizes whose figures mean nothing.
"""

import statistics
import sys

import torch
from torch import nn

from . import chunks, overhead
from .timing import ratio, table, take_turns

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
ROUNDS, WIDTH, LENGTH = (1, 16, 4) if REHEARSAL else (15, 1024, 512)


class Large(overhead.Transformer):
    """The others are too small to keep a GPU busy."""

    name = f"transformer of width {WIDTH}, 8 x {LENGTH} tokens, token weights, clipping"

    def __init__(self):
        tokens = torch.randint(256, (overhead.STEPS, 8, LENGTH))
        is_padding = torch.arange(LENGTH) > torch.randint(LENGTH, (overhead.STEPS, 8, 1))
        self.batches = list(zip(tokens, tokens.masked_fill(is_padding, -100), strict=True))

    def model(self):
        layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True)
        return nn.Sequential(nn.Embedding(256, WIDTH), layer, nn.Linear(WIDTH, 256))


def to_the_end(loop):
    def run():
        loop()
        torch.get_device_module(DEVICE).synchronize()

    return run


def time_overhead():
    loops = {
        "by hand": overhead.by_hand,
        "by hand again": overhead.by_hand,
        "accumctx": overhead.with_accumctx,
    }
    rows = []
    for kind in overhead.Tiny, overhead.Transformer, overhead.ManyTensors, Large:
        with DEVICE:  # only while they are made, as it slows every call of torch
            problem = kind()
            contenders = {name: to_the_end(loop(problem)) for name, loop in loops.items()}
        seconds = take_turns(contenders, ROUNDS)
        base = seconds.pop("by hand")
        each = f"{statistics.median(base) / len(problem.batches) * 1e6:,.0f} µs"
        rows.append([problem.name, each, *(ratio(times, base) for times in seconds.values())])
    print(
        "Wall time per micro-batch. The batches are on the device, and tokens are counted there.\n"
    )
    table(["model", *loops], rows)


def peak_bytes(loop):
    """The most that an update adds to what is allocated."""
    if REHEARSAL:
        return chunks.peak_bytes(loop)
    loop()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loop()
    return torch.cuda.max_memory_allocated() - before


def memory_loops(rows):
    with DEVICE:
        race, loops = chunks.forward_loops(rows, LENGTH // 4)
        tokens = torch.randint(256, (rows, LENGTH // 4))

    def in_chunks(micro, batch):
        micro.backward_in_chunks(lambda x: race.model(x).square().mean(), batch, chunks.CHUNK)

    return loops | {"`backward_in_chunks`": race.with_accumctx(in_chunks, tokens)}


def measure_memory():
    sizes = (16, 24) if REHEARSAL else (32, 512)
    few, many = ({name: peak_bytes(run) for name, run in memory_loops(n).items()} for n in sizes)
    rows = [[name, f"{few[name] / 1e6:.2f} MB", f"{many[name] / 1e6:.2f} MB"] for name in few]
    table([f"rows of {LENGTH // 4} tokens", *(f"peak memory at {n} rows" for n in sizes)], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    time_overhead()
    measure_memory()
