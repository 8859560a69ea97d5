"""Everything that stops or warns a loop that would train wrongly.

Guards only look: they read, warn, raise or spoil a window, and the core reads nothing of theirs.
Each message says what was seen, what it would do to training, and what to type.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from .._core.accumulator import Accumulator
from .._core.observer import Observer
from .._core.optimizers import params_by_id
from .._core.passes import Pass
from .._core.progress import Turn
from .._core.run import Run
from .._core.window import EMPTY, Options, Term
from . import blocks, ranks
from .advice import Advice
from .chunks import check_same_outputs
from .early_steps import EarlySteps
from .gradients import GradientWatch
from .learning_rate import RateWatch
from .optimizers import check_mid_window_step, check_outsider
from .scaling import ScaleWatch
from .updates import UnsteppedWindows, Wrappers
from .weights import WeightWatch


class _ModelGuards:
    """The guards that remember something of one model."""

    def __init__(self, advice: Advice) -> None:
        self.gradients = GradientWatch()
        self.scale = ScaleWatch()
        self.unstepped = UnsteppedWindows(advice)


class Guards(Observer):
    """One loader's guards. This class says which of them look at each moment."""

    def __init__(self) -> None:
        self._advice = Advice()
        self._early_steps = EarlySteps(self._advice)
        self._weights = WeightWatch(self._advice)
        self._wrappers = Wrappers(self._advice)
        self._models: dict[int, _ModelGuards] = {}  # by serial
        self._rates: dict[int, RateWatch] = {}  # by the id of the optimizer
        self._step_called_on: Turn | None = None

    def __reduce__(self) -> tuple[type[Guards], tuple[()]]:
        return Guards, ()  # only a loader that has not trained is copied

    # Passes

    @override
    def first_batch_read(self, pass_: Pass, turn: Turn) -> None:
        self._weights.keep_arrays(pass_, turn)

    @override
    def training_began(self, run: Run, pass_: Pass, accumulator: Accumulator) -> None:
        self._advice.check_sampler_padding(pass_.feed.source.loader)
        ranks.check_sampler_is_local(run, pass_, accumulator)

    @override
    def read_ahead_seen(self) -> None:
        self._advice.warn_of_read_ahead()

    @override
    def pass_ran_out(self, run: Run, pass_: Pass) -> None:
        self._advice.check_idle_rest(pass_)

    @override
    def closing_batch_left(self, accumulator: Accumulator) -> None:
        if self._weights.wants_every_batch:
            self._weights.note_window_finished()
        guards = self._models[accumulator.serial]
        guards.gradients.release()
        if guards.scale.loops_scaler is None:  # whose skips would look like missed steps
            guards.unstepped.note_window_left(accumulator)
        shows_its_optimizers = accumulator.stepped_by_us or accumulator.steps.hook_has_fired
        if accumulator.model.adopted and not shows_its_optimizers:
            self._check_averaged(accumulator, accumulator.model.adopted)

    @override
    def restarted(self) -> None:
        for guards in self._models.values():
            guards.gradients.release()
        self._advice.note_restarted()

    # Blocks

    @override
    def before_window(self, run: Run, accumulator: Accumulator, turn: Turn) -> None:
        if accumulator.serial not in self._models:
            serials = {each.serial for each in run.accumulators.values()}  # it forgets idle ones
            self._models = {n: guards for n, guards in self._models.items() if n in serials}
            self._models[accumulator.serial] = _ModelGuards(self._advice)
        blocks.check_gradients_are_free(run, accumulator, turn)

    @override
    def block_entered(
        self, run: Run, accumulator: Accumulator, turn: Turn, options: Options
    ) -> None:
        window = accumulator.window
        if window.phase is EMPTY:
            self._models[accumulator.serial].gradients.start_window(thorough=accumulator.thorough)
            if accumulator.model.replicas.adapters:
                ranks.check_settings(run, accumulator)
            self._advice.check_model(accumulator, turn.slot)
        elif options is not window.options:
            blocks.check_options(window, options)
        if turn.slot.closing and len(run.accumulators) > 1:
            self._early_steps.watch_forwards(run, accumulator, turn)

    @override
    def before_backward(
        self, run: Run, accumulator: Accumulator, turn: Turn, term: Term, weight: float | None
    ) -> None:
        window = accumulator.window
        if weight is not None:
            blocks.check_further_backward(accumulator, term.weight, weight)
        elif self._weights.wants_every_batch:
            self._weights.check(window, turn, term)
        if window.begun and (
            term.reduction != window.reduction or term.weight_is_given != window.weights_are_given
        ):
            blocks.check_weighing(window, term)
        self._models[accumulator.serial].gradients.check_untouched(
            accumulator, closing=term.closing
        )
        if term.closing and len(run.accumulators) > 1:
            self._early_steps.check_closing_backward(run, accumulator, turn, term.loss)
        if not window.begun:
            if window.scaler is not None:
                blocks.check_not_scaled(window, term.loss)
            elif accumulator.thorough:
                self._models[accumulator.serial].scale.look_at_first_loss(term.loss)

    @override
    def after_backward(self, accumulator: Accumulator, term: Term) -> None:
        watch = self._models[accumulator.serial].gradients
        if accumulator.model.replicas.adapters:
            if fault := ranks.fault_in_reduction(accumulator, term.closing, term.may_reduce):
                watch.fail(accumulator, fault)
        watch.record(accumulator, closing=term.closing)
        if term.closing and accumulator.thorough:
            self._models[accumulator.serial].scale.note_closed(accumulator)
            self._wrappers.check_per_sample_gradients(accumulator)

    @override
    def block_left(self, run: Run, accumulator: Accumulator, turn: Turn, skipped: bool) -> None:
        if self._early_steps.hooks:
            self._early_steps.stop_watching(accumulator)
        if skipped:  # else the next backward will look
            self._models[accumulator.serial].gradients.check_untouched(accumulator, closing=False)
        # A loop may call micro.step only `if micro.sync_gradients:`.
        update = accumulator.update
        if update is not None and self._step_called_on is not turn and not turn.interrupted:
            self.step_called(run, turn, update.optimizers[0])

    # Chunks

    @override
    def chunks_planned(self, accumulator: Accumulator, turn: Turn, batch: Any, count: int) -> None:
        is_split = count > 1 or turn.slot.steps > 1 or accumulator.model.replicas.size > 1
        self._weights.note_cut(turn, batch if is_split else None)
        self._advice.check_chunks(accumulator, count)

    @override
    def window_rewound(self, accumulator: Accumulator) -> None:
        self._models[accumulator.serial].gradients.start_window(thorough=accumulator.thorough)

    @override
    def before_chunked_forward(self, accumulator: Accumulator, turn: Turn, count: int) -> None:
        self._advice.check_chunks(accumulator, count)
        self._advice.check_batch_is_its_window(turn.slot)

    @override
    def after_second_forward(self, first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
        check_same_outputs(first, second)

    # Steps

    @override
    def step_called(self, run: Run, turn: Turn, optimizer: Optimizer) -> None:
        self._step_called_on = turn
        watch = self._rates.get(id(optimizer))
        if watch is None:
            watch = self._rates[id(optimizer)] = RateWatch(self._advice)
        if optimizer.param_groups[0].get("lr") is not watch.steady_rate:
            watch.look(optimizer, turn, run.progress)

    @override
    def before_closing_unaided(self, accumulator: Accumulator) -> None:
        watch = self._models[accumulator.serial].gradients
        watch.check_untouched(accumulator, closing=True)
        if not accumulator.model.replicas.adapters:
            watch.release()

    @override
    def before_unscale(self, ready: list[Accumulator], outsiders: list[Tensor]) -> None:
        for each in ready:
            self._models[each.serial].gradients.check_untouched(each, closing=True)
        for param in outsiders:
            check_outsider(param, has_window=bool(ready))

    @override
    def before_step(self, accumulator: Accumulator, optimizers: list[Optimizer]) -> None:
        guards = self._models[accumulator.serial]
        guards.gradients.check_not_wiped(accumulator)
        for optimizer in optimizers if accumulator.thorough else ():
            guards.scale.check_own_step(accumulator, optimizer)
        if accumulator.model.adopted:
            self._check_averaged(accumulator, params_by_id(optimizers))

    @override
    def after_own_step(
        self, accumulators: list[Accumulator], optimizer: Optimizer, was_reported: bool
    ) -> None:
        if was_reported or not any(each.has_stepped() for each in accumulators):
            self._wrappers.check_optimizer_stepped(optimizer, was_reported)

    @override
    def before_scheduler(self, scheduler: Any) -> None:
        self._wrappers.before_scheduler(scheduler)

    @override
    def after_scheduler(self, scheduler: Any) -> None:
        self._wrappers.after_scheduler(scheduler)

    @override
    def before_raw_step(
        self, run: Run, accumulator: Accumulator, optimizer: Optimizer, keywords: dict[str, Any]
    ) -> None:
        guards = self._models.get(accumulator.serial)
        if guards is None:  # its first block raised as it was entered
            return
        if accumulator.is_gathering():
            check_mid_window_step(run, accumulator, optimizer, guards.gradients)
        elif accumulator.closed_on_current_batch():
            if accumulator.thorough and accumulator.is_in_running_pass():
                guards.scale.check_raw_step(accumulator, optimizer, keywords)
            if accumulator.model.adopted:
                self._check_averaged(accumulator, params_by_id([optimizer]))

    def _check_averaged(self, accumulator: Accumulator, trained: Collection[int]) -> None:
        if fault := ranks.fault_in_averaging(accumulator, trained):
            self._models[accumulator.serial].gradients.fail(accumulator, fault)
