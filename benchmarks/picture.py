"""python -m benchmarks.picture FILE: draws the README's loss curves from the demo's runs."""

import sys

import matplotlib.pyplot as plt

from examples import demo

runs = demo.all_runs(*demo.load(None, updates=30))
curves = {name: run()[1] for name, run in runs.items()}
big = next(iter(curves.values()))
updates = range(1, len(big) + 1)
styles = [
    {"color": "0.75", "linewidth": 6},
    {"color": "#0072b2", "linewidth": 1.5},
    {"color": "#0072b2", "linewidth": 0, "marker": "o", "markersize": 4},
    {"color": "#d55e00", "linewidth": 1.5, "linestyle": "--"},
]
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
for (name, curve), style in zip(curves.items(), styles, strict=True):
    left.plot(updates, curve, label=name, **style)
    right.plot(updates, [loss - wanted for loss, wanted in zip(curve, big, strict=True)], **style)
left.set(xlabel="update", title="Training loss")
right.set(xlabel="update", title="The same, minus the big batch's")
left.legend(frameon=False)
for axes in (left, right):
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], dpi=110)
