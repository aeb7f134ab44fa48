"""The command line: options in, tables and progress out. Stages are imported inside commands, so help is instant."""

import gc
import importlib
import os
from difflib import get_close_matches
from typing import Any

import click

from ..errors import DepthcalError

COMMANDS = (
    "demo",
    "predict",
    "app",
    "extract",
    "caption",
    "train-heads",
    "evaluate",
    "compare",
    "report",
    "export",
    "list",
    "remove",
    "verify",
)
"""Each is the `command` of the module with that name."""
_RESUMABLE_COMMANDS = ("predict", "extract", "caption", "train-heads", "report")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if (matches := get_close_matches(cmd_name, COMMANDS, 1)) and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {matches[0]!r}?")
            return None
        return importlib.import_module(f".{cmd_name.replace('-', '_')}", __name__).command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            if ctx.invoked_subcommand in _RESUMABLE_COMMANDS:
                click.echo("\nRun the same command again to resume.", err=True, nl=False)
            raise
        except (DepthcalError, OSError) as error:
            if os.environ.get("DEPTHCAL_DEBUG") or isinstance(error, BrokenPipeError):
                raise
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="depthcal")
def main() -> None:
    """Turn a frozen relative-depth model into metres."""
    # torch creates many long-lived objects, which the collector would otherwise scan repeatedly during imports.
    gc.set_threshold(100_000)
