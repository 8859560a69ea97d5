"""`backward_in_chunks`, `forward_in_chunks` and `all_gather` on two ranks."""

import copy
import functools
import itertools
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import AccumulationError, accumulate, wrap
from tests.support.hidden_states import (
    LOSSES,
    LanguageModel,
    chunked_head,
    cross_entropy,
    head_of,
    log_probabilities,
    whole_head,
    with_totals,
)
from tests.support.launch import over
from tests.support.models import Lookup, Recomputed, compiled, deep, normed
from tests.support.oracle import assert_same, big_batch, flat, make_model, sgd, token_loss
from tests.support.ranks import Collectives, count_reductions, mine, windows_of
from tests.support.sharding import sharded, tensor_parallel
from tests.support.uneven_chunks import (
    CHUNK,
    HANDS,
    Counting,
    Encoder,
    assert_matches,
    backward_in_chunks,
    chunked_contrastive,
    contrastive,
    hands_of,
    info_nce,
    per_sample,
    per_token,
    plain_contrastive,
    run,
    summed,
    whole_batches,
)

DDP_OPTIONS = {
    "ddp": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True},
    "unused views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "static": {"static_graph": True},
}
WINDOWS = len(HANDS[0])  # at steps=1
OWN_ROWS = sum(len(batch[0]) for batch in HANDS[0])


def distributed(kind, start):
    """A copy of the model on the ranks, and what `run` needs to know of it."""
    model = copy.deepcopy(start)
    if kind == "group":
        return model, {"group": dist.group.WORLD}
    if kind.startswith("hsdp"):  # two replicas of one shard, or one of two
        shape = (2, 1) if "replicas" in kind else (1, 2)
        return sharded(init_device_mesh("cpu", shape, mesh_dim_names=("r", "s")), model), {}
    if kind.startswith("fsdp"):
        return sharded(model=model), {"sync_every_batch": False} if "held" in kind else {}
    if kind == "every batch":
        return DDP(model), {"sync_every_batch": True}
    return DDP(model, **DDP_OPTIONS[kind]), {}


def make_scaler(enabled=True):
    return torch.amp.GradScaler("cpu", growth_interval=1, enabled=enabled)


def assert_buffers_moved_once(model):
    """Rank 0 has no filler, and DDP keeps its buffers."""
    (rows,) = model.buffers()
    assert dist.get_rank() or rows == OWN_ROWS, rows


# backward_in_chunks with fixed caps

KINDS = ["ddp", "every batch", "unused", "views", "group", "fsdp", "fsdp held"]


@over(
    *itertools.product(KINDS, [2], [True]),
    *itertools.product(["ddp", "group", "fsdp", "fsdp held", "hsdp replicas"], [1], [False]),
)
def case_fixed_caps(kind, steps, scaled):
    model, options = distributed(kind, Counting())
    block = backward_in_chunks(sort=scaled)
    log = run(model, block, steps=steps, scaler=make_scaler(scaled), **options)
    assert_matches(model, log, whole_batches(Counting(), per_token, HANDS, steps))


@over(("ddp", "mean"), ("ddp", "sum"), ("fsdp", "mean"))
def case_no_weight_is_given(kind, reduction):
    loss_fn = per_sample if reduction == "mean" else summed
    model, _ = distributed(kind, make_model())
    log = run(model, backward_in_chunks(loss_fn, reduction=reduction), steps=2)
    assert_matches(model, log, whole_batches(make_model(), loss_fn, HANDS, 2, reduction=reduction))


@over(("ddp", CHUNK), ("ddp", "auto"), ("group", CHUNK), ("fsdp", CHUNK), ("fsdp held", CHUNK))
def case_a_first_or_last_chunk_with_no_scored_token(kind, size):
    """Its loss and its gradients are NaN."""
    hands = copy.deepcopy(HANDS)
    hands[0][0][2][12:] = hands[1][0][2][:4] = hands[0][1][2][:] = False
    model, options = distributed(kind, make_model())
    log = run(model, backward_in_chunks(size=size), mine(hands), **options)
    assert_matches(model, log, whole_batches(make_model(), per_token, hands, 1))


@over((1, None, WINDOWS), (2, None, 3), (2, True, WINDOWS))
def case_one_round_of_reductions_overlaps_the_last_chunk(steps, every_batch, rounds):
    model, events = DDP(Counting()), []
    calls = count_reductions(model)
    # A reduction after the chunks would take a backward of its own, which this hook would see.
    model.module[0].bias.register_hook(lambda _: events.append("backward"))

    def loss_fn(model, chunk):
        events.extend(["forward"] * torch.is_grad_enabled())
        return per_token(model, chunk)

    run(model, backward_in_chunks(loss_fn), steps=steps, sync_every_batch=every_batch)
    assert len(calls) == rounds, calls
    assert events == ["forward", "backward"] * (len(events) // 2), events
    assert_buffers_moved_once(model)


def case_fsdp_ranks_run_as_many_chunks():
    model, rows = sharded(), []

    def loss_fn(model, chunk):
        rows.extend([len(chunk[0])] * torch.is_grad_enabled())
        return per_token(model, chunk)

    run(model, backward_in_chunks(loss_fn), mine(HANDS)[:1])
    assert rows == mine([[4, 3, 3, 3], [4, 2, 2, 2]]), rows


@over(
    *itertools.product(["ddp", "every batch", "group", "fsdp"], [CHUNK], [3]),
    *itertools.product(["ddp", "every batch"], ["auto"], [1]),
    *itertools.product(["ddp", "every batch", "group", "fsdp"], ["forward"], [3]),
)
def case_sums_in_fp32(kind, size, steps):
    """Whole numbers this small are exact in bf16. One rank has a single chunk in each batch."""
    torch.manual_seed(0)
    hands = [[torch.randint(4, (rows, 2)).bfloat16() for _ in range(steps)] for rows in (12, 4)]
    model, options = distributed(kind, nn.Sequential(nn.Linear(2, 2, bias=False)).bfloat16())
    loader = wrap(mine(hands), steps, group=options.pop("group", None))
    for batch in loader:
        with accumulate(model, loader, sum_dtype=torch.float32, **options) as micro:

            def loss_fn(chunk):
                if size == "auto" and len(chunk) > CHUNK:
                    raise torch.OutOfMemoryError
                return model(chunk).sum()

            if size == "forward":
                micro.backward(micro.forward_in_chunks(model, batch, CHUNK).sum(), reduction="sum")
            else:
                micro.backward_in_chunks(loss_fn, batch, size, reduction="sum")
    wanted = torch.cat([*hands[0], *hands[1]]).double().sum(0).tolist() * 2
    found = flat([param.grad for param in model.parameters()]).tolist()
    assert found == wanted, (found, wanted)


class Routed(nn.ModuleList):
    """One branch for all rows, one for marked rows only, and one for none."""

    def __init__(self):
        super().__init__(make_model(seed) for seed in range(3))

    def forward(self, x):
        output, marked = self[0](x), x[:, :1, :1] == 9
        return output + marked * self[1](x) if marked.any() else output


@over(
    *itertools.product(["unused", "unused views"], ["fixed", "auto", "forward"]), ("group", "fixed")
)
def case_unused_parameters_keep_none(kind, method):
    """The second branch is used in one early chunk of one rank. Momentum would show a zero."""
    hands = copy.deepcopy(HANDS)
    hands[0][0][0][0, 0, 0] = hands[1][2][0][0, 0, 0] = 9
    model, options = distributed(kind, Routed())
    cut, loss_fn = {
        "fixed": (backward_in_chunks(), per_token),
        "auto": (backward_in_chunks(runs_out("backward"), "auto"), per_token),
        "forward": (chunked_contrastive, contrastive),
    }[method]

    def block(micro, model, batch):
        cut(micro, model, batch)
        assert [param.grad for param in model.parameters()][8:] == [None] * 4

    log = run(model, block, mine(hands), **options)
    assert_matches(model, log, whole_batches(Routed(), loss_fn, hands, 1))


@over(*itertools.product(["ddp", "unused"], ["fixed", "auto", "forward"]), ("group", "fixed"))
def case_sparse_embeddings(kind, method):
    block, loss_fn = {
        "fixed": (backward_in_chunks(), per_token),
        "auto": (backward_in_chunks(runs_out("backward"), "auto"), per_token),
        "forward": (chunked_contrastive, contrastive),
    }[method]
    model, options = distributed(kind, Lookup(sparse=True))
    log = run(model, block, **options)
    assert_matches(model, log, whole_batches(Lookup(sparse=False), loss_fn, HANDS, 1))


# chunk_size="auto"


def out_of_memory(*_):
    raise torch.OutOfMemoryError("the test's own")


def runs_out(where, rank=0, most_rows=CHUNK):
    """A loss for which one rank has too little memory."""

    def loss_fn(model, chunk):
        if dist.get_rank() != rank or len(chunk[0]) <= most_rows:
            return per_token(model, chunk)
        if where == "before the forward":
            out_of_memory()
        first_layer = next(m for m in model.modules() if isinstance(m, nn.Linear))

        def hook(module, inputs, output):
            if where == "forward":
                out_of_memory()
            output.register_hook(out_of_memory)  # by then the last layer has its gradient

        with first_layer.register_forward_hook(hook):
            return per_token(model, chunk)

    return loss_fn


@over(
    ("ddp", "before the forward", 1, False),
    ("ddp", "forward", 0, False),
    ("ddp", "forward", 1, True),
    ("ddp", "backward", 0, True),
    ("every batch", "backward", 1, False),
    ("views", "backward", 1, True),
    ("group", "backward", 0, True),
)
def case_one_rank_runs_out(kind, where, rank, scaled):
    model, options = distributed(kind, Counting())
    calls, sizes = [] if kind == "group" else count_reductions(model), []

    def block(micro, model, batch):
        backward_in_chunks(runs_out(where, rank), "auto")(micro, model, batch)
        sizes.append(micro.chunk_size)

    log = run(model, block, scaler=make_scaler(scaled), **options)
    assert_matches(model, log, whole_batches(Counting(), per_token, HANDS, 1))
    if dist.get_rank() == rank:
        assert max(sizes) <= CHUNK, sizes
    else:
        assert sizes[:3] == [len(batch[0]) for batch in mine(HANDS)[:3]], sizes
    assert kind == "group" or len(calls) == WINDOWS, calls
    assert_buffers_moved_once(model)


def case_filler_runs_out():
    model, on_filler = DDP(Counting()), backward_in_chunks(runs_out("backward", 1, 1), "auto")

    def block(micro, model, batch):
        (on_filler if micro.is_filler else backward_in_chunks(size="auto"))(micro, model, batch)
        assert not micro.is_filler or micro.chunk_size == 1

    assert_matches(model, run(model, block), whole_batches(Counting(), per_token, HANDS, 1))


@over(("ddp", "forward"), ("ddp", "another error"), ("unused", "backward"), ("group", "backward"))
def case_one_rank_gives_up_and_all_raise(kind, where):
    """A loop that catches the error loses that window, and no other."""

    def broken(model, chunk):
        return 1 / 0 if dist.get_rank() == 1 else per_token(model, chunk)

    failing, error = runs_out(where, 1, 0), torch.OutOfMemoryError
    if where == "another error":
        failing, error = broken, ZeroDivisionError
    expected = mine([(AccumulationError, "Rank 1 raised an error"), (error, None)])
    model, options = distributed(kind, Counting())
    loader, optimizer = wrap(mine(HANDS), **options), sgd(model)
    for place, batch in enumerate(loader):
        if place == 1:
            with pytest.raises(expected[0], match=expected[1]), accumulate(model, loader) as micro:
                backward_in_chunks(failing, "auto")(micro, model, batch)
            continue
        with accumulate(model, loader) as micro:
            backward_in_chunks(size="auto")(micro, model, batch)
            micro.step(optimizer)
    first, _, *rest = windows_of(HANDS, 1)
    assert_same(model, big_batch([first, *rest], token_loss))


# Refusals


@over(
    ("static", "fixed", "without static_graph"),
    ("static", "auto", "without static_graph"),
    ("fsdp", "auto", "Pass a number"),
    ("tensor parallel", "auto", "Pass a number"),
    ("ddp", "auto in a longer window", "its whole window"),
)
def case_refused(kind, method, message):
    if kind == "tensor parallel":
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        model, options = tensor_parallel(mesh["tp"]), {"group": mesh["dp"].get_group()}
    else:
        model, options = distributed(kind, make_model())
    options |= {"steps": 2} if "longer" in method else {}
    block = backward_in_chunks(size="auto" if "auto" in method else CHUNK)
    with pytest.raises(AccumulationError, match=message):
        run(model, block, **options)
    assert_same(model, make_model())


def leaves_a_side_loss(micro, model, batch):
    def encode(x):
        outputs = model(x)
        side_losses.append(outputs.square().mean())
        return outputs

    side_losses = []
    micro.backward(micro.forward_in_chunks(encode, batch[0], CHUNK).mean() + side_losses[-1])


def differentiates(micro, model, batch):
    outputs = micro.forward_in_chunks(model, x := batch[0].clone().requires_grad_(), CHUNK)
    torch.autograd.grad(outputs.sum(), x)


def sums_its_own_rows(micro, model, batch):
    keys = micro.all_gather(queries := model(batch[0]))
    micro.backward((queries.flatten(1) @ keys.flatten(1).T).sum(), reduction="sum")


class SyncedOnTheHost(nn.SyncBatchNorm):
    """It has a collective in each forward, as torch's own has, which needs a GPU."""

    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        return x - mean


def synced():
    return nn.Sequential(make_model(), SyncedOnTheHost(1, affine=False))


REFUSALS = {
    "negatives": (make_model, backward_in_chunks(contrastive), "do not add up"),
    "norm, backward": (normed, backward_in_chunks(), "BatchNorm"),
    "norm, auto": (normed, backward_in_chunks(runs_out("forward"), "auto"), "BatchNorm"),
    "norm, forward": (normed, chunked_contrastive, "BatchNorm"),
    "synced, backward": (synced, backward_in_chunks(), "BatchNorm"),
    "synced, forward": (synced, chunked_contrastive, "BatchNorm"),
    "side loss": (make_model, leaves_a_side_loss, "last chunk"),
    "local sum": (make_model, sums_its_own_rows, "local loss.*must be a mean"),
    "autograd.grad": (make_model, differentiates, "only micro.backward"),
}


@over(
    *itertools.product(
        ["ddp", "fsdp"], ["negatives", "norm, backward", "norm, forward", "side loss", "local sum"]
    ),
    *itertools.product(["group"], ["synced, backward", "synced, forward"]),
    ("ddp", "norm, auto"),
    ("fsdp", "autograd.grad"),
)
def case_both_raise_though_only_one_has_several_chunks(kind, refusal):
    make, block, message = REFUSALS[refusal]
    warnings.filterwarnings("ignore", "BatchNorm in training mode")  # of the split over ranks
    model, options = distributed(kind, make())
    with pytest.raises(AccumulationError, match=message):
        run(model, block, mine(hands_of([12], [4])), **options)
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    assert_same(model, make())


def case_a_refusal_outlasts_a_new_attempt():
    """The first two chunks do not add up, and then the third does not fit."""
    calls = []

    def loss_fn(model, chunk):
        if torch.is_grad_enabled():
            calls.append(len(chunk[0]))
            if calls[-1] > 4 or calls == [16, 8, 4, 4, 4]:
                out_of_memory()
        return contrastive(model, chunk)

    with pytest.raises(AccumulationError, match="do not add up"):
        run(DDP(make_model()), backward_in_chunks(loss_fn, "auto"), mine(hands_of([16], [16])))


def case_fsdp_goes_on_if_one_rank_has_no_room_for_the_probes_logits():
    def run_out(module, inputs):
        if len(inputs[0]) > CHUNK and dist.get_rank():
            out_of_memory()

    model = sharded()
    model[2].register_forward_pre_hook(run_out)
    log = run(model, backward_in_chunks())
    assert_matches(model, log, whole_batches(make_model(), per_token, HANDS, 1))


# Hidden states


def language_model(kind, tied):
    model = LanguageModel(tied=tied)
    if "sdp" not in kind:
        return distributed(kind, model)
    mesh = init_device_mesh("cpu", (2,))
    if "hsdp" in kind:
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("r", "s"))
    units = {
        "fsdp head": [model.head],
        "fsdp norm and head": [[model.norm, model.head]],
        "fsdp embedding and head": [[model.embed, model.head]],
    }
    for unit in model.layer, *units.get(kind, []), model:
        fully_shard(unit, mesh=mesh)
    return model, {"sync_every_batch": False} if "held" in kind else {}


@over(
    *itertools.product(["ddp", "fsdp"], LOSSES, [True], [2]),
    *itertools.product([*KINDS, "fsdp head", "hsdp"], ["cross-entropy"], [False], [1, 3]),
)
def case_hidden_states(kind, loss, tied, steps):
    model, options = language_model(kind, tied)
    calls = count_reductions(model) if kind == "ddp" else None
    log = run(model, chunked_head(loss), steps=steps, scaler=make_scaler(steps == 3), **options)
    wanted = whole_batches(LanguageModel(tied=tied), whole_head(loss), HANDS, steps)
    assert_matches(model, log, wanted)
    assert calls is None or len(calls) == len(log) // 2, calls


@over("ddp", "unused", "group")
def case_hidden_states_with_auto(kind):
    model, options = language_model(kind, True)
    block = chunked_head("GRPO", auto=True)
    wanted = whole_batches(LanguageModel(tied=True), whole_head("GRPO"), HANDS, 1)
    assert_matches(model, run(model, block, **options), wanted)


@over(*itertools.product(["ddp", "group", "fsdp", "fsdp head"], [False, True]))
def case_a_nan_trunk_under_chunks_of_weight_0(kind, given):
    hands, (model, options) = copy.deepcopy(HANDS), language_model(kind, False)
    hands[0][0][2][:4] = hands[0][1][2][:] = hands[1][2][2][:] = False
    wanted = whole_batches(LanguageModel(), whole_head("cross-entropy"), hands, 2)
    hands[0][1][0][:] = hands[1][2][0][:] = torch.nan
    block = chunked_head("cross-entropy", given=given)
    assert_matches(
        model, run(model, block, mine(hands), 2, scaler=make_scaler(), **options), wanted
    )


@over("ddp", "fsdp", "fsdp head")
def case_hidden_states_with_inputs(kind):
    def block(micro, model, batch):
        chunked_head("GRPO", inputs=inputs)(micro, model, batch)

    model, start = language_model(kind.replace("ddp", "unused"), False)[0], LanguageModel()
    inputs = [param for name, param in model.named_parameters() if "norm" not in name]
    start.norm.requires_grad_(False)
    assert_matches(model, run(model, block), whole_batches(start, whole_head("GRPO"), HANDS, 1))


@over("ddp", "fsdp", "fsdp head")
def case_hidden_states_with_totals(kind):
    model = with_totals(language_model(kind, False)[0], mine(HANDS))
    assert_same(model, whole_batches(LanguageModel(), whole_head("cross-entropy"), HANDS, 2)[0])


@over("ddp", "fsdp", "fsdp head")
def case_only_the_scored_tokens_are_passed_and_a_batch_has_none(kind):
    def block(micro, model, batch):
        rows = [field[batch[2]] for field in (model(batch[0])[1], *batch)]
        micro.backward_in_chunks(lambda chunk: cross_entropy(head_of(model), *chunk)[0], rows, 16)

    hands, model = copy.deepcopy(HANDS), language_model(kind, False)[0]
    hands[1][0][2][:] = hands[0][1][2][:] = False
    wanted = whole_batches(LanguageModel(), whole_head("cross-entropy"), hands, 2)
    assert_matches(model, run(model, block, mine(hands), 2), wanted)


def replayed_head(micro, model, batch):
    def score(chunk):
        return log_probabilities(head_of(model), *chunk)

    scores = micro.forward_in_chunks(score, (model(batch[0])[1], batch[1]), CHUNK)
    micro.backward(-(scores * batch[2]).sum() / batch[2].sum())


@over(
    *itertools.product(["ddp", "fsdp", "fsdp held"], [True]),
    *itertools.product(["fsdp head", "fsdp norm and head", "fsdp embedding and head"], [False]),
)
def case_a_chunked_forward_on_hidden_states(kind, tied):
    model, options = language_model(kind, tied)
    wanted = whole_batches(LanguageModel(tied=tied), whole_head("cross-entropy"), HANDS, 2)
    assert_matches(model, run(model, replayed_head, steps=2, **options), wanted)


@over("fsdp norm and head", "fsdp embedding and head")
def case_a_head_that_is_grouped_with_the_trunk_is_named(kind):
    with pytest.raises(AccumulationError, match=r"fully_shard\(\[.*, Linear\]\) has grouped"):
        run(language_model(kind, False)[0], chunked_head("cross-entropy"))


@over("ddp", "fsdp")
def case_a_heads_chunks_are_summed_in_fp32(kind):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    start = Model(*(nn.Linear(2, 2, bias=False) for _ in range(2))).bfloat16()
    for param in start.parameters():
        nn.init.ones_(param)
    model, options = distributed(kind, start)
    loader = wrap([torch.ones(mine([288, 32]), 2, dtype=torch.bfloat16)] * 2, 2)
    for x in loader:
        with accumulate(model, loader, sum_dtype=torch.float32, **options) as micro:
            head = getattr(model, "module", model)[1]
            micro.backward_in_chunks(lambda h: head(h).sum(), model(x), 1, reduction="sum")  # noqa: B023
    found = flat([param.grad for param in model.parameters()]).tolist()
    assert found == [1280] * 8, found


# forward_in_chunks


def forward_per_token(micro, model, batch):
    errors = micro.forward_in_chunks(model, batch[0], CHUNK).squeeze(-1) - batch[1]
    micro.backward((errors.square() * batch[2]).sum() / batch[2].sum(), batch[2].sum())


@over(*itertools.product([*DDP_OPTIONS, "group"], [False]), ("ddp", True))
def case_a_chunked_forward(kind, scaled):
    model, options = distributed(kind, Encoder())
    calls = [] if kind == "group" else count_reductions(model)
    log = run(model, chunked_contrastive, scaler=make_scaler(scaled), **options)
    assert_matches(model, log, whole_batches(Encoder(), contrastive, HANDS, 1))
    assert kind == "group" or len(calls) == WINDOWS + (kind == "static"), calls
    assert_buffers_moved_once(model)


class Clip(nn.Sequential):
    """Its forward returns its temperature, and it uses one layer twice."""

    def __init__(self):
        super().__init__(*make_model())
        self.temperature = nn.Parameter(torch.tensor([0.3], dtype=torch.float64))

    def forward(self, x):
        return super().forward(self[0](x)[..., :3]), self.temperature[0].exp()


@over(*itertools.product(["ddp", "fsdp", "fsdp held", "hsdp replicas", "hsdp shards"], [1, 2]))
def case_two_calls_with_a_temperature(kind, steps):
    def loss_of(queries, keys, scale):
        return info_nce(nn.Identity(), queries * scale, keys), len(queries)

    def whole(model, batch):
        return loss_of(model(batch[0])[0], *model(batch[0].flip(1)))

    def block(micro, model, batch):
        queries, _ = micro.forward_in_chunks(model, batch[0], CHUNK, lengths=batch[2].sum(1))
        keys, scale = micro.forward_in_chunks(model, batch[0].flip(1), 6)
        micro.backward(*loss_of(*micro.all_gather((queries, keys)), scale))

    model, options = distributed(kind, Clip())
    log = run(model, block, steps=steps, scaler=make_scaler(steps == 2), **options)
    assert_matches(model, log, whole_batches(Clip(), whole, HANDS, steps, samples_meet=True))


@over("ddp", "fsdp")
def case_a_teacher_in_chunks(kind):
    def loss_of(model, x, targets):
        return (model(x) - 2 * targets).square().mean(), None

    def block(micro, model, batch):
        with torch.no_grad():
            targets = micro.forward_in_chunks(model, batch[0].flip(1), CHUNK)
        micro.backward_in_chunks(lambda chunk: loss_of(model, *chunk), (batch[0], targets), 5)

    def whole(model, batch):
        return loss_of(model, batch[0], model(batch[0].flip(1)).detach())

    model, _ = distributed(kind, make_model())
    assert_matches(model, run(model, block, steps=2), whole_batches(make_model(), whole, HANDS, 2))


def case_fsdp_has_no_more_unsharded_than_in_a_plain_backward():
    def most_unsharded(block):
        model, counts = deep(), []
        for module in *model, model:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))

        def count(*_):
            counts.append(sum(type(layer.weight) is nn.Parameter for layer in model))

        def watch(layer, inputs, output):
            count()
            if output.requires_grad:
                output.register_hook(count)

        for layer in model:
            layer.register_forward_hook(watch, prepend=True)
        run(model, block, mine(HANDS)[:2])
        return max(counts)

    found = [*map(most_unsharded, [plain_contrastive, chunked_contrastive, backward_in_chunks()])]
    assert found == [1, 1, 1], found


@over("before the block", "in the block")
def case_a_look_at_a_prediction_comes_first(when):
    """It arms a reduction, which must not fall on the first chunk: only one rank has another."""
    model, loader = DDP(make_model()), wrap(mine(hands := hands_of([8] * 3, [4] * 3)))
    optimizer = sgd(model)
    for batch in loader:
        if when == "before the block":
            model(batch[0])
        with accumulate(model, loader) as micro:
            if when == "in the block":
                model(batch[0])
            backward_in_chunks()(micro, model, batch)
            micro.step(optimizer)
    assert_same(model, big_batch(windows_of(hands, 1), token_loss))


@over("a branch", "every parameter")
def case_one_ranks_last_chunk_misses(what):
    def loss_fn(model, chunk):
        return per_token(model, chunk) if chunk[2].any() else (torch.zeros(()), 0)

    hands, start = hands_of([8] * 2, [8] * 2), Routed()
    del start[2]
    for own, other in zip(*hands, strict=True):
        own[0][0, 0, 0] = other[0][-1, 0, 0] = 9
        own[2][4:] &= what == "a branch"
    model, _ = distributed("ddp", start)
    log = run(model, backward_in_chunks(loss_fn), mine(hands))
    assert_matches(model, log, whole_batches(start, per_token, hands, 1))


@over(
    *itertools.product(["ddp"], ["mean", "sum"], [1, 2], [False]),
    *itertools.product(["ddp", "every batch", "static", "group"], ["tokens"], [2], [True]),
)
def case_a_gathered_loss_counts_once(kind, weighing, steps, scaled):
    reduction = "sum" if weighing == "sum" else "mean"

    def loss_of(model, queries, keys, mask):
        weight = mask.sum() if weighing == "tokens" else None
        return info_nce(model, queries, keys, reduction), weight

    def block(micro, model, batch):
        gathered = micro.all_gather((micro.forward_in_chunks(model, batch[0], CHUNK), *batch[1:]))
        micro.backward(*loss_of(model, *gathered), reduction=reduction)

    def whole(model, batch):
        return loss_of(model, model(batch[0]), *batch[1:])

    model, options = distributed(kind, Encoder())
    calls = count_reductions(model) if kind == "ddp" else None
    log = run(model, block, steps=steps, scaler=make_scaler(scaled), **options)
    wanted = whole_batches(Encoder(), whole, HANDS, steps, samples_meet=True, reduction=reduction)
    assert_matches(model, log, wanted)
    assert calls is None or len(calls) == len(log) // 2, calls


@over("ddp", "unused", "static")
def case_two_towers(kind):
    def whole(towers, batch):
        return info_nce(towers, towers[0](batch[0]), towers[1](batch[0].flip(1))), None

    def block(micro, towers, batch):
        queries = micro.forward_in_chunks(towers[0], batch[0], CHUNK)
        keys = micro.forward_in_chunks(towers[1], batch[0].flip(1), 5)
        micro.backward(info_nce(towers, *micro.all_gather((queries, keys))))

    start = nn.ModuleList([Encoder(), Counting(*make_model(1))])
    towers = nn.ModuleList(distributed(kind, tower)[0] for tower in start)
    calls = [count_reductions(tower) for tower in towers]
    assert_matches(towers, run(towers, block), whole_batches(start, whole, HANDS, 1))
    assert [len(each) for each in calls] == [WINDOWS + (kind == "static")] * 2, calls


@over(*itertools.product(["ddp", "unused views", "static"], ["first", "later"]))
def case_a_plain_forward_comes_first(kind, when):
    """It has told DDP to reduce by the time that the block turns out to be a chunked one."""
    chunks_now = iter({"first": "11010", "later": "00101"}[when])

    def whole(model, batch):
        return info_nce(model, model(batch[0]), model(batch[0].flip(1))), None

    def block(micro, model, batch):
        if next(chunks_now) == "1":
            keys = model(batch[0].flip(1))
            queries = micro.forward_in_chunks(model, batch[0], CHUNK)
        else:
            queries, keys = model(torch.cat([batch[0], batch[0].flip(1)])).chunk(2)
        micro.backward(info_nce(model, *micro.all_gather((queries, keys))))

    model, _ = distributed(kind, Counting())
    calls = count_reductions(model)
    assert_matches(model, run(model, block), whole_batches(Counting(), whole, HANDS, 1))
    assert kind == "static" or len(calls) == WINDOWS, calls


@over(("ddp", 1), ("ddp", 2), ("unused views", 1), ("every batch", 2))
def case_blocks_of_every_kind_in_turn(kind, steps):
    def plain(micro, model, batch):
        micro.backward(*per_token(model, batch))

    fixed, forward = backward_in_chunks(), forward_per_token
    auto = backward_in_chunks(runs_out("backward"), "auto") if steps == 1 else forward
    blocks = iter([forward, plain, plain, auto, fixed, fixed, forward, auto, plain, forward])
    hands = hands_of([13, 3] * 5, [6, 9] * 4)
    model, options = distributed(kind, Counting())
    calls = count_reductions(model)
    log = run(model, lambda *args: next(blocks)(*args), mine(hands), steps, **options)
    assert_matches(model, log, whole_batches(Counting(), per_token, hands, steps))
    assert len(calls) == (10 if options else 10 // steps), calls


@over(*itertools.product([CHUNK, "auto", "forward"], [0, 2]))
def case_one_rank_skips_a_batch_with_a_plain_backward(size, place):
    """At weight 0, as the messages advise."""
    places, hands = itertools.count(), hands_of([9] * 5, [6] * 5)
    hands[1][place][2].fill_(False)

    def block(micro, model, batch):
        if next(places) == place and dist.get_rank() == 1:
            micro.backward(model(batch[0]).sum(), weight=0)
        elif size == "forward":
            forward_per_token(micro, model, batch)
        else:
            backward_in_chunks(size=size)(micro, model, batch)

    model = DDP(Counting())
    log = run(model, block, mine(hands))
    assert_matches(model, log, whole_batches(Counting(), per_token, hands, 1))


@over("auto", "forward")
def case_unused_parameters_need_find_unused_parameters(method):
    """As in a plain block. Zeros in their place would let weight decay move them."""
    model = DDP(Routed())
    with pytest.raises(AccumulationError, match="find_unused_parameters=True"):
        run(model, forward_per_token if method == "forward" else backward_in_chunks(size="auto"))
    assert_same(model, Routed())


@over("chunked", "plain")
def case_static_graph_leaves_unused_parameters_none(first):
    model, places = DDP(Routed(), static_graph=True), itertools.count(first == "chunked")

    def block(micro, model, batch):
        (chunked_contrastive if next(places) else plain_contrastive)(micro, model, batch)
        assert [param.grad for param in model.parameters()][4:] == [None] * 8

    assert_matches(model, run(model, block), whole_batches(Routed(), contrastive, HANDS, 1))


def case_a_ddp_module_that_takes_no_part_keeps_none():
    def block(micro, models, batch):
        chunked_contrastive(micro, models[0], batch)
        assert [param.grad for param in models[1].parameters()] == [None] * 4

    models = nn.ModuleList([DDP(make_model()), DDP(make_model(1))])
    log = run(models, block)
    assert_matches(models[0], log, whole_batches(make_model(), contrastive, HANDS, 1))


@over("ddp", "unused", "static")
def case_a_reentrant_checkpoint(kind):
    start = Encoder(Recomputed(*make_model()))
    model, _ = distributed(kind, start)
    log = run(model, chunked_contrastive)
    assert_matches(model, log, whole_batches(start, contrastive, HANDS, 1))


@over("inside", "outside")
def case_compiled(where):
    hands, start = hands_of([12, 4, 8], [8, 8]), Encoder(make_model())
    inner = copy.deepcopy(start)
    model = DDP(compiled(inner)) if where == "inside" else compiled(DDP(inner))
    log = run(model, chunked_contrastive, mine(hands))
    assert_matches(model, log, whole_batches(start, contrastive, hands, 1))


# all_gather


@over(
    *itertools.product(["ddp", "static", "fsdp"], [1], [False]),
    *itertools.product(["ddp", "group", "fsdp", "fsdp held"], [2], [True]),
)
def case_a_gather_after_a_plain_forward(kind, steps, scaled):
    model, options = distributed(kind, Counting())
    log = run(model, plain_contrastive, steps=steps, scaler=make_scaler(scaled), **options)
    wanted = whole_batches(Counting(), contrastive, HANDS, steps, samples_meet=True)
    assert_matches(model, log, wanted)


def case_any_dtypes_and_containers_are_gathered_in_rank_order():
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.complex64]

    def outputs_of(batch):
        numbers = batch[1].abs().mul(3).floor()
        fields = OrderedDict((str(dtype), numbers.to(dtype)) for dtype in dtypes)
        large = batch[2].sum(1) + 2**60
        return {"fields": fields, "none": None, "more": (large, *batch[0].unbind(1))}

    model, loader = DDP(make_model()), wrap(mine(HANDS))
    for batch, window in zip(loader, windows_of(HANDS, 1), strict=True):
        with accumulate(model, loader) as micro:
            found = micro.all_gather(outputs_of(batch))
            wanted = outputs_of([torch.cat(field) for field in zip(*window, strict=True)])
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)
            assert (type(found["fields"]), type(found["more"])) == (OrderedDict, tuple)
            plain_contrastive(micro, model, batch)
            micro.step(sgd(model))


@over(*itertools.product(["ddp", "fsdp"], [CHUNK, 100]))
def case_a_rank_may_give_no_rows_of_a_batch_of_nans(kind, size):
    def block(micro, model, batch):
        queries = micro.forward_in_chunks(model, batch[0] * mine([1, torch.nan]), size)
        kept = len(queries) if queries.isfinite().all() else 0
        micro.backward(info_nce(model, *micro.all_gather((queries[:kept], batch[1][:kept]))))

    model, _ = distributed(kind, make_model())
    assert_matches(model, run(model, block), whole_batches(make_model(), contrastive, HANDS[:1], 1))


def scored(queries, keys, answers):
    return nn.functional.cross_entropy(queries.flatten(1) @ keys.flatten(1).T / 3, answers)


def with_gathered(terms, model, batch, forward, gather):
    """The loss, and the rows of this rank and of all. Each term is over the one or the other."""
    queries, keys, names = (
        forward(model, batch[0]),
        forward(model, batch[0].flip(1)),
        batch[1][:, 0],
    )
    all_queries, all_keys, all_names = gather((queries, keys, names))
    parts = {
        "global": lambda: scored(all_queries, all_keys, torch.arange(len(all_keys))),
        "local": lambda: scored(queries, all_keys, (names[:, None] == all_names).int().argmax(1)),
        "plain": lambda: (queries.squeeze(-1) - batch[1]).square().mean(),
    }
    return sum(parts[term]() for term in terms.split(" + ")), len(queries), len(all_queries)


TERMS = ["global", "local", "plain", "global + local", "plain + global", "local + plain"]
GATHERED = {"uneven": HANDS, "even": hands_of([6] * 3, [6] * 2)}  # both end in filler


@over(
    *itertools.product(["ddp"], TERMS, ["no weight"], GATHERED),
    *itertools.product(["ddp"], TERMS, ["own rows"], ["uneven"]),
    *itertools.product(["ddp"], TERMS[1:], ["own rows"], ["even"]),  # equal ones count once
    *itertools.product(["fsdp"], TERMS, ["no weight"], ["uneven"]),
    *itertools.product(["fsdp", "group"], ["global + local"], ["own rows"], ["uneven"]),
    *itertools.product(["ddp", "fsdp"], ["global"], ["all rows"], GATHERED),
)
def case_global_local_and_mixed_losses(kind, terms, weight, rows):
    hands, steps, metrics = GATHERED[rows], 1 if weight == "no weight" else 2, []

    def block(micro, model, batch):
        forward = functools.partial(micro.forward_in_chunks, chunk_size=CHUNK)
        loss, own, total = with_gathered(terms, model, batch, forward, micro.all_gather)
        given = {"own rows": own, "all rows": total}.get(weight)
        micro.backward(loss, given, metrics={"loss": loss})
        metrics.extend([micro.window_metrics["loss"].item()] if micro.sync_gradients else [])

    def whole(model, batch):
        return with_gathered(terms, model, batch, lambda fn, x: fn(x), lambda all_: all_)[0], None

    model, options = distributed(kind, make_model())
    log = run(model, block, mine(hands), steps, **options)
    assert_matches(model, log, whole_batches(make_model(), whole, hands, steps, samples_meet=True))
    assert metrics == pytest.approx(log[::2], rel=1e-10), (metrics, log)


def case_a_bare_metric_is_over_each_ranks_own_rows_beside_a_global_loss():
    model, loader = DDP(make_model()), wrap(mine(HANDS)[:1])
    for batch in loader:
        with accumulate(model, loader) as micro:
            loss, own, total = with_gathered(
                "global", model, batch, lambda fn, x: fn(x), micro.all_gather
            )
            micro.backward(loss, metrics={"is mine": mine([1.0, 0.0])})
    assert 2 * own != total
    assert micro.window_metrics["is mine"] == pytest.approx(mine([own, total - own]) / total)


@over(("global", torch.nan), ("local", 1))
def case_a_rank_of_weight_0_still_gets_the_others_gradient_for_its_rows(terms, factor):
    def block(micro, model, batch):
        loss, own, _ = with_gathered(terms, model, batch, lambda fn, x: fn(x), micro.all_gather)
        micro.backward(loss * mine([1, factor]), mine([own, 0]))

    def whole(model, batch):
        queries = model(batch[0][: 5 if terms == "local" else 8])
        return scored(queries, model(batch[0].flip(1)), torch.arange(len(queries))), 5

    model, hands = make_model(), hands_of([5] * 2, [3] * 2)
    log = run(model, block, mine(hands), group=dist.group.WORLD)
    assert_matches(model, log, whole_batches(make_model(), whole, hands, 1))


@over(*itertools.product(["plain", "chunks"], ["read", "given", "sum"]))
def case_a_gather_with_no_graph_changes_nothing(method, weighing):
    loss_fn = {"read": per_sample, "given": per_token, "sum": summed}[weighing]
    reduction = "sum" if weighing == "sum" else "mean"

    def block(micro, model, batch):
        micro.all_gather(batch[1])
        if method == "chunks":
            backward_in_chunks(loss_fn, reduction=reduction)(micro, model, batch)
        else:
            micro.backward(*loss_fn(model, batch), reduction=reduction)

    model = DDP(make_model())
    wanted = whole_batches(make_model(), loss_fn, HANDS, 2, reduction=reduction)
    assert_matches(model, run(model, block, steps=2), wanted)


@over("width", "dtype", "gradient", "number")
def case_tensors_that_differ_raise_on_both(difference):
    """The backend would end the process, or wait for ever."""

    def block(micro, model, batch):
        usual = model(batch[0])
        odd = {
            "width": [usual[:, :5]],
            "dtype": [usual.float()],
            "gradient": [usual.detach()],
            "number": [usual] * 20,
        }
        micro.all_gather(mine([[usual], odd[difference]]))

    with pytest.raises(AccumulationError, match="Pad to the same"):
        run(DDP(make_model()), block)


def case_the_collectives_of_a_gathered_window():
    model, counts = DDP(make_model()), []

    def block(micro, model, batch):
        with Collectives() as seen:
            chunked_contrastive(micro, model, batch)
        counts.append(seen.counts)

    run(model, block)
    # Rows, weights and totals; then two tensors, the gradient of one, and DDP's bucket.
    assert (counts[2]["_allgather_base_"], counts[2]["allreduce_"]) == (3, 4), counts
    assert not counts[2]["broadcast_"], counts
