"""Each example, at a small size."""

import runpy
import sys

import pytest

from tests.support.processes import killed_once_saved, torchrun
from tests.support.project import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_demo(run):
    output = run("demo.py", "--updates", 2)
    big, *ours, usual = (float(line.split()[-1]) for line in output.splitlines()[-4:])
    assert big == 0 and max(ours) < 1e-10 and usual > 1e-4
    assert output.count("held-out loss, in mid-window") == 2


TEXT = "Déjà vu, € 3.\nSecond line. \n\nAnother paragraph.\n\n\nThe end\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_demo_reads_any_text_file(tmp_path, encoding, line_end):
    (file := tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    data, held_out = runpy.run_path(str(EXAMPLES / "demo.py"))["load"](file, 1)
    lines = [bytes(sample[1:].tolist()).decode() for sample in held_out + data]
    assert lines == ["Déjà vu, € 3.", "Second line.", "Another paragraph.", "The end"]


def test_demo_on_a_tiny_empty_or_missing_file(run, tmp_path):
    with pytest.raises(SystemExit, match="No such file.*Give --text a text file"):
        run("demo.py", "--text", file := tmp_path / "text")
    file.write_text(" \n")
    with pytest.raises(SystemExit, match="has 0 lines of text"):
        run("demo.py", "--text", file)
    file.write_text(TEXT)
    assert "3 paragraphs" in run("demo.py", "--text", file)


def test_ranks():
    one, two = (torchrun(EXAMPLES / "ranks.py", ranks) for ranks in (1, 2))
    assert one == two and one.count("loss") == 9


def test_resume_after_sigkill(run, tmp_path):
    arguments = ["--epochs", 12, "--checkpoint", tmp_path / "killed.pt"]
    killed_once_saved([EXAMPLES / "resume.py", *arguments], arguments[-1])
    resumed = run("resume.py", *arguments).splitlines()
    whole = run("resume.py", *arguments[:-1], tmp_path / "whole.pt").splitlines()
    assert resumed[0].startswith("resumed at update") and len(resumed) > 2
    assert resumed[1:] == whole[1 - len(resumed) :]


def test_digits(run):
    output = run("digits.py", "--epochs", 3)
    assert "match the big batch" in output and float(output.split()[-1]) > 0.9


def test_gan(run):
    mean = run("gan.py", "--updates", 500).split()[-2:]
    assert list(map(float, mean)) == pytest.approx([2, -1], abs=0.3)


@pytest.mark.download
@pytest.mark.filterwarnings("default", "error::accumctx.AccumulationWarning")
def test_finetune_resumes_after_sigkill(run, tmp_path):
    arguments = ["--samples", 40, "--checkpoint", tmp_path / "killed.pt"]
    whole = run("finetune.py", *arguments[:-1], tmp_path / "whole.pt")
    killed_once_saved([EXAMPLES / "finetune.py", *arguments], arguments[-1])
    resumed = run("finetune.py", *arguments)
    assert whole.startswith("6 updates")
    assert resumed == whole
