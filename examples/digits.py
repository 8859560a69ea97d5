"""python examples/digits.py [--epochs 20]

A classifier on scikit-learn's handwritten digits. It is evaluated after the 50th micro-batch of
each epoch, in mid-window, and that changes nothing. Needs: pip install ".[examples]"
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from accumctx import Meter, accumulate, check, evaluate, wrap

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
images, digits = load_digits(return_X_y=True)
dataset = TensorDataset(torch.tensor(images / 16).float().view(-1, 1, 8, 8), torch.tensor(digits))
train_set, test_set = random_split(dataset, [0.8, 0.2])
model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 10)
).to(device)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


def scores(model, batch):
    logits, digits = model(batch[0].to(device)), batch[1].to(device)
    accuracy = (logits.argmax(1) == digits).float().mean()
    return F.cross_entropy(logits, digits), None, {"accuracy": accuracy}


# Try BatchNorm2d(16) in place of GroupNorm, and see what this says.
print(check(model, loss_fn, [train_set[n] for n in range(64)], batch_size=16))

train = wrap(DataLoader(train_set, batch_size=16, shuffle=True), steps=4)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, train.total_steps(args.epochs))
test, meter = DataLoader(test_set, 128), Meter()

for epoch in range(args.epochs):
    for place, batch in enumerate(train, 1):
        with accumulate(model, train) as micro:
            micro.backward(loss_fn(model, batch))
            micro.step(optimizer, scheduler, max_grad_norm=1.0)
        meter.add(micro)
        if place == 50:
            accuracy = evaluate(model, scores, test)["accuracy"]
            print(
                f"epoch {epoch}: training loss {meter.pop()['loss']:.3f}, accuracy {accuracy:.3f}"
            )

print(f"final accuracy: {evaluate(model, scores, test)['accuracy']:.3f}")
