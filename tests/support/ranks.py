"""What the cases on several ranks share: uneven data, its windows, and counters of collectives."""

import itertools
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode

from accumctx import wrap
from tests.support.oracle import assert_same, big_batch, chunked, make_loader, token_loss, train


def shards(*counts):
    """Different batches for each rank; the last of each is short."""
    batches = iter(make_loader(3 * sum(counts), 3))
    hands = [list(itertools.islice(batches, count)) for count in counts]
    return [[*hand[:-1], [field[:2] for field in hand[-1]]] for hand in hands]


def mine(hands):
    return hands[dist.get_rank()]


def windows_of(hands, steps, tail="step", passes=1):
    """What each update must cover: the ranks' batches side by side, cut every `steps`."""
    rows = [[batch for batch in row if batch is not None] for row in itertools.zip_longest(*hands)]
    if tail == "carry":
        groups = [group for group in chunked(rows * passes, steps) if len(group) == steps]
    else:
        groups = [g for g in chunked(rows, steps) if tail == "step" or len(g) == steps] * passes
    return [list(itertools.chain(*group)) for group in groups]


def count_reductions(ddp):
    calls = []

    def hook(group, bucket):
        calls.append(bucket.index())
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, hook)
    return calls


class Collectives(TorchDispatchMode):
    """Counts every collective, and every read of a scalar."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" or "_local_scalar_dense" in op.__name__:
            self.counts[op.__name__.partition(".")[0]] += 1
        return op(*args, **(kwargs or {}))


def assert_nothing_leaks(model, **options):
    """From filler, or from a NaN at weight 0."""
    hands = shards(4, 3)
    hands[0][1][0].fill_(torch.nan)
    hands[0][1][2].fill_(False)
    train(wrap(mine(hands), 2, **options), model=model, tokens=True)
    windows = [[batch for batch in window if batch[2].any()] for window in windows_of(hands, 2)]
    assert_same(model, big_batch(windows, token_loss))


EVEN = shards(6, 6)
