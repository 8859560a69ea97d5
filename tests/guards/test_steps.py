"""Who steps, on what and when: torch's hooks tell, and the guards act on it."""

import gc
import itertools
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    joined,
    make_batches,
    make_model,
    sample_loss,
    sgd,
    train,
    train_on,
)

BATCHES = make_batches(12)


def by_hand(model, step, steps=2, batches=BATCHES, scale=lambda loss: loss, **options):
    """A loop that calls `step(micro)` after each closing block."""
    loader = wrap(batches, steps)
    for batch in loader:
        with accumulate(model, loader, **options) as micro:
            micro.backward(scale(sample_loss(model, batch)))
        if micro.sync_gradients:
            step(micro)
    return model


class Wrapper:
    """It acts as an optimizer, and is none."""

    def __init__(self, inner):
        self.param_groups, self.step = inner.param_groups, inner.step
        self.zero_grad = inner.zero_grad


# Scalers


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("how", ["plain", "clipped", "fused", "gated"])
def test_a_step_on_scaled_gradients_raises_before_it_moves(how, given):
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=how == "fused")

    def step(micro):
        if how == "clipped":
            nn.utils.clip_grad_value_(model.parameters(), 100)
        micro.step(optimizer) if how == "gated" and not given else optimizer.step()

    options = {"scaler": scaler} if given else {"scale": scaler.scale}
    with pytest.raises(AccumulationError, match="65536 times too large.*scaler="):
        by_hand(model, step, **options)
    assert_same(model, make_model())


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("how", ["scaler.step", "fused", "wrapper", "divided", "unscale_"])
def test_every_way_of_unscaling_by_hand_is_quiet(how, given):
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5, fused=how == "fused")

    def step(micro):
        if how == "divided":
            for param in model.parameters():
                param.grad.data.div_(scaler.get_scale())
            return optimizer.step()
        if how == "unscale_":
            scaler.unscale_(optimizer)
            optimizer.step() if given else micro.step(optimizer)
        else:
            scaler.step(Wrapper(optimizer) if how == "wrapper" else optimizer)
        scaler.update()

    by_hand(model, step, **({"scaler": scaler} if given else {"scale": scaler.scale}))
    assert_same(model, big_batch(chunked(BATCHES, 2)))


def test_one_model_may_be_unscaled_by_hand_before_anothers_closing_backward():
    models, loader = (make_model(), make_model()), wrap(BATCHES, 2)
    optimizers, scaler = list(map(sgd, models)), torch.amp.GradScaler("cpu")
    for batch in loader:
        for model, optimizer in zip(models, optimizers, strict=True):
            with accumulate(model, loader, scaler=scaler) as micro:
                micro.backward(sample_loss(model, batch))
            if micro.sync_gradients:
                scaler.unscale_(optimizer)
        micro.step(optimizers)
    assert_same(models[0], big_batch(chunked(BATCHES, 2)))


# Steps at the wrong time, or none


@pytest.mark.parametrize("steps", [1, 2])
def test_a_step_inside_the_backward_needs_windows_of_one_batch(steps):
    model = make_model()
    optimizers = {param: sgd([param]) for param in model.parameters()}
    for param in optimizers:
        param.register_post_accumulate_grad_hook(
            lambda param: (optimizers[param].step(), optimizers[param].zero_grad())[0]
        )
    with nullcontext() if steps == 1 else pytest.raises(AccumulationError, match="in mid-window"):
        by_hand(model, lambda micro: None, steps)
    assert_same(model, big_batch(chunked(BATCHES, 1) if steps == 1 else []))


@pytest.mark.parametrize("fused", [False, True])
def test_an_unseen_optimizer_on_part_of_the_model_raises_in_any_window(fused):
    model, loader = make_model(), wrap(BATCHES, 2)
    stray, optimizer = torch.optim.SGD(model[0].parameters(), 0.1, fused=fused), sgd(model)
    with pytest.raises(AccumulationError, match="in mid-window"):
        for place, batch in enumerate(loader):
            train_on(model, loader, batch, optimizer)
            if place == 8:
                stray.step()
    assert_same(model, big_batch(chunked(BATCHES[:8], 2)))


def test_a_last_step_on_what_a_loop_left_over_raises():
    model = make_model()
    loader = wrap(BATCHES[:1], 2, tail="carry")
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
    with pytest.raises(AccumulationError, match="in mid-window"):
        sgd(model).step()
    assert_same(model, make_model())


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_that_fires_no_hook_is_counted_and_its_zero_grad_is_seen(through_data):
    @torch.no_grad()
    def update():
        for param in model.parameters():
            (param.data if through_data else param).sub_(0.1 * param.grad)
        model.zero_grad()

    model, loader = make_model(), wrap(BATCHES, 2)
    with pytest.raises(AccumulationError, match="cleared or replaced in mid-window"):
        for place, batch in enumerate(loader, 1):
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                if micro.sync_gradients or place == 7:
                    update()
                assert loader.state_dict()["global_step"] == place // 2
    assert place == 8


@pytest.mark.parametrize("overflows", [False, True])
def test_an_optimizer_that_counts_batches_itself_raises_unless_its_scaler_skipped(overflows):
    class Counting(Wrapper):
        def __init__(self, inner):
            super().__init__(inner)
            turns = itertools.cycle([inner.step, lambda: None])
            self.step = lambda: next(turns)()

    batches = [BATCHES[0], [BATCHES[1][0] * (torch.inf if overflows else 1), *BATCHES[1][1:]]]
    model, loader = make_model(), wrap(batches)
    optimizer = Counting(sgd(model))
    told = pytest.raises(AccumulationError, match=r"remove accelerator.accumulate\(\)")
    with nullcontext() if overflows else told:
        for batch in loader:
            train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch([BATCHES[:1]]))


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize(
    ("stepped", "updates_before_error"),
    [(range(2, 13, 2), 3), (range(3, 13, 3), 3), ({*range(13)} - {2, 4, 9}, None), ((), None)],
    ids=["every second", "every third", "rare spikes", "never"],
)
def test_windows_that_keep_going_unstepped_raise_unless_zeroed(
    stepped, updates_before_error, ours, zeroes
):
    model, numbers = make_model(), itertools.count(1)
    optimizer, updates = sgd(model), None if zeroes else updates_before_error

    def step(micro):
        if (number := next(numbers)) in stepped:
            micro.step(optimizer) if ours else optimizer.step()
        elif zeroes:
            optimizer.zero_grad()
        if number > 3:
            model[2].bias.detach().clamp_(-9, 9)  # which is no step

    with pytest.raises(AccumulationError, match="thrown away") if updates else nullcontext():
        by_hand(model, step, 1)
    assert_same(model, big_batch([[b] for n, b in enumerate(BATCHES, 1) if n in stepped][:updates]))


@pytest.mark.parametrize("style", ["micro", "gated", "by hand"])
@pytest.mark.parametrize("afterwards", ["nothing", "step", "zero_grad"])
def test_a_short_last_window_must_be_stepped_or_zeroed(afterwards, style):
    model, loader = make_model(), wrap(BATCHES[:5], 2)
    optimizer = loader.gate(sgd(model)) if style == "gated" else sgd(model)
    told = pytest.raises(AccumulationError, match="short last window.*own count")
    with told if afterwards == "nothing" else nullcontext():
        for _ in range(2):
            for number, batch in enumerate(loader, 1):
                with accumulate(model, loader) as micro:
                    micro.backward(sample_loss(model, batch))
                if number % 2 == 0:
                    micro.step(optimizer) if style == "micro" else optimizer.step()
            if afterwards != "nothing":
                getattr(optimizer, afterwards)()
    windows = chunked(BATCHES[: 5 if afterwards == "step" else 4], 2)
    assert_same(model, big_batch(windows * (1 if afterwards == "nothing" else 2)))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_step_before_the_backward_raises(steps, gated):
    model, loader = make_model(), wrap(BATCHES, steps)
    optimizer = loader.gate(sgd(model)) if gated else sgd(model)
    with pytest.raises(AccumulationError, match=r"Call micro.backward\(loss\) first"):
        for batch in loader:
            with accumulate(model, loader) as micro:
                optimizer.step() if gated else micro.step(optimizer)
                micro.backward(sample_loss(model, batch))
    assert loader.state.global_step == 1


def test_a_gated_step_that_comes_before_the_block_raises():
    model, loader = make_model(), wrap(BATCHES, 3)
    optimizer = loader.gate(sgd(model))
    with pytest.raises(AccumulationError, match="current batch"):
        for batch in loader:
            optimizer.step()
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
    assert loader.state.global_step == 1


def test_a_scaler_that_skips_every_other_step_misses_none():
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    optimizer, factors = sgd(model), itertools.cycle([1, torch.inf])

    def step(micro):
        scaler.step(optimizer)
        scaler.update()

    by_hand(model, step, 1, scale=lambda loss: loss * next(factors), scaler=scaler)
    assert_same(model, big_batch(chunked(BATCHES[::2], 1)))


@pytest.mark.parametrize("gates_itself", [False, True])
def test_an_optimizer_of_the_loops_own_is_judged_by_the_weights(gates_itself):
    class Own(torch.optim.Optimizer):
        def step(self):
            if loader.state.sync_gradients or not gates_itself:
                for param in model.parameters():
                    param.data -= 0.1 * param.grad

    model, loader = make_model(), wrap(BATCHES, 2)
    optimizer = Own(model.parameters(), {})
    with nullcontext() if gates_itself else pytest.raises(AccumulationError, match="mid-window"):
        for place, batch in enumerate(loader):
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
            if place > 3 or micro.sync_gradients:
                optimizer.step()
    assert loader.state.global_step == (6 if gates_itself else 2)


def test_a_probe_inside_the_model_may_be_trained_on_every_batch():
    both, loader = nn.ModuleList([make_model(), make_model(1)]), wrap(BATCHES, 3)
    optimizer, own = sgd(both[0]), sgd(both[1])
    for batch in loader:
        with accumulate(both, loader) as micro:
            micro.backward(sample_loss(both[0], batch))
            micro.step(optimizer)
        sample_loss(both[1], batch).backward()
        own.step(), own.zero_grad()
    assert_same(both[0], big_batch(chunked(BATCHES, 3)))
    assert_same(both[1], big_batch(chunked(BATCHES, 1), model=make_model(1)))


def test_a_plain_loop_may_follow_one_that_stepped_a_scaler_by_hand():
    def step(micro):
        scaler.step(optimizer), scaler.update()
        kept.append(micro)

    model, scaler, kept = make_model(), torch.amp.GradScaler("cpu"), []
    optimizer = sgd(model)
    by_hand(model, step, batches=BATCHES[:4], scaler=scaler)
    optimizer.zero_grad()
    (sample_loss(model, BATCHES[4]) * 10).backward()
    optimizer.step()
    assert kept[-1].window_weight == 4


def test_a_window_that_a_scaler_skipped_by_hand_is_not_replayed():
    model, loader, scaler = make_model(), wrap(BATCHES[:3]), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    for number, batch in enumerate(loader, 1):
        with accumulate(model, loader, scaler=scaler) as micro:
            micro.backward(sample_loss(model, batch) * (torch.inf if number == 2 else 1))
        scaler.step(optimizer), scaler.update()
        assert loader.state_dict()["global_step"] == number


def test_a_tensor_that_only_the_loop_reads_keeps_its_gradient_beside_micro_step():
    model, loader = make_model(), wrap(BATCHES, 2)
    optimizer, mask = sgd(model), torch.zeros((), dtype=torch.float64, requires_grad=True)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch) + 3 * mask)
        if micro.sync_gradients:
            optimizer.step(), optimizer.zero_grad()
        else:
            micro.step(optimizer)
    assert mask.grad == 3 * 6


# Other kinds of optimizer and scheduler


def test_something_that_only_acts_as_an_optimizer_is_taken():
    model, loader = make_model(), wrap(BATCHES, 3)
    plain = Wrapper(sgd(model))
    gated = loader.gate(plain)
    for batch in loader:
        train_on(model, loader, batch, gated if loader.state.global_step % 2 else plain)
    assert_same(model, big_batch(chunked(BATCHES, 3)))


def test_a_scheduler_that_needs_an_argument_is_refused_before_anything_moves():
    class ByEpoch:
        def step(self, epoch, metric=None): ...

    model = make_model()
    with pytest.raises(TypeError, match=r"step_update\(train.state.global_step\)"):
        train(wrap(BATCHES), model=model, schedule=lambda optimizer: ByEpoch())
    assert_same(model, make_model())


def test_lbfgs_is_refused_and_the_way_that_is_named_works():
    def fit(model, optimizer, backward, batch):
        def closure():
            optimizer.zero_grad()
            backward(loss := sample_loss(model, batch))
            return loss.detach()

        optimizer.step(closure)

    models, loader = (make_model(), make_model()), wrap(BATCHES[:3])
    ours, plain = (torch.optim.LBFGS(model.parameters(), max_iter=3) for model in models)
    for batch in loader:
        fit(models[1], plain, torch.Tensor.backward, batch)
        with accumulate(models[0], loader) as micro:
            fit(models[0], ours, micro.backward, batch)
    assert_same(*models)
    with pytest.raises(TypeError, match=r"optimizer.step\(closure\) yourself"):
        micro.step(ours)


# What is trained


def test_a_model_that_one_optimizer_still_trains_may_not_be_left_out_later():
    both, loader = nn.Sequential(nn.Linear(3, 3).double(), make_model()), wrap(BATCHES, 2)
    optimizer = sgd(both)
    with pytest.raises(AccumulationError, match="that `model` does not hold"):
        for batch in loader:
            first_phase = loader.state.global_step < 2
            with accumulate(both[0] if first_phase else both[1], loader) as micro:
                micro.backward(
                    both[0](batch[0]).mean() if first_phase else sample_loss(both, batch)
                )
                micro.step(optimizer)
    assert loader.state.global_step == 3


@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
def test_an_input_whose_gradient_the_loop_uses_and_zeroes_is_no_parameter(kind):
    def ascend(model, batch, backward):
        nudges.append(weakref.ref(nudge := kind(torch.zeros_like(batch[0]))))
        for _ in range(3):
            backward(sample_loss(model, (batch[0] + nudge, batch[1])) / 3)
            nudge.data += 0.1 * nudge.grad.sign()
            nudge.grad.zero_()

    model, wanted, loader, nudges = make_model(), make_model(), wrap(BATCHES, 3), []
    optimizer, plain = sgd(model), sgd(wanted)
    for window in chunked(BATCHES, 3):
        ascend(wanted, joined(window), torch.Tensor.backward)
        plain.step(), plain.zero_grad()
    for batch in loader:
        with accumulate(model, loader) as micro:
            ascend(model, batch, micro.backward)
        if micro.sync_gradients:
            optimizer.step()
    assert_same(model, wanted)
    assert sum(ref() is not None for ref in nudges) <= 3  # those of the last window


@pytest.mark.parametrize("tail", ["step", "carry"])
def test_a_gated_zero_grad_discards_a_window_left_by_break_but_none_that_is_carried(tail):
    model, loader = make_model(), wrap(BATCHES[:3], 2, tail=tail)
    optimizer = loader.gate(sgd(model))
    for count in (1, 3, 3):
        for batch in itertools.islice(loader, count):
            train_on(model, loader, batch, optimizer)
        optimizer.zero_grad()
    windows = chunked(BATCHES[:3] * 2, 2) if tail == "carry" else chunked(BATCHES[:3], 2) * 2
    assert_same(model, big_batch(windows))


# What a checkpoint counts


@pytest.mark.parametrize("after_block", [False, True])
@pytest.mark.parametrize(("moment", "updates"), [("pre", 2), ("post", 3)])
def test_a_step_that_is_interrupted_counts_only_if_the_weights_moved(moment, updates, after_block):
    def interrupt(*_):
        if loader.state.global_step == 3:
            raise KeyboardInterrupt

    model, loader = make_model(), wrap(BATCHES, 2)
    optimizer = sgd(model)
    getattr(optimizer, f"register_step_{moment}_hook")(interrupt)
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            with accumulate(model, loader) as micro:
                micro.backward(sample_loss(model, batch))
                after_block or micro.step(optimizer)
            micro.step(optimizer)
    assert (loader.state_dict()["global_step"], micro.updated) == (updates, updates == 3)
    assert_same(model, big_batch(chunked(BATCHES, 2)[:updates]))


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_a_fused_step_by_hand_is_counted_when_it_is_made(rate):
    model, loader, saved = make_model(), wrap(BATCHES[:3]), []
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch))
        saved.append(loader.state_dict()["global_step"])
        optimizer.step()
        saved.append(loader.state_dict()["global_step"])
    assert saved[1:] == [1, 1, 2, 2, 3]


@pytest.mark.slow
def test_a_compiled_step_makes_no_more_graphs_than_in_a_plain_loop():
    def compiled_step(model, graphs):
        torch.compiler.reset()
        optimizer = sgd(model)
        return torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(1) or graph)

    gc.collect()
    model, wanted, ours, plain = make_model(), make_model(), [], []
    step = compiled_step(wanted, plain)
    for window in chunked(BATCHES, 2):
        sample_loss(wanted, joined(window)).backward()
        step(), wanted.zero_grad()
    step = compiled_step(model, ours)
    assert_same(by_hand(model, lambda micro: step()), wanted)
    assert ours == plain


def test_models_that_are_given_up_in_mid_window_do_not_pile_up():
    loader, alive = wrap(BATCHES, 4), []
    for _ in range(5):
        alive.append(weakref.ref(model := make_model()))
        for batch in itertools.islice(loader, 6):
            train_on(model, loader, batch, sgd(model))
    assert [ref() is not None for ref in alive] == [False] * 3 + [True] * 2
