"""Whether a loader can go on from a saved place, and where it starts if it need not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._data import PlannedSource, Position, Source
from .._data.loaders import shares_one_order
from .._errors import UNLESS_STRICT, warn
from .._passes import Mark, Rule
from .._run import Run


def restorable(
    run: Run, source: Source, rule: Rule, place: dict[str, Any], point: Mark, strict: bool
) -> Mark:
    """Where `source` is to go on, for a state that was saved at `point`."""
    saved_kind, position = place["source"]["kind of loader"], point.position
    if PlannedSource.kind in (saved_kind, source.kind):
        if reason := difference(place["source"], source.identity()):
            return start_again(point, reason, strict)
        if any(earlier is not None for earlier, _ in point.carried):
            _warn_of_counted_batches()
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
    elif reason := difference(*_splits(run, source, rule, place)):
        return start_again(point, reason, strict)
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
            return start_again(point, reason, strict)
        return point._replace(position=None)
    if position is not None and (reason := source.obstacle(position)):
        if position.source_state is None and _is_at_its_end(position):
            return _at_end_or_start(point)
        return start_again(point, reason, strict)
    return point


def start_again(point: Mark, reason: str, strict: bool) -> Mark:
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
        return saved_kind in source.earlier_kinds()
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


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    for name, value in saved.items():
        if now.get(name) != value:
            return (
                f"The state was saved with {name} {value!r}, but this loader has "
                f"{now.get(name)!r}, so resuming would repeat or lose samples. Build the loader as "
                "it was built then. (A WindowSampler may change batch size and ranks at any point.)"
            )
    return None


def _warn_of_counted_batches() -> None:
    """A WindowSampler's state holds nothing of the split, so a change cannot be detected."""
    warn(
        "This state's unfinished window has micro-batches left from an earlier pass, which were "
        "saved as a count. If the WindowSampler's batch_size, lengths, max_tokens or ranks have "
        "changed, other samples are replayed for that one update. Resume with the same ones, or "
        "save at a window's end: `if micro.every(n):`."
    )


def without_lost_batches(point: Mark, strict: bool) -> Mark:
    kept = tuple((position, count) for position, count in point.carried if position is not None)
    if strict and len(kept) < len(point.carried):
        raise ValueError(
            "The unfinished window began on a loader that has since been replaced, so those "
            "batches cannot be replayed. Load a state from a window's end, as saved under "
            f"`if micro.every(n):`. {UNLESS_STRICT}"
        )
    return point._replace(carried=kept)
