"""Which cases run on a device, on how many ranks and over which backend. It needs no pytest."""

import importlib
import pkgutil
import warnings
from typing import NamedTuple

import torch

from tests.device import cases
from tests.support.devices import DEVICE_ONLY, STAND_IN, WITH_CPU
from tests.support.launch import Job, cases_of

# gloo lacks collectives that FSDP2 needs on CUDA, and its own copies would count as waits.
SHARE_A_GPU = {"two_ranks", "chunks", "synced_norm"}


class Run(NamedTuple):
    name: str
    job: Job
    ranks: int
    skipped_for: str  # or "" if it can run


def why_no_gpu():
    """torch's own reason, or "". `is_available()` gives none, and runs no kernel."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
            torch.ones(1, device="cuda").add(1).item()
    except Exception as error:
        return f"torch {torch.__version__} has no usable GPU: {error}"
    return ""


def runs_on(device, gpus=0):
    # Once Inductor's graphs are loaded accumctx copies more, so the cases that compile come last.
    names = [found.name for found in pkgutil.iter_modules(cases.__path__)]
    for name in sorted(names, key=lambda name: name == "compiling"):
        module = importlib.import_module(f"{cases.__name__}.{name}")
        for case, function in cases_of(module).items():
            ranks = getattr(function.func, "ranks", 1)
            # NCCL needs a GPU for each rank.
            own = f"{device}:{'nccl' if device == 'cuda' and ranks <= gpus else 'gloo'}"
            backends = {None: None, DEVICE_ONLY: own, WITH_CPU: f"cpu:gloo,{own}"}
            can_share = name in SHARE_A_GPU and "fsdp" not in case
            has_room = device == STAND_IN or ranks == 1 or ranks <= gpus or can_share
            for group in getattr(function.func, "groups", [None]):
                reason = "" if has_room else "needs two GPUs"
                yield Run(
                    "-".join(filter(None, [device, name, case, group])),
                    Job(module.__name__, case, backends[group]),
                    ranks,
                    "MPS has no collectives" if group and device == "mps" else reason,
                )
