"""A batch that is cut into chunks on the device: its result, its dropout, and the host's waits."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from accumctx import accumulate, wrap
from tests.chunks import loops
from tests.support.devices import (
    DEVICE_ONLY,
    WITH_CPU,
    assert_close,
    device,
    host_waits,
    needs_float64,
    on_ranks,
    to_device,
)
from tests.support.hidden_states import LanguageModel, chunked_head, whole_head
from tests.support.launch import over
from tests.support.oracle import assert_same, make_model, sample_loss, sgd
from tests.support.ranks import mine
from tests.support.sharding import sharded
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
    whole_batches,
)

ALONE = HANDS[:1]


def needs_small_chunks(model, chunk):
    """Memory runs out after the forward has drawn its random numbers and moved its buffers."""
    loss, weight = per_sample(model, chunk)
    if len(chunk[0]) > CHUNK and not (dist.is_initialized() and dist.get_rank()):
        raise torch.OutOfMemoryError("the test's own")
    return loss, weight


METHODS = {
    "fixed": (Counting, backward_in_chunks(sort=True), per_token),
    "auto": (Counting, backward_in_chunks(needs_small_chunks, "auto"), per_sample),
    "forward": (Encoder, chunked_contrastive, contrastive),
    "encoder": (Counting, chunked_contrastive, contrastive),
    "gather": (Counting, plain_contrastive, contrastive),
}


@over(*itertools.product(["fixed", "auto", "forward"], [False, True]))
def case_the_whole_batch(method, scaled):
    needs_float64()
    make, block, loss_fn = METHODS[method]
    model = to_device(make())
    scaler = torch.amp.GradScaler(device().type, growth_interval=1) if scaled else None
    log = run(model, block, to_device(ALONE[0]), scaler=scaler)
    assert_matches(model, log, whole_batches(make(), loss_fn, ALONE, 1))
    assert next(model.buffers()).item() == sum(len(batch[0]) for batch in ALONE[0])


@over(*itertools.product(["cross-entropy", "GRPO"], [1, 3]))
def case_hidden_states(loss, steps):
    """The host cannot see that some chunks weigh 0, nor that a whole batch does."""
    needs_float64()
    batches, model = copy.deepcopy(ALONE[0]), to_device(LanguageModel())
    batches[0][2][:4] = False
    batches[1][2][:] &= steps == 1
    wanted = whole_batches(LanguageModel(), whole_head(loss), [batches], steps)
    assert_matches(model, run(model, chunked_head(loss), to_device(batches), steps), wanted)


def case_hidden_states_make_the_host_wait_once_in_a_window():
    """For the weights that were read from the chunks' losses."""
    model, seen = to_device(LanguageModel()), []
    loader, optimizer = wrap(to_device(hands_of([13] * 8)[0]), 2), sgd(model)
    with host_waits() as waits:
        for batch in loader:
            with accumulate(model, loader) as micro:
                chunked_head("cross-entropy")(micro, model, batch)
                micro.step(optimizer)
            seen.append(len(waits))
            waits.clear()
    assert seen[2:] == [0, 1] * 3, seen


def case_dropout_on_the_host_and_on_the_device():
    """Each has a backward thread of its own."""
    needs_float64()
    first, second = (nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3)).double() for _ in range(2))
    model, x = nn.ModuleList([first, to_device(second)]), ALONE[0][0][0][:12]

    def loss_of(forward):
        torch.manual_seed(1)
        torch.get_device_module(device()).manual_seed(1)
        return forward(lambda rows: model[1](to_device(model[0](rows)))).logsumexp(0).mean()

    loss = loss_of(lambda fn: torch.cat([*map(fn, x.split(CHUNK))]))
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    with loops.block(model) as micro:
        micro.backward(loss_of(lambda fn: micro.forward_in_chunks(fn, x, CHUNK)))
    assert_same(loops.grads(model), wanted)


@over("fixed", "auto", "forward")
def case_dropout(method):
    """Against the same chunks with their graphs kept. The generator ends where theirs does."""
    batches = to_device(hands_of([4 * CHUNK] * 3)[0])

    def kept_graphs(model, batch):
        chunks = list(zip(*(field.split(CHUNK) for field in batch), strict=True))
        if method == "forward":
            return info_nce(model, torch.cat([model(chunk[0]) for chunk in chunks]), batch[1]), None
        return sum(sample_loss(model, chunk) for chunk in chunks) / len(chunks), None

    def forward(micro, model, batch):
        micro.backward(info_nce(model, micro.forward_in_chunks(model, batch[0], CHUNK), batch[1]))

    blocks = {"fixed": backward_in_chunks(per_sample), "auto": METHODS["auto"][1]}
    model = to_device(nn.Sequential(nn.Dropout(), make_model()))
    torch.get_device_module(device()).manual_seed(1)
    wanted, _ = whole_batches(model, kept_graphs, [batches], 1)
    next_draw = torch.rand(3, device=device()).tolist()
    torch.get_device_module(device()).manual_seed(1)
    run(model, blocks.get(method, forward), batches)
    assert_close(model, wanted)
    assert torch.rand(3, device=device()).tolist() == next_draw


@over(*itertools.product(["backward", "forward"], ["rows", "lengths", "max_tokens"]))
def case_fixed_caps_do_not_make_the_host_wait(method, cap):
    """Only in the first window do the guards read the device."""
    (on_host,) = hands_of([13] * 7)
    model = to_device(Encoder(Counting(nn.Dropout(), *make_model())))
    loader, optimizer, seen = wrap(to_device(on_host)), sgd(model), []
    with host_waits() as waits:
        for batch, (_, _, mask) in zip(loader, on_host, strict=True):
            caps = {"max_tokens": 30} if cap == "max_tokens" else {"chunk_size": CHUNK}
            caps |= {} if cap == "rows" else {"lengths": mask.sum(1)}
            with accumulate(model, loader) as micro:
                if method == "backward":
                    micro.backward_in_chunks(lambda chunk: sample_loss(model, chunk), batch, **caps)
                else:
                    queries = micro.forward_in_chunks(model, batch[0], **caps)
                    micro.backward(info_nce(model, *micro.all_gather((queries, batch[1]))))
                assert micro.step(optimizer)
            assert micro.chunk_size < 13, micro.chunk_size
            seen.append(waits.copy())
            waits.clear()
    assert seen[1:] == [[]] * 6, seen


@on_ranks(DEVICE_ONLY)
@over(
    *itertools.product(["ddp"], ["fixed", "auto", "forward", "gather"]),
    ("fsdp", "fixed"),
    ("fsdp", "gather"),
    ("fsdp", "encoder"),
)
def case_two_ranks(wrapper, method):
    make, block, loss_fn = METHODS[method]
    model = to_device(make())
    if wrapper == "ddp":
        model = DDP(model, device_ids=[device()])
    else:
        model = sharded(init_device_mesh(device().type, (2,)), model)
    log = run(model, block, to_device(mine(HANDS)))
    assert_matches(model, log, whole_batches(make(), loss_fn, HANDS, 1))


@on_ranks(DEVICE_ONLY, WITH_CPU)
def case_gathered_tensors_stay_on_their_devices():
    def block(micro, model, batch):
        queries, keys = micro.all_gather((model(to_device(batch[0])), batch[1]))
        assert (queries.device, keys.device.type) == (device(), "cpu")
        micro.backward(info_nce(model, queries, to_device(keys)))

    model = DDP(to_device(make_model()))
    assert_matches(model, run(model, block), whole_batches(make_model(), contrastive, HANDS, 1))
