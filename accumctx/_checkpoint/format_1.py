"""The shape and type of everything in a state of format 1.

Every state that a release has written must fit, so a key that is added later is optional.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

# Given a value and its name, a shape yields the name of each part that is missing or wrong.
Shape = Callable[[Any, str], Iterator[str]]

_SEQUENCES = (list, tuple)  # many ways of storing data turn one into the other


# Words with which to describe nested plain data


def where(holds: Callable[[Any], bool]) -> Shape:
    """A value of which `holds` is true."""

    def faults(value: Any, name: str) -> Iterator[str]:
        if not holds(value):
            yield name

    return faults


def one_of(*words: str) -> Shape:
    return where(lambda value: isinstance(value, str) and value in words)


def none_or(shape: Shape) -> Shape:
    return lambda value, name: iter(()) if value is None else shape(value, name)


def list_of(shape: Shape) -> Shape:
    """Any number of items of one shape."""

    def faults(value: Any, name: str) -> Iterator[str]:
        if not isinstance(value, _SEQUENCES):
            yield name
            return
        for place, item in enumerate(value):
            yield from shape(item, f"{name}[{place}]")

    return faults


def row(*shapes: Shape) -> Shape:
    """One item for each of `shapes`."""

    def faults(value: Any, name: str) -> Iterator[str]:
        if not isinstance(value, _SEQUENCES) or len(value) != len(shapes):
            yield name
            return
        for place, shape in enumerate(shapes):
            yield from shape(value[place], f"{name}[{place}]")

    return faults


def record(required: Mapping[str, Shape], optional: Mapping[str, Shape] | None = None) -> Shape:
    """A mapping with these keys. Any others are ignored."""

    def faults(value: Any, name: str) -> Iterator[str]:
        if not isinstance(value, Mapping):
            yield name
            return
        for key, shape in {**required, **(optional or {})}.items():
            part = f"{name}[{key!r}]" if name else key
            if key in value:
                yield from shape(value[key], part)
            elif key in required:
                yield part

    return faults


def all_of(*shapes: Shape) -> Shape:
    """Each shape in turn, up to the first that finds a fault. So each may rely on those before."""

    def faults(value: Any, name: str) -> Iterator[str]:
        for shape in shapes:
            if found := list(shape(value, name)):
                yield from found
                return

    return faults


def chosen_by(choose: Callable[[Any], Shape]) -> Shape:
    """The shape that `choose` picks on seeing the value."""
    return lambda value, name: choose(value)(value, name)


# Single values

_ANYTHING = where(lambda value: True)
_FLAG = where(lambda value: isinstance(value, bool))
_TEXT = where(lambda value: isinstance(value, str))
_FLOAT = where(lambda value: isinstance(value, float))
_INTEGER = where(lambda value: isinstance(value, Integral) and not isinstance(value, bool))
_COUNT = all_of(_INTEGER, where(lambda value: value >= 0))
# An option as the user gave it, such as `persistent_workers=0`. Only its truth is read.
_OPTION = where(lambda value: not isinstance(value, (str, list, tuple, Mapping, Tensor)))


# Random generators


def _accepted_by(set_state: Callable[[Any], object]) -> Shape:
    """A state that a spare generator takes."""

    def is_accepted(value: Any) -> bool:
        try:
            set_state(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            return False
        return True

    return where(is_accepted)


# On any device, as torch.load(map_location=) moves it.
_BYTES = where(
    lambda value: isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim == 1
)
_TORCH_RNG = all_of(_BYTES, _accepted_by(lambda state: torch.Generator().set_state(state.cpu())))
_PYTHON_RNG = all_of(
    row(_COUNT, list_of(_COUNT), none_or(_FLOAT)),
    _accepted_by(lambda state: random.Random(0).setstate(state)),
)
_NUMPY_RNG = row(one_of("MT19937"), row(*[_COUNT] * 624), _COUNT, _COUNT, _FLOAT)


# The place, for one kind of loader


def _place(*, source: Shape, in_a_pass: Shape, between_passes: Shape) -> Shape:
    """`source` describes the loader's settings, and the other two the "order" of a mark."""
    begun = record({"order": none_or(in_a_pass)})
    not_begun = record({"order": none_or(between_passes)})
    mark = all_of(
        record({"position": _COUNT, "begun": _FLAG, "exhausted": _FLAG, "reach": _COUNT}),
        chosen_by(lambda mark: begun if mark["begun"] else not_begun),
    )
    return record(
        {
            "rank": _COUNT,
            "ranks": _COUNT,
            "source": source,
            "tail": one_of("step", "carry", "drop"),
            "steps": none_or(row(_COUNT, _COUNT)),
            "mark": none_or(mark),
            "carried": list_of(row(none_or(mark), _COUNT)),
            "micro_step": _COUNT,
            "owed": list_of(_FLAG),
        },
        optional={"schedulers": list_of(_INTEGER)},
    )


_LENGTH = {"length": none_or(_COUNT)}
_MAP_STYLE_SETTINGS = {
    "dataset size": none_or(_COUNT),
    "batch_size": none_or(_INTEGER),
    "sampler": _TEXT,
    "sampler seed": list_of(_INTEGER),
    "sampler shuffle": _FLAG,
}
_ANY_LOADER = record(_LENGTH, optional=_MAP_STYLE_SETTINGS)
_NO_ORDER = where(lambda value: value is None)
_EPOCHS = list_of(none_or(_INTEGER))
_PASSES = {"passes": _INTEGER}
_GENERATORS = {"generators": list_of(_BYTES), "live_workers": _FLAG}
_BEYOND_TORCH = {"python": _PYTHON_RNG, "numpy": _NUMPY_RNG}
_STREAM = record(
    {"before": _COUNT},
    optional={"first": _COUNT, "generators": list_of(_BYTES), "torch": _TORCH_RNG}
    | _PASSES
    | _BEYOND_TORCH,
)
# What is under "state" is of the loader's own design, and is its to judge.
_OWN_STATE = record(
    {"state": _ANYTHING, "epochs": _EPOCHS}, optional=_PASSES | {"on_cpu": list_of(_FLAG)}
)

_SAMPLER_SETTINGS = {
    "dataset size": _COUNT,
    "shuffle": _FLAG,
    "seed": _INTEGER,
    "drop_last": _FLAG,
    "group_by_length": _FLAG,
    "checksum of lengths": _COUNT,
}
_BY_SAMPLES = record(_SAMPLER_SETTINGS | {"window_size": _COUNT})
_BY_TOKENS = record(_SAMPLER_SETTINGS | {"window_tokens": _COUNT})

_PLACES = {
    "stream": _place(source=_ANY_LOADER, in_a_pass=_STREAM, between_passes=_NO_ORDER),
    "sequence": _place(source=_ANY_LOADER, in_a_pass=_STREAM, between_passes=_NO_ORDER),
    "loader with its own state": _place(
        source=_ANY_LOADER, in_a_pass=_OWN_STATE, between_passes=_OWN_STATE
    ),
    "map-style DataLoader": _place(
        source=record(_LENGTH | _MAP_STYLE_SETTINGS),
        in_a_pass=record(
            _GENERATORS | {"torch": _TORCH_RNG, "epochs": _EPOCHS, "checksum": none_or(_INTEGER)},
            optional=_PASSES | _BEYOND_TORCH,
        ),
        between_passes=record(_GENERATORS, optional=_PASSES),
    ),
    "WindowSampler": _place(
        source=chosen_by(lambda source: _BY_TOKENS if "window_tokens" in source else _BY_SAMPLES),
        in_a_pass=record({"epoch": _COUNT, "window": _COUNT}),
        between_passes=record({"epoch": _COUNT, "live_workers": _OPTION}),
    ),
}


# The whole state

_PLACE = all_of(
    record({"source": record({"kind of loader": one_of(*_PLACES)})}),
    chosen_by(lambda place: _PLACES[place["source"]["kind of loader"]]),
)


def faults(state: Mapping[str, Any], rank_key: str) -> list[str]:
    """The names of what is missing or wrong in the counters and in one rank's entry."""
    shape = record({"global_step": _COUNT, "epoch": _COUNT, rank_key: row(_PLACE, _COUNT)})
    return list(shape(state, ""))
