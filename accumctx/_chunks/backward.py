"""`backward_in_chunks`: a forward and a backward for each chunk, and smaller ones if need be."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _randomness, _torch
from .._arguments import as_chunk_result
from .._buffers import SavedValues
from .._core.accumulator import Accumulator
from .._core.metrics import weighed
from .._core.progress import Turn
from .._core.run import Run
from .._core.window import Term
from .._distributed.ranks import Occasion
from .._guesses.memory import is_out_of_memory
from .cutting import Cutter, Rows
from .snapshots import SideEffects, Snapshot


class ChunkedBackward:
    """One call. Each chunk is added to the window as a micro-batch would be, through `add`."""

    def __init__(
        self,
        run: Run,
        accumulator: Accumulator,
        turn: Turn,
        add: Callable[[Term], None],
        loss_fn: Callable[[Any], Any],
        cutter: Cutter,
        reduction: str,
    ) -> None:
        self.plan: list[Rows] = []
        self._run, self._accumulator, self._turn, self._add = run, accumulator, turn, add
        self._loss_fn, self._cutter, self._reduction = loss_fn, cutter, reduction
        self._replicas = accumulator.model.replicas
        self._rows_running = 0  # of the chunk that is being worked on
        self.has_added = False
        # Where an attempt can be taken back: the plain tensors that its loss reaches.
        self._plain_leaves: weakref.WeakValueDictionary[int, Tensor] | None = None

    def with_fixed_caps(self, chunk_size: int | None, may_reduce: bool) -> None:
        try:
            self._add_chunks(chunk_size, may_reduce, finishing=True)
        except BaseException:
            if self.has_added:  # part of a batch is no more use than part of a backward
                self._accumulator.window.note_backward_died(self._turn)
            raise

    def _add_chunks(self, chunk_size: int | None, may_reduce: bool, *, finishing: bool) -> None:
        """`finishing`: the last chunk ends the batch, and may close the window and reduce."""
        plan = self.plan = self._cutter.plan(chunk_size)
        count = len(plan)
        if self._replicas.is_sharded():  # every forward holds collectives, so all need as many
            count = int(self._replicas.largest(count, Occasion.COUNTING_CHUNKS))
        self._run.guards.chunks_planned(self._accumulator, self._turn, self._cutter.batch, count)
        self._accumulator.window.note_chunks()
        every_batch = self._accumulator.window.options.sync_every_batch
        for number in range(count):
            rows = plan[number] if number < len(plan) else plan[0][:1]
            to_come = count - number - 1 + count * self._turn.slot.batches_to_come
            is_last = finishing and number == count - 1
            with ExitStack() as switches:
                reduces = may_reduce if is_last else self._replicas.hold_back(every_batch, switches)
                closing = is_last and self._turn.slot.closing
                self._add_chunk(rows, number >= len(plan), closing, to_come, reduces)

    def _add_chunk(
        self, rows: Rows, is_repeat: bool, closing: bool, to_come: int, may_reduce: bool
    ) -> None:
        """A function of its own, so that nothing of one chunk is alive during the next."""
        model, self._rows_running = self._accumulator.model, len(rows)
        statistics = SavedValues(model.statistics()) if model.norms else None
        torch.clear_autocast_cache()  # a cached cast belongs to the last chunk's graph
        loss, given, metrics = as_chunk_result(self._loss_fn(self._cutter.take(rows)), model)
        weight = float(len(rows)) if given is None else given
        if is_repeat or self._turn.slot.filler:
            weight, metrics = 0.0, weighed(metrics, 0.0)
        term = Term(loss, weight, self._reduction, given is not None, closing, to_come, may_reduce)
        if self._plain_leaves is not None and not self.has_added:
            plain = (leaf for leaf in _torch.leaves_of(loss) if not isinstance(leaf, nn.Parameter))
            self._plain_leaves.update({id(leaf): leaf for leaf in plain})
        self._add(replace(term, metrics=metrics, is_padding=is_repeat))
        self.has_added = True
        if statistics is not None and not weight:
            statistics.restore()

    # chunk_size="auto"

    def with_largest_that_fits(self, switches: ExitStack) -> None:
        """The ranks may run out of memory at different points, so they meet only at the end."""
        accumulator, turn, replicas = self._accumulator, self._turn, self._replicas
        replicas.defer_reduction(switches)
        try:
            self._halve_until_it_fits(finishing=replicas.ranks is None)
        except BaseException as error:
            if self.has_added or replicas.ranks is not None:
                accumulator.window.note_backward_died(turn)
            if isinstance(error, Exception):
                replicas.give_up(turn.slot.steps, turn.slot.place, accumulator.serial)
            raise
        if replicas.ranks is not None:
            nothing = torch.zeros_like(accumulator.window.loss(), requires_grad=True)
            self._add(Term(nothing, 0.0, self._reduction, True, True, 0, True, is_padding=True))

    def _halve_until_it_fits(self, *, finishing: bool) -> None:
        accumulator, history = self._accumulator, self._accumulator.chunk_history
        effects = SideEffects(accumulator.model)
        snapshot, generators = Snapshot(effects), _randomness.get_state(beyond_torch=True)
        self._plain_leaves = weakref.WeakValueDictionary()
        while True:
            try:
                self._add_chunks(history.size_that_fits, True, finishing=finishing)
                return
            except Exception as error:
                if self._rows_running <= 1 or not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed chunk's tensors.
            history.note_too_large(self._rows_running)
            accumulator.rewind_window()
            for leaf in self._plain_leaves.values():  # the model may not know of them yet
                leaf.grad = None
            self.has_added = False
            self._run.guards.window_rewound(accumulator)
            _free_failed_graph(effects.devices)
            snapshot.restore()
            _randomness.set_state(generators)


def _free_failed_graph(devices: set[torch.device]) -> None:
    """The engine keeps what a dead backward had yet to do, until it runs another."""
    for device in devices:
        (torch.ones((), device=device, requires_grad=True) * 1).backward()  # type: ignore[no-untyped-call]
    gc.collect()
