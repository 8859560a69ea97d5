"""Running a function in new processes, one for each rank, on the loopback interface."""

import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

HUNG = "hang"


def run(function, *arguments, ranks=1, timeout=600, start_method="spawn"):
    """What the function returned on rank 0, or HUNG."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context, processes = multiprocessing.get_context(start_method), []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for rank in range(ranks):
                env = {"BENCH_FOLDER": scratch} | launcher_env(rank, ranks, port)
                process = context.Process(target=on_rank, args=(env, function, arguments))
                process.start()
                processes.append(process)
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if any(codes):
            log = Path(scratch, "log").read_text()
            raise RuntimeError(f"{function.__name__}{arguments} failed:\n{log[-4000:]}")
        return HUNG if None in codes else json.loads(Path(scratch, "result.json").read_text())


def launcher_env(rank, ranks, port):
    """What torchrun would set. The other libraries learn of their ranks from it."""
    if ranks == 1:
        return {}
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    } | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


def on_rank(env, function, arguments):
    os.environ.update(env, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with open(folder() / "log", "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    result = function(*arguments)
    if os.environ.get("RANK", "0") == "0":
        (folder() / "result.json").write_text(json.dumps(result))


def folder():
    """Scratch space that the ranks share."""
    return Path(os.environ["BENCH_FOLDER"])
