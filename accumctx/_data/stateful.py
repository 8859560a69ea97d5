"""A loader that saves its own place, such as torchdata's StatefulDataLoader."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from .. import _randomness
from .._errors import warn
from .._torch import world
from . import loaders
from .reader import END, Position, Reader, SourceState
from .sources import Source


class StatefulSource(Source):
    """A loader with a `state_dict` and a `load_state_dict` of its own.

    Checkpoints hold its state under "state", and its samplers' epochs, which that state may leave
    out, under "epochs". A loader that counts its passes to set those epochs adds "passes". Where
    `_like_generator_states` would be wrong, "on_cpu" says of each tensor whether it was on the
    CPU. Where the loader's `state_dict` failed, a position has no state.
    """

    kind = "loader with its own state"
    resumable = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._filler = END
        self._has_warned = False

    @override
    def serves_every_rank(self) -> bool:
        return False  # there is no telling what the loader's own state holds

    @override
    def prepare(self, position: Position | None, epoch: int) -> None:
        # Each pass loads it again, as an evaluation may come first. This reports a fault early.
        if position is not None and position.source_state is not None:
            self._load_state(position.source_state)
            if _state_loses_order(self.loader, position):
                warn(
                    "This loader's own state leaves out how its sampler shuffled, so the order "
                    "could not be repeated, and samples may be repeated or missed. Use a plain "
                    "DataLoader, which wrap() resumes exactly, or a sampler that is seeded by its "
                    "epoch, as with Accelerate's use_seedable_sampler=True."
                )
        elif position is not None and position.index:
            warn(
                "The loader's own state_dict() had failed when this state was saved. The pass "
                "starts afresh and skips as many batches as it had read, so if the order differs "
                "it will repeat some samples and miss others. Mend that state_dict()."
            )

    @override
    def between_passes(self, reader: Reader) -> SourceState | None:
        return reader.snapshot()

    @override
    def any_batch(self) -> Any:
        return self._filler

    @override
    def _open(self, position: Position | None) -> Reader:
        if position is None or position.source_state is None:
            reader = self._read(taken=self._own_batches_before(position))
            reader.pass_over(reader.taken)
            return reader
        state = position.source_state
        if not position.begun:
            return self._resume(position, state)
        if world()[1] > 1:
            self._fetch_filler()
        with loaders.at_epochs(self.loader, state["epochs"]):
            return self._resume(position, state)

    def _fetch_filler(self) -> None:
        """Reading moves the loader's place, so filler is fetched before that place is restored."""
        for _ in range(2):  # the first try may meet only the end of a pass
            if self._filler is END:
                self._filler = super().any_batch()

    def _load_state(self, state: SourceState) -> None:
        own = _copy_to_load(state)  # it may keep and change it
        self.loader.load_state_dict(own)
        loaders.restore_pass_count(self.loader, state)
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
                reader.read_first()  # a stand-in calls that `iter()` only now
        if not position.begun:
            reader.start_state = reader.snapshot()
        if reader.read_first():  # a lazy sampler starts only now, while it is at the saved epoch
            return reader
        if position.index:  # the state was saved on the pass's last batch
            reader.exhausted = True
            return reader

        # Some loaders take the state of a finished pass to mean one more, empty, pass.
        with _randomness.forked():
            reader = self._read(taken=0)
        reader.start_state = reader.snapshot()
        reader.read_first()
        return reader

    def _read(self, taken: int) -> Reader:
        loader = self.loader
        iterator = iter(loader)

        def snapshot(note: None) -> SourceState | None:
            point_state_at(loader, iterator)
            try:
                state, tensors = _copy_with_tensors(loader.state_dict())  # it may be a dataset's
            except Exception as error:  # a plain loop never asks, so it must not stop this one
                self._warn_of_failure(error)
                return None
            epochs = loaders.sampler_epochs(loader)
            on_cpu = [tensor.is_cpu for tensor in tensors]
            places = {} if on_cpu == _like_generator_states(tensors) else {"on_cpu": on_cpu}
            return {"state": state, "epochs": epochs, **loaders.pass_count(loader), **places}

        return Reader(iterator, snapshot, taken)

    def _warn_of_failure(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The loader's own state_dict() could not be taken ({error!r}). Training is not "
                "affected, but a resume from this pass may repeat some samples and miss others. "
                "Mend that state_dict() if you resume from checkpoints."
            )


def _copy_with_tensors(value: Any) -> tuple[Any, list[Tensor]]:
    """A deep copy, and the tensors in it, in an order that saving and loading do not change."""
    copies: dict[int, Any] = {}
    return copy.deepcopy(value, copies), [c for c in copies.values() if isinstance(c, Tensor)]


def _like_generator_states(tensors: list[Tensor]) -> list[bool]:
    """Which tensors belong on the CPU if the state does not say, as none from 0.1.0 does."""
    return [tensor.dtype is torch.uint8 and tensor.dim() == 1 for tensor in tensors]


def _copy_to_load(state: SourceState) -> Any:
    """The loader's own state. Tensors that `torch.load(map_location=)` took off the CPU go back."""
    own, tensors = _copy_with_tensors(state["state"])
    on_cpu = state.get("on_cpu", _like_generator_states(tensors))
    replacements = {
        id(tensor): tensor.cpu()
        for tensor, belongs_on_cpu in zip(tensors, on_cpu, strict=False)
        if belongs_on_cpu and not tensor.is_cpu
    }
    return copy.deepcopy(own, replacements) if replacements else own


def _state_loses_order(loader: Any, position: Position) -> bool:
    """Whether torchdata's loader has one of torch's random samplers, which save nothing.

    Accelerate builds such a loader from `shuffle=True`. It does no harm where the next order is
    yet to be drawn, from the loop's own randomness.
    """
    if not (loaders.is_map_style(loader) and hasattr(loader, "next_iter_state")):
        return False
    if type(loaders.samplers(loader)[-1]) not in loaders.RANDOM_SAMPLERS:
        return False
    in_mid_pass = position.begun and position.index != loaders.trusted_length(loader)
    return in_mid_pass or bool(loaders.generators(loader))


def point_state_at(loader: object, iterator: Any) -> None:
    """Make a StatefulDataLoader's `state_dict` describe `iterator`, through a private attribute.

    It describes the newest one, which after an evaluation in mid-pass is the evaluation's.
    """
    newest = getattr(loader, "_iterator", None)
    if isinstance(loader, DataLoader) and type(newest) is type(iterator):
        loader._iterator = iterator
