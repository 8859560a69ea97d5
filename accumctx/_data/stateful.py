"""A loader that saves its own place, such as torchdata's StatefulDataLoader."""

import copy
import itertools
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .. import _randomness
from .._errors import warn
from . import loaders
from .map_style import MapSource
from .reader import AFRESH, END, Position, Reader, SourceState
from .sources import Source


class StatefulSource(Source):
    """A loader with a `state_dict` and a `load_state_dict` of its own.

    Checkpoints hold that "state", which of its tensors were "on_cpu", and the samplers' "epochs",
    which it may leave out. Where its `state_dict` failed, a position has no state.
    """

    kind = "loader with its own state"
    resumable = True
    _has_loaded = False
    _has_warned = False

    def serves_every_rank(self) -> bool:
        # There is no telling what its own state holds, unless each rank reads as far in one order.
        samplers = loaders.samplers(self.loader)
        is_even = any(getattr(sampler, "even_batches", False) for sampler in samplers)
        return is_even and loaders.shares_one_order(self.loader)

    def obstacle(self, position: Position) -> str | None:
        if position.source_state is not None or not position.index:
            return None
        return "The loader's own state_dict() had failed when this state was saved. Mend it."

    def prepare(self, position: Position | None, epoch: int) -> None:
        # Each pass loads it again, as an evaluation may come first. This reports a fault early.
        if position is not None and position.source_state is not None:
            self._load_state(position.source_state)

    def between_passes(self, reader: Reader) -> SourceState | None:
        return reader.snapshot()

    def _open(self, position: Position) -> Reader:
        if (state := position.source_state) is None:
            return self._read_afresh()
        with loaders.at_epochs(self.loader, state["epochs"]) if position.begun else nullcontext():
            return self._resume(position, state)

    def _fetch_filler(self) -> None:
        """Reading moves the loader's place, so filler is fetched before that place is restored."""
        for _ in range(2):  # the first try may meet only the end of a pass
            if self._filler is END:
                self._filler = self._first_batch()

    def _load_state(self, state: SourceState) -> None:
        own = _copy_to_load(state)  # it may keep and change it
        self.loader.load_state_dict(own)
        self._has_loaded = True
        loaders.restore_randomness(self.loader, state)
        # Accelerate's `state_dict` returns a field that a load leaves as it was.
        if "dl_state_dict" in getattr(self.loader, "__dict__", ()):
            vars(self.loader)["dl_state_dict"] = copy.deepcopy(own)

    def _resume(self, position: Position, state: SourceState) -> Reader:
        loader, finished = self.loader, position.exhausted
        # torchdata's mark. Accelerate reads ahead, and so sets it on the last batch already.
        marked = isinstance(own := state["state"], dict) and own.get("_iterator_finished") is True
        if position.index and marked and not finished:
            finished = True
            if "passes" in state:  # it would have counted this one on being asked for more
                state = {**state, "passes": state["passes"] + 1}
        if finished and position.index < position.known_length and loaders.shares_one_order(loader):
            self._first_batch()  # the longer ranks' `iter()` is a collective
        with _randomness.forked():
            self._load_state(state)
            if finished or not position.begun:
                # torchdata loads lazily, and draws a seed when it does.
                loaders.innermost(loader).state_dict()
        if finished:
            return Reader(iter(()), lambda note: state, taken=self.length() or 0)

        # In mid-pass, the saved run had already drawn the seed that `iter()` draws.
        with _randomness.forked() if position.begun else nullcontext():
            reader = self._read(taken=self._own_batches_before(position))
            if position.index and loaders.stood_in_for(loader) is not None:
                reader.peek()  # a stand-in calls that `iter()` only now
        if not position.begun:
            reader.start_state = reader.snapshot()
        if reader.peek() is not END:  # a lazy sampler starts only now, while at the saved epoch
            return reader
        if position.index:  # the state was saved on the pass's last batch
            reader.exhausted = True
            return reader

        # Some loaders take the state of a finished pass to mean one more, empty, pass.
        with _randomness.forked():
            reader = self._read_afresh()
        reader.start_state = reader.snapshot()
        reader.peek()
        return reader

    def _read_afresh(self) -> Reader:
        if self._has_loaded:
            self._has_loaded = False
            forget_loaded_place(loaders.innermost(self.loader))
        return self._read(taken=0)

    def _read(self, taken: int) -> Reader:
        loader = self.loader
        iterator = iter(loader)

        def snapshot(note: None) -> SourceState | None:
            point_state_at(loader, iterator)
            try:
                state, tensors = _copy_with_tensors(loader.state_dict())  # it may be a dataset's
            except Exception as error:  # a plain loop never asks, so it must not stop this one
                if not self._has_warned:
                    self._has_warned = True
                    warn(
                        f"The loader's own state_dict() could not be taken ({error!r}). Training "
                        "is not affected, but this pass cannot be resumed. Mend that state_dict() "
                        "if you resume from checkpoints."
                    )
                return None
            order = {"epochs": loaders.sampler_epochs(loader), **loaders.pass_count(loader)}
            return {"state": state, "on_cpu": [tensor.is_cpu for tensor in tensors], **order}

        return Reader(iterator, snapshot, taken)


class RedrawnSource(MapSource):
    """A StatefulDataLoader whose state omits its order. It is resumed as a plain DataLoader is."""

    def open(self, position: Position = AFRESH) -> Reader:
        inner = loaders.innermost(self.loader)
        if inner._initial_iter_for_state_dict:
            inner.load_state_dict({})  # `prepare` has begun a pass, from randomness that is gone
        if position is not AFRESH:
            inner.next_iter_state = None  # after Accelerate's `load_state` it would skip as well
        return super().open(position)


def _copy_with_tensors(value: Any) -> tuple[Any, list[Tensor]]:
    """A deep copy, and the tensors in it, in an order that saving and loading do not change."""
    copies: dict[int, Any] = {}
    return copy.deepcopy(value, copies), [c for c in copies.values() if isinstance(c, Tensor)]


def _copy_to_load(state: SourceState) -> Any:
    """The loader's own state. Tensors that `torch.load(map_location=)` took off the CPU go back."""
    own, tensors = _copy_with_tensors(state["state"])
    # Where an older state does not say, those that look like generators' states belong there.
    on_cpu = state.get("on_cpu", [each.dtype is torch.uint8 and each.ndim == 1 for each in tensors])
    moved = {id(each): each.cpu() for each in itertools.compress(tensors, on_cpu)}
    return copy.deepcopy(own, moved)


def state_omits_order(loader: Any) -> bool:
    """Whether torchdata's loader has one of torch's random samplers, which save nothing.

    Accelerate builds such a loader from `shuffle=True`.
    """
    if not (loaders.is_map_style(loader) and hasattr(loader, "next_iter_state")):
        return False
    return type(loaders.samplers(loader)[-1]) in loaders.RANDOM_SAMPLERS and loader.in_order


def forget_loaded_place(loader: Any) -> None:
    """A stream of `datasets` starts each pass at a loaded place, and torchdata the next one."""
    if hasattr(loader, "next_iter_state"):
        loader.next_iter_state = None
    dataset: Any = loader.dataset if isinstance(loader, DataLoader) else loader
    for each in (dataset, *getattr(dataset, "__dict__", {}).values()):
        if "_starting_state_dict" in getattr(each, "__dict__", ()):
            each._starting_state_dict = None
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None  # each worker has a copy that was loaded


def point_state_at(loader: object, iterator: Any) -> None:
    """Make a StatefulDataLoader's `state_dict` describe `iterator`, through a private attribute.

    It describes the newest one, which after an evaluation in mid-pass is the evaluation's.
    """
    newest = getattr(loader, "_iterator", None)
    if isinstance(loader, DataLoader) and type(newest) is type(iterator):
        loader._iterator = iterator
