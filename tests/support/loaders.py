"""One of each kind of loader that users wrap."""

import random

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

from accumctx import WindowSampler
from tests.support.oracle import make_data, make_loader

DATA = make_data(13)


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
    def __init__(self, data=DATA):
        self.data = data

    def __iter__(self):
        return iter(self.data)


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
    "stream": lambda: DataLoader(Samples(), 2),
    "shuffled stream": lambda: Unsized(DataLoader(DATA, 2, shuffle=True)),
    "planned": lambda: planned(2),
    "planned by 5": lambda: planned(5),
    "planned persistent": lambda: planned(2, **PERSISTENT),
    "planned stateful": lambda: planned(2, stateful),
}


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)
