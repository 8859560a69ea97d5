"""The shape and type of everything in a state of format 1.

Every state that a release has written must fit, so a key that is added later is optional.
A shape is written as data:

    {"a": x, "b?": y}    a mapping with "a" and perhaps "b". Other keys are ignored
    [x]                  any number of items
    (x, y)               one item for each
    {"this", "that"}     one of these words
    bool                 a value of this type
    a function           it is given the value, and returns a verdict or the shape to hold it to
"""

import random
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = (list, tuple)  # many ways of storing data turn one into the other


def _faults(value: Any, shape: Any, name: str) -> Iterator[str]:
    """The name of each part of `value` that is missing or wrong."""
    while callable(shape):
        shape = isinstance(value, shape) if isinstance(shape, type) else shape(value)
    if isinstance(shape, set):
        shape = isinstance(value, str) and value in shape
    if isinstance(shape, list) and isinstance(value, _SEQUENCES):
        shape = tuple(shape) * len(value)

    if isinstance(shape, dict) and isinstance(value, Mapping):
        for written, part_shape in shape.items():
            key = written.removesuffix("?")
            part = f"{name}[{key!r}]" if name else key
            if key in value:
                yield from _faults(value[key], part_shape, part)
            elif key == written:
                yield part
    elif isinstance(shape, tuple) and isinstance(value, _SEQUENCES) and len(value) == len(shape):
        for place, item in enumerate(value):
            yield from _faults(item, shape[place], f"{name}[{place}]")
    elif shape is not True:
        yield name


def _none_or(shape: Any) -> Callable[[Any], Any]:
    return lambda value: True if value is None else shape


def _integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _count(value: Any) -> bool:
    return _integer(value) and int(value) >= 0


def _option(value: Any) -> bool:
    """As the user gave it, such as `persistent_workers=0`. Only its truth is read."""
    return not isinstance(value, (str, list, tuple, Mapping, Tensor))


def _bytes(value: Any) -> bool:
    """On any device, as torch.load(map_location=) moves it."""
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim == 1


def _torch_rng(state: Any) -> bool:
    return _bytes(state) and _accepts(torch.Generator().set_state, state.cpu())


def _python_rng(state: Any) -> Any:
    return _accepts(random.Random(0).setstate, state) and (_count, [_count], _none_or(float))


def _accepts(set_spare_generator: Callable[[Any], object], state: Any) -> bool:
    try:
        set_spare_generator(state)
    except Exception:
        return False
    return True


# A loader's settings, which are the "source" of a place

_LENGTH = {"length": _none_or(_count)}
_MAP_STYLE = {
    "dataset size": _none_or(_count),
    "batch_size": _none_or(_integer),
    "sampler": str,
    "sampler seed": [_integer],
    "sampler shuffle": bool,
}
_ANY_LOADER = _LENGTH | {f"{key}?": shape for key, shape in _MAP_STYLE.items()}


def _window_sampler(source: Mapping[str, Any]) -> dict[str, Any]:
    measure = "window_tokens" if "window_tokens" in source else "window_size"
    counts = dict.fromkeys(["dataset size", measure, "checksum of lengths"], _count)
    flags = dict.fromkeys(["shuffle", "drop_last", "group_by_length"], bool)
    return {**counts, **flags, "seed": _integer}


# A source's state, which is the "order" of a mark

_NUMPY_RNG = {"MT19937"}, (_count,) * 624, _count, _count, float
_MAY_SHUFFLE = {"passes?": _integer, "python?": _python_rng, "numpy?": _NUMPY_RNG}
_EPOCHS = {"epochs": [_none_or(_integer)]}
_STREAM = {"before": _count, "first?": _count, "generators?": [_bytes], "torch?": _torch_rng}
# What is under "state" is of the loader's own design, and is its to judge.
_OWN_STATE = {"state": object, **_EPOCHS, "passes?": _integer, "on_cpu?": [bool]}
_GENERATORS = {"generators": [_bytes], "live_workers": bool, "passes?": _integer}
_DRAWN = {**_GENERATORS, "torch": _torch_rng, **_EPOCHS, "checksum": _none_or(_integer)}

# For each kind of loader: its settings, its order within a pass, and its order between passes.
_KINDS: dict[str, tuple[Any, Any, Any]] = {
    "stream": (_ANY_LOADER, _STREAM | _MAY_SHUFFLE, False),
    "sequence": (_ANY_LOADER, _STREAM | _MAY_SHUFFLE, False),
    "loader with its own state": (_ANY_LOADER, _OWN_STATE, _OWN_STATE),
    "map-style DataLoader": (_LENGTH | _MAP_STYLE, _DRAWN | _MAY_SHUFFLE, _GENERATORS),
    "WindowSampler": (
        _window_sampler,
        {"epoch": _count, "window": _count},
        {"epoch": _count, "live_workers": _option},
    ),
}


def _place(place: Any) -> dict[str, Any]:
    names_its_kind = {"source": {"kind of loader": set(_KINDS)}}
    if list(_faults(place, names_its_kind, "")):
        return names_its_kind
    settings, in_a_pass, between_passes = _KINDS[place["source"]["kind of loader"]]

    def mark(value: Any) -> dict[str, Any]:
        has_begun = isinstance(value, Mapping) and value.get("begun") is True
        order = {"order": _none_or(in_a_pass if has_begun else between_passes)}
        return {"position": _count, "begun": bool, "exhausted": bool, "reach": _count, **order}

    return {
        "rank": _count,
        "ranks": _count,
        "source": settings,
        "tail": {"step", "carry", "drop"},
        "steps": _none_or((_count, _count)),
        "mark": _none_or(mark),
        "carried": [(_none_or(mark), _count)],
        "micro_step": _count,
        "owed": [bool],
        "schedulers?": [_integer],
    }


def faults(state: Mapping[str, Any], rank_key: str) -> list[str]:
    """The names of what is missing or wrong in the counters and in one rank's entry."""
    shape = {"global_step": _count, "epoch": _count, rank_key: (_place, _count)}
    return list(_faults(state, shape, ""))
