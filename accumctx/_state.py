"""`GradientState`: the read-only view of one loader's position."""

from typing import Any, NamedTuple

from typing_extensions import Self

from ._passes import Turn
from ._run import Run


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

    __slots__ = ("_frozen", "_run")

    def __init__(self, run: Run) -> None:
        self._run = run
        self._frozen: _Frozen | None = None

    def _turn(self) -> Turn | None:
        pass_ = self._run.shown_pass()
        return None if pass_ is None else pass_.turn

    @property
    def global_step(self) -> int:
        """Windows finished."""
        return (self._frozen or self._run).global_step

    @property
    def micro_step(self) -> int:
        """The current batch's place in its window, from 0."""
        values = self._frozen or self._turn()
        return 0 if values is None else values.micro_step

    @property
    def sync_gradients(self) -> bool:
        """Whether the current batch closes its window."""
        if self._frozen:
            return self._frozen.sync_gradients
        return (turn := self._turn()) is not None and turn.closing

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the current batch is this pass's last. On a stream, asking may read ahead."""
        if self._frozen:
            return self._frozen.end_of_dataloader
        pass_ = self._run.shown_pass()
        return pass_ is not None and pass_.is_last(self._run.global_step)

    @property
    def epoch(self) -> int:
        """Training passes behind it. One that was abandoned counts when the next begins."""
        return self._frozen.epoch if self._frozen else self._run.epoch()

    def __copy__(self) -> Self:
        return self  # it is read-only, and a shallow copy goes on following its loader

    def __getstate__(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in _Frozen._fields)

    def __setstate__(self, values: tuple[Any, ...]) -> None:
        self._frozen = _Frozen(*values)

    def __repr__(self) -> str:
        # No end_of_dataloader: printing must not read a stream.
        return (
            f"GradientState(global_step={self.global_step}, micro_step={self.micro_step}, "
            f"sync_gradients={self.sync_gradients}, epoch={self.epoch})"
        )
