"""The ranks of one `evaluate`: who they are, how they keep in step, and what must be put back."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import AccumulationError
from .._snapshots import SavedValues
from .._torch import world
from .fsdp import fsdp_among
from .group import copy_from_first_rank
from .peers import Peers
from .ranks import Occasion, Ranks


class Evaluators:
    """`shares` is among how many ranks the loader says that it is shared out, if it does."""

    def __init__(
        self,
        modules: list[nn.Module],
        devices: set[torch.device],
        group: Any,
        peers: Peers,
        shares: int | None,
    ) -> None:
        self._ddps: list[Any] = [m for m in modules if isinstance(m, DistributedDataParallel)]
        self._fsdp, device = fsdp_among(modules), next(iter(devices), None)
        ranks = peers.ranks or peers.group
        if group is not None:
            ranks = Ranks.of_group(group, device)
        elif self._fsdp is not None:
            ranks = self._fsdp.ranks
        elif self._ddps:
            ranks = Ranks.of_group(self._ddps[0].process_group, device)
        elif ranks is None and shares == world()[1] > 1:
            ranks = Ranks.of_group(dist.group.WORLD, device)
        elif ranks is None and world()[1] > 1 and shares != 1:
            raise AccumulationError(
                "Neither the model nor the loader shows which ranks share this evaluation. Pass "
                "group=dist.group.WORLD, or the data-parallel group. For one rank to evaluate "
                "alone, pass a group that has only that rank."
            )
        self.ranks = ranks if ranks is not None and ranks.size > 1 else None
        self.meet_in_forward = self.ranks is not None and self._fsdp is not None
        self._has_stopped = False  # by an error that all ranks know of

    def prepare(self, undo: ExitStack) -> None:
        """Until `undo` closes, the wrappers may be used without a trace."""
        if self._fsdp is not None:
            self._fsdp.keep_sharding(undo)
        for ddp in self._ddps:
            # A forward with no graph would spend the broadcast that the next window is owed.
            undo.callback(
                setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync
            )
            ddp.require_forward_param_sync = False
        if self.ranks is not None:
            self._vote(has_batch=True, has_spare=True)  # or a missing rank would go unnoticed
            if buffers := [buffer for ddp in self._ddps for buffer in ddp.modules_buffers]:
                undo.callback(SavedValues(buffers).restore)
                copy_from_first_rank(self.ranks, buffers)

    def go_on(self, *, has_batch: bool, has_spare: bool) -> bool:
        """Whether this rank is to take another batch. Under FSDP it must if any other does."""
        if self.meet_in_forward or (self.ranks is not None and not has_batch):
            return self._vote(has_batch=has_batch, has_spare=has_spare)
        return has_batch

    def give_up(self) -> None:
        """Make the other ranks raise where they wait for this one."""
        if self.ranks is not None and not self._has_stopped:
            with suppress(AccumulationError):  # this rank has a better one to raise
                self._vote(has_batch=False, has_spare=True, has_failed=True)

    def _vote(self, *, has_batch: bool, has_spare: bool, has_failed: bool = False) -> bool:
        assert self.ranks is not None
        self._has_stopped = True
        rows = self.ranks.gather_numbers(Occasion.EVALUATING, [has_batch, has_spare, has_failed])
        batches, spares, failures = zip(*rows, strict=True)
        if any(failures):
            raise AccumulationError(
                f"Rank {self.ranks.members[failures.index(True)]} raised an error in evaluate(). "
                "That rank's error gives the cause."
            )
        if any(batches) and not all(spares):
            raise AccumulationError(
                f"Rank {self.ranks.members[spares.index(False)]} has no batch to evaluate, but "
                "under FSDP every rank must run the model. Share the set out with a "
                "DistributedSampler or a WindowSampler, whose repeats evaluate() leaves out."
            )
        self._has_stopped = False
        return any(batches)
