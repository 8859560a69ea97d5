"""What the cases in tests/device/cases ask of the device that they were launched on."""

import contextlib
import copy
import os
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.support import stand_in
from tests.support.oracle import distance
from tests.support.stand_in import kernels, log, memory

STAND_IN = stand_in.NAME
# The kinds of process group: like "nccl", and like "cpu:gloo,cuda:nccl".
DEVICE_ONLY, WITH_CPU = "device only", "with cpu"


def on_ranks(*groups, ranks=2):
    """Marks a case to run on ranks, once over each of these kinds of group."""

    def mark(function):
        function.groups, function.ranks = groups, ranks
        return function

    return mark


def device():
    kind = os.environ["CASE_DEVICE"]
    return torch.device(kind, torch.cuda.current_device() if kind == "cuda" else 0)


def is_cuda():
    return device().type == "cuda"


def has_float64():
    return device().type != "mps" and memory.has_float64


def to_device(value):
    """A copy of a model, or of tensors in any container, in float32 if there is no float64."""
    if isinstance(value, nn.Module):
        model = copy.deepcopy(value)
        return (model if has_float64() else model.float()).to(device())

    def move(tensor):
        narrows = tensor.dtype is torch.float64 and not has_float64()
        return (tensor.float() if narrows else tensor).to(device())

    return tree_map_only(torch.Tensor, move, value)


def assert_close(found, wanted):
    """`assert_same`, to the precision that the device has."""
    assert distance(found, wanted) < (1e-10 if has_float64() else 1e-6)


def needs_float64():
    if not has_float64():
        pytest.skip("needs float64")


def needs_the_stand_in():
    if device().type != STAND_IN:
        pytest.skip("needs the stand-in")


def host_waits():
    """A context that gives a list, which grows by a line whenever the host waits for the device."""
    if device().type == "mps":
        pytest.skip("MPS does not report its waits")
    return log.WAITS.listen() if device().type == STAND_IN else cuda_waits()


@contextlib.contextmanager
def cuda_waits():
    waits = []

    def note(message, category, filename, line, *_):
        if "called a synchronizing" in str(message):
            waits.append(f"wait at {filename}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", message=".*called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def launched_kernels():
    """Like `host_waits`, with a line such as "mul_ at _core/step.py:80" for each kernel."""
    needs_the_stand_in()
    return log.KERNELS.listen()


@contextlib.contextmanager
def no_float64():
    """Inside, the stand-in refuses float64 as MPS does, and `to_device` gives float32."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "has_float64", False)
        yield


@contextlib.contextmanager
def tf32():
    """Inside, the stand-in rounds the inputs of float32 products as recent NVIDIA GPUs may."""
    needs_the_stand_in()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "uses_tf32", True)
        yield
