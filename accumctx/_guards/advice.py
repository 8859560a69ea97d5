"""Warnings for loops that run, but not as the big batch would. Each comes once for a loader."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from .._batches import arrays_in
from .._core.accumulator import Accumulator
from .._core.passes import Pass
from .._core.progress import Turn
from .._core.rules import Slot
from .._core.window import Term
from .._errors import warn
from .._guesses.loaders import samplers
from .._torch import HALVES, BatchNorm

_LONG_WINDOW = 32  # micro-batches; a bf16 sum of this many is about 0.6% off


class Advice:
    """Remembers what has been said, and the little that it needs in order to know what to say."""

    def __init__(self) -> None:
        self.looks_for_labels = True  # until the run's first window ends
        self._topics: set[str] = set()
        self._arrays: weakref.WeakKeyDictionary[Turn, list[Any]] = weakref.WeakKeyDictionary()
        self._idle_rests = 0

    def has_warned(self, topic: str) -> bool:
        return topic in self._topics

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    # The model

    def check_model(self, accumulator: Accumulator, slot: Slot) -> None:
        """At the start of a window."""
        model, batches = accumulator.model, slot.batches_to_come + 1
        if model.norms and (model.replicas.ranks or not slot.closing):
            self._check_batch_norm(accumulator, one_batch=slot.closing)
        if batches >= _LONG_WINDOW and accumulator.window.options.sum_dtype is None:
            if not self.has_warned("half") and model.trains_dtype(*HALVES):
                self.warn_once(
                    "half",
                    f"The gradients of {batches} micro-batches are being summed in bf16 or fp16, "
                    "where rounding loses the later ones. Pass "
                    "accumulate(..., sum_dtype=torch.float32).",
                )

    def _check_batch_norm(self, accumulator: Accumulator, *, one_batch: bool) -> None:
        topic = f"batch norm {id(accumulator.model.norms[0])}"
        if self.has_warned(topic):
            return
        roots = accumulator.model.roots
        if names := [n for root in roots for n in batch_norms(root, across_ranks_only=one_batch)]:
            self.warn_once(
                topic,
                f"BatchNorm in training mode ({listed(names)}) normalises each micro-batch by its "
                "own statistics, so the result depends on the split. Use GroupNorm or LayerNorm, "
                "put those layers in eval() mode, or keep the micro-batch size fixed.",
            )

    # The data

    def keep_arrays(self, pass_: Pass, turn: Turn) -> None:
        """Now, as the loop may pop its labels from the batch."""
        if self.looks_for_labels:
            self._arrays[turn] = arrays_in(pass_.feed.batch)

    def note_window_finished(self) -> None:
        self.looks_for_labels = False
        self._arrays.clear()

    def check_labels(self, turn: Turn, term: Term) -> None:
        """For a loss that was given no weight."""
        if term.reduction != "mean" or turn.slot.filler or self.has_warned("labels"):
            return
        if any(map(_has_ignored_labels, self._arrays.get(turn, ()))):
            self.warn_once(
                "labels",
                "The batch has labels of -100, so the loss is probably a mean over tokens, but "
                "without weight= each micro-batch is weighted by its samples, and the update "
                "depends on the split. Pass micro.backward(loss, weight=(labels != -100).sum()).",
            )

    def check_sampler_padding(self, loader: Any) -> None:
        for sampler in samplers(loader):
            if isinstance(sampler, DistributedSampler):
                dataset: Any = sampler.dataset
                if (repeats := sampler.total_size - len(dataset)) > 0:
                    self.warn_once(
                        "padding",
                        f"DistributedSampler repeats {repeats} of the {len(dataset)} samples to "
                        "even out the ranks, so they count twice in each epoch. Use a "
                        "WindowSampler, or DistributedSampler(..., drop_last=True).",
                    )

    def warn_of_read_ahead(self) -> None:
        self.warn_once(
            "read ahead",
            "Something outside wrap() reads batches ahead of the blocks, so window ends and sample "
            "counts belong to later batches than those being trained on. Put wrap() outside it: "
            "wrap(prefetcher(loader), steps).",
        )

    def check_idle_rest(self, pass_: Pass) -> None:
        """An evaluation, or a loop that skips all of it. They look alike until it is repeated."""
        if not (pass_.start.loaded and torch.is_grad_enabled()):
            return
        self._idle_rests += 1
        if self._idle_rests == 2:
            warn(
                "The rest of the resumed pass has been read twice with no block. Like an "
                "evaluation, that leaves it pending, so training will never get past it. Skip a "
                "batch with micro.backward(loss, weight=0) rather than `continue`. If these were "
                "evaluations, run them under torch.no_grad()."
            )

    def note_restarted(self) -> None:
        self._idle_rests = 0


def batch_norms(model: nn.Module, *, across_ranks_only: bool = False) -> list[str]:
    """The layers that normalise with the statistics of whatever batch they are given."""
    return [
        name or type(norm).__name__
        for name, norm in model.named_modules()
        if isinstance(norm, BatchNorm)
        and (norm.training or norm.running_mean is None)
        and not (across_ranks_only and isinstance(norm, nn.SyncBatchNorm))
    ]


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _has_ignored_labels(array: Any) -> bool:
    if isinstance(array, Tensor):
        may_be_labels = array.is_cpu and array.dtype in (torch.int64, torch.int32, torch.int16)
        may_be_labels = may_be_labels and array.layout is torch.strided and not array.is_nested
    else:
        may_be_labels = getattr(getattr(array, "dtype", None), "kind", "") == "i"
    return may_be_labels and bool((array == -100).any())
