"""torch.compile, with and without CUDA graphs. Off CUDA, the same loops run without Inductor."""

import itertools
from contextlib import contextmanager

import torch
from torch import nn

from accumctx import accumulate, check, wrap
from tests.support.devices import assert_close, device, is_cuda, needs_float64, to_device
from tests.support.launch import over
from tests.support.oracle import big_batch, chunked, make_batches, make_model, sgd, token_loss

BATCHES = make_batches(12, 4)  # of one shape, and enough for a graph to be replayed many times
MODES = ["default", "reduce-overhead"]


class Net(nn.Sequential):
    """The shared model. Some releases do not compile a forward that is torch's own."""

    def forward(self, x):
        return self[2](self[1](self[0](x)))


@contextmanager
def compiled(model, mode):
    """It fails if torch has quietly gone without compiling, or without graphs."""
    from torch._dynamo.utils import counters

    needs_float64()
    torch.compiler.reset()
    counters.clear()
    options = {"mode": mode} if is_cuda() else {"backend": "aot_eager"}
    yield torch.compile(model, fullgraph=True, dynamic=False, **options)
    assert counters["stats"]["unique_graphs"], counters
    if is_cuda() and mode == "reduce-overhead":
        from torch._inductor.cudagraph_trees import get_manager

        assert get_manager(device().index, create_if_none_exists=False) is not None
        assert not counters["inductor"]["cudagraph_skips"], counters


def assert_exact(model, forward, *, premade=False, chunk_size=None):
    loader, optimizer = wrap(to_device(BATCHES), 3), sgd(model)
    for param in model.parameters() if premade else ():
        param.grad = torch.zeros_like(param)
    for batch in loader:
        with accumulate(model, loader) as micro:
            if chunk_size:
                micro.backward_in_chunks(lambda rows: token_loss(forward, rows), batch, chunk_size)
            else:
                micro.backward(token_loss(forward, batch))
            micro.step(optimizer)
    assert_close(model, big_batch(chunked(BATCHES, 3), token_loss))


def case_graphed_callables():
    """It comes before Inductor's graphs are loaded, so only a count of users shows the reuse."""
    model, sample = to_device(make_model()), to_device(BATCHES[0][0])
    assert_exact(model, torch.cuda.make_graphed_callables(model, (sample,)) if is_cuda() else model)


@over(*itertools.product(MODES, ["plain", "premade gradients", "chunks"]))
def case_the_big_batch(mode, loop):
    with compiled(to_device(Net(*make_model())), mode) as model:
        chunk_size = 2 if loop == "chunks" else None
        assert_exact(model, model, premade=loop == "premade gradients", chunk_size=chunk_size)


def case_it_compiles_after_check():
    with compiled(to_device(Net(*make_model())), "default") as model:
        samples = list(zip(*to_device(BATCHES[0]), strict=True))
        assert check(model, token_loss, samples, 3).ok
        assert_exact(model, model)
