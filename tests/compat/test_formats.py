"""Checkpoints that any release has written still resume."""

import pytest
import torch

from accumctx import wrap
from tests.support.loaders import DATA
from tests.support.oracle import assert_same
from tests.support.project import ROOT
from tests.support.resuming import Job

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format_*.pt"))


def test_the_current_format_has_a_fixture():
    assert FIXTURES[-1].stem == f"format_{wrap(DATA).state_dict()['accumctx_format']}"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.stem)
def test_checkpoints_of_every_format_resume(fixture):
    """A fixture holds checkpoints from mid-window and between passes. It is never rewritten."""
    for arguments, checkpoint in torch.load(fixture, weights_only=True):
        job = Job(*arguments)
        (model, steps), (wanted, wanted_steps) = job.run(checkpoint), job.run()
        assert steps == wanted_steps
        assert_same(model, wanted)
