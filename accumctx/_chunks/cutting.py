"""Choosing which rows make each chunk, and taking them out of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batches import fields_of, rebuilt
from .._batches.rows import Layout, find_rows
from .._errors import integer
from .._sampler import packing
from .._sampler.packing import as_lengths

Rows = list[int]


class Caps(NamedTuple):
    """The arguments that limit a chunk, as they were given."""

    chunk_size: Any
    lengths: Any
    max_tokens: Any


class Cutter:
    """One batch, and the caps within which it is to be cut."""

    def __init__(self, batch: Any, caps: Caps, *, samples: object, lists_are_fields: bool) -> None:
        self.batch, (chunk_size, lengths, max_tokens) = batch, caps
        if chunk_size is None and max_tokens is None:
            raise ValueError("Chunks need a cap: pass chunk_size=, or lengths= and max_tokens=.")
        self._max_tokens = None if max_tokens is None else integer("max_tokens", max_tokens)
        if lengths is None and max_tokens is not None:
            raise ValueError(f"max_tokens={max_tokens} needs each row's length: pass lengths=.")
        hints = [len(lengths)] if hasattr(lengths, "__len__") else []
        hints += [samples] if type(samples) is int else []  # the loader's count of its own batch
        self.rows, self._layout = find_rows(batch, hints, lists_are_fields)
        if isinstance(lengths, Tensor):
            lengths = lengths.cpu()
        self._lengths = (
            None if lengths is None else as_lengths(lengths, self.rows, self._max_tokens)
        )
        self._contents: Any = None

    def plan(self, chunk_size: int | None) -> list[Rows]:
        """Each chunk's rows. With lengths, the costliest chunk comes first."""
        everything = list(range(self.rows))
        if self.rows <= 1:
            return [everything]
        (chunks,) = packing.deal(everything, 1, chunk_size, self._lengths, self._max_tokens)
        return chunks if len(chunks) > 1 else [everything]

    def take(self, rows: Rows) -> Any:
        """A batch of the same structure and types, with these rows."""
        if len(rows) == self.rows:
            return self.batch
        if self._contents is None:
            # The loop may pop or replace a field before a chunk is taken again, in the backward.
            self._contents = _with_own_containers(self.batch, self._layout)
        is_run = rows == list(range(rows[0], rows[0] + len(rows)))
        return _take(self._contents, self._layout, slice(rows[0], rows[-1] + 1) if is_run else rows)


def _with_own_containers(node: Any, layout: Layout) -> Any:
    if layout.fields is None:
        return list(node) if isinstance(node, list) else node
    fields = fields_of(node) or {}
    copies = {key: _with_own_containers(fields[key], part) for key, part in layout.fields.items()}
    return rebuilt(node, fields | copies)


def _take(node: Any, layout: Layout, rows: Rows | slice) -> Any:
    if layout.fields is not None:
        fields = fields_of(node) or {}
        cut = {key: _take(fields[key], part, rows) for key, part in layout.fields.items()}
        return rebuilt(node, fields | cut)
    if isinstance(node, Tensor) and (isinstance(rows, list) or node.layout is not torch.strided):
        return select(node, rows if isinstance(rows, list) else [*range(rows.start, rows.stop)])
    if isinstance(rows, list) and isinstance(node, (list, tuple, range)):
        items = [node[row] for row in rows]
        return tuple(items) if isinstance(node, tuple) else items
    return node[rows]


def select(tensor: Tensor, rows: Rows) -> Tensor:
    """`tensor[rows]`, which would wait for a device as it copied the indices there."""
    indices = torch.tensor(rows, dtype=torch.int64, device="cpu")
    return tensor.index_select(0, indices.to(tensor.device, non_blocking=True))
