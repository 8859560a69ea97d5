"""The hooks through which loaders hear of steps."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from accumctx import wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    make_batches,
    make_model,
    sgd,
    train,
)
from tests.support.project import ROOT

BATCHES = make_batches(12)


def hooks():
    return len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)


@pytest.mark.slow
def test_hooks_go_with_the_last_loader_but_never_during_a_step():
    script = """if True:
        import torch
        from tests.core.test_step_hooks import BATCHES, hooks, make_model, sgd, train, wrap
        loaders, optimizer = [wrap(BATCHES[:1]), wrap(BATCHES[:1])], sgd(make_model())
        list(map(train, loaders))
        optimizer.register_step_pre_hook(lambda *_: loaders.clear())
        counts = [hooks()]
        optimizer.step()
        counts.append(hooks())
        train(wrap(BATCHES[:1]))
        print(*counts, hooks())
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.strip() == "(1, 1) (1, 1) (0, 0)"


def test_loaders_in_other_threads_change_no_hooks():
    train(first := wrap(BATCHES[:1]))
    tables = dict(_global_optimizer_pre_hooks), dict(_global_optimizer_post_hooks)
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(train_one, [make_model() for _ in range(24)]))
    assert (_global_optimizer_pre_hooks, _global_optimizer_post_hooks) == tables
    assert first.state.global_step == 1
    assert_same(models[-1], big_batch(chunked(BATCHES, 2)))


def train_one(model):
    return train(wrap(BATCHES, 2), model=model)


def test_a_step_asks_nothing_of_loaders_that_have_finished():
    loaders, asked = [wrap(BATCHES[:2], 2) for _ in range(3)], []
    for loader in loaders:
        train(loader)
        loader._run.before_any_step = lambda *_: asked.append(True)
    sgd(make_model()).step()
    assert not asked
    train(loaders[0])
    assert asked
