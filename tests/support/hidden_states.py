"""A small language model on the shared data, and the losses that its head is cut for."""

import torch
from torch import nn
from torch.nn import functional

from accumctx import accumulate, wrap
from tests.support.oracle import TOKENS, sgd

WORDS = 7
TEACHER = torch.linspace(-2, 2, 3 * WORDS, dtype=torch.float64).view(3, WORDS).sin()


class LanguageModel(nn.Module):
    """As in transformers, the root's forward runs the head too, here on the last token only."""

    def __init__(self, *, tied=False):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.embed, self.layer = nn.Embedding(WORDS, 4), nn.Linear(4, 4)
            self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, WORDS, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.double()

    def forward(self, x):
        tokens = words_of(x[..., 0].nan_to_num())
        hidden = self.norm(self.layer(self.embed(tokens) + x[..., 1:2]).tanh())
        return self.head(hidden[:, -1]), hidden


def words_of(numbers):
    return numbers.abs().mul(4).clamp(max=WORDS - 1).long()


def head_of(model):
    return getattr(model, "module", model).head


def by_token(hidden, batch):
    return tuple(field.flatten(0, 1) for field in (hidden, *batch))


def by_sample(hidden, batch):
    return hidden, *batch


def log_probabilities(head, hidden, y):
    return head(hidden).log_softmax(-1).gather(-1, words_of(y)[..., None]).squeeze(-1)


# Each of these returns a loss, and the weight that should be read from it.


def cross_entropy(head, hidden, x, y, mask):
    return functional.cross_entropy(head(hidden), words_of(y).where(mask, -100)), mask.sum()


def dpo(head, hidden, x, y, mask):
    """A sample's first half is the chosen answer, and its second the rejected one."""
    scores = (log_probabilities(head, hidden, y) * mask).view(-1, 2, TOKENS // 2).sum(-1)
    return -functional.logsigmoid(0.1 * (scores[:, 0] - scores[:, 1])).mean(), len(y)


def grpo(head, hidden, x, y, mask):
    ratios, advantages = (log_probabilities(head, hidden, y) + 2).exp(), x[:, :1, 2]
    gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    return -(gains * mask).sum() / mask.sum(), mask.sum()


def distillation(head, hidden, x, y, mask):
    wanted = (x @ TEACHER.to(x.device)).softmax(-1)
    return functional.kl_div(head(hidden).log_softmax(-1), wanted, reduction="batchmean"), len(y)


LOSSES = {
    "cross-entropy": (by_token, cross_entropy, 4 * TOKENS),
    "DPO": (by_sample, dpo, 4),
    "GRPO": (by_sample, grpo, 4),
    "distillation": (by_token, distillation, 4 * TOKENS),
}


def whole_head(name):
    rows_of, loss_fn, _ = LOSSES[name]
    return lambda model, batch: loss_fn(model.head, *rows_of(model(batch[0])[1], batch))


def chunked_head(name, *, given=False, auto=False, **options):
    """The block. Under `auto`, memory runs out in a second chunk, once the first has been added."""
    rows_of, loss_fn, size = LOSSES[name]

    def block(micro, model, batch):
        calls = []

        def head_loss(chunk):
            loss, weight = loss_fn(head_of(model), *chunk)
            calls.extend([len(chunk[0])] * torch.is_grad_enabled())
            if auto and len(chunk[0]) > size and len(calls) != 2 and loss.requires_grad:
                raise torch.OutOfMemoryError
            return loss, weight if given else None

        rows = rows_of(model(batch[0])[1], batch)
        micro.backward_in_chunks(head_loss, rows, "auto" if auto else size, **options)

    return block


def with_totals(model, batches):
    """Trains on the cross-entropy at steps=2, as a sum over the window's count of tokens."""
    loader, optimizer = wrap(batches, 2, totals=lambda b: {"tokens": b[2].sum()}), sgd(model)

    def head_loss(chunk):
        loss, tokens = cross_entropy(head_of(model), *chunk)
        return loss.nan_to_num() * tokens / micro.totals["tokens"], tokens

    for batch in loader:
        with accumulate(model, loader) as micro:
            rows = by_token(model(batch[0])[1], batch)
            micro.backward_in_chunks(head_loss, rows, 2 * TOKENS, reduction="sum")
            micro.step(optimizer)
    return model
