"""Words with which to describe nested plain data, and to find where some data departs from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Given a value and its name, a shape yields the name of each part that is missing or wrong.
Shape = Callable[[Any, str], Iterator[str]]

_SEQUENCES = (list, tuple)  # many ways of storing data turn one into the other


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
