"""Saving, setting and forking the global random generators of torch, Python and NumPy."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch


class SavedGenerators:
    """The states of the host's generators and of torch's for `devices`, to be restored at will.

    It does not wait for a device, as torch keeps a device's seed and offset on the host.
    """

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._host = get_state(beyond_torch=True)
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in _accelerators(devices)
        }

    def restore(self) -> None:
        set_state(self._host)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedGenerators) and self._as_lists() == other._as_lists()

    def _as_lists(self) -> list[Any]:
        states = *self._host.values(), *self._devices.values()
        return [each.tolist() if isinstance(each, torch.Tensor) else each for each in states]


def get_state(*, beyond_torch: bool) -> dict[str, Any]:
    """The host's generators' states, as data that `torch.load(weights_only=True)` accepts.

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


def seed(number: int, devices: Iterable[torch.device] = ()) -> None:
    """Seed what `forked` restores. Unlike `torch.manual_seed`, it leaves other devices alone."""
    torch.default_generator.manual_seed(number)
    for device in _accelerators(devices):
        state = torch.Generator(device).manual_seed(number).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
    random.seed(number)
    if (numpy_random := _numpy_random()) is not None:
        numpy_random.seed(number)


@contextmanager
def forked(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Undo, on leaving, whatever was done inside to the generators of the host and of `devices`."""
    saved = SavedGenerators(devices)
    try:
        yield
    finally:
        saved.restore()


def _accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Those with a generator of their own."""
    return {device for device in devices if device.type not in ("cpu", "meta")}


def _numpy_random() -> ModuleType | None:
    """NumPy is not a dependency, and a program that has not imported it draws nothing from it."""
    return sys.modules.get("numpy.random")
