"""The batch that should close a window, and what becomes of a window that it did not close."""

from __future__ import annotations

from .._errors import AccumulationError
from .accumulator import Accumulator
from .passes import Pass
from .progress import Turn
from .run import Run
from .window import DROPPED, SPOILED


def leave_closing_batch(run: Run, pass_: Pass, turn: Turn) -> None:
    """The loop has asked for the next batch."""
    run.finish_turn(turn)
    accumulators, was_skipped, gathering = run.accumulators, not turn.finished_window, False
    if run.peers.ranks is not None and (was_skipped or accumulators.gathering_on_ranks()):
        gathering = _report_missed(run, turn)
    # With several models, some may have had their closing block and others not.
    if was_skipped or gathering or (len(accumulators) > 1 and accumulators.gathering()):
        _refuse_if_counted(run, turn)
        gathering = accumulators.keep_open_windows(
            "The batch that closes a window was skipped,",
            "To skip a batch and still update, call micro.backward(loss, weight=0).",
            on_another_rank=gathering,
        )
    if turn.finished_window or not gathering:
        pass_.move_window_start(pass_.point_after(turn))


def leave_without_backward(run: Run, accumulator: Accumulator, turn: Turn) -> None:
    """A closing block has ended with no backward. An empty window counts all the same."""
    if turn.counts is not None and accumulator.window.phase is DROPPED:
        return  # its step has raised already
    on_ranks = accumulator.model.replicas.ranks is not None
    gathering = _report_missed(run, turn) if on_ranks else accumulator.is_gathering()
    _refuse_if_counted(run, turn)
    if not gathering:
        run.progress.count_window(turn)


def close_without_backward(run: Run, accumulator: Accumulator, turn: Turn) -> None:
    """A step on a closing batch whose block had no backward: the window is the mean of the rest."""
    window, replicas = accumulator.window, accumulator.model.replicas
    if accumulator.turn is not turn:
        return
    run.guards.before_closing_unaided(accumulator)
    if replicas.ranks is not None:
        _report_missed(run, turn)
    _refuse_if_counted(run, turn)
    if not replicas.adapters:  # only a backward can make a wrapper reduce
        window.close(window.local_totals(), turn)
        window.finish_gradients()
        accumulator.claim_closed_window()


def _report_missed(run: Run, turn: Turn) -> bool:
    """Tell the ranks that this one ran no closing backward. It raises unless none did.

    Returns whether any of them has an open window.
    """
    windows, slot = [each.window for each in run.accumulators.gathering_on_ranks()], turn.slot
    spoiled = any(window.phase is SPOILED for window in windows)
    answer = run.peers.report_missed(turn, slot.steps, slot.place, len(windows), spoiled)
    if answer.spoiled:
        for window in windows:
            window.spoil()
    return answer.weight > 0


def _refuse_if_counted(run: Run, turn: Turn) -> None:
    """A window with totals cannot join the next."""
    if turn.counts is not None:
        run.accumulators.drop_open_windows()
        run.progress.count_window(turn)
        raise AccumulationError(
            "The batch that closes a window was skipped. With totals= the window's losses are "
            "divided by its own totals, so it cannot join the next, and makes no update. Run the "
            "block and its backward on every batch, and filter samples before wrap() sees them."
        )
