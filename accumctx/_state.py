"""`GradientState`: the read-only view of one loader's position."""

from __future__ import annotations

from typing import Any, NamedTuple

from typing_extensions import Self

from ._core.run import Run


class _Live:
    """Works each value out from a run when it is asked for."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def global_step(self) -> int:
        return self._run.progress.global_step

    @property
    def micro_step(self) -> int:
        pass_ = self._run.shown_pass()
        return 0 if pass_ is None or pass_.turn is None else pass_.turn.slot.micro_step

    @property
    def sync_gradients(self) -> bool:
        pass_ = self._run.shown_pass()
        return pass_ is not None and pass_.turn is not None and pass_.turn.slot.closing

    @property
    def end_of_dataloader(self) -> bool:
        pass_ = self._run.shown_pass()
        return pass_ is not None and pass_.is_last()

    @property
    def epoch(self) -> int:
        return self._run.epoch()


class _Frozen(NamedTuple):
    """The values at one moment. Pickles hold them in this order."""

    global_step: int
    micro_step: int
    sync_gradients: bool
    end_of_dataloader: bool
    epoch: int


class GradientState:
    """Where one wrapped loader stands. No other loader, and no evaluation, can change it.

    A deep copy or a pickle is frozen: it keeps the five values, and follows no loader.
    """

    __slots__ = ("_values",)

    def __init__(self, run: Run) -> None:
        self._values: _Live | _Frozen = _Live(run)

    @property
    def global_step(self) -> int:
        """Windows finished."""
        return self._values.global_step

    @property
    def micro_step(self) -> int:
        """The current batch's place in its window, from 0."""
        return self._values.micro_step

    @property
    def sync_gradients(self) -> bool:
        """Whether the current batch closes its window."""
        return self._values.sync_gradients

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the current batch is this pass's last. On a stream, asking may read ahead."""
        return self._values.end_of_dataloader

    @property
    def epoch(self) -> int:
        """Training passes behind it. One that was abandoned counts when the next begins."""
        return self._values.epoch

    def __copy__(self) -> Self:
        return self  # it is read-only, and a shallow copy goes on following its loader

    def __getstate__(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in _Frozen._fields)

    def __setstate__(self, values: tuple[Any, ...]) -> None:
        self._values = _Frozen(*values)

    def __repr__(self) -> str:
        # No end_of_dataloader: printing must not read a stream.
        return (
            f"GradientState(global_step={self.global_step}, micro_step={self.micro_step}, "
            f"sync_gradients={self.sync_gradients}, epoch={self.epoch})"
        )
