"""The batches that users really have: each is counted rightly, or asks for a weight."""

import collections
import dataclasses
import pathlib
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from accumctx import AccumulationError, accumulate, wrap
from tests.support.tables import by_name

Pair = collections.namedtuple("Pair", "x y")
X, Y = torch.zeros(5, 7), torch.zeros(5, dtype=torch.long)
IMAGES = [torch.zeros(3, 8 + n, 8) for n in range(5)]
TARGETS = [{"boxes": torch.zeros(n + 1, 4)} for n in range(5)]


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    note: str = "train"


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


def counts(batches, weight=None, steps=1):
    model, loader, found = torch.nn.Linear(1, 1), wrap(batches, steps), []
    for _ in loader:
        with accumulate(model, loader) as micro:
            micro.backward(model.bias.sum(), weight)
        found.append(micro.window_weight)
    return found


@by_name(
    "batch",
    {
        "tensor": X,
        "tuple": (X, Y),
        "list": [X, Y],
        "two widths": [X, X[:, :1]],
        "three alike": [X, X, X],
        "namedtuple": Pair(X, Y),
        "dict with scalars": {"x": X, "y": Y, "epoch": 3, "rate": torch.tensor(0.5), "none": None},
        "UserDict": collections.UserDict(input_ids=X, attention_mask=X),
        "nested dict": {"inputs": {"x": X}, "y": Y},
        "dataclass": Record(X),
        "slotted dataclass": Slotted(X),
        "array": X.numpy(),
        "arrays and a scalar": (X.numpy(), Y.numpy(), np.float32(1)),
        "images and labels": (IMAGES, Y),
        "detection tuple": (IMAGES, TARGETS),
        "detection list": [IMAGES, TARGETS],
        "detection of tuples": (tuple(IMAGES), tuple(TARGETS)),
        "texts and a tensor": (list("abcde"), X),
        "dict with texts": {"text": list("abcde"), "y": Y, "split": "train"},
        "two views and labels": ([X, X], Y),
        "packed sequence": pack_sequence([torch.zeros(n) for n in (9, 4, 3, 2, 1)]),
        "sparse": X.to_sparse(),
        "indices": [4, 0, 2, 1, 3],
        "tuple of indices": (4, 0, 2, 1, 3),
        "range": range(5),
        "set": set(range(5)),
        "texts": list("abcde"),
        "texts and None": [*"abcd", None],
        "paths": tuple(map(pathlib.Path, "abcde")),
        "scalar tensors": list(Y),
        "records": [{"text": text, "tokens": [1, 2]} for text in "abcde"],
        "objects": [types.SimpleNamespace(text=text) for text in "abcde"],
    },
)
def test_five_samples(batch):
    assert counts([batch]) == counts(iter([batch, batch]))[:1] == [5]


@pytest.mark.parametrize("batch", [3, "text", None, pathlib.Path("a"), {"n": 4}, torch.tensor(2.0)])
def test_a_scalar_weighs_one(batch):
    assert counts([batch]) == [1]


@by_name(
    "batch",
    {
        "sequence first and labels": (X.T, Y),
        "sizes differ": [X.T, X],
        "class weights": {"x": X, "class_weights": torch.zeros(3)},
        "five images": IMAGES,
        "two images": IMAGES[:2],
        "spectrograms": [torch.zeros(80, n) for n in (7, 8, 9)],
        "views": {"views": [X, X]},
        "too few texts": (list("abc"), X),
        "slice": slice(0, 5),
        "columns, or one sample's tokens": {"ids": [1, 2, 3, 4, 5]},
        "tuple of columns": (list("abcde"), [0] * 5),
        "list of columns": [list("abcde"), [0] * 5],
        "a dict for each column": [{"x": X}, {"y": Y}],
        "object of lists": types.SimpleNamespace(texts=list("abcde")),
    },
)
def test_an_ambiguous_batch_asks_for_a_weight(batch):
    with pytest.raises(AccumulationError, match=r"cannot be counted.*weight=n"):
        counts([batch] * 2, steps=2)
    assert counts([batch] * 2, weight=np.int64(5), steps=2) == [5, 10]
    assert counts([batch]) == [1]  # alone in its window, it needs no count


@by_name(
    ("samples", "collate_fn"),
    {
        "images": (IMAGES, list),
        "detection": (
            list(zip(IMAGES, TARGETS, strict=True)),
            lambda samples: tuple(zip(*samples, strict=True)),
        ),
        "pairs": (list(zip(IMAGES, Y, strict=True)), list),
        "texts": (list("abcde"), None),
        "texts in a list": (list("abcde"), list),
        "texts and scores": ([(text, 1.0) for text in "abcde"], None),
        "nested views": ([[x, [x, x]] for x in torch.zeros(5, 3, 4, 4)], None),
        "token lists": ([{"tokens": [1, 2, 3, 4]}] * 5, None),
    },
)
def test_a_map_style_loader_knows_its_count(samples, collate_fn):
    assert counts(DataLoader(samples, 3, collate_fn=collate_fn)) == [3, 2]
    indices = [[0], [1, 2, 3, 4]]
    assert counts(DataLoader(samples, batch_sampler=indices, collate_fn=collate_fn)) == [1, 4]


@by_name(
    "options",
    {"batch_size": {"batch_size": 3}, "batch_sampler": {"batch_sampler": [[0, 1, 2], [3, 4]]}},
)
@by_name(
    "collate_fn",
    {"sequence first": pad_sequence, "filtered": lambda samples: torch.stack(samples[1:])},
)
def test_sequence_first_or_filtered_batches_are_never_miscounted(collate_fn, options):
    with pytest.raises(AccumulationError, match=r"fetched 3 samples.*weight=n"):
        counts(DataLoader(list(X), collate_fn=collate_fn, **options), steps=2)


def test_the_count_is_taken_before_the_loop_edits_the_batch():
    model, loader = torch.nn.Linear(1, 1), wrap([{"x": X}])
    for batch in loader:
        batch["x"] = batch["x"].flatten()
        with accumulate(model, loader) as micro:
            micro.backward(model.bias.sum())
    assert micro.window_weight == 5


def test_batches_come_out_untouched():
    batches = [object(), {"x": X}, None]
    assert all(got is given for got, given in zip(wrap(batches, 2), batches, strict=True))
