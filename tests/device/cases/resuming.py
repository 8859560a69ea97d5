"""A run with dropout on the device, stopped anywhere, goes on as if it had not been."""

import io

import torch
from torch import nn

from accumctx import wrap
from tests.support.devices import device, to_device
from tests.support.launch import over
from tests.support.loaders import LOADERS
from tests.support.oracle import distance, make_model, sgd, train_on


def run(kind, checkpoint=None, *, restores_device_rng=True):
    """The trained model, and a checkpoint from the end of each window."""
    torch.manual_seed(0 if checkpoint is None else 1)
    model = to_device(nn.Sequential(nn.Dropout(0.3), make_model()))
    loader, optimizer = wrap(LOADERS[kind](), 3), sgd(model)
    scaler = torch.amp.GradScaler(device().type, growth_interval=2)
    parts, module, saves = [model, optimizer, scaler, loader], torch.get_device_module(device()), []
    if checkpoint is not None:
        *states, host_rng, device_rng = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(host_rng)
        if restores_device_rng:
            module.set_rng_state(device_rng)
    for _ in range(loader.state.epoch, 2):
        for batch in loader:
            micro = train_on(model, loader, to_device(batch), optimizer, tokens=True, scaler=scaler)
            if micro.sync_gradients:
                states = [part.state_dict() for part in parts]
                file = io.BytesIO()
                torch.save([*states, torch.get_rng_state(), module.get_rng_state()], file)
                saves.append(file.getvalue())
    return model, saves


@over("shuffled", "stateful stream")
def case_from_every_window(kind):
    wanted, saves = run(kind)
    assert len(saves) == 6
    for checkpoint in saves:
        assert distance(run(kind, checkpoint)[0], wanted) == 0


def case_the_device_rng_is_needed():
    wanted, saves = run("shuffled")
    assert distance(run("shuffled", saves[3], restores_device_rng=False)[0], wanted) > 1e-4
