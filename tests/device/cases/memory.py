"""Pinned memory, and memory that runs out. Off CUDA, the same loops run without them."""

import copy
import gc
import itertools
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap
from tests.support.devices import (
    assert_close,
    device,
    host_waits,
    is_cuda,
    needs_float64,
    to_device,
)
from tests.support.launch import over
from tests.support.loaders import Unsized
from tests.support.oracle import big_batch, chunked, make_data, make_model, sgd, token_loss


@over(*itertools.product(["sized", "stream"], [0, 1]))
def case_pinned_batches_are_copied_without_a_wait(source, workers):
    needs_float64()
    data = make_data(37)
    batches = DataLoader(data, 2, pin_memory=is_cuda(), num_workers=workers)
    loader = wrap(Unsized(batches) if source == "stream" else batches, 3)
    optimizer, seen = sgd(model := to_device(make_model())), []
    with host_waits() as waits:
        for on_host in loader:
            assert not is_cuda() or all(field.is_pinned() for field in on_host)
            batch = [field.to(device(), non_blocking=True) for field in on_host]
            with accumulate(model, loader) as micro:
                micro.backward(token_loss(model, batch), on_host[2].sum())
                micro.step(optimizer)
            if micro.sync_gradients:
                seen.append(waits.copy())
                waits.clear()
    assert seen[1:] == [[]] * 6, seen  # in the first window the guards read some values
    assert_close(model, big_batch(chunked(DataLoader(data, 2), 3), token_loss))


ROWS, WIDTH = 64, 128


@contextmanager
def room_for(megabytes, model):
    """Makes CUDA's allocator refuse any more than that. Elsewhere a hook refuses a large chunk."""

    def refuse(_, inputs):
        if len(inputs[0]) > megabytes // 16:
            raise torch.OutOfMemoryError("the test's own")

    if not is_cuda():
        with model.register_forward_pre_hook(refuse):
            yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + megabytes * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


@over(220, 350, 450)
def case_auto_finds_chunks_that_fit(megabytes):
    """On CUDA a row takes 8 MiB in a forward and 16 in a backward, so some backwards fail."""
    needs_float64()
    layers = nn.Linear(1, WIDTH), nn.Tanh(), nn.Tanh(), nn.Linear(WIDTH, 1)
    model = to_device(nn.Sequential(*layers).double())
    batches = to_device(list(torch.randn(3, ROWS, 4096 if is_cuda() else 4, 1).double()))

    def loss_fn(model, x):
        return (model(x) - x).square().mean()

    start, loader, optimizer = copy.deepcopy(model), wrap(batches), sgd(model)
    loss_fn(start, batches[0][:1, :4]).backward()  # cuBLAS takes its workspaces before the limit
    with room_for(megabytes, model):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward_in_chunks(lambda x: loss_fn(model, x), batch, "auto")
                micro.step(optimizer)
            assert micro.chunk_size < ROWS
    windows = [[[x]] for x in batches]
    assert_close(model, big_batch(windows, lambda model, batch: loss_fn(model, batch[0]), start))
