"""What accumctx needs of anything that averages gradients over ranks."""

from __future__ import annotations

import enum
from contextlib import ExitStack

from torch import Tensor

from .ranks import Ranks


class Reduced(enum.Enum):
    """How much of the gradients a backward averaged."""

    UNKNOWN = enum.auto()
    NOTHING = enum.auto()
    SOME = enum.auto()
    ALL = enum.auto()


class Adapter:
    """Stands for one wrapper, which averages the gradients of `params` over `ranks`."""

    ranks: Ranks
    params: list[Tensor]
    reduced = Reduced.UNKNOWN  # by the latest backward
    syncs_every_batch = False  # what sync_every_batch=None means
    is_sharded = False  # every forward and backward holds collectives
    has_static_graph = False
    must_sync = False  # the next backward syncs, wherever in the window it falls
    reduces_one_backward = False  # only the first backward after a forward is reduced
    reduces_whole_sum = True  # a sync averages all of `.grad`, not just the new part
    tolerates_unused = False  # a parameter may get no gradient on some ranks
    replaces_grads = False  # a forward may swap `.grad` for an equal tensor

    def set_sync(self, sync: bool, undo: ExitStack) -> None:
        """Switch reduction on or off until `undo` is closed."""

    def hold_back(self, undo: ExitStack) -> None:
        """Reduce nothing until `undo` is closed, whatever the block's switches say."""
        self.set_sync(False, undo)

    def defer_reduction(self, undo: ExitStack) -> None:
        """Let this block have any number of forwards, and reduce only after its backward."""

    def deferred_reduction(self, undo: ExitStack) -> Tensor | None:
        """If one is due, a loss whose backward, adding nothing, makes the wrapper reduce."""
        return None

    def before_backward(self) -> None:
        """Note what `after_backward` needs."""

    def after_backward(self, closing: bool) -> None:
        """Finish the reduction where that is left to us, and set `reduced`."""

    def leaves(self) -> list[Tensor]:
        """The tensors into which a backward accumulates."""
        return self.params

    def stand_ins(self) -> dict[int, Tensor]:
        """The leaves that are not the parameters themselves, by the id of their parameter."""
        return {}

    def hidden_sums(self) -> list[Tensor]:
        """Unreduced gradients that are kept in no tensor's `.grad`."""
        return []

    def drop_hidden_sums(self) -> None:
        """Forget those, which `zero_grad` does not reach."""
