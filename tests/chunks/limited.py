"""Trains with "auto" under real limits on memory, and prints a line for each limit."""

import copy
import ctypes
import gc
import resource
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from tests.chunks.loops import block, grads
from tests.support.oracle import distance

M_MMAP_THRESHOLD = -3


@contextmanager
def limited(megabytes):
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def fits(model, x):
    try:
        model(x).mean().backward()
    except RuntimeError as error:
        assert "allocate" in str(error)
        return False
    return True


def try_limit(model, twin, x, megabytes):
    with block(model) as micro:
        with limited(megabytes):
            micro.backward_in_chunks(lambda chunk: model(chunk).mean(), x, "auto")
        error = distance(grads(model), grads(twin))
    with limited(megabytes):
        more_fit = fits(model, x[: 2 * micro.chunk_size + 1])
    torch.ones((), requires_grad=True).backward()  # frees what a failed backward has left
    model.zero_grad()
    print(micro.chunk_size, more_fit, error)


def main():
    # Or else malloc keeps freed tensors' addresses, and they count towards the limit.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # The backward needs more than the forward, so some attempts fail half-way through it.
    model = nn.Sequential(nn.Linear(1, 128), nn.Tanh(), nn.Tanh(), nn.Linear(128, 1)).double()
    twin, x = copy.deepcopy(model), torch.randn(64, 256, 1, dtype=torch.float64)
    twin(x).mean().backward()
    gc.freeze()  # each retry collects garbage, and need not walk all of torch
    for megabytes in 14, 22, 28:
        try_limit(model, twin, x, megabytes)


if __name__ == "__main__":
    main()
