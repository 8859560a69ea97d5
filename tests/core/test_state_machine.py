"""Random real loops against an independent model of the contract, written in plain PyTorch.

Set STATE_MACHINE_CASES for a longer run.
"""

import copy
import itertools
import os
import warnings

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils.data import DataLoader

from accumctx import AccumulationError, AccumulationWarning, accumulate, wrap
from tests.support.loaders import StatefulStream
from tests.support.models import Dies
from tests.support.oracle import (
    assert_same,
    decay,
    joined,
    make_data,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)

ACTIONS = ["train"] * 9 + ["zero", "continue", "raise", "raise and retry", "die", "zero_grad"]


class Contract:
    """What the documentation says, on lists of batch numbers. It uses nothing of accumctx."""

    def __init__(self, batches, steps, tail, loss_fn):
        self.batches, self.steps_at, self.tail, self.loss_fn = batches, steps, tail, loss_fn
        self.model = make_model()
        self.optimizer = sgd(self.model, 0.02)
        self.scheduler = decay(self.optimizer)
        self.global_step = self.epoch = self.place = self.micro_step = 0
        self.gathered, self.void = [], False
        self.history = []  # (epoch, batch) since the unfinished window began
        self.first_micro_step = 0  # of that window's part in this pass
        self.replay = []
        self.interrupted = None  # all this, before a window whose closing backward has just died

    def has_next(self):
        left = len(self.batches) - self.place + self.micro_step
        fits = self.tail != "drop" or left >= self.steps_at(self.global_step)
        return bool(self.replay) or (self.place < len(self.batches) and fits)

    def take(self):
        """The next batch's number, and whether it closes its window."""
        if self.replay:
            return self.replay.pop(0), False
        self.history.append((self.epoch, self.place))
        self.place += 1
        self.micro_step += 1
        full = self.micro_step >= self.steps_at(self.global_step)
        closing = full or (self.tail == "step" and self.place == len(self.batches))
        self.micro_step *= not closing
        return self.place - 1, closing

    def close(self):
        """Returns the window's loss if it makes an update."""
        window = [self.batches[number] for number in self.gathered if number is not None]
        loss = None
        if window and not self.void:
            loss = self.loss_fn(self.model, joined(window))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step(), self.scheduler.step(), self.optimizer.zero_grad()
        self.global_step += 1
        self.gathered, self.void, self.history, self.first_micro_step = [], False, [], 0
        return loss

    def miss_the_end(self):
        """Returns whether anything joins the next window."""
        if self.void:
            self.gathered, self.void = [], False
        return bool(self.gathered)

    def next_pass(self, *, carry):
        self.epoch, self.place = self.epoch + 1, 0
        self.micro_step = self.first_micro_step = self.micro_step * carry

    def rewind(self):
        """A resume replays the unfinished window."""
        vars(self).update(self.interrupted or {})
        self.replay = [number for epoch, number in self.history if epoch < self.epoch]
        here = [number for epoch, number in self.history if epoch == self.epoch]
        self.place -= len(here)
        self.history = self.history[: len(self.replay)]
        self.gathered, self.void, self.micro_step = [], False, self.first_micro_step


class Loops(RuleBasedStateMachine):
    @initialize(
        sizes=st.lists(st.integers(1, 4), min_size=1, max_size=7),
        ramp=st.lists(st.integers(1, 4), min_size=1, max_size=3),
        tail=st.sampled_from(["step", "carry", "drop"]),
        kind=st.sampled_from(["list", "map", "stream"]),
        style=st.sampled_from(["micro", "gated", "by hand"]),
        tokens=st.booleans(),
        scaled=st.booleans(),
    )
    def set_up(self, sizes, ramp, tail, kind, style, tokens, scaled):
        self.indices = [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
        self.data = make_data(sum(sizes))
        self.batches = [self.data[indices] for indices in self.indices]
        self.kind = "list" if (kind, tail) == ("stream", "drop") else kind
        self.style, self.tokens, self.scaled = style, tokens, scaled
        self.contract = Contract(
            self.batches, lambda n: ramp[n % len(ramp)], tail, token_loss if tokens else sample_loss
        )
        self.build()

    def build(self):
        inner = self.batches
        if self.kind == "map":
            inner = DataLoader(self.data, batch_sampler=self.indices)
        elif self.kind == "stream":
            inner = StatefulStream()
            inner.batches = self.batches
        self.loader = wrap(inner, self.contract.steps_at, tail=self.contract.tail)
        self.model = make_model()
        self.optimizer = sgd(self.model, 0.02)
        self.scheduler = decay(self.optimizer)
        if self.style == "gated":
            self.gated = self.loader.gate(self.optimizer, self.scheduler, max_grad_norm=1.0)
        self.scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=self.scaled)
        self.iterator, self.entered, self.left = None, False, False
        self.resumed = False

    def parts(self):
        return self.model, self.optimizer, self.scheduler, self.scaler, self.loader

    @rule(actions=st.lists(st.sampled_from(ACTIONS), min_size=1, max_size=4))
    def take_batches(self, actions):
        for action in actions:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", AccumulationWarning)
                expected = self.take_batch(action)
            assert [str(w.message).count("joins the next") for w in caught] == [1] * expected
            self.agrees_with_the_contract()

    def take_batch(self, action):
        """One turn of the loop. Returns how many warnings are due."""
        contract, due = self.contract, 0
        if self.iterator is None:
            before = copy.copy(contract)
            if self.left:
                # A stream that was not read to its end cannot be known to have ended.
                ended = contract.place == len(self.batches) and self.kind != "stream"
                carry = contract.tail == "carry" and ended and not contract.replay
                contract.next_pass(carry=carry)
                contract.replay = []
                # The batch at which a loop breaks before its block is no part of the window.
                contract.history = contract.history[: len(contract.history) - self.passed_over]
                if self.kind == "stream":
                    self.loader.loader.state["next"] = 0
            if not contract.has_next() and not self.resumed:
                vars(contract).update(vars(before))  # a pass with no batches is no pass
                assert not list(iter(self.loader))
                return 0
            if self.left and not contract.micro_step:
                due += contract.miss_the_end()
                contract.history *= bool(contract.gathered)
            self.iterator, self.entered, self.left = iter(self.loader), False, False
            self.missed = False
        if self.missed:
            due += contract.miss_the_end()
            if not contract.gathered:
                contract.history, contract.first_micro_step = [], 0
            self.missed = False
        batch, self.resumed, contract.interrupted = next(self.iterator, None), False, None
        assert (batch is not None) == contract.has_next()
        if batch is None:
            contract.next_pass(carry=contract.tail == "carry")
            contract.history *= bool(contract.gathered or contract.micro_step)
            self.iterator = None
            return due

        number, closing = contract.take()
        assert torch.equal(batch[0], self.batches[number][0])
        assert self.loader.state.sync_gradients == closing
        # Before its first block a pass is an evaluation, and a window left by `break` may be wiped.
        allowed = self.entered or action not in ("continue", "zero_grad")
        self.act(action if allowed else "train", batch, number, closing)
        self.entered = True
        return due

    def act(self, action, batch, number, closing):
        contract, self.continued = self.contract, action == "continue"
        if action.startswith("raise"):
            with pytest.raises(KeyError), accumulate(self.model, self.loader, scaler=self.scaler):
                raise KeyError
        if action in ("continue", "raise"):
            self.missed = closing
        elif action == "die" and not contract.void:
            with pytest.raises(KeyboardInterrupt):
                self.block(batch, loss_fn=lambda m, b: m[2](Dies.apply(m[0](b[0]))).mean())
            contract.void = True
            contract.gathered.append(number)
            if closing:
                contract.interrupted = copy.copy(vars(contract))
                contract.close()
        elif action == "zero_grad" and not closing and not contract.void and self.has_gradients():
            self.optimizer.zero_grad()
            with pytest.raises(AccumulationError, match="Remove the zero_grad"):
                self.block(batch)
            contract.void = True
        else:
            micro = self.block(batch, zero=action == "zero")
            contract.gathered.append(None if action == "zero" else number)
            loss = contract.close() if closing else None
            if loss is not None:
                assert micro.window_loss.item() == pytest.approx(loss.item(), rel=1e-10)
            assert self.style == "by hand" or micro.updated == (loss is not None)

    def has_gradients(self):
        return any(number is not None for number in self.contract.gathered)

    def block(self, batch, *, zero=False, loss_fn=None):
        with accumulate(self.model, self.loader, scaler=self.scaler) as micro:
            loss = (loss_fn or self.contract.loss_fn)(self.model, batch)
            if zero:
                micro.backward(loss * torch.nan, 0)
            else:
                micro.backward(loss, batch[2].sum() if self.tokens else None)
            if self.style == "micro":
                micro.step(self.optimizer, self.scheduler, max_grad_norm=1.0)
            elif self.style == "gated":
                self.gated[0].step(), self.gated[1].step(), self.gated[0].zero_grad()
            elif micro.sync_gradients and self.model[0].weight.grad is not None:
                micro.unscale(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step(), self.scheduler.step()
        return micro

    @precondition(lambda self: self.kind != "stream")
    @rule(count=st.integers(1, 8))
    def evaluate_on_the_training_loader(self, count):
        if not self.resumed or self.contract.has_next():  # an empty rest is got past by any pass
            with torch.no_grad():
                list(itertools.islice(self.loader, count))

    @precondition(lambda self: self.iterator is not None and not self.missed)
    @rule()
    def leave_by_break(self):
        if not self.contract.replay and self.contract.place:
            self.iterator, self.left = None, True
            known_last = self.kind != "stream" and self.contract.place == len(self.batches)
            self.passed_over = self.continued and not known_last

    @rule()
    def save_and_load(self):
        states = copy.deepcopy([part.state_dict() for part in self.parts()])
        self.build()
        for part, state in zip(self.parts(), states, strict=True):
            part.load_state_dict(state)
        self.contract.rewind()
        self.resumed = True

    @invariant()
    def agrees_with_the_contract(self):
        contract, state = self.contract, self.loader.state
        assert (state.global_step, state.epoch) == (contract.global_step, contract.epoch)
        assert self.scheduler.last_epoch == contract.scheduler.last_epoch
        assert_same(self.model, contract.model)


TestLoops = Loops.TestCase
TestLoops.settings = settings(
    max_examples=int(os.environ.get("STATE_MACHINE_CASES", 150)),
    stateful_step_count=15,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # shrinking a failure takes minutes
    suppress_health_check=list(HealthCheck),
)
