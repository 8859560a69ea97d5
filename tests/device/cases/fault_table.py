"""Each fault of the table raises on the device, in the first window and in a later one."""

import itertools

import pytest

from accumctx import AccumulationError
from tests.support.devices import assert_close, to_device
from tests.support.launch import over
from tests.support.meddling import FAULTS, STYLES, WINDOW, batches_for, loop
from tests.support.models import deep
from tests.support.oracle import big_batch, chunked, token_loss


@over(*itertools.product(FAULTS, [1, WINDOW], STYLES))
def case_once_in_mid_window(fault, window, style):
    model, (meddle, remedy) = to_device(deep()), FAULTS[fault]
    with pytest.raises(AccumulationError, match=remedy):
        loop(meddle, "after", model=model, style=style, window=window, only=1, move=to_device)
    if (fault, style) != ("step", "by hand"):  # an optimizer that is never handed over has stepped
        earlier = chunked(batches_for(window), 4)[: window - 1]
        assert_close(model, big_batch(earlier, token_loss, deep()))
