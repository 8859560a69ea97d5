"""An evaluation with every kind of metric, and what the whole set gives as one batch."""

import pytest
import torch

from tests.support.oracle import errors, token_loss


def scored(model, batch):
    each = errors(model, batch)
    return (
        token_loss(model, batch),
        batch[2].sum(),
        {
            "on tokens": each[batch[2]].sqrt().mean(),
            "on samples": (each.mean(), len(each)),
            "tokens": (batch[2].sum(), "sum"),
            "worst": (each.max(), "max"),
            "best": (each.min().item(), "min"),
            "rows": (each[:, :2], "cat"),
            "targets": (batch[1][:, 0].tolist(), "cat"),
        },
    )


def assert_is_whole_set(found, model, data, *, in_order=True):
    """`model` is a plain one."""
    batch = data[:]
    with torch.no_grad():
        each = errors(model, batch)
    numbers = {
        "loss": each[batch[2]].mean(),
        "on tokens": each[batch[2]].sqrt().mean(),
        "on samples": each.mean(),
        "tokens": batch[2].sum(),
        "worst": each.max(),
        "best": each.min(),
    }
    rows, targets = found.pop("rows"), found.pop("targets")
    assert found == pytest.approx({name: n.item() for name, n in numbers.items()}, rel=1e-10)
    order = [batch[1][:, 0].tolist().index(target) for target in targets]
    assert (order if in_order else sorted(order)) == list(range(len(data)))
    torch.testing.assert_close(rows, each[order, :2], rtol=1e-10, atol=1e-14)
