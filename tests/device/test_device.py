"""Every case in tests/device/cases, on the stand-in device, and on CUDA or MPS if there is one."""

import pytest
import torch

from tests.device.plan import runs_on, why_no_gpu
from tests.support import stand_in
from tests.support.devices import STAND_IN
from tests.support.launch import assert_job_passes

pytestmark = pytest.mark.slow


def devices():
    """Each that this torch was built for, with the reason why it cannot be used, or ""."""
    yield STAND_IN, "" if stand_in.AVAILABLE else "this torch has no Python backend"
    if torch.backends.cuda.is_built():
        yield "cuda", why_no_gpu()
    if torch.backends.mps.is_available():
        yield "mps", ""


def all_runs():
    for device, fault in devices():
        gpus = torch.cuda.device_count() if device == "cuda" and not fault else 0
        for run in runs_on(device, gpus):
            reason = fault or run.skipped_for
            marks = [pytest.mark.skip(reason=reason)] if reason else []
            yield pytest.param(run.job, run.ranks, device, id=run.name, marks=marks)


@pytest.mark.parametrize(("job", "ranks", "device"), list(all_runs()))
def test_case(job, ranks, device, request):
    """Starting torch is most of the cost, so the selected cases share as few launches as can be."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_case and not item.get_closest_marker("skip")
    ]
    jobs = tuple(run["job"] for run in selected if (run["ranks"], run["device"]) == (ranks, device))
    assert_job_passes(job, jobs, ranks, device)
