"""The manual's code runs, and its links, quoted messages and signatures are real."""

import ast
import inspect
import re
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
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


def test_the_changelog_opens_with_this_version():
    entries = re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert entries[0] == accumctx.__version__


# The recipes hold only lines to copy. What they promise is checked here.


def recipe(heading):
    """The first block of code under a heading, cut before its training loop."""
    text = (ROOT / "docs/recipes.md").read_text().partition(f"# {heading}\n")[2]
    before, keyword, loop = re.search(r"```python(.*?)```", text, re.S)[1].partition("\nfor ")
    return before, keyword + loop


@pytest.fixture
def names():
    """The recipes' shared set-up, in float64 and with SGD."""
    torch.set_default_dtype(torch.float64)
    exec(recipe("Recipes")[0], names := {})
    names["optimizer"] = torch.optim.SGD(names["model"].parameters(), lr=0.1)
    yield names
    torch.set_default_dtype(torch.float32)


def follow(heading, names, model):
    """Runs a recipe, and returns a copy of its model from before the training loop."""
    before, loop = recipe(heading)
    exec(before, names)
    untrained = deepcopy(names[model])
    exec(loop, names)
    return untrained


def sgd_step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def distance(a, b):
    return (parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())).abs().max()


def test_the_recipe_with_two_denominators_is_the_big_batch(names):
    whole = follow("Terms with different denominators", names, "tagger")
    features, tags, scores, is_rated = names["tagged"].tensors
    outputs = whole(features)
    tagging = F.cross_entropy(outputs[..., :5].flatten(0, 1), tags.flatten())
    sgd_step(whole, tagging + F.mse_loss(outputs[is_rated, 0, 5], scores[is_rated]))
    assert distance(whole, names["tagger"]) < 1e-10


def test_the_recipe_that_whitens_is_the_big_batch(names):
    whole = follow("Whitening advantages over a window", names, "model")
    for states, advantages in torch.utils.data.DataLoader(names["dataset"], 16):
        whitened = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        sgd_step(whole, -(whitened * F.logsigmoid(whole(states))).mean())
    assert distance(whole, names["model"]) < 1e-10


def test_the_recipe_that_seeds_its_noise_is_the_big_batch(names):
    whole = follow("The same noise at any split", names, "denoiser")
    for epoch in range(2):
        for indices, clean in torch.utils.data.DataLoader(names["numbered"], 16):
            noise = torch.stack([names["noise_for"](index, epoch) for index in indices.tolist()])
            sgd_step(whole, F.mse_loss(whole(clean + noise), noise))
    assert distance(whole, names["denoiser"]) < 1e-10


def test_the_recipe_for_metrics_logs_the_big_batchs_means(names):
    logged = []
    names["print"] = logged.append
    whole = follow("Logging several numbers", names, "model")
    inputs, targets = names["dataset"][:16]
    errors = (whole(inputs) - targets).detach().abs()
    means = {"error": errors.mean(), "error on positives": errors[targets > 0].mean()}
    assert logged[0] == pytest.approx({name: mean.item() for name, mean in means.items()}, 1e-10)


EVALUATE_ON_RANKS = """
import torch.distributed.nn
dist.init_process_group("gloo")
inputs, labels = documents.tensors
whole = F.cross_entropy(language_model(inputs)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
for function in (evaluate, evaluate_sharded):
    for batch_size in (1, 5, 16):  # 16 samples on three ranks leave them uneven
        assert abs(function(language_model, documents, batch_size) - whole) < 1e-10
gloo = dist.group.WORLD._get_backend(torch.device("cpu"))  # torch 2.6 needs this to go last
dist.destroy_process_group()
del gloo
"""


def test_the_recipes_for_an_evaluation_give_the_token_mean_on_uneven_ranks(tmp_path):
    code = code_of(ROOT / "docs/recipes.md")
    script = [
        "import torch; torch.manual_seed(0); torch.set_default_dtype(torch.float64)",
        recipe("Recipes")[0],
        recipe("Token losses and the causal shift")[0],
        code[code.index("import torch.distributed") : code.index("numbered = ")],
        EVALUATE_ON_RANKS,
    ]
    (tmp_path / "evaluate.py").write_text("\n".join(script))
    torchrun(tmp_path / "evaluate.py", 3)


def test_the_checkpoint_loop_resumes_to_the_same_parameters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code_of(ROOT / "docs/checkpoints.md")
    exec(code, first := {})
    assert torch.load("run.pt")["train"]["global_step"] < first["train"].state.global_step
    exec(code, resumed := {})
    assert distance(first["model"], resumed["model"]) == 0
