"""Command latency: whole commands in new processes, on 20 rendered frames. It downloads the starter's frozen models."""

import statistics
from collections.abc import Iterator
from functools import partial

from depthcal.demo.scenes import render_dataset

from ..inputs import MAP_SIZE
from ..measurement import Context, Measurement
from ..timing import time_command

EXTRACT = "extract", "--dataset", "rooms", "--root", "rooms", "--backbone", "starter", "--views", 0
EXTRACT += "--text-encoder", "all-MiniLM-L6-v2"


def measure_topic(context: Context) -> Iterator[Measurement]:
    run = partial(time_command, cwd=context.directory)
    seconds = statistics.median(run("--help") for _ in range(5))
    yield Measurement("`--help`", seconds, passed=seconds < 0.3, note="at most 0.3 s")
    render_dataset(context.directory / "rooms", "rooms", *context.select_size((16, 4, MAP_SIZE), (4, 1, (48, 64))))
    commands = {
        "`extract`, 20 frames, starter backbone, no views": EXTRACT,
        "`extract` again, with nothing to do": EXTRACT,
        "`train-heads --epochs 1`": ("train-heads", "--epochs", 1),
        "`train-heads`, 16 frames": ("train-heads",),
        "`evaluate`, 4 frames": ("evaluate",),
        "`report`, training every row": ("report", "--out", "report"),
    }
    for work, arguments in list(commands.items())[: context.select_size(None, 3)]:
        yield Measurement(work, run(*arguments))
