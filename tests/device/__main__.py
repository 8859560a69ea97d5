"""`make test-gpu`: the cases in tests/device/cases on a GPU, and then the benchmarks there.

It needs torch and nothing else.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter

import torch

from tests.support import bare_pytest
from tests.support.project import ROOT

CASE_LIMIT = 180  # seconds, as Inductor starts with an empty cache
OTHER_TORCH = f"That is the torch of {sys.executable}. `make test-gpu-venv` installs its own."


def run_cases(runs, device):
    """Prints each failure as its launch ends, and then the counts. Returns whether all passed."""
    from tests.support.launch import launch

    passed, failed = 0, []
    skips = Counter(run.skipped_for for run in runs if run.skipped_for)
    for ranks in 1, 2:
        chosen = [run for run in runs if run.ranks == ranks and not run.skipped_for]
        print(f"Running {len(chosen)} cases on {ranks} rank(s).", flush=True)
        results = launch(tuple(run.job for run in chosen), ranks, device, CASE_LIMIT)
        for run in chosen:
            details = dict(results[run.job])  # by outcome
            if "failed" in details:
                failed.append(run.name)
                print(f"\n== {run.name}\n{details['failed']}", flush=True)
            elif "skipped" in details:
                skips[details["skipped"]] += 1
            else:
                passed += 1
    for reason, count in skips.items():
        print(f"SKIPPED {count}: {reason}")
    for name in failed:
        print(f"FAILED {name}")
    print(f"{passed} passed, {len(failed)} failed, {skips.total()} skipped.", flush=True)
    return passed > 0 and not failed


def main():
    if torch.__version__ < "2.6":  # before the imports that would fail on it
        sys.exit(f"accumctx needs torch 2.6 or later, not {torch.__version__}.\n{OTHER_TORCH}")
    bare_pytest.install()
    from tests.device.plan import runs_on, why_no_gpu
    from tests.support import stand_in

    parser = argparse.ArgumentParser(prog="python -m tests.device", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases so named, and no benchmarks")
    parser.add_argument("--device", default="cuda", choices=["cuda", stand_in.NAME])
    args, start, gpus = parser.parse_args(), time.monotonic(), 0
    if args.device == "cuda":
        if reason := why_no_gpu():
            sys.exit(f"{reason}\n{OTHER_TORCH}")
        gpus = torch.cuda.device_count()
        print(f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    runs, words = runs_on(args.device, gpus), args.words or [""]
    is_ok = run_cases([run for run in runs if any(w in run.name for w in words)], args.device)
    if gpus and not args.words:
        is_ok &= not subprocess.call([sys.executable, "-m", "benchmarks.gpu"], cwd=ROOT)
    print(f"{'Passed' if is_ok else 'FAILED'} in {(time.monotonic() - start) / 60:.1f} minutes.")
    sys.exit(not is_ok)


if __name__ == "__main__":
    main()
