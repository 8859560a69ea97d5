"""The control for `also_without_guards`, with which the suite's correct loops are marked."""

import pytest

from accumctx import wrap
from accumctx._guards import Guards
from tests.support.oracle import make_batches, train
from tests.support.seam import assert_guards_only_look


def test_a_guard_that_changes_one_bit_is_caught():
    class Meddling(Guards):
        def before_step(self, accumulator, optimizers):
            super().before_step(accumulator, optimizers)
            accumulator.model.params[0].grad.mul_(1 + 2**-52)

    def loop():
        train(wrap(make_batches(4), 2))

    assert_guards_only_look(loop)
    with pytest.raises(AssertionError, match="changed the bits"):
        assert_guards_only_look(loop, Meddling)
