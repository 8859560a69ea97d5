"""Where windows end, on plain lists."""

import pytest

from accumctx import wrap
from tests.support.states import consume


def cut(loader):
    """Each batch, with a bar after those that close a window."""
    bars = []
    letters = consume(loader, after_block=lambda: bars.append("|" * loader.state.sync_gradients))
    return "".join(map(str.__add__, letters, bars))


@pytest.mark.parametrize(
    ("steps", "tail", "wanted"),
    [
        (3, "step", "abc|def|g|"),
        (3, "carry", "abc|def|g"),
        (3, "drop", "abc|def|"),
        (9, "drop", ""),
        (None, "step", "a|b|c|d|e|f|g|"),
        pytest.param(lambda step: step + 1, "step", "a|bc|def|g|", id="ramp-step"),
        pytest.param(lambda step: step + 1, "drop", "a|bc|def|", id="ramp-drop"),
    ],
)
def test_windows_of_a_list(steps, tail, wanted):
    loader = wrap(list("abcdefg"), steps, tail=tail)
    assert loader.total_steps() == wanted.count("|")
    assert cut(loader) == wanted


@pytest.mark.parametrize(
    ("tail", "wanted"), [("step", [2, 3, 3, 5, 5]), ("carry", [1, 2, 3, 4, 5])]
)
def test_a_stream_is_read_ahead_only_in_mid_window(tail, wanted):
    read = []
    loader = wrap((read.append(letter) or letter for letter in "abcde"), 3, tail=tail)
    assert [len(read) for _ in loader] == wanted


@pytest.mark.parametrize(
    ("tail", "wanted"), [("step", "ab|cde|fg|"), ("carry", "ab|cde|fg"), ("drop", "ab|cde|")]
)
def test_a_pass_that_finishes_a_window_left_by_break(tail, wanted):
    loader = wrap(list("abcdefg"), 3, tail=tail)
    consume(loader, 4)
    assert len(loader) == len(wanted.replace("|", ""))
    assert cut(loader) == wanted
