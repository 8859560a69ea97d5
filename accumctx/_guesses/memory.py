"""Recognising that memory has run out."""

from __future__ import annotations

import torch

_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "_alloc_failed",
)


def is_out_of_memory(error: Exception) -> bool:
    """Question: would a smaller chunk have got past this error?

    Evidence: its type or, as the CPU, MPS, cuBLAS and cuDNN raise a plain RuntimeError, its words.
    If wrong: the loop gets the error all the same, at once or when a single row has failed too.
    """
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(each in str(error).lower() for each in _PHRASES)
