"""`backward_in_chunks`: a forward and a backward for each chunk, and smaller ones if need be."""

import gc
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._arguments import DETACHED, as_chunk_result
from .._batches import arrays_in
from .._errors import AccumulationError
from .._guards.advice import Advice
from .._metrics import weighed
from .._passes import Turn
from .._snapshots import SavedValues, Snapshot
from .._tally import Refusal
from .._torch import version
from .._weighing import weigh
from .._window import Term, Window
from .cutting import Cutter, Rows, Trunk
from .exactness import NormWatch, Probe, identity_of

# The CPU, MPS, cuBLAS and cuDNN raise a plain RuntimeError for a tensor that is too large.
_TOO_LARGE = (
    "out of memory|can't allocate memory|not enough memory|bad_alloc|_alloc_failed|32-bit index|"
    "invalid buffer size|unable to find (a valid cudnn algorithm|an engine)|"
    "cudnn_status_not_supported"
)
_SECOND_PROBE = 100  # updates; while a policy equals its reference, every cut gives one loss
_FIRST_WAIT = 32  # batches, before "auto" tries larger chunks again


@dataclass
class ChunkedBackward:
    """One call. Each chunk is added to the window as a micro-batch would be, through `add`."""

    window: Window
    turn: Turn
    advice: Advice
    add: Callable[[Term], None]
    loss_fn: Callable[[Any], Any]
    cutter: Cutter
    template: Term  # with what all of the call's terms have in common
    exact: bool

    plan: list[Rows] = field(default_factory=list)
    has_added: bool = False
    _rows_running: int = 0  # of the chunk that is being worked on
    _has_weight: bool = False
    _has_graph: bool = False
    _probe: Probe | None = None
    _norms: NormWatch | None = None

    def run(self) -> None:
        self.trunk, is_auto = Trunk(self.cutter.batch), self.cutter.is_auto
        window, turn, replicas = self.window, self.turn, self.window.model.replicas
        # Under "auto" the ranks may fail at different points, so they meet only at the end.
        has_epilogue = bool(self.trunk.leaves) or (is_auto and replicas.ranks is not None)
        loaders = turn.contents  # an unreadable loss is judged by labels, which the loop may make
        turn.contents = [*(loaders or ()), *arrays_in(self.trunk.batch)]
        try:
            if is_auto:
                self._halve_until_it_fits(finishing=not has_epilogue)
            else:
                self._add_chunks(self.cutter.size, self.trunk.batch, finishing=not has_epilogue)
        except BaseException as error:
            if is_auto and replicas.ranks is not None:
                window.lose()
                window.closed_on = turn
                if isinstance(error, Exception):
                    window.model.peers.give_up(turn.steps, turn.place, window.model.serial)
            raise
        else:
            if has_epilogue:
                self._finish_batch()
        finally:
            window.waiting_leaves, turn.contents = (), loaders

    def _finish_batch(self) -> None:
        """One backward through the trunk, if there is one. The window closes just before it."""
        term, loss = replace(self.template, is_padding=True), self.trunk.as_loss()
        zero = torch.zeros_like(self.window.loss())  # on filler, `window_loss` takes its dtype
        term.loss = zero.requires_grad_() if loss is None else loss.to(zero)
        term.hands_on, term.backward = self._has_weight, self.window.model.replicas.last_backward
        self.add(term)

    def _add_chunks(self, chunk_size: int | None, batch: Any, *, finishing: bool) -> None:
        """`finishing`: the last chunk ends the batch, and may close the window and reduce."""
        window, turn, model = self.window, self.turn, self.window.model
        window.waiting_leaves, window.has_chunks = [*self.trunk.leaves.values()], True
        plan = self.plan = self.cutter.plan(chunk_size)
        count = model.chunks_of_all_ranks(len(plan))
        padded = plan + plan[-1:] * (count - len(plan))
        with ExitStack() as hooks:
            self._norms = self._probe = None
            question = identity_of(self.loss_fn), model.history.global_step >= _SECOND_PROBE
            if self.exact and count > 1:
                self._norms = NormWatch(window, hooks)
                if question not in model.history.probed:
                    union = plan[0] + plan[1] if len(plan) > 1 else plan[0]
                    batches = [self.cutter.take(batch, rows) for rows in (*padded[:2], union)]
                    self._probe = Probe(self.loss_fn, batches, model)
            for number, rows in enumerate(padded):
                term = replace(self.template, inputs=self.trunk.with_leaves(self.template.inputs))
                term.to_come = count - number - 1 + count * turn.to_come
                term.is_padding, term.samples = number >= len(plan), len(rows)
                with ExitStack() as switches:
                    if finishing and number == count - 1:
                        term.backward = model.replicas.last_backward
                    else:
                        term.closing = False
                        model.replicas.hold_back(window.options.sync_every_batch, switches)
                    self._rows_running = len(rows)
                    chunk = batch if count == 1 else self.cutter.take(batch, rows)
                    self._add_chunk(term, chunk, number, is_last=number == count - 1)
        if self.exact and count > 1:  # not sooner, as a new attempt forgets the verdict
            model.history.probed.add(question)

    def _add_chunk(self, term: Term, chunk: Any, number: int, *, is_last: bool) -> None:
        """A function of its own, so that nothing of one chunk is alive during the next."""
        window, model = self.window, self.window.model
        statistics = SavedValues(model.statistics()) if model.norms else None
        torch.clear_autocast_cache()  # a cached cast belongs to the last chunk's graph
        loss, given, metrics = as_chunk_result(self.loss_fn(chunk))
        self._has_graph |= loss.requires_grad
        # A chunk may rightly have nothing to score, but not a whole batch that weighs something.
        if is_last and not self._has_graph and (self._has_weight or given != 0):
            raise ValueError(DETACHED.format(loss=loss))
        term.loss, term.metrics = loss.requires_grad_() if loss.grad_fn is None else loss, metrics
        term.weight = float(term.samples) if given is None else given
        term.weight_is_given = given is not None
        if term.is_padding or self.turn.filler:
            term.weight, term.metrics, self._probe = 0.0, weighed(metrics, 0.0), None
        elif given is None and term.weight:
            term.is_unprobed = self._probe is not None and not self._probe.results
            weigh(term, self.turn, window, self.advice)
        elif not given and self.turn.counts is not None:  # it leaves out nothing if its sum is 0
            term.is_padding = bool(loss == 0)

        if not number and self.trunk.leaves and model.replicas.fsdp:
            model.replicas.fsdp.check_trunk(loss, self.trunk.leaves)
        if self._norms is not None:
            self._norms.check()
        if self._probe is not None and number < 2 and self._probe.finds_fault(term):
            window.refuse(Refusal.CHUNKS_DO_NOT_ADD_UP)

        self.add(term)
        self.has_added = True
        if isinstance(term.weight, Tensor) or term.weight:
            self._has_weight = True
        elif statistics is not None:
            statistics.restore()

    def _halve_until_it_fits(self, *, finishing: bool) -> None:
        window, history, cutter = self.window, self.window.model.history, self.cutter
        size = known = history.chunk_size_that_fits
        history.batches_since_failure += 1
        if size and size < cutter.rows and history.batches_since_failure > history.wait_to_grow:
            size *= 2
        snapshot = Snapshot(window.model)
        tensors = [each for each in arrays_in(self.trunk.batch) if isinstance(each, Tensor)]
        versions = [*map(version, tensors)]
        while True:
            try:
                batch = cutter.take(self.trunk.batch, [*range(cutter.rows)])
                self._add_chunks(size, batch, finishing=finishing)
                break
            except Exception as error:
                if self._rows_running <= 1 or not _is_too_large(error):
                    raise
            # Outside the handler, whose traceback holds the failed chunk's tensors.
            if versions != [*map(version, tensors)]:
                raise AccumulationError(
                    'loss_fn changed its chunk in place, so "auto" cannot start again with smaller '
                    "ones. Write x = x / 255 rather than x /= 255, or edit the batch beforehand."
                )
            size = (self._rows_running + 1) // 2
            history.batches_since_failure = 0
            if known is not None and known < self._rows_running:  # it has tried to grow, in vain
                size, history.wait_to_grow = known, 2 * history.wait_to_grow
            else:  # this batch may be an outlier, which must not slow the rest of the run
                history.wait_to_grow = _FIRST_WAIT
            history.chunk_size_that_fits = size
            window.rewind()
            self.trunk.drop_grads()
            self.has_added = self._has_weight = False
            _free_failed_attempt(window.model.devices())
            snapshot.restore()
        snapshot.note_writes()
        history.chunk_size_that_fits = size


def _is_too_large(error: Exception) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and bool(re.search(_TOO_LARGE, str(error).lower()))


def _free_failed_attempt(devices: set[torch.device]) -> None:
    for device in devices:  # the engine keeps what a dead backward had yet to do, until another
        (torch.ones((), device=device, requires_grad=True) * 1).backward()  # type: ignore[no-untyped-call]
    gc.collect()
    for device in devices:  # cuDNN and cuBLAS cannot use what torch's allocator has cached
        if device.type != "meta":
            getattr(torch.get_device_module(device), "empty_cache", lambda: None)()
