"""A loader's own state, after `torch.load(map_location=device)` has moved every tensor in it."""

import io

import torch

from accumctx import accumulate, wrap
from tests.support.devices import device
from tests.support.launch import over
from tests.support.loaders import stateful


def train(loader, stop_at=None):
    """The samples that were trained on."""
    model, seen = torch.nn.Linear(1, 1).to(device()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(model(batch.to(device()).float()[:, None]).mean())
            micro.step(optimizer)
        seen += batch.tolist()
        if loader.state.global_step == stop_at:
            break
    return seen


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), device(), weights_only=True)


def shuffled(dataset, seed):
    generator = torch.Generator().manual_seed(seed)
    return stateful(dataset, 2, shuffle=True, generator=generator)


@over(1, 2)
def case_a_stateful_dataloader_resumes(round_trips):
    whole = train(wrap(shuffled(range(12), 0), 2))
    first = train(loader := wrap(shuffled(range(12), 0), 2), stop_at=1)
    for _ in range(round_trips):
        state = through_a_file(loader.state_dict())
        (loader := wrap(shuffled(range(12), 1), 2)).load_state_dict(state)
    assert first + train(loader) == whole and len(first) == 4


class WithTensors(list):
    loaded = None

    def state_dict(self):
        mask = torch.ones(3, dtype=torch.uint8, device=device())
        return {"order": torch.arange(3), "nested": [mask, (mask, torch.ones(1))]}

    def load_state_dict(self, state):
        self.loaded = state


def case_the_users_tensors_come_back_where_they_were():
    train(loader := wrap(shuffled(WithTensors(range(12)), 0), 2), stop_at=1)
    resumed = wrap(shuffled(dataset := WithTensors(range(12)), 0), 2)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    train(resumed)
    mask, (same_mask, ones) = dataset.loaded["nested"]
    assert dataset.loaded["order"].is_cpu and ones.is_cpu, dataset.loaded
    assert mask.device == same_mask.device == device(), dataset.loaded
