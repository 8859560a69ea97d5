"""python examples/resume.py [--checkpoint run.pt]

Kill it whenever you like and start it again: it resumes by itself, and ends with the very weights
of a run that was never interrupted. Delete the checkpoint to start afresh.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accumctx import Meter, accumulate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("run.pt"))
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
x = torch.randn(1000, 16)
dataset = TensorDataset(x, x[:, :4].argmax(1))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)).to(device)
train = wrap(DataLoader(dataset, batch_size=8, shuffle=True), steps=4)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, train.total_steps(args.epochs))
meter = Meter()
parts = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "train": train,
    "meter": meter,
}
# Shuffling draws from the CPU's generator, and dropout from the device's.
generators = [torch] if device == "cpu" else [torch, torch.get_device_module(device)]


def save():
    state = {name: part.state_dict() for name, part in parts.items()}
    partial = args.checkpoint.with_suffix(".partial")
    torch.save(state | {"rng": [generator.get_rng_state() for generator in generators]}, partial)
    os.replace(partial, args.checkpoint)  # a kill in mid-write leaves the last checkpoint whole


if args.checkpoint.exists():
    state = torch.load(args.checkpoint, "cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    for generator, rng in zip(generators, state["rng"], strict=False):
        generator.set_rng_state(rng)
    print(f"resumed at update {train.state.global_step}")

for epoch in range(train.state.epoch, args.epochs):
    for inputs, targets in train:
        with accumulate(model, train) as micro:
            micro.backward(F.cross_entropy(model(inputs.to(device)), targets.to(device)))
            micro.step(optimizer, scheduler)
        meter.add(micro)
        if micro.every(50):
            step, loss = train.state.global_step, meter.pop()["loss"]
            save()
            print(f"epoch {epoch}, update {step}: loss {loss:.4f}, saved", flush=True)

total = sum(param.cpu().double().sum().item() for param in model.parameters())
print(f"sum of the final weights: {total!r}")
