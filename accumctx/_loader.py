"""`wrap` and `AccumulationLoader`: an iterable that knows where its windows end."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Generic, SupportsFloat, SupportsIndex, TypeVar, overload

from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from . import _checkpoint, _gate, _step
from ._data import Failure, PlannedSource, Source, loaders, source_for
from ._distributed.peers import Peers
from ._distributed.ranks import Ranks
from ._errors import integer
from ._passes import Pass, Rule, Steps, Tail
from ._run import Run
from ._state import GradientState

Batch = TypeVar("Batch")
OptimizerT = TypeVar("OptimizerT", bound=Optimizer)
SchedulerT = TypeVar("SchedulerT")


def wrap(
    loader: Iterable[Batch],
    steps: Steps | None = None,
    *,
    tail: Tail = "step",
    group: ProcessGroup | None = None,
    totals: Callable[[Batch], Mapping[str, SupportsFloat]] | None = None,
) -> "AccumulationLoader[Batch]":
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
        totals: Returns named numbers for a batch. Each window is then read before its first batch
            is yielded, and `micro.totals` has their sums over the window and all ranks.
    """
    return AccumulationLoader(loader, steps, tail=tail, group=group, totals=totals)


def _of_the_loader(name: str) -> Any:
    return property(lambda self: getattr(self.loader, name), doc="The wrapped loader's.")


class AccumulationLoader(Generic[Batch]):
    """What `wrap` returns. It yields the loader's batches, in their order.

    The wrapped loader's public attributes can be read and set through it.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        steps: Steps | None = None,
        *,
        tail: Tail = "step",
        group: ProcessGroup | None = None,
        totals: Callable[[Batch], Mapping[str, SupportsFloat]] | None = None,
    ) -> None:
        if totals is not None and not callable(totals):
            raise TypeError(f"totals must be a function of a batch, or None, got {totals!r}.")
        if totals is not None and tail == "carry":
            raise ValueError(
                "totals= counts a window before its first batch, so with tail='carry' it would "
                "have to read the next pass. Use tail='step' or tail='drop'."
            )
        self._count = totals
        self._steps = steps
        self._rule = Rule(steps, tail)
        self._run = Run(Peers(None if group is None else Ranks.of_group(group)))
        self._state = GradientState(self._run)
        self._source = self._source_for(loader)

    def _source_for(self, loader: Iterable[Batch]) -> Source:
        if isinstance(loader, AccumulationLoader):
            raise TypeError("loader is already wrapped. Wrap its .loader, or use it as it is.")
        source, tail = source_for(loader), self._rule.tail
        if isinstance(source, PlannedSource):
            if self._steps is not None or tail != "step":
                given = f"tail={tail!r}" if self._steps is None else f"steps={self._steps!r}"
                raise ValueError(
                    f"A WindowSampler decides where windows end, so {given} would contradict it. "
                    "Leave it out, and use the sampler's window_size, window_tokens or drop_last."
                )
        elif tail == "drop" and source.length() is None:
            raise ValueError(
                "tail='drop' needs a length that can be trusted (a map-style DataLoader or a "
                f"sequence), got {type(loader).__name__}. Use tail='step' or tail='carry'."
            )
        return source

    def __iter__(self) -> Iterator[Batch]:
        return _Batches(self)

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
        if loader is not self.loader:
            source = self._source_for(loader)
            _checkpoint.change_source(self._run, self._source, source)
            self._source = source

    def _current_pass(self) -> Pass | None:
        """The pass that is being trained on. With None, a question is about the next one."""
        pass_ = None if self._run.loader_replaced else self._run.training
        return pass_ if pass_ is not None and pass_.running else None

    def __len__(self) -> int:
        source, run, pass_ = self._source, self._run, self._current_pass()
        if isinstance(source, PlannedSource):
            position = None if pass_ is None else pass_.window_start.position
            return source.batches_at(position)
        length = len(source.loader)
        if self._rule.tail == "drop":
            windows_before = run.global_step if pass_ is None else pass_.windows_before
            carried = (run.next_start() if pass_ is None else pass_.start).micro_step
            length -= min(length, self._rule.full_windows(length + carried, windows_before)[1])
        return length

    def __bool__(self) -> bool:
        return bool(self.loader) if self._source.length() is not None else True

    dataset = _of_the_loader("dataset")
    sampler = _of_the_loader("sampler")
    batch_sampler = _of_the_loader("batch_sampler")
    batch_size = _of_the_loader("batch_size")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._source.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        # A subclass may well have a `generator` or a `drop_last` of its own.
        is_foreign = not is_own and type(self) is AccumulationLoader
        if is_foreign and name in ("steps", "tail") and not hasattr(self, name):
            raise AttributeError(
                f"Setting .{name} would change nothing, as wrap() has fixed it. For windows that "
                "change in size, pass a function: wrap(loader, steps=lambda global_step: ...)."
            )
        if is_foreign and hasattr(self, name):
            # If that cannot be set it goes on the wrapper, as `train.count = 0` does over a list.
            with suppress(AttributeError):
                setattr(self.loader, name, value)
                return
        super().__setattr__(name, value)

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the loader or, if it has none, on its samplers and its dataset."""
        loader = self.loader
        dataset = [loader.dataset] if isinstance(loader, DataLoader) else []
        takers = [loader] if hasattr(loader, "set_epoch") else loaders.samplers(loader) + dataset
        for taker in takers:
            if hasattr(taker, "set_epoch"):
                taker.set_epoch(epoch)

    def total_steps(self, epochs: SupportsIndex = 1) -> int:
        """The updates that `epochs` passes make from the start. With `group=`, a collective."""
        epochs = integer("epochs", epochs, 0)
        source, peers = self._source, self._run.peers
        if isinstance(source, PlannedSource):
            pass_ = self._current_pass()
            start = self._run.next_start() if pass_ is None else pass_.window_start
            return source.total_steps(epochs, start.position, start.epoch)
        own_length = source.length()
        length = peers.longest_length(own_length)
        if length is None:
            raise TypeError(
                f"total_steps() needs a trusted length, and {type(self.loader).__name__} "
                "is read as a stream. Use a map-style DataLoader or a sequence, or choose the "
                "number of updates yourself and stop on loader.state.global_step."
            )
        total = self._rule.total_steps(length, epochs)
        peers.note_total_steps(own_length, epochs, total)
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
        return _checkpoint.save(self._run, self._source, self._rule)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Make the next training pass the rest of the one in which `state_dict` was taken.

        Args:
            state_dict: What `state_dict()` returned.
            strict: With False, a pass whose place cannot be restored starts again, a stream is
                not read up to its place, and a scheduler may start again.
        """
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False, got {strict!r}.")
        run, source, has_totals = self._run, self._source, self._count is not None
        _checkpoint.load(run, source, self._rule, state_dict, has_totals=has_totals, strict=strict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}  # a copy of the state alone would be frozen

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _state=GradientState(fields["_run"]))

    def __repr__(self) -> str:
        split = f"steps={self._steps or 1!r}, tail={self._rule.tail!r}"
        if isinstance(self._source, PlannedSource):
            split = repr(self._source.sampler)
        return f"AccumulationLoader({type(self.loader).__name__}, {split}, state={self.state!r})"


class _Batches(Iterator[Any]):
    """What a `for` loop holds. Nothing else does, so its death is how `break` is seen.

    It is not a generator, as it must outlive a batch that fails to load, like a DataLoader's:

        try:
            batch = next(batches)
        except OSError:
            continue

    Such a batch keeps its place in its window, as one that the loop skipped.
    """

    def __init__(self, loader: AccumulationLoader[Any]) -> None:
        self._run = loader._run
        self._loader: AccumulationLoader[Any] | None = loader  # until it is closed
        self._pass: Pass | None = None  # from the first `next` until it is closed

    def __next__(self) -> Any:
        run, loader, pass_ = self._run, self._loader, self._pass
        if loader is None:
            raise StopIteration
        turn = None if pass_ is None else pass_.turn
        if turn is not None and turn.closing and pass_ is run.training:
            _step.leave_closing_batch(run, turn)  # after an error from it, the pass goes on
        try:
            if pass_ is None:
                pass_ = self._pass = run.open_pass(loader._source, loader._rule, loader._count)
            turn = pass_.advance(run.global_step, run.peers)
            if turn is None:
                run.end_pass(pass_)
                raise StopIteration
            if run.advice.needs_labels and (pass_.is_training or not pass_.windows_cut):
                run.advice.keep_labels(turn, pass_.feed.batch)
            if pass_ is not run.training:
                run.note_visit(pass_)
        except BaseException:
            self.close()
            raise
        batch = pass_.feed.batch
        if type(batch) is Failure:
            del self  # or the traceback would keep open a pass whose `for` loop the error ends
            raise batch.release()
        return batch

    def close(self) -> None:
        """Leave the pass, as `break` does, and let go of the loader's workers."""
        pass_, self._pass, self._loader = self._pass, None, None
        if pass_ is not None:
            self._run.close_pass(pass_)

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A pass cannot be copied or pickled. Save the loader's state_dict().")
