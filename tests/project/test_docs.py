"""The manual's code runs, and its links, quoted messages and signatures are real."""

import ast
import inspect
import re

import pytest

import accumctx
from tests.support.processes import torchrun
from tests.support.project import ROOT, code_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_every_python_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in (code := code_of(page)):
        (script := tmp_path / "page.py").write_text(code)
        torchrun(script, 2)
    else:
        exec(compile(code, page.name, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "accumctx").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    messages = "\n".join(str(node.value) for node in nodes)
    cells = re.findall(r'^\| (".*?") \|', (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = re.findall(r'"(.*?)"', " ".join(cells))
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in messages] == []


def test_the_api_page_has_the_real_signatures():
    page, micro, loader = (
        (ROOT / "docs/api.md").read_text(),
        accumctx.MicroBatch,
        accumctx.AccumulationLoader,
    )
    for function in (
        *(accumctx.wrap, accumctx.accumulate, accumctx.check, accumctx.WindowSampler),
        *(micro.backward, micro.step, micro.unscale, micro.every, loader.gate, loader.total_steps),
        *(micro.backward_in_chunks, micro.forward_in_chunks, micro.all_gather),
    ):
        parameters = inspect.signature(function).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert f"`{function.__name__}{inspect.Signature(bare)}`".replace("'", '"') in page


def test_the_api_page_has_a_row_for_each_member_of_a_micro_batch():
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/api.md").read_text(), re.M)
    members = {name for name in vars(accumctx.MicroBatch) if not name.startswith("_")}
    assert "chunk_size" in members
    assert members - set(re.findall(r"`(\w+)", " ".join(rows))) == set()
