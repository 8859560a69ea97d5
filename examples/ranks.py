"""torchrun --nproc-per-node 2 examples/ranks.py

Prints the same loss curve on any number of ranks: run it again with --nproc-per-node 1. The window
of 13 divides by neither the ranks nor the micro-batch size, and the last one is short.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if left to DDP, this import keeps the process group alive for good
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from accumctx import Meter, WindowSampler, accumulate, evaluate, wrap

# Each rank needs an accelerator of its own, and torch has no collectives for MPS.
accelerators = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
if accelerators >= int(os.environ["LOCAL_WORLD_SIZE"]) and not torch.backends.mps.is_available():
    kind = torch.accelerator.current_accelerator().type
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
    torch.get_device_module(device).set_device(device)
    # On CUDA this is "cpu:gloo,cuda:nccl". With gloo, ranks add up weights on the CPU.
    dist.init_process_group(f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(device)}")
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")

torch.manual_seed(0)
x = torch.randn(105, 8, dtype=torch.float64)
dataset = TensorDataset(x, x.sum(1, keepdim=True).sin())
model = DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device, torch.float64)
)

train = wrap(DataLoader(dataset, batch_sampler=WindowSampler(dataset, 13, batch_size=4)))
epochs = 4
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, train.total_steps(epochs))
meter = Meter()
torch.manual_seed(1 + dist.get_rank())  # or dropout and noise would be the same on all ranks


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0].to(device)), batch[1].to(device))


for _ in range(epochs):
    for batch in train:
        with accumulate(model, train) as micro:
            micro.backward(loss_fn(model, batch))
            micro.step(optimizer, scheduler, max_grad_norm=1.0)
        meter.add(micro)
        if micro.every(4) and dist.get_rank() == 0:
            print(f"update {train.state.global_step:2}: loss {meter.pop()['loss']:.10f}")

numbers = evaluate(model, lambda *both: (loss_fn(*both), None), train)  # on every rank
if dist.get_rank() == 0:
    print(f"over the whole set: {numbers['loss']:.10f}")

# Let go of all that holds the model, so that the group really ends here. If gloo's threads outlive
# it, torch can hang when the model is freed, or abort when Python exits.
gloo = dist.group.WORLD._get_backend(torch.device("cpu"))  # torch 2.6 needs this to go last
del model, train, micro
dist.destroy_process_group()
del gloo
