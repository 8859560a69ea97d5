"""Random real loops against an independent model of the contract, written in plain PyTorch.

A loop has one or two `Feed`s (wrapped loaders), and each of those trains one or two `Trainee`s
(optimizers). Set STATE_MACHINE_CASES to the number of loops for each layout for a longer run.
"""

import copy
import functools
import itertools
import os
import warnings
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accumctx import AccumulationError, AccumulationWarning, WindowSampler, accumulate, wrap
from tests.support.contract import LEARNING_RATE, MAX_GRAD_NORM, Contract, Learner, PlannedContract
from tests.support.loaders import StatefulStream
from tests.support.models import Dies
from tests.support.oracle import (
    assert_same,
    decay,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)

# For each loader, its optimizers; for each optimizer, its models, which have a block each.
LAYOUTS = {
    "one model": [[(0,)]],
    "an optimizer for each of two models": [[(0,), (1,)]],
    "one optimizer over two models": [[(0, 1)]],
    "two loaders with their own models": [[(0,)], [(1,), (2,)]],
    "two loaders that take turns on one model": [[(0,)], [(0,)]],
}
ACTIONS = ["train"] * 12 + [
    "weight 0",
    "weight 0 in the last block",
    "continue",
    "raise",
    "raise and retry",
    "die",
    "zero_grad",
    "stop before the step",
]


@dataclass
class Split:
    """The settings of one loader. A WindowSampler takes only the total of `sizes`."""

    kind: str
    sizes: list[int]
    ramp: list[int]
    tail: str
    window_size: int
    batch_size: int
    by_length: bool


@dataclass
class Habits:
    """How the loop over one loader steps one optimizer."""

    style: str
    after_the_blocks: bool


def splits(kinds):
    return st.builds(
        Split,
        kind=st.sampled_from(kinds),
        sizes=st.lists(st.integers(1, 4), min_size=1, max_size=7),
        ramp=st.lists(st.integers(1, 4), min_size=1, max_size=3),
        tail=st.sampled_from(["step", "carry", "drop"]),
        window_size=st.integers(2, 7),
        batch_size=st.integers(1, 3),
        by_length=st.booleans(),
    )


def several(strategy, count):
    return st.lists(strategy, min_size=count, max_size=count)


def dying_loss(model, batch):
    return model[2](Dies.apply(model[0](batch[0]))).mean()


class Trainee:
    """Real models under one optimizer, beside the `Learner` that they must equal."""

    def __init__(self, seeds, loss_fns):
        self.seeds, self.loss_fns = seeds, [loss_fns[seed] for seed in seeds]
        self.learner = Learner(seeds, self.loss_fns)

    def build(self):
        self.models = nn.ModuleList(map(make_model, self.seeds))
        self.optimizer = sgd(self.models, LEARNING_RATE)
        self.scheduler = decay(self.optimizer)
        return [self.models, self.optimizer, self.scheduler]

    def step_by_hand(self, micro):
        # A window that weighs 0 leaves no gradient.
        if micro.sync_gradients and any(p.grad is not None for p in self.models.parameters()):
            micro.unscale(self.optimizer)
            nn.utils.clip_grad_norm_(self.models.parameters(), MAX_GRAD_NORM)
            self.optimizer.step()
            self.scheduler.step()

    def check(self):
        assert self.scheduler.last_epoch == self.learner.scheduler.last_epoch
        assert_same(self.models, self.learner.models)


class Feed:
    """A real wrapped loader and the loop over it, beside the `Contract` that they must keep."""

    def __init__(self, split, trainees, habits):
        self.split, self.habits = split, dict(zip(trainees, habits, strict=False))
        self.blocks = [(trainee, n) for trainee in trainees for n in range(len(trainee.seeds))]
        numbers = torch.arange(sum(split.sizes))
        self.data = TensorDataset(*make_data(len(numbers)).tensors, numbers)
        self.kind = "list" if (split.kind, split.tail) == ("stream", "drop") else split.kind
        if self.kind == "planned":
            self.contract = PlannedContract(functools.cache(self.unsplit_windows))
        else:
            batches = [part.tolist() for part in numbers.split(split.sizes)]
            ramp = split.ramp
            self.contract = Contract(batches, lambda step: ramp[step % len(ramp)], split.tail)

    def unsplit_windows(self, epoch):
        """The order is the sampler's to choose. It must be the same however it is split."""
        sampler = WindowSampler(self.data, self.split.window_size)
        sampler.set_epoch(epoch)
        return list(sampler)

    def inner_loader(self):
        if self.kind == "planned":
            lengths = self.data.tensors[2].sum(1) if self.split.by_length else None
            sampler = WindowSampler(
                self.data, self.split.window_size, batch_size=self.split.batch_size, lengths=lengths
            )
            return DataLoader(self.data, batch_sampler=sampler)
        if self.kind == "map":
            return DataLoader(self.data, batch_sampler=self.contract.batches)
        batches = [self.data[batch] for batch in self.contract.batches]
        if self.kind == "list":
            return batches
        stream = StatefulStream()
        stream.batches = batches
        return stream

    def build(self, scaler):
        self.loader = wrap(self.inner_loader(), self.contract.steps_at, tail=self.contract.tail)
        self.scaler = scaler
        self.gates = {
            trainee: self.loader.gate(
                trainee.optimizer, trainee.scheduler, max_grad_norm=MAX_GRAD_NORM
            )
            for trainee, habits in self.habits.items()
            if habits.style == "gated"
        }
        self.iterator = None
        self.entered = False  # this pass has had a block
        self.left = False  # the last pass was left by `break`
        self.skipped = False  # the current batch was skipped by `continue`
        self.missed = False  # the current batch closes a window, and had no backward
        self.resumed = False  # nothing has been read since a load
        return self.loader

    def in_mid_window(self):
        return bool(self.contract.gathered) or self.contract.void

    def check(self):
        state = self.loader.state
        assert (state.global_step, state.epoch) == (self.contract.global_step, self.contract.epoch)

    # The loop

    def turn(self, action):
        """One turn of the loop. Returns whether it stopped, so that only a resume may follow."""
        self.warnings_due, stopped = 0, False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AccumulationWarning)
            if self.iterator is None:
                self.start_a_pass()
            if self.iterator is not None and (batch := self.next_batch()) is not None:
                closing = self.contract.take(batch[3].tolist())
                assert self.loader.state.sync_gradients == closing
                action = action if self.allows(action, closing) else "train"
                self.act(action, batch, closing)
                self.entered, stopped = True, action == "stop before the step"
        assert [str(w.message).count("joins the next") for w in caught] == [1] * self.warnings_due
        return stopped

    def start_a_pass(self):
        contract = copy.deepcopy(self.contract)
        if self.left:
            # A stream that was not read to its end cannot be known to have ended.
            known_last = contract.at_the_end() and self.kind != "stream"
            contract.next_pass(carry=contract.tail == "carry" and known_last)
            if self.skipped and not known_last:  # a `break` before the block: no part of the window
                contract.history = contract.history[:-1]
            if self.kind == "stream":
                self.loader.loader.state["next"] = 0
        if not contract.has_next() and not self.resumed:
            assert not list(iter(self.loader))  # a pass with no batches is no pass
            return
        if self.left and not contract.micro_step:
            self.warnings_due += contract.miss_the_end()
        self.contract, self.iterator = contract, iter(self.loader)
        self.entered = self.left = self.missed = False

    def next_batch(self):
        contract = self.contract
        if self.missed:
            self.warnings_due += contract.miss_the_end()
        batch = next(self.iterator, None)
        self.missed, self.resumed, contract.interrupted = False, False, None
        assert (batch is not None) == contract.has_next()
        if batch is None:
            contract.next_pass(carry=contract.tail == "carry")
            if not contract.gathered and not contract.micro_step:
                contract.history = []
            self.iterator = None
        return batch

    def leave_by_break(self):
        if self.iterator is not None and not self.missed:
            if self.contract.read and not self.contract.replay:
                self.iterator, self.left = None, True

    def evaluate(self, count):
        # Reading a stream moves it, and an empty rest is got past by any pass.
        if self.kind != "stream" and (not self.resumed or self.contract.has_next()):
            with torch.no_grad():
                list(itertools.islice(self.loader, count))

    # The loop's body

    def allows(self, action, closing):
        # The contract has one fate for a window, so only a model on its own may spoil it.
        may_spoil = len(self.blocks) == 1 and not self.contract.void
        if action == "die":
            return may_spoil
        if action == "zero_grad":  # on a pass's first batch it may wipe what a `break` left
            return may_spoil and self.entered and not closing and self.contract.samples_of(0)
        if action == "continue":  # before its first block a pass is an evaluation
            return self.entered
        return True

    def act(self, action, batch, closing):
        contract, (trainee, _) = self.contract, self.blocks[0]
        self.skipped = action == "continue"
        if action.startswith("raise"):
            with pytest.raises(KeyError), self.block(trainee.models[0]):
                raise KeyError
        if action in ("continue", "raise"):
            self.missed = closing
        elif action == "stop before the step":
            with pytest.raises(KeyboardInterrupt), self.block(trainee.models[0]) as micro:
                self.backward(micro, trainee, 0, batch)
                raise KeyboardInterrupt
        elif action == "die":
            with pytest.raises(KeyboardInterrupt), self.block(trainee.models[0]) as micro:
                self.backward(micro, trainee, 0, batch, loss_fn=dying_loss)
            contract.void = True
            contract.gathered.append([batch[3].tolist()])
            if closing:
                contract.die_while_closing()
        elif action == "zero_grad":
            trainee.optimizer.zero_grad()
            with pytest.raises(AccumulationError, match="Remove the zero_grad"):
                self.run_blocks(batch, weightless=[])
            contract.void = True
        else:
            choices = {"weight 0": self.blocks, "weight 0 in the last block": self.blocks[-1:]}
            weightless, samples = choices.get(action, []), batch[3].tolist()
            micros = self.run_blocks(batch, weightless)
            contract.gathered.append([[] if b in weightless else samples for b in self.blocks])
            if closing:
                self.update_the_learners(micros)
                contract.close()
            else:
                assert not any(micro.updated for micro in micros.values())

    def block(self, model):
        return accumulate(model, self.loader, scaler=self.scaler)

    def backward(self, micro, trainee, n, batch, *, loss_fn=None, weightless=False):
        loss = (loss_fn or trainee.loss_fns[n])(trainee.models[n], batch)
        if weightless:
            micro.backward(loss * torch.nan, 0)
        else:
            micro.backward(loss, batch[2].sum() if trainee.loss_fns[n] is token_loss else None)

    def run_blocks(self, batch, weightless):
        """A block for each model. An optimizer steps in its last one, or after all of them."""
        micros, later = {}, []
        for trainee, n in self.blocks:
            with self.block(trainee.models[n]) as micro:
                micros[trainee, n] = micro
                self.backward(micro, trainee, n, batch, weightless=(trainee, n) in weightless)
                if n == len(trainee.models) - 1:
                    if self.habits[trainee].after_the_blocks:
                        later.append((trainee, micro))
                    else:
                        self.step(trainee, micro)
        for trainee, micro in later:
            self.step(trainee, micro)
        return micros

    def step(self, trainee, micro):
        style = self.habits[trainee].style
        if style == "micro.step":
            micro.step(trainee.optimizer, trainee.scheduler, max_grad_norm=MAX_GRAD_NORM)
        elif style == "gated":
            optimizer, scheduler = self.gates[trainee]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        else:
            trainee.step_by_hand(micro)

    def update_the_learners(self, micros):
        for trainee, habits in self.habits.items():
            blocks = [block for block in self.blocks if block[0] is trainee]
            samples = [self.contract.samples_of(self.blocks.index(block)) for block in blocks]
            losses = trainee.learner.update([self.data[s] if s else None for s in samples])
            for block, loss in zip(blocks, losses, strict=True):
                if loss is not None:
                    assert micros[block].window_loss.item() == pytest.approx(loss.item(), rel=1e-10)
                assert habits.style == "by hand" or micros[block].updated == any(samples)


class Loops(RuleBasedStateMachine):
    """Everything that a training script may do between two turns of a loop."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    @initialize(
        splits=several(splits(["list", "map", "stream", "planned"]), 2),
        habits=several(
            several(
                st.builds(
                    Habits, st.sampled_from(["micro.step", "gated", "by hand"]), st.booleans()
                ),
                2,
            ),
            2,
        ),
        loss_fns=several(st.sampled_from([token_loss, sample_loss]), 3),
        scaled=st.booleans(),
    )
    def set_up(self, splits, habits, loss_fns, scaled):
        trainees = {seeds: Trainee(seeds, loss_fns) for feed in self.layout for seeds in feed}
        self.trainees, self.scaled = list(trainees.values()), scaled
        self.feeds = [
            Feed(splits[n], [trainees[seeds] for seeds in feed], habits[n])
            for n, feed in enumerate(self.layout)
        ]
        self.build()

    def build(self):
        """What a new process would do. All the loaders share one scaler."""
        scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=self.scaled)
        self.parts = [scaler, *(part for trainee in self.trainees for part in trainee.build())]
        self.parts += [feed.build(scaler) for feed in self.feeds]

    def feed(self, which):
        return self.feeds[which % len(self.feeds)]

    def whose_turn(self, which):
        """Loaders that share a model may swap only between windows."""
        wanted = self.feed(which)
        for feed in self.feeds:
            if feed.in_mid_window() and set(feed.blocks) & set(wanted.blocks):
                return feed
        return wanted

    @rule(
        turns=st.lists(
            st.tuples(st.integers(0, 1), st.sampled_from(ACTIONS)), min_size=2, max_size=6
        )
    )
    def take_batches(self, turns):
        for which, action in turns:
            if self.whose_turn(which).turn(action):
                self.save_and_load(batch_size=None)
            self.agrees_with_the_contract()

    @rule(which=st.integers(0, 1), count=st.integers(1, 8))
    def evaluate_on_a_training_loader(self, which, count):
        self.feed(which).evaluate(count)

    @rule(which=st.integers(0, 1))
    def leave_by_break(self, which):
        self.feed(which).leave_by_break()

    @rule(batch_size=st.integers(1, 3))
    def save_and_load(self, batch_size):
        """A WindowSampler comes back with `batch_size`."""
        states = copy.deepcopy([part.state_dict() for part in self.parts])
        for feed in self.feeds:
            feed.contract.rewind()
            if batch_size and not feed.contract.replay:
                feed.split.batch_size = batch_size
        self.build()
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        for feed in self.feeds:
            feed.resumed = True

    @invariant()
    def agrees_with_the_contract(self):
        for part in [*self.feeds, *self.trainees]:
            part.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_loops_keep_the_contract(layout):
    run_state_machine_as_test(
        lambda: Loops(LAYOUTS[layout]),
        settings=settings(
            max_examples=int(os.environ.get("STATE_MACHINE_CASES", 50)),
            stateful_step_count=15,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # shrinking a failure takes minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
