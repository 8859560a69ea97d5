"""Saving and restoring what a loader draws its order from: generators, and samplers' epochs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import _randomness
from .._guesses import loaders
from .position import SourceState


def generator_states(loader: Any) -> SourceState:
    """The states of the loader's and its samplers' own generators, and its count of passes."""
    states = [generator.get_state() for generator in loaders.generators(loader)]
    return {"generators": states, **pass_count(loader)}


def pass_count(loader: Any) -> SourceState:
    """Under "passes", the epoch that the loader itself will give its samplers, if it does so."""
    counter = loaders.pass_counter(loader)
    return {} if counter is None else {"passes": getattr(loader, counter)}


def restore_pass_count(loader: Any, state: SourceState) -> None:
    if "passes" in state and (counter := loaders.pass_counter(loader)) is not None:
        setattr(loader, counter, state["passes"])


def restore_randomness(loader: Any, state: SourceState) -> None:
    """Set whichever generators `state` holds: the loader's own, the global ones, or both."""
    saved_states = state.get("generators", ())
    for generator, saved in zip(loaders.generators(loader), saved_states, strict=False):
        generator.set_state(saved.cpu())  # torch.load(map_location=) may have moved it
    restore_pass_count(loader, state)
    _randomness.set_state(state)


@contextmanager
def at_epochs(loader: Any, epochs: list[int | None]) -> Iterator[None]:
    """Put the samplers at `epochs`, and afterwards back at those that the loop had set."""
    before = loaders.sampler_epochs(loader)
    _set_epochs(loader, epochs)
    try:
        yield
    finally:
        _set_epochs(loader, before)


def _set_epochs(loader: Any, epochs: list[int | None]) -> None:
    for sampler, epoch in zip(loaders.samplers(loader), epochs, strict=False):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
