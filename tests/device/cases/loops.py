"""The ordinary loops give the big batch's run on the device."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accumctx import AccumulationWarning, accumulate, wrap
from tests.support.devices import assert_close, device, needs_float64, no_float64, to_device
from tests.support.launch import over
from tests.support.loaders import Unsized, planned
from tests.support.models import Gan, Recomputed, normed
from tests.support.oracle import (
    big_batch,
    chunked,
    decay,
    distance,
    make_batches,
    make_data,
    make_loader,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train,
    train_on,
)
from tests.support.ranks import windows_of

BATCHES = list(make_loader(13, 2))  # the last batch is short, and so is the last window of three
PRECISIONS = {"its own": nullcontext, "no float64": no_float64}


def make_scaler(**options):
    return torch.amp.GradScaler(device().type, 1024.0, **options)


@over(*itertools.product(["step", "carry"], ["list", "stream"]), ("drop", "list"))
def case_tails(tail, source):
    batches = to_device(BATCHES)
    loader = wrap(Unsized(batches) if source == "stream" else batches, 3, tail=tail)
    model = train(loader, 2, to_device(make_model()), schedule=decay)
    assert_close(model, big_batch(windows_of([BATCHES], 3, tail, 2), schedule=decay))


def case_a_stream_may_refill_one_buffer_on_the_device():
    batches, buffers = make_batches(5), to_device(make_batches(1)[0])
    # Through `.data` torch counts no write, as with a kernel of another library.
    stream = ([b.data.copy_(f) for b, f in zip(buffers, batch, strict=True)] for batch in batches)
    assert_close(train(wrap(stream, 3), 1, to_device(make_model())), big_batch(chunked(batches, 3)))


def case_a_stream_may_edit_slices_of_one_tensor_on_the_device():
    x, y, _ = to_device(make_data(8)[:])
    stream = ((x[n : n + 2].mul_(1), y[n : n + 2]) for n in range(0, 8, 2))
    model = train(wrap(stream, 4), 1, to_device(make_model()))
    assert_close(model, big_batch([make_batches(4)]))


# torch's scaler itself needs float64 on any device but MPS, so the stand-in cannot show both.
@over(*itertools.product(PRECISIONS, ["host", "device"], [False]), ("its own", "host", True))
def case_token_weights_clipping_and_logging(precision, counted_on, scaled):
    wanted = big_batch(chunked(BATCHES, 3), token_loss, clip=0.1, log=(log := []))
    with PRECISIONS[precision]():
        model, loader, seen = to_device(make_model()), wrap(make_loader(13, 2), 3), []
        optimizer, scaler = sgd(model), make_scaler(growth_interval=1) if scaled else None
        for on_host in loader:
            batch = to_device(on_host)
            mask = on_host[2] if counted_on == "host" else batch[2]
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(token_loss(model, batch), mask.sum())
                micro.step(optimizer, max_grad_norm=0.1)
            assert micro.window_loss.device == device()
            if micro.sync_gradients:
                seen.append((micro.window_loss, micro.grad_norm))
        assert_close(model, wanted)
        for found, logged in zip(seen, log, strict=True):
            assert_close(found, torch.tensor(logged, dtype=torch.float64))
    assert not scaled or scaler.get_scale() == 1024 * 2**3


@over(*itertools.product(["gated", "by hand"], ["default", "foreach", "fused"], PRECISIONS))
def case_other_ways_to_step(style, implementation, precision):
    with PRECISIONS[precision]():
        model, loader = to_device(make_model()), wrap(to_device(BATCHES), 3)
        options = {} if implementation == "default" else {implementation: True}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, **options)
        scheduler = decay(optimizer)
        if style == "gated":
            optimizer, scheduler = loader.gate(optimizer, scheduler)
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                if style == "gated" or micro.sync_gradients:
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        assert_close(model, big_batch(chunked(BATCHES, 3), schedule=decay))


@over(*PRECISIONS)
def case_a_window_sampler(precision):
    with PRECISIONS[precision]():
        model, loader = to_device(make_model()), wrap(planned(2))
        optimizer = sgd(model)
        for batch in loader:
            train_on(model, loader, to_device(batch), optimizer, tokens=True)
        assert_close(model, big_batch([[window] for window in planned(5)], token_loss))


@over(("scaler", "its own"), *itertools.product(["skip_nonfinite"], PRECISIONS))
def case_an_overflow_skips_its_window(guard, precision):
    batches, moved = make_batches(6), []
    with PRECISIONS[precision]():
        model, loader = to_device(make_model()), wrap(to_device(batches), 2)
        optimizer, scaler = sgd(model), make_scaler() if guard == "scaler" else None
        scheduler = decay(optimizer)
        for place, batch in enumerate(loader):
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(sample_loss(model, batch) * (torch.inf if place == 2 else 1))
                moved.append(micro.step(optimizer, scheduler, skip_nonfinite=scaler is None))
        assert moved == [False, True, False, False, False, True], moved
        assert scaler is None or scaler.get_scale() == 512
        assert_close(model, big_batch([batches[:2], batches[4:]], schedule=decay))


@over("gated", "by hand")
def case_a_scaler_with_other_ways_to_step(style):
    model, loader = to_device(make_model()), wrap(to_device(BATCHES), 3)
    optimizer, scaler = sgd(model), make_scaler(growth_interval=1)
    gated = loader.gate(optimizer) if style == "gated" else None
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch))
            if gated:
                gated.step()
            elif micro.sync_gradients:
                scaler.step(optimizer)
                scaler.update()
    assert scaler.get_scale() == 1024 * 2**3
    assert_close(model, big_batch(chunked(BATCHES, 3)))


@over(
    *itertools.product(
        [torch.float32, torch.bfloat16, torch.float16], ["micro.step", "gated", "by hand"]
    )
)
def case_each_loop_in_each_precision(dtype, style):
    """fp16 has a scaler. The update is compared, as its rounding would hide in the weights."""
    start, wanted = make_model(), big_batch(chunked(BATCHES, 3), token_loss)
    model, loader = to_device(make_model().float()), wrap(BATCHES, 3)
    optimizer, scaler = sgd(model), make_scaler(enabled=dtype is torch.float16)
    gated = loader.gate(optimizer) if style == "gated" else None
    for x, y, mask in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            with torch.autocast(device().type, dtype) if dtype.itemsize == 2 else nullcontext():
                batch = to_device([x.float(), y.float(), mask])
                assert model(batch[0]).dtype is dtype
                loss = token_loss(model, batch)
            micro.backward(loss)
            if style == "micro.step":
                micro.step(optimizer)
            elif gated:
                gated.step(), gated.zero_grad()
            elif micro.sync_gradients:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    def update_of(trained):
        pairs = zip(trained.parameters(), start.parameters(), strict=True)
        return [after.cpu() - before for after, before in pairs]

    # The weights are in fp32, and several times as large as their update.
    tolerance = 1e-5 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
    assert distance(update_of(model), update_of(wanted)) < tolerance


@over(torch.bfloat16, torch.float16)
def case_fp32_sums_do_not_stall(dtype):
    """A sum of 300 equal terms in either type misses 1."""
    weight = nn.Parameter(torch.zeros(3, dtype=dtype, device=device()))
    loader = wrap(range(300), 300)
    with no_float64():
        for _ in loader:
            with accumulate([weight], loader, sum_dtype=torch.float32) as micro:
                micro.backward(weight.sum())
    assert (weight.grad.dtype, weight.grad.tolist()) == (dtype, [1, 1, 1]), weight.grad


def case_a_batch_of_weight_zero_leaves_no_trace():
    """Not in the gradient, and not in BatchNorm's statistics."""
    good, bad = make_batches(2)
    bad[0].fill_(torch.nan)
    bad[2].fill_(False)
    with pytest.warns(AccumulationWarning, match="BatchNorm"):
        model = train(wrap(to_device([good, bad]), 2), model=to_device(normed()), tokens=True)
    wanted = big_batch([[good]], token_loss, normed())
    assert_close(model, wanted)
    assert_close(model.buffers(), list(wanted.buffers()))


def case_a_reentrant_checkpoint():
    """Its inner backward starts on the device's thread."""
    model = train(wrap(to_device(BATCHES), 3), model=to_device(Recomputed(*make_model())))
    assert_close(model, big_batch(chunked(BATCHES, 3)))


@over(False, True)
def case_two_models(scaled):
    gan = Gan()
    gan.g, gan.d = to_device(gan.g), to_device(gan.d)
    gan.g_optimizer, gan.d_optimizer = sgd(gan.g), sgd(gan.d)
    scaler = make_scaler(growth_interval=1) if scaled else None
    gan.accumulated(wrap(to_device(BATCHES), 3), scaler=scaler)
    assert_close(gan.weights(), Gan().plain(chunked(BATCHES, 3)).weights())


class HalfOnTheHost(nn.Sequential):
    """The shared model, with its first layer left behind as a large embedding table might be."""

    def forward(self, x):
        return self[2](self[1](self[0](x.cpu())).to(device()))


def case_a_model_on_two_devices():
    needs_float64()
    model = HalfOnTheHost(*make_model())
    model[2].to(device())
    train(wrap(to_device(BATCHES), 3), model=model, tokens=True, clip=0.1)
    assert_close(model, big_batch(chunked(BATCHES, 3), token_loss, clip=0.1))
