"""depthcal demo"""

from pathlib import Path

import click

from . import console, options


@click.command()
@click.option("--out", default="demo", type=options.OUTPUT_DIRECTORY, metavar="DIR", help="The output directory.")
def command(out: str) -> None:
    """Run the three stages on rendered rooms and streets."""
    from ..demo.pipeline import run_demo

    with console.report_progress() as progress:
        demo = run_demo(Path(out), progress)
    for result in demo.results:
        click.echo(f"\n{result.format_table()}")
    click.echo(f"\nThe picture is in {demo.image_path}. For a photo of your own: depthcal predict PHOTO --out DIR")
