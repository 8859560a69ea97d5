"""`chunk_size="auto"`: after memory runs out, the run is one that began at the size that fits."""

import gc
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.chunks.loops import block, by_tokens, restless, train_in_chunks
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)
from tests.support.processes import python

PLACES = ["forward", "backward"]


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each retry collects garbage, and need not walk everything that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Memory:
    """Makes a model run out of memory on more than `rows` rows, in the middle of its layers."""

    def __init__(self, model, rows, place="forward", error=torch.OutOfMemoryError):
        self.rows, self.tried = rows, []
        self._place, self._error = place, error
        model[-2].register_forward_hook(self._after_layer)

    def _after_layer(self, layer, inputs, output):
        self.tried.append(len(output))
        if self._place == "forward":
            self._allocate(output)
        else:  # by then the last layer has its gradient
            output.register_hook(self._allocate)

    def _allocate(self, tensor):
        if len(tensor) > self.rows:
            raise self._error()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("scaled", [False, True])
def test_it_halves_until_it_fits_and_remembers(place, scaled):
    batches, model = make_batches(3, 13), make_model()
    memory = Memory(model, 5, place)
    options = {"scaler": torch.amp.GradScaler("cpu", enabled=scaled)}
    _, sizes = train_in_chunks(
        wrap(batches), "auto", model=model, loss_fn=by_tokens, options=options
    )
    assert_same(model, big_batch(chunked(batches, 1), token_loss))
    assert memory.tried == [13, 7] + [4, 3, 3, 3] * 3
    assert sizes == [4, 4, 4]


@pytest.mark.parametrize("place", PLACES)
def test_chunks_that_had_been_added_are_not_counted_twice(place):
    (batch,), model = make_batches(1, 12), make_model()
    memory = Memory(model, 6, place)

    def loss_fn(chunk):
        if memory.tried == [12, 6]:
            memory.rows = 3
        return by_tokens(model, chunk)

    with block(model) as micro:
        micro.backward_in_chunks(loss_fn, batch, "auto")
        micro.step(sgd(model))
    assert memory.tried == [12, 6, 6, 3, 3, 3, 3]
    assert_same(model, big_batch([[batch]], token_loss))
    assert micro.window_weight == batch[2].sum()
    assert_same([micro.window_loss], [token_loss(make_model(), batch)])


@pytest.mark.filterwarnings("ignore:BatchNorm in training mode")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("batch_norm", [False, True])
def test_dropout_and_buffers_equal_a_plain_run_begun_at_that_size(place, batch_norm):
    def noisy(model, chunk):
        return sample_loss(model, chunk) * random.uniform(0.5, 1)

    batches, twin = make_batches(3, 12), restless(batch_norm=batch_norm)
    optimizer = sgd(twin)
    random.seed(0)
    for batch in batches:
        for chunk in zip(*(field.split(3) for field in batch), strict=True):
            (noisy(twin, chunk) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    generator_state = torch.get_rng_state()

    model = restless(batch_norm=batch_norm)
    Memory(model, 3, place)
    random.seed(0)
    train_in_chunks(wrap(batches), "auto", model=model, loss_fn=noisy)
    assert_same(model, twin)
    assert_same(model.buffers(), list(twin.buffers()))
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_it_starts_with_the_whole_batch_within_max_tokens():
    model = make_model()
    memory = Memory(model, 100)
    train_in_chunks(wrap(make_batches(1, 12)), "auto", model=model)
    train_in_chunks(wrap(make_batches(1, 12)), "auto", model=model, lengths=[2] * 12, max_tokens=16)
    assert memory.tried == [12, 8, 4]


def test_each_model_has_its_own_size_which_lasts_over_passes():
    loader, models = wrap(make_batches(1, 8)), [make_model(), make_model()]
    memories = [Memory(models[0], 2), Memory(models[1], 4)]
    optimizers = [*map(sgd, models)]
    for _ in range(2):
        for batch in loader:
            for model, optimizer in zip(models, optimizers, strict=True):
                with accumulate(model, loader) as micro:
                    micro.backward_in_chunks(lambda c, m=model: sample_loss(m, c), batch, "auto")
                    micro.step(optimizer)
    assert [memory.tried for memory in memories] == [[8, 4] + [2] * 8, [8] + [4] * 4]
    for model in models:
        assert_same(model, big_batch([make_batches(1, 8)] * 2))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError,
        lambda: RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        lambda: RuntimeError("MPS backend out of memory"),
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_other_ways_of_saying_that_memory_has_run_out(error):
    model = make_model()
    Memory(model, 2, error=error)
    assert train_in_chunks(wrap(make_batches(1, 4)), "auto", model=model)[1] == [2]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("kind", "tried"), [(torch.OutOfMemoryError, [5, 3, 2, 1]), (RuntimeError, [5])]
)
def test_one_row_or_another_error_is_raised_and_the_loop_can_go_on(place, kind, tried):
    batches, model = make_batches(2, 5), make_model()
    memory = Memory(model, 0, place, lambda: kind("the original"))
    loader, optimizer = wrap(batches), sgd(model)
    for batch in loader:
        try:
            with accumulate(model, loader) as micro:
                micro.backward_in_chunks(lambda chunk: sample_loss(model, chunk), batch, "auto")
                micro.step(optimizer)
        except kind as error:
            assert (str(error), memory.tried) == ("the original", tried)
            memory.rows = 5
    assert_same(model, big_batch([batches[1:]]))


def test_the_step_is_never_tried_again():
    model, calls = nn.Linear(3, 1), []

    def run_out(*_):
        calls.append(1)
        raise torch.OutOfMemoryError

    optimizer = sgd(model)
    optimizer.register_step_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError), block(model) as micro:
        micro.backward_in_chunks(lambda x: model(x).mean(), torch.ones(4, 3), "auto")
        micro.step(optimizer)
    assert calls == [1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and glibc")
def test_a_real_limit_on_memory():
    root = Path(__file__).parents[2]
    lines = python("-m", "tests.chunks.limited", cwd=root, path=root).splitlines()
    assert len(lines) == 3
    for line in lines:
        reached, over_twice_as_many_fit, error = line.split()
        assert 1 < int(reached) < 64
        assert over_twice_as_many_fit == "False"
        assert float(error) < 1e-10


@pytest.mark.parametrize("place", PLACES)
def test_a_plain_tensor_beside_the_model_loses_the_failed_attempts_gradient(place):
    model, (batch,) = make_model(), make_batches(1, 13)
    scale = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)

    def loss_fn(chunk):
        return (model(chunk[0]) * scale).square().mean()

    (wanted,) = torch.autograd.grad(loss_fn(batch), scale)
    Memory(model, 5, place)
    with block([model, scale]) as micro:
        micro.backward_in_chunks(loss_fn, batch, "auto")
    assert_same([scale.grad], [wanted])
