"""depthcal report"""

from typing import Any

import click

from . import console, options


@click.command()
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    type=options.OUTPUT_DIRECTORY,
    help="The output directory for HTML, Markdown, LaTeX, CSV and figures.",
)
@options.cache
@click.option(
    "--dataset",
    "datasets",
    multiple=True,
    metavar="NAME",
    help="Train on it, separately and jointly with the others named.  [default: each separately, and nyu with kitti]",
)
@click.option("--seeds", default=3, metavar="N", help="The number of runs averaged in each row.")
@click.option(
    "--depth-loss", type=click.Choice(["sketch", "exact"]), help="On sketches or on full maps.  [default: the recipe's]"
)
@click.option("--epochs", type=int, metavar="N", help="[default: the recipe's]")
@click.option("--backbone", "backbones", multiple=True, metavar="NAME", help="By name or fingerprint.  [default: all]")
@click.option("--text-encoder", metavar="NAME", help="By name or fingerprint.  [default: all]")
@options.device
def command(**settings: Any) -> None:
    """Generate the paper's tables and figures from the cache.

    It trains the heads that are missing and keeps them in the cache, so a rerun only scores and draws.
    """
    from ..report import ReportConfig, write_report

    with console.report_progress() as progress:
        page = write_report(ReportConfig(**settings), progress)
    click.echo(f"Open {page}. Markdown, LaTeX and CSV are in the same directory.")
