"""The manual's code runs and gives the big batch's run, and its links and signatures are real."""

import inspect
import itertools
import re
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import accumctx
from tests.support.project import ROOT, block_under, code_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"
NEEDS_ACCELERATE = ROOT / "docs/migrating.md"  # integrations/test_migrating.py runs it
FUSED = "With torch's fused loss"
HAS_FUSED_LOSS = hasattr(F, "linear_cross_entropy")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_of(p) and p != NEEDS_ACCELERATE], ids=lambda page: page.name
)
def test_every_python_block_runs(page):
    code = code_of(page)
    if not HAS_FUSED_LOSS:
        code = code.replace(block_under(RECIPES, FUSED), "")
    exec(compile(code, page.name, "exec"), {"__name__": "page"})


def test_no_python_block_hides_from_these_tests():
    assert [page.name for page in PAGES if "```py\n" in page.read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]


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
        *(accumctx.evaluate, accumctx.Meter, accumctx.Meter.add, loader.load_state_dict),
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


# The recipes hold only lines to copy. Here each is compared with plain PyTorch on big batches.


@pytest.fixture
def names():
    """The recipes' shared set-up, in float64."""
    torch.set_default_dtype(torch.float64)
    exec(block_under(RECIPES, "Recipes"), names := {})
    yield names
    torch.set_default_dtype(torch.float32)


def prepare(heading, names, page=RECIPES):
    """Runs a recipe up to its training loop, and returns that."""
    code = block_under(page, heading)
    before, keyword, loop = re.split(r"(?m)^(for|while)", code, maxsplit=1)
    exec(before, names)
    return keyword + loop


def follow(heading, names, model="model", page=RECIPES):
    """Runs a recipe, and returns a copy of its model from before the training loop."""
    loop = prepare(heading, names, page)
    untrained = deepcopy(names[model])
    exec(loop, names)
    assert distance(untrained, names[model]) > 1e-4
    return untrained


def sgd_step(model, loss, lr=0.1):
    loss.backward(inputs=[*model.parameters()])
    torch.optim.SGD(model.parameters(), lr=lr).step()
    model.zero_grad()


def distance(a, b):
    return (parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())).abs().max()


def assert_same(a, b):
    assert distance(a, b) < 1e-10


def token_loss(model, inputs, labels):
    return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())


def token_log_probs(model, inputs, labels):
    labels = labels[:, 1:]
    picked = model(inputs)[:, :-1].log_softmax(2).gather(2, labels.clamp(min=0)[..., None])
    return picked[..., 0] * (labels != -100)


@pytest.mark.parametrize("heading", ["Padded SFT with chunked logits", FUSED])
def test_sft(names, heading):
    if heading == FUSED and not HAS_FUSED_LOSS:
        pytest.skip("this torch has no linear_cross_entropy")
    whole = follow(heading, names)
    for inputs, labels in DataLoader(names["texts"], 16):
        sgd_step(whole, token_loss(whole, inputs[:, :-1], labels[:, 1:]))
    assert_same(whole, names["model"])


def test_dpo(names):
    whole = follow("DPO", names)
    frozen = deepcopy(whole)
    for pair in DataLoader(names["pairs"].dataset, 16):
        chosen, rejected = (token_log_probs(whole, *t) - token_log_probs(frozen, *t) for t in pair)
        sgd_step(whole, -F.logsigmoid(0.1 * (chosen - rejected).sum(1)).mean())
    assert_same(whole, names["model"])


def test_ctc(names):
    whole = follow("CTC", names)
    for frames, letters, lengths in DataLoader(names["utterances"], 16):
        log_probs = whole(frames.T).log_softmax(2)
        sgd_step(whole, F.ctc_loss(log_probs, letters, [12] * 16, lengths.tolist()))
    assert_same(whole, names["model"])


def test_detection(names):
    whole = follow("Terms with different denominators", names, page=ROOT / "docs/losses.md")
    for features, has_box, boxes in DataLoader(names["images"], 16):
        outputs = whole(features)
        score = F.binary_cross_entropy_with_logits(outputs[..., 0], has_box.double()) * 6
        sgd_step(whole, score + (outputs[..., 1:] - boxes)[has_box].abs().sum(1).mean())
    assert_same(whole, names["model"])


def test_several_updates_on_one_rollout(names):
    whole = follow("Several updates on one rollout", names)
    for sampled, rewards in names["rollouts"]:
        advantages = (rewards - rewards.mean()) / rewards.std()
        old = token_log_probs(whole, sampled, sampled).detach()
        for rows in torch.arange(32).split(16) * 3:
            ratio = (token_log_probs(whole, sampled, sampled) - old).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            sgd_step(whole, -gain[rows].mean())
    assert_same(whole, names["model"])


def test_whitening(names):
    prepare("Several updates on one rollout", names)
    whole = follow("Whitening advantages over a window", names)
    for rows, rewards in DataLoader(names["scored"].dataset, 16):
        whitened = (rewards - rewards.mean()) / (rewards.std() + 1e-8)
        sgd_step(whole, -(whitened * token_log_probs(whole, rows, rows)).sum(1).mean())
    assert_same(whole, names["model"])


def test_training_for_n_updates(names):
    whole = follow("Training for N updates", names)
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for rows in (torch.arange(60) % 32).split(12):
        token_loss(whole, *names["texts"][rows]).backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert_same(whole, names["model"])


def test_diffusion_with_an_ema(names):
    exec(block_under(RECIPES, "The same noise at any split"), names)
    whole = follow("Diffusion with an EMA", names, "denoiser")
    ema = names["AveragedModel"](whole, multi_avg_fn=names["get_ema_multi_avg_fn"](0.99))
    for epoch, (indices, clean) in itertools.product(range(2), DataLoader(names["points"], 16)):
        noise, time = names["noise_for"](indices, epoch)
        sgd_step(whole, F.mse_loss(whole((1 - time) * clean + time * noise), noise))
        ema.update_parameters(whole)
    assert_same(whole, names["denoiser"])
    assert_same(ema, names["ema"])


def test_a_gan(names):
    exec(block_under(RECIPES, "The same noise at any split"), names)
    loop = prepare("GANs", names)
    generator, critic = deepcopy((names["generator"], names["critic"]))
    exec(loop, names)
    for indices, real in DataLoader(names["points"], 16):
        fake = generator(names["noise_for"](indices, 0)[0])
        critics_loss = critic(fake.detach()).mean() - critic(real).mean()
        sgd_step(generator, -critic(fake).mean())
        sgd_step(critic, critics_loss)
    assert_same(generator, names["generator"])
    assert_same(critic, names["critic"])


@pytest.mark.parametrize(
    ("heading", "rates"),
    [("Mixed precision", [0.1, 0.1]), ("Keeping your own `optimizer.step()`", [0.1, 0.09])],
)
def test_a_scaler_and_a_gate(names, heading, rates):
    whole = follow(heading, names)  # autocast leaves float64 alone
    for batch, lr in zip(DataLoader(names["texts"], 16), rates, strict=True):
        sgd_step(whole, token_loss(whole, *batch), lr)
    assert_same(whole, names["model"])


def test_sam(names):
    whole = follow("SAM and LBFGS", names)
    for batch in DataLoader(names["texts"], 16):
        with names["uphill"](token_loss(whole, *batch), [*whole.parameters()]):
            token_loss(whole, *batch).backward()
        torch.optim.SGD(whole.parameters(), lr=0.1).step()
        whole.zero_grad()
    assert_same(whole, names["model"])


def test_lbfgs(names):
    prepare("SAM and LBFGS", names)
    whole = follow("LBFGS", names)
    lbfgs = torch.optim.LBFGS(whole.parameters(), max_iter=4)
    for batch in DataLoader(names["texts"], 16):

        def closure(batch=batch):
            lbfgs.zero_grad()
            (loss := token_loss(whole, *batch)).backward()
            return loss

        lbfgs.step(closure)
    assert_same(whole, names["model"])


@pytest.mark.parametrize("heading", ["A batch that is too large", "A loss that compares samples"])
def test_chunks(names, heading):
    page = ROOT / "docs/chunks.md"
    prepare("A batch that is too large", names, page)
    whole = follow(heading, names, page=page)
    for a, b in names["train"].loader:
        contrastive = F.cross_entropy(whole(a) @ whole(b).T, torch.arange(100))
        sgd_step(whole, contrastive if "compares" in heading else F.mse_loss(whole(a), b))
    assert_same(whole, names["model"])


def test_logging_and_evaluating(names):
    printed, logits = [], []
    names["print"] = lambda *both: printed.append(both)
    whole = follow("Logging and evaluating", names, page=ROOT / "docs/logging.md")
    inputs, labels = names["data"].tensors
    for rows in torch.arange(50).split(16):
        logits.append(whole(inputs[rows]))
        sgd_step(whole, F.cross_entropy(logits[-1], labels[rows]))

    def numbers(logits, labels):
        loss, accuracy = F.cross_entropy(logits, labels), (logits.argmax(1) == labels).double()
        found = {"loss": loss.item(), "accuracy": accuracy.mean().item(), "samples": len(labels)}
        return pytest.approx(found, 1e-10)

    logged, evaluated = printed[-1]
    assert logged == numbers(torch.cat(logits[2:]), labels[32:])
    assert evaluated == numbers(whole(inputs), labels)


def test_the_checkpoint_loop_resumes_to_the_same_parameters():
    code = code_of(ROOT / "docs/checkpoints.md")
    exec(code, first := {})
    assert torch.load("run.pt")["train"]["global_step"] < first["train"].state.global_step
    exec(code, resumed := {})
    assert distance(first["model"], resumed["model"]) == 0


def test_a_notebook_goes_on_after_ctrl_c(names):
    def interrupt_in_mid_window(*_):
        if next(calls) == 7:
            raise KeyboardInterrupt

    loop, calls = prepare("Training for N updates", names), itertools.count()
    uninterrupted = names | deepcopy({k: names[k] for k in ("model", "optimizer", "train")})
    uninterrupted["scheduler"] = type(names["scheduler"])(uninterrupted["optimizer"], 5)
    exec(loop, uninterrupted)
    names["model"].register_forward_hook(interrupt_in_mid_window)
    with pytest.raises(KeyboardInterrupt):
        exec(loop, names)
    names["train"].load_state_dict(names["train"].state_dict())
    exec(loop, names)
    assert_same(uninterrupted["model"], names["model"])
