"""How many samples a batch holds, which is its weight where the loop gives none.

A count is an int, or else a phrase for the error message that says why there is no telling.
A batch that shows no samples at all is `Uncounted`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, default_collate
from typing_extensions import Self

from .._batches import MAX_DEPTH, PLAIN, SCALARS, arrays_in, as_dict, children, is_array, opened

# A reading that is never right. Beside another, it keeps that one from winning unconfirmed.
_DOUBT = -1

Sizes = dict[str, Any]  # measures of one batch, each under a name that other batches share


class Uncounted(int):
    """The weight of a batch whose samples cannot be told, as in a list of file names.

    It is the same for all such batches, which is right if they are of one size. So the loop goes
    on, and a guard compares their `sizes`.
    """

    sizes: Sizes

    def __new__(cls, weight: int, sizes: Sizes | None = None) -> Self:
        self = super().__new__(cls, weight)
        self.sizes = sizes or {}
        return self


def stacks_samples(loader: Any) -> bool:
    """Question: Is every field of this loader's batches stacked along its first dimension?

    Evidence: It is a DataLoader with torch's default collate function. A subclass with its own
    `__iter__` may reshape the batches, so it counts only if it has a `state_dict`, as torchdata's
    StatefulDataLoader has.

    If wrong: A wrong yes takes some other dimension for the count, and micro-batches are
    misweighted in silence. A wrong no leaves the count to `count_samples`.
    """
    if not (isinstance(loader, DataLoader) and loader.collate_fn is default_collate):
        return False
    return type(loader).__iter__ is DataLoader.__iter__ or hasattr(loader, "state_dict")


def cuts_equal_batches(batch_sampler: Any) -> bool:
    """Question: Does every batch of this sampler but the last have `batch_size` indices?

    Evidence: It is a BatchSampler, and its class has that very name. torchdata's subclass keeps
    the name and the sizes, whereas one that groups or packs samples is named for what it does.

    If wrong: `count_samples` is told a wrong number of fetched samples, or none. It then mostly
    asks for `weight=`, but misweights a batch that has no arrays to contradict the number.
    """
    named_so = type(batch_sampler).__name__ == "BatchSampler"
    return named_so and isinstance(batch_sampler, BatchSampler)


def count_stacked(batch: Any) -> int | str:
    """Question: How many samples are in this batch from torch's default collate function?

    Evidence: The length of its first field, since that function stacks every field alike.

    If wrong: The micro-batch is misweighted in silence. That takes a wrong `stacks_samples`.
    """
    node = batch
    while not isinstance(node, Tensor):
        fields = node if type(node) is list else children(node)
        if not fields:
            return count_samples(batch)
        if isinstance(fields[0], (str, bytes)):  # strings are listed rather than stacked
            return len(fields)
        node = fields[0]
    return node.shape[0]


def count_samples(batch: Any, fetched: int | None = None) -> int | str:
    """Question: How many samples are in this batch, of which nothing is known?

    Evidence: The first dimensions of its arrays and the lengths of its lists, if they allow just
    one reading. `fetched` is how many samples the loader fetched. It settles a choice between
    readings but overrules none, as a collate function may drop, repeat or transpose samples.

    If wrong: Micro-batches of different sizes are misweighted in silence, as when all fields are
    time-first and `fetched` is unknown. `weight=` replaces this guess.
    """
    if type(batch) not in PLAIN and isinstance(batch, Mapping) and not is_array(batch):
        batch = as_dict(batch)  # a lazy one is read just once
    size = _common_size(batch)
    if size is not None and (fetched is None or fetched == size):
        return size
    readings = _readings(batch, 0)
    if readings is None or (fetched is None and not arrays_in(batch)):
        return _count_unseen(batch) if fetched is None else fetched
    if fetched is None and _lists_columns(batch):
        rows = _readings(tuple(batch), 0) or set()
        return rows.pop() if len(rows) == 1 else Uncounted(len(batch), _first_dimensions(batch))
    if fetched is None and len(readings) == 1:
        return readings.pop()
    if fetched is not None and fetched in readings:
        return fetched
    return _why_uncountable(batch, fetched, readings)


def count_pinned(batch: Any, loader: Any) -> int | None:
    """Question: Is this list, which cannot be counted, a tuple of fields that was pinned?

    Evidence: The loader has `pin_memory=True`, which on older torch turns tuples into lists. A
    list of samples would have `batch_size` items, and this one has not. Its fields agree on a
    count that `batch_size` allows.

    If wrong: A short list of samples is weighed by their first dimension. The first such list of
    full length still asks for `weight=`.
    """
    if not (isinstance(loader, DataLoader) and loader.pin_memory and type(batch) is list):
        return None
    if loader.batch_size is None or loader.batch_size == len(batch):
        return None
    count = count_samples(tuple(batch))
    return count if type(count) is int and count <= loader.batch_size else None


def _why_uncountable(batch: Any, fetched: int | None, readings: set[int]) -> str:
    shapes = ", ".join(str(tuple(array.shape)) for array in arrays_in(batch)[:6])
    holds = f"it holds shapes {shapes}" if shapes else "it holds another number of items"
    if len(counts := sorted(readings - {_DOUBT})) > 1:
        holds += (
            f", which may be {' or '.join(map(str, counts))} samples, as a list's items may be "
            "the samples or the columns"
        )
    return holds if fetched is None else f"the loader fetched {fetched} samples, but {holds}"


def _lists_columns(batch: Any) -> bool:
    """Whether it is like `[{"image": x}, {"label": y}]`. Samples would have keys in common."""
    if not (isinstance(batch, list) and all(isinstance(item, Mapping) for item in batch)):
        return False
    keys = [key for item in batch for key in item]
    return len(batch) > 1 and len(keys) == len(set(keys))


def _count_unseen(batch: Any) -> int:
    """Count a batch in which a first look finds no array with a batch dimension.

    Only now are callable objects opened: beside arrays, one is more likely a transform than data.
    """
    if isinstance(batch, SCALARS):
        return 1
    parts = children(batch) if isinstance(batch, (list, tuple, dict)) else [batch]
    # torch_geometric joins its samples into one graph, whose tensors have a row for each node.
    graphs = [part for part in parts if hasattr(type(part), "num_nodes")]
    counts = {part.num_graphs if hasattr(type(part), "num_graphs") else None for part in graphs}
    if len(counts) == 1 and isinstance(count := counts.pop(), int):
        return count
    plain = opened(batch)
    if not any(array.shape for array in arrays_in(plain)):
        return Uncounted(1, _lengths(batch))
    readings = _readings(plain, 0) or set()
    if len(readings) == 1 and not graphs:
        return readings.pop()
    if graphs and isinstance(batch, list) and len(graphs) == len(batch):  # each is one sample
        return Uncounted(1, {"graphs": len(batch)})
    return Uncounted(1, _lengths(batch) | _first_dimensions(plain))


def _first_dimensions(batch: Any) -> Sizes:
    arrays = [array for array in arrays_in(batch) if len(array.shape)]
    return {f"array {place}": array.shape[0] for place, array in enumerate(arrays)}


def _lengths(node: Any, depth: int = 0) -> Sizes:
    """The lengths that may be the number of samples, in a batch that holds no array."""
    if isinstance(node, SCALARS) or is_array(node) or depth >= MAX_DEPTH:
        return {}
    if isinstance(node, slice):
        with suppress(TypeError):  # it has no end, or is not made of integers
            return {"items": len(range(node.start or 0, node.stop, node.step or 1))}
        return {}
    sizes: Sizes = {}
    if isinstance(node, Sized) and not isinstance(node, Mapping):
        with suppress(TypeError, NotImplementedError):  # how lazy collections decline
            sizes["items"] = len(node)
        if depth == 0 and isinstance(node, list):
            # `[texts, labels]` is two columns, unless some batch shows that its items are ragged.
            rows = {len(item) if isinstance(item, (list, tuple)) else None for item in node}
            if len(rows) == 1 and None not in rows:
                sizes["rows"] = rows.pop()
        if depth > 0 or not isinstance(node, tuple):
            return sizes
    for place, field in enumerate(children(node)):
        sizes |= {f"{place} {name}": size for name, size in _lengths(field, depth + 1).items()}
    return sizes


def _common_size(batch: Any) -> int | None:
    """A short cut for the usual batch: one tensor, or a flat record of tensors that agree."""
    kind = type(batch)
    if kind is dict:
        fields = batch.values()
    elif kind is tuple:
        fields = batch
    elif kind is list and len(batch) == 2 and getattr(batch[0], "ndim", 3) != 3:
        fields = batch  # [inputs, targets]; with three dimensions they might be two images
    else:
        fields = (batch,)
    size = None
    for field in fields:
        if type(field) is not Tensor or field.is_nested or not (shape := field.shape):
            return None
        if size is None:
            size = shape[0]
        elif size != shape[0]:
            return None
    return size


def _readings(node: Any, depth: int) -> set[int] | None:
    """The sample counts that `node` is consistent with; None if it says nothing."""
    if isinstance(node, Tensor):
        return {node.size(0)} if node.dim() else None
    if is_array(node):
        return {node.shape[0]} if node.shape else None
    if isinstance(node, PackedSequence):
        return {int(node.batch_sizes[0])}
    items = children(node) if depth < MAX_DEPTH else []

    # Read as the fields of a record, the items must agree on the count.
    as_fields: set[int] | None = None
    for item in items:
        found = None if isinstance(item, SCALARS) else _readings(item, depth + 1)
        if found is not None:
            as_fields = found if as_fields is None else as_fields & found

    # The items may instead be the samples: `collate_fn=list` gives a list of them, and
    # `collate_fn=lambda samples: tuple(zip(*samples))` gives tuples of them inside the batch.
    may_list_samples = isinstance(node, list) or (depth > 0 and type(node) is tuple)
    if not (may_list_samples and items and are_alike(items)):
        return as_fields
    if depth == 0 and is_array(items[0]) and items[0].shape:
        # The batch is a list of like arrays: [inputs, targets, masks], or [image, image, image].
        if as_fields and not _look_like_samples(items):
            return as_fields
        return {len(items), _DOUBT} | (as_fields or set())
    return {len(items)} | (as_fields or set())


def are_alike(items: list[Any]) -> bool:
    """Whether `items` are of one kind, as samples are and fields need not be."""
    first = items[0]
    if is_array(first):
        kind = len(first.shape), getattr(first, "dtype", None)
        return all(
            is_array(item) and (len(item.shape), getattr(item, "dtype", None)) == kind
            for item in items
        )
    if isinstance(first, (list, tuple)) and first and is_array(first[0]):
        # [images, targets] is two fields, though both are lists.
        return all(type(item) is type(first) and item and is_array(item[0]) for item in items)
    return all(type(item) is type(first) for item in items)


def _look_like_samples(arrays: list[Any]) -> bool:
    """Whether a shared first dimension may be channels or bands rather than the batch."""
    shape = arrays[0].shape
    images = len(shape) >= 3 and shape[0] <= 4 and (len(shape) == 3 or len(arrays) > 2)
    ragged = len(arrays) > 2 and len({tuple(array.shape) for array in arrays}) > 1
    return images or ragged
