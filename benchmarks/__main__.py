"""python -m benchmarks [NAME ...] [--no-peers]: prints each benchmark's table in Markdown."""

import argparse
import importlib
import importlib.metadata
import logging
import os
import platform
import time
import warnings

import torch

from accumctx import AccumulationWarning

NAMES = [
    "overhead",
    "reading",
    "evaluating",
    "ddp",
    "packing",
    "streaming",
    "chunks",
    "footprint",
    "scorecard",
]
PEERS = ["accelerate", "lightning", "transformers", "pytorch-ignite", "sentence-transformers"]

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}")
parser.add_argument("--no-peers", action="store_true", help="do not run the other libraries")
args = parser.parse_args()
if unknown := set(args.names) - set(NAMES):
    parser.error(f"unknown benchmark {sorted(unknown)}; choose from {NAMES}")
try:
    packages = ["torch", *([] if args.no_peers else PEERS)]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
except importlib.metadata.PackageNotFoundError as missing:
    parser.error(f'{missing.name} is not installed: pip install ".[bench]", or pass --no-peers')

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
warnings.simplefilter("error", AccumulationWarning)
torch.set_num_threads(1)
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
print(", ".join(versions), end="\n\n")
first_start = time.perf_counter()
for name in args.names or NAMES:
    start = time.perf_counter()
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"## {module.__doc__}\n", flush=True)
    torch.manual_seed(0)
    module.main(not args.no_peers)
    print(f"`{name}` took {time.perf_counter() - start:.0f} s.\n", flush=True)
print(f"In all: {(time.perf_counter() - first_start) / 60:.1f} minutes.")
