"""python examples/contrastive.py [--batch-size 1024] [--epochs 10]

A text encoder learns to match the two halves of each paragraph of Python's help text. The other
paragraphs of the batch are the wrong answers, so the loss needs them all, and plain accumulation
would change it. `forward_in_chunks` holds the activations of only 32 texts at a time.
"""

import argparse
import pydoc_data.topics
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from accumctx import accumulate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--batch-size", type=int, default=1024)
parser.add_argument("--pairs", type=int, help="use only this many paragraphs")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

text = "\n\n".join(pydoc_data.topics.topics.values()).lower()
paragraphs = sorted({tuple(re.findall(r"\w+", part)[:256]) for part in text.split("\n\n")})
words = sorted({word for paragraph in paragraphs for word in paragraph})
numbers = {word: number for number, word in enumerate(words, 1)}  # 0 is padding
pairs = [torch.tensor([numbers[word] for word in p]).chunk(2) for p in paragraphs if len(p) >= 16]
pairs = pairs[: args.pairs]


def collate(samples):
    return tuple(pad_sequence(halves, batch_first=True) for halves in zip(*samples, strict=True))


torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
embed = nn.Embedding(len(words) + 1, 64)
layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True, norm_first=True)
model = nn.ModuleList([embed, layer]).to(device)
groups = [{"params": embed.parameters(), "lr": 0.1}, {"params": layer.parameters(), "lr": 1e-3}]
optimizer = torch.optim.AdamW(groups)
size = min(args.batch_size, len(pairs))
train = wrap(DataLoader(pairs, size, shuffle=True, collate_fn=collate, drop_last=True))


def encode(tokens):
    # `lengths` puts texts of similar length in a chunk, so most of its padding can be cut off.
    tokens = tokens[:, : (tokens != 0).sum(1).max()].to(device)
    states = layer(embed(tokens), src_key_padding_mask=tokens == 0)
    return F.normalize((states * (tokens != 0)[..., None]).sum(1))


for _ in range(args.epochs):
    for batch in train:
        with accumulate(model, train) as micro:
            first, second = (
                micro.forward_in_chunks(encode, tokens, 32, lengths=(tokens != 0).sum(1))
                for tokens in batch
            )
            scores, answers = 20 * first @ second.T, torch.arange(len(first), device=device)
            micro.backward(F.cross_entropy(scores, answers))
            micro.step(optimizer)
        print(f"update {train.state.global_step}: {size} pairs, loss {micro.window_loss:.3f}")
