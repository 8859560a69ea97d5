"""One epoch of variable-length text, in windows of 128 and micro-batches of 8."""

import pydoc_data.topics
import statistics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from accumctx import WindowSampler, wrap

from . import libraries
from .libraries import IGNORED, Classifier, Job
from .timing import ratio, table, take_turns

WINDOW, BATCH, MAX_BYTES, WIDTH = 128, 8, 512, 32


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


def load():
    text = "\n\n".join(pydoc_data.topics.topics.values())
    parts = [[0, *part.encode()[:MAX_BYTES]] for part in text.split("\n\n") if part.strip()]
    parts = parts[::2]  # half is enough for several windows, and the loops run four times each
    return [{"input_ids": torch.tensor(p[:-1]), "labels": torch.tensor(p[1:])} for p in parts]


def main(peers):
    data, padded, weights = load(), {}, {}
    lengths = [len(sample["labels"]) for sample in data]
    # The peers read the sampler's order, so all are asked for the same updates.
    in_order = [data[index] for window in WindowSampler(data, WINDOW) for index in window]

    def contender(name, train):
        def collate(samples):
            padded[name] += len(samples) * max(len(sample["labels"]) for sample in samples)
            return {
                key: pad_sequence([sample[key] for sample in samples], True, padding)
                for key, padding in (("input_ids", 0), ("labels", IGNORED))
            }

        def run():
            torch.manual_seed(0)
            padded[name], model = 0, Classifier(Decoder())
            train(Job(model, in_order, BATCH, WINDOW // BATCH, 1, collate, lr=0.1))
            weights[name] = nn.utils.parameters_to_vector(model.parameters()).detach()

        return run

    def packed(job):
        sampler = WindowSampler(data, WINDOW, batch_size=BATCH, lengths=lengths)
        loader = DataLoader(data, batch_sampler=sampler, collate_fn=job.collate_fn)
        libraries.with_accumctx(job, wrap(loader))

    first, second = "accumctx with `lengths`", "accumctx without"
    loops = {first: packed, second: libraries.with_accumctx}
    if peers:
        loops |= {
            "Accelerate, counting first": libraries.with_accelerate_counting_first,
            "Fabric, counting first": libraries.with_fabric,
            "Lightning": libraries.with_lightning,
            "Trainer": libraries.with_transformers,
            "Trainer, grouping by length": lambda job: libraries.with_transformers(
                job, "group_by_length"
            ),
            "Trainer, rebalancing batches": lambda job: libraries.with_transformers(
                job, "batch_rebalance"
            ),
        }
    seconds = take_turns({name: contender(name, loop) for name, loop in loops.items()}, 3)
    rows = [
        [
            name,
            f"{statistics.median(times):.1f} s",
            ratio(times, seconds[first]),
            f"{padded[name] / sum(lengths):.2f}",
            f"{(weights[name] - weights[second]).norm() / weights[second].norm():.0e}",
        ]
        for name, times in seconds.items()
    ]
    header = ["loop", "epoch", "time over the first row", "tokens computed for each real one"]
    table([*header, "final weights' distance from the second row"], rows)
