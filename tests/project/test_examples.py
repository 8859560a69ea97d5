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
    assert (
        big == 0 and max(ours) < (1e-10 if "in torch.float64" in output else 1e-6) and usual > 1e-4
    )
    assert output.count("held-out loss, in mid-window") == 2


FRENCH = [
    "Le café était déjà fermé quand nous sommes arrivés près de la gare.",
    "Après une journée très chargée, les élèves préfèrent rentrer à la maison.",
    "Où est la bibliothèque? Elle se trouve derrière le théâtre, à côté du marché.",
]
RUSSIAN = [
    "Вечером мы долго гуляли по городу и говорили про новые книги.",
    "Утром пошёл дождь, поэтому дети остались дома и читали сказки.",
    "Библиотека находится за театром, недалеко от старого рынка.",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def demo_samples(file, encoding=None):
    data, held_out = runpy.run_path(str(EXAMPLES / "demo.py"))["load"](file, 1, encoding)
    return [bytes(sample[1:].tolist()) for sample in held_out + data]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "lines"),
    [*((name, FRENCH + RUSSIAN) for name in UNICODE), ("cp1251", RUSSIAN)],
)
def test_demo_reads_common_encodings(tmp_path, encoding, lines, line_end):
    text = "".join(f"{line} {line_end * (1 + i)}" for i, line in enumerate(lines))
    (file := tmp_path / "text").write_bytes(text.encode(encoding))
    assert [sample.decode() for sample in demo_samples(file)] == lines


def test_demo_names_its_guess_and_can_be_told_the_encoding(run, tmp_path, capsys):
    (file := tmp_path / "text").write_bytes("\n".join(RUSSIAN).encode("cp1251"))
    demo_samples(file)
    assert "as cp1251. If that is wrong, pass --encoding" in capsys.readouterr().err
    # So little French fits several code pages.
    file.write_bytes("\n".join(FRENCH).encode("cp1252"))
    assert [sample.decode() for sample in demo_samples(file, "windows-1252")] == FRENCH
    with pytest.raises(SystemExit, match="is not text in utf-8"):
        run("demo.py", "--text", file, "--encoding", "utf-8")


def test_demo_cuts_one_long_line_into_samples(run, tmp_path):
    (file := tmp_path / "text").write_bytes(line := " ".join(RUSSIAN * 6).encode())
    samples = demo_samples(file)
    assert b"".join(samples) == line
    assert [len(sample) for sample in samples] == [384] * 5 + [len(line) - 5 * 384]
    assert "5 samples" in run("demo.py", "--text", file)


def test_demo_on_a_missing_binary_empty_or_tiny_file(run, tmp_path):
    with pytest.raises(SystemExit, match="No such file.*Give --text a text file"):
        run("demo.py", "--text", file := tmp_path / "text")
    file.write_bytes((ROOT / "docs/curves.png").read_bytes())
    with pytest.raises(SystemExit, match="is not text.*Give --text a text file"):
        run("demo.py", "--text", file)
    for text in ("", " \n", "One short line.\n"):
        file.write_text(text)
        with pytest.raises(SystemExit, match="too little text.*two lines or more"):
            run("demo.py", "--text", file)
    file.write_text("One line.\nAnd another.\n")
    assert "1 samples" in run("demo.py", "--text", file)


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


def test_contrastive(run):
    lines = run("contrastive.py", "--pairs", 80, "--epochs", 5).splitlines()
    assert lines[-1].startswith("update 5: 80 pairs")
    assert float(lines[-1].split()[-1]) < 1 < float(lines[0].split()[-1])


def test_grpo(run):
    first, *_, last = (float(line.split()[-1]) for line in run("grpo.py").splitlines())
    assert first < 0.5 and last > 0.95


@pytest.mark.download
@pytest.mark.filterwarnings("default", "error::accumctx.AccumulationWarning")
def test_finetune_resumes_after_sigkill(run, tmp_path):
    arguments = ["--samples", 40, "--checkpoint", tmp_path / "killed.pt"]
    whole = run("finetune.py", *arguments[:-1], tmp_path / "whole.pt")
    killed_once_saved([EXAMPLES / "finetune.py", *arguments], arguments[-1])
    resumed = run("finetune.py", *arguments)
    assert whole.startswith("6 updates")
    assert resumed == whole
