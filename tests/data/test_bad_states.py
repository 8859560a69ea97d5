"""A state that is damaged, or belongs to another loader, is refused."""

import copy

import pytest

from accumctx import WindowSampler, wrap
from tests.support.loaders import planned
from tests.support.oracle import make_model
from tests.support.states import consume, numbers, state_after
from tests.support.tables import by_name


def without(state, *path):
    state = target = copy.deepcopy(state)
    for key in path[:-1]:
        target = target[key]
    del target[path[-1]]
    return state


@by_name(
    ("spoil", "message"),
    {
        "None": (lambda state: None, "not an accumctx state"),
        "a model's state": (
            lambda state: make_model().state_dict(),
            "not an accumctx state.*0.weight",
        ),
        "newer format": (
            lambda state: state | {"accumctx_format": 2},
            "format 2.*Upgrade accumctx",
        ),
        "negative global_step": (lambda state: state | {"global_step": -1}, "damaged.*global_step"),
        "no epoch": (lambda state: without(state, "epoch"), "truncated.*epoch"),
        "no rank": (lambda state: without(state, "rank0"), "truncated.*rank0"),
        "no carried batches": (
            lambda state: without(state, "rank0", 0, "carried"),
            "truncated.*carried",
        ),
        "no generator state": (
            lambda state: without(state, "rank0", 0, "mark", "order", "torch"),
            r"truncated.*rank0\[0\]\['mark'\]\['order'\]\['torch'\]",
        ),
        "another length": (
            lambda state: state_after(numbers(22), 4),
            "length 11, but this loader has 10",
        ),
        "another dataset size": (
            lambda state: state_after(numbers(19), 4),
            "dataset size 19, but this loader has 20",
        ),
        "other steps": (
            lambda state: state_after(numbers(steps=2), 4),
            "steps 2, but this loader has 3",
        ),
        "another tail": (lambda state: state_after(numbers(tail="drop"), 4), "tail 'drop'"),
        "another sampler": (
            lambda state: state_after(numbers(shuffle=True), 4),
            "sampler 'RandomSampler'",
        ),
        "a WindowSampler's": (
            lambda state: state_after(wrap(planned(2)), None),
            "loader 'WindowSampler'",
        ),
    },
)
def test_a_bad_state_raises_and_changes_nothing(spoil, message):
    loader = numbers()
    good = state_after(loader, 7)
    loader.load_state_dict(good)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(spoil(good))
    assert repr(loader.state_dict()) == repr(good)
    assert consume(loader)[0] == [12, 13]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": 14}, "dataset size 13"),
        ({"window_size": 4}, "window_size 5"),
        ({"seed": 1}, "seed 0"),
        ({"lengths": [2] + [1] * 12}, "checksum of lengths"),
    ],
)
def test_another_window_sampler_raises(change, message):
    def build(data=13, window_size=5, lengths=None, **options):
        lengths = lengths or [1] * data
        return wrap(
            WindowSampler(data, window_size, lengths=lengths, group_by_length=True, **options)
        )

    with pytest.raises(ValueError, match=message):
        build(**change).load_state_dict(state_after(build(), 1))
