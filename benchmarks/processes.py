"""Running a benchmark in fresh processes, one for each rank, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HUNG = "hang"


def run(module, *arguments, ranks=1, timeout=600):
    """What rank 0 passed to `report`, or HUNG."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        processes = []
        for rank in range(ranks):
            env = os.environ | {"BENCH_FOLDER": folder, "OMP_NUM_THREADS": "1"}
            if ranks > 1:
                env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
                env |= {"LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
                env |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
            command = [sys.executable, "-m", module, *map(str, arguments)]
            processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        try:
            failed = any(process.wait(timeout) for process in processes)
        except subprocess.TimeoutExpired:
            if not any(process.poll() for process in processes):
                return HUNG
            failed = True
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if failed:
            log.seek(0)
            raise RuntimeError(f"{module} {arguments} failed:\n{log.read()[-4000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def folder():
    return Path(os.environ["BENCH_FOLDER"])


def rank():
    return int(os.environ.get("RANK", 0))


def report(result):
    if rank() == 0:
        (folder() / "result.json").write_text(json.dumps(result))
