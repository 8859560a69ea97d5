"""What `state_dict()` saves in format 1 for a sampler with `window_tokens`.

The fixture is a Python literal: the state after each micro-batch and each pass, with the samples
of the windows that were still to come. It was written by running this module with `python -m`, and
is never rewritten.
"""

import ast
from pathlib import Path

from accumctx import WindowSampler, accumulate, wrap
from tests.support.oracle import make_model
from tests.support.states import resumed

FIXTURE = Path(__file__).parents[1] / "fixtures/token_states_1.txt"
LENGTHS = [5, 1, 9, 3, 7, 2, 8, 6, 4, 0]


def build(batch_size):
    return wrap(WindowSampler(10, window_tokens=16, lengths=LENGTHS, batch_size=batch_size, seed=7))


def finish(loader):
    """The states on the way to the end of the second epoch, and the samples of each window."""
    model, states, windows, window = make_model(), [], [], []
    for _ in range(loader.state.epoch, 2):
        for indices in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sum(parameter.sum() for parameter in model.parameters()), 1)
            window += indices
            if micro.sync_gradients:
                windows.append(sorted(window))
                window = []
            states.append(loader.state_dict())
        states.append(loader.state_dict())
    return states, windows


def record():
    states, windows = finish(build(2))
    return [(state, windows[state["global_step"] :]) for state in states]


if __name__ == "__main__":
    with FIXTURE.open("x") as file:
        file.write("[\n" + "".join(f"{entry!r},\n" for entry in record()) + "]\n")

RECORDED = ast.literal_eval(FIXTURE.read_text())


def test_the_saved_states_are_the_recorded_ones():
    assert record() == RECORDED


def test_each_recorded_state_resumes_on_another_split():
    for state, windows_to_come in RECORDED:
        assert finish(resumed(build(3), state))[1] == windows_to_come
