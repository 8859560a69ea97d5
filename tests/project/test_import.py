"""Importing the package is cheap."""

import subprocess
import sys


def test_import_adds_no_part_of_torch_or_anything_else_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import accumctx; "
        "print(*(name for name in set(sys.modules) - before if name.partition('.')[0] "
        "not in {'accumctx', *sys.stdlib_module_names}))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
