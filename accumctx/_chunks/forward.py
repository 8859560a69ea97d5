"""`forward_in_chunks`: each chunk's graph is dropped, and made again after the loss's backward.

That replay is outside autograd's engine. Inside it FSDP would not reshard, the window could not
reach the sums, and a compiled or graphed function would not save what it first did.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .._batches import with_own_containers
from .._errors import AccumulationError
from .._graph import is_of_parameters
from .._snapshots import Snapshot, leaving_no_trace
from .._tally import Refusal
from .._torch import backward, leaves_among, leaves_of, nodes_of
from .._window import Window
from .cutting import Cutter, Rows, Trunk
from .outputs import Named, check_same_outputs, joined, rows_in, with_tensors

Grads = Sequence[Tensor | None]
_next_node_number = torch._C._autograd._get_sequence_nr


def run_chunk(function: Callable[[Any], Any], chunk: Any, rows: Rows) -> tuple[Any, Named]:
    """The function's outputs without their tensors, and those."""
    torch.clear_autocast_cache()  # chunks that shared a cached cast would be summed in bf16
    outputs = function(chunk)
    # A view, such as `hidden[:, 0]`, would keep the activations of every token alive.
    tensors = {name: tensor.clone() for name, tensor in rows_in(outputs, len(rows)).items()}
    return with_tensors(outputs, itertools.repeat(torch.empty(0))), tensors


class ReplayedForward:
    """One call in grad mode. `plan` may end in repeats, which only keep the ranks in step."""

    def __init__(
        self, function: Callable[[Any], Any], cutter: Cutter, plan: list[Rows], window: Window
    ) -> None:
        self._function, self._cutter, self._plan, self._window = function, cutter, plan, window
        self._batch = with_own_containers(cutter.batch)
        self._trunk = Trunk(self._batch)
        self.is_in_own_backward = False  # the block's, which `replay` will follow
        self.kept: Named | None = None  # the last chunk's outputs, whose graph spares its replay
        self._grads: list[Grads] = []  # of the outputs, from each backward that has reached them
        self._reached: dict[Tensor, None] = {}  # the leaves of the graphs, in order
        self._uses_older_graph = False  # as with `gain = log_gain.exp()` before the call
        self._node_numbers: list[range] = []  # of each chunk's graph
        self._first: list[Named] = []  # each chunk's outputs, where they are to be compared
        self.places: list[tuple[int, str]] = []  # the chunk and name of each that has a graph
        self._conditions = _conditions_now(window)
        self._start = Snapshot(window.model)

    @property
    def shares_a_graph(self) -> bool:
        """Whether its replay goes through nodes that another backward must leave whole."""
        return self._uses_older_graph or bool(self._trunk.leaves)

    def run(self) -> Any:
        """The first forward. It makes graphs too, as some layers take another path without."""
        model, parts = self._window.model, []
        self._start.generators.restore()  # cuDNN's RNN dropout then reseeds, as it will in a replay
        for number, rows in enumerate(self._plan):
            self.kept = None
            began = _next_node_number()
            structure, self.kept = self._run_chunk(self._trunk.batch, rows)
            self._node_numbers.append(range(began, _next_node_number()))
            self._note_graph(number, self.kept)
            parts.append({name: tensor.detach() for name, tensor in self.kept.items()})
        torch.clear_autocast_cache()
        self._start.note_writes()
        if model.replicas.fsdp:
            self.kept = None
        # On a device, comparing makes the host wait.
        if compares := not model.history.has_closed or all(
            d.type == "cpu" for d in model.devices()
        ):
            self._first = [dict(part) for part in parts]

        if self.places:
            for tensor, leaf in self._trunk.leaves.items():
                if self._reached.pop(leaf, False) is None:
                    self._reached |= dict.fromkeys(leaves_of(tensor))
            outputs = [parts[number][name] for number, name in self.places]
            gated = _Gate.apply(self._on_backward, outputs, *self._reached)  # type: ignore[no-untyped-call]
            for (number, name), tensor in zip(self.places, gated, strict=True):
                parts[number][name] = tensor
        return with_tensors(structure, joined(parts, self._plan, compares=compares))

    def _run_chunk(self, batch: Any, rows: Rows) -> tuple[Any, Named]:
        return run_chunk(self._function, self._cutter.take(batch, rows), rows)

    def _note_graph(self, number: int, outputs: Named) -> None:
        nodes = nodes_of(*outputs.values())
        self.places += [(number, name) for name, each in outputs.items() if each.requires_grad]
        self._reached |= dict.fromkeys(leaves_among(nodes))
        if not number:
            began = self._node_numbers[0].start
            self._uses_older_graph = any(node._sequence_nr() < began for node in nodes)

    def check_loss(self, nodes: list[Any]) -> None:
        """A loss may reach a chunk's graph around the outputs, through a hook or an attribute."""
        first, last = (
            [node for node in nodes if node._sequence_nr() in self._node_numbers[place]]
            for place in (0, -1)
        )
        if last:
            self.kept = None  # the loss's backward will spend it
            if not first and not all(is_of_parameters((node, 0)) for node in last):
                self._window.refuse(Refusal.LOSS_OF_LAST_CHUNK)

    # The backward

    def _on_backward(self, grads: Grads) -> list[Tensor | None]:
        """Given the gradients of the outputs, those of the leaves."""
        if self.is_in_own_backward:
            self._grads.append(grads)
            # The engine goes on to each leaf all the same, and would hand its hooks a None.
            return [
                t.new_zeros(()).expand_as(t) if t._backward_hooks else None for t in self._reached
            ]
        if self._window.model.replicas.fsdp:
            raise AccumulationError(
                "Under FSDP only micro.backward() can pass through forward_in_chunks(), as any "
                "other backward would leave the whole model unsharded. Use it, or use DDP."
            )
        # Some other backward, such as `torch.autograd.grad`, needs them at once.
        leaves, creates_graph, self.kept = [*self._reached], torch.is_grad_enabled(), None
        keeps_graph = creates_graph or self.shares_a_graph
        totals: list[Any] = [None] * len(leaves)

        def add_up(tensors: list[Tensor], seeds: list[Tensor]) -> None:
            found = torch.autograd.grad(
                tensors, leaves, seeds, keeps_graph, creates_graph, allow_unused=True
            )
            totals[:] = map(_sum, totals, found)

        self._again(self._batch, grads, add_up)
        return totals

    def replay(self, inputs: tuple[Tensor, ...], *, retain_trunk: bool) -> None:
        """Take the gradients that have come to the outputs the rest of the way."""
        if not self._grads:
            return
        grads, self._grads = [_sum(*each) for each in zip(*self._grads, strict=True)], []
        wanted = self._trunk.with_leaves(inputs) or None

        def accumulate(tensors: list[Tensor], seeds: list[Tensor]) -> None:
            torch.autograd.backward(tensors, seeds, self._uses_older_graph, inputs=wanted)
            self._window.note_replay()

        self._again(self._trunk.batch, grads, accumulate)
        if (loss := self._trunk.as_loss()) is not None:
            backward(loss, torch.ones_like(loss), retain_trunk, inputs)

    def _again(
        self, batch: Any, grads: Grads, go_back: Callable[[list[Tensor], list[Tensor]], None]
    ) -> None:
        """From the same start and in the same order, each chunk meets the state it first did."""
        seeds: list[Named] = [{} for _ in self._plan]
        for (number, name), grad in zip(self.places, grads, strict=True):
            if grad is not None:
                seeds[number][name] = grad

        def use(outputs: Named, seeds: Named) -> None:
            if seeds:
                go_back([outputs[name] for name in seeds], [*seeds.values()])

        if self.kept is not None:
            use(self.kept, seeds.pop())
            self.kept = None
        with leaving_no_trace(self._window.model):
            self._start.restore()
            for number, its_seeds in enumerate(seeds):
                with self._conditions():
                    outputs = self._run_chunk(batch, self._plan[number])[1]
                if self._first:
                    check_same_outputs(self._first[number], outputs)
                use(outputs, its_seeds)
                del outputs


def _sum(*grads: Tensor | None) -> Tensor | None:
    given = [grad for grad in grads if grad is not None]
    return sum(given[1:], given[0]) if given else None


class _Gate(torch.autograd.Function):
    """Ties the chunks' outputs to every leaf that their dropped graphs reached."""

    @staticmethod
    def forward(ctx: Any, on_backward: Any, outputs: list[Tensor], *leaves: Tensor) -> Any:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.on_backward(grads)


def _conditions_now(window: Window) -> Callable[[], Any]:
    """A context like those around the call, which have ended by the time of its replay."""
    kinds = {"cpu", "cuda", *(device.type for device in window.model.devices())}
    dtypes = {
        kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in filter(torch.amp.is_autocast_available, kinds)
    }
    caches, default_device = torch.is_autocast_cache_enabled(), torch.get_default_device()

    @contextmanager
    def restored() -> Iterator[None]:
        with torch.enable_grad(), ExitStack() as stack:
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            for kind, dtype in dtypes.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, caches))
            yield

    return restored
