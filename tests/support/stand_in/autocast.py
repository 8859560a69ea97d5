"""`torch.autocast` on the stand-in. It narrows products, and leaves every other operator alone."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from tests.support.stand_in.memory import NAME

KEY = "AutocastPrivateUse1"
NARROWED = ["linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d"]


def register():
    others, products = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY)
    for name in NARROWED:
        products.impl(name, functools.partial(run, getattr(torch.ops.aten, name).default), KEY)
    return others, products


def run(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)

    def narrow(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch.autocast(NAME, enabled=False):
        return op(*tree_map_only(torch.Tensor, narrow, args), **kwargs)
