"""Whether a model's backward runs in fp16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch import nodes_of


def passes_through_fp16(loss: Tensor) -> bool:
    """Whether gradients take the form of fp16 on their way back from `loss`.

    Question: must a guess of the window's weight be near the truth? On several ranks that can cost
        a collective, and only fp16's narrow range needs it.
    Evidence: the dtypes in the graph of the model's first loss, which shows autocast and FSDP's
        casts too, but not the inside of a compiled graph.
    If wrong: with no scaler, very heavy weights overflow in mid-window.
    """
    return any(torch.float16 in dtypes_into(node) for node in nodes_of(loss))


def dtypes_into(node: Any) -> list[torch.dtype]:
    """The dtypes of the gradients that a node of the graph receives."""
    try:
        return [metadata.dtype for metadata in node._input_metadata]
    except (AttributeError, RuntimeError):  # not every kind of node tells
        return []
