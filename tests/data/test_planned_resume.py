"""Resuming a WindowSampler from the edges of a pass."""

import pytest

from accumctx import AccumulationWarning, WindowSampler, wrap
from tests.support.states import consume, resumed, state_after


@pytest.mark.parametrize("chosen_epoch", [None, 5])
def test_a_save_after_an_empty_rest_goes_on_to_the_next_order(chosen_epoch):
    def build():
        return wrap(WindowSampler(12, 6))

    loader = resumed(build(), state_after(build(), 2))
    if chosen_epoch is not None:
        loader.set_epoch(chosen_epoch)
    assert consume(loader) == []
    wanted = WindowSampler(12, 6)
    wanted.set_epoch(chosen_epoch or 1)
    assert consume(resumed(build(), loader.state_dict())) == consume(loader) == list(wanted)


def test_a_window_that_a_break_left_warns_and_is_exact_at_the_same_split():
    def build(batch_size):
        return wrap(WindowSampler(12, 6, batch_size=batch_size, shuffle=False))

    loader = build(2)
    consume(loader, 2)
    with pytest.warns(AccumulationWarning, match="left in mid-window"):
        state = state_after(loader, 1)
    for batch_size in (6, 1, 2):
        with pytest.warns(AccumulationWarning, match="saved as a count"):
            loader = resumed(build(batch_size), state)
        seen = consume(loader)
        assert loader.state.global_step == 2
    assert seen[:5] == [[0, 1], [2, 3], [0, 1], [2, 3], [4, 5]]
