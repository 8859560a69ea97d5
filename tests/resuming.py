"""Runs that can be saved at any moment and resumed, in this process or from the command line."""

import copy
import io
import random
import sys
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from accumctx import WindowSampler, accumulate, wrap

from .oracle import *

DATA = make_data(13)
EPOCHS = 3


class StatefulStream:
    def __init__(self):
        self.batches, self.state = list(make_loader(13, 2)), {"next": 0}

    def __iter__(self):
        while self.state["next"] < len(self.batches):
            self.state["next"] += 1
            yield self.batches[self.state["next"] - 1]
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Samples(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class PythonShuffle:
    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(random.sample(range(len(DATA)), len(DATA)))


class Subclassed(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def stateful_distributed():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return stateful(DATA, 2, sampler=StatefulDistributedSampler(DATA, 1, 0))


def planned(batch_size, kind=DataLoader, **options):
    sampler = WindowSampler(DATA, 5, batch_size=batch_size, lengths=DATA.tensors[2].sum(1))
    return kind(DATA, batch_sampler=sampler, **options)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "sequence": lambda: list(make_loader(13, 2)),
    "shuffled": lambda: DataLoader(DATA, 2, shuffle=True),
    "generator": lambda: DataLoader(DATA, 2, True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(DATA, 2, sampler=WeightedRandomSampler(range(1, 14), 13)),
    "distributed": lambda: DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 1, 0)),
    "python": lambda: DataLoader(DATA, 2, sampler=PythonShuffle()),
    "subclass": lambda: Subclassed(DATA, 2, shuffle=True),
    "workers": lambda: DataLoader(DATA, 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(DATA, 2, shuffle=True, **PERSISTENT),
    "stateful": lambda: stateful(DATA, 2, shuffle=True),
    "stateful workers": lambda: stateful(DATA, 2, shuffle=True, **PERSISTENT),
    "stateful distributed": stateful_distributed,
    "stateful iterable": lambda: stateful(Samples(), 2),
    "stateful stream": StatefulStream,
    "planned": lambda: planned(2),
    "planned by 5": lambda: planned(5),
    "planned persistent": lambda: planned(2, **PERSISTENT),
    "planned stateful": lambda: planned(2, stateful),
}
STEPS = {"3": 3, "9": 9, "ramp": lambda step: 1 + step % 4}


@dataclass
class Job:
    loader: str
    tail: str = "step"
    steps: str = "3"
    dropout: float = 0.0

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
            for batch in loader:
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
