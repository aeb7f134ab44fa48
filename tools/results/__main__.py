"""`python -m tools.results DATA WORK [TABLE...]` prints the accuracy tables of the docs as Markdown."""

from pathlib import Path

import click

from depthcal.heads import Heads

from . import adaptation, measuring, precision, settings, shipped
from .study import Study

TABLES = {
    "cameras": shipped.print_camera_table,
    "sources": shipped.print_source_table,
    "baselines": shipped.print_baseline_table,
    "masks": shipped.print_mask_table,
    "edges": shipped.print_edge_table,
    "captions": shipped.print_caption_table,
    "language": settings.print_language_table,
    "ablations": settings.print_ablation_table,
    "recipes": settings.print_recipe_table,
    "adaptation": adaptation.print_adaptation_table,
    "measuring": measuring.print_measuring_table,
    "precision": precision.print_precision_table,
}


@click.command()
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work_directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--heads", default="starter", show_default=True, help="The heads to score and to adapt.")
def main(data_directory: Path, work_directory: Path, tables: tuple[str, ...], heads: str) -> None:
    """Print TABLES, by default all. WORK_DIRECTORY keeps the cache, so a second run is much faster."""
    study = Study(data_directory, work_directory, Heads.load(heads))
    for name in tables or TABLES:
        click.echo(f"{name}: {TABLES[name].__doc__}\n")
        TABLES[name](study)


if __name__ == "__main__":
    main()
