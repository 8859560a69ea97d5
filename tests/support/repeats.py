"""Loops that tell which samples were trained on, for loaders of sample numbers."""

import torch

from accumctx import accumulate


def packed(ids):
    """One row, in another order, so that cutting rows off could not be right."""
    return {"ids": torch.tensor([sorted(ids)])}


def count(batch):
    return {"samples": batch["ids"].numel()}


def trained_ids(train, after_each=lambda: None):
    """The samples that one pass gives any weight, on this rank."""
    parameter, ids = torch.ones(1, requires_grad=True), []
    for batch in train:
        with accumulate([parameter], train) as micro:
            micro.backward(parameter.sum(), batch["ids"].numel(), reduction="mean")
        ids += [] if micro.is_filler else batch["ids"][0].tolist()
        after_each()
    return ids
