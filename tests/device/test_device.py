"""Every case in tests/device/cases, on the stand-in device, and on CUDA or MPS if there is one."""

import importlib
import pkgutil

import pytest
import torch

from tests.device import cases
from tests.support import stand_in
from tests.support.devices import DEVICE_ONLY, STAND_IN, WITH_CPU
from tests.support.launch import Job, assert_job_passes, cases_of

pytestmark = pytest.mark.slow

# How many ranks each device can have, and its backend. NCCL needs a GPU for each rank.
DEVICES = {STAND_IN: (2, "gloo")}
if torch.cuda.is_available():
    DEVICES["cuda"] = (torch.cuda.device_count(), "nccl")
if torch.backends.mps.is_available():
    DEVICES["mps"] = (1, None)


def all_cases():
    for found in pkgutil.iter_modules(cases.__path__):
        module = importlib.import_module(f"{cases.__name__}.{found.name}")
        for name, case in cases_of(module).items():
            for group in getattr(case.func, "groups", [None]):
                yield module.__name__, name, group


def runs_on(device):
    most_ranks, backend = DEVICES[device]
    own = f"{device}:{backend}"
    backends = {None: None, DEVICE_ONLY: own, WITH_CPU: f"cpu:gloo,{own}"}
    missing = device == STAND_IN and not stand_in.AVAILABLE
    for module, case, group in all_cases():
        ranks = 2 if group else 1
        yield pytest.param(
            Job(module, case, backends[group]),
            ranks,
            device,
            id="-".join(filter(None, [device, module.rpartition(".")[2], case, group])),
            marks=[
                pytest.mark.skipif(missing, reason="this torch has no Python backend"),
                pytest.mark.skipif(ranks > most_ranks, reason="needs two devices"),
            ],
        )


@pytest.mark.parametrize(("job", "ranks", "device"), [r for d in DEVICES for r in runs_on(d)])
def test_case(job, ranks, device, request):
    """Starting torch is most of the cost, so the selected cases share as few launches as can be."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_case
    ]
    jobs = tuple(run["job"] for run in selected if (run["ranks"], run["device"]) == (ranks, device))
    assert_job_passes(job, jobs, ranks, device)
