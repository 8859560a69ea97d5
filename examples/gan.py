"""python examples/gan.py [--updates 1500]

A GAN that learns a cloud of points around (2, -1). Each model has a block of its own, `inputs=`
keeps the generator's loss out of the discriminator, and both step after both backwards.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

from accumctx import accumulate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--updates", type=int, default=1500)
args = parser.parse_args()


def real_points():
    while True:
        yield torch.randn(32, 2) * 0.5 + torch.tensor([2.0, -1.0])


torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
generator = nn.Linear(4, 2).to(device)
discriminator = nn.Sequential(nn.Linear(2, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)).to(device)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.99))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=0.01, betas=(0.5, 0.99))
train = wrap(real_points(), steps=2)

for real in train:
    real, fake = real.to(device), generator(torch.randn(len(real), 4, device=device))
    with accumulate(discriminator, train) as d:
        d.backward(
            (F.softplus(-discriminator(real)) + F.softplus(discriminator(fake.detach()))).mean()
        )
    with accumulate(generator, train) as g:
        g.backward(F.softplus(-discriminator(fake)).mean(), inputs=generator.parameters())
    d.step(d_optimizer)
    g.step(g_optimizer)
    if g.every(250):
        print(f"update {train.state.global_step}: D {d.window_loss:.3f}, G {g.window_loss:.3f}")
    if train.state.global_step == args.updates:
        break

x, y = generator(torch.randn(4096, 4, device=device)).mean(0).tolist()
print(f"mean of the generated points: {x:.2f} {y:.2f}")
