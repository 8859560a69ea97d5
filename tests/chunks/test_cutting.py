"""Which chunks a function is given, for each kind of batch."""

import dataclasses
import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from pathlib import PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap
from tests.chunks.loops import block
from tests.support.oracle import sgd
from tests.support.tables import by_name

Pair = namedtuple("Pair", "x y")
X = torch.arange(35.0).view(7, 5)
LENGTHS = [1, 9, 2, 8, 3, 7, 4]


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    note: str = "train"


class Photo:
    """Like one of PIL's images, it converts to an array but has no shape and no length."""

    __array_interface__ = property(lambda self: {})


PHOTOS = [Photo() for _ in range(7)]


def words(rows):
    return [f"text {row}" for row in rows]


def images(rows):
    return [torch.full((3, 4 + row, 6), float(row)) for row in rows]


def targets(rows):
    return [{"boxes": torch.ones(row % 3, 4), "id": torch.tensor(row)} for row in rows]


# Each makes the batch of the rows that it is given, and so also the chunk that is expected.
BATCHES = {
    "tensor": lambda r: X[r],
    "sparse": lambda r: X[r].to_sparse(),
    "array": lambda r: X[r].numpy(),
    "array of strings": lambda r: np.array(words(r)),
    "tuple": lambda r: (X[r], X[r] + 1, X[r] + 2),
    "named tuple": lambda r: Pair(X[r], X[r, 0].numpy()),
    "list of two fields": lambda r: [X[r], X[r] + 1],
    "list of unlike fields": lambda r: [X[r], X[r, 0], X[r].long()],
    "dict": lambda r: {"x": X[r], "y": X[r, 0]},
    "ordered dict": lambda r: OrderedDict(x=X[r]),
    "default dict": lambda r: defaultdict(list, x=X[r]),
    "user dict": lambda r: UserDict(x=X[r]),
    "read-only mapping": lambda r: MappingProxyType({"x": X[r]}),
    "dataclass": lambda r: Record(X[r]),
    "nested": lambda r: {"a": Record(Pair(X[r], {"b": words(r)})), "views": [X[r], X[r]]},
    "constants": lambda r: (X[r], 2, 0.5, "s", None, torch.tensor(3), np.float32(1), {"k": 1}, []),
    "strings": words,
    "tuple of strings": lambda r: tuple(words(r)),
    "two columns of strings": lambda r: (words(r), words(r)),
    "numbers": list,
    "strings and None": lambda r: {"x": X[r], "s": [None if row % 2 else "a" for row in r]},
    "paths": lambda r: [(PurePosixPath if row % 2 else PureWindowsPath)(str(row)) for row in r],
    "photos": lambda r: {"photos": [PHOTOS[row] for row in r], "y": X[r]},
    "ragged token lists": lambda r: {"ids": [[1] * (row + 1) for row in r]},
    "ragged sequences": lambda r: [torch.ones(row + 1) for row in r],
    "images": images,
    "tuple of images": lambda r: tuple(images(r)),
    "like images and labels": lambda r: ([torch.full((3, 4, 4), row) for row in r], X[r, 0]),
    "targets": targets,
    "tuple of targets": lambda r: tuple(targets(r)),
    "detection": lambda r: (tuple(images(r)), tuple(targets(r))),
    "detection in lists": lambda r: [images(r), targets(r)],
    "samples": lambda r: list(zip(images(r), targets(r), strict=True)),
    "records of strings": lambda r: [{"text": text} for text in words(r)],
}


def plain(node):
    """Something that `==` compares by types and values."""
    if isinstance(node, (torch.Tensor, np.ndarray)):
        dense = node.to_dense() if isinstance(node, torch.Tensor) else node
        return type(node), getattr(node, "layout", None), node.shape, dense.tolist()
    if isinstance(node, (list, tuple)):
        return type(node), [*map(plain, node)]
    if isinstance(node, Record) or hasattr(node, "items"):
        items = (vars(node) if isinstance(node, Record) else node).items()
        return type(node), [(key, plain(value)) for key, value in items]
    return node


def chunks_of(batch, *caps, loader=None, **keywords):
    """With a loader, `batch` picks from the loader's own batch."""
    model, seen = nn.Linear(1, 1), []

    def loss_fn(chunk):
        if torch.is_grad_enabled():  # and so not the probe
            seen.append(chunk)
        return model.weight.sum()

    train = wrap([None] if loader is None else loader)
    for own in train:
        with accumulate(model, train) as micro:
            given = batch if loader is None else batch(own)
            micro.backward_in_chunks(loss_fn, given, *caps, **keywords)
            micro.step(sgd(model))
    return seen


@pytest.mark.parametrize("kind", BATCHES)
def test_a_chunk_is_the_batch_of_its_rows(kind):
    make = BATCHES[kind]
    batch = make([*range(7)])
    assert plain(chunks_of(batch, 3)) == plain([make([0, 1, 2]), make([3, 4]), make([5, 6])])
    found = chunks_of(batch, 3, lengths=LENGTHS)
    assert plain(found) == plain([make([1, 3, 5]), make([6, 4, 2]), make([0])])
    assert plain(batch) == plain(make([*range(7)]))
    for lengths in None, LENGTHS:
        (whole,) = chunks_of(batch, 7, lengths=lengths)
        assert whole is batch


@pytest.mark.parametrize("rows", [2, 3, 4])
@pytest.mark.parametrize(
    "sample",
    [
        lambda row: (X[row], X[row], X[row]),
        lambda row: [torch.full((4 + view, 4), row) for view in range(3)],
        lambda row: {"views": [X[row], X[row] + 1], "text": f"text {row}"},
        lambda row: (f"query {row}", f"document {row}"),
        lambda row: (f"query {row}", [f"good {row}", f"bad {row}"]),
        lambda row: ({"x": X[row]}, {"x": X[row] + 1}),
    ],
)
def test_under_the_default_collate_lists_are_fields(sample, rows):
    data = [sample(row) for row in range(rows)]
    found = chunks_of(lambda own: own, 1, loader=DataLoader(data, rows))
    assert plain(found) == plain(list(DataLoader(data, 1)))


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("collate", [list, lambda samples: tuple(zip(*samples, strict=True))])
def test_a_detection_loader_whose_batch_may_have_as_many_rows_as_channels(collate, rows):
    data = list(zip(images(range(rows)), targets(range(rows)), strict=True))
    found = chunks_of(lambda own: own, 1, loader=DataLoader(data, rows, collate_fn=collate))
    assert plain(found) == plain([collate([sample]) for sample in data])


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_a_few_rows_of_sequences_are_not_taken_for_images(rows):
    batch = tuple(torch.randn(rows, length, 6) for length in (5, 7))
    expected = [tuple(field[row : row + 1] for field in batch) for row in range(rows)]
    assert plain(chunks_of(batch, 1)) == plain(expected)


def test_lengths_settle_what_a_list_holds():
    batch = list(X)
    assert plain(chunks_of(batch, 4, lengths=[1] * 7)) == plain([batch[:4], batch[4:]])


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"x": X, "y": X[:6]}, r"batch\['y'\] has 6 rows, but batch\['x'\] has 7"),
        ({"x": X, "classes": ["cat", "dog"]}, r"batch\['classes'\] has 2 rows"),
        ({"in": Record({"a": X, "b": X.T})}, r"batch\['in'\]\['x'\]\['b'\] has 5 rows"),
        ((X, X[:6]), r"batch\[1\] has 6 rows"),
        ((X, X, X[:6]), r"batch\[2\] has 6 rows"),
        ((words(range(7)), words(range(6))), r"batch\[1\] has 6 rows"),
        (({"x": X}, {"x": X[:6]}), r"batch\[1\] has 6 rows"),
        ([X, X[:6]], "batch may have 2 rows"),
        ([{"x": X}, {"x": X[:6]}], "batch may have 2 rows"),
        ([X, X, X[:6]], "batch may have 3 rows"),
        ([X, X, X], "batch may have 3 or 7 rows"),
        ([torch.ones(3, 4, 4)] * 7, "batch may have 3 or 7 rows"),
        ((torch.ones(3, 4, 4),) * 7, "batch may have 3 or 7 rows"),
        ({"ids": [[1, 2, 3]] * 7}, r"batch\['ids'\] may have 3 or 7 rows"),
        ({"y": X[:5], "square": list(X[:5])}, r"batch\['square'\] may be 5 fields of 5 rows"),
        ({"x": X, "graph": SimpleNamespace(x=X)}, r"batch\['graph'\] is a SimpleNamespace"),
        ({"x": X, "photo": Photo()}, r"batch\['photo'\] is a Photo"),
        ({"x": nn.utils.rnn.pack_sequence(list(X))}, r"batch\['x'\] is a PackedSequence"),
        (torch.nested.as_nested_tensor(list(X), layout=torch.jagged), "batch is a NestedTensor"),
        ({"scale": torch.tensor(1.0)}, "nothing with rows"),
        ("text", "nothing with rows"),
    ],
)
def test_what_cannot_be_cut_is_named_with_the_way_out(batch, named):
    with pytest.raises(ValueError, match=named + r".*torch\.arange\(n\)"):
        chunks_of(batch, 2)


@pytest.mark.parametrize("kind", [list, torch.tensor, np.array])
def test_every_row_is_in_one_chunk_within_the_caps(kind):
    draw = random.Random(0)
    for _ in range(25):
        lengths = [draw.randint(1, 20) for _ in range(draw.randint(1, 15))]
        chunk_size, max_tokens = draw.choice([(3, None), (None, 40), (3, 25)])
        rows = torch.arange(len(lengths))
        chunks = chunks_of(rows, chunk_size, lengths=kind(lengths), max_tokens=max_tokens)
        assert torch.equal(torch.cat(chunks).sort().values, rows)
        grouped = sorted(sorted(lengths[row] for row in chunk) for chunk in chunks)
        assert [length for group in grouped for length in group] == sorted(lengths)
        for group in grouped:
            assert len(group) <= (chunk_size or 15)
            assert len(group) * max(group) <= (max_tokens or 60)


def test_chunk_size_is_that_of_the_latest_call():
    model = nn.Linear(5, 1)
    with block(model) as micro:
        first = micro.forward_in_chunks(model, X, lengths=LENGTHS, max_tokens=16)
        assert micro.chunk_size == 4
        second = micro.forward_in_chunks(model, X, 2)
        assert micro.chunk_size == 2
        micro.backward((first * second).mean(), 7)
        micro.step(sgd(model))


@pytest.mark.parametrize(
    ("rows", "per_sample", "chunk_size", "sizes"),
    [
        (6, None, 4, [4, 2]),
        (20, None, 8, [8, 8, 4]),
        (9, None, 4, [3, 3, 3]),
        (12, 3, 5, [3, 3, 3, 3]),
        (12, 3, 8, [6, 6]),
        (12, 6, 4, [4, 4, 4]),
    ],
)
def test_cuts_part_neither_groups_nor_a_samples_rows(rows, per_sample, chunk_size, sizes):
    batch = torch.arange(rows)
    loader = per_sample and DataLoader(batch.split(per_sample), rows, collate_fn=torch.cat)
    chunks = chunks_of((lambda own: own) if loader else batch, chunk_size, loader=loader)
    assert plain(chunks) == plain(list(batch.split(sizes)))


def detected(side, boxes):
    return torch.ones(3, side, 4), {"boxes": torch.ones(boxes, 3), "labels": torch.ones(boxes)}


def zipped(samples):
    return tuple(zip(*samples, strict=True))


def chats(rows):
    return {"messages": [[{"role": "system"}, {"role": "user"}] for _ in rows], "x": X[rows]}


@by_name(
    ("samples", "collate"),
    {
        "as many boxes as images": ([detected(5, 2), detected(6, 2)], zipped),
        "three images of one size": ([detected(5, boxes) for boxes in (1, 2, 4)], zipped),
        "as many messages as conversations": ([0, 1], chats),
        "two sequences of one length": ([X, X + 1], list),
    },
)
@pytest.mark.parametrize("chunk_size", [1, 8])
def test_the_loaders_count_outranks_sizes_that_happen_to_be_equal(samples, collate, chunk_size):
    whole, cut = (DataLoader(samples, size, collate_fn=collate) for size in (8, chunk_size))
    assert plain(chunks_of(lambda own: own, chunk_size, loader=whole)) == plain(list(cut))


def test_a_batch_with_time_first_is_not_cut():
    loader = DataLoader([X] * 4, 4, collate_fn=nn.utils.rnn.pad_sequence)
    with pytest.raises(ValueError, match="may be time"):
        chunks_of(lambda own: own, 2, loader=loader)
