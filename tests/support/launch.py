"""Runs many cases in one launch of real processes, and reports each case by itself.

A case that hangs or crashes fails with every rank's stacks, and a new launch runs the rest.
"""

import faulthandler
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from accumctx import AccumulationWarning
from tests.support import bare_pytest, stand_in
from tests.support.project import ROOT

GROUP_TIMEOUT = timedelta(seconds=30)
OPTIONAL = {"sklearn", "torchdata"}  # `make test-gpu` may be run where there is only torch
CASE_LIMIT = 90  # seconds; the slowest case takes a tenth of that on an idle machine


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
def launch(jobs, ranks, device, limit=CASE_LIMIT):
    """For each job, an (outcome, details) from each rank."""
    results = []
    while len(results) < len(jobs):
        finished, logs = run_until_stuck(jobs[len(results) :], ranks, device, limit)
        results += finished
        if len(results) < len(jobs):
            results.append([("failed", f"never finished this case\n{log[-6000:]}") for log in logs])
    return dict(zip(jobs, results, strict=True))


def run_until_stuck(jobs, ranks, device, limit):
    """The results of the jobs that every rank got through, and each rank's log."""
    with tempfile.TemporaryDirectory() as folder:
        folder, processes = Path(folder), []
        (folder / "jobs.json").write_text(json.dumps(jobs))
        try:
            for rank in range(ranks):
                arguments = map(str, (folder, rank, ranks, device, limit))
                with open(folder / f"{rank}.log", "w") as log:
                    command = [sys.executable, "-m", __name__, *arguments]
                    processes.append(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
            # Each rank ends by itself, at the latest when a case reaches its limit.
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.05)
        finally:
            for process in processes:
                stop(process)
        reports = [folder / f"{rank}.json" for rank in range(ranks)]
        results = [path.read_text().splitlines() if path.exists() else [] for path in reports]
        finished = [list(map(json.loads, lines)) for lines in zip(*results, strict=False)]
        return finished, [path.with_suffix(".log").read_text() for path in reports]


def stop(process):
    process.terminate()  # on which it prints its stacks
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def assert_job_passes(job, jobs, ranks, device):
    """All of `jobs` run when the first of them is asked for."""
    import pytest  # not above, as `make test-gpu` may have none

    faults, skips = [], []
    for rank, (outcome, details) in enumerate(launch(jobs, ranks, device)[job]):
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
    import pytest  # or what `main` has put in its place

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
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        is_optional = package in OPTIONAL
        return (
            ("skipped", f"needs {package}") if is_optional else ("failed", traceback.format_exc())
        )
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def main(folder, rank, ranks, device, limit):
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.update(CASE_FOLDER=str(folder), CASE_DEVICE=device)
    torch.set_num_threads(1)
    if device != "cpu":
        bare_pytest.install()
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    elif device == stand_in.NAME:
        stand_in.install()
    jobs = [Job(*job) for job in json.loads((folder / "jobs.json").read_text())]
    for module in {job.module for job in jobs}:
        importlib.import_module(module)  # before any timeout is running
    for number, job in enumerate(jobs):
        # Its watchdog needs no interpreter lock, so it also ends a deadlock inside torch.
        faulthandler.dump_traceback_later(limit, exit=True)
        if job.backend:
            # A new group for each case, so that one that fails cannot wedge the rest.
            store = dist.FileStore(f"{folder}/store{number}", ranks)
            dist.init_process_group(
                job.backend, store=store, rank=rank, world_size=ranks, timeout=GROUP_TIMEOUT
            )
        gc.collect()
        gc.freeze()  # as in tests/conftest.py
        outcome = outcome_of(job)
        if job.backend:
            # As in examples/ranks.py: torch 2.6 can hang if gloo's threads end with the group.
            gloo = job.backend == "gloo" and dist.group.WORLD._get_backend(torch.device("cpu"))
            dist.destroy_process_group()
            del gloo
        with open(folder / f"{rank}.json", "a") as report:
            print(json.dumps(outcome), file=report)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], float(sys.argv[5]))
