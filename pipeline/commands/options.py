"""Options that several commands share."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

cache = click.option("--cache", default="cache", metavar="DIR|URL", help="The cache that `extract` writes.")
device = click.option("--device", help="A torch device, such as cpu or cuda:1.  [default: cuda if there is one]")
precision = click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16", "float16", "int16"]),
    default="auto",
    help="auto is the fastest that the hardware supports.",
)


class OutputPath(click.Path):
    """An output path, checked for write access before any work starts. URLs are not checked."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(value).absolute()
        if "://" not in str(value):
            directory = next(
                candidate
                for candidate in (path, *path.parents)
                if candidate.is_dir() or (candidate != path and candidate.exists())
            )
            try:
                tempfile.TemporaryFile(dir=directory).close()
            except OSError as error:
                self.fail(f"Cannot write in {directory} ({error.strerror}). Choose a writable location.", param, ctx)
        return super().convert(value, param, ctx)


OUTPUT_DIRECTORY, OUTPUT_FILE = OutputPath(file_okay=False), OutputPath(dir_okay=False)


def add_cached_model_options[Command: Callable[..., None]](command: Command) -> Command:
    """Add --backbone and --text-encoder, which select among the models in a cache."""
    help_text = "One of the cache's models, by name or fingerprint.  [default: the newest]"
    command = click.option("--text-encoder", metavar="NAME", help=help_text)(command)
    return click.option("--backbone", "backbones", multiple=True, metavar="NAME", help=help_text)(command)
