"""Opening a user's loader at a position. Nothing here knows of windows, models or gradients.

A `Source` stands for one loader, and opens a `Reader` for each pass over it. A `Position` is a
point in the data from which a source can open a reader again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._errors import warn
from .._guesses import loaders
from .map_style import MapSource
from .planned import PlannedSource
from .position import Position, SourceState
from .reader import END, Failure, Reader
from .sources import SequenceSource, Source
from .stateful import StatefulSource

__all__ = [
    "END",
    "Failure",
    "PlannedSource",
    "Position",
    "Reader",
    "Source",
    "SourceState",
    "source_for",
]


def source_for(loader: Any) -> Source:
    """The kind of source that restores this loader's place best."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"loader must be iterable, got {loader!r}.")
    if (found := loaders.find_window_sampler(loader)) is not None:
        _check_window_ends_survive(found)
        return PlannedSource(loader, found.sampler)
    _warn_of_likely_slips(loader)
    if loaders.has_own_state(loader):
        return StatefulSource(loader)
    if loaders.is_map_style(loader) and loader.in_order:
        return MapSource(loader)
    if loaders.is_sequence(loader) and loaders.working_length(loader) is not None:
        return SequenceSource(loader)
    return Source(loader)


def _warn_of_likely_slips(loader: Any) -> None:
    if loaders.is_one_batch(loader):
        warn(
            f"A loop over a {type(loader).__name__} yields its keys, and this one's values are "
            "tensors. Wrap a list of batches, or list(batches.values()) if each value is one."
        )
    if loaders.hides_window_sampler(loader):
        warn(
            f"This {type(loader).__name__} reads from a WindowSampler that wrap() cannot follow, "
            "so window_size is ignored and the order never changes. Wrap the DataLoader itself, "
            "and change its batches inside the loop."
        )


def _check_window_ends_survive(found: loaders.FoundSampler) -> None:
    if found.batched_again:
        raise ValueError(
            "The WindowSampler is being batched again, so its window ends would be lost. Pass "
            "it as DataLoader(dataset, batch_sampler=sampler), not as sampler=. It shares its "
            "batches out among the ranks itself, so keep its loader out of accelerator.prepare()."
        )
    if not getattr(found.holder, "in_order", True):
        raise ValueError(
            "in_order=False lets batches cross the WindowSampler's window ends. "
            "Build the DataLoader with in_order=True."
        )
