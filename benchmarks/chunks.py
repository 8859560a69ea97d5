"""A batch that does not fit, cut into chunks."""

import itertools
import json
import pydoc_data.topics
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from accumctx import accumulate, wrap

from .overhead import Transformer
from .timing import ratio, table, take_turns

CHUNK = 8


class Race:
    """Loops that each make one update of one model. The rate is 0, so every gradient is equal."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.0)

    def by_hand(self, backward):
        def run():
            backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

        return run

    def with_accumctx(self, backward, batch):
        train = wrap([batch])

        def run():
            for batch in train:
                with accumulate(self.model, train) as micro:
                    backward(micro, batch)
                    micro.step(self.optimizer)

        return run

    def compare(self, title, loops, rounds):
        """Prints each loop's CPU time, and checks its last gradient, against the first loop's."""
        gradients, stepped = {}, []

        def keep_gradient(*_):
            stepped.append([p.grad for p in self.model.parameters() if p.grad is not None])

        def contender(name):
            def run():
                loops[name]()
                gradients[name] = stepped.pop()

            return run

        with self.optimizer.register_step_pre_hook(keep_gradient):
            contenders = {name: contender(name) for name in loops}
            seconds = take_turns(contenders, rounds, clock=time.process_time)
        first, rows = next(iter(loops)), []
        expected = nn.utils.parameters_to_vector(gradients[first])
        for name, times in seconds.items():
            found = nn.utils.parameters_to_vector(gradients[name])
            distance = (found - expected).norm() / expected.norm()
            assert distance < 1e-4, f"{name}: the gradient is {distance:.0e} off that of {first}"
            update = f"{statistics.median(times) * 1e3:,.0f} ms"
            rows.append([name, update, ratio(times, seconds[first]), f"{distance:.0e}"])
        table([title, "update", "time over the first row", "gradient's distance from it"], rows)


def slices(batch):
    return zip(*(field.split(CHUNK) for field in batch), strict=True)


def time_backward():
    """The batches of the overhead benchmark, joined into one."""
    problem = Transformer()
    race, batch = Race(problem.model()), tuple(map(torch.cat, zip(*problem.batches, strict=True)))

    def loss_fn(chunk):
        tokens, labels = chunk
        return problem.loss(race.model, tokens, labels), (labels != -100).sum()

    def slicing():
        total = (batch[1] != -100).sum()
        for chunk in slices(batch):
            loss, weight = loss_fn(chunk)
            (loss * (weight / total)).backward()

    def in_chunks(micro, batch):
        micro.backward_in_chunks(loss_fn, batch, CHUNK)

    loops = {
        "slicing by hand": race.by_hand(slicing),
        "slicing by hand again": race.by_hand(slicing),
        "`backward_in_chunks`": race.with_accumctx(in_chunks, batch),
    }
    race.compare("small transformer, token weights", loops, rounds=100)


def forward_loops(rows, length):
    """An encoder learns given vectors. Rows do not meet in this loss, so every loop is exact."""
    race = Race(Transformer().model()[:-1])
    batch = torch.randint(256, (rows, length)), torch.randn(rows, 64)

    def encode(tokens):
        return race.model(tokens).mean(1)

    def accumulating():
        for tokens, targets in slices(batch):
            (F.mse_loss(encode(tokens), targets) * (len(tokens) / rows)).backward()

    def in_chunks(micro, batch):
        tokens, targets = batch
        micro.backward(F.mse_loss(micro.forward_in_chunks(encode, tokens, CHUNK), targets))

    return race, {
        "plain accumulation": race.by_hand(accumulating),
        "`forward_in_chunks`": race.with_accumctx(in_chunks, batch),
        "the whole batch": race.by_hand(lambda: F.mse_loss(encode(batch[0]), batch[1]).backward()),
    }


def time_forward(length, rounds):
    race, loops = forward_loops(8 * CHUNK, length)
    race.compare(f"rows of {length} tokens", loops, rounds)


def peak_bytes(loop):
    """The most that an update's tensors hold at once. The process's size would hide it."""
    loop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loop()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        events = json.loads(trace.read_text())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e.get("name") == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


def measure_memory(length):
    (_, few), (_, many) = forward_loops(32, length), forward_loops(512, length)
    rows = []
    for name in few:
        small, large = peak_bytes(few[name]), peak_bytes(many[name])
        rows.append(
            [name, f"{small / 1e6:.2f} MB", f"{large / 1e6:.2f} MB", f"{large / small:.2f}"]
        )
    table([f"rows of {length} tokens", "peak memory at 32 rows", "at 512 rows", "ratio"], rows)


def measure_hidden_states(words=32_000, tokens=2048, size=256):
    from transformers import LlamaConfig, LlamaForCausalLM

    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = LlamaConfig(vocab_size=words, hidden_size=64, use_cache=False, **layers)
    race = Race(model := LlamaForCausalLM(config))
    batch = tuple(torch.randint(words, (2, 8, tokens // 8)))

    def rows(batch):
        outputs = model(batch[0], logits_to_keep=1, output_hidden_states=True)
        return outputs.hidden_states[-1].flatten(0, 1), batch[1].flatten()

    def head_loss(chunk):
        hidden, labels = chunk
        return F.cross_entropy(model.lm_head(hidden), labels)

    def in_chunks(micro, batch):
        micro.backward_in_chunks(head_loss, rows(batch), size)

    def torchs_own():
        hidden, labels = rows(batch)
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=size)
        F.linear_cross_entropy(hidden, model.lm_head.weight, labels, options=options).backward()

    loops = {
        "the plain loss": race.by_hand(lambda: head_loss(rows(batch)).backward()),
        "`backward_in_chunks`": race.with_accumctx(in_chunks, batch),
    }
    if hasattr(F, "linear_cross_entropy"):  # from torch 2.13
        loops["`linear_cross_entropy`"] = race.by_hand(torchs_own)
    title = f"a Llama's logits, {tokens:,} tokens of {words:,} words"
    race.compare(title, loops, rounds=7)
    peaks = {name: peak_bytes(loop) for name, loop in loops.items()}
    plain = peaks["the plain loss"]
    table(
        [title, "peak memory", "over the first row"],
        [[name, f"{peak / 2**20:.0f} MiB", f"{peak / plain:.3f}"] for name, peak in peaks.items()],
    )


def time_sentence_transformers(pairs=64, size=CHUNK):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import (
        CachedMultipleNegativesRankingLoss,
    )

    # Without dropout, whose masks would depend on the order of the rows.
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    neighbours = random.Random(0).sample(list(itertools.pairwise(paragraphs)), pairs)
    sides = [list(side) for side in zip(*neighbours, strict=True)]
    batch = [dict(model.preprocess(side)) for side in sides]
    both_sides = dict(model.preprocess(sides[0] + sides[1]))
    race, cached = Race(model), CachedMultipleNegativesRankingLoss(model, mini_batch_size=size)

    def encode(chunk):
        longest = chunk["attention_mask"].sum(1).max()
        trimmed = {key: v[:, :longest] if torch.is_tensor(v) else v for key, v in chunk.items()}
        return model(trimmed)["sentence_embedding"]

    def in_chunks(micro, calls):
        vectors = [
            micro.forward_in_chunks(encode, texts, size, lengths=texts["attention_mask"].sum(1))
            for texts in calls
        ]
        first, second = torch.cat(vectors).chunk(2)
        micro.backward(F.cross_entropy(cached.scale * first @ second.T, torch.arange(pairs)))

    loops = {
        # Among twice as many texts, each finds neighbours that are closer to its own length.
        "`forward_in_chunks` with `lengths`": race.with_accumctx(in_chunks, (both_sides,)),
        "the same, with a call for each side": race.with_accumctx(in_chunks, tuple(batch)),
        "sentence-transformers": race.by_hand(lambda: cached(batch, None).backward()),
    }
    race.compare("all-MiniLM-L6-v2", loops, rounds=2)


def main(peers):
    time_backward()
    # Part of the cost is fixed for each chunk, so it shows most on short rows.
    for length, rounds in ((32, 40), (128, 15)):
        time_forward(length, rounds)
        measure_memory(length)
    if peers:
        measure_hidden_states()
        time_sentence_transformers()
