"""python examples/demo.py [--text FILE]

Trains a small byte-level language model on paragraphs of Python's own help text: as the plain big
batch, at two splits through accumctx, and with the usual `loss / steps` loop. Then it prints how
far each run ends from the big batch. It works in float64, so that rounding hides nothing.
"""

import argparse
import codecs
import pydoc_data.topics
import re
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from accumctx import WindowSampler, accumulate, wrap

WINDOW = 64  # paragraphs in each update
MAX_BYTES = 384
IGNORED = -100


def read_text(path):
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give --text a text file.")
    # UTF-32's mark begins with UTF-16's, so it goes first.
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif raw.count(0) > len(raw) / 8:
        encoding = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        print(f"{path} is not Unicode; reading it as Windows-1252.", file=sys.stderr)
        return raw.decode("cp1252", errors="replace")


def paragraphs(text):
    """Each as a tensor of bytes after a start mark. Text with few blank lines is cut by line."""
    text = "\n".join(line.rstrip() for line in text.splitlines())
    parts = re.split(r"\n{2,}", text.strip())
    if len(parts) < WINDOW:
        parts = text.splitlines()
    return [torch.tensor([0, *part.strip().encode()[:MAX_BYTES]]) for part in parts if part.strip()]


def collate(samples):
    inputs = pad_sequence([sample[:-1] for sample in samples], batch_first=True)
    labels = [sample[1:] for sample in samples]
    return inputs, pad_sequence(labels, batch_first=True, padding_value=IGNORED)


class ByteModel(nn.Module):
    """Predicts each byte from the six before it."""

    def __init__(self, width=32, context=6):
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(256, 8)
        self.head = nn.Sequential(nn.Linear(8 * context, width), nn.Tanh(), nn.Linear(width, 256))

    def forward(self, inputs):
        recent = F.pad(inputs, (self.context - 1, 0)).unfold(1, self.context, 1)
        return self.head(self.embed(recent).flatten(2))


def set_up():
    torch.manual_seed(0)
    model = ByteModel().double()
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def token_loss(model, inputs, labels):
    return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())


def with_accumctx(data, held_out, batch_size, lengths=None):
    model, optimizer = set_up()
    sampler = WindowSampler(data, WINDOW, batch_size=batch_size, lengths=lengths)
    train = wrap(DataLoader(data, batch_sampler=sampler, collate_fn=collate))
    validation = wrap(DataLoader(held_out, 8, collate_fn=collate))
    curve = []
    for inputs, labels in train:
        with accumulate(model, train) as micro:
            micro.backward(token_loss(model, inputs, labels), weight=(labels != IGNORED).sum())
            micro.step(optimizer, max_grad_norm=1.0)
        if micro.sync_gradients:
            curve.append(float(micro.window_loss))
        if micro.every(10):
            print(f"  update {train.state.global_step}/{train.total_steps()}: loss {curve[-1]:.6f}")
        if (train.state.global_step, train.state.micro_step) == (train.total_steps() // 2, 0):
            where = "in mid-window" if not micro.sync_gradients else "between windows"
            print(f"  held-out loss, {where}: {evaluate(model, validation):.6f}")
    return model, curve


@torch.no_grad()
def evaluate(model, validation):
    sums = [(token_loss(model, *batch), (batch[1] != IGNORED).sum()) for batch in validation]
    return sum(loss * tokens for loss, tokens in sums) / sum(tokens for _, tokens in sums)


def by_hand(data, batch_size):
    """The usual loop, on the same windows. With batch_size=WINDOW it is the big batch."""
    model, optimizer = set_up()
    curve = []
    for window in WindowSampler(data, WINDOW):
        parts = [window[start : start + batch_size] for start in range(0, len(window), batch_size)]
        curve.append(0.0)
        for part in parts:
            loss = token_loss(model, *collate([data[index] for index in part])) / len(parts)
            loss.backward()
            curve[-1] += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if len(curve) % 10 == 0:
            print(f"  update {len(curve)}: loss {curve[-1]:.6f}")
    return model, curve


def load(path, updates):
    text = read_text(path) if path else "\n\n".join(pydoc_data.topics.topics.values())
    samples = paragraphs(text)
    if len(samples) < 3:
        sys.exit(f"{path} has {len(samples)} lines of text. Give --text a file with 3 or more.")
    held_out = samples[::20]
    del samples[::20]
    return samples[: updates * WINDOW], held_out[:WINDOW]


def all_runs(data, held_out):
    lengths = [len(sample) - 1 for sample in data]
    return {
        f"big batch of {WINDOW}, plain PyTorch": lambda: by_hand(data, WINDOW),
        "accumctx, 16 x 4 steps": lambda: with_accumctx(data, held_out, 16),
        "accumctx, 4 x 16 steps, packed by length": lambda: with_accumctx(
            data, held_out, 4, lengths
        ),
        "loss / steps, 4 x 16 steps": lambda: by_hand(data, 4),
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--text", metavar="FILE", help="train on this file, in any encoding")
    parser.add_argument("--updates", type=int, default=30, help="at most this many (default 30)")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error(f"--updates must be 1 or more, got {args.updates}")
    data, held_out = load(args.text, args.updates)
    print(f"{len(data)} paragraphs, {sum(len(sample) - 1 for sample in data)} bytes")

    rows = []
    for name, run in all_runs(data, held_out).items():
        print(name, flush=True)
        start = time.perf_counter()
        model, curve = run()
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        rows.append((name, time.perf_counter() - start, curve[-1], weights))

    print(f"\n{'run':42} {'seconds':>7}  {'last loss':>9}  distance from the big batch")
    big = rows[0][3]
    for name, seconds, loss, weights in rows:
        print(f"{name:42} {seconds:7.1f}  {loss:9.6f}  {(weights - big).norm() / big.norm():.1e}")


if __name__ == "__main__":
    main()
