"""What the documentation promises, on lists and in plain PyTorch. It uses nothing of accumctx.

A batch is a list of sample numbers. `Contract` says which batches make each update, and `Learner`
makes that update from them as one big batch.
"""

import copy

from torch import nn

from tests.support.oracle import decay, make_model, sgd

LEARNING_RATE = 0.02


class Learner:
    """Models under one optimizer, each with a loss of its own."""

    def __init__(self, seeds, loss_fns, max_grad_norm):
        self.models = nn.ModuleList(map(make_model, seeds))
        self.loss_fns, self.max_grad_norm = loss_fns, max_grad_norm
        self.optimizer = sgd(self.models, LEARNING_RATE)
        self.scheduler = decay(self.optimizer)

    def update(self, big_batches):
        """Takes each model's big batch and returns its loss. None stands for no samples."""
        losses = [
            None if batch is None else loss_fn(model, batch)
            for model, loss_fn, batch in zip(self.models, self.loss_fns, big_batches, strict=True)
        ]
        if terms := [loss for loss in losses if loss is not None]:
            sum(terms).backward()
            if self.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.models.parameters(), self.max_grad_norm)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return losses


class Contract:
    """The windows and counters of one `wrap(batches, steps_at, tail=tail)`."""

    def __init__(self, batches, steps_at, tail):
        self.batches, self.steps_at, self.tail = batches, steps_at, tail
        self.global_step = self.epoch = self.micro_step = 0
        self.read = []  # the batches of this pass so far
        self.gathered = []  # for each batch with a backward: the samples that each block counted
        self.void = False  # the window is spoiled, and will make no update
        self.history = []  # (epoch, batch) since the unfinished window began
        self.first_micro_step = 0  # of that window's part in this pass
        self.replay = []  # batches of earlier passes, which a resume yields first
        self.interrupted = None  # all this, before a window whose closing backward has just died

    def at_the_end(self):
        return len(self.read) == len(self.batches)

    def has_next(self):
        if self.replay:
            return True
        if self.tail == "drop":
            left = len(self.batches) - len(self.read) + self.micro_step
            return left >= self.steps_at(self.global_step)
        return not self.at_the_end()

    def take(self, batch):
        """Asserts that `batch` is due, and returns whether it closes its window."""
        if self.replay:
            assert batch == self.replay.pop(0)
            return False
        closing = self.take_from_this_pass(batch)
        self.read.append(batch)
        self.history.append((self.epoch, batch))
        self.micro_step = 0 if closing else self.micro_step + 1
        return closing

    def take_from_this_pass(self, batch):
        assert batch == self.batches[len(self.read)]
        full = self.micro_step + 1 >= self.steps_at(self.global_step)
        return full or (self.tail == "step" and len(self.read) + 1 == len(self.batches))

    def samples_of(self, block):
        """The big batch, so far, of the model that has this block."""
        return [] if self.void else [n for counted in self.gathered for n in counted[block]]

    def close(self):
        self.global_step += 1
        self.drop()

    def die_while_closing(self):
        """The run counts the window, but a checkpoint taken now replays it."""
        interrupted = copy.deepcopy(vars(self))
        self.close()
        self.interrupted = interrupted

    def drop(self):
        """The window ends with no update, and is not counted."""
        self.gathered, self.void, self.history, self.first_micro_step = [], False, [], 0

    def next_pass(self, *, carry):
        self.epoch, self.read, self.replay = self.epoch + 1, [], []
        self.micro_step = self.first_micro_step = self.micro_step if carry else 0

    def rewind(self):
        """A resume replays the unfinished window."""
        vars(self).update(self.interrupted or {})
        self.replay = [batch for epoch, batch in self.history if epoch < self.epoch]
        from_this_pass = len(self.history) - len(self.replay)
        self.read = self.read[: len(self.read) - from_this_pass]
        self.history = self.history[: len(self.replay)]
        self.gathered, self.void, self.micro_step = [], False, self.first_micro_step


class PlannedContract(Contract):
    """The same for a `WindowSampler`: each epoch's windows are given, and any split will do."""

    def __init__(self, windows_in):
        super().__init__(batches=None, steps_at=None, tail="step")
        self.windows_in = windows_in

    def rest_of_the_window(self):
        seen = {n for batch in self.read for n in batch}
        rests = (set(window) - seen for window in self.windows_in(self.epoch))
        return next(filter(None, rests), set())

    def at_the_end(self):
        return not self.rest_of_the_window()

    def take_from_this_pass(self, batch):
        rest = self.rest_of_the_window()
        assert len(set(batch)) == len(batch) and set(batch) <= rest
        return set(batch) == rest
