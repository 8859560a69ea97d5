"""What kind of thing a user's loader is, and what it draws its order from."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from types import CellType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from .. import _randomness

RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MAX_NESTED_SAMPLERS = 4  # the limit also ends reference cycles
_MAX_HOPS = 6  # from an iterator to the sampler behind it
_MAX_ZIPPED = 16  # a longer tuple holds data, not iterators
_OF_A_PASS = ("_stop_iteration", "end_of_dataloader", "remainder", "_state_dict")
_PASS_COUNTERS = ("iteration", "_num_iter_calls")  # Accelerate's and Fabric's


def stood_in_for(loader: Any) -> DataLoader[Any] | None:
    """The DataLoader whose batches this loader hands on, if it is a stand-in for one.

    A stand-in claims that one's class as its own, as Accelerate's prepared loaders do, or has a
    copy of its fields, as Fabric's have. A wrapper that merely holds one may regroup its batches.
    """
    if issubclass(type(loader), DataLoader):
        return None
    fields = getattr(loader, "__dict__", {})
    for held in fields.values():
        if isinstance(held, DataLoader):
            copied = {"dataset", "sampler", "batch_sampler", "_dataset_kind"} <= fields.keys()
            if copied or loader.__class__ is held.__class__:
                return held
    return None


def innermost(loader: Any) -> Any:
    """The loader itself or, through any stand-ins, the DataLoader that does the loading."""
    held = stood_in_for(loader)
    return loader if held is None else innermost(held)


def with_held(loader: Any) -> list[Any]:
    """The loader, and the DataLoaders that it keeps in attributes, as a prefetcher does."""
    attributes = getattr(loader, "__dict__", {}).values()
    return [loader, *(value for value in attributes if isinstance(value, DataLoader))]


def is_map_style(loader: Any) -> bool:
    """Whether it is a DataLoader, or a stand-in, whose batches its samplers name."""
    loader = innermost(loader)
    if not (isinstance(loader, DataLoader) and hasattr(loader, "in_order")):
        return False  # a subclass need not have called DataLoader.__init__
    return not isinstance(loader.dataset, IterableDataset)


def is_sequence(loader: Any) -> bool:
    """Whether it is a fixed number of ready-made batches, as a list or a dataset of them is."""
    if isinstance(loader, (Sequence, Tensor)) or hasattr(loader, "__array_interface__"):
        return True
    return isinstance(loader, Sized) and not isinstance(loader, (Iterable, Mapping))


def has_own_state(loader: Any) -> bool:
    """Whether the loader can save and restore its place by itself.

    Accelerate's loaders always have both methods, but only pass the calls on. A trial call would
    not do, since it makes a StatefulDataLoader draw its order.
    """
    names = "state_dict", "load_state_dict"
    return all(hasattr(each, name) for each in (loader, innermost(loader)) for name in names)


def working_length(thing: Any) -> int | None:
    """`len(thing)`, or None. Samplers and datasets refuse it with errors of every kind."""
    try:
        return len(thing)
    except Exception:
        return None


def follows_its_sampler(loader: Any) -> bool:
    """Whether this DataLoader would load the indices of a sampler put in place of its own."""
    return type(loader).__iter__ is DataLoader.__iter__


def yields_what_it_collates(loader: Any) -> bool:
    """A DataLoader's own `__iter__` may reshape its batches. That of torchdata's does not."""
    loader = innermost(loader)
    return follows_its_sampler(loader) or hasattr(loader, "state_dict")


def may_reuse_memory(loader: Any) -> bool:
    """Whether reading a batch may overwrite an earlier one. Only some loaders are known not to."""
    loader = innermost(loader)
    if not (isinstance(loader, DataLoader) and yields_what_it_collates(loader)):
        return not isinstance(loader, (list, tuple, Tensor))
    return not (loader.num_workers or loader.collate_fn is default_collate)


def cuts_equal_batches(batch_sampler: Any) -> bool:
    """torchdata's subclass keeps the name and the sizes. One that packs samples is named for it."""
    named_so = type(batch_sampler).__name__ == "BatchSampler"
    return named_so and isinstance(batch_sampler, BatchSampler)


def has_default_sampler(loader: Any) -> bool:
    """Whether nothing in it shares the data out among ranks, unless its dataset is a share."""
    names = {type(sampler).__name__ for sampler in samplers(loader)} - {"BatchSampler"}
    is_default = names in ({"SequentialSampler"}, {"RandomSampler"})
    return is_default and issubclass(type(loader), DataLoader)  # a stand-in may share batches out


def load(loader: DataLoader[Any], indices: Sequence[Any]) -> Any:
    """The batch that a map-style DataLoader would make of these samples."""
    batching: dict[str, Any] = {"batch_sampler": [indices]}
    if loader.batch_sampler is None:  # the dataset takes a list of indices
        batching = {"sampler": [indices], "batch_size": None}
    for name in ("collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context"):
        batching[name] = getattr(loader, name)
    # A dataset may open its files in a worker, where they must not be open already.
    (batch,) = DataLoader(loader.dataset, num_workers=min(1, loader.num_workers), **batching)
    return batch


def fields_of_its_pass(loader: Any) -> list[tuple[Any, str, Any]]:
    """What Accelerate's loaders and the streams of `datasets` keep of a pass on themselves."""
    owners = loader, getattr(innermost(loader), "dataset", None)
    tables = [getattr(owner, "__dict__", {}) for owner in owners]
    return [(table, name, table[name]) for table in tables for name in _OF_A_PASS if name in table]


def drop_early_iterator(loader: Any) -> None:
    """Accelerate makes torchdata's loader start a pass as it is built. Let go of that pass.

    Its workers have begun to read it. Both attributes are private to torchdata.
    """
    inner = innermost(loader)
    if inner.num_workers and getattr(inner, "_initial_iter_for_state_dict", False):
        inner._initial_iter_for_state_dict, inner._iterator = False, None


# What decides its order


def samplers(loader: Any) -> list[Any]:
    """The objects that decide the loader's order, outermost first.

    Behind a stand-in, a sampler that shares batches out among ranks keeps the next one as its
    `batch_sampler`.
    """
    found = sampler_chain(loader)
    if found and stood_in_for(loader) is not None:
        found += sampler_chain(found[-1])
    return found


def sampler_chain(owner: Any) -> list[Any]:
    found: list[Any] = []
    sampler = getattr(owner, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(owner, "sampler", None)
    while sampler is not None and len(found) < _MAX_NESTED_SAMPLERS:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def read_by(loader: Any, kind: type) -> Any:
    """A sampler of this kind from which this generator, `map`, `zip` or the like reads, or None.

    One that a generator reads from a global or from an object's attribute is missed.
    """
    nodes = [loader] if isinstance(loader, Iterator) else []
    for _ in range(_MAX_HOPS):
        nodes = list({id(each): each for node in nodes for each in _links(node)}.values())
        if found := [node for node in nodes if issubclass(type(node), kind)]:
            return found[0]
    return None


def _links(node: Any) -> list[Any]:
    """What `node` may be reading from. Its type is asked, as a dead proxy refuses `isinstance`."""
    kind = type(node)
    if issubclass(kind, (DataLoader, BatchSampler)):
        return samplers(node)
    if issubclass(kind, Iterator):
        return [*gc.get_referents(node), *getattr(node, "__dict__", {}).values()]
    if kind in (CellType, FrameType) or (kind is tuple and len(node) <= _MAX_ZIPPED):
        return gc.get_referents(node)
    return []


def shares_of(loader: Any) -> int | None:
    """Among how many ranks torch, Accelerate or a WindowSampler has shared its data out."""
    owners = [owner for held in with_held(loader) for owner in (held, *samplers(held))]
    if stood_in_for(loader) is not None:  # Accelerate's may share out batches, or a stream
        owners += [vars(loader).get("state"), innermost(loader).dataset]
    for owner in owners:
        for name in ("num_replicas", "num_processes", "_world_size"):
            if type(shares := getattr(owner, name, None)) is int:
                return shares
    return None


def shares_one_order(loader: Any) -> bool:
    """Whether all ranks draw the same order and each takes its part, as Accelerate has them do."""
    return stood_in_for(loader) is not None and any(
        hasattr(sampler, "process_index") for sampler in samplers(loader)
    )


def sampler_epochs(loader: Any) -> list[int | None]:
    """What `set_epoch` last gave each sampler, if it keeps that as DistributedSampler does."""
    found = [getattr(sampler, "epoch", None) for sampler in samplers(loader)]
    return [epoch if type(epoch) is int else None for epoch in found]


# Saving and restoring that order


def _generators(loader: Any) -> list[torch.Generator]:
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers(loader))]
    return [found for found in candidates if isinstance(found, torch.Generator)]


def pass_count(loader: Any) -> dict[str, Any]:
    """Under "passes", the epoch that a stand-in will give its samplers, if it counts that."""
    fields = {} if stood_in_for(loader) is None else vars(loader)
    counts = [fields[name] for name in _PASS_COUNTERS if type(fields.get(name)) is int]
    return {"passes": counts[0]} if counts else {}


def generator_states(loader: Any) -> dict[str, Any]:
    """The states of the loader's and its samplers' own generators, and its count of passes."""
    return {"generators": [each.get_state() for each in _generators(loader)], **pass_count(loader)}


def restore_randomness(loader: Any, state: dict[str, Any]) -> None:
    """Set what `state` holds of the generators, the loader's or global, and of its passes."""
    for generator, saved in zip(_generators(loader), state.get("generators", ()), strict=False):
        generator.set_state(saved.cpu())  # torch.load(map_location=) may have moved it
    if "passes" in state and pass_count(loader):
        vars(loader).update(dict.fromkeys(vars(loader).keys() & _PASS_COUNTERS, state["passes"]))
    _randomness.set_state(state)


@contextmanager
def at_epochs(loader: Any, epochs: list[int | None]) -> Iterator[None]:
    """Put the samplers at `epochs`, and afterwards back at those that the loop had set."""
    before = sampler_epochs(loader)
    _set_epochs(loader, epochs)
    try:
        yield
    finally:
        _set_epochs(loader, before)


def _set_epochs(loader: Any, epochs: list[int | None]) -> None:
    for sampler, epoch in zip(samplers(loader), epochs, strict=False):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
