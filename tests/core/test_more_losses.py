"""Losses as users write them, with no weight=. Each gives the big batch, or is stopped."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn.utils.rnn import pack_padded_sequence

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import assert_same, big_batch, chunked, sgd

N, STEPS, WIDTH, LENGTH = 24, 3, 4, 6  # some batches are as large as a width or a length
SPLITS = ([3, 1, 6, 2, 4, 8], [4] * 6, [1, 5, 2, 6, 6, 4], [6, 4, 2, 4, 7, 1], [2] * 12, [1] * N)

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    SHAPES = {"x": [3], "x2": [3], "y": [WIDTH], "r": [], "img": [2, 4, 4], "seq": [LENGTH, 3]}
    DATA = {key: torch.randn(N, *shape).double() for key, shape in SHAPES.items()}
    DATA["c"], DATA["n"] = torch.randint(WIDTH, (N,)), torch.randint(2, LENGTH + 1, (N,))
    DATA["ids"], DATA["pix"] = torch.randint(WIDTH, (N, LENGTH)), torch.randint(WIDTH, (N, 4, 4))
    DATA["w"] = torch.rand(N).double() + 0.1
    MODEL = nn.Module()
    MODEL.f = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, WIDTH))
    MODEL.v, MODEL.rnn, MODEL.out = nn.Linear(3, 1), nn.GRU(3, 5), nn.Linear(5, WIDTH)
    MODEL.conv, MODEL.table = nn.Conv2d(2, WIDTH, 1), nn.Embedding(WIDTH, WIDTH)
    MODEL.s = nn.Parameter(torch.randn(WIDTH) / 4)
    MODEL.double()

ce, mse, bce = F.cross_entropy, F.mse_loss, F.binary_cross_entropy_with_logits
NONE, SUM = {"reduction": "none"}, {"reduction": "sum"}


def run(model, rows):
    """A batch, padded to its own longest sequence, and the model's outputs for it."""
    b = SimpleNamespace(m=model, size=len(rows), **{key: DATA[key][rows] for key in DATA})
    b.seq, b.ids = b.seq[:, : b.n.max()], b.ids[:, : b.n.max()]
    b.real = torch.arange(b.n.max()) < b.n[:, None]
    b.mask, b.labels = b.real.double(), b.ids.masked_fill(~b.real, -100)
    b.o, b.o2, b.v, b.map = model.f(b.x), model.f(b.x2), model.v(b.x)[:, 0], model.conv(b.img)
    b.logits, b.good, b.area = model.f(b.seq), b.r > 0, b.pix >= b.c[:, None, None] % 3
    b.logp = b.logits.log_softmax(2).gather(2, b.ids[..., None])[..., 0]
    b.chosen, b.rejected = (b.logp * b.mask).sum(1), b.o.log_softmax(1)[:, 0]
    b.hot = F.one_hot(b.pix, WIDTH).permute(0, 3, 1, 2).double()
    return b


def masked(values, mask):
    return (values * mask).sum() / mask.sum()


def token_ce(b, **options):
    return ce(b.logits.flatten(0, 1), b.labels.flatten(), **options)


def clipped(logp, advantage):
    ratio = (logp + 1.4).exp()
    return torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))


def ppo(b):
    policy = Categorical(logits=b.o)
    value = 0.5 * (b.v - b.r).square().mean()
    return clipped(policy.log_prob(b.c), b.r).mean() + 0.5 * value - 0.01 * policy.entropy().mean()


def kto(b):
    losses = [1 - b.chosen[b.good].sigmoid(), 1.3 * (1 - (-b.chosen[~b.good]).sigmoid())]
    return torch.cat(losses).nanmean()


def pairs(b):
    chosen, rejected = b.m.f(torch.cat([b.x, b.x2])).log_softmax(1)[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def focal(logits, target):
    each = ce(logits, target, **NONE)
    return (1 - (-each).exp()) ** 2 * each


def dice(b, dims):
    p = b.map.softmax(1)
    return 1 - ((2 * (p * b.hot).sum(dims) + 1) / ((p + b.hot).sum(dims) + 1)).mean()


def kl(student, teacher, reduction):
    return F.kl_div((student / 2).log_softmax(-1), teacher.softmax(-1), reduction=reduction)


def ctc(b, reduction):
    logp = b.logits.log_softmax(2).transpose(0, 1)
    return F.ctc_loss(logp, b.c[:, None] % 3 + 1, b.n, b.n * 0 + 1, reduction=reduction)


def penalty(b):
    x = b.x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(b.m.f(x).sum(), x, create_graph=True)
    return (slope.norm(2, dim=1) - 1).square().mean()


def pinball(b):
    misses = [(q, b.r - b.o[:, i]) for i, q in enumerate([0.1, 0.5, 0.9])]
    return [torch.max(q * miss, (q - 1) * miss) for q, miss in misses]


def time_first(b):
    return b.m.out(b.m.rnn(b.seq.transpose(0, 1))[0])


def packed(b):
    x, y = (pack_padded_sequence(each, b.n, True, False) for each in (b.seq, b.ids))
    return ce(b.m.out(b.m.rnn(x)[0].data), y.data)


def nodes(b):
    x, graph = b.seq[b.real], torch.repeat_interleave(b.n)
    return (graph[:, None] == graph).double() @ b.m.f(x) / 4


def pooled(b):
    return b.y.new_zeros(b.size, WIDTH).index_add(0, torch.repeat_interleave(b.n), nodes(b))


def tasks(b):
    return torch.stack([ce(b.o, b.c), mse(b.v, b.r), F.l1_loss(b.o2, b.y), bce(b.v, b.w / 2)])


def scales(b):
    return [ce(F.avg_pool2d(b.map, k), b.pix[:, ::k, ::k]) for k in (1, 2, 4)]


def elbo(b):
    posterior = Normal(b.o, b.o2.exp())
    return Normal(b.o + b.o2.exp() * b.y, 1.0).log_prob(b.y), kl_divergence(posterior, Normal(0, 1))


EXACT = {
    "DPO, one forward": pairs,
    "IPO": lambda b: (b.chosen / b.n - b.rejected - 0.5).square().mean(),
    "SimPO": lambda b: -F.logsigmoid(2 * (b.chosen / b.mask.sum(-1) - b.rejected) - 0.5).mean(),
    "KTO": kto,
    "reward model, centred": lambda b: pairs(b) + 0.01 * (b.v + b.o[:, 0]).square().mean(),
    "PPO": ppo,
    "PPO on tokens": lambda b: (
        masked(clipped(b.logp, b.r[:, None]), b.mask) + 0.1 * masked(b.logits[..., 0] ** 2, b.mask)
    ),
    "Gaussian policy": lambda b: -(Normal(b.o, b.m.s.exp()).log_prob(b.y).sum(1) * b.r).mean(),
    "entropy of a learned scale": lambda b: (
        mse(b.v, b.r) - 0.01 * Normal(b.o, b.m.s.expand_as(b.o).exp()).entropy().sum(1).mean()
    ),
    "SAC temperature": lambda b: -(b.m.s[:1] * (b.r + 1)).mean(),
    "SAC temperature, scalar": lambda b: (-b.m.s[0].exp() * (b.r + 1)).mean(),
    "DQN": lambda b: F.smooth_l1_loss(b.o.gather(1, b.c[:, None]).squeeze(), b.r.squeeze()),
    "DQN, indexed": lambda b: (b.w * (b.o[torch.arange(b.size), b.c] - b.r) ** 2).mean(),
    "ELBO": lambda b: elbo(b)[1].sum(-1).mean() - elbo(b)[0].sum(-1).mean(),
    "ELBO, KL per dimension": lambda b: mse(b.o2, b.y) + elbo(b)[1].mean(0).sum(),
    "ELBO, sum / numel": lambda b: mse(b.map, b.hot) + elbo(b)[1].sum() / b.hot.numel(),
    "ELBO, mean * pixels": lambda b: mse(b.map, b.hot) * 64 + elbo(b)[1].sum() / b.size,
    "VQ-VAE": lambda b: mse(b.m.table(b.c), b.o.detach()) + 0.25 * mse(b.o, b.y),
    "VQ-VAE, indexed codes": lambda b: (
        mse(b.map, b.hot) + mse(b.m.table.weight[b.pix.flatten()], b.hot.reshape(-1, WIDTH))
    ),
    "min-SNR diffusion": lambda b: (mse(b.map, b.hot, **NONE).mean([1, 2, 3]) * b.w).mean(),
    "focal": lambda b: focal(b.o, b.c).mean(),
    "focal / positives": lambda b: focal(b.map, b.pix).sum() / max(1, b.area.sum().item()),
    "Dice of each sample + CE": lambda b: dice(b, (2, 3)) + ce(b.map, b.pix),
    "smoothing by hand": lambda b: 0.9 * ce(b.o, b.c) - 0.1 * b.o.log_softmax(1).mean(),
    "smoothing, summed / tokens": lambda b: token_ce(b, label_smoothing=0.1, **SUM) / b.n.sum(),
    "smoothing, each token": lambda b: token_ce(b, label_smoothing=0.1, **NONE).sum() / b.n.sum(),
    "sample weights": lambda b: masked(ce(b.o, b.c, **NONE), b.w),
    "distilled tokens": lambda b: masked(kl(b.logits, b.logits.detach(), "none").sum(2), b.mask),
    "distilled pixels": lambda b: 4 * kl(b.map, b.hot, "batchmean") + ce(b.map, b.pix),
    "CTC": lambda b: ctc(b, "mean"),
    "CTC / batch": lambda b: ctc(b, "sum") / b.size,
    "masked frames": lambda b: masked(b.logits.abs(), b.mask[..., None]) / WIDTH,
    "masked_select": lambda b: b.logits.masked_select(b.real[..., None]).abs().mean(),
    "depth": lambda b: F.l1_loss(b.map[:, 0][b.area], b.img[:, 0][b.area]),
    "triplet": lambda b: F.relu(
        F.pairwise_distance(b.o, b.y) - (b.o - b.o2).norm(dim=1) + 1
    ).mean(),
    "BPR + embedding decay": lambda b: (
        F.softplus((b.m.table(b.c) * (b.o2 - b.o)).sum(1)).mean()
        + 0.01 * b.m.table(b.c).norm(2).pow(2) / b.size / 2
    ),
    "BYOL": lambda b: 2 - 2 * F.cosine_similarity(b.o, b.o2.detach()).mean(),
    "Gaussian NLL": lambda b: F.gaussian_nll_loss(b.o, b.y, b.o2.exp()),
    "Poisson NLL": lambda b: F.poisson_nll_loss(b.v, b.n.double()),
    "quantiles, stacked": lambda b: torch.stack(pinball(b), 1).sum(1).mean(),
    "quantiles, end to end": lambda b: torch.cat(pinball(b)).mean(),
    "quantiles, added": lambda b: sum(each.mean() for each in pinball(b)) / 3,
    "z-loss": lambda b: token_ce(b) + 0.01 * masked(b.logits.logsumexp(2) ** 2, b.mask),
    "WGAN-GP": lambda b: b.o2.mean() - b.o.mean() + penalty(b),
    "total variation": lambda b: F.l1_loss(b.map, b.hot) + b.map.diff(dim=3).abs().mean(),
    "node classes": lambda b: ce(nodes(b), b.ids[b.real]),
    "node regression": lambda b: mse(b.m.v(b.seq[b.real])[:, 0], b.seq[b.real][:, 1]),
    "node messages": lambda b: nodes(b).square().mean(),
    "graph regression": lambda b: F.l1_loss(pooled(b), b.y),
    "time first": lambda b: ce(time_first(b).flatten(0, 1), b.labels.T.flatten()),
    "time first, last state": lambda b: mse(time_first(b)[b.n - 1, torch.arange(b.size)], b.y),
    "time first, sum / batch": lambda b: (time_first(b)[..., 0] ** 2 * b.mask.T).sum() / b.size,
    "step by step / tokens": lambda b: (
        sum(ce(o, y, **SUM) for o, y in zip(time_first(b), b.labels.T, strict=True)) / b.n.sum()
    ),
    "packed": packed,
    "uncertainty": lambda b: sum((-s).exp() * t + s for s, t in zip(b.m.s, tasks(b), strict=True)),
    "uncertainty, stacked": lambda b: ((-b.m.s).exp() * tasks(b) + b.m.s).sum(),
    "uncertainty, divided": lambda b: (
        0.5 / (1 + b.m.s[0]) ** 2 * ce(b.o, b.c) + mse(b.v, b.r) / b.m.s[1].exp() + b.m.s.sum()
    ),
    "uncertainty, averaged": lambda b: ((-b.m.s).exp() * tasks(b) + b.m.s).mean(),
    "learned task weights": lambda b: (b.m.s.softmax(0) * tasks(b)).sum(),
    "keypoints": lambda b: masked(b.logits.norm(dim=-1), b.mask),
    "boxes of positives": lambda b: b.logits[b.real].abs().sum(1).mean(),
    "node distances": lambda b: nodes(b).norm(dim=1).mean(),
    "distances / batch": lambda b: (b.o - b.y).norm(dim=1).sum() / b.size,
    "weighted rows": lambda b: masked((b.o - b.y).square().sum(1), b.w),
    "masked patches": lambda b: masked(b.logits.square().mean(-1), b.mask),
    "two views, end to end": lambda b: torch.cat([b.o - b.y, b.o2 - b.y]).square().mean(),
    "real and fake": lambda b: bce(torch.cat([b.v, b.o[:, 0]]), torch.cat([b.w, b.w]) / 2),
    "each sample's tokens, end to end": lambda b: (
        -torch.cat([row[real] for row, real in zip(b.logp, b.real, strict=True)]).mean()
    ),
    "ensemble": lambda b: (torch.stack([b.o, b.o2]) - b.y).square().mean((1, 2)).sum(),
    "time first, mean of each step": lambda b: (time_first(b)[:2, :, 0] ** 2).mean(1).sum(),
    "deep supervision, weights": lambda b: sum(0.5**i * each for i, each in enumerate(scales(b))),
    "deep supervision, divisors": lambda b: sum(each / 2**i for i, each in enumerate(scales(b))),
    "each sequence's own forward": lambda b: torch.stack(
        [b.m.f(seq[:n]).square().mean() for seq, n in zip(b.seq, b.n, strict=True)]
    ).mean(),
    "each sample's pooled forward": lambda b: torch.stack(
        [(b.m.f(seq[:2]).mean(0) - y).square().mean() for seq, y in zip(b.seq, b.y, strict=True)]
    ).mean(),
    "a dict of one weighted loss": lambda b: sum([1.0 * token_ce(b)]),
    "task weights": lambda b: (tasks(b) * DATA["w"][:4]).sum(),
    "task weights, dot": lambda b: tasks(b) @ DATA["w"][:4],
    "deep supervision, stacked": lambda b: torch.stack(scales(b)).mean(),
    "two token heads, stacked": lambda b: torch.stack(
        [token_ce(b), ce(2 * b.logits[b.real], b.ids[b.real])]
    ).mean(),
    "tokens in bits": lambda b: token_ce(b) / torch.tensor(2.0).log(),
    "weighted columns": lambda b: (mse(b.o, b.y, **NONE).mean(0) * DATA["w"][:4]).sum(),
    "mixture density": lambda b: -(b.o.log_softmax(1) - (b.o2 - b.y) ** 2).logsumexp(1).mean(),
    "Chamfer": lambda b: torch.cdist(b.map.flatten(2), b.hot.flatten(2)).min(2)[0].mean(),
    "linear regression by hand": lambda b: ((b.y * b.m.s).sum(1) - b.r).square().mean(),
}
STOPPED = {
    "ORPO": ("totals=", lambda b: token_ce(b) - 0.1 * F.logsigmoid(b.chosen - b.rejected).mean()),
    "CTC + attention": ("totals=", lambda b: 0.3 * ctc(b, "mean") + 0.7 * token_ce(b)),
    "energy + forces": ("totals=", lambda b: mse(pooled(b), b.y) + nodes(b).abs().mean()),
    "summed REINFORCE": ('reduction="sum"', lambda b: -0.1 * (b.rejected * b.r).sum()),
    "EDM": ('reduction="mean"', lambda b: (b.map - b.hot).square().sum().mul(0.1 / b.size)),
    "Dice of the batch": ("forward_in_chunks", lambda b: dice(b, (0, 2, 3))),
    "PSNR": ("forward_in_chunks", lambda b: mse(b.map, b.hot).log10()),
}


def loss_of(loss_fn):
    return lambda model, batch: loss_fn(run(model, batch[0]))


def both(loss_fn, split, **options):
    """The model after accumulating, and after the big batches."""
    batches, model = [[rows] for rows in torch.arange(N).split(split)], big_batch([], model=MODEL)
    loader, optimizer = wrap(batches, STEPS), sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(loss_of(loss_fn)(model, batch), **options)
            micro.step(optimizer)
    return model, big_batch(chunked(batches, STEPS), loss_of(loss_fn), MODEL)


@pytest.mark.parametrize("name", EXACT)
def test_it_is_the_big_batch(name):
    for split in SPLITS:
        assert_same(*both(EXACT[name], split))


@pytest.mark.parametrize("name", STOPPED)
def test_it_is_stopped_and_the_way_past_trains(name):
    advice, loss_fn = STOPPED[name]
    with pytest.raises(AccumulationError, match=advice):
        both(loss_fn, SPLITS[0])
    if advice.startswith("reduction="):
        assert_same(*both(loss_fn, SPLITS[0], reduction=advice.split('"')[1]))
    else:
        both(loss_fn, SPLITS[0], weight=1)
