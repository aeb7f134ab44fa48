"""Terminal output: progress bars and log messages on standard error, tables on standard output."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from ..utils.progress import Progress

_QUIET_ENVIRONMENT = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}


@contextmanager
def report_progress() -> Iterator[Progress]:
    """Yield a callback that draws progress bars, and print the `depthcal` logger's messages above them.

    Unless DEPTHCAL_DEBUG is set, library warnings are ignored. That filter has the lowest priority, so filters from
    `-W`, PYTHONWARNINGS or a test runner still apply.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = progress.Progress(progress.TextColumn("{task.description}", markup=False), *columns, console=console)
    tasks: dict[str, progress.TaskID] = {}

    def update_progress(label: str, done: int, total: int) -> None:
        if label not in tasks:
            bars.start()
            tasks[label] = bars.add_task(label, total=total, completed=done)
        elif done < bars.tasks[tasks[label]].completed:  # a reused label restarts its timer
            bars.reset(tasks[label])
        bars.update(tasks[label], completed=done, total=total)

    class ConsoleHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            console.print(prefix + record.getMessage(), markup=False, highlight=False, emoji=False, soft_wrap=True)

    log, handler = logging.getLogger("depthcal"), ConsoleHandler()
    previous_level, previous_propagate = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            if not os.environ.get("DEPTHCAL_DEBUG"):
                warnings.simplefilter("ignore", append=True)
                os.environ.update(_QUIET_ENVIRONMENT | dict(os.environ))
            yield update_progress
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = previous_propagate
        if tasks:
            bars.stop()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table with a left-aligned first column and right-aligned other columns, without truncating cells."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if i else "left") for i, name in enumerate(header)]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    click.echo(title)
    Console(markup=False, highlight=False, emoji=False, width=400).print(table)
