"""Runs that can be saved at any moment and resumed, in this process or from the command line."""

import copy
import io
import itertools
import random
import sys
from dataclasses import dataclass

import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.loaders import LOADERS
from tests.support.oracle import decay, flat, make_model, sgd, token_loss

EPOCHS = 3


STEPS = {"3": 3, "9": 9, "ramp": lambda step: 1 + step % 4}


@dataclass
class Job:
    loader: str
    tail: str = "step"
    steps: str = "3"
    dropout: float = 0.0
    first_pass: int | None = None  # the loop leaves its first pass after this many batches

    def run(self, checkpoint=None, saves=None):
        """Train to the end. Appends (moment, checkpoint) to `saves` at every chance to save."""
        torch.manual_seed(0), random.seed(0)
        model = nn.Sequential(nn.Dropout(self.dropout), make_model())
        inner = LOADERS[self.loader]()
        split = () if "planned" in self.loader else (STEPS[self.steps],)
        loader = wrap(inner, *split, tail=self.tail)
        optimizer = sgd(model)
        _, per_update = loader.gate(optimizer, decay(optimizer))
        optimizer, per_epoch = loader.gate(optimizer, decay(optimizer))
        parts = [model, optimizer, per_update, per_epoch, loader]
        if checkpoint is not None:
            *states, torch_rng, python_rng = torch.load(io.BytesIO(checkpoint), weights_only=True)
            torch.set_rng_state(torch_rng), random.setstate(python_rng)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

        def save(moment):
            if saves is not None:
                states = [part.state_dict() for part in parts]
                torch.save(
                    [*states, torch.get_rng_state(), random.getstate()], file := io.BytesIO()
                )
                saves.append((moment, file.getvalue()))

        save("start")
        for epoch in range(loader.state.epoch, EPOCHS):
            if "distributed" in self.loader:
                loader.set_epoch(epoch)
            for batch in itertools.islice(loader, None if epoch else self.first_pass):
                with accumulate(model, loader) as micro:
                    micro.backward(token_loss(model, batch), batch[2].sum())
                    save("before step")
                    optimizer.step()
                    per_update.step()
                save("window end" if micro.sync_gradients else "mid-window")
            per_epoch.step()
            save("pass end")
        return copy.deepcopy(model), loader.state.global_step


if __name__ == "__main__":
    jobs = torch.load(sys.argv[1])
    results = [Job(*job).run(checkpoint) for job, checkpoint in jobs]
    torch.save([(flat(model), steps) for model, steps in results], sys.argv[1])
