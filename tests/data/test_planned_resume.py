"""Resuming a WindowSampler from the edges of a pass."""

import pytest

from accumctx import AccumulationError, WindowSampler, wrap
from tests.support.states import TRAINED, consume, resumed, state_after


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


@pytest.mark.parametrize("discards", [False, True])
def test_no_other_batches_finish_a_planned_window_that_a_break_left(discards):
    loader = wrap(WindowSampler(12, 6, batch_size=2, shuffle=False))
    consume(loader, 2)
    if discards:
        TRAINED[loader].grad = None
    else:
        with pytest.raises(AccumulationError, match=r"optimizer.zero_grad\(\)"):
            consume(loader)
    assert consume(loader) == [[n, n + 1] for n in range(0, 12, 2)]
    assert loader.state.global_step == 2
