"""`wrap` and `AccumulationLoader`: an iterable that knows where its windows end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, overload

from torch.optim import Optimizer

from . import _checkpoint, _gate
from ._data import PlannedSource, Source, source_for
from ._errors import integer
from ._passes import Pass
from ._planned import PlannedPass
from ._ranks import Occasion, Ranks
from ._run import Run
from ._schedule import Schedule, Steps, Tail
from ._state import GradientState
from ._world import world

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Batch = TypeVar("Batch")
OptimizerT = TypeVar("OptimizerT", bound=Optimizer)
SchedulerT = TypeVar("SchedulerT")


def wrap(
    loader: Iterable[Batch],
    steps: Steps | None = None,
    *,
    tail: Tail = "step",
    group: ProcessGroup | None = None,
) -> AccumulationLoader[Batch]:
    """Give `loader` windows of `steps` micro-batches, and a `GradientState` of its own.

    >>> train = wrap(range(5), steps=2)
    >>> [(batch, train.state.sync_gradients) for batch in train]
    [(0, False), (1, True), (2, False), (3, True), (4, True)]

    Args:
        loader: Any iterable. Put `wrap` outside anything that reads ahead or caches.
        steps: Micro-batches in a window on each rank, or a function of `global_step` that gives
            them. Left out, it is 1; a `WindowSampler` sets it by itself.
        tail: For a pass that ends inside a window: "step" closes the short window, "carry"
            finishes it in the next pass, and "drop" does not yield its batches.
        group: The data-parallel process group, where the model does not reveal it.
    """
    return AccumulationLoader(loader, steps, tail=tail, group=group)


class AccumulationLoader(Generic[Batch]):
    """What `wrap` returns. Batches come out untouched and in order."""

    def __init__(
        self,
        loader: Iterable[Batch],
        steps: Steps | None = None,
        *,
        tail: Tail = "step",
        group: ProcessGroup | None = None,
    ) -> None:
        self._schedule = Schedule(steps, tail)
        self._steps = steps
        self._run = Run(None if group is None else Ranks.of_group(group))
        self._state = GradientState(self._run)
        self._source = self._checked_source(loader)

    def _checked_source(self, loader: Iterable[Batch]) -> Source:
        if isinstance(loader, AccumulationLoader):
            raise TypeError("loader is already wrapped. Wrap its .loader, or use it as it is.")
        source, tail = source_for(loader), self._schedule.tail
        if isinstance(source, PlannedSource):
            if self._steps is not None or tail != "step":
                given = f"tail={tail!r}" if self._steps is None else f"steps={self._steps!r}"
                raise ValueError(
                    f"A WindowSampler decides where windows end, so {given} would contradict it. "
                    "Leave it out, and use the sampler's window_size and drop_last."
                )
        elif tail == "drop" and source.length() is None:
            raise ValueError(
                "tail='drop' needs a length that can be trusted (a map-style DataLoader or a "
                f"sequence), got {type(loader).__name__}. Use tail='step' or tail='carry'."
            )
        return source

    @property
    def state(self) -> GradientState:
        """This loader's position, read-only."""
        return self._state

    @property
    def loader(self) -> Any:
        """What was wrapped. It may be replaced between passes, and the state goes on."""
        return self._source.loader

    @loader.setter
    def loader(self, loader: Iterable[Batch]) -> None:
        if loader is self.loader:
            return
        source, run = self._checked_source(loader), self._run
        bookmark = run.upcoming()
        if bookmark.resumed and bookmark.mark is not None and bookmark.mark.begun:
            _checkpoint.check_same(self._source.identity(), source.identity())
        else:
            run.replaced = True
            bookmark = run.upcoming()
            if bookmark.resumed:
                run.bookmark = _checkpoint.without_lost_batches(bookmark)
        source.prepare(bookmark.mark, bookmark.epoch)
        self._source, run.agreed = source, {}

    def __iter__(self) -> Iterator[Batch]:
        run, source = self._run, self._source
        kind = PlannedPass if isinstance(source, PlannedSource) else Pass
        pass_ = kind(source, self._schedule, run.upcoming())
        pass_.inspecting = not run.had_a_window
        run.visitors.eligible.add(pass_)
        try:
            for batch in pass_.batches():
                if not pass_.training:
                    run.visitors.yielded(pass_, run.training)
                slot = pass_.slot
                yield batch
                if pass_.training and slot is not None and slot.closing:
                    run.leave_closing_batch(pass_, slot)
            run.end(pass_)
        finally:
            run.visitors.forget(pass_)
            pass_.close()

    def __len__(self) -> int:
        source, pass_ = self._source, self._run.training
        in_pass = pass_ is not None and pass_.live and not self._run.replaced
        if isinstance(source, PlannedSource):
            if in_pass and isinstance(pass_, PlannedPass):
                return source.batches_in(pass_.sampler_epoch())
            return len(source.sampler)
        length = len(source.loader)
        if self._schedule.tail == "drop":
            first = pass_.bookmark.global_step if pass_ and in_pass else self._run.global_step
            length -= self._schedule.full_windows(length, first)[1]
        return length

    def __bool__(self) -> bool:
        return bool(self.loader) if self._source.length() is not None else True

    @property
    def dataset(self) -> Any:
        """The wrapped loader's."""
        return self.loader.dataset

    @property
    def sampler(self) -> Any:
        """The wrapped loader's."""
        return self.loader.sampler

    @property
    def batch_sampler(self) -> Any:
        """The wrapped loader's."""
        return self.loader.batch_sampler

    @property
    def batch_size(self) -> Any:
        """The wrapped loader's."""
        return self.loader.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the loader or, if it has none, on its samplers and its dataset."""
        self._source.set_epoch(epoch)

    def total_steps(self, epochs: SupportsIndex = 1) -> int:
        """The updates that `epochs` passes make from the start. With `group=`, a collective."""
        epochs = integer("epochs", epochs, 0)
        source, run = self._source, self._run
        if isinstance(source, PlannedSource):
            return source.windows * epochs
        own = length = source.length()
        if run.group is not None and run.group.size > 1:
            row = [-1 if length is None else length]
            lengths = run.group.gather(Occasion.COUNTING_TOTAL_STEPS, row)[0]
            length = None if min(lengths) < 0 else int(max(lengths))
        elif length is not None:
            length = run.agreed.get(length, length)
        if length is None:
            raise TypeError(
                f"total_steps() needs a trusted length, and {type(self.loader).__name__} "
                "is read as a stream. Use a map-style DataLoader or a sequence, or choose the "
                "number of updates yourself and stop on loader.state.global_step."
            )
        total = self._schedule.total_steps(length, epochs)
        if run.group is None and world()[1] > 1 and own not in run.agreed:
            run.promised[own] = max(run.promised.get(own, (0, 0)), (epochs, total))
        return total

    @overload
    def gate(
        self,
        optimizer: OptimizerT,
        scheduler: None = None,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> OptimizerT: ...

    @overload
    def gate(
        self,
        optimizer: OptimizerT,
        scheduler: SchedulerT,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> tuple[OptimizerT, SchedulerT]: ...

    def gate(
        self,
        optimizer: Optimizer,
        scheduler: Any = None,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> Any:
        """Stand-ins whose `step` and `zero_grad` may be called on every micro-batch.

        The optimizer updates once a window, as `MicroBatch.step` does, and the scheduler moves
        only if the weights have moved since its last call. Returns the pair, or the optimizer.
        """
        return _gate.gate(self._run, optimizer, scheduler, max_grad_norm, skip_nonfinite)

    def state_dict(self) -> dict[str, Any]:
        """Small, plain data that may be taken at any moment. An unfinished window is replayed."""
        return _checkpoint.save(self._run, self._source, self._schedule)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next training pass the rest of the one in which `state_dict` was taken."""
        _checkpoint.load(self._run, self._source, self._schedule, state_dict)

    def __repr__(self) -> str:
        split = f"steps={self._steps or 1!r}, tail={self._schedule.tail!r}"
        if isinstance(self._source, PlannedSource):
            split = repr(self._source.sampler)
        return f"AccumulationLoader({type(self.loader).__name__}, {split}, state={self.state!r})"
