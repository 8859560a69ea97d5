"""`chunk_size="auto"`: after memory runs out, the run is one that began at the size that fits."""

import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import Cached, block, by_tokens, grads, restless, train_in_chunks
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


class Memory:
    """Makes a model run out of memory on more than `rows` rows, in the middle of its layers."""

    def __init__(self, model, rows, place="forward", error=torch.OutOfMemoryError):
        self.rows, self.tried = rows, []
        self._place, self._error = place, error
        model[-2].register_forward_hook(self._after_layer)

    def _after_layer(self, layer, inputs, output):
        if not torch.is_grad_enabled():  # the probe, which keeps no activations
            return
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
    train_in_chunks(wrap(batches), "auto", model=model, loss_fn=noisy, exact=not batch_norm)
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
        lambda: RuntimeError("Invalid buffer size: 19.45 GB"),
        lambda: RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        lambda: RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED."),
        lambda: RuntimeError("input tensor must fit into 32-bit index math"),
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


def sizes_and_failures(lengths):
    """Of batches of 32 rows with these lengths, where 40 tokens fit."""
    model, failures = nn.Linear(1, 1), []

    def loss_fn(model, x):
        if x.numel() > 40 and torch.is_grad_enabled():
            failures.append(len(x))
            raise torch.OutOfMemoryError
        return model(x).mean()

    loader = wrap([torch.zeros(32, length, 1) for length in lengths])
    return train_in_chunks(loader, "auto", model=model, loss_fn=loss_fn)[1], len(failures)


@pytest.mark.parametrize("before", [3, 300])
def test_it_grows_back_within_50_batches_of_an_outlier(before):
    sizes, _ = sizes_and_failures([2] * before + [40] + [2] * 50)
    assert sizes[before - 1 : before + 1] == [16, 1]
    assert sizes[-1] >= 8


def test_on_a_steady_load_at_most_15_attempts_fail_in_1000_batches():
    sizes, failures = sizes_and_failures([2] * 1000)
    assert set(sizes) == {16}
    assert failures <= 15


def test_it_keeps_the_rows_of_a_sample_together():
    loader = DataLoader(make_batches(1, 6)[0][0].split(2), 3, collate_fn=torch.cat)

    def preference(model, rows):
        chosen, rejected = model(rows).view(-1, 2, 10).unbind(1)
        return (chosen - rejected).sigmoid().mean()

    model = make_model()
    Memory(model, 3)
    assert train_in_chunks(wrap(loader), "auto", model=model, loss_fn=preference)[1] == [2]
    wanted = big_batch([[[rows] for rows in loader]], lambda m, batch: preference(m, *batch))
    assert_same(model, wanted)


def test_each_attempt_has_containers_and_a_cache_as_the_first_had_them():
    def loss_fn(model, chunk):
        chunk["x"] = chunk["x"] / 4
        return sample_loss(model, (chunk["x"], chunk.pop("y")))

    ((x, y, _),) = make_batches(1, 8)
    model, twin = (nn.Sequential(Cached(), *make_model()) for _ in range(2))
    loss_fn(twin, {"x": x, "y": y}).backward()
    Memory(model, 2)
    with block(model) as micro:
        micro.backward_in_chunks(lambda chunk: loss_fn(model, chunk), {"x": x, "y": y}, "auto")
    assert_same(grads(model), grads(twin))


def test_a_batch_that_was_edited_in_place_is_not_tried_again():
    model = make_model()
    Memory(model, 2)
    with pytest.raises(AccumulationError, match="in place"), block(model) as micro:
        micro.backward_in_chunks(
            lambda x: model(x.div_(4)).mean(), make_batches(1, 8)[0][0], "auto"
        )
