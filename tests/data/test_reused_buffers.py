"""A loader may refill its buffers as soon as it is asked for another batch."""

import copy
import dataclasses
import itertools
from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from accumctx import wrap
from tests.support import two_terms
from tests.support.loaders import Samples
from tests.support.oracle import assert_same, big_batch, chunked, make_batches, make_data, train
from tests.support.tables import by_name

BATCHES = make_batches(7)


def ring(size, through):
    """Writes each batch over the one that came `size` before it."""
    buffers = [list(copy.deepcopy(BATCHES[0])) for _ in range(size)]
    for buffer, batch in zip(itertools.cycle(buffers), BATCHES):
        for n, field in enumerate(batch):
            if through == "numpy":  # which torch does not see
                np.copyto(buffer[n].numpy(), field.numpy())
            else:
                buffer[n] = field
        yield buffer


@pytest.mark.parametrize("through", ["numpy", "list"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_ring_of_buffers_gives_the_big_batch(size, through):
    windows = chunked(BATCHES, 3)
    assert_same(train(wrap(ring(size, through), 3)), big_batch(windows))
    model, _ = two_terms.train(wrap(ring(size, through), 3, totals=two_terms.count))
    assert_same(model, big_batch(windows, two_terms.whole_loss))


def test_a_collate_function_may_have_one_buffer_under_totals():
    data, buffers = make_data(12), copy.deepcopy(BATCHES[0])

    def collate(rows):
        return list(map(torch.Tensor.copy_, buffers, default_collate(rows)))

    model, _ = two_terms.train(
        wrap(DataLoader(data, 2, collate_fn=collate), 3, totals=two_terms.count)
    )
    assert_same(model, big_batch(chunked(DataLoader(data, 2), 3), two_terms.whole_loss))


def test_a_buffer_may_be_refilled_after_next_has_returned():
    """As by FFCV's thread, which is free to once the loop has taken the next batch."""
    buffers, seen = torch.zeros(2, 1), []
    for batch in wrap((buffers[n % 2].fill_(n) for n in range(4)), 4):
        buffers[len(seen) % 2] = -1
        seen.append(batch.item())
    assert seen == [0, 1, 2, 3]


def test_asking_for_a_streams_end_overwrites_nothing():
    buffer = torch.zeros(())
    loader = wrap((buffer.fill_(n) for n in range(3)), 2, tail="carry")
    assert [(loader.state.end_of_dataloader, batch.item())[1] for batch in loader] == [0, 1, 2]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


@by_name(
    "holder",
    {
        "named tuple": namedtuple("Named", "x"),
        "dataclass": Record,
        "object": lambda x: SimpleNamespace(x=x),
        "mapping inside": lambda x: Record(UserDict(inner=x)),
    },
)
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_containers_keep_their_types(holder, zeros):
    def stream(buffer):
        for n in range(3):
            buffer[:] = n
            yield holder(buffer)

    assert list(wrap(stream(zeros(1)), 3)) == [holder(zeros(1) + n) for n in range(3)]


def test_only_the_batchs_own_values_are_copied():
    table, prompt = torch.zeros(1000), torch.ones(1, requires_grad=True)
    world = SimpleNamespace(table=table)
    (batch,) = wrap(iter([{"rows": table[:2], "prompt": prompt, "world": world}]), 2)
    assert batch["rows"].untyped_storage().nbytes() == batch["rows"].nbytes
    assert batch["prompt"] is prompt and batch["world"] is world


def test_batches_that_torch_stacks_are_not_copied_again():
    batches = iter(wrap(DataLoader(Samples(make_data(10)), 2), 3))
    next(batches)  # a few of the first batch's values are kept, to know the stream again
    with torch.profiler.profile() as profile:
        assert len(list(batches)) == 4
    names = {event.name for event in profile.events()}
    assert "aten::stack" in names and "aten::clone" not in names
