"""The checkout's own files."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def block_under(page, heading):
    """The first block of code after a heading."""
    _, text = page.read_text().split(f"# {heading}\n")
    return re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1]
