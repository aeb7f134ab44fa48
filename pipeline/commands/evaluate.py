"""depthcal evaluate"""

from typing import Any

import click

from . import console, options


@click.command()
@options.cache
@click.option(
    "--heads",
    metavar="DIR",
    help="A directory, URL, hub id, name in the cache, or `starter`.  [default: the cache's newest]",
)
@click.option("--dataset", metavar="NAME", help="[default: every cached test split]")
@click.option("--zero-shot", metavar="NAME", help="Like --dataset, but reject heads that were trained on it.")
@click.option("--protocol", metavar="NAME", help="The crop and depth range.  [default: the data set's standard one]")
@click.option(
    "--json", metavar="FILE", type=options.OUTPUT_FILE, help="Write the overall, per-group and per-image scores."
)
@click.option(
    "--save-depth", metavar="DIR", type=options.OUTPUT_DIRECTORY, help="Write the heads' depth as float32 metres."
)
@options.device
def command(**settings: Any) -> None:
    """Score heads and baselines on the cached test frames."""
    from ..evaluate import EvaluateConfig, evaluate_heads

    with console.report_progress() as progress:
        results = evaluate_heads(EvaluateConfig(**settings), progress)
    click.echo(f"Heads: {results[0].heads}")
    for result in results:
        click.echo(f"\n{result.format_table()}")
