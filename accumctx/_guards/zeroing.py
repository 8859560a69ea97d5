"""Seeing `zero_grad(set_to_none=False)` on an accelerator, where it may count as no write."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import local

_READS = 3  # in mid-window; a habit shows on the first


class ZeroWatch:
    """Compares gradients' values before and after, which makes the host wait.

    So it looks only a few times, and only until a window of several batches has been stepped.
    """

    def __init__(self) -> None:
        self.is_active = True
        self._reads_left = _READS
        self._grads: list[Tensor] = []
        self._had_values: Tensor | None = None

    def record(self, sample: list[Tensor], *, closing: bool) -> None:
        """After a backward."""
        grads = [local(param.grad) for param in sample if param.grad is not None]
        device = grads[0].device if grads else None
        self._grads = [grad for grad in grads if grad.device == device and not grad.is_sparse]
        if device is not None and device.type in ("cpu", "meta"):
            self.is_active = False
        if not self.is_active or not (closing or self._reads_left):
            self._grads = []
        self._had_values = self._have_values() if self._grads else None

    def was_zeroed(self, *, in_mid_window: bool) -> bool:
        """Whether a gradient that had values after the latest backward has none now."""
        if self._had_values is None:
            return False
        self._reads_left -= in_mid_window
        was_zeroed = bool((self._had_values & ~self._have_values()).any())
        self.release()
        return was_zeroed

    def release(self) -> None:
        self._grads, self._had_values = [], None

    def start_window(self, *, thorough: bool) -> None:
        # A run whose windows all have one batch stops looking after its second.
        self.is_active &= thorough and self._reads_left == _READS

    def _have_values(self) -> Tensor:
        return torch.stack([grad.any() for grad in self._grads])
