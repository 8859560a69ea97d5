"""The moments at which the core tells the guards what is happening."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from .accumulator import Accumulator
    from .passes import Pass
    from .progress import Turn
    from .run import Run
    from .window import Options, Term


class Observer:
    """Does nothing at each moment. With it, every correct loop gives the same bits.

    A subclass may read, warn, raise and call `accumulator.spoil_window()`, and no more.
    """

    # Passes

    def first_batch_read(self, pass_: Pass, turn: Turn) -> None:
        """A pass is about to yield a batch of its first window."""

    def training_began(self, run: Run, pass_: Pass, accumulator: Accumulator) -> None:
        """A pass has had its first block."""

    def read_ahead_seen(self) -> None:
        """Something outside `wrap` takes batches before the loop gets them."""

    def pass_ran_out(self, run: Run, pass_: Pass) -> None:
        """A pass that could have been trained on has ended with no block."""

    def closing_batch_left(self, accumulator: Accumulator) -> None:
        """Nothing more will happen to the closed window."""

    def restarted(self) -> None:
        """A checkpoint has been loaded."""

    # Blocks

    def before_window(self, run: Run, accumulator: Accumulator, turn: Turn) -> None:
        """The model's gradients are about to be cleared for a new window."""

    def block_entered(
        self, run: Run, accumulator: Accumulator, turn: Turn, options: Options
    ) -> None:
        """The block has its window, and its body is about to run."""

    def before_backward(
        self, run: Run, accumulator: Accumulator, turn: Turn, term: Term, weight: float | None
    ) -> None:
        """Nothing has been counted yet. `weight` is that of the block's earlier losses."""

    def after_backward(self, accumulator: Accumulator, term: Term) -> None:
        """The backward has ended without an error."""

    def block_left(self, run: Run, accumulator: Accumulator, turn: Turn, skipped: bool) -> None:
        """The block has ended. `skipped`: in the ordinary way, but with no backward."""

    # Chunks

    def chunks_planned(self, accumulator: Accumulator, turn: Turn, batch: Any, count: int) -> None:
        """`backward_in_chunks` is about to add this batch as `count` chunks."""

    def window_rewound(self, accumulator: Accumulator) -> None:
        """Memory has run out, and the window starts again."""

    def before_chunked_forward(self, accumulator: Accumulator, turn: Turn, count: int) -> None:
        """`forward_in_chunks` is about to run on `count` chunks."""

    def after_second_forward(self, first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
        """In a thorough window, a chunk has been run again. These are its outputs, by name."""

    # Steps

    def step_called(self, run: Run, turn: Turn, optimizer: Optimizer) -> None:
        """`micro.step` or a gated optimizer has been called, on any batch."""

    def before_closing_unaided(self, accumulator: Accumulator) -> None:
        """A step is about to close a window whose last batch had no backward."""

    def before_unscale(self, ready: list[Accumulator], outsiders: list[Tensor]) -> None:
        """An optimizer holds these closed windows, and these parameters that belong to none."""

    def before_step(self, accumulator: Accumulator, optimizers: list[Optimizer]) -> None:
        """We are about to step on the window."""

    def after_own_step(
        self, accumulators: list[Accumulator], optimizer: Optimizer, was_reported: bool
    ) -> None:
        """We have called `step()`, and not yet `zero_grad()`. `was_reported`: by torch's hook."""

    def before_scheduler(self, scheduler: Any) -> None:
        """We are about to step a scheduler."""

    def after_scheduler(self, scheduler: Any) -> None:
        """We have stepped it."""

    def before_raw_step(
        self, run: Run, accumulator: Accumulator, optimizer: Optimizer, keywords: dict[str, Any]
    ) -> None:
        """The loop itself is about to step an optimizer that holds some of the model."""
