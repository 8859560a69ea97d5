"""`wrap(totals=)` and `metrics=` on two uneven ranks."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from accumctx import AccumulationError, WindowSampler, accumulate, wrap
from tests.support.launch import over
from tests.support.loaders import StatefulStream, Unsized
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    errors,
    joined,
    make_model,
    sample_loss,
    sgd,
    token_loss,
)
from tests.support.ranks import Collectives, mine, shards, windows_of
from tests.support.sharding import sharded

STEPS = 3
WRAPPERS = {"ddp": lambda: DDP(make_model()), "fsdp": sharded}
FEEDS = ["sized", "stream", "sampler"]


def uneven(*counts):
    """Batches with a fourth field, the mask of a rare task, which only rank 0 ever has.

    It is missing from one batch of the first window, and from the whole of the second.
    """
    hands = shards(*counts or (7, 4))
    for rank, hand in enumerate(hands):
        for place, batch in enumerate(hand):
            batch.append((batch[1] > 0) & (rank == 0 and place in (0, 2, 6)))
    return hands


def as_kind(kind, batches):
    if kind == "stateful stream":
        stream = StatefulStream()
        stream.batches = batches
        return stream
    return Unsized(batches) if kind == "stream" else batches


def feed(kind, **options):
    """This rank's loader, and the windows of a pass. One rank has only filler in the last."""
    hands = uneven()
    windows = windows_of(hands, STEPS)
    if kind != "sampler":
        return wrap(as_kind(kind, mine(hands)), STEPS, **options), windows
    data = TensorDataset(*joined(itertools.chain(*windows)))
    sampler = WindowSampler(data, 10, batch_size=2, shuffle=False)
    windows = [[data[start : start + 10]] for start in range(0, len(data), 10)]
    return wrap(DataLoader(data, batch_sampler=sampler), **options), windows


def count(batch):
    scores = batch[1][batch[2]]
    counted = {"queries": batch[1].numel(), "tokens": batch[2].sum()}
    counted |= {"sum": scores.sum(), "squares": scores.square().sum()}
    return counted | ({"rare": batch[3].sum()} if batch[3].any() else {})


# Each loss is written twice: on a whole window, and as one batch's share of that.


def detection(model, batch):
    """A class term over all queries, and a box term over those that were matched."""
    outputs = model(batch[0]).squeeze(-1)
    classes = F.binary_cross_entropy_with_logits(outputs, batch[2].double(), reduction="none")
    return classes, (outputs - batch[1]).abs()[batch[2]]


def whole_detr(model, batch):
    classes, boxes = detection(model, batch)
    return classes.mean() + 5 * boxes.mean()


def share_of_detr(model, batch, n):
    classes, boxes = detection(model, batch)
    return classes.sum() / n["queries"] + 5 * boxes.sum() / n["tokens"]


def whole_tasks(model, batch):
    each = errors(model, batch)
    return sum(each[mask].mean() for mask in batch[2:] if mask.any())


def share_of_tasks(model, batch, n):
    each = errors(model, batch)
    return each[batch[2]].sum() / max(n["tokens"], 1) + each[batch[3]].sum() / n.get("rare", 1)


def whole_policy(model, batch):
    scores = batch[1][batch[2]]
    advantages = (scores - scores.mean()) / scores.std(correction=0)
    return (model(batch[0]).squeeze(-1)[batch[2]].exp() * advantages).mean()


def share_of_policy(model, batch, n):
    mean = n["sum"] / n["tokens"]
    advantages = (batch[1][batch[2]] - mean) / math.sqrt(n["squares"] / n["tokens"] - mean**2)
    return (model(batch[0]).squeeze(-1)[batch[2]].exp() * advantages).sum() / n["tokens"]


LOSSES = {
    "detr": (whole_detr, share_of_detr),
    "tasks": (whole_tasks, share_of_tasks),
    "policy": (whole_policy, share_of_policy),
}


def block(model, loader, batch, optimizer, share=share_of_tasks, weight=None):
    with accumulate(model, loader) as micro:
        micro.backward(share(model, batch, micro.totals), weight, reduction="sum")
        micro.step(optimizer)
    return micro


def close_to(wanted):
    return pytest.approx(wanted, rel=1e-10, abs=1e-14)


def floats(mapping):
    return {name: float(value) for name, value in mapping.items()}


def assert_exact(model, loader, windows, loss="tasks"):
    """The weights, each window's loss, and the totals on every batch, over two passes."""
    whole, share = LOSSES[loss]
    wanted = big_batch(windows * 2, whole, log=(log := []))
    optimizer, losses = sgd(model), []
    for batch in itertools.chain(loader, loader):
        micro = block(model, loader, batch, optimizer, share)
        counted = floats(count(joined(windows[len(losses) % len(windows)])))
        assert dict(micro.totals) == close_to(counted), (micro.totals, counted)
        if micro.sync_gradients:
            losses.append(micro.window_loss.item())
    assert losses == close_to([loss for loss, _ in log])
    assert_same(model, wanted)


@over(*itertools.product(WRAPPERS, FEEDS, LOSSES))
def case_every_term_is_exact(wrapper, kind, loss):
    assert_exact(WRAPPERS[wrapper](), *feed(kind, totals=count), loss)


def case_a_group_and_no_wrapper():
    assert_exact(make_model(), *feed("stream", totals=count, group=dist.group.WORLD))


@over(("ddp", 7, 2), ("ddp", 1, 7), ("ddp", 4, 5), ("fsdp", 7, 2))
def case_a_dropped_tail_is_not_counted(wrapper, *counts):
    hands = uneven(*counts)
    loader = wrap(mine(hands), STEPS, tail="drop", totals=count)
    assert_exact(WRAPPERS[wrapper](), loader, windows_of(hands, STEPS, "drop"))


@over(*WRAPPERS)
def case_several_models_share_the_totals_but_not_their_metrics(wrapper):
    models, (loader, windows) = [WRAPPERS[wrapper]() for _ in LOSSES], feed("sized", totals=count)
    optimizers = [sgd(model) for model in models]
    for batch in loader:
        for model, optimizer, name in zip(models, optimizers, LOSSES, strict=True):
            with accumulate(model, loader) as micro:
                loss = LOSSES[name][1](model, batch, micro.totals)
                micro.backward(loss, metrics={name: 2}, reduction="sum")
                micro.step(optimizer)
            assert not micro.sync_gradients or floats(micro.window_metrics) == {name: 2}
    for model, (whole, _) in zip(models, LOSSES.values(), strict=True):
        assert_same(model, big_batch(windows, whole))


def case_no_rank_can_fill_a_window():
    model, loader = DDP(make_model()), wrap(mine(uneven(2, 1)), STEPS, tail="drop", totals=count)
    for batch in loader:
        micro = block(model, loader, batch, sgd(model))
        assert micro.is_filler
        assert not any(micro.totals.values())
    assert_same(model, make_model())


@over("sized", "stateful stream", "sampler")
def case_a_resume_from_every_micro_batch(kind):
    def run(saved=None, saves=None):
        model, loader = DDP(make_model()), feed(kind, totals=count)[0]
        optimizer = sgd(model)
        parts = model, optimizer, loader
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        for batch in loader:
            block(model, loader, batch, optimizer)
            if saves is not None:
                saves.append(copy.deepcopy([part.state_dict() for part in parts]))
        return model

    wanted = big_batch(feed(kind)[1], whole_tasks)
    assert_same(run(saves=(saves := [])), wanted)
    assert len(saves) >= 7
    for saved in saves:
        assert_same(run(saved), wanted)


# Leaving a batch out


def count_tokens(batch):
    return {"tokens": batch[2].sum()}


def share_of_tokens(model, batch, n):
    return errors(model, batch)[batch[2]].sum() / n["tokens"]


@over(*itertools.product(FEEDS[:2], [(0,), (1,), (0, 1), (3,), (3, 4)]))
def case_one_rank_may_skip_batches_whose_numbers_are_all_0(kind, places):
    hands, model = shards(7, 6), DDP(make_model())
    for place in places:
        hands[1][place][2].fill_(False)
    loader, optimizer = wrap(as_kind(kind, mine(hands)), STEPS, totals=count_tokens), sgd(model)
    for _ in range(2):
        for place, batch in enumerate(loader):
            if place not in mine([(), places]):
                block(model, loader, batch, optimizer, share_of_tokens)
    assert_same(model, big_batch(windows_of(hands, STEPS, passes=2), token_loss))


@over(
    *itertools.product(["ddp"], FEEDS[:2], ["continue"], [0, 1, 3]),
    *itertools.product(WRAPPERS, FEEDS[:1], ["weight 0"], [1, 2]),
)
def case_what_one_rank_leaves_out_raises_on_both(wrapper, kind, how, place):
    """That window makes no update, and a loop that catches the error goes on exactly."""
    model, (loader, windows) = WRAPPERS[wrapper](), feed(kind, totals=count)
    optimizer, faulty = sgd(model), place // STEPS
    for number, batch in enumerate(loader):
        leaves_out = number == place and dist.get_rank() == 1
        weight = 0 if leaves_out else len(batch[0])
        if leaves_out and how == "continue":
            continue
        if number == faulty * STEPS + STEPS - 1:
            with pytest.raises(AccumulationError, match="totals= had counted was left out"):
                block(model, loader, batch, optimizer, weight=weight)
        else:
            block(model, loader, batch, optimizer, weight=weight)
    assert_same(model, big_batch(windows[:faulty] + windows[faulty + 1 :], whole_tasks))


@over(
    *itertools.product(FEEDS, [(1,), (0, 1)], ["continue"], [2]),
    *itertools.product(["sized"], [(1,), (0, 1)], ["no backward"], [2]),
    *itertools.product(FEEDS[:2], [(1,)], ["continue"], [6]),  # filler, and the pass's last
)
def case_skipping_the_closing_batch_raises_on_both(kind, ranks, how, skipped):
    model, (loader, windows) = DDP(make_model()), feed(kind, totals=count)
    optimizer = sgd(model)

    def skip_once():
        for place, batch in enumerate(loader):
            if place != skipped or dist.get_rank() not in ranks:
                block(model, loader, batch, optimizer)
            elif how == "no backward":
                with accumulate(model, loader):
                    pass

    with pytest.raises(AccumulationError, match=r"closes (a|this) window"):
        skip_once()
    updates = windows[: skipped // STEPS]
    if len(ranks) == 2:  # the ranks are still in step, so another pass may follow
        for batch in loader:
            block(model, loader, batch, optimizer)
        updates += windows
    assert_same(model, big_batch(updates, whole_tasks))


def case_a_short_rank_may_skip_filler_in_mid_window():
    model, (loader, windows) = DDP(make_model()), feed("stream", totals=count)
    optimizer = sgd(model)
    for place, batch in enumerate(loader):
        if (dist.get_rank(), place) != (1, 4):
            block(model, loader, batch, optimizer)
    assert_same(model, big_batch(windows, whole_tasks))


def case_a_window_left_by_break_raises_once():
    model, (loader, windows) = DDP(make_model()), feed("sized", totals=count)
    for batch in itertools.islice(loader, 2):
        block(model, loader, batch, sgd(model))
    with pytest.raises(AccumulationError, match="left in mid-window"):
        assert_exact(model, loader, windows)
    assert_exact(model, loader, windows)


def case_a_break_on_one_rank_raises_on_both():
    model, (loader, _) = DDP(make_model()), feed("sized", totals=count)

    def train():
        for batch in itertools.chain(itertools.islice(loader, mine([STEPS, None])), loader):
            block(model, loader, batch, sgd(model))

    with pytest.raises(AccumulationError, match=r"out of step.*adding up totals"):
        train()


# Metrics


def metrics_of(each, batch):
    """From each token's error. A mean over nothing is NaN, and "rare" is then left out."""
    metrics = {
        "error": each[batch[2]].mean(),
        "size": (batch[0].abs().mean().item(), len(each)),
        "always": (each[batch[3]].mean(), batch[3].sum()),
        "never": (math.nan, 0),
    }
    return metrics | ({"rare": metrics["always"]} if batch[3].any() else {})


def whole_metrics(model, batch):
    each = errors(model, batch).detach()
    rare = each[batch[3]].mean() if batch[3].any() else 0
    means = {"error": each[batch[2]].mean(), "size": batch[0].abs().mean(), "always": rare}
    return floats(means | {"never": 0} | ({"rare": rare} if batch[3].any() else {}))


def loss_and_metrics(model, batch):
    each = errors(model, batch)
    return each[batch[2]].mean(), batch[2].sum(), metrics_of(each, batch)


def assert_metrics(model, loader, windows, backward):
    """Each closed window's metrics, and the weights, over two passes."""
    wanted, seen, optimizer = [], [], sgd(model)

    def whole(model, batch):
        wanted.append(whole_metrics(model, batch))
        return token_loss(model, batch)

    trained = big_batch(windows * 2, whole)
    for batch in itertools.chain(loader, loader):
        with accumulate(model, loader) as micro:
            backward(micro, batch)
            micro.step(optimizer)
        if micro.sync_gradients:
            assert not any(mean.requires_grad for mean in micro.window_metrics.values())
            seen.append(floats(micro.window_metrics))
    assert seen == [close_to(each) for each in wanted], (seen, wanted)
    assert_same(model, trained)


def plain_backward(model):
    def backward(micro, batch):
        loss, weight, metrics = loss_and_metrics(model, batch)
        micro.backward(loss, weight, metrics=metrics)

    return backward


@over(*itertools.product(WRAPPERS, FEEDS))
def case_metrics_are_exact(wrapper, kind):
    model = WRAPPERS[wrapper]()
    assert_metrics(model, *feed(kind), plain_backward(model))


@over(1, 2)
def case_a_paired_weight_counts_where_the_blocks_is_0(place):
    hands, model = uneven(), DDP(make_model())
    hands[0][place][2].fill_(False)
    loader = wrap(mine(hands), STEPS)
    assert_metrics(model, loader, windows_of(hands, STEPS), plain_backward(model))


def case_metrics_are_this_ranks_until_the_window_closes():
    model, loader = DDP(make_model()), wrap(mine(shards(6, 6)), STEPS)
    seen = []
    for place, batch in enumerate(loader):
        metrics = {"x": 2.0 * place} if place < STEPS and dist.get_rank() == 0 else None
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), metrics=metrics)
            micro.step(sgd(model))
        seen.append(floats(micro.window_metrics))
    assert seen == [*mine([[{"x": 0}, {"x": 1}], [{}, {}]]), {"x": 2}, {}, {}, {}], seen


@over(*itertools.product(WRAPPERS, [1, 2]))
def case_metrics_from_uneven_numbers_of_chunks(wrapper, rows):
    """FSDP's rank with fewer repeats a row, which must add to no metric."""
    model, size = WRAPPERS[wrapper](), mine([rows, 3 - rows])

    def backward(micro, batch):
        micro.backward_in_chunks(lambda chunk: loss_and_metrics(model, chunk), batch, size)

    assert_metrics(model, *feed("sized"), backward)


@over(*WRAPPERS)
def case_totals_with_uneven_numbers_of_chunks(wrapper):
    """A repeated row has weight 0, but is nothing that was counted and left out."""
    model, (loader, windows) = WRAPPERS[wrapper](), feed("sized", totals=count)
    optimizer = sgd(model)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward_in_chunks(
                lambda chunk: share_of_tasks(model, chunk, micro.totals),
                batch,
                mine([1, 3]),
                reduction="sum",
            )
            micro.step(optimizer)
    assert_same(model, big_batch(windows, whole_tasks))


@over(False, True)
def case_metrics_count_once_when_auto_starts_again_on_one_rank(counted):
    hands = [[joined(pair) for pair in chunked(hand, 2)] for hand in uneven()]
    model, calls, sizes = DDP(make_model()), itertools.count(), []

    def loss_fn(chunk):
        result = loss_and_metrics(model, chunk)
        # The first chunk has been added by then. The probe's calls have no graph.
        if dist.get_rank() == 0 and torch.is_grad_enabled() and next(calls) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    def backward(micro, batch):
        caps = {"lengths": [1] * len(batch[0]), "max_tokens": 3}
        micro.backward_in_chunks(loss_fn, batch, "auto", **caps, reduction="mean")
        sizes.append(micro.chunk_size)

    loader = wrap(mine(hands), totals=count if counted else None)
    assert_metrics(model, loader, windows_of(hands, 1), backward)
    assert (sizes[0] < 3) == (dist.get_rank() == 0), sizes


@over(*itertools.product(WRAPPERS, [False, True]))
def case_metrics_count_once_after_all_gather(wrapper, counted):
    model = WRAPPERS[wrapper]()

    def backward(micro, batch):
        each, *batch = micro.all_gather((errors(model, batch), *batch))
        metrics = metrics_of(each, batch)
        micro.backward(each[batch[2]].mean(), batch[2].sum(), metrics=metrics, reduction="mean")

    assert_metrics(model, *feed("sized", totals=count if counted else None), backward)


def case_gathered_and_local_batches_weigh_alike_in_a_metric():
    model = DDP(make_model())

    def backward(micro, batch):
        each = errors(model, batch)
        if micro.sync_gradients:
            each, *batch = micro.all_gather((each, *batch))
        micro.backward(each[batch[2]].mean(), batch[2].sum(), metrics=metrics_of(each, batch))

    assert_metrics(model, *feed("sized"), backward)


# Many names, and the collectives


def numbered(names, batch):
    """Rank 1 lacks every third name."""
    numbers = [n for n in range(names) if n % 3 or dist.get_rank() == 0]
    return {f'"größe" {n}': n * len(batch[0]) for n in numbers}


@over(11, 70)
def case_many_names(names):
    model = DDP(make_model())
    loader = wrap(mine(shards(6, 6)), STEPS, totals=lambda batch: numbered(names, batch))
    rows = iter([9, 8])  # of each rank, in each window
    for batch in loader:
        with accumulate(model, loader) as micro:
            metrics = {name: n / len(batch[0]) for name, n in numbered(names, batch).items()}
            micro.backward(sample_loss(model, batch), metrics=metrics, reduction="mean")
            micro.step(sgd(model))
        if micro.sync_gradients:
            own = next(rows)
            wanted = {f'"größe" {n}': n * own * (2 if n % 3 else 1) for n in range(names)}
            assert micro.totals == wanted
            assert floats(micro.window_metrics) == {f'"größe" {n}': n for n in range(names)}


def case_names_come_and_go():
    """In each window, a rank's names are known ones, new ones, both or none."""
    names = [("b", ""), ("b", "a"), ("", ""), ("c", "b"), ("a", "abd"), ("", "c"), ("e", "e")]
    model, batch = DDP(make_model()), mine(shards(2, 2))[0]
    values = [dict.fromkeys(mine(pair), mine([1, 4])) for pair in names]
    loader = wrap([(*batch, own) for own in values], totals=lambda batch: batch[-1])
    for batch, (first, second) in zip(loader, names, strict=True):
        with accumulate(model, loader) as micro:
            micro.backward(sample_loss(model, batch), 1, metrics=batch[-1], reduction="mean")
            micro.step(sgd(model))
        totals = {name: (name in first) + 4 * (name in second) for name in first + second}
        assert micro.totals == totals
        means = {name: total / (first + second).count(name) for name, total in totals.items()}
        assert floats(micro.window_metrics) == means


def collectives(seen):
    return sum(number for name, number in seen.counts.items() if "scalar" not in name)


def collectives_by_pass(kind, totals=None, metrics=lambda batch: None):
    model, (loader, _) = DDP(make_model()), feed(kind, totals=totals)
    optimizer, counts = sgd(model), []
    for _ in range(2):
        with Collectives() as seen:
            for batch in loader:
                with accumulate(model, loader) as micro:
                    loss = sample_loss(model, batch)
                    micro.backward(loss, metrics=metrics(batch), reduction="mean")
                    micro.step(optimizer)
                if dist.get_rank() == 0:
                    before = collectives(seen)
                    floats(micro.window_metrics), floats(micro.totals if totals else {})
                    assert collectives(seen) == before
        counts.append(collectives(seen))
    return counts


@over(("sized", 3, 0), ("stream", 3, 7), ("sampler", 4, 0))
def case_each_adds_one_collective_a_window_and_exchanges_new_names_once(kind, windows, polls):
    def added(**options):
        counts = collectives_by_pass(kind, **options)
        return [with_it - without for with_it, without in zip(counts, plain, strict=True)]

    def rare_metrics(batch):
        return metrics_of(batch[1], batch)

    plain = collectives_by_pass(kind)
    assert plain[1] == 1 + 2 * windows + polls, plain  # a pass's start; DDP's and ours; a stream's
    for options in (
        {"totals": count},
        {"totals": lambda batch: numbered(32, batch)},
        {"metrics": rare_metrics},
        {"metrics": lambda batch: numbered(32, batch)},
    ):
        for_names = 3 if "totals" in options else 2  # sizes and names; totals are then sent again
        assert (found := added(**options)) == [windows + for_names, windows], (options, found)


@over(*FEEDS)
def case_an_evaluation_on_one_rank_makes_no_collective(kind):
    model, (loader, windows) = DDP(make_model()), feed(kind, totals=count)
    other, _ = feed(kind, totals=count, group=dist.group.WORLD)
    optimizer = sgd(model)
    for batch in loader:
        block(model, loader, batch, optimizer)
        if dist.get_rank() == 0:
            with Collectives() as seen:
                assert all(len(list(iter(each))) >= 7 for each in (loader, other))
            assert not collectives(seen)
    assert_same(model, big_batch(windows, whole_tasks))
