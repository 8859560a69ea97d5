"""A small job with windows of a number of tokens, and those windows worked out by hand."""

import itertools

from torch.utils.data import DataLoader

from accumctx import WindowSampler, wrap
from tests.support.oracle import make_data

DATA = make_data(14)
LENGTHS = DATA.tensors[2].sum(1).tolist()
WINDOW_TOKENS = 22
SEED = 3  # with it, the epochs have different numbers of windows


def token_sampler(**options):
    defaults = {"window_tokens": WINDOW_TOKENS, "lengths": LENGTHS, "seed": SEED}
    return WindowSampler(DATA, **defaults | options)


def token_loader(loader_options=(), **options):
    loader_options = dict(loader_options)
    kind = loader_options.pop("kind", DataLoader)
    return wrap(kind(DATA, batch_sampler=token_sampler(**options), **loader_options))


def greedy_windows(lengths, window_tokens, epoch, *, drop_last=False, **order):
    """The longest runs that fit, from the order that a `window_size` gives."""
    one_by_one = WindowSampler(len(lengths), 1, rank=0, world_size=1, **order)
    one_by_one.set_epoch(epoch)
    left, windows = [index for (index,) in one_by_one], []
    while left:
        sums = itertools.accumulate(lengths[index] for index in left)
        count = sum(tokens <= window_tokens for tokens in sums)
        windows.append(left[:count])
        left = left[count:]
    if drop_last and windows and sum(lengths[index] for index in windows[-1]) != window_tokens:
        windows.pop()
    return windows


def big_batches(epochs, **options):
    """The job's windows in those epochs, as `big_batch` takes them."""
    return [
        [DATA[window]]
        for epoch in epochs
        for window in greedy_windows(LENGTHS, WINDOW_TOKENS, epoch, seed=SEED, **options)
    ]
