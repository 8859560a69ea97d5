"""States of streams, with a scheduler's count. No fixture is ever rewritten.

`python -m tests.compat.test_stream_states NAME` wrote tests/fixtures/streams_NAME.xz, with that
release's `accumctx` on the path.
"""

import io
import lzma
import sys

import pytest
import torch

from accumctx import AccumulationError, AccumulationWarning, wrap
from tests.support.loaders import LOADERS
from tests.support.oracle import assert_same, decay, flat, train
from tests.support.project import ROOT
from tests.support.resuming import Job
from tests.support.states import consume, resumed

FOLDER = ROOT / "tests/fixtures"


def record(kind):
    model, _ = Job(kind).run(saves=(saves := []))
    return kind, [state for moment, state in saves if moment == "window end"][::3], flat(model)


def recorded(release):
    data = lzma.decompress((FOLDER / f"streams_{release}.xz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=True)


def loader_state(checkpoint):
    return torch.load(io.BytesIO(checkpoint), weights_only=True)[4]


def test_a_recorded_place_resumes_to_its_unbroken_run():
    for kind, checkpoints, weights in recorded("0_3_0"):
        for checkpoint in checkpoints:
            assert_same(Job(kind).run(checkpoint)[0], [weights])


def test_a_recorded_count_shows_a_scheduler_that_starts_again():
    kind, checkpoints, _ = recorded("0_3_0")[0]
    with pytest.raises(AccumulationError, match="started again"):
        train(resumed(wrap(LOADERS[kind](), 3), loader_state(checkpoints[1])), schedule=decay)


def test_a_state_that_holds_no_place_starts_its_pass_afresh_and_warns():
    for kind, checkpoints, _ in recorded("0_2_0"):
        with pytest.warns(AccumulationWarning, match="afresh"):
            loader = resumed(wrap(LOADERS[kind](), 3), loader_state(checkpoints[0]))
        assert (loader.state.global_step, len(consume(loader))) == (1, 7)


if __name__ == "__main__":
    torch.save([record("stream"), record("shuffled stream")], file := io.BytesIO())
    with lzma.open(FOLDER / f"streams_{sys.argv[1]}.xz", "xb") as fixture:
        fixture.write(file.getvalue())
