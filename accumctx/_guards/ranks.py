"""Errors for models and settings that would let the ranks drift apart."""

from __future__ import annotations

from collections.abc import Collection

from .._core.accumulator import Accumulator
from .._core.passes import Pass
from .._core.run import Run
from .._data import PlannedSource
from .._distributed.adapter import Adapter, Reduced
from .._distributed.fsdp import FSDPAdapter
from .._errors import AccumulationError
from .._world import world


def check_sampler_is_local(run: Run, pass_: Pass, accumulator: Accumulator) -> None:
    source = pass_.feed.source
    alone = run.peers.ranks is None and accumulator.model.replicas.ranks is None
    if alone and world()[1] > 1 and isinstance(source, PlannedSource) and source.world_size > 1:
        raise AccumulationError(
            f"The WindowSampler shares each window among {source.world_size} ranks, but nothing "
            "averages this model's gradients over them. Pass the DDP or FSDP model to "
            "accumulate(), or build the sampler with rank=0, world_size=1."
        )


def check_settings(run: Run, accumulator: Accumulator) -> None:
    replicas, options = accumulator.model.replicas, accumulator.window.options
    ranks, first = replicas.ranks, run.peers.ranks
    if ranks is not None and first is not None and ranks.members != first.members:
        raise AccumulationError(
            f"This model spans ranks {ranks.members}, but the loader's first spans "
            f"{first.members}, so they cannot share windows. Give each its own wrapped loader."
        )
    keeps_own_sums = any(not adapter.reduces_whole_sum for adapter in replicas.adapters)
    if keeps_own_sums and options.sum_dtype is not None and options.sync_every_batch is False:
        raise AccumulationError(
            "With sync_every_batch=False FSDP keeps its own sums, and sum_dtype= would do nothing. "
            "Use MixedPrecisionPolicy(reduce_dtype=torch.float32), or leave sync_every_batch out."
        )


def fault_in_reduction(accumulator: Accumulator, closing: bool, may_reduce: bool) -> str | None:
    """After a backward: what is wrong, unless the wrappers reduced when it was safe and needed."""
    model = accumulator.model
    for adapter in model.replicas.adapters:
        if adapter.reduced is Reduced.SOME:
            return _describe_partial_reduction(adapter)
        if model.replicas.ranks is None:
            continue
        if closing and adapter.reduced is Reduced.NOTHING:
            if any(param.grad is not None for param in adapter.params):
                return (
                    "DDP did not average the gradients in the closing backward, so the ranks would "
                    "drift apart. In every block, call the DDP wrapper itself (not .module), "
                    "outside any no_sync() of your own. If it is one of several that the batches "
                    "choose among, put them all in one DDP with find_unused_parameters=True."
                )
        unforeseen = adapter.reduced is Reduced.ALL and not may_reduce and not closing
        if unforeseen and accumulator.window.uses_fp16:
            return (
                "DDP averaged gradients in mid-window, while the ranks had scaled them "
                "differently. It does so after a forward outside the block: move that forward "
                "into the block, or run it under torch.no_grad()."
            )
    # What the loss reaches outside `model` may be a loss network, so that waits for the step.
    return fault_in_averaging(accumulator, model.held) if closing else None


def fault_in_averaging(accumulator: Accumulator, trained: Collection[int]) -> str | None:
    """What is wrong, if a tensor with one of these ids has a gradient of this rank's alone."""
    model = accumulator.model
    for param in model.replicas.not_averaged(model.params) if model.replicas.ranks else ():
        if param.grad is not None and id(param) in trained:
            return (
                f"The loss trains {model.name(param)}, which DDP or FSDP does not average, so "
                "the ranks would drift apart. Put it inside the wrapped module, and wrap again "
                "after unfreezing or replacing a layer. If it is not meant to train, call "
                "requires_grad_(False) on it."
            )
    return None


def _describe_partial_reduction(adapter: Adapter) -> str:
    if isinstance(adapter, FSDPAdapter):
        return (
            "FSDP has not reduced some gradients in the closing backward, so the update would "
            "lack them. Remove your own set_requires_gradient_sync(); if a module takes no "
            "part in the closing batch, leave sync_every_batch out."
        )
    return (
        "Some parameters of the DDP module got no gradient in a synchronising backward, "
        "so DDP has not averaged the others and the ranks would drift apart. Build it "
        "with DistributedDataParallel(..., find_unused_parameters=True)."
    )
