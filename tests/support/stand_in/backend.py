"""`torch.other`, the stand-in's counterpart of `torch.cuda`, and its random generator."""

import contextlib

import torch

from tests.support.stand_in.log import WAITS

GENERATOR = torch.Generator().manual_seed(1)


class Event:
    """Kernels finish before they return, so an event has nothing to mark."""

    def __init__(self, *args, **kwargs): ...
    def record(self, stream=None): ...
    def wait(self, stream=None): ...

    def synchronize(self):
        WAITS.add("synchronize")


class Stream:
    """Enough of a stream for FSDP2 to run."""

    def __init__(self, *args, **kwargs): ...
    def wait_stream(self, stream): ...
    def wait_event(self, event): ...

    def record_event(self):
        return Event()

    def synchronize(self):
        WAITS.add("synchronize")


class DeviceModule:
    """What `torch.get_device_module()` gives."""

    Event, Stream = Event, Stream

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device): ...

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        WAITS.add("synchronize")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, new_state, device=None):
        GENERATOR.set_state(new_state)

    def manual_seed(self, seed):
        GENERATOR.manual_seed((seed + 1) % 2**64)  # not the CPU's numbers

    manual_seed_all = manual_seed


@contextlib.contextmanager
def drawing():
    """Makes the CPU's kernels draw from the device's generator."""
    hosts = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
        torch.rand(7, device="cpu")  # as with CUDA's Philox, two small draws are not one big one
        GENERATOR.set_state(torch.get_rng_state())
    finally:
        torch.set_rng_state(hosts)


def allow_generators():
    """A Python backend cannot make generators, so `torch.Generator(device)` gives the CPU's."""
    real = torch.Generator

    class AdmitsRealOnes(type(real)):
        def __instancecheck__(cls, value):
            return isinstance(value, real)

    class Generator(real, metaclass=AdmitsRealOnes):
        def __new__(cls, device="cpu"):
            return real()

    torch.Generator = Generator
