"""Memory, lifetimes and reads from the device."""

import gc
import multiprocessing
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

from accumctx import accumulate, wrap
from tests.support.oracle import decay, make_batches, make_loader, make_model, sgd, train, train_on


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live_at_the_end_of_a_window(steps):
    model, loader = make_model(), wrap(make_batches(1) * steps, steps)
    optimizer = sgd(model)
    tracemalloc.start()
    for batch in loader:
        train_on(model, loader, batch, optimizer, tokens=True)
        if loader.state.micro_step == steps - 2:
            tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
            gc.collect()  # it empties the interpreter's free lists
            python_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return tensors, python_bytes


def test_memory_does_not_grow_with_steps(no_collector):
    live_at_the_end_of_a_window(4)
    few, many = live_at_the_end_of_a_window(64), live_at_the_end_of_a_window(1064)
    assert many[0] == few[0]
    assert many[1] - few[1] < 1000 * 8  # less than a pointer for each extra micro-batch


def test_no_graph_or_gradient_outlives_its_use(no_collector):
    model, loader = make_model(), wrap(make_batches(4), 2)
    optimizer, kept = sgd(model), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            x = batch[0].clone()
            saved_by_graph = weakref.ref(x)
            micro.backward(model(x).mean(), retain_graph=True)
            grad = weakref.ref(model[0].weight.grad)
            micro.step(optimizer)
        del x
        kept.append(micro)
        assert saved_by_graph() is None
        assert (grad() is None) == micro.sync_gradients


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_that_is_kept_keeps_the_loader_or_its_workers_alive(no_collector, persistent):
    inner = make_loader(20, 2, num_workers=1, persistent_workers=persistent)
    model, loader = make_model(), wrap(inner, 4)
    optimizer, state, alive = loader.gate(sgd(model)), loader.state, weakref.ref(inner)
    for batch in loader:
        micro = train_on(model, loader, batch, optimizer)
        assert multiprocessing.active_children()
        break
    assert bool(multiprocessing.active_children()) == persistent
    del loader, inner
    assert alive() is None and not multiprocessing.active_children()
    assert (micro.window_weight, state.global_step) == (2, 0)


def test_a_finished_run_lets_go_of_the_model(no_collector):
    model, loader = make_model(), wrap(make_batches(4), 2)
    optimizer, alive = sgd(model), weakref.ref(model)
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    del loader, model
    assert alive() is None


@pytest.mark.parametrize("rewind", [False, True])
def test_replaced_models_do_not_pile_up(no_collector, rewind):
    loader, alive = wrap(make_batches(4), 2), []
    start = loader.state_dict()
    for _ in range(3):
        if rewind:
            loader.load_state_dict(start)
        alive.append(weakref.ref(train(loader)))
    assert [ref() is not None for ref in alive] == [False, False, True]


def run_on_meta(step, weight=None, **options):
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1)).to("meta")
    loader = wrap([torch.empty(size, 3, device="meta") for size in (2, 5, 1, 4, 3)], 3)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler, gated = decay(optimizer), loader.gate(optimizer)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(model(batch).square().mean(), weight)
            if step == "micro":
                micro.step(optimizer, scheduler, max_grad_norm=1.0, **options)
            elif step == "gated" or micro.sync_gradients:
                (gated if step == "gated" else optimizer).step()
        assert micro.window_loss.is_meta
    return loader.state.global_step


@pytest.mark.parametrize("step", ["micro", "gated", "by hand"])
@pytest.mark.parametrize("weight", [None, torch.tensor(7)])
def test_the_default_path_reads_nothing_back_from_the_device(step, weight):
    assert run_on_meta(step, weight) == 2


@pytest.mark.parametrize(
    "options", [{"skip_nonfinite": True}, {"weight": torch.ones((), device="meta")}]
)
def test_positive_control_a_read_from_a_meta_tensor_raises(options):
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        run_on_meta("micro", **options)
