"""Cutting a batch: off from the graph that made it, and along its rows into chunks."""

import math
from typing import Any

import torch
from torch import Tensor

from .._batches import arrays_in, fields_of, rebuilt, with_own_containers
from .._batches.rows import WAY_OUT, Layout, find_rows
from .._errors import integer
from .._graph import HAS_ROWS
from .._passes import Pass
from .._sampler import packing

Rows = list[int]


class Cutter:
    """Where one batch has its rows, and the caps within which it is to be cut."""

    def __init__(
        self, batch: Any, chunk_size: Any, lengths: Any, max_tokens: Any, pass_: Pass
    ) -> None:
        self.batch, feed, samples = batch, pass_.feed, pass_.turn and pass_.turn.samples
        self.is_auto = isinstance(chunk_size, str)
        if self.is_auto and chunk_size != "auto":
            raise ValueError(f'chunk_size must be an integer, or "auto", got {chunk_size!r}.')
        is_a_number = chunk_size is not None and not self.is_auto
        self.size = integer("chunk_size", chunk_size) if is_a_number else None
        if chunk_size is None and max_tokens is None:
            raise ValueError("Chunks need a cap: pass chunk_size=, or lengths= and max_tokens=.")
        self._max_tokens = None if max_tokens is None else integer("max_tokens", max_tokens)
        if lengths is None and max_tokens is not None:
            raise ValueError(f"max_tokens={max_tokens} needs each row's length: pass lengths=.")

        # The loop may have unpacked the loader's batch, or moved it to a device.
        is_loaders = batch is feed.batch or _first_shape(batch) == _first_shape(feed.batch) != []
        self._fetched = feed.samples_fetched() if is_loaders else None
        hints = [len(lengths)] if hasattr(lengths, "__len__") else []
        hints += [n for n in (self._fetched, samples) if type(n) is int and batch is feed.batch]
        self._layout: Layout | str  # or why it cannot be cut, which matters only if it has to be
        try:
            self.rows, self._layout = find_rows(batch, hints, feed.stacks_samples())
        except ValueError as error:
            if not hints:
                raise
            self.rows, self._layout = hints[0], str(error)
        if (n := self._fetched) and self.rows % n:
            if {array.shape[1] for array in arrays_in(batch) if len(array.shape) > 1} == {n}:
                self._layout = (
                    f"The batch's {n} samples are in its second dimension, and the first may be "
                    f"time, so it cannot be cut. Use batch_first=True. {WAY_OUT}"
                )
        if lengths is not None:
            lengths = lengths.cpu() if isinstance(lengths, Tensor) else lengths
            lengths = packing.as_lengths(lengths, self.rows, self._max_tokens)
        self.lengths = lengths

    def plan(self, chunk_size: int | None) -> list[Rows]:
        """Each chunk's rows. With lengths, the costliest chunk comes first."""
        everything = list(range(self.rows))
        if self.rows <= 1:
            return [everything]
        if self.lengths is not None or chunk_size is None:
            (chunks,) = packing.deal(everything, 1, chunk_size, self.lengths, self._max_tokens)
        else:
            group = self._rows_kept_together(chunk_size)
            (runs,) = packing.deal(everything[::group], 1, chunk_size // group, None, None)
            chunks = [everything[starts[0] : starts[-1] + group] for starts in runs]
        if len(chunks) > 1 and isinstance(self._layout, str):
            raise ValueError(self._layout)
        return chunks if len(chunks) > 1 else [everything]

    def _rows_kept_together(self, chunk_size: int) -> int:
        """Rows may come in pairs or groups, which evening out the chunks must not part."""
        group, samples = math.gcd(self.rows, chunk_size), self._fetched
        if not samples or self.rows % samples:
            return group
        per_sample = self.rows // samples
        return next(n for n in (math.lcm(group, per_sample), per_sample, group) if n <= chunk_size)

    def take(self, batch: Any, rows: Rows) -> Any:
        """These rows of the batch, in new containers of the same types."""
        if len(rows) == self.rows or isinstance(self._layout, str):
            return with_own_containers(batch)
        is_run = rows == list(range(rows[0], rows[0] + len(rows)))
        return _take(batch, self._layout, slice(rows[0], rows[-1] + 1) if is_run else rows)


def _first_shape(batch: Any) -> list[Any]:
    return [tuple(array.shape) for array in arrays_in(batch)[:1]]


def _take(node: Any, layout: Layout, rows: Rows | slice) -> Any:
    if layout.fields is not None:
        fields = fields_of(node) or {}
        cut = {key: _take(fields[key], part, rows) for key, part in layout.fields.items()}
        return rebuilt(node, fields | cut)
    if isinstance(node, Tensor) and (isinstance(rows, list) or node.layout is not torch.strided):
        return select(node, rows if isinstance(rows, list) else [*range(rows.start, rows.stop)])
    if isinstance(rows, list) and isinstance(node, (list, tuple, range)):
        items = [node[row] for row in rows]
        return with_own_containers(tuple(items) if isinstance(node, tuple) else items)
    return with_own_containers(node[rows])


def select(tensor: Tensor, rows: Rows) -> Tensor:
    """`tensor[rows]`, which would wait for a device as it copied the indices there."""
    indices = torch.tensor(rows, dtype=torch.int64, device="cpu")
    # Before torch 2.13, MPS reads the source of such a copy after it has been freed.
    return tensor.index_select(0, indices.to(tensor.device, non_blocking=not tensor.is_mps))


class Trunk:
    """The graph behind a batch of hidden states. One backward through it serves all chunks."""

    def __init__(self, batch: Any) -> None:
        tensors = [each for each in arrays_in(batch) if getattr(each, "requires_grad", False)]
        self.leaves = {tensor: tensor.detach().requires_grad_() for tensor in tensors}
        for leaf in self.leaves.values():
            if leaf.dim():  # a scalar is the same for each chunk, so any weight is right for it
                setattr(leaf, HAS_ROWS, True)
        self.batch = batch  # with the leaves, at which each chunk's backward stops
        if tensors:
            self.batch = with_own_containers(batch, lambda t: self.leaves.get(t, t))

    def with_leaves(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The `inputs=` for a chunk's backward."""
        return (*inputs, *self.leaves.values()) if inputs else ()

    def as_loss(self) -> Tensor | None:
        """A scalar whose backward hands on what the leaves have by then, if they have anything."""
        reached = {tensor: leaf for tensor, leaf in self.leaves.items() if leaf.grad is not None}
        return _HandOn.apply([*reached.values()], *reached) if reached else None  # type: ignore[no-untyped-call]

    def drop_grads(self) -> None:
        for leaf in self.leaves.values():
            leaf.grad = None


class _HandOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaves: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.leaves = leaves
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        grads = [leaf.grad for leaf in ctx.leaves]
        for leaf in ctx.leaves:
            leaf.grad = None
        return None, *grads
