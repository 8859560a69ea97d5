"""Runs scripts in processes of their own."""

import os
import signal
import socket
import subprocess
import sys

import pytest


def torchrun(script, ranks, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    return subprocess.check_output([*command, script], text=True, timeout=120, **options)


def killed_once_saved(command, checkpoint):
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # as in this process, so that sums round alike
    with subprocess.Popen([sys.executable, *map(str, command)], env=env) as process:
        while not checkpoint.exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def python(*arguments, cwd, path=None):
    env = os.environ | {"PYTHONPATH": str(path or "")}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, text=True, capture_output=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
