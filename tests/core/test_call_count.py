"""The cost of the plain loop, counted in Python calls so that no clock is needed."""

import gc
import sys
from collections import Counter
from pathlib import Path

import pytest

import accumctx
from accumctx import accumulate, wrap
from tests.support.oracle import make_loader, make_model, sample_loss, sgd

PACKAGE = Path(accumctx.__file__).parent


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


@pytest.mark.parametrize(("weight", "most_calls", "most_files"), [(2, 200, 18), (None, 330, 20)])
def test_a_steady_window_makes_few_calls_in_few_files_and_searches_nothing(
    weight, most_calls, most_files, monkeypatch
):
    model, loader = make_model(), wrap(make_loader(64, 2), 4)
    optimizer, batches = sgd(model), iter(loader)

    def window():
        for _ in range(4):
            batch = next(batches)
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch), weight)
                micro.step(optimizer)

    window(), window()
    gc.collect()  # or the finalizers of earlier tests' loaders might be counted
    monkeypatch.delattr(gc, "get_objects")
    monkeypatch.delattr(sys, "_current_frames")
    third, fourth = calls_in_the_package(window), calls_in_the_package(window)
    assert loader.state.global_step == 4
    assert third == fourth
    assert 0 < third.total() <= most_calls, third
    assert len({name.partition(":")[0] for name in third}) <= most_files, sorted(third)
    assert not any(name.endswith("nodes_of") for name in third)
