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
from .._passes import Mark, Rule
from .._run import Run
from .._torch import world
from . import format_1
from .places import difference, restorable, start_again, without_lost_batches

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
    point = without_lost_batches(restorable(run, source, rule, place, point, strict), strict)
    source.strict = strict
    source.prepare(point.position, point.epoch)
    run.restart(state["global_step"], point, place["steps"])
    run.scheduler_due[: len(place["owed"])] = place["owed"]
    run.schedules.loaded_counts = sorted(place.get("schedulers", ())) if strict else []


def change_source(run: Run, old: Source, new: Source) -> None:
    """Make the next pass start on another loader, which a pending resume must allow."""
    point, new.strict = run.next_start(), old.strict
    if point.loaded and point.position is not None and point.position.begun:
        if reason := difference(old.identity(), new.identity()) or new.obstacle(point.position):
            run.first_start = point = start_again(point, reason, old.strict)
    else:
        if point.loaded and run.training is None:
            lost = tuple((None, count) for _, count in point.carried)
            run.first_start = without_lost_batches(point._replace(carried=lost), old.strict)
        run.loader_replaced = True
        point = run.next_start()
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
