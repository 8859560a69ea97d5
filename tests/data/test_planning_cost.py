"""The work of planning grows in line with the job. It is counted, never timed."""

import hashlib
import random
from collections import UserList

import torch

from accumctx import WindowSampler, accumulate, wrap
from accumctx._sampler import packing


class CountedReads(UserList):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.data[index]


def test_packing_is_linear_in_the_ranks():
    def reads_for_each_sample(ranks):
        draw, size = random.Random(0).random, 16 * ranks
        lengths = CountedReads(1 + int(draw() * 2048) for _ in range(size))
        packing.deal(list(range(size)), ranks, None, lengths, 8192)
        return lengths.reads / size

    assert reads_for_each_sample(512) < 1.5 * reads_for_each_sample(32)


def micro_batches_digest():
    """Of every rank's plan for many small jobs, which are full of ties and of filler."""
    draw, plans = random.Random(0).random, []
    for _ in range(300):
        size, ranks, longest, cap = (1 + int(draw() * most) for most in (40, 9, 6, 8))
        lengths = [int(draw() * (longest + 1)) for _ in range(size)]
        limit = {"batch_size": cap} if draw() < 0.5 else {"max_tokens": cap * longest}
        for rank in range(ranks):
            sampler = WindowSampler(size, 25, lengths=lengths, rank=rank, world_size=ranks, **limit)
            plans.append(list(sampler))
    return hashlib.sha256(repr(plans).encode()).hexdigest()[:16]


def test_the_micro_batches_are_those_of_0_1_0():
    assert micro_batches_digest() == "75f001d705ba5aae"  # as that release computes it


def test_asking_for_lengths_on_every_batch_plans_each_epoch_once():
    sampler = WindowSampler(200, 10, lengths=[1] * 200, max_tokens=5)
    sampler._lengths = lengths = CountedReads(sampler._lengths)
    list(iter(sampler))
    one_plan, parameter, loader = lengths.reads, torch.ones(1, requires_grad=True), wrap(sampler)
    for _ in loader:
        with accumulate([parameter], loader) as micro:
            micro.backward(parameter.sum(), 1)
        assert len(loader) == len(sampler) == 40
        loader.state_dict()
    assert lengths.reads - one_plan == 3 * one_plan  # the pass, and the counts of two epochs


def test_asking_for_totals_on_every_batch_walks_a_ramp_once():
    def calls_for_each_batch(batches):
        calls, parameter = [], torch.ones(1, requires_grad=True)
        loader = wrap(range(batches), lambda step: calls.append(step) or 1 + step % 2, tail="drop")
        for _ in loader:
            with accumulate([parameter], loader) as micro:
                micro.backward(parameter.sum(), 1)
            assert (len(loader), loader.total_steps(2)) == (batches, batches * 4 // 3)
        return len(calls) / batches

    assert calls_for_each_batch(240) < 1.5 * calls_for_each_batch(30)


def test_total_steps_follows_a_setting_that_its_function_reads():
    settings = {"steps": 2}
    loader = wrap(range(12), lambda step: settings["steps"])
    assert loader.total_steps() == 6
    settings["steps"] = 3
    assert loader.total_steps() == 4
