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

import pytest
import torch
import torch.distributed as dist

from accumctx import AccumulationWarning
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


@functools.cache
def launch(module_name, ranks, backend):
    """Each rank's log, and its {case: traceback or None}."""
    with tempfile.TemporaryDirectory() as folder:
        folder, processes = Path(folder), []
        for rank in range(ranks):
            command = [sys.executable, "-m", __name__, module_name, folder, str(rank), str(ranks)]
            with open(folder / f"{rank}.log", "w") as log:
                options = {"cwd": ROOT, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, backend], **options))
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
                json.loads(path.read_text() if path.exists() else "{}"),
            )
            for path in reports
        ]


def assert_passes(module, case, ranks, backend="gloo"):
    faults = [
        f"rank {rank}: " + results.get(case, f"never finished this case\n{log[-2000:]}")
        for rank, (log, results) in enumerate(launch(module.__name__, ranks, backend))
        if results.get(case, "") is not None
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def main(module_name, folder, rank, ranks, backend):
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["CASE_FOLDER"] = folder
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(int(rank))
    results = {}
    for number, (name, case) in enumerate(cases_of(importlib.import_module(module_name)).items()):
        # A new group for each case, so that one that fails cannot wedge the rest.
        store = dist.FileStore(f"{folder}/store{number}", int(ranks))
        dist.init_process_group(
            backend, store=store, rank=int(rank), world_size=int(ranks), timeout=CASE_TIMEOUT
        )
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=AccumulationWarning)
                case()
            dist.barrier()
            results[name] = None
        except BaseException:
            results[name] = traceback.format_exc()
        Path(f"{folder}/{rank}.json").write_text(json.dumps(results))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
