"""Saving, setting and forking the global random generators of torch (CPU), Python and NumPy."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch


def get_state(*, beyond_torch: bool) -> dict[str, Any]:
    """The generators' states, as data that `torch.load(weights_only=True)` accepts.

    Python's and NumPy's add some kilobytes to a checkpoint, so they are taken only on request.
    Checkpoints hold these keys.
    """
    state: dict[str, Any] = {"torch": torch.get_rng_state()}
    if beyond_torch:
        state["python"] = random.getstate()
        if (numpy_random := _numpy_random()) is not None:
            algorithm, key, *rest = numpy_random.get_state()
            state["numpy"] = (algorithm, key.tolist(), *rest)
    return state


def set_state(state: Mapping[str, Any]) -> None:
    """Set the generators that `state` has an entry for. Its other keys are ignored."""
    if "torch" in state:
        torch.set_rng_state(state["torch"].cpu())  # torch.load(map_location=) may have moved it
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state and (numpy_random := _numpy_random()) is not None:
        numpy_random.set_state(state["numpy"])


def seed(number: int) -> None:
    """Seed all three generators. Unlike `torch.manual_seed`, it leaves accelerators alone."""
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if (numpy_random := _numpy_random()) is not None:
        numpy_random.seed(number)


@contextmanager
def forked() -> Iterator[None]:
    """Undo, on leaving, whatever was drawn from or done to the generators inside."""
    before = get_state(beyond_torch=True)
    try:
        yield
    finally:
        set_state(before)


def _numpy_random() -> ModuleType | None:
    """NumPy is not a dependency, and a program that has not imported it draws nothing from it."""
    return sys.modules.get("numpy.random")
