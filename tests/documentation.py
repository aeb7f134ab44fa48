"""Read and run the code blocks of Markdown pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_commands(page):
    """Return the arguments of each `depthcal` command in the page's shell blocks."""
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.strip().startswith("depthcal ")]


def run_examples(page, **variables):
    """Run the page's Python blocks in order, and return their variables."""
    blocks = read_code_blocks(page, "python")
    assert blocks, f"{page} has no Python block"
    for block in blocks:
        exec(block, variables)
    return variables
