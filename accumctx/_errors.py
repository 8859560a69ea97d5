"""The package's error and warning, and the wording and checks that modules share."""

import inspect
import numbers
import warnings

UNLESS_STRICT = (
    "To accept starting it again, load by hand with loader.load_state_dict(state, strict=False). "
    "dcp.load and Accelerate's load_state cannot pass that, so before them write "
    "`loader.load_state_dict = functools.partial(loader.load_state_dict, strict=False)`."
)
BATCH_NORM_REMEDY = (
    "Use GroupNorm or LayerNorm, or put those layers in eval() mode, with track_running_stats=True."
)


class AccumulationError(RuntimeError):
    """The training loop did something that would make an update wrong."""


class AccumulationWarning(UserWarning):
    """Training goes on, but may not be the run that the big batch would give."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was seen."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and f"{frame.f_globals.get('__name__')}".startswith("accumctx."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AccumulationWarning, stacklevel=level)


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def integer(name: str, value: object, minimum: int | None = 1) -> int:
    """Return `value` as an int. NumPy integers pass; bools and floats do not."""
    wanted = "an integer" if minimum is None else f"an integer of {minimum} or more"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return int(value)
