"""Runs many cases in one launch of real processes, and reports each case by itself."""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from accumctx import AccumulationWarning
from tests.support import stand_in
from tests.support.project import ROOT

CASE_TIMEOUT = timedelta(seconds=30)
LAUNCH_TIMEOUT = 240


def cases_of(module):
    """Each `case_*` function, once for each tuple of arguments given to `over`."""
    return {
        f"{name[5:]}{list(arguments) or ''}": functools.partial(function, *arguments)
        for name, function in vars(module).items()
        if name.startswith("case_")
        for arguments in getattr(function, "arguments", [()])
    }


def over(*arguments):
    def mark(function):
        function.arguments = [a if isinstance(a, tuple) else (a,) for a in arguments]
        return function

    return mark


class Job(NamedTuple):
    """One case of one module, and the backend of its process group if it has one."""

    module: str
    case: str
    backend: str | None


@functools.cache
def launch(jobs, ranks, device):
    """Each rank's log, and an (outcome, details) for each job that the rank got through."""
    with tempfile.TemporaryDirectory() as folder:
        folder, processes = Path(folder), []
        (folder / "jobs.json").write_text(json.dumps(jobs))
        for rank in range(ranks):
            command = [sys.executable, "-m", __name__, folder, str(rank), str(ranks), device]
            with open(folder / f"{rank}.log", "w") as log:
                processes.append(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
        try:
            for process in processes:
                process.wait(LAUNCH_TIMEOUT)
        except subprocess.TimeoutExpired:
            pass  # the cases that were not reached fail
        finally:
            for process in processes:
                process.kill()
                process.wait()
        reports = [folder / f"{rank}.json" for rank in range(ranks)]
        return [
            (
                path.with_suffix(".log").read_text(),
                dict(zip(jobs, json.loads(path.read_text()), strict=False))
                if path.exists()
                else {},
            )
            for path in reports
        ]


def assert_job_passes(job, jobs, ranks, device):
    """All of `jobs` run when the first of them is asked for."""
    faults, skips = [], []
    for rank, (log, results) in enumerate(launch(jobs, ranks, device)):
        outcome, details = results.get(job, ("failed", f"never finished this case\n{log[-2000:]}"))
        if outcome == "failed":
            faults.append(f"rank {rank}: {details}")
        elif outcome == "skipped":
            skips.append(details)
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    if skips:
        pytest.skip(skips[0])


def assert_passes(module, case, ranks):
    """On the CPU, in one launch for the module."""
    jobs = {name: Job(module.__name__, name, "gloo") for name in cases_of(module)}
    assert_job_passes(jobs[case], tuple(jobs.values()), ranks, "cpu")


def outcome_of(job):
    torch.manual_seed(0)
    try:
        case = cases_of(importlib.import_module(job.module))[job.case]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", category=AccumulationWarning)
            case()
        if job.backend:
            dist.barrier()
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def main(folder, rank, ranks, device):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.update(CASE_FOLDER=str(folder), CASE_DEVICE=device)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    elif device == stand_in.NAME:
        stand_in.install()
    jobs, results = [Job(*job) for job in json.loads((folder / "jobs.json").read_text())], []
    for module in {job.module for job in jobs}:
        importlib.import_module(module)  # before any group's timeout is running
    for number, job in enumerate(jobs):
        if job.backend:
            # A new group for each case, so that one that fails cannot wedge the rest.
            store = dist.FileStore(f"{folder}/store{number}", ranks)
            dist.init_process_group(
                job.backend, store=store, rank=rank, world_size=ranks, timeout=CASE_TIMEOUT
            )
        results.append(outcome_of(job))
        (folder / f"{rank}.json").write_text(json.dumps(results))
        if job.backend:
            dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
