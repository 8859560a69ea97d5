"""What only a GPU can show. These tests skip without one."""

import pytest
import torch

from accumctx import check, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    token_loss,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(batches):
    return [[field.cuda() for field in batch] for batch in batches]


@pytest.mark.parametrize("scaled", [False, True])
def test_token_weights_with_clipping(scaled):
    batches, scaler = list(make_loader(21, 2)), torch.amp.GradScaler("cuda", enabled=scaled)
    model = make_model().cuda()
    train(wrap(on_gpu(batches), 4), model=model, tokens=True, clip=0.1, scaler=scaler)
    assert_same(model, big_batch(chunked(batches, 4), token_loss, clip=0.1))


def test_the_default_path_never_waits_for_the_gpu():
    batches = list(make_loader(21, 2))
    model, loader = make_model().cuda(), wrap(on_gpu(batches), 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(loader, model=model, clip=0.1)
        with pytest.raises(RuntimeError, match="synchroniz"):
            model[2].bias.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(model, big_batch(chunked(batches, 4), clip=0.1))


def test_check_finds_dropout_and_leaves_the_gpu_rng_alone():
    model = torch.nn.Sequential(torch.nn.Dropout(), make_model()).cuda()
    before = torch.cuda.get_rng_state()
    assert check(model, sample_loss, on_gpu(make_data(8)), 2).causes == ["randomness"]
    assert torch.equal(before, torch.cuda.get_rng_state())
