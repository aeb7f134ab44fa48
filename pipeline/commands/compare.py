"""depthcal compare"""

from typing import Any

import click

from . import console, options


@click.command()
@click.argument("heads", nargs=-1)
@options.cache
@click.option("--dataset", metavar="NAME", help="[default: every cached test split]")
@click.option("--protocol", metavar="NAME", help="The crop and depth range.  [default: the data set's standard one]")
@click.option("--json", metavar="FILE", type=options.OUTPUT_FILE, help="Write every metric of every row.")
@options.device
def command(**settings: Any) -> None:
    """Score several heads side by side.

    Each of HEADS is a name from `depthcal list`, a directory, a URL, a hub id or `starter`. By default, all usable
    heads in the cache are compared. "group AbsRel" gives equal weight to each scene, sequence or camera.
    """
    from ..evaluate import CompareConfig, compare_heads

    with console.report_progress() as progress:
        comparisons = compare_heads(CompareConfig(**settings), progress)
    click.echo("\n\n".join(comparison.format_table() for comparison in comparisons))
