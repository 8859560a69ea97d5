"""`check` on a device, and the saving of generators and buffers that it rests on."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from accumctx import check
from accumctx._randomness import SavedGenerators
from accumctx._snapshots import SavedValues
from tests.support.devices import (
    device,
    host_waits,
    launched_kernels,
    needs_float64,
    needs_the_stand_in,
    no_float64,
    tf32,
)
from tests.support.launch import over

aten = torch.ops.aten


def mean_loss(model, x):
    return (model(x.to(device())) - 1).square().mean()


def misweighted(model, x):
    return mean_loss(model, x), 1


def assert_causes(report, *causes):
    assert (report.ok, report.causes) == (not causes, list(causes)), str(report)


def case_generators_are_restored_without_a_wait():
    with host_waits() as waits:
        saved = SavedGenerators([device(), torch.device("cpu"), device()])
        draws = []
        for _ in range(3):
            draws.append(torch.cat([torch.rand(3).to(device(), non_blocking=True), noise()]))
            saved.restore()
    assert waits == [], waits
    assert draws[0].tolist() == draws[1].tolist() == draws[2].tolist()


def noise():
    return torch.rand(3, device=device())


def case_buffers_are_restored_in_a_few_kernels():
    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(53))).to(device())
    before = [buffer.tolist() for buffer in model.buffers()]
    with launched_kernels() as kernels, host_waits() as waits:
        saved = SavedValues(model.buffers())
        model(torch.rand(4, 3, device=device()))
        saved.restore()
    assert len([kernel for kernel in kernels if "_snapshots.py" in kernel]) == 4, kernels
    assert waits == [], waits
    assert [buffer.tolist() for buffer in model.buffers()] == before


@over(True, False)
def case_each_cause_is_found_and_nothing_is_changed(with_float64):
    with contextlib.nullcontext() if with_float64 else no_float64():
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        model, samples = model.to(device()), torch.randn(14, 3)

        def snapshot():
            rng = torch.get_device_module(device()).get_rng_state()
            return [tensor.tolist() for tensor in (rng, *model.state_dict().values())]

        before = snapshot()
        assert_causes(check(model, misweighted, samples, 4), "randomness", "batch_norm", "weight")
        assert snapshot() == before
        assert_causes(check(model.eval(), mean_loss, samples, 4))


def case_a_long_bf16_sum_is_put_down_to_precision_without_float64():
    with no_float64():
        model, samples = nn.Linear(16, 16).bfloat16().to(device()), torch.randn(300, 16).bfloat16()
        assert_causes(check(model, mean_loss, samples, 1))
        samples[:30] += 100  # these cancel, and leave their rounding behind
        samples[-30:] -= 100
        report = check(model, lambda model, x: model(x.to(device())).mean(), samples, 1)
        assert_causes(report, "precision")


def masked(tensor, rate):
    """As in a fused kernel, the mask is not kept, so the backward makes it again from the rate."""
    mask = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) >= rate
    return tensor * mask.to(device())


@contextlib.contextmanager
def fused_kernels():
    """Simple kernels under the real operators, whose tags, arguments and autograd are torch's."""

    def attention(query, key, value, rate=0.0, *_, **__):
        unused = [torch.empty(0, device=device()) for _ in range(6)]
        output = masked(value, rate) * torch.rand((), device=device()) ** rate
        return output, *unused[:3], 0, 0, *unused[3:]

    def attention_backward(grad, query, key, value, *others, **_):
        return torch.zeros_like(query), torch.zeros_like(key), masked(grad, others[6])

    def rnn(x, *others):
        output = masked(x, rate := others[10]) * torch.rand((), device=device()) ** rate
        return output, *(torch.empty(0, device=device()) for _ in range(4))

    def rnn_backward(x, *others):
        return masked(others[6], others[14]), x.new_empty(0), x.new_empty(0), []

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", attention, "PrivateUse1")
        library.impl(
            "_scaled_dot_product_flash_attention_backward", attention_backward, "PrivateUse1"
        )
        library.impl("_cudnn_rnn", rnn, "PrivateUse1")
        library.impl("_cudnn_rnn_backward", rnn_backward, "PrivateUse1")
        yield


def flash_attention(x):
    return aten._scaled_dot_product_flash_attention(x, x, x, 0.3)[0]


def cudnn_rnn(x):
    state = torch.zeros(1, device=device())
    layout = 0, 8, 0, 2, True  # mode, hidden size, projection size, layers, batch first
    return aten._cudnn_rnn(x, [], 0, None, state, None, *layout, 0.3, True, False, [], None)[0]


@over("flash_attention", "cudnn_rnn")
def case_dropout_in_a_fused_kernel_is_randomness_alone(kernel):
    def loss_fn(model, x):
        x = model(x.to(device()))
        # torch has no such kernels for float64, and falls back on plain operators.
        x = F.dropout(x, 0.3) if x.dtype is torch.float64 else globals()[kernel](x)
        return (x - 1).square().mean()

    needs_the_stand_in()
    with fused_kernels():
        report = check(nn.Linear(3, 8).to(device()), loss_fn, torch.randn(16, 1, 4, 3), 4)
    assert_causes(report, "randomness")


def case_dropout_in_attention_and_recurrent_layers():
    attention = nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True).to(device())
    assert_causes(check(attention, mean_loss, torch.randn(8, 5, 16), 4), "randomness")
    rnn = nn.RNN(4, 4, 2, dropout=0.2, batch_first=True).to(device())
    report = check(rnn, lambda rnn, x: mean_loss(lambda x: rnn(x)[0], x), torch.randn(8, 3, 4), 4)
    assert_causes(report, "randomness")


def case_tf32_widens_the_tolerance_only_where_it_is_used():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 3)).to(device())
    samples = torch.randn(15, 3, 5, 5)
    with tf32():
        right = check(model, mean_loss, samples, 4)
        assert_causes(right)
        assert right.relative_error > 1e-4, str(right)
        assert_causes(check(model, misweighted, samples, 4), "weight")

    def nearly(model, x):
        return mean_loss(model, x), len(x) + 0.02

    slightly_off = check(model, nearly, samples, 4)
    assert_causes(slightly_off, "weight")
    assert slightly_off.relative_error < 2e-3, str(slightly_off)


WIDTH = 128


class LargeTensors(TorchDispatchMode):
    """The most blocks of device memory, as large as a square weight, that were held at once."""

    def __init__(self):
        super().__init__()
        self.blocks, self.most = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_cpu and result.numel() >= WIDTH**2:
            self.blocks[result.data_ptr()] = StorageWeakRef(result.untyped_storage())
            self.most = max(self.most, sum(not block.expired() for block in self.blocks.values()))
        return result


def adapted(layers, dtype=torch.float32):
    base = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))).requires_grad_(False)
    return nn.Sequential(nn.Linear(3, WIDTH), base).to(device(), dtype)


def case_a_frozen_base_is_not_copied_on_the_device():
    model = adapted(6)
    with LargeTensors() as large:
        assert_causes(check(model, misweighted, torch.randn(10, 3), 4), "weight")
    assert large.most <= 6 + 1, large.most  # one layer at a time is cast to float64


def case_rounding_behind_a_frozen_base_is_put_down_to_precision():
    def cancelling(model, x):
        output = model(x.to(device()))
        return ((output + 1e5 / len(x)) - 1e5 / len(x)).square().mean()

    needs_float64()
    assert_causes(check(adapted(2), cancelling, torch.randn(10, 3), 4), "precision")


def case_a_tied_weight_is_saved_once():
    def most_held(holders):
        model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(holders)).to(device())
        for layer in model:
            layer.weight = model[0].weight
        with LargeTensors() as large:
            check(model, lambda model, x: mean_loss(model[0], x), torch.randn(8, WIDTH), 4)
        return large.most

    assert most_held(5) == most_held(1)


@over("always", "on small batches")
def case_a_frozen_weight_that_the_forward_changes_is_put_back(when):
    def drifting(model, x):  # as a teacher's moving average does
        loss = mean_loss(model, x)
        if when == "always" or len(x) == 4:
            model[1][0].bias.data.add_(0.1)
        return loss

    model = adapted(1)
    before = model[1][0].bias.tolist()
    report = check(model, drifting, torch.randn(8, 3), 4)
    assert model[1][0].bias.tolist() == before
    assert not report.ok
    assert when != "always" or "outlives a call" in " ".join(str(report).split()), str(report)
