"""A stray backward, zero_grad, clip or step raises, with the remedy."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accumctx import AccumulationError, accumulate, wrap
from tests.support.meddling import (
    BATCHES,
    FAULTS,
    STYLES,
    WINDOW,
    bare_backward,
    batches_for,
    loop,
)
from tests.support.models import deep
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_model,
    sample_loss,
    sgd,
    token_loss,
    train_on,
)
from tests.support.tables import by_name


class Counted:
    """A fault that counts its calls, which tells an error in its window from one in the next."""

    def __init__(self, meddle):
        self.meddle, self.calls = meddle, 0

    def __call__(self, *arguments):
        self.calls += 1
        self.meddle(*arguments)


def before(window, steps=4):
    """`deep()` as the windows before `window` leave it."""
    return big_batch(chunked(batches_for(window, steps), steps)[: window - 1], token_loss, deep())


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("where", ["before", "first", "between", "after"])
@by_name("only", {"always": None, "once": 2})
@pytest.mark.parametrize("fault", FAULTS)
def test_meddling_in_mid_window_raises_before_the_update(fault, only, where, style):
    model, meddle, remedy = deep(), Counted(FAULTS[fault][0]), FAULTS[fault][1]
    with pytest.raises(AccumulationError, match=remedy):
        loop(meddle, where, model=model, style=style, window=WINDOW, only=only)
    assert meddle.calls < 4  # so the error came in this window
    before_any_micro_step = (style, where, only, WINDOW) == ("micro", "between", None, 1)
    unseen_optimizer = style == "by hand" or before_any_micro_step
    if fault != "step" or not unseen_optimizer:
        assert_same(model, before(WINDOW))


@pytest.mark.parametrize("style", ["micro", "by hand"])
def test_a_fused_step_in_mid_window_raises(style):
    model, step = deep(), Counted(FAULTS["step"][0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
    with pytest.raises(AccumulationError, match=FAULTS["step"][1]):
        loop(step, "after", model=model, optimizer=optimizer, style=style, window=WINDOW)
    assert step.calls == 1


@pytest.mark.parametrize(("set_to_none", "only"), [(True, None), (False, None), (True, 2)])
@pytest.mark.parametrize("layer", range(12))
def test_any_one_layer_of_a_large_model_is_watched(layer, set_to_none, only):
    @Counted
    def zero(model, optimizer, batch):
        model[layer].zero_grad(set_to_none)

    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(11)), nn.Linear(3, 1)).double()
    model[0].bias.requires_grad_(False)
    with pytest.raises(AccumulationError, match=r"Remove the zero_grad\(\)"):
        loop(zero, "first", model=model, window=WINDOW, only=only)
    assert zero.calls <= 2


IN_PLACE_EDITS = {
    "zero_grad": (lambda m, o, b: m[2].zero_grad(False), r"2.weight was zeroed"),
    "backward": (lambda m, o, b: m[2](b[0]).sum().backward(), FAULTS["bare backward"][1]),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("only", [0, 2, None])
@pytest.mark.parametrize("window", [1, WINDOW])
@by_name(("edit", "remedy"), IN_PLACE_EDITS)
def test_an_in_place_edit_of_any_gradient_raises(edit, remedy, window, only, style):
    model = deep()
    with pytest.raises(AccumulationError, match=remedy):
        loop(edit, "after", model=model, style=style, window=window, only=only)
    assert_same(model, before(window))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    ("fault", "where", "edge"),
    [
        ("bare backward", "between", "last"),
        ("bare backward", "before", "next"),
        ("zero_grad", "between", "last"),
    ],
)
def test_meddling_at_the_edge_of_a_window_raises(fault, where, edge, steps):
    model, (meddle, remedy) = deep(), FAULTS[fault]
    only = steps if edge == "next" else steps - 1
    with pytest.raises(AccumulationError, match=remedy):
        loop(meddle, where, steps=steps, model=model, window=WINDOW, only=only)
    assert_same(model, before(WINDOW + (edge == "next"), steps))


@pytest.mark.parametrize("steps", [1, 4])
def test_loss_backward_in_place_of_micro_backward_raises(steps):
    model, loader = make_model(), wrap(BATCHES, steps)
    with pytest.raises(AccumulationError, match=FAULTS["bare backward"][1]):
        for batch in loader:
            with accumulate(model, loader) as micro:
                sample_loss(model, batch).backward()
                micro.step(sgd(model))
    assert_same(model, make_model())


def test_a_caught_error_voids_its_window_and_training_goes_on():
    model, loader = make_model(), wrap(BATCHES, 4)
    optimizer, raised = sgd(model), 0
    for place, batch in enumerate(loader):
        if place == 2:
            bare_backward(model, optimizer, batch)
        try:
            train_on(model, loader, batch, optimizer)
        except AccumulationError:
            raised += 1
    assert raised == 1
    assert_same(model, big_batch([BATCHES[4:]]))


def test_a_one_off_backward_into_any_layer_is_seen():
    for layer in range(6):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)), nn.Linear(3, 1)).double()
        with pytest.raises(AccumulationError, match=FAULTS["bare backward"][1]):
            loop(lambda m, o, b, n=layer: m[n](b[0]).sum().backward(), "after", model=model, only=1)


@pytest.mark.parametrize("window", [1, WINDOW])
def test_zeroing_in_place_just_before_the_step_raises(window):
    with pytest.raises(AccumulationError, match="the update would be lost"):
        loop(FAULTS["in-place zero_grad"][0], "between", model=deep(), window=window, only=3)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_hand_stepped_embedding(wrong):
    model, loader = (
        nn.Embedding(99, 9, max_norm=None if wrong else 0.5),
        wrap(torch.arange(90, 98), 4),
    )
    optimizer = sgd(model)
    with pytest.raises(AccumulationError, match="ran in mid-window") if wrong else nullcontext():
        for token in loader:
            with accumulate(model, loader) as micro:
                micro.backward(model(token).mean())
                if micro.sync_gradients or wrong:
                    optimizer.step()
    assert loader.state.global_step == (0 if wrong else 2)


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("layer", [0, 2, 5])
def test_raw_steps_on_any_part_of_the_model_raise(layer, steps):
    model, step = deep(), Counted(FAULTS["step"][0])
    options = {"steps": steps, "style": "by hand", "window": WINDOW}
    with pytest.raises(AccumulationError, match="ran in mid-window"):
        loop(step, "after", model=model, optimizer=sgd(model[layer]), **options)
    assert step.calls == 1


@pytest.mark.parametrize("victim", [0, 1])
def test_a_backward_between_windows_raises_beside_a_second_model(victim):
    models, loader = (make_model(), make_model(1)), wrap(BATCHES, 4)
    with pytest.raises(AccumulationError, match=FAULTS["bare backward"][1]):
        for place, batch in enumerate(loader):
            if place == 4:
                bare_backward(models[victim], None, batch)
            for model in models:
                train_on(model, loader, batch, sgd(model))
