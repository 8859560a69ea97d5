"""`make test-gpu`, as far as it can be shown without a GPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from tests.device.__main__ import run_cases
from tests.device.plan import Run, runs_on
from tests.device.test_device import all_runs
from tests.support import bare_pytest, stand_in
from tests.support.launch import Job
from tests.support.processes import python
from tests.support.project import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def only_torch(tmp_path):
    """A PYTHONPATH that hides what a machine with torch may lack."""
    hidden = ["pytest", "numpy", "sklearn", "torchdata"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "sitecustomize.py").write_text(script)
    return tmp_path


def test_with_no_gpu_it_fails_and_says_why(only_torch):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(only_torch)}
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", "ARGS="]
    done = subprocess.run(command, cwd=ROOT, env=env, text=True, capture_output=True, timeout=120)
    assert done.returncode and "has no usable GPU: " in done.stderr, done.stderr


@pytest.mark.skipif(not stand_in.AVAILABLE, reason="this torch has no Python backend")
def test_it_needs_only_torch(only_torch):
    words = ["--device", stand_in.NAME, "refuses_mixed_devices", "a_stateful_dataloader"]
    output = python("-m", "tests.device", *words, cwd=ROOT, path=only_torch)
    assert "SKIPPED 2: needs torchdata\n1 passed, 0 failed, 2 skipped." in output


def test_a_failed_case_fails_the_run(capsys):
    cases = {"good": "before", "bad": "that does not exist"}
    runs = [
        Run(n, Job("tests.project.launch_cases", case, None), 1, "") for n, case in cases.items()
    ]
    assert not run_cases(runs, "cpu")
    assert "FAILED bad\n1 passed, 1 failed, 0 skipped." in capsys.readouterr().out


def test_a_driver_that_is_too_old_is_the_reason_for_a_skip(monkeypatch):
    def init():
        warnings.warn("CUDA initialization", stacklevel=1)
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", init)
    marks = [run.marks for run in all_runs() if run.id.startswith("cuda")]
    assert len(marks) == len(list(runs_on(stand_in.NAME)))
    assert all("driver on your system is too old" in skip.kwargs["reason"] for [skip] in marks)


@pytest.mark.parametrize(("gpus", "backend"), [(1, "cuda:gloo"), (2, "cuda:nccl")])
def test_two_ranks_share_a_gpu_only_if_they_must(gpus, backend):
    runs = [run for run in runs_on("cuda", gpus) if run.job.backend and not run.skipped_for]
    backends = {(run.ranks, run.job.backend.removeprefix("cpu:gloo,")) for run in runs}
    assert backends == {(1, "cuda:nccl"), (2, backend)}
    assert any("synced_norm" in run.name for run in runs)
    assert {run.ranks for run in runs if "fsdp" in run.name} == {1, gpus}


def test_the_benchmarks_print_their_tables():
    output = python("-m", "benchmarks.gpu", "--rehearse", cwd=ROOT)
    assert output.count("\n| --- |") == 2 and "| `backward_in_chunks` |" in output, output


@pytest.mark.parametrize("options", [{}, {"rel": 1e-10}, {"abs": 1e-7}, {"rel": 1e-5, "abs": 0}])
def test_bare_approx_is_as_strict_as_pytests(options):
    numbers = [0, 1e-13, 1e-8, 1, 1 + 1e-11, 1 + 5e-7, 1 + 5e-6, 2, float("nan")]
    forms = [lambda n: n, lambda n: [n], lambda n: [n, 1], lambda n: {"a": n}, lambda n: {"b": n}]
    for first, second in (0, 0), (1, 1), (1, 2), (3, 3), (3, 4):
        for found in map(forms[first], numbers):
            for wanted in map(forms[second], numbers):
                verdict = found == pytest.approx(wanted, **options)
                assert (found == bare_pytest.approx(wanted, **options)) == verdict, (found, wanted)
