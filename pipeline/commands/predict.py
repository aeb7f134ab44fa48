"""`depthcal predict`."""

import gc
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import click

from . import console, options

_MAX_SUMMARY_COUNT = 20


class Numbers(click.ParamType):
    """Comma-separated numbers, whose count must match one of `forms`, such as "COLUMN,ROW"."""

    def __init__(self, *forms: str) -> None:
        self.name, self.lengths = "|".join(forms), [form.count(",") + 1 for form in forms]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        parts = value.split(",")
        if len(parts) not in self.lengths:
            self.fail(f"{value!r} is not {self.name}.", param, ctx)
        return tuple(click.FLOAT.convert(part, param, ctx) for part in parts)


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select the heads and locate their frozen models."""
    backbone_help = (
        "Any depth model. If it has no heads of its own, its output is aligned to that of the shipped heads. "
        "With --heads, the location of their backbone."
    )
    for option in (
        click.option("--captioner", metavar="ID|DIR", help="The model that generates missing captions."),
        click.option("--text-encoder", metavar="ID|DIR", help="The location of the heads' text encoder, if it moved."),
        click.option("--backbone", metavar="ID|DIR", help=backbone_help),
        click.option("--dataset", metavar="NAME", help="Whose backbone to use, if the heads have one per data set."),
        options.cache,
        click.option("--heads", metavar="DIR|ID", help="[default: the newest in the cache, else starter]"),
    ):
        command = option(command)
    return command


@click.command("predict")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", required=True, metavar="DIR", type=options.OUTPUT_DIRECTORY, help="The output directory.")
@click.option("--caption", help="One caption for all inputs.")
@click.option("--captions", type=click.Path(exists=True), help="A captions file, with one caption for each input.")
@click.option("--focal", type=Numbers("F", "FX,FY,CX,CY"), help="The camera, in pixels.  [default: from EXIF]")
@click.option("--focal-35mm", type=float, metavar="MM", help="The focal length as a 35 mm equivalent.")
@click.option(
    "--relative-depth",
    metavar="FILE|DIR",
    type=click.Path(exists=True),
    help="Another model's inverse depth, to convert to metres. In a directory, files are named after the inputs.",
)
@click.option(
    "--distance",
    "distances",
    type=Numbers("COLUMN,ROW,METRES"),
    multiple=True,
    help="A known depth, which fixes the scale. Repeat it to fit the shift too.",
)
@click.option(
    "--sparse-depth",
    metavar="FILE|DIR",
    type=click.Path(exists=True),
    help="A range sensor's depth map, or a CSV of column,row,metres, to fit the scale and shift to.",
)
@click.option("--depth-scale", type=float, metavar="N", help="The value of one metre in --sparse-depth, such as 1000.")
@click.option(
    "--known-length",
    "known_lengths",
    type=Numbers("COLUMN,ROW,COLUMN,ROW,METRES"),
    multiple=True,
    help="A known length between two pixels, which fixes the scale. Repeatable.",
)
@click.option(
    "--measure",
    "measurements",
    type=Numbers("COLUMN,ROW", "COLUMN,ROW,COLUMN,ROW"),
    multiple=True,
    help="Print the distance to one pixel, or the length between two. Repeatable.",
)
@click.option("--ply", is_flag=True, help="Also write a coloured point cloud.")
@click.option("--png", is_flag=True, help="Also write depth as a 16-bit PNG.")
@click.option("--bounds", is_flag=True, help="Also write the ends of each pixel's 90% interval.")
@click.option("--preview/--no-preview", default=True, help="Write depth in colour with a legend.")
@click.option("--every", default=1, metavar="N", type=click.IntRange(1), help="Predict one video frame in N.")
@click.option("--force", is_flag=True, help="Also recompute inputs whose outputs are up to date.")
@add_model_options
@options.precision
@options.device
def command(ply: bool, png: bool, bounds: bool, preview: bool, **settings: Any) -> None:
    """Predict metric depth for photos, videos, or directories of them."""
    with console.report_progress() as progress:
        from ..predict import Outputs, PredictConfig, predict_files

        gc.freeze()  # the collection at exit then skips torch's objects
        outputs = Outputs(preview=preview, bounds=bounds, png=png, ply=ply)
        result = predict_files(PredictConfig(outputs=outputs, **settings), progress)
    _print_summaries(result.sidecars, None if settings["measurements"] else _MAX_SUMMARY_COUNT)
    counts = {
        "already up to date": len(result.reused),
        "with an estimated focal length": sum(item["camera"]["source"] == "guess" for item in result.sidecars.values()),
        "other file(s) skipped": len(result.skipped),
    }
    notes = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    total = f"Wrote {len(result.sidecars)} of {len(result.sidecars) + len(result.failures)} to {settings['out']}"
    click.echo(f"{total} ({notes})" if notes else total)
    if result.failures:
        raise click.ClickException("\n".join(["These inputs failed:", *result.failures.values()]))


def _print_summaries(sidecars: dict[Path, dict[str, Any]], max_count: int | None) -> None:
    """Print a line for each of the first `max_count` inputs, with its full path if its name is not unique."""
    name_counts = Counter(path.name for path in sidecars)
    for path, sidecar in islice(sidecars.items(), max_count):
        label = path.name if name_counts[path.name] == 1 else path
        click.echo(f"{click.format_filename(label)}: {_format_summary(sidecar)}")
        for measurement in sidecar.get("measurements", ()):
            click.echo(f"  {_format_measurement(measurement)}")
    if max_count and len(sidecars) > max_count:
        click.echo(f"... and {len(sidecars) - max_count:,} more; see their .json files.")


def _format_summary(sidecar: dict[str, Any]) -> str:
    camera = sidecar["camera"]
    origin = "estimated" if camera["source"] == "guess" else camera["source"]
    parts = [f"focal length {camera['fy']:.0f} px ({origin}{', uncertain' if camera['uncertainty'] else ''})"]
    if box := sidecar["content_box"]:
        parts.append(f"{box[2] - box[0]}x{box[3] - box[1]} picture inside bars")
    if "frames" in sidecar:
        return ", ".join([f"{sidecar['frames']} frames in {len(sidecar['shots'])} shot(s)", *parts])
    if sidecar["median_depth"] is None:
        return "every pixel is out of range"
    if (fraction := sidecar["flags"]["out_of_range_share"]) >= 0.005:
        parts.append(f"{fraction:.0%} out of range")
    if alignment := sidecar["alignment"]:
        parts.append(f"relative depth aligned (correlation {alignment['correlation']:.2f})")
    if sidecar["pinned"]:
        parts.append(f"{sidecar['pinned']} fitted to known values")
    if sidecar["caption"]:
        parts.append(f'"{sidecar["caption"]}"')
    bounds = sidecar["bounds"]
    return ", ".join([f"median {sidecar['median_depth']:.2f} m ({bounds['near']:.2f} to {bounds['far']:.2f})", *parts])


def _format_measurement(measurement: dict[str, Any]) -> str:
    pixels = [f"({column:g}, {row:g})" for column, row in measurement["pixels"]]
    subject = f"distance to {pixels[0]}" if len(pixels) == 1 else f"length from {pixels[0]} to {pixels[1]}"
    interval = f"90% interval {measurement['lower']:.3f} to {measurement['upper']:.3f}"
    return f"{subject}: {measurement['metres']:.3f} m ({interval})"
