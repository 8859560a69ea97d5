"""A tiny causal language model from transformers, with peft's adapters and a datasets stream."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import AdaLoraConfig, LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from accumctx import accumulate, wrap
from integrations.support import plainly_trained, trained
from tests.support.oracle import assert_same, distance, sgd

TEXTS = [{"ids": [1 + (n * n + 3 * i) % 15 for i in range(2 + n * 5 % 9)]} for n in range(22)]


def gpt2():
    config = GPT2Config(vocab_size=16, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False})
    return GPT2LMHeadModel(config).double()


def collate(texts):
    labels = pad_sequence([torch.tensor(text["ids"]) for text in texts], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != -100, "labels": labels}


def loader(batch_size, texts=TEXTS):
    return DataLoader(texts, batch_size, collate_fn=collate)


def own_loss(model, batch):
    return model(**batch).loss


def exact_loss(model, batch):
    """The model's own loss, which transformers would round to float32."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def test_the_models_own_loss_weighted_by_its_targets():
    model = gpt2()
    found = trained(model, wrap(loader(4), 2), own_loss, targets)
    assert distance(found, plainly_trained(model, loader(8), own_loss)) < 1e-6  # a float32 loss


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 8), (4, 2)])
@pytest.mark.parametrize("in_float64", [False, True])
def test_num_items_in_batch_from_the_windows_totals(in_float64, batch_size, steps, monkeypatch):
    if in_float64:  # the model's loss calls logits.float(), which would hide a small error
        monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    model = gpt2()
    wanted, optimizer = plainly_trained(model, loader(8), exact_loss), sgd(model)
    train = wrap(loader(batch_size), steps, totals=lambda batch: {"targets": targets(batch)})
    for batch in train:
        with accumulate(model, train) as micro:
            loss = model(**batch, num_items_in_batch=micro.totals["targets"]).loss
            micro.backward(loss, reduction="sum")
            micro.step(optimizer)
    assert distance(model, wanted) < (1e-10 if in_float64 else 1e-6)


def test_padded_labels_need_no_weight():
    model = gpt2()
    found = trained(model, wrap(loader(4), 2), exact_loss)
    assert_same(found, plainly_trained(model, loader(8), exact_loss))


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_lora(checkpointing):
    base = gpt2()
    if checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    found = trained(model, wrap(loader(4), 2), exact_loss, targets, passes=2)
    assert_same(found, plainly_trained(model, [*loader(8)] * 2, exact_loss))


def test_adalora_reads_the_gradients_after_a_step_by_hand():
    schedule = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 2, "deltaT": 1, "total_step": 6}
    config = AdaLoraConfig(
        target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM", **schedule
    )
    wanted = get_peft_model(gpt2(), config)
    model = copy.deepcopy(wanted)

    # The model's own loss is the one that holds AdaLoRA's regularizer.
    optimizer = sgd(wanted)
    for update, batch in enumerate([*loader(8)] * 2, 1):
        own_loss(wanted, batch).backward()
        optimizer.step()
        wanted.base_model.update_and_allocate(update)
        optimizer.zero_grad()

    optimizer, train = sgd(model), wrap(loader(4), 2)
    for _ in range(2):
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(own_loss(model, batch), weight=targets(batch))
            if micro.sync_gradients:
                optimizer.step()
                model.base_model.update_and_allocate(train.state.global_step)
                optimizer.zero_grad()

    assert distance(model, wanted) < 1e-6  # a float32 loss
    kept = model.peft_config["default"].rank_pattern
    assert kept == wanted.peft_config["default"].rank_pattern
    assert sum(map(sum, kept.values())) == 4  # of the 8 ranks that it began with


def stream():
    return Dataset.from_list(TEXTS).to_iterable_dataset(num_shards=2)


def test_a_shuffled_stream_is_reshuffled_by_set_epoch():
    model, texts, big_batches = gpt2(), stream().shuffle(seed=0, buffer_size=6), []
    for epoch in range(2):
        texts.set_epoch(epoch)
        big_batches += loader(8, texts)
    wanted = plainly_trained(model, big_batches, exact_loss)

    optimizer, train = sgd(model), wrap(loader(4, stream().shuffle(seed=0, buffer_size=6)), 2)
    for epoch in range(2):
        train.set_epoch(epoch)
        for batch in train:
            with accumulate(model, train) as micro:
                micro.backward(exact_loss(model, batch), weight=targets(batch))
                micro.step(optimizer)
    assert_same(model, wanted)


@pytest.mark.parametrize("stop_after", [2, 3, 6])
def test_a_stream_resumes_in_a_stateful_loader(stop_after):
    model, texts, big_batches = gpt2(), stream(), []
    for epoch in range(2):
        texts.set_epoch(epoch)
        big_batches += loader(8, texts)
    wanted, optimizer = plainly_trained(model, big_batches, exact_loss), sgd(model)

    def run(state=None, stop_after=None):
        train = wrap(StatefulDataLoader(stream(), 4, collate_fn=collate), 2)
        if state is not None:
            train.load_state_dict(state)
        for epoch in range(train.state.epoch, 2):
            train.set_epoch(epoch)
            for count, batch in enumerate(train, 1):
                with accumulate(model, train) as micro:
                    micro.backward(exact_loss(model, batch), weight=targets(batch))
                    micro.step(optimizer)
                if count == stop_after:
                    return train.state_dict()

    state = run(stop_after=stop_after)
    model.zero_grad()  # as in a new process
    run(state)
    assert_same(model, wanted)
