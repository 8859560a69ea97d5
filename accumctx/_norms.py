"""Finding a model's normalisation layers, including those that TorchScript has compiled."""

import weakref
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ._torch import BatchNorm, RunningNorm

BATCH_NORM_REMEDY = (
    "Use GroupNorm or LayerNorm, or put those layers in eval() mode, with "
    "track_running_stats=True and before any torch.jit.trace."
)

# Reading a graph is too slow for every window, and a graph never changes.
_compiled_modes: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def may_keep_statistics(layer: nn.Module) -> bool:
    """Whether `layer` is a BatchNorm or an InstanceNorm."""
    if isinstance(layer, ScriptModule):  # it has lost its class, but not its attributes or name
        return hasattr(layer, "running_mean") or "BatchNorm" in str(layer.original_name)
    return isinstance(layer, RunningNorm)


def batch_norms(model: nn.Module, *, across_ranks_only: bool = False) -> dict[str, nn.Module]:
    """The layers that normalise with the statistics of whatever batch they are given, by name."""
    return {
        name or type(layer).__name__: layer
        for name, layer in model.named_modules()
        if uses_batch_statistics(layer)
        and not (across_ranks_only and isinstance(layer, nn.SyncBatchNorm))
    }


def uses_batch_statistics(layer: Any) -> bool:
    if isinstance(layer, BatchNorm):
        modes = [None]
    elif may_keep_statistics(layer) and isinstance(layer, ScriptModule):
        modes = _modes_in_graph(layer)
    else:
        return False
    by_its_mode = layer.training or getattr(layer, "running_mean", None) is None
    return any(by_its_mode if mode is None else mode for mode in modes)


def _modes_in_graph(layer: Any) -> list[Any]:
    """`training` in each call of batch_norm: a bool if tracing has fixed it, and else None."""
    if layer not in _compiled_modes:
        graph = layer.inlined_graph if layer._c._has_method("forward") else None
        calls = [] if graph is None else graph.findAllNodes("aten::batch_norm")
        _compiled_modes[layer] = [call.namedInput("training").toIValue() for call in calls]
    return _compiled_modes[layer]


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
