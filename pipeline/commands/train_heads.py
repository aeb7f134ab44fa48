"""depthcal train-heads"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from . import console, options

if TYPE_CHECKING:
    from ..heads import Heads


@click.command()
@options.cache
@click.option("--dataset", "datasets", multiple=True, metavar="NAME", help="Repeat for several.  [default: all cached]")
@click.option(
    "--init", metavar="starter|DIR", help="Adapt these heads instead of training new ones. Best for few frames."
)
@click.option("--recipe", default="default", metavar="NAME", help="default, paper, or one of the paper's variants.")
@click.option(
    "--depth-loss", type=click.Choice(["sketch", "exact"]), help="On sketches or on full maps.  [default: the recipe's]"
)
@click.option("--epochs", multiple=True, metavar="N[,N...]", help="[default: the recipe's]")
@click.option(
    "--lr", multiple=True, metavar="RATE[,RATE...]", help="The initial learning rate.  [default: the recipe's]"
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="FIELD=VALUE[,VALUE...]",
    help="Override any field of the recipe, such as width=64 or features=fusion+hidden. Repeat for several.",
)
@click.option("--seed", default=0, metavar="N", help="The same seed gives the same heads.")
@click.option(
    "--out", metavar="DIR", type=options.OUTPUT_DIRECTORY, help="[default: a directory under the cache's heads/]"
)
@options.add_cached_model_options
@options.device
def command(epochs: Sequence[str], lr: Sequence[str], assignments: Sequence[str], **settings: Any) -> None:
    """Train the calibration heads from the cache.

    Lists of values train every combination, and keep the heads with the lowest validation AbsRel.
    Run it again to resume after an interruption.
    """
    from ..calibration.overrides import parse_overrides
    from ..train import TrainConfig, train_heads

    overrides = parse_overrides([*(f"epochs={x}" for x in epochs), *(f"lr={x}" for x in lr), *assignments])
    with console.report_progress() as progress:
        heads = train_heads(TrainConfig(**settings, overrides=overrides), progress)
    if heads.adapted_from:
        click.echo(f"Adapted the heads {heads.adapted_from[-1]['heads']}.")
    else:
        _print_training_summary(heads)
    click.echo(f"Saved the heads in {heads.name}")


def _print_training_summary(heads: "Heads") -> None:
    for training_set in heads.training_sets:
        counts = f"{training_set.frames:,} training and {training_set.validation_frames:,} validation frames"
        click.echo(f"{training_set.dataset}: {counts}.")
    if heads.sweep:
        _print_sweep(heads.sweep)
    last_epoch = heads.history[-1]
    terms = ", ".join(f"{name} {value:.4f}" for name, value in last_epoch.items() if name.endswith("loss"))
    click.echo(f"Epoch {last_epoch['epoch']}: {terms}")
    if (score := last_epoch["validation_abs_rel"]) is not None:
        click.echo(f"Validation AbsRel, on sketches: {score:.4f}")


def _print_sweep(sweep: Sequence[dict[str, Any]]) -> None:
    rows = []
    for candidate in sweep:
        values, score = candidate["overrides"].values(), candidate["validation_abs_rel"]
        cells = ["+".join(value) if isinstance(value, tuple) else str(value) for value in values]
        rows.append([*cells, "diverged" if score is None else f"{score:.4f}"])
    console.print_table("Candidates; the first is saved", [*sweep[0]["overrides"], "validation AbsRel"], rows)
