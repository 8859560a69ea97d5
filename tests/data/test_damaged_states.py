"""Each field of real states is dropped or retyped: the load refuses it, or the data is the same."""

import copy
import json
import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from accumctx import accumulate, wrap
from tests.support.loaders import LOADERS
from tests.support.states import consume, numbers, resumed, state_after

# Workers add no field to a state, bar those in a loader's own.
KINDS = {
    name: make
    for name, make in LOADERS.items()
    if "workers" not in name and "persistent" not in name
}
DROPPED = object()
REPLACEMENTS = [DROPPED, None, True, 7, 1.5, "text", [], {}, torch.tensor([1.0, 2.0])]
# In these, and in a sampler's epoch, a number and None are both right. A swap makes a sound state
# of another loader.
NUMBER_OR_NONE = ("length", "dataset size", "batch_size", "checksum")


def build(kind):
    torch.manual_seed(0)
    random.seed(0)
    options = {} if "planned" in kind else {"steps": 3, "tail": "carry"}
    return wrap(KINDS[kind](), **options)


def train_on(loader):
    """Two epochs' batches and window ends from where the loader stands, and a state at each."""
    parameter, seen, states = torch.ones(1, requires_grad=True), [], []
    for epoch in range(loader.state.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), 1)
            seen.append((batch[0].sum().item(), micro.sync_gradients, loader.state.global_step))
            states.append(loader.state_dict())
        states.append(loader.state_dict())
    return seen, states


def fields(value, path=()):
    """The path and value of every field. Of a generator's hundreds of words, the first few."""
    if isinstance(value, dict):
        items = value.items()
    else:
        items = enumerate(value[:5]) if isinstance(value, (list, tuple)) else ()
    for key, item in items:
        yield (*path, key), item
        yield from fields(item, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    items = dict(value if isinstance(value, dict) else enumerate(value))
    items[path[0]] = replaced(items[path[0]], path[1:], new)
    items = {key: item for key, item in items.items() if item is not DROPPED}
    return items if isinstance(value, dict) else type(value)(items.values())


def damaged(state):
    for path, old in fields(state):
        if "state" in path:  # a loader's own: only a loss can be seen
            yield path, replaced(state, path, DROPPED)
            continue
        news = [new for new in REPLACEMENTS if type(new) is not type(old)]
        if path[-1] in NUMBER_OR_NONE or path[-2:-1] == ("epochs",):
            news = [new for new in news if new is not None and type(new) is not int]
        if isinstance(old, torch.Tensor):
            news += [old.tolist(), old.float(), old[None], old[:-1]]
        if isinstance(old, tuple):
            news.append(list(old))
        yield from ((path, replaced(state, path, new)) for new in news)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_damaged_state_is_refused_or_trains_the_same_data(kind):
    states = train_on(build(kind))[1]
    between_passes = next(state for state in states if state["epoch"] == 1)
    # In mid-pass, between passes, and in a window that began in the pass before.
    for state in (states[3], between_passes, states[min(8, len(states) - 2)]):
        wanted = train_on(resumed(build(kind), state))[0]
        loader, refused = resumed(build(kind), state), 0
        for path, bad in damaged(state):
            try:
                loader.load_state_dict(bad)
            except ValueError:
                refused += 1
            else:
                loader.load_state_dict(state)
                assert train_on(resumed(build(kind), bad))[0] == wanted, path
        assert refused > 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_state_changes_nothing(kind):
    states = train_on(build(kind))[1]
    wanted = train_on(resumed(build(kind), states[3]))[0]
    loader = resumed(build(kind), states[3])
    for path in [("epoch",), ("rank0", 0, "mark", "position"), ("rank0", 0, "owed")]:
        with pytest.raises(ValueError, match=f"damaged.*{path[-1]}"):
            loader.load_state_dict(replaced(states[-1], path, "text"))
    assert train_on(loader)[0] == wanted


def through_json(state):
    return json.loads(json.dumps(state, default=torch.Tensor.tolist))


@pytest.mark.parametrize("kind", ["sequence", "planned", "stateful stream"])
def test_a_state_without_tensors_survives_json(kind):
    seen, states = train_on(build(kind))
    rest = train_on(resumed(build(kind), through_json(states[3])))[0]
    assert rest == seen[3:]


def test_a_generator_state_that_became_a_list_is_refused():
    state = through_json(state_after(numbers(shuffle=True), 3))
    with pytest.raises(ValueError, match=r"\['torch'\].*torch.save"):
        numbers(shuffle=True).load_state_dict(state)


class Moved(torch.Tensor):
    """Like a tensor on an accelerator, it is of no use to a generator until `cpu()` is called."""

    def __new__(cls, original):
        moved = torch.empty_like(original, device="meta").as_subclass(cls)
        moved.original = original
        return moved

    def __deepcopy__(self, memo):
        return Moved(self.original)

    def cpu(self):
        return self.original


def test_tensors_may_be_on_another_device():
    def shuffled():
        return numbers(shuffle=True, generator=torch.Generator().manual_seed(0))

    state = state_after(shuffled(), 3)
    moved = tree_map_only(torch.Tensor, Moved, copy.deepcopy(state))
    assert consume(resumed(shuffled(), moved)) == consume(shuffled())[3:]
