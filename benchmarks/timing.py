"""Ratios that survive a noisy machine: contenders take turns, and each round gives one ratio."""

import gc
import itertools
import math
import random
import statistics
import time
from contextlib import contextmanager

from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


@contextmanager
def own_step_hooks(kept):
    """Put a contender's hooks in torch's tables for its turn, and take them out again after it.

    A wrapped loader that has trained listens to every optimizer step in the process. Left in
    place, its hooks would slow the other contenders too, and so hide a part of its own cost.
    """
    from accumctx._step import listen_to_steps  # not above, as the import is timed too

    for table, hooks in zip(STEP_HOOKS, kept, strict=True):
        table.update(hooks)
    if not any(kept):
        listen_to_steps.cache_clear()  # so that a contender's first block registers them anew
    yield
    kept[:] = [dict(table) for table in STEP_HOOKS]
    for table in STEP_HOOKS:
        table.clear()


def take_turns(contenders, rounds, before=lambda: None, clock=time.perf_counter):
    """Seconds for each call of each contender, after one warm-up.

    Each round has a new order, the same on all ranks, so that nobody always inherits the caches
    of one neighbour. A loader does not get its step hooks back, so use it in one contest only.
    """
    gc.collect()  # ends the loaders of earlier contests
    for table in STEP_HOOKS:
        table.clear()
    seconds, hooks = {name: [] for name in contenders}, {name: [{}, {}] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            gc.collect(0)
            before()
            with own_step_hooks(hooks[name]):
                start = clock()
                contenders[name]()
                seconds[name].append(clock() - start)
    return {name: times[1:] for name, times in seconds.items()}


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and a 95% confidence interval of that median.

    Each ratio falls below the true median as a coin falls heads, whatever the noise looks like.
    Under six rounds are too few for 95%, and give their whole range.
    """
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=True))
    count = len(ratios)
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    left_out = max(0, sum(chance <= 0.025 for chance in chances) - 1)
    low, high = ratios[left_out], ratios[-1 - left_out]
    return f"{statistics.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n", flush=True)
