"""`Meter`: the loss and the metrics of many windows."""

from collections.abc import Mapping
from typing import Any

from ._block import MicroBatch
from ._metrics import Metric, Sum, Sums, add_to, on_host, one_number

FORMAT = 1
LOSS = "\0loss"  # no metric's name, as one that is called "loss" replaces it


class Meter:
    """Exact numbers over the windows between two logs.

    >>> import torch
    >>> from accumctx import accumulate, wrap
    >>> model, meter, train = torch.nn.Linear(3, 1), Meter(), wrap(torch.randn(10, 3).split(4), 2)
    >>> for x in train:
    ...     with accumulate(model, train) as micro:
    ...         micro.backward(model(x).square().mean(), metrics={"rows": (len(x), "sum")})
    ...     meter.add(micro)
    >>> meter.pop()["rows"]
    10.0
    """

    def __init__(self) -> None:
        self._sums: Sums = {}
        self._token = object()  # which it leaves on the windows that it has taken in
        # The number of the latest window, if it had no step yet: a checkpoint would replay it.
        self._unstepped = self._replayed = 0

    def add(self, micro: MicroBatch) -> None:
        """Take in the window, if this batch has closed it. It makes no collective and no wait."""
        if not isinstance(micro, MicroBatch):
            raise TypeError(f"Meter.add() takes what `with accumulate(...)` gives, got {micro!r}.")
        turn, window = micro._entered
        if window.closed_on is not turn or window.lost or self._token in window.meters:
            return
        number, sums = turn.number or micro._run.global_step + 1, dict(window.metric_sums())
        if window.weight:
            loss = window.loss()
            weight = 1.0 if window.is_a_sum() else window.weight
            sums[LOSS] = Metric(one_number("loss", loss), weight, loss.dtype).as_sum(weight)
        if number != self._replayed:
            add_to(self._sums, sums)
        window.meters += (self._token,)
        self._unstepped, self._replayed = 0 if window.stepped_by else number, 0

    def read(self) -> dict[str, float]:
        """The loss and each metric, over all that has been added."""
        return results(on_host(self._sums))

    def pop(self) -> dict[str, float]:
        """Read, and start again from nothing."""
        numbers, self._sums = self.read(), {}
        return numbers

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Save it after `add`."""
        rows = [(name, k, float(t), float(w)) for name, (k, t, w) in on_host(self._sums).items()]
        # torch.distributed.checkpoint loads only the keys of a fresh state, so a tuple hides ours.
        return {"meter_format": FORMAT, "sums": (len(rows), self._unstepped, *rows)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace what it holds. A state that is refused changes nothing."""
        match state_dict:
            case {"meter_format": int(version)} if version != FORMAT:
                raise ValueError(
                    f"The meter's state has format {version}, and this release reads format "
                    f"{FORMAT}. Upgrade accumctx to the release that saved it, or a newer one."
                )
            case {"meter_format": int(), "sums": (int(count), int(unstepped), *rows)}:
                sums = dict(filter(None, map(_checked_row, rows)))
                if len(sums) == len(rows) == count:
                    self._sums, self._unstepped, self._replayed = sums, unstepped, unstepped
                    return
        raise ValueError(
            "This is not a Meter's state, or it is truncated or damaged. Pass what "
            "Meter.state_dict() returned, or load an earlier checkpoint."
        )


def _checked_row(row: Any) -> tuple[str, Sum] | None:
    match row:
        case (str(name), "mean" | "sum" | "max" | "min" as kind, float(total), float(weight)):
            return (name, Sum(kind, total, weight)) if weight >= 0 else None
    return None


def results(sums: Sums) -> dict[str, float]:
    """Of sums that are on the host, with the loss first."""
    numbers = {name: float(each.result()) for name, each in sums.items()}
    return ({"loss": numbers.pop(LOSS)} if LOSS in numbers else {}) | numbers
