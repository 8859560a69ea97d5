"""A loader's state as plain, versioned data. docs/checkpoints.md describes the format.

The keys are written out here, so that no renaming elsewhere can change them. `format_1` says
what each must hold.
"""

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from .._data import PlannedSource, Position, Source
from .._data.loaders import shares_one_order, stood_in_for
from .._data.stateful import RedrawnSource, StatefulSource
from .._errors import UNLESS_STRICT, warn
from .._passes import Mark, Rule
from .._run import Run
from .._torch import world
from . import format_1

FORMAT = 1
_MARK_KEYS = "order", "position", "begun", "exhausted", "reach"  # a `Position`'s fields


def save(run: Run, source: Source, rule: Rule) -> dict[str, Any]:
    (global_step, point), pass_ = run.resume_point(), run.training
    identity = source.identity() if pass_ is None or pass_.is_finished() else pass_.identity
    steps = run.loaded_steps
    if pass_ is not None and pass_.turn is not None:
        steps = run.windows_before(pass_.turn), pass_.turn.steps
    rank, ranks = run.peers.seat()
    if isinstance(source, PlannedSource):  # its windows are the same on any split
        rank, ranks, steps = 0, 1, None
    place = {
        "rank": rank,
        "ranks": ranks,
        "source": identity,
        "tail": rule.tail,
        "steps": steps,
        "mark": _plain(point.position),
        "carried": [(_plain(position), count) for position, count in point.carried],
        "micro_step": point.micro_step,
        "owed": list(run.scheduler_due),
    }
    if counts := run.schedules.counts_to_save():
        place["schedulers"] = counts
    # torch.distributed.checkpoint keeps one value for each key, and loads only the keys that a
    # fresh state has. So each rank has a key of its own, and a tuple hides what varies.
    return {
        "accumctx_format": FORMAT,
        "global_step": global_step,
        "epoch": point.epoch,
        f"rank{rank}": (copy.deepcopy(place), _size(place)),
    }


def load(
    run: Run, source: Source, rule: Rule, state: Any, *, has_totals: bool, strict: bool
) -> None:
    """Check everything first, so that a bad state changes nothing."""
    place = copy.deepcopy(_own_place(state))
    carried = tuple((_position(mark), count) for mark, count in place["carried"])
    point = Mark(state["epoch"], _position(place["mark"]), carried, place["micro_step"], True)
    if has_totals and (point.carried or point.micro_step):
        raise ValueError(
            "The state was saved in a window that began in an earlier pass, which totals= cannot "
            "count. Resume without totals= until that window has closed, and save again."
        )
    point = _without_lost_batches(_restorable(run, source, rule, place, point, strict), strict)
    source.strict = strict
    source.prepare(point.position, point.epoch)
    run.restart(state["global_step"], point, place["steps"])
    run.scheduler_due[: len(place["owed"])] = place["owed"]
    run.schedules.loaded_counts = sorted(place.get("schedulers", ())) if strict else []


def change_source(run: Run, old: Source, new: Source) -> None:
    """Make the next pass start on another loader, which a pending resume must allow."""
    point, new.strict = run.next_start(), old.strict
    if point.loaded and point.position is not None and point.position.begun:
        if reason := _difference(old.identity(), new.identity()) or new.obstacle(point.position):
            run.first_start = point = _start_again(point, reason, old.strict)
    else:
        if point.loaded and run.training is None:
            lost = tuple((None, count) for _, count in point.carried)
            run.first_start = _without_lost_batches(point._replace(carried=lost), old.strict)
        run.loader_replaced = True
        point = run.next_start()
    new.prepare(point.position, point.epoch)
    run.peers.longest_by_length = {}


# Plain data


def _plain(position: Position | None) -> dict[str, Any] | None:
    return None if position is None else dict(zip(_MARK_KEYS, position, strict=True))


def _position(mark: dict[str, Any] | None) -> Position | None:
    return None if mark is None else Position(*(mark[key] for key in _MARK_KEYS))


def _size(value: Any) -> int:
    """A count of everything in `value`, by which a truncated state is known."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return 1 + sum(map(_size, value))
    return 1 + (value.numel() if isinstance(value, Tensor) else 0)


def _own_place(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "accumctx_format" not in state:
        seen = f"keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"This is not an accumctx state: it has no 'accumctx_format' (got {seen}). Pass what "
            "the wrapped loader's state_dict() returned."
        )
    if not isinstance(state["accumctx_format"], Real):
        raise _damaged(["accumctx_format"])
    if state["accumctx_format"] != FORMAT:
        raise ValueError(
            f"The state has format {state['accumctx_format']!r}, and this release reads format "
            f"{FORMAT}. Upgrade accumctx to the release that saved it, or a newer one."
        )
    keys = [key for key in state if str(key).startswith("rank")]
    own = f"rank{world()[0]}"
    key = own if own in keys or not keys else keys[0]
    if faults := format_1.faults(state, key):
        raise _damaged(faults)
    place, size = state[key]
    if _size(place) != size:
        raise _damaged([f"part of {key}"])
    return dict(place)


def _damaged(faults: list[str]) -> ValueError:
    return ValueError(
        f"The state is truncated or damaged: it lacks a valid {', '.join(faults[:4])}. Load an "
        "earlier checkpoint. Store states with torch.save, as JSON and the like change their types."
    )


# Whether a loader can go on from a saved place, and where it starts if it need not


def _restorable(
    run: Run, source: Source, rule: Rule, place: dict[str, Any], point: Mark, strict: bool
) -> Mark:
    """Where `source` is to go on, for a state that was saved at `point`."""
    saved_kind, position = place["source"]["kind of loader"], point.position
    if PlannedSource.kind in (saved_kind, source.kind):
        if reason := _difference(place["source"], source.identity()):
            return _start_again(point, reason, strict)
        return point

    if not point.is_in_mid_pass():
        if place["source"] != source.identity() and not _is_another_ranks_share(run, source, place):
            return point._replace(position=None)  # a new stage may begin between passes
    elif _predates_its_place(source, saved_kind, point):
        if strict and not _is_at_its_end(position):
            warn(
                "This state is from a release that did not save this loader's place: the counters "
                "go on, but the pass starts afresh and may repeat samples."
            )
        return _at_end_or_start(point)
    elif reason := _difference(*_splits(run, source, rule, place)):
        return _start_again(point, reason, strict)
    elif not source.resumable and (not strict or _is_at_its_end(position)):
        return _at_end_or_start(point)

    if place["rank"] != run.peers.seat()[0] and not source.serves_every_rank():
        reason = (
            f"The state was saved with rank {place['rank']}, but this loader has "
            f"{run.peers.seat()[0]}, and an order of its own. Save and load a state on each rank, "
            "or use a WindowSampler."
        )
        if point.is_in_mid_pass() and source.resumable:
            raise ValueError(reason)  # the rank that saved it would not start again with this one
        order = (position and position.source_state) or {}
        if point.is_in_mid_pass() or order.get("generators") or "state" in order:
            return _start_again(point, reason, strict)
        return point._replace(position=None)
    if position is not None and (reason := source.obstacle(position)):
        if position.source_state is None and _is_at_its_end(position):
            return _at_end_or_start(point)
        return _start_again(point, reason, strict)
    return point


def _start_again(point: Mark, reason: str, strict: bool) -> Mark:
    if strict:
        raise ValueError(f"The saved pass cannot be resumed. {reason} {UNLESS_STRICT}")
    return Mark(point.epoch, loaded=True)


def _is_at_its_end(position: Position | None) -> bool:
    """Whether no rank has a batch left in the pass."""
    if position is None or not (position.exhausted or position.known_length):
        return False
    return position.known_length <= position.index


def _at_end_or_start(point: Mark) -> Mark:
    """The two places in a pass that need no state."""
    if point.position is None or not _is_at_its_end(point.position):
        return Mark(point.epoch, loaded=True)
    return point._replace(position=point.position._replace(source_state=None, exhausted=True))


def _predates_its_place(source: Source, saved_kind: str, point: Mark) -> bool:
    """Whether the release that saved it knew no way to resume this loader."""
    if saved_kind != source.kind:
        if isinstance(source, RedrawnSource):
            return saved_kind == StatefulSource.kind
        # To 0.1.0 a stand-in such as Fabric's was a stream.
        return saved_kind == Source.kind and stood_in_for(source.loader) is not None
    positions = point.position, *(earlier for earlier, _ in point.carried)
    is_bare = any(each and each.begun and each.source_state is None for each in positions)
    return is_bare and not source.resumable


def _is_another_ranks_share(run: Run, source: Source, place: dict[str, Any]) -> bool:
    """Whether it is of the same order as this rank's, though the two may differ in length."""
    if place["rank"] == run.peers.seat()[0] or not shares_one_order(source.loader):
        return False
    return {**place["source"], "length": source.length()} == source.identity()


def _splits(
    run: Run, source: Source, rule: Rule, place: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that decides which samples a position stands for: as saved, and now."""
    saved = {"rank count": place["ranks"], **place["source"], "tail": place["tail"]}
    now = {"rank count": run.peers.seat()[1], **source.identity(), "tail": rule.tail}
    if place["steps"] is not None:
        global_step, saved["steps"] = place["steps"]
        now["steps"] = rule.steps(global_step)
    if _is_another_ranks_share(run, source, place):
        del saved["length"]
    return saved, now


def _difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    for name, value in saved.items():
        if now.get(name) != value:
            return (
                f"The state was saved with {name} {value!r}, but this loader has "
                f"{now.get(name)!r}, so resuming would repeat or lose samples. Build the loader as "
                "it was built then. (A WindowSampler may change batch size and ranks at any point.)"
            )
    return None


def _without_lost_batches(point: Mark, strict: bool) -> Mark:
    kept = tuple((position, count) for position, count in point.carried if position is not None)
    if strict and len(kept) < len(point.carried):
        raise ValueError(
            "The unfinished window began on a loader that has since been replaced, so those "
            "batches cannot be replayed. Load a state from a window's end, as saved under "
            f"`if micro.every(n):`. {UNLESS_STRICT}"
        )
    return point._replace(carried=kept)
