"""`forward_in_chunks`: a forward whose activations are made again, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cutting import Cutter, Rows, select
from .outputs import tensors_in, with_tensors
from .recompute import Recomputation
from .snapshots import SideEffects, Snapshot

Compare = Callable[[dict[str, Tensor], dict[str, Tensor]], None]  # outputs, first and second time


def forward_in_chunks(
    function: Callable[[Any], Any],
    cutter: Cutter,
    plan: list[Rows],
    effects: SideEffects,
    compare: Compare | None,
    *,
    keep_last_graph: bool,
) -> Any:
    """`function(batch)`. The last chunk's backward comes first, so it can keep its graph."""
    if len(plan) == 1:
        outputs = function(cutter.batch)
        _checked(outputs, cutter.rows)
        return outputs
    is_sorted = [row for rows in plan for row in rows] != list(range(cutter.rows))
    if is_sorted:
        plan = plan[::-1]  # the costliest last
    recomputation, parts = Recomputation(effects.devices), []
    for rows in plan:
        chunk = _Chunk(function, cutter, rows, effects, compare)
        if (rows is plan[-1] and keep_last_graph) or not torch.is_grad_enabled():
            outputs = chunk.run()
        else:
            outputs = recomputation.run(chunk.run_first, chunk.run_again)
        parts.append(_checked(outputs, len(rows)))
    joined = [_joined(name, parts) for name in _same_names(parts)]
    if is_sorted:
        order = [row for rows in plan for row in rows]
        places = sorted(range(cutter.rows), key=order.__getitem__)
        joined = [select(tensor, places) for tensor in joined]
    return with_tensors(outputs, iter(joined))


class _Chunk:
    """The function on one chunk. It runs again as it first did, and then leaves no trace."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        cutter: Cutter,
        rows: Rows,
        effects: SideEffects,
        compare: Compare | None,
    ) -> None:
        self._function, self._cutter, self._rows = function, cutter, rows
        self._effects, self._compare = effects, compare
        self._before: Snapshot | None = None
        self._first_outputs: dict[str, Tensor] = {}

    def run(self) -> Any:
        # Chunks that shared autocast's cached casts would add their gradients up in bf16.
        torch.clear_autocast_cache()
        outputs = self._function(self._cutter.take(self._rows))  # anew: it may pop from its chunk
        # A view, such as `hidden[:, 0]`, would keep the activations of every token alive.
        return with_tensors(outputs, map(Tensor.clone, tensors_in(outputs, "output").values()))

    def run_first(self) -> Any:
        self._before = Snapshot(self._effects)
        outputs = self.run()
        self._before.note_forward_done()
        if self._compare is not None:
            found = tensors_in(outputs, "output")
            self._first_outputs = {name: tensor.detach() for name, tensor in found.items()}
        return outputs

    def run_again(self) -> None:
        before, now = self._before, Snapshot(self._effects)
        assert before is not None
        before.restore()
        before.lend_copies()
        try:
            outputs = self.run()
        finally:
            now.restore()
        if self._compare is not None:
            with torch.no_grad():
                self._compare(self._first_outputs, tensors_in(outputs, "output"))


def _checked(outputs: Any, rows: int) -> dict[str, Tensor]:
    found = tensors_in(outputs, "output")
    for name, tensor in found.items():
        if len(tensor) != rows:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} for a chunk of {rows} rows, so the "
                "outputs cannot be joined. Return only tensors with a row for each sample."
            )
    return found


def _same_names(parts: list[dict[str, Tensor]]) -> list[str]:
    for part in parts:
        if differing := part.keys() ^ parts[-1].keys():
            raise ValueError(
                f"{min(differing)} is a tensor for some chunks only, so the chunks' outputs cannot "
                "be joined. Return the same structure for every chunk."
            )
    return list(parts[-1])


def _joined(name: str, parts: list[dict[str, Tensor]]) -> Tensor:
    tensors = [part[name] for part in parts]
    if len(shapes := sorted({tuple(tensor.shape[1:]) for tensor in tensors})) > 1:
        raise ValueError(
            f"A row of {name} has shape {shapes[0]} in one chunk and {shapes[-1]} in another, so "
            "they cannot be joined. Pool over the tokens inside the function, or pad them back."
        )
    return torch.cat(tensors)
