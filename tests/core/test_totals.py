"""`wrap(totals=)`: each term of a loss has its own denominator, counted over the window."""

import contextlib
import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accumctx import AccumulationError, accumulate, wrap
from tests.support.oracle import (
    assert_same,
    big_batch,
    chunked,
    decay,
    distance,
    errors,
    joined,
    make_batches,
    make_loader,
    make_model,
    sgd,
    token_loss,
)
from tests.support.two_terms import count, share_of_loss, train, train_on, whole_loss

BATCHES = list(make_loader(17, 2))
WINDOWS = chunked(BATCHES, 3)
LEFT_OUT, SKIPPED = "had counted was left out", "closes a window was skipped"


def start(batches=BATCHES, steps=3, totals=count):
    model = make_model()
    return model, sgd(model), wrap(batches, steps, totals=totals)


def plainly_trained(model, big_batches, loss_fn):
    model, losses = copy.deepcopy(model), []
    optimizer = sgd(model)
    for batch in big_batches:
        optimizer.zero_grad()
        (loss := loss_fn(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def assert_trains_as(wanted, model, loader, share):
    optimizer, losses = sgd(model), []
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(share(model, batch, micro.totals), reduction="sum")
            if micro.step(optimizer):
                losses.append(micro.window_loss.item())
    assert_same(model, wanted[0])
    assert losses == pytest.approx(wanted[1], rel=1e-10)


# The losses that need it


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 6), (2, 3), (6, 1)])
def test_a_detection_loss_with_class_and_box_terms(batch_size, steps):
    """Query n is matched to box n, and the rest are of class 0, which counts for a tenth."""
    queries, class_weights = 4, torch.tensor([0.1, 1, 1], dtype=torch.float64)
    boxes_in = [3, 1, 0, 0, 4, 2, *[0] * 6, 1, 0, 2]  # none in the second window
    images = [
        (
            torch.randn(5).double(),
            {"labels": torch.randint(1, 3, (n,)), "boxes": torch.rand(n, 4).double()},
        )
        for n in boxes_in
    ]

    def loader(size):
        def collate(samples):
            return torch.stack([x for x, _ in samples]), [target for _, target in samples]

        return DataLoader(images, size, collate_fn=collate)

    def classes(targets):
        return torch.cat([F.pad(t["labels"], (0, queries - len(t["labels"]))) for t in targets])

    def terms(model, batch, reduction):
        outputs, wanted = model(batch[0]).view(-1, 7), classes(batch[1])
        boxes = torch.cat([target["boxes"] for target in batch[1]])
        return (
            F.cross_entropy(outputs[:, :3], wanted, class_weights, reduction=reduction),
            F.l1_loss(outputs[wanted > 0, 3:].sigmoid(), boxes, reduction="sum"),
            len(boxes),
        )

    def whole(model, batch):
        of_classes, of_boxes, boxes = terms(model, batch, "mean")
        return of_classes + 5 * of_boxes / max(boxes, 1)

    def totals(batch):
        wanted = classes(batch[1])
        return {"classes": class_weights[wanted].sum(), "boxes": (wanted > 0).sum()}

    def share(model, batch, n):
        of_classes, of_boxes, _ = terms(model, batch, "sum")
        return of_classes / n["classes"] + 5 * of_boxes / max(n["boxes"], 1)

    model = nn.Linear(5, queries * 7).double()
    wanted = plainly_trained(model, loader(6), whole)
    assert_trains_as(wanted, model, wrap(loader(batch_size), steps, totals=totals), share)


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 4), (2, 2), (4, 1)])
def test_tasks_that_are_missing_from_a_batch_and_from_a_window(batch_size, steps):
    labelled = ["ab", "a", "c", "bc", "a", "", "b", "ab", "", "", "c", "a", "abc"]
    masks = torch.tensor([[task in tasks for task in "abc"] for tasks in labelled])
    data = list(zip(torch.randn(13, 5).double(), torch.randn(13, 3).double(), masks, strict=True))

    def by_task(model, batch):
        squares = (model(batch[0]) - batch[1]).square()
        return {task: squares[batch[2][:, n], n] for n, task in enumerate("abc")}

    def whole(model, batch):
        return sum(each.mean() for each in by_task(model, batch).values() if len(each))

    def totals(batch):
        return dict(zip("abc", batch[2].sum(0), strict=True))

    def share(model, batch, n):
        return sum(each.sum() / max(n[task], 1) for task, each in by_task(model, batch).items())

    model = nn.Linear(5, 3).double()
    wanted = plainly_trained(model, DataLoader(data, 4), whole)
    loader = wrap(DataLoader(data, batch_size), steps, totals=totals)
    assert_trains_as(wanted, model, loader, share)


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 6), (2, 3), (6, 1)])
def test_advantages_whitened_over_the_window(batch_size, steps):
    def log_probabilities(model, batch):
        return F.logsigmoid(model(batch[0]).squeeze(-1))[batch[2]]

    def whole(model, batch):
        advantages = batch[1][batch[2]]
        white = (advantages - advantages.mean()) / advantages.std()
        return -(white * log_probabilities(model, batch)).mean()

    def totals(batch):
        advantages = batch[1][batch[2]]
        return {"n": len(advantages), "sum": advantages.sum(), "squares": advantages.square().sum()}

    def share(model, batch, t):
        mean = t["sum"] / t["n"]
        deviation = math.sqrt((t["squares"] - t["n"] * mean**2) / (t["n"] - 1))
        white = (batch[1][batch[2]] - mean) / deviation
        return -(white * log_probabilities(model, batch)).sum() / t["n"]

    wanted = plainly_trained(make_model(), make_loader(17, 6), whole)
    loader = wrap(make_loader(17, batch_size), steps, totals=totals)
    assert_trains_as(wanted, make_model(), loader, share)


def test_one_weight_cannot_do_for_the_loss_that_these_tests_share():
    model, optimizer, loader = start(totals=None)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(whole_loss(model, batch), batch[2].sum())
            micro.step(optimizer)
    assert distance(model, big_batch(WINDOWS, whole_loss)) > 1e-3


# micro.totals


def totals_seen(batches, steps, totals):
    weight, loader, seen = (
        torch.ones(1, requires_grad=True),
        wrap(batches, steps, totals=totals),
        [],
    )
    for _ in loader:
        with accumulate([weight], loader) as micro:
            micro.backward(weight.sum(), 1, reduction="sum")
        seen.append(micro.totals)
    return seen


def test_totals_are_read_only_floats_with_the_names_of_all_the_windows_batches():
    batches = [
        {"a": 1, "b": torch.tensor([2])},
        {},
        {"a": np.float32(-0.5), "c": np.array([[3]]), "d": True},
        {"e": torch.tensor(4.0, requires_grad=True), "f": torch.tensor(False)},
    ]
    seen = totals_seen(batches, 3, dict)
    assert seen == [{"a": 0.5, "b": 2, "c": 3, "d": 1}] * 3 + [{"e": 4, "f": 0}]
    assert {type(value) for totals in seen for value in totals.values()} == {float}
    with pytest.raises(TypeError):
        seen[0]["a"] = 1


def test_totals_are_not_rounded_to_the_dtype_of_what_was_counted():
    batches = [torch.tensor(2.0**24), torch.tensor(1.0)]
    assert totals_seen(batches, 2, lambda batch: {"n": batch})[0]["n"] == 2**24 + 1


@pytest.mark.parametrize(
    ("counted", "error", "message"),
    [
        (3, TypeError, "mapping of names"),
        (None, TypeError, "mapping of names"),
        ({0: 1}, TypeError, "mapping of names"),
        ({"n": "3"}, TypeError, r"totals\['n'\] must be a number"),
        ({"n": None}, TypeError, r"totals\['n'\] must be a number"),
        ({"n": 1j}, TypeError, r"totals\['n'\] must be a number"),
        ({"n": torch.ones(2)}, ValueError, r"totals\['n'\].*shape \(2,\)"),
        ({"n": math.inf}, ValueError, "inf for 'n'"),
        ({"n": torch.tensor(math.nan)}, ValueError, "nan for 'n'"),
    ],
)
def test_a_bad_count_raises_before_its_window_and_a_resume_loses_nothing(counted, error, message):
    model, optimizer, loader = start(totals=lambda b: counted if b is BATCHES[4] else count(b))
    with pytest.raises(error, match=message):
        for batch in loader:
            train_on(model, loader, batch, optimizer)
    assert batch is BATCHES[2]
    mended = wrap(BATCHES, 3, totals=count)
    mended.load_state_dict(loader.state_dict())
    for batch in mended:
        train_on(model, mended, batch, optimizer)
    assert_same(model, big_batch(WINDOWS, whole_loss))


def test_bad_arguments():
    with pytest.raises(ValueError, match="tail='step' or tail='drop'"):
        wrap(BATCHES, 3, tail="carry", totals=count)
    with pytest.raises(TypeError, match="totals must be a function"):
        wrap(BATCHES, 3, totals={"tokens": 3})


def test_totals_on_a_loader_without_them():
    model, _, loader = start(totals=None)
    with pytest.raises(AccumulationError, match=r"wrap\(loader, steps, totals="):
        for batch in loader:
            train_on(model, loader, batch, None)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_loader_counts_too(duplicate):
    assert_same(train(duplicate(start()[2]))[0], big_batch(WINDOWS, whole_loss))


# reduction


@pytest.mark.parametrize("in_chunks", [False, True])
def test_the_reduction_must_be_written_out_and_the_error_loses_nothing(in_chunks):
    def backward(micro, batch, **options):
        if in_chunks:
            micro.backward_in_chunks(
                lambda chunk: share_of_loss(model, chunk, micro.totals), batch, 1, **options
            )
        else:
            micro.backward(share_of_loss(model, batch, micro.totals), **options)

    model, optimizer, loader = start()
    for batch in loader:
        with accumulate(model, loader) as micro:
            for options in ({}, {"reduction": None}):
                with pytest.raises(AccumulationError, match='Pass reduction="sum"'):
                    backward(micro, batch, **options)
            backward(micro, batch, reduction="sum")
            micro.step(optimizer)
    assert_same(model, big_batch(WINDOWS, whole_loss))


@pytest.mark.parametrize(("totals", "reduction"), [(count, "mean"), (None, None)])
def test_a_mean_stays_a_mean(totals, reduction):
    model, optimizer, loader = start(totals=totals)
    for batch in loader:
        with accumulate(model, loader) as micro:
            micro.backward(token_loss(model, batch), batch[2].sum(), reduction=reduction)
            micro.step(optimizer)
    assert_same(model, big_batch(WINDOWS, token_loss))


# Beside the other features


@pytest.mark.parametrize("stepping", ["micro", "gate", "by hand"])
def test_a_backward_for_each_term_and_each_way_to_step(stepping):
    model, optimizer, loader = start()
    scheduler = decay(optimizer)
    if stepping == "gate":
        optimizer, scheduler = loader.gate(optimizer, scheduler)
    for batch in loader:
        with accumulate(model, loader) as micro:
            squares, n = errors(model, batch), micro.totals
            first = squares[batch[2]].sum() / n["tokens"]
            micro.backward(first, reduction="sum", retain_graph=True)
            micro.backward(squares[:, -1].sum() / n["samples"], reduction="sum")
        if stepping == "micro":
            micro.step(optimizer, scheduler)
        elif stepping == "gate" or micro.sync_gradients:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert_same(model, big_batch(WINDOWS, whole_loss, schedule=decay))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("steps", "chunk_size"), [(2, None), (2, 1), (2, 2), (1, 4), (1, "auto")])
def test_chunks_a_scaler_and_clipping(steps, chunk_size, scaled):
    def loss_fn(chunk):
        loss = share_of_loss(model, chunk, micro.totals)
        if chunk_size == "auto" and len(chunk[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return loss

    model, optimizer, loader = start(make_loader(17, 6 // steps), steps)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=1)
    for batch in loader:
        with accumulate(model, loader, scaler=scaler) as micro:
            if chunk_size is None:
                micro.backward(loss_fn(batch), reduction="sum")
            else:
                micro.backward_in_chunks(loss_fn, batch, chunk_size, reduction="sum")
            micro.step(optimizer, max_grad_norm=0.5)
    assert_same(model, big_batch(WINDOWS, whole_loss, clip=0.5))


def test_forward_in_chunks():
    model, optimizer, loader = start(make_loader(17, 6), 1)
    for batch in loader:
        with accumulate(model, loader) as micro:
            loss = share_of_loss(
                lambda x: micro.forward_in_chunks(model, x, 4), batch, micro.totals
            )
            micro.backward(loss, reduction="sum")
            micro.step(optimizer)
    assert_same(model, big_batch(WINDOWS, whole_loss))


def test_two_models_share_one_count_and_one_may_sit_out_a_whole_window():
    counted = []
    first, optimizer, loader = start(totals=lambda batch: counted.append(batch) or count(batch))
    second = make_model(1)
    other = sgd(second)
    for place, batch in enumerate(loader):
        train_on(first, loader, batch, optimizer)
        if place // 3 != 1:
            train_on(second, loader, batch, other)
    assert len(counted) == len(BATCHES)
    assert_same(first, big_batch(WINDOWS, whole_loss))
    assert_same(second, big_batch(WINDOWS[::2], whole_loss, make_model(1)))


# Leaving out what was counted

scalers = pytest.mark.parametrize("scaled", [False, True])


@scalers
@pytest.mark.parametrize(
    ("how", "bad"),
    [
        *((how, bad) for how in ("continue", "empty block", "exception") for bad in (0, 3, 4)),
        *((how, bad) for how in ("weight", "chunk") for bad in (0, 4, 5)),
    ],
)
def test_leaving_a_batch_out_raises_and_costs_only_its_window(how, bad, scaled):
    def loss_fn(chunk):
        is_left_out = place == bad and chunk[0][0].equal(batch[0][0])
        return share_of_loss(model, chunk, micro.totals), 0 if is_left_out else None

    model, optimizer, loader = start()
    scaler, raised = torch.amp.GradScaler("cpu", enabled=scaled), []
    for place, batch in enumerate(loader):
        if (place, how) == (bad, "continue"):
            continue
        try:
            with contextlib.suppress(OSError), accumulate(model, loader, scaler=scaler) as micro:
                if (place, how) == (bad, "exception"):
                    raise OSError
                if how == "chunk":
                    micro.backward_in_chunks(loss_fn, batch, 1, reduction="sum")
                elif (place, how) != (bad, "empty block"):
                    micro.backward(*loss_fn(batch), reduction="sum")
                micro.step(optimizer)
        except AccumulationError as error:
            assert LEFT_OUT in str(error)
            assert all(param.grad is None for param in model.parameters())
            raised.append(place)
    assert raised == [bad // 3 * 3 + 2]
    assert_same(model, big_batch([w for n, w in enumerate(WINDOWS) if n != bad // 3], whole_loss))


@scalers
def test_a_step_after_the_error_has_been_caught_makes_no_update(scaled):
    model, optimizer, loader = start()
    scaler, updates = torch.amp.GradScaler("cpu", enabled=scaled), []
    for place, batch in enumerate(loader):
        with accumulate(model, loader, scaler=scaler) as micro:
            with contextlib.suppress(AccumulationError):
                micro.backward(
                    share_of_loss(model, batch, micro.totals), place != 4, reduction="sum"
                )
            if micro.step(optimizer):
                updates.append(place)
    assert updates == [2, 8]
    assert_same(model, big_batch(WINDOWS[::2], whole_loss))


def test_a_block_that_failed_before_its_backward_may_be_tried_again():
    model, optimizer, loader = start()
    for batch in loader:
        with contextlib.suppress(OSError), accumulate(model, loader):
            raise OSError
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(WINDOWS, whole_loss))


def tokens(batch):
    return {"tokens": batch[2].sum()}


def with_no_tokens_in(*places):
    batches = make_batches(6)
    for place in places:
        batches[place][2].zero_()
    return batches


@pytest.mark.parametrize(
    ("how", "empty"),
    [("continue", [0, 4]), ("weight", [0, 2, 4]), ("weight", [3, 4, 5]), ("chunk", [1, 5])],
)
def test_a_batch_whose_numbers_are_all_0_may_be_left_out(how, empty):
    def loss_fn(chunk):
        return errors(model, chunk)[chunk[2]].sum() / micro.totals["tokens"], chunk[2].sum()

    batches = with_no_tokens_in(*empty)
    model, optimizer, loader = start(batches, totals=tokens)
    for batch in loader:
        if how == "continue" and not batch[2].any():
            continue
        with accumulate(model, loader) as micro:
            if how == "chunk":
                micro.backward_in_chunks(loss_fn, batch, 1, reduction="sum")
            else:
                micro.backward(*loss_fn(batch), reduction="sum")
            micro.step(optimizer)
    windows = [window for window in chunked(batches, 3) if joined(window)[2].any()]
    assert_same(model, big_batch(windows, token_loss))


def test_numbers_that_cancel_are_not_all_0():
    weight, loader = torch.ones(1, requires_grad=True), wrap([-1, 1], 2, totals=lambda n: {"n": n})
    with pytest.raises(AccumulationError, match=LEFT_OUT):
        for number in loader:
            with accumulate([weight], loader) as micro:
                micro.backward(weight.sum(), number > 0, reduction="sum")


@pytest.mark.parametrize("bad", [1, 2])
def test_one_of_two_models_may_not_leave_a_batch_out(bad):
    first, optimizer, loader = start()
    second = make_model(1)
    other = sgd(second)
    with pytest.raises(AccumulationError, match=SKIPPED if bad == 2 else LEFT_OUT):
        for place, batch in enumerate(loader):
            train_on(first, loader, batch, optimizer)
            if place != bad:
                train_on(second, loader, batch, other)
    for batch in loader:
        train_on(first, loader, batch, optimizer)
        train_on(second, loader, batch, other)
    assert_same(first, big_batch(WINDOWS[:1] + WINDOWS, whole_loss))
    assert_same(second, big_batch(WINDOWS, whole_loss, make_model(1)))


# Windows never join


@pytest.mark.parametrize("bad", [2, 5])
@pytest.mark.parametrize("how", ["continue", "empty block", "step"])
def test_skipping_the_closing_batch_raises_even_if_its_numbers_are_0(how, bad):
    model, optimizer, loader = start(with_no_tokens_in(bad), totals=tokens)
    with pytest.raises(AccumulationError, match=SKIPPED):
        for place, batch in enumerate(loader):
            if (place, how) == (bad, "continue"):
                continue
            with accumulate(model, loader) as micro:
                if place != bad:
                    micro.backward(token_loss(model, batch), batch[2].sum(), reduction="mean")
                if place != bad or how == "step":
                    micro.step(optimizer)
    assert place == bad
    assert all(param.grad is None for param in model.parameters())
    assert_same(model, big_batch(chunked(make_batches(6), 3)[: bad // 3], token_loss))


@scalers
@pytest.mark.parametrize("how", ["empty block", "step"])
def test_going_on_after_a_closing_block_with_no_backward(how, scaled):
    model, optimizer, loader = start()
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for place, batch in enumerate(loader):
        if place != 5:
            train_on(model, loader, batch, optimizer, scaler=scaler)
        else:
            with pytest.raises(AccumulationError, match=SKIPPED):
                with accumulate(model, loader, scaler=scaler) as micro:
                    if how == "step":
                        micro.step(optimizer)
    assert loader.state.global_step == 3
    assert_same(model, big_batch(WINDOWS[::2], whole_loss))


@pytest.mark.parametrize("then", ["a new pass", "a resume"])
def test_going_on_after_continue_on_the_closing_batch(then):
    model, optimizer, loader = start()
    with pytest.raises(AccumulationError, match=SKIPPED):
        for place, batch in enumerate(loader):
            if place != 5:
                train_on(model, loader, batch, optimizer)
    if then == "a resume":
        loader.load_state_dict(loader.state_dict())
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    rest = WINDOWS[2:] if then == "a resume" else WINDOWS
    assert_same(model, big_batch(WINDOWS[:1] + rest, whole_loss))


def break_after(batches, model, loader, optimizer, **block):
    for place, batch in enumerate(loader):
        if place == batches:
            break
        train_on(model, loader, batch, optimizer, **block)


@scalers
@pytest.mark.parametrize("batches", [4, 5])
def test_the_pass_after_a_break_in_mid_window_raises_once(batches, scaled):
    model, optimizer, loader = start()
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    break_after(batches, model, loader, optimizer, scaler=scaler)
    for place, batch in enumerate(loader):
        if place == 0:
            with pytest.raises(AccumulationError, match=r"call optimizer.zero_grad\(\) afterwards"):
                train_on(model, loader, batch, optimizer, scaler=scaler)
        train_on(model, loader, batch, optimizer, scaler=scaler)
    assert loader.state.global_step == 4
    assert_same(model, big_batch(WINDOWS[:1] + WINDOWS, whole_loss))


@pytest.mark.parametrize("batches", [0, 3])
def test_break_between_windows_needs_no_warning(batches):
    model, optimizer, loader = start()
    break_after(batches, model, loader, optimizer)
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(WINDOWS[: batches // 3] + WINDOWS, whole_loss))


def test_a_save_in_the_pass_after_a_break_does_not_bring_the_discarded_window_back():
    model, optimizer, loader = start()
    break_after(4, model, loader, optimizer)
    optimizer.zero_grad()
    break_after(1, model, loader, optimizer)
    loader.load_state_dict(loader.state_dict())
    for batch in loader:
        train_on(model, loader, batch, optimizer)
    assert_same(model, big_batch(WINDOWS[:1] + WINDOWS, whole_loss))
