"""Opening a user's loader at a position. Nothing here knows of windows, models or gradients.

A `Source` stands for one loader, and opens a `Reader` for each pass over it. A `Position` is a
point in the data from which a source can open a reader again.
"""

from collections.abc import Iterable
from typing import Any

from . import loaders
from .map_style import MapSource
from .planned import PlannedSource, window_sampler_of
from .reader import END, Failure, Position, Reader
from .sources import SequenceSource, Source, StreamSource, is_read_by_index
from .stateful import RedrawnSource, StatefulSource, state_omits_order

__all__ = ["END", "Failure", "PlannedSource", "Position", "Reader", "Source", "source_for"]


def source_for(loader: Any) -> Source:
    """The kind of source that restores this loader's place best."""
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"loader must be iterable, got {loader!r}.")
    if (sampler := window_sampler_of(loader)) is not None:
        return PlannedSource(loader, sampler)
    if loaders.has_own_state(loader):
        return RedrawnSource(loader) if state_omits_order(loader) else StatefulSource(loader)
    if loaders.is_map_style(loader) and loader.in_order:
        return MapSource(loader)
    return SequenceSource(loader) if is_read_by_index(loader) else StreamSource(loader)
