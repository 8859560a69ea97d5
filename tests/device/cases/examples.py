"""The examples put their models on the device, and give there what they give on the CPU."""

import contextlib
import io
import os
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.devices import STAND_IN, device, has_float64, no_float64
from tests.support.launch import over
from tests.support.project import ROOT


def run(name, *arguments):
    """An example's lines of output, and its variables."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        variables = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return output.getvalue().splitlines(), variables


def assert_on_the_device(model):
    assert {param.device for param in model.parameters()} == {device()}


@over(True, False)
def case_demo(with_float64):
    with contextlib.nullcontext() if with_float64 else no_float64():
        lines, variables = run("demo.py", "--updates", 2)
        assert_on_the_device(variables["set_up"]()[0])
        big, *ours, usual = (float(line.split()[-1]) for line in lines[-4:])
        assert big == 0 and max(ours) < (1e-10 if has_float64() else 1e-6) and usual > 1e-4, lines


def case_resume_with_dropout_is_exact():
    checkpoint = Path(os.environ["CASE_FOLDER"], "resume.pt")
    with no_float64():
        # The first run leaves its last checkpoint behind, 14 updates before its end.
        whole, variables = run("resume.py", "--epochs", 2, "--checkpoint", checkpoint)
        resumed, _ = run("resume.py", "--epochs", 2, "--checkpoint", checkpoint)
    assert_on_the_device(variables["model"])
    assert resumed == ["resumed at update 50", whole[-1]], (resumed, whole)


def case_digits():
    with no_float64():
        lines, variables = run("digits.py", "--epochs", 1)
    assert_on_the_device(variables["model"])
    assert "match the big batch" in lines[0] and float(lines[-1].split()[-1]) > 0.5, lines


def case_gan():
    _, variables = run("gan.py", "--updates", 2)
    assert_on_the_device(variables["generator"])


def case_contrastive():
    with no_float64():
        lines, variables = run("contrastive.py", "--pairs", 40, "--epochs", 2)
    assert_on_the_device(variables["model"])
    assert float(lines[1].split()[-1]) < float(lines[0].split()[-1]), lines


def case_grpo():
    with no_float64():
        _, variables = run("grpo.py", "--rollouts", 2)
    assert_on_the_device(variables["policy"])


def refuse_to_end_a_group_that_ddp_holds(patch):
    """DDP would later join gloo's threads with the GIL held, and hang if one of them needs it."""
    models, destroy = weakref.WeakSet(), dist.destroy_process_group

    class Watched(torch.nn.parallel.DistributedDataParallel):
        def __init__(self, module):
            super().__init__(module)
            models.add(self)

    def destroy_once_free():
        destroy()
        assert not models, "something still holds the DDP model"

    patch.setattr(torch.nn.parallel, "DistributedDataParallel", Watched)
    patch.setattr(dist, "destroy_process_group", destroy_once_free)


def case_ranks_on_one_rank():
    if device().type == "mps":
        pytest.skip("MPS has no collectives")
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
            patch.setenv(name, value)
        patch.setitem(dist.Backend.default_device_backend_map, STAND_IN, "gloo")
        refuse_to_end_a_group_that_ddp_holds(patch)
        lines, variables = run("ranks.py")
        assert {p.device for p in variables["optimizer"].param_groups[0]["params"]} == {device()}
        patch.setenv("LOCAL_WORLD_SIZE", "1000")  # too many for the accelerators
        assert run("ranks.py")[0] == lines and len(lines) == 10, lines
