"""python examples/finetune.py [--checkpoint lora.pt]

Fine-tunes distilbert/distilgpt2 (a 350 MB download) with LoRA to describe Python's standard
functions. Only the answers are scored, micro-batches are packed by length under a token budget,
the logits are made for 64 tokens at a time, and a run that is stopped resumes from its checkpoint.
Needs: pip install ".[examples]"
"""

import argparse
import builtins
import inspect
import math
import operator
import os
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from accumctx import WindowSampler, accumulate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--checkpoint", type=Path, default=Path("lora.pt"))
parser.add_argument("--samples", type=int, default=320)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).to(device).train()


def encode(name, text):
    prompt = tokenizer.encode(f"Question: What does {name} do?\nAnswer:")
    answer = [*tokenizer.encode(" " + " ".join(text.split()))[:64], tokenizer.eos_token_id]
    return torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)


def collate(samples):
    tokens, labels = zip(*samples, strict=True)
    # Padding is on the right, where causal attention never looks, so no mask is needed.
    return pad_sequence(tokens, batch_first=True), pad_sequence(labels, True, padding_value=-100)


dataset = [
    encode(f"{module.__name__}.{name}", function.__doc__)
    for module in (builtins, math, operator, statistics, os)
    for name, function in inspect.getmembers(module, inspect.isroutine)
    if function.__doc__ and not name.startswith("_")
][: args.samples]
lengths = [len(tokens) for tokens, _ in dataset]
sampler = WindowSampler(dataset, 16, lengths=lengths, max_tokens=256)
train = wrap(DataLoader(dataset, batch_sampler=sampler, collate_fn=collate))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
# On an accelerator, dropout draws from the device's own generator.
generators = [torch] if device == "cpu" else [torch, torch.get_device_module(device)]


def head_loss(chunk):
    # Gemma 2, Cohere and Granite also cap or scale their logits, which would have to be done here.
    hidden, answers = chunk
    return F.cross_entropy(model.get_output_embeddings()(hidden), answers)


def save():
    state = get_peft_model_state_dict(model), optimizer.state_dict(), train.state_dict()
    rngs = [generator.get_rng_state() for generator in generators]
    torch.save([*state, rngs], partial := args.checkpoint.with_suffix(".partial"))
    os.replace(partial, args.checkpoint)


if args.checkpoint.exists():
    adapter, moments, place, rngs = torch.load(args.checkpoint, "cpu", weights_only=True)
    set_peft_model_state_dict(model, adapter)
    optimizer.load_state_dict(moments)
    train.load_state_dict(place)
    for generator, rng in zip(generators, rngs, strict=False):
        generator.set_rng_state(rng)

with tqdm(total=train.total_steps(args.epochs), initial=train.state.global_step) as bar:
    for _ in range(train.state.epoch, args.epochs):
        for tokens, labels in train:
            with accumulate(model, train) as micro:
                outputs = model(tokens.to(device), logits_to_keep=1, output_hidden_states=True)
                hidden, answers = outputs.hidden_states[-1][:, :-1], labels[:, 1:].to(device)
                micro.backward_in_chunks(head_loss, (hidden.flatten(0, 1), answers.flatten()), 64)
                micro.step(optimizer, max_grad_norm=1.0)
            if micro.sync_gradients:
                bar.set_postfix(loss=f"{micro.window_loss:.4f}", refresh=False)
                bar.update()
            if micro.every(2):
                save()

adapter = get_peft_model_state_dict(model)
total = sum(weights.cpu().double().sum().item() for weights in adapter.values())
print(f"{train.state.global_step} updates; sum of the adapter's weights: {total!r}")
