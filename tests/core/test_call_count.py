"""The cost of the plain loop, counted in Python calls so that no clock is needed."""

import gc
import sys
from collections import Counter
from pathlib import Path

import accumctx
from accumctx import wrap
from tests.support.oracle import make_batches, make_model, sgd, train_on

PACKAGE = Path(accumctx.__file__).parent
MOST_CALLS = 42


def calls_in_the_package(run):
    """How often each of accumctx's functions is entered, or its generators resumed."""
    calls = Counter()

    def count(frame, event, argument):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(PACKAGE):
            calls[f"{path.relative_to(PACKAGE)}:{frame.f_code.co_name}"] += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(previous)
    return calls


def test_a_micro_batch_in_mid_window_makes_few_calls():
    model, loader = make_model(), wrap(make_batches(32), 8)
    optimizer, batches = sgd(model), iter(loader)

    def micro_batch():
        train_on(model, loader, next(batches), optimizer)

    for _ in range(2 * 8 + 4):  # into window 3, where the guards' costlier checks are off
        micro_batch()
    gc.collect()  # or the finalizers of earlier tests' loaders might be counted
    calls = calls_in_the_package(micro_batch)
    assert (loader.state.global_step, loader.state.micro_step) == (2, 4)
    assert 0 < calls.total() <= MOST_CALLS, calls
