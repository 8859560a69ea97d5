"""The error for a function that `forward_in_chunks` cannot run a second time."""

from __future__ import annotations

import torch
from torch import Tensor

from .._errors import AccumulationError

_ROUNDING = 8  # in units of a dtype's epsilon; kernels that add in no fixed order differ this much
_LEAST_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # those of `check`


def check_same_outputs(first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
    for name, old in first.items():
        new = second.get(name)
        if new is None or new.shape != old.shape or _differ(old, new):
            raise AccumulationError(
                f"The function gave another {name} when it ran again on the same chunk, so the "
                "gradient would belong to other outputs than the loss. Draw random numbers with "
                "torch rather than Python's random or NumPy, or before the call, and change "
                "nothing that the function reads until after micro.backward()."
            )


def _differ(old: Tensor, new: Tensor) -> bool:
    if old.is_meta or not old.numel():
        return False
    if not (old.is_floating_point() or old.is_complex()):
        return not torch.equal(old, new)
    tolerance = max(_ROUNDING * torch.finfo(old.dtype).eps, _LEAST_TOLERANCE.get(old.dtype, 0))
    if torch.is_autocast_enabled(old.device.type):  # fp32 outputs may have been through bf16
        tolerance = max(tolerance, torch.finfo(torch.get_autocast_dtype(old.device.type)).eps)
    size = old.abs().nan_to_num(0, 0).max()
    return bool(((new - old).abs() > tolerance * size).any())
