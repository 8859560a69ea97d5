"""Each way of installing gives a package that works, and type-checks, outside the checkout."""

import shutil
import subprocess

import pytest

import accumctx
from tests.support.processes import python
from tests.support.project import ROOT, code_of

USER_SCRIPT = """
from collections.abc import Iterator

import torch
from torch.amp.grad_scaler import GradScaler
from typing_extensions import assert_type

from accumctx import AccumulationLoader, CheckReport, MicroBatch, WindowSampler
from accumctx import accumulate, check, wrap


def stream() -> Iterator[dict[str, torch.Tensor]]:
    yield {"x": torch.ones(2, 1)}


model = torch.nn.Linear(1, 1)
train = wrap(stream(), steps=lambda step: step + 1, tail="carry")
assert_type(train, AccumulationLoader[dict[str, torch.Tensor]])
assert_type(next(iter(wrap(WindowSampler(8, 4)))), list[int])
plain = torch.optim.AdamW(model.parameters())
optimizer, scheduler = train.gate(plain, torch.optim.lr_scheduler.StepLR(plain, 1))
assert_type(scheduler, torch.optim.lr_scheduler.StepLR)
for batch in train:
    assert_type(batch, dict[str, torch.Tensor])
    with accumulate([model, model.bias], train, scaler=GradScaler("cpu")) as micro:
        assert_type(micro, MicroBatch)
        micro.backward(model(batch["x"]).mean(), batch["x"].sum(), inputs=model.parameters())
        assert_type(micro.step([optimizer], scheduler), bool)
    assert_type(micro.window_loss, torch.Tensor)
assert_type(check(model, lambda model, x: model(x).mean(), [torch.ones(1)], 1), CheckReport)
wrap([1], tail="pad")  # type: ignore[arg-type]
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "accumctx", project / "accumctx")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
        subprocess.run(git + command, cwd=project, check=True)
    python("-m", "build", "--no-isolation", cwd=project)
    wheel, sdist = next(project.glob("dist/*.whl")), next(project.glob("dist/*.tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{project.as_uri()}"}


def install(source, folder):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    python("-m", "pip", "install", *offline, "--target", folder / "site", source, cwd=folder)
    return folder / "site"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_runs_the_readmes_loop(sources, kind, tmp_path):
    site = install(sources[kind], tmp_path)
    script = code_of(ROOT / "README.md") + "\nimport accumctx; print(accumctx.__file__)"
    assert python("-c", script, cwd=tmp_path, path=site).splitlines()[-1].startswith(str(site))
    assert (site / "accumctx/py.typed").exists()
    assert (site / f"accumctx-{accumctx.__version__}.dist-info").exists()


def test_a_users_script_passes_strict_mypy(sources, tmp_path):
    (tmp_path / "train.py").write_text(USER_SCRIPT)
    site = install(sources["wheel"], tmp_path)
    assert "Success" in python("-m", "mypy", "--strict", "train.py", cwd=tmp_path, path=site)
