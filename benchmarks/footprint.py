"""Peak memory, import time, and the sampler at scale, each in a fresh process."""

import compileall
import gc
import re
import statistics
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from . import processes
from .timing import table


def peak_mb():
    """Linux only. getrusage() will not do: it reports the parent's peak if that was higher."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_import():
    # torch leaves a full collection of its own objects nearly due, for whatever runs next.
    gc.collect()
    start = time.perf_counter()
    import accumctx  # noqa: F401

    return time.perf_counter() - start


def measure_long_run():
    """The peak after 1,000 windows, and after 100,000."""
    from accumctx import accumulate, wrap

    model, peaks = torch.nn.Linear(8, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    train = wrap([torch.randn(1 + n % 4, 8) for n in range(200)], 2)
    while train.state.global_step < 100_000:
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(model(batch).square().mean())
                micro.step(optimizer, max_grad_norm=1.0)
        if train.state.global_step in (1000, 100_000):
            peaks.append(peak_mb())
    return peaks


def measure_memory(steps):
    from accumctx import accumulate, wrap

    model = torch.nn.Linear(128, 128)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    train = wrap((torch.randn(32 + n % 32, 128) for n in range(20_000)), steps)
    for batch in train:
        with accumulate(model, train) as micro:
            micro.backward(model(batch).square().mean())
            micro.step(optimizer)
    return peak_mb()


def measure_sampler(size):
    from accumctx import WindowSampler

    lengths = torch.randint(1, 512, (size,), dtype=torch.int32)
    before, start = peak_mb(), time.perf_counter()
    batches = iter(WindowSampler(size, 512, batch_size=8, lengths=lengths))
    next(batches)
    first = time.perf_counter() - start
    for _ in batches:
        pass
    return first, time.perf_counter() - start, peak_mb() - before


def measure_token_windows(size):
    from accumctx import WindowSampler, wrap

    lengths = torch.randint(1, 512, (size,), dtype=torch.int32)
    before, start = peak_mb(), time.perf_counter()
    sampler = WindowSampler(size, window_tokens=512 * 256, batch_size=8, lengths=lengths)
    train = wrap(DataLoader(range(size), batch_sampler=sampler))
    next(iter(train))
    first = time.perf_counter()
    train.total_steps()
    return first - start, time.perf_counter() - first, peak_mb() - before


def rows_at_scale(measure):
    rows = []
    for size in (10**5, 10**6, 10**7):
        first, epoch, memory = processes.run(measure, size)
        rows.append([f"{size:,}", f"{first:.2f} s", f"{epoch:.1f} s", f"{memory:.0f} MB"])
    return rows


def main(peers):
    compileall.compile_dir(Path(__file__).parents[1] / "accumctx", quiet=1)  # as pip does
    imports = sorted(processes.run(measure_import) * 1e3 for _ in range(5))
    spread = f"{statistics.median(imports):.0f} ms ({imports[0]:.0f} to {imports[-1]:.0f})"
    table(["`import accumctx` after torch"], [[spread]])
    peaks = [[f"{n:,}", f"{processes.run(measure_memory, n):.0f} MB"] for n in (2, 64, 10_000)]
    table(["steps", "peak memory of the process"], peaks)
    peaks = [f"{peak:.1f} MB" for peak in processes.run(measure_long_run)]
    table(["peak memory after 1,000 windows", "after 100,000"], [peaks])
    columns = ["samples, with `lengths`", "first batch", "whole epoch", "added memory"]
    table(columns, rows_at_scale(measure_sampler))
    columns = ["samples, with `window_tokens`", "first batch", "`total_steps(1)`", "added memory"]
    table(columns, rows_at_scale(measure_token_windows))
