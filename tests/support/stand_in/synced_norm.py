"""SyncBatchNorm's kernels, which the CPU lacks. They take (rows, channels, length) only."""

import contextlib

import torch

OTHERS = (0, 2)  # the dimensions that are not the channels


def batch_norm_stats(x, eps):
    return x.mean(OTHERS), (x.var(OTHERS, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverse_stds, *others):
    """It leaves the running statistics alone."""
    shares = others[-1][:, None] / others[-1].sum()
    mean = (shares * means).sum(0)
    return mean, (shares * (inverse_stds**-2 + (means - mean) ** 2)).sum(0).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse_std, eps):
    return (x - mean[:, None]) * (inverse_std * weight)[:, None] + bias[:, None]


def batch_norm_backward_reduce(grad, x, mean, inverse_std, *_):
    total, moment = grad.sum(OTHERS), (grad * (x - mean[:, None])).sum(OTHERS)
    return total, moment, moment * inverse_std, total.clone()


def batch_norm_backward_elemt(grad, x, mean, inverse_std, weight, total, moment, counts):
    through_stats = total[:, None] + (x - mean[:, None]) * (moment * inverse_std**2)[:, None]
    return (grad - through_stats / counts.sum()) * (inverse_std * weight)[:, None]


@contextlib.contextmanager
def kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in globals().items():
            if name.startswith("batch_norm_"):
                library.impl(name, kernel, "PrivateUse1")
        yield
