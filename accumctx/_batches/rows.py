"""Where a batch keeps its rows, so that it can be cut along them."""

import enum
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from . import SCALARS, are_alike, arrays_in, fields_of, is_array

_FOR_EVERY_CHUNK = (*SCALARS, enum.Enum, torch.dtype, torch.device)
_FEW = 3  # so few items are more likely fields, as in `(anchors, positives, negatives)`
WAY_OUT = "Pass torch.arange(n) as the batch, and pick those rows inside the function."


class Layout(NamedTuple):
    """One reading of a batch, or of a part of it."""

    # The fields that have rows, by key. None: the thing itself is indexed by row.
    fields: dict[Any, "Layout"] | None = None
    is_doubtful: bool = False  # it holds only if nothing else does
    ambiguous_at: str | None = None  # the name of a list that reads both ways with these rows


def find_rows(batch: Any, hints: list[int], lists_are_fields: bool) -> tuple[int, Layout]:
    """The number of rows in a batch, and which of its parts have them.

    A list may be a record of fields, or have an item for each row. All parts must agree on the
    rows. Torch's default collate makes only records (`lists_are_fields`), a short outer tuple is
    one, and images of different sizes are rows. The `hints`, such as the number of `lengths`,
    choose between the readings that are left. Anything else raises.
    """
    readings = _readings(batch, "batch", lists_are_fields)
    if readings is None:
        raise ValueError(f"The batch has nothing with rows, so it cannot be cut. {WAY_OUT}")
    hinted = [rows for rows in hints if rows in readings][:1]
    choices = hinted or [rows for rows, layout in readings.items() if not layout.is_doubtful]
    if len(choices) != 1:
        seen = " or ".join(map(str, sorted(readings)))
        raise ValueError(
            f"{_list_in_doubt([*readings.values()], 'batch')} may have {seen} rows: it may hold "
            f"fields, or an item for each row. Cutting it wrongly would mix up samples. {WAY_OUT}"
        )
    rows, layout = choices[0], readings[choices[0]]
    if layout.ambiguous_at is not None:
        raise ValueError(
            f"{layout.ambiguous_at} may be {rows} fields of {rows} rows each, or an item for each "
            f"row. Cutting it wrongly would mix up samples. {WAY_OUT}"
        )
    return rows, layout


def _list_in_doubt(layouts: list[Layout], name: str) -> str:
    """The name of the first part that one of the readings indexes by row."""
    records = [layout.fields for layout in layouts if layout.fields is not None]
    if len(records) < len(layouts):
        return name
    key = next(iter(records[0]))
    return _list_in_doubt([record[key] for record in records], f"{name}[{key!r}]")


def _readings(node: Any, name: str, lists_are_fields: bool) -> dict[int, Layout] | None:
    """A layout for each number of rows that `node` may have; None if it has no rows."""
    if isinstance(node, _FOR_EVERY_CHUNK) or (is_array(node) and not len(node.shape)):
        return None
    is_plain = isinstance(node, torch.Tensor) or (
        is_array(node) and hasattr(node, "__array_interface__")
    )
    if isinstance(node, range) or (is_plain and not getattr(node, "is_nested", False)):
        return {len(node): Layout()}
    fields = None if isinstance(node, PackedSequence) else fields_of(node)
    if fields is None:
        raise ValueError(f"{name} is a {type(node).__name__}, which cannot be cut. {WAY_OUT}")
    is_list = type(node) in (list, tuple) and bool(node)
    if is_list and all(fields_of(item) is None for item in node) and not arrays_in(node):
        return {len(node): Layout()}  # strings, numbers, paths or PIL's images
    may_list_rows = is_list and _may_list_rows(node, name, lists_are_fields)
    try:
        as_fields = _as_fields(fields, name, lists_are_fields)
    except ValueError:
        if not may_list_rows:
            raise
        # `[inputs, targets]` of different lengths looks just like two rows.
        is_short = name == "batch" and len(node) <= _FEW and bool(arrays_in(node))
        return {len(node): Layout(is_doubtful=is_short and not _are_ragged_images(node))}
    if as_fields is None:  # such as a list of dicts of strings
        return {len(node): Layout()} if is_list else None
    return _either(node, name, as_fields) if may_list_rows else as_fields


def _may_list_rows(items: Any, name: str, lists_are_fields: bool) -> bool:
    if not are_alike(list(items)):
        return False
    first = items[0]
    if lists_are_fields and (arrays_in(items) or _is_column_of_strings(first)):
        return False
    if name == "batch" and type(items) is tuple:
        # `images, targets = zip(*samples)` makes tuples of rows.
        return len(items) > _FEW and (_is_image(first) or not is_array(first))
    return True


def _is_column_of_strings(item: Any) -> bool:
    """torch's default collate lists strings, where it stacks everything else."""
    return isinstance(item, (list, tuple)) and all(isinstance(each, (str, bytes)) for each in item)


def _as_fields(
    fields: dict[Any, Any], name: str, lists_are_fields: bool
) -> dict[int, Layout] | None:
    found = {key: _readings(v, f"{name}[{key!r}]", lists_are_fields) for key, v in fields.items()}
    with_rows = {key: readings for key, readings in found.items() if readings is not None}
    if not with_rows:
        return None
    first = next(iter(with_rows))
    agreed = set(with_rows[first])
    for key, readings in with_rows.items():
        if agreed.isdisjoint(readings):
            raise ValueError(
                f"{name}[{key!r}] has {' or '.join(map(str, readings))} rows, but "
                f"{name}[{first!r}] has {' or '.join(map(str, agreed))}, so they cannot be cut "
                f"together. {WAY_OUT}"
            )
        agreed &= set(readings)
    return {rows: _record({k: each[rows] for k, each in with_rows.items()}) for rows in agreed}


def _record(fields: dict[Any, Layout]) -> Layout:
    """One field that is sure of the rows settles them for the rest."""
    ambiguous = (layout.ambiguous_at for layout in fields.values() if layout.ambiguous_at)
    return Layout(fields, all(each.is_doubtful for each in fields.values()), next(ambiguous, None))


def _either(node: Any, name: str, as_fields: dict[int, Layout]) -> dict[int, Layout]:
    """The readings of a list whose items are alike, and agree on their own first dimension."""
    rows, first = len(node), node[0]
    if _are_ragged_images(node):  # what they agree on is their channels
        doubted = {n: layout._replace(is_doubtful=True) for n, layout in as_fields.items()}
        return doubted | {rows: Layout()}
    # A short list of tensors is the usual `[inputs, targets]`, unless they are shaped as images.
    is_record = name == "batch" and rows == 2 and is_array(first) and not _is_image(first)
    if rows not in as_fields:
        return as_fields | {rows: Layout(is_doubtful=is_record)}
    if is_record or rows == 1:  # a single row is never cut
        return as_fields
    if name != "batch" and (_is_image(first) or not is_array(first)):  # targets, or conversations
        return {rows: Layout()}
    return as_fields | {rows: Layout(ambiguous_at=name)}


def _is_image(item: Any) -> bool:
    return is_array(item) and len(item.shape) == 3 and item.shape[0] <= 4


def _are_ragged_images(items: Any) -> bool:
    return all(map(_is_image, items)) and len({tuple(item.shape) for item in items}) > 1
