"""Gradient accumulation for raw PyTorch loops: the big batch's run, however it is split."""

from ._block import MicroBatch, accumulate
from ._check import CheckReport, check
from ._errors import AccumulationError, AccumulationWarning
from ._evaluate import evaluate
from ._loader import AccumulationLoader, wrap
from ._meter import Meter
from ._sampler import WindowSampler
from ._state import GradientState

__version__ = "0.3.0"

__all__ = [
    "AccumulationError",
    "AccumulationLoader",
    "AccumulationWarning",
    "CheckReport",
    "GradientState",
    "Meter",
    "MicroBatch",
    "WindowSampler",
    "accumulate",
    "check",
    "evaluate",
    "wrap",
]
