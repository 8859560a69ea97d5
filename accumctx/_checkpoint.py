"""A loader's state as plain, versioned data. docs/checkpoints.md describes the format."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._data import PlannedSource, Position, Source
from ._errors import warn
from ._position import Bookmark
from ._run import Run
from ._schedule import Schedule
from ._world import world

FORMAT = 1
_COUNTERS = ("global_step", "epoch")
_PLACE = ("rank", "ranks", "source", "tail", "steps", "mark", "carried", "micro_step", "owed")


def save(run: Run, source: Source, schedule: Schedule) -> dict[str, Any]:
    bookmark, pass_ = _bookmark(run), run.training
    in_pass = pass_ is not None and not pass_.following
    rank, ranks = _seat(run)
    place = {
        "rank": rank,
        "ranks": ranks,
        "source": pass_.identity if pass_ is not None and in_pass else source.identity(),
        "tail": schedule.tail,
        "steps": (pass_.slot.global_step, pass_.slot.steps)
        if pass_ and pass_.slot
        else run.steps_seen,
        "mark": _plain(bookmark.mark),
        "carried": [(_plain(mark), count) for mark, count in bookmark.carried],
        "micro_step": bookmark.micro_step,
        "owed": list(run.owed),
    }
    if isinstance(source, PlannedSource):
        place |= {"rank": 0, "ranks": 1, "steps": None}
    # torch.distributed.checkpoint keeps one value for each key, and loads only the keys that a
    # fresh state has. So each rank has a key of its own, and a tuple hides what varies.
    return {
        "accumctx_format": FORMAT,
        "global_step": bookmark.global_step,
        "epoch": bookmark.epoch,
        f"rank{place['rank']}": (copy.deepcopy(place), _size(place)),
    }


def _bookmark(run: Run) -> Bookmark:
    """The end of the current window if its update is in the weights, else its start."""
    pass_ = run.training
    if pass_ is None or pass_.following:
        return run.upcoming()
    slot = pass_.slot
    assert slot is not None
    closed = [track for track in run.tracks.values() if track.window.closed_on is slot]
    stepped = any(track.stepped() for track in closed)
    step_to_come = slot.interrupted or any(track.expects_step() for track in closed)
    if stepped or (slot.finished and not step_to_come):
        return Bookmark(slot.global_step + 1, pass_.epoch, pass_.mark_after(slot))
    return Bookmark(
        slot.global_step, pass_.epoch, pass_.start, pass_.carried, pass_.start_micro_step
    )


def _seat(run: Run) -> tuple[int, int]:
    return world()[0], world()[1] if run.group is None else run.group.size


def _plain(position: Position | None) -> dict[str, Any] | None:
    """A position under the keys of format 1."""
    if position is None:
        return None
    return {
        "order": position.source_state,
        "position": position.index,
        "begun": position.begun,
        "exhausted": position.exhausted,
        "reach": position.known_length,
    }


def _position(plain: dict[str, Any] | None) -> Position | None:
    if plain is None:
        return None
    return Position(
        source_state=plain["order"],
        index=plain["position"],
        begun=plain["begun"],
        exhausted=plain["exhausted"],
        known_length=plain["reach"],
    )


def _size(value: Any) -> int:
    """A count of everything in `value`, by which a truncated state is known."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return 1 + sum(map(_size, value))
    return 1 + (value.numel() if isinstance(value, Tensor) else 0)


def load(run: Run, source: Source, schedule: Schedule, state: Any) -> None:
    """Check everything first, so that a bad state changes nothing."""
    place = copy.deepcopy(_place(state))
    bookmark = Bookmark(
        state["global_step"],
        state["epoch"],
        _position(place["mark"]),
        [(_position(mark), count) for mark, count in place["carried"]],
        place["micro_step"],
        resumed=True,
    )
    if isinstance(source, PlannedSource) or place["source"]["kind of loader"] == PlannedSource.kind:
        check_same(place["source"], source.identity())
    elif in_mid_pass(bookmark):
        _check_same_split(run, source, schedule, place)
    elif place["source"] != source.identity():
        bookmark.mark = None  # a new stage may begin between passes
    elif place["rank"] != _seat(run)[0] and bookmark.mark is not None:
        order, bookmark.mark = bookmark.mark.source_state or {}, None
        if order.get("generators") or "state" in order:
            warn(
                f"This state is rank {place['rank']}'s, so this rank's loader keeps the generator "
                "or state that it was built with, and may repeat an earlier epoch's order. Save "
                "and load a state on each rank, or use a WindowSampler."
            )
    bookmark = _what_can_be_restored(source, bookmark)
    source.prepare(bookmark.mark, bookmark.epoch)
    run.restart(bookmark)
    run.steps_seen = place["steps"]
    run.owed[: len(place["owed"])] = place["owed"]


def in_mid_pass(bookmark: Bookmark) -> bool:
    return bool(bookmark.carried) or (bookmark.mark is not None and bookmark.mark.begun)


def _place(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "accumctx_format" not in state:
        seen = f"keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"This is not an accumctx state: it has no 'accumctx_format' (got {seen}). Pass what "
            "the wrapped loader's state_dict() returned."
        )
    if state["accumctx_format"] != FORMAT:
        raise ValueError(
            f"The state has format {state['accumctx_format']!r}, and this release reads format "
            f"{FORMAT}. Upgrade accumctx to the release that saved it, or a newer one."
        )
    keys = [key for key in state if str(key).startswith("rank")]
    own = f"rank{world()[0]}"
    entry = state.get(own if own in keys or not keys else keys[0])
    faults = [name for name in _COUNTERS if type(state.get(name)) is not int or state[name] < 0]
    if not (isinstance(entry, (tuple, list)) and len(entry) == 2 and isinstance(entry[0], dict)):
        faults.append(own)
    else:
        faults += [name for name in _PLACE if name not in entry[0]]
        if not faults and _size(entry[0]) != entry[1]:
            faults.append(f"part of {own}")
    if faults:
        raise ValueError(
            f"The state is truncated or damaged: it lacks a valid {', '.join(faults)}. Load an "
            "earlier checkpoint."
        )
    assert entry is not None
    place: dict[str, Any] = entry[0]
    return place


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if now.get(name) != value:
            raise ValueError(
                f"The state was saved with {name} {value!r}, but this loader has "
                f"{now.get(name)!r}, so resuming would repeat or lose samples. Build the loader as "
                "it was built then. (A WindowSampler may change batch size and ranks at any point.)"
            )


def _check_same_split(run: Run, source: Source, schedule: Schedule, place: dict[str, Any]) -> None:
    rank, ranks = _seat(run)
    saved = {"rank count": place["ranks"], **place["source"], "tail": place["tail"]}
    now = {"rank count": ranks, **source.identity(), "tail": schedule.tail}
    if place["steps"] is not None:
        global_step, saved["steps"] = place["steps"]
        now["steps"] = schedule.steps(global_step)
    if not source.serves_every_rank():
        saved["rank"], now["rank"] = place["rank"], rank
    check_same(saved, now)


def _what_can_be_restored(source: Source, bookmark: Bookmark) -> Bookmark:
    mark = bookmark.mark
    if not source.resumable:
        if mark and (mark.exhausted or mark.known_length) and mark.known_length <= mark.index:
            return dataclasses.replace(bookmark, mark=mark._replace(exhausted=True))
        warn(
            "This loader has no state_dict() of its own, so its place cannot be restored: the "
            "counters go on, but the pass starts afresh and may repeat samples. Give it "
            "state_dict() and load_state_dict(), as torchdata's StatefulDataLoader has."
        )
        return Bookmark(bookmark.global_step, bookmark.epoch, resumed=True)
    return without_lost_batches(bookmark)


def without_lost_batches(bookmark: Bookmark) -> Bookmark:
    kept = [(mark, count) for mark, count in bookmark.carried if mark is not None]
    if len(kept) < len(bookmark.carried):
        warn(
            "The unfinished window began on a loader that has since been replaced, so those "
            "batches cannot be replayed, and its update is the mean of the rest. To avoid this, "
            "save at a window's end: `if micro.every(n):`."
        )
    return dataclasses.replace(bookmark, carried=list(kept))
