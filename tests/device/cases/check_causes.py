"""`check` names each cause on the device, and leaves the device as it was."""

from contextlib import nullcontext

import torch
from torch import nn

from accumctx import check
from tests.support.devices import device, no_float64, to_device
from tests.support.launch import over
from tests.support.models import normed
from tests.support.oracle import (
    errors,
    flat,
    make_data,
    make_model,
    miscounted_loss,
    sample_loss,
    token_loss,
)


def counted_loss(model, batch):
    return token_loss(model, batch), batch[2].sum()


def coupled_loss(model, batch):
    return errors(model, batch).mean(1).logsumexp(0)


def with_dropout():
    return nn.Sequential(nn.Dropout(), make_model())


SETUPS = {
    "right": (make_model, counted_loss, []),
    "tokens that are read": (make_model, token_loss, []),
    "miscounted tokens": (make_model, miscounted_loss, ["weight"]),
    "batch norm": (normed, sample_loss, ["batch_norm"]),
    "dropout": (with_dropout, sample_loss, ["randomness"]),
    "coupled": (make_model, coupled_loss, ["coupled_loss"]),
}


@over(*((setup, float64) for setup in SETUPS for float64 in (True, False)))
def case_causes(setup, float64):
    build, loss_fn, causes = SETUPS[setup]
    module = torch.get_device_module(device())
    with nullcontext() if float64 else no_float64():
        model, samples = to_device(build()), to_device(list(make_data(8)))
        rng = module.get_rng_state()
        values = flat(model.state_dict().values())
        report = check(model, loss_fn, samples, 3)
    assert (report.ok, report.causes) == (not causes, causes), str(report)
    assert torch.equal(rng, module.get_rng_state())
    assert torch.equal(values, flat(model.state_dict().values()))
    assert all(param.grad is None for param in model.parameters())
