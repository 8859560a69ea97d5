"""Random real loops against an independent model of the contract, written in plain PyTorch.

A loop has one or two `Feed`s (wrapped loaders), and each of those trains one or two `Trainee`s
(optimizers). A failure prints the loop's seed and all that it did. For a longer run, set
STATE_MACHINE_CASES to the number of loops for each layout.
"""

import copy
import functools
import itertools
import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.contract import LEARNING_RATE, Contract, Learner, PlannedContract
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

CASES = int(os.environ.get("STATE_MACHINE_CASES", 40))
MOVES = 50
# For each loader, its optimizers; for each optimizer, its models, which have a block each.
LAYOUTS = {
    "one model": [[(0,)]],
    "an optimizer for each of two models": [[(0,), (1,)]],
    "one optimizer over two models": [[(0, 1)]],
    "two loaders with their own models": [[(0,)], [(1,), (2,)]],
    "two loaders that take turns on one model": [[(0,)], [(0,)]],
}
ACTIONS = ["train"] * 16 + [
    "weight 0",
    "weight 0 in the last block",
    "continue",
    "raise",
    "raise and retry",
    "die",
    "zero_grad",
    "stop before the step",
]
NO_BACKWARD = ("continue", "raise", "die first")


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

    @classmethod
    def drawn(cls, rng):
        return cls(
            kind=rng.choice(["list", "map", "stream", "planned"]),
            sizes=[rng.randint(1, 4) for _ in range(rng.randint(1, 7))],
            ramp=[rng.randint(1, 4) for _ in range(rng.randint(1, 3))],
            tail=rng.choice(["step", "carry", "drop"]),
            window_size=rng.randint(2, 7),
            batch_size=rng.randint(1, 3),
            by_length=rng.random() < 0.5,
        )


@dataclass
class Habits:
    """How the loop over one loader steps one optimizer."""

    style: str
    after_the_blocks: bool

    @classmethod
    def drawn(cls, rng):
        return cls(rng.choice(["micro.step", "gated", "by hand"]), rng.random() < 0.5)


def dying_loss(model, batch):
    return model[2](Dies.apply(model[0](batch[0]))).mean()


class Trainee:
    """Real models under one optimizer, beside the `Learner` that they must equal."""

    def __init__(self, seeds, rng):
        self.seeds = seeds
        self.loss_fns = [rng.choice([token_loss, sample_loss]) for _ in seeds]
        # Not always, as clipping hides a gradient of the wrong scale.
        self.max_grad_norm = rng.choice([None, None, 1.0])
        self.learner = Learner(seeds, self.loss_fns, self.max_grad_norm)

    def build(self):
        self.models = nn.ModuleList(map(make_model, self.seeds))
        self.optimizer = sgd(self.models, LEARNING_RATE)
        self.scheduler = decay(self.optimizer)
        return [self.models, self.optimizer, self.scheduler]

    def step_by_hand(self, micro, scaler):
        # A window that weighs 0 leaves no gradient.
        if micro.sync_gradients and any(p.grad is not None for p in self.models.parameters()):
            micro.unscale(self.optimizer)
            if self.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.models.parameters(), self.max_grad_norm)
            self.optimizer.step()
            self.scheduler.step()

    def check(self):
        assert self.scheduler.last_epoch == self.learner.scheduler.last_epoch
        assert_same(self.models, self.learner.models)


class Feed:
    """A real wrapped loader and the loop over it, beside the `Contract` that they must keep."""

    def __init__(self, split, habits):
        self.split, self.habits = split, habits
        self.blocks = [(trainee, n) for trainee in habits for n in range(len(trainee.seeds))]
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
                trainee.optimizer, trainee.scheduler, max_grad_norm=trainee.max_grad_norm
            )
            for trainee, habits in self.habits.items()
            if habits.style == "gated"
        }
        self.iterator = None
        self.entered = False  # this pass has had a block
        self.left = False  # the last pass was left by `break`
        self.last_action = None
        self.missed = False  # the current batch closes a window, and had no backward
        self.error_due = False  # a backward has died, and that has yet to be said
        self.knows_the_step = False  # accumctx has made the last update
        self.resumed = False  # nothing has been read since a load
        return self.loader

    def note_resume(self):
        self.resumed = True

    def in_mid_window(self):
        return bool(self.contract.gathered) or self.contract.void

    def check(self):
        state = self.loader.state
        assert (state.global_step, state.epoch) == (self.contract.global_step, self.contract.epoch)

    # The loop

    def turn(self, action):
        """One turn of the loop. Returns whether it stopped, so that only a resume may follow."""
        if self.iterator is None:
            self.start_a_pass()
        if self.iterator is None or (batch := self.next_batch()) is None:
            return False
        closing = self.contract.take(batch[3].tolist())
        assert self.loader.state.sync_gradients == closing
        action = action if self.allows(action, closing) else "train"
        self.act(action, batch, closing)
        self.entered = True
        return action == "stop before the step"

    def start_a_pass(self):
        contract = copy.deepcopy(self.contract)
        if self.left:
            if self.last_action in NO_BACKWARD:  # so that batch is no part of the window
                contract.history = contract.history[:-1]
                contract.micro_step = max(0, contract.micro_step - 1)
            if self.kind == "planned":
                for trainee in self.habits if contract.gathered else ():
                    trainee.optimizer.zero_grad()
            if self.kind == "planned" or contract.void or not contract.gathered:
                contract.drop()
            contract.next_pass(carry=bool(contract.gathered))
            if self.kind == "stream":
                self.loader.loader.state["next"] = 0
        if not contract.has_next() and not self.resumed:
            assert not list(iter(self.loader))  # a pass with no batches is no pass
            return
        self.error_due &= not self.left
        self.contract, self.iterator = contract, iter(self.loader)
        self.entered = self.left = self.missed = False

    def next_batch(self):
        contract, (trainee, _) = self.contract, self.blocks[0]
        samples = contract.samples_of(0) if self.missed else []
        if samples and self.knows_the_step:
            trainee.learner.update([self.data[samples]])
            contract.close()
        elif samples or (self.error_due and (self.missed or contract.interrupted)):
            with pytest.raises(AccumulationError, match="weight=0" if samples else "half-way"):
                next(self.iterator)
            self.error_due = False
        if self.missed:
            contract.drop()
        batch = next(self.iterator, None)
        if trainee in self.gates:
            self.gates[trainee][1].step()  # as the loop would on this batch
        self.missed, self.resumed, contract.interrupted = False, False, None
        assert (batch is not None) == contract.has_next()
        if batch is None:
            contract.next_pass(carry=contract.tail == "carry")
            if not contract.gathered and not contract.micro_step:
                contract.history = []
            self.iterator = None
        return batch

    def leave_by_break(self):
        contract = self.contract
        if self.iterator is not None and not self.missed and not contract.interrupted:
            if contract.read and not contract.replay and contract.has_next():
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
        if action in NO_BACKWARD and closing and self.contract.gathered:
            # A rate that another loader has moved looks like a schedule that the loop steps.
            if len(self.blocks) > 1 or (self.has_rival and self.knows_the_step):
                return False
        if action == "zero_grad":  # on a pass's first batch it may wipe what a `break` left
            return may_spoil and self.entered and not closing and self.contract.samples_of(0)
        if action == "continue":  # before its first block a pass is an evaluation
            return self.entered
        return True

    def act(self, action, batch, closing):
        contract, (trainee, _) = self.contract, self.blocks[0]
        self.last_action = action
        if action.startswith("raise"):
            with pytest.raises(KeyError), self.block(trainee.models[0]):
                raise KeyError
        if action in ("continue", "raise"):
            self.missed = closing
        elif closing and self.error_due:
            with pytest.raises(AccumulationError, match="half-way"):
                self.run_blocks(batch, weightless=[])
            self.error_due = False
            contract.die_while_closing()
        elif action == "stop before the step":
            with pytest.raises(KeyboardInterrupt), self.block(trainee.models[0]) as micro:
                self.backward(micro, trainee, 0, batch)
                raise KeyboardInterrupt
        elif action == "die":
            with pytest.raises(KeyboardInterrupt), self.block(trainee.models[0]) as micro:
                self.backward(micro, trainee, 0, batch, loss_fn=dying_loss)
            if not contract.samples_of(0):
                contract.gathered, self.missed, self.last_action = [], closing, "die first"
                return
            contract.void = self.error_due = True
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
            micro.step(trainee.optimizer, trainee.scheduler, max_grad_norm=trainee.max_grad_norm)
        elif style == "gated":
            optimizer, scheduler = self.gates[trainee]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        else:
            trainee.step_by_hand(micro, self.scaler)

    def update_the_learners(self, micros):
        for trainee, habits in self.habits.items():
            blocks = [block for block in self.blocks if block[0] is trainee]
            samples = [self.contract.samples_of(self.blocks.index(block)) for block in blocks]
            losses = trainee.learner.update([self.data[s] if s else None for s in samples])
            if any(samples):
                self.knows_the_step = habits.style != "by hand"
            for block, loss in zip(blocks, losses, strict=True):
                if loss is not None:
                    assert micros[block].window_loss.item() == pytest.approx(loss.item(), rel=1e-10)
                assert habits.style == "by hand" or micros[block].updated == any(samples)


class Script:
    """A training script that draws each move at random."""

    def __init__(self, layout, rng):
        self.rng, self.scaled = rng, rng.random() < 0.5
        uses = Counter(seeds for feed in layout for seeds in feed)
        trainees = {seeds: Trainee(seeds, rng) for seeds in uses}
        self.trainees = list(trainees.values())
        self.feeds = [
            Feed(Split.drawn(rng), {trainees[seeds]: Habits.drawn(rng) for seeds in feed})
            for feed in layout
        ]
        for feed, own in zip(self.feeds, layout, strict=True):
            feed.has_rival = any(uses[seeds] > 1 for seeds in own)
        self.log = [f"scaled={self.scaled}"]
        self.log += [f"{feed.split}, {list(feed.habits.values())}" for feed in self.feeds]

    def build(self):
        """What a new process would do. All the loaders share one scaler."""
        scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=self.scaled)
        self.parts = [scaler, *(part for trainee in self.trainees for part in trainee.build())]
        self.parts += [feed.build(scaler) for feed in self.feeds]

    def run(self):
        self.build()
        moves = [self.take_a_batch, self.evaluate, self.leave_by_break, self.save_and_load]
        # Some scripts are never interrupted, so that they reach late windows.
        weights = [20, *(self.rng.choice([0, 1, 4]) for _ in moves[1:])]
        for move in self.rng.choices(moves, weights, k=MOVES):
            feed = self.rng.choice(self.feeds)
            self.log.append(f"{move.__name__}, loader {self.feeds.index(feed)}")
            move(feed)
            for part in [*self.feeds, *self.trainees]:
                part.check()

    def take_a_batch(self, wanted):
        # Loaders that share a model may swap only between windows.
        rivals = [feed for feed in self.feeds if set(feed.blocks) & set(wanted.blocks)]
        feed = next((feed for feed in rivals if feed.in_mid_window()), wanted)
        action = self.rng.choice(ACTIONS)
        self.log.append(f"    {action}, loader {self.feeds.index(feed)}")
        if feed.turn(action):
            self.save_and_load(feed)

    def evaluate(self, feed):
        feed.evaluate(self.rng.randint(1, 8))

    def leave_by_break(self, feed):
        feed.leave_by_break()

    def save_and_load(self, resized):
        """Everything is saved. If `resized` has a WindowSampler, it gets another batch size."""
        states = copy.deepcopy([part.state_dict() for part in self.parts])
        resized.split.batch_size = self.rng.randint(1, 3)
        self.build()
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        for feed in self.feeds:
            feed.contract.rewind()
            feed.note_resume()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_loops_keep_the_contract(layout):
    for case in range(CASES):
        seed = f"{layout} {case}"
        script = Script(LAYOUTS[layout], random.Random(seed))
        try:
            script.run()
        except BaseException:
            print(f"seed {seed!r}", *script.log, sep="\n")
            raise
