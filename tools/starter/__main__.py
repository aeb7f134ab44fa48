"""Rebuild the starter model: `python -m tools.starter DATA WORK`. pipeline/starter/README.md describes DATA."""

from pathlib import Path

import click

import depthcal
from depthcal.commands.console import report_progress
from depthcal.frozen.backbones.starter import STARTER, STARTER_ENCODER, list_starter_decoders
from depthcal.heads import STARTER as STARTER_DIRECTORY

from .extraction import TEXT_ENCODER, TRAINING_DATASETS, extract_training_data

DECODER_PATH = list_starter_decoders()[STARTER]


@click.command()
@click.argument("data_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work_directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--decoder-minutes", default=42.0, show_default=True, help="With 0, only the heads are rebuilt.")
@click.option(
    "--initial-decoder",
    default=DECODER_PATH,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The weights that the decoder starts from.  [default: the newest shipped decoder]",
)
def main(data_directory: Path, work_directory: Path, decoder_minutes: float, initial_decoder: Path) -> None:
    """Train the decoder, extract with it, and train the heads. Replaces the newest decoder and the shipped heads."""
    if decoder_minutes:
        from .decoder import StarterNetwork, train_decoder

        train_decoder(
            data_directory, StarterNetwork(STARTER_ENCODER, initial_decoder), DECODER_PATH, 60 * decoder_minutes
        )
    extract_training_data(data_directory, work_directory)
    config = depthcal.TrainConfig(
        work_directory / "cache", TRAINING_DATASETS, out=STARTER_DIRECTORY, text_encoder=TEXT_ENCODER
    )
    with report_progress() as progress:
        click.echo(f"Saved the heads in {depthcal.train_heads(config, progress).name}")


if __name__ == "__main__":
    main()
