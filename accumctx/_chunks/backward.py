"""`backward_in_chunks`: a forward and a backward for each chunk, and smaller ones if need be."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import _randomness
from .._arguments import as_chunk_result
from .._buffers import SavedValues
from .._distributed.ranks import Occasion
from .._guards.advice import Advice
from .._metrics import weighed
from .._passes import Turn
from .._window import Term, Window
from .cutting import Cutter, Rows
from .snapshots import SideEffects, Snapshot

# The CPU, MPS, cuBLAS and cuDNN raise a plain RuntimeError when memory runs out.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "_alloc_failed",
)


class ChunkedBackward:
    """One call. Each chunk is added to the window as a micro-batch would be, through `add`."""

    def __init__(
        self,
        window: Window,
        turn: Turn,
        advice: Advice,
        add: Callable[[Term], None],
        loss_fn: Callable[[Any], Any],
        cutter: Cutter,
        reduction: str,
    ) -> None:
        self.plan: list[Rows] = []
        self._window, self._turn, self._advice, self._add = window, turn, advice, add
        self._loss_fn, self._cutter, self._reduction = loss_fn, cutter, reduction
        self._replicas = window.model.replicas
        self._rows_running = 0  # of the chunk that is being worked on
        self.has_added = False

    def add_chunks(self, chunk_size: int | None, *, finishing: bool) -> None:
        """`finishing`: the last chunk ends the batch, and may close the window and reduce."""
        plan = self.plan = self._cutter.plan(chunk_size)
        count = len(plan)
        if self._replicas.is_sharded():  # every forward holds collectives, so all need as many
            count = int(self._replicas.largest(count, Occasion.COUNTING_CHUNKS))
        window, turn = self._window, self._turn
        if count > 1:
            self._advice.check_batch_norm(window.model)
        # A rank with several chunks keeps fp32 sums of its own, so one with one chunk must too.
        window.has_chunks = True
        for number in range(count):
            rows = plan[number] if number < len(plan) else plan[0][:1]
            to_come = count - number - 1 + count * turn.to_come
            is_last = finishing and number == count - 1
            with ExitStack() as switches:
                if not is_last:
                    self._replicas.hold_back(window.options.sync_every_batch, switches)
                self._add_chunk(rows, number >= len(plan), is_last and turn.closing, to_come)

    def _add_chunk(self, rows: Rows, is_repeat: bool, closing: bool, to_come: int) -> None:
        """A function of its own, so that nothing of one chunk is alive during the next."""
        model, self._rows_running = self._window.model, len(rows)
        statistics = SavedValues(model.statistics()) if model.norms else None
        torch.clear_autocast_cache()  # a cached cast belongs to the last chunk's graph
        loss, given, metrics = as_chunk_result(self._loss_fn(self._cutter.take(rows)), model)
        weight = float(len(rows)) if given is None else given
        if is_repeat or self._turn.filler:
            weight, metrics = 0.0, weighed(metrics, 0.0)
        term = Term(loss, weight, self._reduction, given is not None, closing, to_come)
        term.metrics, term.is_padding, term.samples = metrics, is_repeat, len(rows)
        self._add(term)
        self.has_added = True
        if statistics is not None and not isinstance(term.weight, Tensor) and not term.weight:
            statistics.restore()

    # chunk_size="auto"

    def with_largest_that_fits(self, switches: ExitStack) -> None:
        """The ranks may run out of memory at different points, so they meet only at the end."""
        window, turn, replicas = self._window, self._turn, self._replicas
        replicas.defer_reduction(switches)
        try:
            self._halve_until_it_fits(finishing=replicas.ranks is None)
        except BaseException as error:
            if replicas.ranks is not None:
                window.lose()
                window.closed_on = turn
                if isinstance(error, Exception):
                    window.model.peers.give_up(turn.steps, turn.place, window.model.serial)
            raise
        if replicas.ranks is not None:
            nothing = torch.zeros_like(window.loss(), requires_grad=True)
            self._add(Term(nothing, 0.0, self._reduction, True, True, 0, is_padding=True))

    def _halve_until_it_fits(self, *, finishing: bool) -> None:
        window, history = self._window, self._window.model.history
        effects = SideEffects(window.model)
        snapshot, generators = Snapshot(effects), _randomness.get_state(beyond_torch=True)
        while True:
            try:
                self.add_chunks(history.chunk_size_that_fits, finishing=finishing)
                return
            except Exception as error:
                if self._rows_running <= 1 or not _is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed chunk's tensors.
            history.chunk_size_that_fits = (self._rows_running + 1) // 2
            window.rewind()
            self.has_added = False
            _free_failed_graph(effects.devices)
            snapshot.restore()
            _randomness.set_state(generators)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(w in str(error).lower() for w in _OUT_OF_MEMORY)


def _free_failed_graph(devices: set[torch.device]) -> None:
    """The engine keeps what a dead backward had yet to do, until it runs another."""
    for device in devices:
        (torch.ones((), device=device, requires_grad=True) * 1).backward()  # type: ignore[no-untyped-call]
    gc.collect()
