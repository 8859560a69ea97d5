"""Several models or optimizers on one loader, as in a GAN."""

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, AccumulationWarning, accumulate, wrap
from tests.support.models import Gan
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    make_batches,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)


def test_two_models_with_a_block_each():
    batches = make_batches(7)
    loader, models = wrap(batches, 3), (make_model(), make_model(1))
    optimizers = [sgd(model) for model in models]
    for batch in loader:
        train_on(models[0], loader, batch, optimizers[0])
        train_on(models[1], loader, batch, optimizers[1], tokens=True)
    assert_same(models[0], big_batch(chunked(batches, 3)))
    assert_same(models[1], big_batch(chunked(batches, 3), token_loss, make_model(1)))
    assert loader.state.global_step == 3


def test_one_optimizer_over_two_blocks():
    batches = make_batches(4)
    loader, both = wrap(batches, 2), nn.ModuleList([make_model(), make_model(1)])
    wanted = big_batch(
        chunked(batches, 2), lambda m, b: sample_loss(m[0], b) + token_loss(m[1], b), both, clip=0.1
    )
    optimizer = sgd(both)
    for batch in loader:
        with accumulate(both[0], loader) as first, accumulate(both[1], loader) as second:
            first.backward(sample_loss(both[0], batch))
            if first.sync_gradients:
                with pytest.raises(AccumulationError, match="Step after every model's"):
                    first.step(optimizer)
            second.backward(token_loss(both[1], batch), batch[2].sum())
            first.step(optimizer, max_grad_norm=0.1)
    assert_same(both, wanted)


def test_several_optimizers_are_clipped_together():
    batches = make_batches(4)
    model, loader = make_model(), wrap(batches, 2)
    optimizers = [sgd(model[0]), sgd(model[2])]
    schedulers = tuple(map(decay, optimizers))
    for batch in loader:
        train_on(model, loader, batch, optimizers, schedulers, clip=0.01)
    assert_same(model, big_batch(chunked(batches, 2), clip=0.01, schedule=decay))


def test_gan_with_one_shared_scaler():
    batches = list(make_loader(11, 2))
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
    gan = Gan().accumulated(wrap(batches, 2), scaler=scaler)
    assert_same(gan.weights(), Gan().plain(chunked(batches, 2)).weights())
    assert scaler.get_scale() == 4 * 2**3


@pytest.mark.parametrize("steps", [1, 2])
def test_gan_without_inputs_raises_before_a_wrong_update(steps):
    gan = Gan()
    with pytest.raises(AccumulationError, match=r"inputs=that_model.parameters\(\)"):
        gan.accumulated(wrap(make_batches(4), steps), isolate=False)
    assert_same(gan.weights(), Gan().weights())


def test_the_classic_unsplit_gan_is_right_and_quiet():
    batches = make_batches(4)
    gan = Gan().accumulated(wrap(batches), isolate=False, alternate=True)
    assert_same(gan.weights(), Gan().plain(chunked(batches, 1), alternate=True).weights())


def test_an_alternating_gan_in_a_split_window_warns_once():
    with pytest.warns(AccumulationWarning, match="after both micro.backward") as caught:
        Gan().accumulated(wrap(make_batches(8), 2), alternate=True)
    assert len(caught) == 1


def test_using_a_stepped_model_without_its_graph_warns_too():
    gan, loader = Gan(), wrap(make_batches(2), 2)
    with pytest.warns(AccumulationWarning, match="after both micro.backward"):
        for batch in loader:
            with accumulate(gan.g, loader) as g:
                g.backward(gan.g_loss(batch), inputs=gan.g.parameters())
                g.step(gan.g_optimizer)
            with accumulate(gan.d, loader) as d:
                d.backward(gan.d_loss(batch))
