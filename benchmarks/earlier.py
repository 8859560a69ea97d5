"""The last release, from git, importable beside the checkout's own `accumctx`."""

import functools
import importlib.util
import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

COMMIT = "e38a8a1"  # 0.2.0


@functools.cache
def release():
    """The package, or None where there is no git history to take it from."""
    command = ["git", "archive", "--format=zip", COMMIT, "accumctx"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        return None
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
        spec = importlib.util.spec_from_file_location("released", f"{folder}/accumctx/__init__.py")
        sys.modules["released"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return package
