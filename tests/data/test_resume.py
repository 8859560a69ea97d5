"""A whole run, saved at any moment and resumed, ends as the unbroken one does."""

import dataclasses
import itertools
import subprocess
import sys

import pytest
import torch

from tests.support.loaders import LOADERS
from tests.support.oracle import assert_same, flat
from tests.support.project import ROOT
from tests.support.resuming import Job

SLOW = ["workers", "persistent", "stateful workers", "planned persistent"]
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW)) for kind in LOADERS]


def assert_resumes(job, keep=lambda moment: True, stride=1, resume=None):
    saves = []
    wanted, wanted_steps = job.run(saves=saves)
    chosen = [checkpoint for moment, checkpoint in saves if keep(moment)][::stride]
    assert chosen
    for checkpoint in chosen:
        model, steps = (resume or job).run(checkpoint)
        assert steps == wanted_steps
        assert resume or torch.equal(flat(model), flat(wanted))
        assert_same(model, wanted)


@pytest.mark.parametrize(
    ("tail", "steps"),
    [*itertools.product(["step", "carry", "drop"], ["3", "ramp"]), ("carry", "9")],
)
@pytest.mark.slow
def test_resume_from_any_moment(tail, steps):
    assert_resumes(Job("shuffled", tail, steps))


@pytest.mark.parametrize("loader", KINDS)
@pytest.mark.slow
def test_every_kind_of_loader_resumes(loader):
    for tail in ["step"] if "planned" in loader else ["step", "carry"]:
        assert_resumes(Job(loader, tail), stride=9 if loader in SLOW else 3)


@pytest.mark.parametrize("loader", KINDS)
@pytest.mark.slow
def test_with_the_rng_restored_a_resume_from_a_window_end_is_bit_exact(loader):
    job = Job(loader, dropout=0.3)
    assert_resumes(
        job, lambda moment: moment in ("window end", "pass end"), 1 + (loader in SLOW) * 2
    )


def test_a_window_sampler_resumes_at_another_micro_batch_size():
    assert_resumes(Job("planned"), resume=Job("planned by 5"), stride=2)


@pytest.mark.parametrize("loader", ["shuffled", "stateful stream", "planned"])
def test_resume_again_and_again(loader):
    job, saves = Job(loader, "step" if loader == "planned" else "carry"), []
    wanted, _ = job.run(saves=saves)
    for hop in [0, 5, 0, 2, 9, 1, 8, 1, 2, 9, 3]:
        checkpoint, saves = saves[hop][1], []
        assert_same(job.run(checkpoint, saves)[0], wanted)


@pytest.mark.slow
def test_resume_in_a_new_process(tmp_path):
    cases, wanted = [], []
    for job in (Job("shuffled", "carry", "ramp"), Job("python", "drop"), Job("planned")):
        model, steps = job.run(saves=(saves := []))
        cases += [(dataclasses.astuple(job), checkpoint) for _, checkpoint in saves]
        wanted += [(flat(model).tolist(), steps)] * len(saves)
    torch.save(cases, file := tmp_path / "cases.pt")
    subprocess.run(
        [sys.executable, "-m", "tests.support.resuming", file], cwd=ROOT, check=True, timeout=120
    )
    assert [(weights.tolist(), steps) for weights, steps in torch.load(file)] == wanted
