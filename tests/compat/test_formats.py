"""Checkpoints that any release has written still resume. No fixture is ever rewritten.

`python -m tests.compat.test_formats NAME` wrote tests/fixtures/states_NAME.xz, with that release's
`accumctx` on the path. It holds checkpoints from every moment at which a loop could save, beside
the weights that the unbroken run ended with in that release.
"""

import io
import lzma
import sys
from dataclasses import astuple

import pytest
import torch

from accumctx import wrap
from tests.support.loaders import DATA, LOADERS
from tests.support.oracle import assert_same, flat
from tests.support.project import ROOT
from tests.support.resuming import Job

FOLDER = ROOT / "tests/fixtures"
FORMATS = sorted(FOLDER.glob("format_*.pt"))
RELEASES = sorted(FOLDER.glob("states_*.xz"))


def test_the_current_format_has_a_fixture():
    assert FORMATS[-1].stem == f"format_{wrap(DATA).state_dict()['accumctx_format']}"


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.stem)
def test_checkpoints_of_every_format_resume(fixture):
    for arguments, checkpoint in torch.load(fixture, weights_only=True):
        job = Job(*arguments)
        (model, steps), (wanted, wanted_steps) = job.run(checkpoint), job.run()
        assert steps == wanted_steps
        assert_same(model, wanted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This state's unfinished window has micro-batches left")
@pytest.mark.parametrize("fixture", RELEASES, ids=lambda path: path.stem)
def test_the_states_of_every_release_resume_to_its_unbroken_run(fixture):
    runs = torch.load(io.BytesIO(lzma.decompress(fixture.read_bytes())), weights_only=True)
    assert sum(len(checkpoints) for _, checkpoints, _, _ in runs) > 200
    for arguments, checkpoints, weights, wanted_steps in runs:
        for checkpoint in checkpoints:
            model, steps = Job(*arguments).run(checkpoint)
            assert steps == wanted_steps, arguments
            assert_same(model, [weights])


def jobs_to_record():
    for kind in LOADERS:
        if "workers" not in kind and "persistent" not in kind:  # starting those is slow
            yield Job(kind)
    yield from (Job("shuffled", tail, "ramp") for tail in ("step", "carry", "drop"))
    for kind in ("sequence", "shuffled", "stateful", "stateful stream"):
        yield from (Job(kind, "carry", steps) for steps in ("3", "9"))
    # Up to 0.2.0, what a `break` left in mid-window joined the next pass's first full window.
    yield from (Job(kind, first_pass=5) for kind in ("sequence", "shuffled", "stateful", "planned"))


def record(job):
    model, steps = job.run(saves=(saves := []))
    if job.first_pass:  # from the joined window on
        moments = [moment for moment, _ in saves]
        saves = saves[moments.index("pass end") + 1 :][:10]
    else:
        saves = saves[::5]  # which meets every kind of moment
    return astuple(job), [checkpoint for _, checkpoint in saves], flat(model), steps


if __name__ == "__main__":
    torch.save(list(map(record, jobs_to_record())), file := io.BytesIO())
    with lzma.open(FOLDER / f"states_{sys.argv[1]}.xz", "xb") as fixture:
        fixture.write(file.getvalue())
