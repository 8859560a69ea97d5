"""What kind of thing a user's loader is, and what decides its order. Nothing here changes it."""

from __future__ import annotations

import gc
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import CellType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from .._sampler import WindowSampler

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_BUILT_IN_SAMPLERS = (
    data.BatchSampler,
    data.DistributedSampler,
    data.SequentialSampler,
    *_RANDOM_SAMPLERS,
)
_RANK_FREE_SAMPLERS = ("SequentialSampler", "DistributedSampler")
_MAX_NESTED_SAMPLERS = 4  # the limit also ends reference cycles
_MAX_HOPS = 6  # from an iterator to the sampler behind it
_MAX_ZIPPED = 16  # a longer tuple holds data, not iterators
_PASS_COUNTERS = ("iteration", "_num_iter_calls")  # Accelerate's and Fabric's


# The kind of loader


def stood_in_for(loader: Any) -> DataLoader[Any] | None:
    """Question: Is this loader a stand-in that hands on some DataLoader's batches, and whose?

    Evidence: It holds a DataLoader, and either claims that one's class as its own, as Accelerate's
    prepared loaders do, or has a copy of its fields, as Fabric's have. Merely holding one is not
    enough, as such a wrapper may filter or regroup the batches.

    If wrong: A stand-in that is missed is read as a stream. A wrong yes trusts its length.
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


def is_map_style(loader: Any) -> bool:
    """Question: Are this loader's batches the ones that its samplers name?

    Evidence: It is a DataLoader or a stand-in for one, and its dataset is no IterableDataset.

    If wrong: A subclass that yields another number of batches than its length raises an error at
    the end of its first pass.
    """
    loader = innermost(loader)
    if not (isinstance(loader, DataLoader) and hasattr(loader, "in_order")):
        return False  # a subclass need not have called DataLoader.__init__
    return not isinstance(loader.dataset, IterableDataset)


def is_sequence(loader: Any) -> bool:
    """Question: Is this loader a fixed number of ready-made batches?

    Evidence: It is a Sequence, a tensor or an array, or it has a length and no `__iter__`, as a
    dataset of ready-made batches has.

    If wrong: A wrong yes trusts its length. A wrong no reads the loader as a stream.
    """
    if isinstance(loader, (Sequence, Tensor)) or hasattr(loader, "__array_interface__"):
        return True
    return isinstance(loader, Sized) and not isinstance(loader, (Iterable, Mapping))


def loops_by_index(sequence: Any) -> bool:
    """Question: Does a loop over this sequence yield `sequence[0]`, `sequence[1]`, and so on?

    Evidence: It has no `__iter__`, or has it from Python, torch or NumPy.

    If wrong: Only a no can be wrong. A resume then reads the batches that it skips, and warns.
    """
    owner = next((kind for kind in type(sequence).__mro__ if "__iter__" in vars(kind)), list)
    return owner.__module__.partition(".")[0] in ("builtins", "collections", "numpy", "torch")


def has_own_state(loader: Any) -> bool:
    """Question: Can this loader save and restore its place by itself?

    Evidence: It has `state_dict` and `load_state_dict`, and so has the DataLoader that it stands
    in for: Accelerate's loaders always have both, but only pass the calls on. A trial call would
    not do, since it makes a StatefulDataLoader draw its order.

    If wrong: Where that state leaves the place out, a resumed pass repeats samples.
    """
    names = "state_dict", "load_state_dict"
    return all(hasattr(each, name) for each in (loader, innermost(loader)) for name in names)


def state_omits_order(loader: Any) -> bool:
    """Question: Does this loader's own state leave out the order that its sampler drew?

    Evidence: The DataLoader has torchdata's `next_iter_state`, and so saves only what its samplers
    do, but the innermost is one of torch's random ones, which save nothing. Accelerate builds
    such a loader from `shuffle=True`.

    If wrong: A wrong yes warns needlessly at a resume. After a wrong no, a resumed pass repeats
    some samples and misses others in silence.
    """
    if not (is_map_style(loader) and hasattr(loader, "next_iter_state")):
        return False
    return type(samplers(loader)[-1]) in _RANDOM_SAMPLERS


def is_state_of_finished_pass(state: Any) -> bool:
    """Question: Will a loader that is given this state of its own start the next pass?

    Evidence: torchdata's mark. Accelerate reads ahead, and so sets it on the last batch already.

    If wrong: A resume from a pass's last batch takes the next pass for the rest of that one.
    """
    return isinstance(state, dict) and state.get("_iterator_finished") is True


def trusted_length(loader: Any) -> int | None:
    """Question: How many batches will a pass have? None means that only reading will tell.

    Evidence: `len(loader)`, for a map-style DataLoader or a sequence. Other lengths are often
    estimates: an IterableDataset's ignores that each worker ends on a short batch.

    If wrong: A wrong length raises an error at the end of the pass. A needless None costs
    reading one batch ahead, and rules out `tail="drop"` and `total_steps`.
    """
    return working_length(loader) if is_map_style(loader) or is_sequence(loader) else None


def working_length(thing: Any) -> int | None:
    """`len(thing)`, or None. Samplers and datasets refuse it with errors of every kind."""
    try:
        return len(thing)
    except Exception:
        return None


def is_one_batch(loader: Any) -> bool:
    """Question: Was a batch, or a dict of batches, wrapped in place of a loader?

    Evidence: It is a dict, and all of its values are tensors.

    If wrong: A loop that does want the keys gets a warning, which `wrap(list(keys))` avoids.
    """
    if not isinstance(loader, (dict, UserDict)) or not loader:
        return False
    stock_loop = type(loader).__iter__.__qualname__.partition(".")[0].lower().endswith("dict")
    return stock_loop and all(isinstance(value, Tensor) for value in loader.values())


def outlives_its_pass(iterator: Any, loader: Any) -> bool:
    """Question: May the loader hand this iterator to its next pass too?

    Evidence: It is the loader itself, or one of the loader's attributes.

    If wrong: After a `break`, a wrong no loses the batch that was read ahead, as with a loader
    whose `__iter__` is a new generator over one lasting stream.
    """
    held = (loader, *getattr(loader, "__dict__", {}).values())
    return any(each is iterator for each in held)


def numbers_in(iterator: Any) -> dict[str, int]:
    """Its integer attributes, for `was_rewound`."""
    fields = getattr(iterator, "__dict__", {})
    return {name: value for name, value in fields.items() if type(value) is int}


def was_rewound(iterator: Any, loader: Any, numbers_before: dict[str, int]) -> bool:
    """Question: Did `iter(loader)` start afresh, though it returned the last pass's iterator?

    Evidence: A generator or a built-in iterator cannot. For any other, the bytecode of the
    loader's `__iter__` uses some name, other than that of a number which just went up by one.
    So `self.index = 0; return self` rewinds, and `self.passes += 1; return self` does not.

    If wrong: After a `break`, a wrong yes loses the batch that was read ahead, and a wrong no
    puts it in front of the next pass as an extra one.
    """
    code = getattr(getattr(type(loader), "__iter__", None), "__code__", None)
    if code is None or type(iterator).__module__ in ("builtins", "itertools"):
        return False
    now = numbers_in(iterator)
    counters = {name for name, before in numbers_before.items() if now.get(name) == before + 1}
    return not counters.issuperset(code.co_names)


def follows_its_sampler(loader: Any) -> bool:
    """Question: Would this DataLoader load the indices of a sampler put in place of its own?

    Evidence: Its class keeps DataLoader's own `__iter__`.

    If wrong: Only a no can be wrong. A resume then loads the batches that it skips, and cannot
    tell whether the order was repeated.
    """
    return type(loader).__iter__ is DataLoader.__iter__


def keeps_one_iterator(loader: Any) -> bool:
    """Question: Does this DataLoader cut its passes from one endless, shuffled iterator?

    Evidence: It has an `__iter__` of its own and holds an iterator, as timm's and YOLO's loaders
    do to keep their workers, and its innermost sampler is no SequentialSampler.

    If wrong: A wrong yes warns needlessly at a resume. After a wrong no, a resumed pass repeats
    some samples and misses others in silence.
    """
    if follows_its_sampler(loader) or isinstance(samplers(loader)[-1], data.SequentialSampler):
        return False
    fields = vars(innermost(loader)).items()
    return any(
        isinstance(value, Iterator)
        for name, value in fields
        if name not in ("_iterator", "sampler", "batch_sampler", "dataset")
    )


# What decides its order


def samplers(loader: Any) -> list[Any]:
    """Question: Which objects decide this loader's order? They are listed outermost first.

    Evidence: Its `batch_sampler` or else its `sampler`, then each one's `sampler` in turn. Behind
    a stand-in, a sampler that shares batches out among ranks keeps the next as `batch_sampler`.

    If wrong: One that is kept under another name gets no `set_epoch`, and its generator and
    epoch are not saved, so a resume may draw another order.
    """
    found = _sampler_chain(loader)
    if found and stood_in_for(loader) is not None:
        found += _sampler_chain(found[-1])
    return found


def _sampler_chain(owner: Any) -> list[Any]:
    found: list[Any] = []
    sampler = getattr(owner, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(owner, "sampler", None)
    while sampler is not None and len(found) < _MAX_NESTED_SAMPLERS:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def pass_counter(loader: Any) -> str | None:
    """Question: In which attribute does this loader count its passes, to set its samplers' epoch?

    Evidence: It is a stand-in, and has an integer under a name that such loaders are known to use.

    If wrong: After a resume it counts from 0 again, and so repeats the first epochs' orders.
    """
    if stood_in_for(loader) is None:
        return None
    return next((name for name in _PASS_COUNTERS if type(vars(loader).get(name)) is int), None)


def samplers_are_built_in(loader: Any) -> bool:
    """Question: Does the order depend only on torch's generators and the samplers' epochs?

    Evidence: Every sampler is of one of torch's own classes, and not of a subclass.

    If wrong: A wrong yes, as for a BatchSampler over a sampler whose methods were patched, lets a
    resume draw another order unnoticed. A wrong no makes the state some kilobytes larger.
    """
    return all(type(sampler) in _BUILT_IN_SAMPLERS for sampler in samplers(loader))


def generators(loader: Any) -> list[torch.Generator]:
    """Question: Which random generators of its own does this loader draw its order from?

    Evidence: A `generator` attribute, on it or on a sampler, that is a `torch.Generator`.

    If wrong: One that is missed is not saved, so a resume draws another order. In mid-pass the
    checksum of the skipped indices shows that, and there is a warning.
    """
    candidates = [getattr(owner, "generator", None) for owner in (loader, *samplers(loader))]
    return [found for found in candidates if isinstance(found, torch.Generator)]


def sampler_epochs(loader: Any) -> list[int | None]:
    """Question: What did `set_epoch` last give each of the samplers?

    Evidence: An integer attribute named `epoch`, as DistributedSampler has.

    If wrong: The rest of a resumed pass is drawn at whatever epoch the loop has set by then.
    """
    found = [getattr(sampler, "epoch", None) for sampler in samplers(loader)]
    return [epoch if type(epoch) is int else None for epoch in found]


def epoch_takers(loader: Any) -> list[Any]:
    """Question: Which objects must be told of a new epoch?

    Evidence: They have a `set_epoch`. A loader that has one is trusted to pass it on. Otherwise
    the candidates are its samplers and, for a DataLoader, its dataset.

    If wrong: One that is missed gives the same order in every epoch.
    """
    if hasattr(loader, "set_epoch"):
        return [loader]
    candidates = samplers(loader)
    if isinstance(loader, DataLoader):
        candidates.append(loader.dataset)
    return [candidate for candidate in candidates if hasattr(candidate, "set_epoch")]


def order_settings(loader: Any) -> dict[str, Any]:
    """Question: Which settings of a map-style DataLoader decide the samples at a saved position?

    Evidence: The sizes of its dataset and its batches, the innermost sampler's class name and
    `shuffle`, and every sampler's integer `seed`. Checkpoints and errors hold these keys.

    If wrong: A change to anything else, such as the dataset's contents, is not refused by
    `load_state_dict`, and the resumed pass may repeat or lose samples.
    """
    dataset, chain = loader.dataset, _sampler_chain(loader)
    seeds = [getattr(sampler, "seed", None) for sampler in chain]
    return {
        "dataset size": working_length(dataset),
        "batch_size": loader.batch_size,
        "sampler": type(chain[-1]).__name__,
        "sampler seed": [seed for seed in seeds if type(seed) is int],
        "sampler shuffle": getattr(chain[-1], "shuffle", None) is True,
    }


def order_is_rank_free(loader: Any) -> bool:
    """Question: Can one rank's saved position in this map-style DataLoader serve every rank?

    Evidence: The order owes nothing to that rank's own randomness or state, because the innermost
    sampler's class is named SequentialSampler or DistributedSampler and there is no `state_dict`.

    If wrong: A wrong yes gives every rank the saving rank's randomness, so they repeat or lose
    samples. A wrong no refuses a state that would have worked.
    """
    if has_own_state(loader):
        return False
    return type(samplers(loader)[-1]).__name__ in _RANK_FREE_SAMPLERS


# The WindowSampler


class FoundSampler(NamedTuple):
    """A WindowSampler inside a loader, and how it is used there."""

    sampler: WindowSampler
    holder: Any  # the loader whose order it decides, or the sampler itself if that was wrapped
    batched_again: bool  # another sampler stands between it and the holder


def find_window_sampler(loader: Any) -> FoundSampler | None:
    """Question: Is there a WindowSampler that plans this loader's batches?

    Evidence: The loader is one, or has one among its samplers, or holds in an attribute a
    DataLoader that has, as a prefetcher does.

    If wrong: One that lies deeper is missed, and windows are cut by `steps` instead of its plan.
    One that is found but is not read from raises an error when a pass starts.
    """
    attributes = getattr(loader, "__dict__", {}).values()
    inner_loaders = [value for value in attributes if isinstance(value, DataLoader)]
    for holder in (loader, *inner_loaders):
        if isinstance(holder, WindowSampler):
            return FoundSampler(holder, holder, batched_again=False)
        for depth, sampler in enumerate(samplers(holder)):
            if isinstance(sampler, WindowSampler):
                return FoundSampler(sampler, holder, batched_again=depth > 0)
    return None


def hides_window_sampler(loader: Any) -> bool:
    """Question: Does this generator, `map`, `zip` or the like read from a WindowSampler?

    Evidence: It is an iterator, and refers through other iterators to such a sampler, or to a
    DataLoader that has one.

    If wrong: A wrong yes warns needlessly. One that is missed, as when a generator reads it from
    a global, has its windows cut by `steps` instead of its plan.
    """
    nodes = [loader] if isinstance(loader, Iterator) else []
    for _ in range(_MAX_HOPS):
        nodes = list({id(each): each for node in nodes for each in _links(node)}.values())
        if any(issubclass(type(node), WindowSampler) for node in nodes):
            return True
    return False


def _links(node: Any) -> list[Any]:
    """What `node` may be reading from. Its type is asked, as a dead proxy refuses `isinstance`."""
    kind = type(node)
    if issubclass(kind, DataLoader):
        return samplers(node)
    if issubclass(kind, Iterator):
        return [*gc.get_referents(node), *getattr(node, "__dict__", {}).values()]
    if kind in (CellType, FrameType) or (kind is tuple and len(node) <= _MAX_ZIPPED):
        return gc.get_referents(node)
    return []


def is_newly_built(sampler_epoch: int) -> bool:
    """Question: Should a WindowSampler that replaces the loader's be moved to the run's epoch?

    Evidence: It is still at epoch 0, as in a loop that builds one for each pass and would
    otherwise train on the same order every time.

    If wrong: A deliberate `set_epoch(0)` before the replacement is overruled.
    """
    return sampler_epoch == 0
