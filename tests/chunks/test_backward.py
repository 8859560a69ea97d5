"""`backward_in_chunks` with fixed caps gives the update of the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from accumctx import AccumulationError, accumulate, wrap
from tests.chunks.loops import block, by_tokens, grads, train_in_chunks
from tests.support.models import Fused, Gan
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    distance,
    errors,
    make_batches,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("chunk_size", [1, 3, 7, 100])
@pytest.mark.parametrize(
    "losses", [(sample_loss, sample_loss), (by_tokens, token_loss), (token_loss, token_loss)]
)
def test_any_steps_and_any_chunk_size(steps, chunk_size, losses):
    loader = make_loader(30, 7)
    model, sizes = train_in_chunks(wrap(loader, steps), chunk_size, loss_fn=losses[0])
    assert_same(model, big_batch(chunked(loader, steps), losses[1]))
    assert sizes == [min(chunk_size, 7)] * 4 + [min(chunk_size, 2)]


def test_a_weight_of_none_is_the_chunks_rows():
    loader = make_loader(14, 7)
    model, _ = train_in_chunks(wrap(loader), 3, loss_fn=lambda *both: (sample_loss(*both), None))
    assert_same(model, big_batch(chunked(loader, 1)))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("empty", [[0], [1], [2], [0, 1], [1, 2]])
def test_chunks_with_no_scored_token(empty, steps):
    batches = make_batches(4, 6)
    for batch in batches:
        batch[2].view(3, -1)[empty] = False
    model, _ = train_in_chunks(wrap(batches, steps), 2, loss_fn=by_tokens)
    assert_same(model, big_batch(chunked(batches, steps), token_loss))


def test_a_batch_with_no_scored_token_makes_no_update():
    batches = make_batches(3, 6)
    batches[1][2].fill_(False)
    model, _ = train_in_chunks(wrap(batches), 2, loss_fn=by_tokens)
    assert_same(model, big_batch([batches[:1], batches[2:]], token_loss))


@pytest.mark.parametrize("steps", [1, 2])
def test_sums(steps):
    def total(model, batch):
        return errors(model, batch).sum() / 50

    loader = make_loader(25, 7)
    model, _ = train_in_chunks(wrap(loader, steps), 3, loss_fn=total, reduction="sum")
    assert_same(model, big_batch(chunked(loader, steps), total))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_scaler(steps):
    loader, scaler = make_loader(28, 7), torch.amp.GradScaler("cpu", growth_interval=1)
    model, _ = train_in_chunks(
        wrap(loader, steps), 3, loss_fn=by_tokens, options={"scaler": scaler}
    )
    assert_same(model, big_batch(chunked(loader, steps), token_loss))
    assert scaler.get_scale() == 2.0 ** (16 + 4 // steps)


def test_an_overflow_in_one_chunk_skips_the_update():
    batches, scaler = make_batches(2, 6), torch.amp.GradScaler("cpu")
    batches[0][1][3] = torch.inf
    model, _ = train_in_chunks(wrap(batches), 2, options={"scaler": scaler})
    assert_same(model, big_batch([batches[1:]]))
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("method", ["backward", "forward"])
@pytest.mark.parametrize("sum_dtype", [None, torch.float32])
def test_many_chunks_are_not_rounded_away_in_bf16(method, sum_dtype):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    ones = torch.ones(512, 1, dtype=torch.bfloat16)  # a bf16 sum stops growing at 256 of them
    with block(model, sum_dtype=sum_dtype) as micro:
        if method == "backward":
            micro.backward_in_chunks(lambda x: model(x).mean(), ones, 1)
        else:
            micro.backward(micro.forward_in_chunks(model, ones, 1).mean())
    assert model.weight.grad.item() == pytest.approx(1, abs=0 if sum_dtype else 0.01)


@pytest.mark.parametrize("around_the_call", [False, True])
def test_autocast_equals_slicing_by_hand(around_the_call):
    model, twin, x = make_model().float(), make_model().float(), torch.randn(8, 3)

    def loss_fn(chunk, model=model):
        with torch.autocast("cpu"):
            return model(chunk).float().square().mean()

    for chunk in x.split(2):
        (loss_fn(chunk, twin) / 4).backward()
    with block(model) as micro:
        with torch.autocast("cpu", enabled=around_the_call):
            micro.backward_in_chunks(loss_fn, x, 2)
        assert distance(grads(model), grads(twin)) == 0
        micro.step(sgd(model))


def test_it_reports_the_whole_batch_and_runs_each_row_once():
    model, batch, seen = make_model(), make_data(7)[:], []
    model.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0]))
    with block(model) as micro:
        assert micro.chunk_size is None
        assert micro.backward_in_chunks(lambda chunk: by_tokens(model, chunk), batch, 3) is None
        assert micro.step(sgd(model), max_grad_norm=0.01)
    log = []
    assert_same(model, big_batch([[batch]], token_loss, clip=0.01, log=log))
    assert (micro.window_loss.item(), micro.grad_norm.item()) == pytest.approx(log[0], rel=1e-10)
    assert micro.window_weight == batch[2].sum()
    assert [len(rows) for rows in seen] == [3, 2, 5, 3, 2, 2]  # the probe's three come first
    assert torch.equal(torch.cat(seen[3:]), batch[0])


def test_chunked_and_plain_blocks_share_a_window():
    model, loader = make_model(), wrap(make_loader(26, 7), 2)
    optimizer = sgd(model)
    for number, batch in enumerate(loader):
        with accumulate(model, loader) as micro:
            if number in (0, 3):
                micro.backward_in_chunks(lambda chunk: sample_loss(model, chunk), batch, 2)
            else:
                micro.backward(sample_loss(model, batch))
                assert micro.chunk_size is None
            micro.step(optimizer)
    assert_same(model, big_batch(chunked(make_loader(26, 7), 2)))


def rollout(policy, generator):
    """Three groups of four completions. In the second, all rewards are equal and none is scored."""
    tokens = torch.randint(7, (12, 9), generator=generator)
    lengths = torch.randint(2, 10, (12,), generator=generator)
    rewards = torch.rand(3, 4, generator=generator, dtype=torch.float64)
    mask = torch.arange(1, 9) < lengths[:, None]
    mask[4:8] = False
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    with torch.no_grad():
        old = log_probabilities(policy, tokens)
    return {"tokens": tokens, "mask": mask, "old": old, "advantages": advantages, "n": lengths}


def log_probabilities(policy, tokens):
    return policy(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


def clipped_objective(policy, batch, width=9):
    mask, advantages = batch["mask"][:, : width - 1], batch["advantages"][:, None]
    new = log_probabilities(policy, batch["tokens"][:, :width])
    ratio = (new - batch["old"][:, : width - 1]).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(0.98, 1.02) * advantages)
    return -(gain * mask).sum() / mask.sum(), mask.sum()


@pytest.mark.parametrize(
    "caps", [{"chunk_size": 2}, {"max_tokens": 20}, {"chunk_size": "auto", "max_tokens": 30}]
)
def test_rollouts_with_token_weights_and_inner_epochs(caps):
    policy = nn.Sequential(nn.Embedding(7, 5), nn.Tanh(), nn.Linear(5, 7)).double()
    twin = copy.deepcopy(policy)

    def batches(model):
        generator = torch.Generator().manual_seed(0)
        for _ in range(3):
            yield from [rollout(model, generator)] * 2

    optimizer = sgd(twin, lr=1)
    for batch in batches(twin):
        clipped_objective(twin, batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    def trimmed(chunk):
        return clipped_objective(policy, chunk, int(chunk["n"].max()))

    optimizer, generator, loader = sgd(policy, lr=1), torch.Generator().manual_seed(0), wrap([])
    for _ in range(3):
        loader.loader = [rollout(policy, generator)] * 2
        for batch in loader:
            lengths = batch["n"] if "max_tokens" in caps else None
            with accumulate(policy, loader) as micro:
                micro.backward_in_chunks(trimmed, batch, lengths=lengths, **caps)
                micro.step(optimizer)
    assert_same(policy, twin)


@pytest.mark.parametrize("class_weights", [None, torch.tensor([1.0, 5.0, 0.2]).double()])
def test_a_cross_entropy_is_read_where_the_batch_is_row_numbers(class_weights):
    x, labels = torch.randn(8, 3, 6).double(), torch.randint(3, (8, 6))
    labels[:4, 1:] = -100
    model = nn.Conv1d(3, 3, 1).double()

    def loss_fn(rows):
        return functional.cross_entropy(model(x[rows]), labels[rows], class_weights)

    wanted = torch.autograd.grad(loss_fn(torch.arange(8)), list(model.parameters()))
    with block(model) as micro:
        micro.backward_in_chunks(loss_fn, torch.arange(8), 4)
    assert_same(grads(model), wanted)


def test_an_unreadable_loss_needs_a_weight_for_labels_that_the_loop_has_made():
    """The first two chunks are full, so they add up."""
    model, x, labels = nn.Linear(3, 3), torch.randn(8, 3), torch.tensor([0] * 7 + [-100])
    with pytest.raises(AccumulationError, match="weight="), block(model) as micro:
        micro.backward_in_chunks(
            lambda chunk: Fused.apply(functional.cross_entropy(model(chunk[0]), chunk[1])),
            (x, labels),
            2,
        )


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_a_chunk_that_reaches_no_parameter(empty):
    def loss_fn(model, chunk):
        if not chunk[2].any():
            return torch.zeros((), dtype=torch.float64)
        return (errors(model, chunk) * chunk[2]).mean()

    (batch,) = make_batches(1, 6)
    batch[2].view(3, -1)[empty] = False
    model, _ = train_in_chunks(wrap([batch]), 2, loss_fn=loss_fn)
    assert_same(model, big_batch([[batch]], loss_fn))


def test_an_alternating_gan_is_exact_and_not_warned_of():
    gan, loader = Gan(), wrap(batches := make_batches(3, 6))
    players = (gan.d, gan.d_loss, gan.d_optimizer), (gan.g, gan.g_loss, gan.g_optimizer)
    for batch in loader:
        for model, loss_fn, optimizer in players:
            with accumulate(model, loader) as micro:
                micro.backward_in_chunks(loss_fn, batch, 2, inputs=model.parameters())
                micro.step(optimizer)
    assert_same(gan.weights(), Gan().plain(chunked(batches, 1), alternate=True).weights())
