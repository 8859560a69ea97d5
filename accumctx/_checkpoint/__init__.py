"""A loader's state as plain, versioned data. docs/checkpoints.md describes the format.

The keys are written out here, so that no renaming elsewhere can change them. `format_1` says
what each must hold.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from .._data import PlannedSource, Position, Source
from .._errors import warn
from .._passes import Mark, Rule
from .._run import Run
from .._torch import world
from . import format_1

FORMAT = 1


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
    # torch.distributed.checkpoint keeps one value for each key, and loads only the keys that a
    # fresh state has. So each rank has a key of its own, and a tuple hides what varies.
    return {
        "accumctx_format": FORMAT,
        "global_step": global_step,
        "epoch": point.epoch,
        f"rank{rank}": (copy.deepcopy(place), _size(place)),
    }


def load(run: Run, source: Source, rule: Rule, state: Any, *, has_totals: bool) -> None:
    """Check everything first, so that a bad state changes nothing."""
    place = copy.deepcopy(_own_place(state))
    carried = tuple((_position(mark), count) for mark, count in place["carried"])
    point = Mark(state["epoch"], _position(place["mark"]), carried, place["micro_step"], True)
    if has_totals and (point.carried or point.micro_step):
        raise ValueError(
            "The state was saved in a window that began in an earlier pass, which totals= cannot "
            "count. Resume without totals= until that window has closed, and save again."
        )
    if isinstance(source, PlannedSource) or place["source"]["kind of loader"] == PlannedSource.kind:
        _check_same(place["source"], source.identity())
        if any(position is not None for position, _ in carried):
            _warn_of_counted_batches()
    elif point.is_in_mid_pass() and source.was_read_as_stream(place["source"]):
        point = _for_a_plain_stream(point)
    elif point.is_in_mid_pass():
        _check_same_split(run, source, rule, place)
    elif place["source"] != source.identity():
        point = point._replace(position=None)  # a new stage may begin between passes
    elif place["rank"] != run.peers.seat()[0] and point.position is not None:
        _warn_if_rank_specific(point.position, place["rank"])
        point = point._replace(position=None)
    point = _without_lost_batches(point) if source.resumable else _for_a_plain_stream(point)
    source.prepare(point.position, point.epoch)
    run.restart(state["global_step"], point, place["steps"])
    run.scheduler_due[: len(place["owed"])] = place["owed"]


def change_source(run: Run, old: Source, new: Source) -> None:
    """Make the next pass start on another loader, which a pending resume must allow."""
    point = run.next_start()
    if point.loaded and point.position is not None and point.position.begun:
        _check_same(old.identity(), new.identity())
    else:
        run.loader_replaced = True
        point = run.next_start()
        if point.loaded:
            run.first_start = _without_lost_batches(point)
    new.prepare(point.position, point.epoch)
    run.peers.forget_lengths()


def _plain(position: Position | None) -> dict[str, Any] | None:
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


def _check_same(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if now.get(name) != value:
            raise ValueError(
                f"The state was saved with {name} {value!r}, but this loader has "
                f"{now.get(name)!r}, so resuming would repeat or lose samples. Build the loader as "
                "it was built then. (A WindowSampler may change batch size and ranks at any point.)"
            )


def _check_same_split(run: Run, source: Source, rule: Rule, place: dict[str, Any]) -> None:
    rank, ranks = run.peers.seat()
    saved = {"rank count": place["ranks"], **place["source"], "tail": place["tail"]}
    now = {"rank count": ranks, **source.identity(), "tail": rule.tail}
    if place["steps"] is not None:
        global_step, saved["steps"] = place["steps"]
        now["steps"] = rule.steps(global_step)
    if not source.serves_every_rank():
        saved["rank"], now["rank"] = place["rank"], rank
    _check_same(saved, now)


def _warn_of_counted_batches() -> None:
    """A WindowSampler's state holds nothing of the split, so a change cannot be detected."""
    warn(
        "This state's unfinished window has micro-batches left from an earlier pass, which were "
        "saved as a count. If the WindowSampler's batch_size, lengths, max_tokens or ranks have "
        "changed, other samples are replayed for that one update. Resume with the same ones, or "
        "save at a window's end: `if micro.every(n):`."
    )


def _warn_if_rank_specific(position: Position, saved_by: int) -> None:
    source_state = position.source_state or {}
    if source_state.get("generators") or "state" in source_state:
        warn(
            f"This state is rank {saved_by}'s, so this rank's loader keeps the generator or state "
            "that it was built with, and may repeat an earlier epoch's order. Save and load a "
            "state on each rank, or use a WindowSampler."
        )


def _for_a_plain_stream(point: Mark) -> Mark:
    """Its place cannot be restored, unless that is the end of a pass."""
    position = point.position
    if position is not None and (position.exhausted or position.known_length):
        if position.known_length <= position.index:
            return point._replace(position=position._replace(exhausted=True))
    warn(
        "This loader has no state_dict() of its own, so its place cannot be restored: the "
        "counters go on, but the pass starts afresh and may repeat samples. Give it "
        "state_dict() and load_state_dict(), as torchdata's StatefulDataLoader has."
    )
    return Mark(point.epoch, loaded=True)


def _without_lost_batches(point: Mark) -> Mark:
    kept = tuple((position, count) for position, count in point.carried if position is not None)
    if len(kept) < len(point.carried):
        warn(
            "The unfinished window began on a loader that has since been replaced, so those "
            "batches cannot be replayed, and its update is the mean of the rest. To avoid this, "
            "save at a window's end: `if micro.every(n):`."
        )
    return point._replace(carried=kept)
