"""Warnings for loops that run, but not as the big batch would. Each comes once for a loader."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DistributedSampler

from .._core.accumulator import Accumulator
from .._core.passes import Pass
from .._core.rules import Slot
from .._data import samplers
from .._errors import warn
from .._norms import batch_norms
from .._torch import HALVES

_LONG_WINDOW = 32  # micro-batches; a bf16 sum of this many is about 0.6% off
BATCH_NORM_REMEDY = (
    "Use GroupNorm or LayerNorm, or put those layers in eval() mode, with "
    "track_running_stats=True and before any torch.jit.trace."
)


class Advice:
    """Remembers what has been said, and the little that it needs in order to know what to say."""

    def __init__(self) -> None:
        self._topics: set[str] = set()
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

    def check_chunks(self, accumulator: Accumulator, count: int) -> None:
        if count > 1 and accumulator.model.norms:
            self._check_batch_norm(accumulator, one_batch=False)

    def check_batch_is_its_window(self, slot: Slot) -> None:
        if slot.micro_step or not slot.closing:
            self.warn_once(
                "chunked forward",
                "This window has several micro-batches, and only the samples of one batch meet in "
                "its loss, so the update is not the big batch's. Make the batch the whole window, "
                "with steps=1, and let forward_in_chunks() cut it.",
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
                "own statistics, so the result depends on the split. " + BATCH_NORM_REMEDY,
            )

    # The data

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


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
