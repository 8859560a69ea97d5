"""The two Accelerate scripts of docs/migrating.md, on two ranks."""

import ast
import os
import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.support.oracle import flat
from tests.support.processes import torchrun
from tests.support.project import ROOT, block_under

PAGE = ROOT / "docs/migrating.md"
SET_UP = block_under(PAGE, "An Accelerate script")
IN_FLOAT64 = "import torch\ntorch.set_default_dtype(torch.float64)\n"
# It leaves by os._exit, as gloo can hang or abort while Python frees a DDP model.
ENDING = """
if os.environ["RANK"] == "0":
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()), "parameters.pt")
print(end="", flush=True)
os._exit(0)
"""


def run(version, folder, set_up=SET_UP):
    """The parameters that a script ends with, and the lines that it prints."""
    (script := folder / "train.py").write_text(
        IN_FLOAT64 + set_up + block_under(PAGE, version) + ENDING
    )
    env = os.environ | {"ACCELERATE_USE_CPU": "1", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    lines = torchrun(script, 2, cwd=folder, env=env).splitlines()
    return torch.load(folder / "parameters.pt"), [n for n in lines if n.startswith(("{", "tensor"))]


def test_the_script_before_runs_and_resumes(tmp_path):
    assert len(run("Before", tmp_path)[1]) == 3
    shutil.rmtree(tmp_path / "epoch-2")
    assert len(run("Before", tmp_path)[1]) == 1


def test_the_script_after_resumes_to_the_same_bits(tmp_path):
    uninterrupted, printed = run("After", tmp_path)
    assert len(printed) == 2
    resumed, printed = run("After", tmp_path)  # from the eighth of nine updates
    assert not printed
    assert torch.equal(resumed, uninterrupted)


def test_the_script_after_is_the_big_batch(tmp_path):
    in_order = SET_UP.replace("shuffle=True", "shuffle=False")
    found, printed = run("After", tmp_path, in_order)
    try:
        exec(IN_FLOAT64 + in_order, names := {})
    finally:
        torch.set_default_dtype(torch.float32)

    model, optimizer, (inputs, labels) = names["model"], names["optimizer"], names["data"].tensors
    scheduler, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), []
    for rows in torch.arange(75).split(32) * 3:
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        losses.append(F.cross_entropy(model(inputs), labels).item())
    assert (found - flat(model)).abs().max() < 1e-10
    evaluated = [ast.literal_eval(line)["loss"] for line in printed]
    assert evaluated == pytest.approx(losses[3::4], 1e-10)
