"""torchrun --nproc-per-node 2 examples/ranks.py

Prints the same loss curve on any number of ranks: run it again with --nproc-per-node 1. The window
of 13 divides by neither the ranks nor the micro-batch size, and the last one is short.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from accumctx import WindowSampler, accumulate, wrap

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(105, 8, dtype=torch.float64)
dataset = TensorDataset(x, x.sum(1, keepdim=True).sin())
model = DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
)

train = wrap(DataLoader(dataset, batch_sampler=WindowSampler(dataset, 13, batch_size=4)))
epochs = 4
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, train.total_steps(epochs))

for _ in range(epochs):
    for inputs, targets in train:
        with accumulate(model, train) as micro:
            micro.backward(F.mse_loss(model(inputs), targets))
            micro.step(optimizer, scheduler, max_grad_norm=1.0)
        if micro.every(4) and dist.get_rank() == 0:
            print(f"update {train.state.global_step:2}: loss {micro.window_loss:.10f}")

dist.destroy_process_group()
