"""`GradientState`: the read-only view of one loader's position."""

from __future__ import annotations

from ._position import Slot
from ._run import Run


class GradientState:
    """Where one wrapped loader stands. No other loader, and no evaluation, can change it."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def global_step(self) -> int:
        """Windows finished."""
        return self._run.global_step

    @property
    def micro_step(self) -> int:
        """The current batch's place in its window, from 0."""
        slot = self._slot()
        return 0 if slot is None else slot.micro_step

    @property
    def sync_gradients(self) -> bool:
        """Whether the current batch closes its window."""
        slot = self._slot()
        return slot is not None and slot.closing

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the current batch is this pass's last. On a stream, asking may read ahead."""
        pass_ = self._run.shown()
        return pass_ is not None and pass_.is_last()

    @property
    def epoch(self) -> int:
        """Training passes behind it. One that was abandoned counts when the next begins."""
        pass_ = self._run.shown()
        return self._run.bookmark.epoch if pass_ is None or pass_.following else pass_.epoch

    def _slot(self) -> Slot | None:
        pass_ = self._run.shown()
        return None if pass_ is None else pass_.slot

    def __repr__(self) -> str:
        # No end_of_dataloader: printing must not read a stream.
        return (
            f"GradientState(global_step={self.global_step}, micro_step={self.micro_step}, "
            f"sync_gradients={self.sync_gradients}, epoch={self.epoch})"
        )
