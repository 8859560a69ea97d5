"""Chunks of a real Llama's hidden states, and of its inputs, alone and on two ranks."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from accumctx import accumulate, wrap
from tests.support.launch import assert_passes, cases_of, over
from tests.support.oracle import assert_same, big_batch, chunked, sgd
from tests.support.ranks import mine, windows_of

WORDS, LENGTH = 16, 12


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, initializer_range=0.3, **sizes, **options
    )
    model = LlamaForCausalLM(config).double()
    # Its own norms round to fp32, which would hide errors below 1e-7.
    for name, module in list(model.named_modules()):
        if isinstance(module, LlamaRMSNorm):
            model.set_submodule(name, torch.nn.RMSNorm(8, 1e-6, dtype=torch.float64))
    return model


def loader(samples, seed=0):
    """The prompts, which are not scored, have any length."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randint(WORDS, (samples, LENGTH), generator=generator)
    prompts = torch.randint(LENGTH, (samples, 1), generator=generator)
    return DataLoader(TensorDataset(inputs, inputs.where(torch.arange(LENGTH) >= prompts, -100)), 3)


def whole_loss(model, batch):
    logits = model(batch[0]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[1][:, 1:].flatten())


def train_on_hidden_states(model, lm_head, train, size=8):
    def head_loss(chunk):
        hidden, labels = chunk
        return F.cross_entropy(lm_head(hidden), labels)

    optimizer = sgd(model)
    for inputs, labels in train:
        with accumulate(model, train) as micro:
            hidden = model(inputs, logits_to_keep=1, output_hidden_states=True).hidden_states[-1]
            rows = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            micro.backward_in_chunks(head_loss, rows, size)
            micro.step(optimizer)


@pytest.mark.parametrize("tied", [False, True])
def test_hidden_states(tied):
    model = llama(tie_word_embeddings=tied)
    wanted = big_batch(chunked(loader(14), 2), whole_loss, model)
    train_on_hidden_states(model, model.lm_head, wrap(loader(14), 2))
    assert_same(model, wanted)


@over(*itertools.product(["ddp", "fsdp"], [False, True]), ("fsdp with the head apart", False))
def case_hidden_states(wrapper, tied):
    """Each rank has a short batch, and the second ends with a window of filler."""
    model, loaders = llama(tie_word_embeddings=tied), [loader(14), loader(4, seed=1)]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    wanted, lm_head = big_batch(windows_of(loaders, 2), whole_loss, model), model.lm_head
    if wrapper == "ddp":
        model = DDP(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in *model.model.layers, *[lm_head] * ("head" in wrapper), model:
            fully_shard(unit, mesh=mesh)
    train_on_hidden_states(model, lm_head, wrap(mine(loaders), 2))
    assert_same(model, wanted)


@pytest.mark.parametrize("case", cases_of(sys.modules[__name__]))
def test_two_ranks(case):
    assert_passes(sys.modules[__name__], case, ranks=2)


@pytest.mark.parametrize("method", ["auto", "forward"])
def test_dynamic_rope_grows_its_table_again_in_a_second_attempt(method):
    def loss_fn(chunk):
        loss = whole_loss(model, chunk)
        if len(chunk[0]) > 1 and loss.requires_grad:
            raise torch.OutOfMemoryError
        return loss

    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = llama(max_position_embeddings=4, rope_parameters=rope)
    wanted = big_batch(chunked(loader(6), 1), whole_loss, model)
    optimizer, train = sgd(model), wrap(loader(6))
    for inputs, labels in train:
        with accumulate(model, train) as micro:
            if method == "auto":
                micro.backward_in_chunks(loss_fn, (inputs, labels), "auto")
            else:
                logits = micro.forward_in_chunks(lambda x: model(x).logits[:, :-1], inputs, 1)
                micro.backward(F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()))
            micro.step(optimizer)
    assert_same(model, wanted)
