"""python examples/grpo.py [--rollouts 30]

GRPO teaches a small policy to count from a digit up to 9 and then stop. A rollout is one batch, and
`"auto"` cuts it into smaller chunks if it does not fit in memory. Each chunk is weighted by its
tokens, so the update is the mean over all the rollout's tokens, whatever size the chunks have.
"""

import argparse

import torch
from torch import nn

from accumctx import accumulate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--rollouts", type=int, default=30)
args = parser.parse_args()

STOP, LENGTH, GROUP, INNER_EPOCHS = 10, 10, 16, 2

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
policy = nn.Sequential(nn.Embedding(11, 32), nn.Tanh(), nn.Linear(32, 11), nn.LogSoftmax(-1))
optimizer = torch.optim.Adam(policy.to(device).parameters(), lr=0.01)


def log_probs(tokens):
    return policy(tokens[:, :-1]).gather(2, tokens[:, 1:, None])[..., 0]


@torch.no_grad()
def roll_out():
    """A group of answers to each digit. The reward is the share of tokens that count up by 1."""
    tokens = torch.arange(10, device=device).repeat_interleave(GROUP)[:, None]
    for _ in range(LENGTH):
        tokens = torch.cat([tokens, policy(tokens[:, -1]).exp().multinomial(1)], 1)
    scored = (tokens[:, :-1] == STOP).cumsum(1) == 0  # up to and including the first STOP
    rewards = ((tokens.diff() == 1) * scored).sum(1) / scored.sum(1)
    groups = rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    return (tokens, scored, log_probs(tokens), advantages.view(-1, 1)), rewards.mean().item()


def loss_fn(chunk):
    tokens, scored, old_log_probs, advantages = chunk
    ratios = (log_probs(tokens) - old_log_probs).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    return -(gains * scored).sum() / scored.sum()


def rollouts():
    """`wrap` does not read past an update, so each rollout comes from the newest policy."""
    for _ in range(args.rollouts):
        batch, reward = roll_out()
        yield from [(batch, reward)] * INNER_EPOCHS


train = wrap(rollouts())
for batch, reward in train:
    with accumulate(policy, train) as micro:
        micro.backward_in_chunks(loss_fn, batch, "auto")
        micro.step(optimizer, max_grad_norm=1.0)
    if micro.every(10):
        update = train.state.global_step
        print(f"update {update}: chunks of {micro.chunk_size}, reward {reward:.2f}")
