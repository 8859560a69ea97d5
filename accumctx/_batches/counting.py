"""How many samples a batch holds, which is its weight where the loop gives none.

A count is an int, or else a phrase for the error message that says why there is no telling.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import MAX_DEPTH, SCALARS, are_alike, arrays_in, children, is_array

# A reading that is never right. Beside another, it keeps that one from winning unconfirmed.
_DOUBT = -1


def count_stacked(batch: Any) -> int | str:
    """The samples in a batch from torch's default collate function, which stacks all fields."""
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
    """The samples in any other batch, if its first dimensions and its lists allow just one count.

    `fetched` is how many samples the loader fetched. It settles a choice between readings but
    overrules none, as a collate function may drop, repeat or transpose samples. Without it, a
    batch whose fields are all time-first is miscounted.
    """
    size = _common_size(batch)
    if size is not None and (fetched is None or fetched == size):
        return size
    if isinstance(batch, Mapping) and not (isinstance(batch, dict) or is_array(batch)):
        return count_samples(dict(batch.items()), fetched)  # a lazy one is then read just once
    readings = _readings(batch, 0)
    if readings is None or (fetched is None and not arrays_in(batch)):
        return _count_without_arrays(batch) if fetched is None else fetched
    if fetched is None and len(readings) == 1:
        return readings.pop()
    if fetched is not None and fetched in readings:
        return fetched

    shapes = ", ".join(str(tuple(array.shape)) for array in arrays_in(batch)[:6])
    holds = f"it holds shapes {shapes}" if shapes else "it holds another number of items"
    if len(counts := sorted(readings - {_DOUBT})) > 1:
        holds += (
            f", which may be {' or '.join(map(str, counts))} samples, as a list's items may be "
            "the samples or the columns"
        )
    return holds if fetched is None else f"the loader fetched {fetched} samples, but {holds}"


def _count_without_arrays(batch: Any) -> int | str:
    """A graph batch weighs its graphs, a flat list its length, and a scalar 1."""
    parts = children(batch) if isinstance(batch, (list, tuple, dict)) else [batch]
    # torch_geometric joins its samples into one graph, whose tensors have a row for each node.
    graphs = {part.num_graphs for part in parts if hasattr(type(part), "num_graphs")}
    if len(graphs) == 1:
        return int(graphs.pop())
    is_collection = isinstance(batch, (list, range, set)) or type(batch) is tuple
    if is_collection and not graphs and _is_flat(batch):
        return len(batch)
    if _is_one_graph(batch) or all(map(_is_scalar, parts)):  # a record of scalars is one sample
        return 1
    return f"it is a {type(batch).__name__} with no tensor that has a row for each sample"


def _is_flat(items: Any) -> bool:
    """Whether each item is one sample. Lists among them may be columns, as in `[texts, labels]`."""
    if all(map(_is_scalar, items)) or all(map(_is_one_graph, items)):
        return True
    is_alike = isinstance(items, list) and are_alike(items)
    return is_alike and not (isinstance(items[0], (list, tuple)) or callable(items[0]))


def _is_scalar(node: Any) -> bool:
    return isinstance(node, SCALARS) or (is_array(node) and not len(node.shape))


def _is_one_graph(node: Any) -> bool:
    """As torch_geometric's Data is. DGL's graphs, which may be batches, have a method there."""
    return isinstance(getattr(type(node), "num_nodes", None), property)


def _common_size(batch: Any) -> int | None:
    """A short cut for the usual batch: one tensor, or a flat record of tensors that agree."""
    kind = type(batch)
    # [inputs, targets]; with three dimensions they might be two images
    is_pair = kind is list and len(batch) == 2 and getattr(batch[0], "ndim", 3) != 3
    fields = batch.values() if kind is dict else batch if kind is tuple or is_pair else [batch]
    try:
        sizes = {field.shape[0] if type(field) is Tensor else None for field in fields}
    except (IndexError, RuntimeError):  # a scalar, or a nested tensor
        return None
    return sizes.pop() if len(sizes) == 1 else None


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


def _look_like_samples(arrays: list[Any]) -> bool:
    """Whether a shared first dimension may be channels or bands rather than the batch."""
    shape = arrays[0].shape
    images = len(shape) >= 3 and shape[0] <= 4 and (len(shape) == 3 or len(arrays) > 2)
    ragged = len(arrays) > 2 and len({tuple(array.shape) for array in arrays}) > 1
    return images or ragged
