"""python examples/demo.py [--text FILE [--encoding NAME]]

Trains a small byte-level language model on paragraphs of Python's own help text: as the plain big
batch, at two splits through accumctx, and with the usual `loss / steps` loop. Then it prints how
far each run ends from the big batch. It uses an accelerator if there is one, and float64 if
the device has that, so that rounding hides nothing.
"""

import argparse
import pydoc_data.topics
import re
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from accumctx import WindowSampler, accumulate, evaluate, wrap

WINDOW = 64  # samples in each update
MAX_BYTES = 384  # in a sample
IGNORED = -100
DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


def widest_dtype():
    try:
        return torch.ones(1, dtype=torch.float64, device=DEVICE).dtype
    except (TypeError, RuntimeError):  # as on MPS
        return torch.float32


def read_text(path, encoding=None):
    import charset_normalizer  # only --text needs it

    try:
        match = charset_normalizer.from_path(path, cp_isolation=encoding and [encoding]).best()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give --text a text file.")
    if match is None:
        sys.exit(f"{path} is not text in {encoding or 'any encoding'}. Give --text a text file.")
    # Similar code pages, such as cp1252 and cp1257, cannot always be told apart.
    print(
        f"Reading {path} as {match.encoding}. If that is wrong, pass --encoding.", file=sys.stderr
    )
    return str(match)


def paragraphs(text):
    """Text with few blank lines has a paragraph on each line."""
    text = "\n".join(line.rstrip() for line in text.splitlines())
    parts = re.split(r"\n{2,}", text.strip())
    if len(parts) < WINDOW:
        parts = text.splitlines()
    return [part.strip() for part in parts]


def samples_of(text):
    """Each is a start mark and the UTF-8 bytes of a paragraph, or of a piece of a long one."""
    return [
        torch.tensor([0, *paragraph[start : start + MAX_BYTES]])
        for paragraph in map(str.encode, paragraphs(text))
        for start in range(0, len(paragraph), MAX_BYTES)
    ]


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
    model = ByteModel().to(DEVICE, widest_dtype())
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def token_loss(model, inputs, labels):
    return F.cross_entropy(model(inputs.to(DEVICE)).flatten(0, 1), labels.to(DEVICE).flatten())


def with_accumctx(data, held_out, batch_size, lengths=None):
    model, optimizer = set_up()
    sampler = WindowSampler(data, WINDOW, batch_size=batch_size, lengths=lengths)
    train = wrap(DataLoader(data, batch_sampler=sampler, collate_fn=collate))
    validation = DataLoader(held_out, 8, collate_fn=collate)
    curve = []
    for inputs, labels in train:
        with accumulate(model, train) as micro:
            micro.backward(token_loss(model, inputs, labels))
            micro.step(optimizer, max_grad_norm=1.0)
        if micro.sync_gradients:
            curve.append(float(micro.window_loss))
        if micro.every(10):
            print(f"  update {train.state.global_step}/{train.total_steps()}: loss {curve[-1]:.6f}")
        if (train.state.global_step, train.state.micro_step) == (train.total_steps() // 2, 0):
            where = "in mid-window" if not micro.sync_gradients else "between windows"
            numbers = evaluate(model, held_out_loss, validation)
            print(f"  held-out loss, {where}: {numbers['loss']:.6f}")
    return model, curve


def held_out_loss(model, batch):
    return token_loss(model, *batch), (batch[1] != IGNORED).sum()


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


def load(path, updates, encoding=None):
    help_text = "\n\n".join(pydoc_data.topics.topics.values())
    samples = samples_of(read_text(path, encoding) if path else help_text)
    if len(samples) < 2:
        sys.exit(
            f"{path} has too little text to train on some and hold some out. "
            f"Give --text a file with two lines or more, or with over {MAX_BYTES} bytes."
        )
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
    parser.add_argument("--text", metavar="FILE", help="train on this file")
    parser.add_argument("--encoding", help="the file's, such as cp1252 (guessed by default)")
    parser.add_argument("--updates", type=int, default=30, help="at most this many (default 30)")
    args = parser.parse_args()
    if args.updates < 1:
        parser.error(f"--updates must be 1 or more, got {args.updates}")
    data, held_out = load(args.text, args.updates, args.encoding)
    print(f"{len(data)} samples, {sum(len(sample) - 1 for sample in data)} bytes")
    print(f"on {DEVICE}, in {widest_dtype()}")

    rows = []
    for name, run in all_runs(data, held_out).items():
        print(name, flush=True)
        start = time.perf_counter()
        model, curve = run()
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        rows.append((name, time.perf_counter() - start, curve[-1], weights))

    print(f"\n{'run':42} {'seconds':>7}  {'last loss':>9}  distance from the big batch")
    big = rows[0][3]
    for name, seconds, loss, weights in rows:
        print(f"{name:42} {seconds:7.1f}  {loss:9.6f}  {(weights - big).norm() / big.norm():.1e}")


if __name__ == "__main__":
    main()
