"""Warnings for loops that run, but not as the big batch would. Each comes once per loader."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from .. import _private
from .._errors import warn
from .._guesses import loaders
from .._model import HALVES, leaves_of
from .._passes import Pass
from .._position import Slot
from .._run import Run
from .._track import Track

_LONG_WINDOW = 32  # micro-batches; a bf16 sum of this many is about 0.6% off


def _once(run: Run, topic: str, message: str) -> None:
    if topic not in run.warned:
        run.warned.add(topic)
        warn(message)


def batch_norms(model: nn.Module, *, across_ranks_only: bool = False) -> list[str]:
    """The layers that normalise with the statistics of whatever batch they are given."""
    return [
        name or type(norm).__name__
        for name, norm in model.named_modules()
        if isinstance(norm, _private.BatchNorm)
        and (norm.training or norm.running_mean is None)
        and not (across_ranks_only and isinstance(norm, nn.SyncBatchNorm))
    ]


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def on_window_start(run: Run, track: Track, slot: Slot) -> None:
    model = track.model
    topic = f"batch norm {id(model.norms[0])}" if model.norms else None
    if topic and topic not in run.warned and (model.ranks or not slot.closing):
        found = [batch_norms(root, across_ranks_only=slot.closing) for root in model.roots]
        if names := [name for names in found for name in names]:
            _once(
                run,
                topic,
                f"BatchNorm in training mode ({listed(names)}) normalises each micro-batch by its "
                "own statistics, so the result depends on the split. Use GroupNorm or LayerNorm, "
                "put those layers in eval() mode, or keep the micro-batch size fixed.",
            )
    if slot.remaining + 1 >= _LONG_WINDOW and track.window.options.sum_dtype is None:
        if "half" not in run.warned and model.has_dtype(*HALVES):
            _once(
                run,
                "half",
                f"The gradients of {slot.remaining + 1} micro-batches are being summed in bf16 or "
                "fp16, where rounding loses the later ones. Pass "
                "accumulate(..., sum_dtype=torch.float32).",
            )


def on_omitted_weight(run: Run, arrays: list[Any]) -> None:
    for array in arrays:
        if isinstance(array, Tensor):
            labels = array.is_cpu and array.dtype in (torch.int64, torch.int32, torch.int16)
            labels = labels and array.layout is torch.strided and not array.is_nested
        else:
            labels = getattr(getattr(array, "dtype", None), "kind", "") == "i"
        if labels and "labels" not in run.warned and (array == -100).any():
            _once(
                run,
                "labels",
                "The batch has labels of -100, so the loss is probably a mean over tokens, but "
                "without weight= each micro-batch is weighted by its samples, and the update "
                "depends on the split. Pass micro.backward(loss, weight=(labels != -100).sum()).",
            )


def on_training_pass(run: Run, pass_: Pass, loader: Any) -> None:
    if pass_.thread != threading.get_ident() and run.skipped_at_start > 0:
        on_read_ahead(run)
    for sampler in loaders.samplers(loader):
        if isinstance(sampler, DistributedSampler):
            dataset: Any = sampler.dataset
            if (repeats := sampler.total_size - len(dataset)) > 0:
                _once(
                    run,
                    "padding",
                    f"DistributedSampler repeats {repeats} of the {len(dataset)} samples to even "
                    "out the ranks, so they count twice in each epoch. Use a WindowSampler, or "
                    "DistributedSampler(..., drop_last=True).",
                )


def on_read_ahead(run: Run) -> None:
    _once(
        run,
        "read ahead",
        "Something outside wrap() reads batches ahead of the blocks, so window ends and sample "
        "counts belong to later batches than those being trained on. Put wrap() outside it: "
        "wrap(prefetcher(loader), steps).",
    )


def follow_learning_rate(run: Run, optimizer: Optimizer, slot: Slot) -> None:
    """Follow the learning rate from one micro-batch to the next."""
    rate = optimizer.param_groups[0].get("lr")
    last = run.rates.get(id(optimizer))
    if last is None or type(rate) is Tensor or rate == last[0]:  # reading a tensor would wait
        if last is None or last[1] is not slot:
            run.rates[id(optimizer)] = rate, slot, 0, 0
        return
    _, last_slot, moves, in_window = last
    if last_slot is slot:
        return
    moves, in_window = moves + 1, in_window + (slot.global_step == last_slot.global_step)
    run.rates[id(optimizer)] = rate, slot, moves, in_window
    # One move is a plateau scheduler or a hand-set rate; a run of them is a stray scheduler.
    if moves >= 3 and in_window >= 2:
        _once(
            run,
            "learning rate",
            "The learning rate changes on every micro-batch, so the schedule runs `steps` times "
            "too fast. Step the scheduler through micro.step(optimizer, scheduler), or use the "
            "one that loader.gate(optimizer, scheduler) returns.",
        )


def may_use_stepped_model(run: Run, track: Track) -> bool:
    return track.watch.thorough and track.window.open and "early step" not in run.warned


def watch_other_models(run: Run, track: Track, slot: Slot, undo: ExitStack) -> None:
    """Catch this closing block calling a model that has already been stepped."""
    for other in _closed_others(run, track, slot):
        if other.stepped():
            for root in other.model.roots:
                hook = root.register_forward_pre_hook(_Witness(run.calls_to_stepped))
                undo.callback(hook.remove)
    run.calls_to_stepped.clear()


def on_closing_backward(run: Run, track: Track, slot: Slot, loss: Tensor) -> None:
    stepped = [other for other in _closed_others(run, track, slot) if other.stepped()]
    if stepped and (
        run.calls_to_stepped
        or any(id(leaf) in other.model.held for leaf in leaves_of(loss) for other in stepped)
    ):
        _once(
            run,
            "early step",
            "One model was stepped before another's closing backward, which uses it: this "
            "micro-batch sees its new weights and the earlier ones saw the old, so the result "
            "depends on the split. Call both micro.step() after both micro.backward().",
        )


def _closed_others(run: Run, track: Track, slot: Slot) -> list[Track]:
    return [t for t in run.tracks.values() if t is not track and t.window.closed_on is slot]


class _Witness:
    """A forward hook that survives pickling, in case the model is saved inside the block."""

    def __init__(self, calls: set[bool]) -> None:
        self._calls = calls

    def __call__(self, module: nn.Module, args: Any) -> None:
        self._calls.add(True)
