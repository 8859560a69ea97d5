"""Ratios that survive a noisy machine: contenders take turns, and each round gives one ratio."""

import gc
import statistics
import time


def take_turns(contenders, rounds, before=lambda: None, clock=time.perf_counter):
    """Seconds for each call of each contender, after one warm-up. The order rotates."""
    names, seconds = list(contenders), {name: [] for name in contenders}
    for number in range(-1, rounds):
        first = number % len(names)
        order = names[first:] + names[:first]
        for name in order[:: -1 if number // len(names) % 2 else 1]:
            gc.collect(0)
            before()
            start = clock()
            contenders[name]()
            if number >= 0:
                seconds[name].append(clock() - start)
    return seconds


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n", flush=True)
