import copy
import itertools
import random
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from accumctx import check
from tests.support.oracle import (
    TOKENS,
    distance,
    errors,
    flat,
    make_data,
    make_model,
    miscounted_loss,
    sample_loss,
    token_loss,
)
from tests.support.project import ROOT
from tests.support.tables import by_name

DATA = make_data(24)
NOISE_RECIPE = "The same noise at any split"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def resnet(norm=nn.BatchNorm2d):
    block = Residual(nn.Conv2d(4, 4, 3, padding=1), norm(4), nn.ReLU())
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), block, nn.Flatten(), nn.Linear(64, 3))


def images():
    return [(torch.randn(3, 6, 6), min(n // 5, 2)) for n in range(24)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 16), layer, nn.Linear(16, 9))


def texts():
    tokens = torch.randint(9, (24, 12))
    return [(row, row.masked_fill(torch.arange(12) > n // 2, -100)) for n, row in enumerate(tokens)]


def masked(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def masked_and_counted(model, batch):
    return masked(model, batch), (batch[1] != -100).sum()


def info_nce(model, batch):
    first, second = (F.normalize(model(view).flatten(1)) for view in (batch[0], batch[0].flip(1)))
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


def assert_report(report, causes, *phrases):
    assert (report.ok, report.causes) == (not causes, causes)
    for phrase in phrases:
        assert phrase in " ".join(str(report).split())


def test_a_resnet():
    assert_report(check(resnet(), classify, images(), 5), ["batch_norm"], "(1, 2.1)", "GroupNorm")
    assert_report(check(resnet().eval(), classify, images(), 5), [], "match the big batch")
    assert_report(check(resnet(lambda c: nn.GroupNorm(2, c)), classify, images(), 5), [])
    untracked = resnet(lambda c: nn.BatchNorm2d(c, track_running_stats=False)).eval()
    assert_report(check(untracked, classify, images(), 5), ["batch_norm"])
    assert untracked[1].running_mean is None


def test_a_transformer_with_dropout():
    report = check(transformer(0.1), masked_and_counted, texts(), 4)
    assert_report(report, ["randomness"], "set dropout to 0")
    assert_report(check(transformer(0.0), masked_and_counted, texts(), 4), [])


def test_a_masked_token_loss():
    assert_report(check(transformer(0.0), masked, texts(), 6), [])
    # The four micro-batches score 12, 30, 48 and 66 of 156 tokens.
    report = check(transformer(0.0), lambda *both: (masked(*both), 6), texts(), 6)
    assert_report(report, ["weight"], "0.25, 0.25, 0.25, 0.25", "0.08, 0.19, 0.31, 0.42")


def test_the_error_is_that_of_the_gradients():
    wanted, found = make_model(), make_model()
    token_loss(wanted, DATA[:]).backward()
    for start in range(0, 24, 6):
        (token_loss(found, DATA[start : start + 6]) / 4).backward()
    error = distance(*([p.grad for p in model.parameters()] for model in (found, wanted)))
    assert check(make_model(), miscounted_loss, DATA, 6).relative_error == pytest.approx(error)


def test_a_class_weighted_loss():
    weights, model = torch.tensor([5.0, 1.0, 0.2]), resnet().eval()

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weights)

    assert_report(check(model, loss_fn, images(), 4), [])
    report = check(model, lambda *both: (loss_fn(*both), 4), images(), 4)
    assert_report(report, ["weight"], "class weights")
    assert_report(check(model, lambda m, b: (loss_fn(m, b), weights[b[1]].sum()), images(), 4), [])


def test_a_sum_and_a_mean_over_nothing():
    report = check(make_model(), lambda *a: errors(*a).sum(), DATA, 5)
    assert_report(report, ["weight"], 'reduction="sum"')
    data = make_data(8)
    data.tensors[2][:2] = False
    assert_report(check(make_model(), token_loss, data, 2), [])
    assert_report(check(make_model(), miscounted_loss, data, 2), ["weight"], "weighs 0")
    assert_report(check(make_model(), lambda m, b: (token_loss(m, b), b[2].sum()), data, 2), [])


@by_name(
    "loss_fn",
    {
        "InfoNCE": info_nce,
        "spread over the batch": lambda model, batch: model(batch[0]).mean(1).std(),
    },
)
@by_name("model", {"two layers": make_model(), "linear": nn.Linear(3, 1, bias=False).double()})
@pytest.mark.parametrize("batch_size", [2, 12])
def test_a_coupled_loss_is_told_from_a_wrong_weight(model, loss_fn, batch_size):
    assert_report(check(model, loss_fn, DATA, batch_size), ["coupled_loss"], "the whole window")
    assert_report(check(model, miscounted_loss, DATA, batch_size), ["weight"])


@pytest.mark.parametrize(
    ("loss_fn", "last"),
    [(sample_loss, []), (miscounted_loss, ["weight"]), (info_nce, ["coupled_loss"])],
)
def test_several_causes_at_once(loss_fn, last):
    model = nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(TOKENS).double(), make_model())
    assert_report(check(model, loss_fn, DATA, 4), ["randomness", "batch_norm", *last])


@by_name(
    "noise",
    {
        "torch": torch.randn_like,
        "random": lambda x: random.random(),
        "numpy": lambda x: np.random.rand(),
    },
)
def test_randomness_outside_any_layer(noise):
    def loss_fn(model, batch):
        return miscounted_loss(model, [batch[0] + noise(batch[0]), *batch[1:]])

    report = check(make_model(), loss_fn, DATA, 4)
    assert_report(report, ["randomness", "weight"], f'"{NOISE_RECIPE}"')


def test_dropout_and_noise_each_get_their_remedy():
    def loss_fn(model, batch):
        return sample_loss(model, [batch[0] + torch.randn_like(batch[0]), batch[1]])

    report = check(nn.Sequential(nn.Dropout(), make_model()), loss_fn, DATA, 4)
    assert_report(report, ["randomness"], "set dropout to 0", NOISE_RECIPE)
    assert any(f"# {NOISE_RECIPE}" in page.read_text() for page in ROOT.glob("docs/*.md"))


def test_draws_that_cannot_be_held_still_are_not_called_coupling():
    def loss_fn(model, batch):
        noise = torch.from_numpy(np.random.randn(3, TOKENS, len(batch[0])).T)
        return sample_loss(model, [batch[0] + noise, batch[1]])

    assert_report(check(make_model(), loss_fn, DATA, 4), ["randomness"], "may hide another cause")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_tolerance_follows_the_dtype(dtype):
    def under_autocast(model, batch):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return sample_loss(model, batch)

    data = [[field.to(dtype) for field in sample] for sample in DATA]
    assert_report(check(make_model().to(dtype), sample_loss, data, 8), [])
    assert_report(check(make_model().to(dtype), miscounted_loss, data, 4), ["weight"])
    data = [[field.float() for field in sample] for sample in DATA]
    assert_report(check(make_model().float(), under_autocast, data, 8), [])


def test_float64_sees_what_float32_would_forgive():
    def nearly(model, batch):
        return sample_loss(model, batch), len(batch[0]) + 1e-5

    assert_report(check(make_model(), nearly, DATA, 7), ["weight"])


@by_name("cast", {"as given": lambda x: x, "cast in the loss": torch.Tensor.bfloat16})
def test_a_long_bf16_sum_passes_unless_its_addends_cancel(cast):
    model, samples = nn.Linear(16, 16).bfloat16(), torch.randn(300, 16).bfloat16()
    assert_report(check(model, lambda m, x: (m(cast(x)) - 1).square().mean(), samples, 1), [])
    samples[:30] += 100
    samples[-30:] -= 100
    report = check(model, lambda model, x: model(cast(x)).mean(), samples, 1)
    assert_report(report, ["precision"], "sum_dtype=torch.float32")


def test_rounding_in_the_forward_is_not_put_down_to_the_sum():
    def cancelling(model, x):
        return ((model(x) + 300 / len(x)) - 300 / len(x)).square().mean()

    report = check(nn.Linear(3, 8).bfloat16(), cancelling, torch.randn(10, 3).bfloat16(), 4)
    assert_report(report, ["precision"], "in a wider dtype")
    assert "sum_dtype" not in str(report)


def test_a_kernel_that_asserts_its_dtype():
    def loss_fn(model, x):
        assert x.dtype is torch.float32
        return model(x).square().mean(), 1

    assert_report(check(nn.Linear(3, 2), loss_fn, torch.randn(14, 3), 4), ["weight"])


@pytest.mark.slow
def test_a_compiled_model_still_runs_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    model = torch.compile(Net(nn.Dropout(), make_model()), backend=backend, fullgraph=True)
    for calls in 1, 2:  # before its first forward, and after it
        assert_report(check(model, miscounted_loss, DATA, 4), ["randomness", "weight"])
        model(DATA[:4][0])
        assert (len(graphs), len(runs)) == (1, calls)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="its dispatch modes may refuse such operators"
)
def test_flex_attention():
    def loss_fn(model, x):
        return model(flex_attention(x, x, x)).square().mean()  # the CPU has no backward for it

    model, samples = nn.Linear(16, 1), torch.randn(10, 1, 4, 16)
    assert_report(check(model, loss_fn, samples, 4), [])
    assert_report(check(model, lambda *both: (loss_fn(*both), 1), samples, 4), ["weight"])
    wanted = model(F.scaled_dot_product_attention(samples, samples, samples)).square().mean()
    torch.testing.assert_close(loss_fn(model, samples), wanted)


class PeakBytes(TorchDispatchMode):
    """The most memory that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.storages.add(result.untyped_storage())
            self.most = max(self.most, sum(storage.nbytes() for storage in self.storages))
        return result


def test_gradients_are_held_in_their_own_dtype():
    model = nn.ModuleList(nn.Embedding(64, 256) for _ in range(32)).bfloat16()

    def loss_fn(model, rows):
        return torch.stack([table(rows) for table in model]).float().square().mean()

    with PeakBytes() as peak:
        assert check(model, loss_fn, torch.arange(4), 2).ok
    # The parameters, their saved values and two gradients take 2 bytes each.
    assert 8 <= peak.most / sum(param.numel() for param in model.parameters()) < 10


def test_it_says_when_it_cannot_explain():
    calls = itertools.count(1)
    spectral = nn.utils.parametrizations.spectral_norm(
        nn.Linear(3, 3).double(), n_power_iterations=1
    )
    spectral.parametrizations.weight[0]._v.normal_()
    for model, loss_fn in [
        (make_model(), lambda model, batch: sample_loss(model, batch) * next(calls)),
        (make_model(), lambda model, batch: sample_loss(model, batch) * torch.nan),
        (nn.Sequential(spectral, make_model()), sample_loss),
    ]:
        report = check(model, loss_fn, DATA, 4)
        assert (report.ok, report.causes) == (False, [])
        assert "cannot be explained" in str(report)


@pytest.mark.parametrize("fails_after", [None, 3, 12])
def test_everything_is_left_as_it_was(fails_after):
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(TOKENS).double(), make_model().eval())
    own, calls = nn.Parameter(torch.ones(())), itertools.count()
    grad = model[1].weight.grad = torch.ones_like(model[1].weight)

    def snapshot():
        rngs = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        tensors = {name: value.tolist() for name, value in model.state_dict().items()}
        return copy.deepcopy([tensors, [m.training for m in model.modules()], rngs])

    def loss_fn(model, batch):
        if next(calls) == fails_after:
            raise KeyError
        return token_loss(model, batch) * own, len(batch[0])  # so that every trial is run

    before = snapshot()
    with torch.no_grad(), pytest.raises(KeyError) if fails_after else nullcontext():
        check(model, loss_fn, DATA, 4)
    assert snapshot() == before
    assert model[1].weight.grad is grad and grad.eq(1).all()
    assert own.grad is None and model[1].bias.grad is None


def test_a_buffer_that_cannot_be_written():
    (model := make_model()).register_buffer("positions", torch.zeros(3).expand(4, 3))
    assert_report(check(model, miscounted_loss, DATA, 4), ["weight"])


def test_a_collate_function():
    def loss_fn(model, batch):
        return model(batch).square().mean(), len(batch)

    samples = [torch.randn(n, 3).double() for n in range(1, 9)]
    assert_report(check(make_model(), loss_fn, samples, 3, collate_fn=torch.cat), [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((make_model(), sample_loss, DATA, 0), ValueError, "batch_size .* got 0"),
        ((make_model(), sample_loss, [], 2), ValueError, "samples is empty"),
        ((make_model(), sample_loss, {"x": 1}, 2), TypeError, "samples .* got dict"),
        ((make_model(), errors, DATA, 2), TypeError, "loss_fn must return a scalar"),
        (([make_model()], sample_loss, DATA, 2), TypeError, "nn.ModuleList"),
        ((nn.LazyLinear(1), sample_loss, DATA, 2), ValueError, "Run one forward"),
        ((nn.Tanh(), sample_loss, DATA, 2), ValueError, "no parameter"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check(*arguments)


def test_a_loss_that_closes_over_the_model_is_still_diagnosed():
    model = make_model()
    assert check(model, lambda _, batch: miscounted_loss(model, batch), DATA, 4).causes == [
        "weight"
    ]


def test_a_loss_that_switches_to_training_mode():
    model = resnet().eval()
    report = check(model, lambda m, b: F.cross_entropy(m.train()(b[0]), b[1]), images(), 4)
    assert report.causes == ["batch_norm"]
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("in_place", [False, True])
def test_a_table_that_grows_on_demand_is_put_back_with_its_length(in_place):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.table = 2, nn.Buffer(torch.ones(2, 1))

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length = x.shape[1]
                self.table = (self.table if in_place else self.table.clone()).resize_(TOKENS, 1)
                self.table.fill_(1)
            return x * self.table

    model = nn.Sequential(Table(), make_model())
    assert check(model, sample_loss, DATA, 4).ok
    assert (model[0].length, model[0].table.tolist()) == (2, [[1], [1]])


@pytest.mark.parametrize("registered", [False, True])
def test_a_cache_that_the_first_forward_builds(registered):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.ready = False
            if registered:
                self.register_buffer("table", None)

        def forward(self, x):
            if getattr(self, "table", None) is None:
                self.table, self.ready = nn.Buffer(torch.ones(1)), True
            assert self.ready
            return x * self.table

    model = nn.Sequential(Cached(), make_model())
    assert check(model, sample_loss, DATA, 4).ok
    assert not list(model.buffers())


def test_parameters_that_the_forward_updates_are_put_back():
    def drifting(model, batch):  # as a codebook's moving average does
        model[0].bias.data.add_(batch[0].mean())
        return sample_loss(model, batch)

    check(model := make_model(), drifting, DATA, 4)
    assert torch.equal(flat(model), flat(make_model()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_inside_an_activation_checkpoint_hides_no_other_cause(reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    first, _, last = make_model()
    model = Recomputed(first, nn.Sequential(nn.Dropout(0.3), last))
    report = check(model, miscounted_loss, DATA, 4)
    assert report.causes == ["randomness", "weight"]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_table_that_is_mapped_read_only(tmp_path):
    np.save(file := tmp_path / "table.npy", np.ones(3))
    (model := make_model()).register_buffer("table", torch.from_numpy(np.load(file, "r")))
    assert_report(check(model, miscounted_loss, DATA, 4), ["weight"])
