"""depthcal extract"""

import re
from typing import Any

import click

from . import console, options


def _parse_input_size(ctx: click.Context, param: click.Parameter, value: str | None) -> int | tuple[int, int] | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", value)):
        raise click.BadParameter("expected a short side, such as 518, or height x width, such as 434x560.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_features(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    features: dict[str, str] = {}
    for value in values:
        name, _, path = value.partition("=")
        if not path or name in features:
            raise click.BadParameter(f"expected NAME=PATH with a distinct NAME, such as clip=clip.npz; got {value}.")
        features[name] = path
    return features


@click.command()
@click.option("--dataset", required=True, metavar="NAME", help="nyu, kitti, sunrgbd, ddad, or any name for your own.")
@click.option(
    "--root", metavar="PATH", help="Its directory, manifest or bag.  [default: data/NAME, or $DEPTHCAL_DATA/NAME]"
)
@click.option("--split", metavar="NAME", help="train, val or test.  [default: every split found]")
@click.option("--split-file", metavar="FILE", help="A list or manifest of the frames.")
@click.option(
    "--captions",
    metavar="PATH",
    help="JSON Lines, or a tree of text files.  [default: captions.jsonl in the root, else generated]",
)
@click.option("--caption", metavar="TEXT", help="One caption for every frame.")
@click.option("--depth-scale", type=float, metavar="N", help="The stored value of one metre: 1000 for millimetres.")
@click.option("--focal", type=float, metavar="PIXELS", help="The focal length of every frame.")
@click.option("--backbone", metavar="ID|DIR", help="[default: the cache's only one, else Depth Anything V2 Small]")
@click.option("--text-encoder", metavar="ID|DIR", help="[default: the cache's only one, else CLIP RN50]")
@click.option("--preset", metavar="NAME", help="The paper's models and sizes: paper-depth-anything or paper-dpt.")
@click.option(
    "--input-size",
    callback=_parse_input_size,
    metavar="N|HxW",
    help="The backbone's short side or exact size.  [default: its own]",
)
@click.option("--keep-border", is_flag=True, help="Show the backbone a white border, as NYUv2 has.")
@options.precision
@click.option("--captioner", metavar="ID|DIR", help="For frames with no caption.  [default: SmolVLM-256M-Instruct]")
@click.option(
    "--views",
    type=int,
    metavar="N",
    help="Random crops of each training and validation frame.  [default: fewer for more frames; 0 with --preset]",
)
@click.option(
    "--relative-depth",
    metavar="[NAME=]DIR",
    help="Another model's inverse depth, one file for each image, instead of the backbone's.",
)
@click.option(
    "--features",
    multiple=True,
    callback=_parse_features,
    metavar="NAME=PATH",
    help="Add per-image features: an .npz keyed by image path, or a directory of .npy files. Repeatable.",
)
@options.cache
@click.option(
    "--manifests",
    default="manifests",
    metavar="DIR",
    type=options.OUTPUT_DIRECTORY,
    help="Where each split's list of frames is written.",
)
@click.option("--every", type=int, metavar="N", help="Only every N-th frame of each recording.")
@click.option("--limit", type=int, metavar="N", help="Only the first N frames of each split.")
@click.option(
    "--workers",
    type=int,
    metavar="N",
    help="Worker processes on this machine.  [default: one for each GPU if there are several]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on an existing dask cluster.")
@options.device
def command(**settings: Any) -> None:
    """Run the frozen models over a data set, into the cache.

    Run it again to resume, to add changed frames or captions, or to repair the cache. It computes only what is
    missing.
    """
    from ..extract import ExtractConfig, extract
    from ..store.index import describe_model

    with console.report_progress() as progress:
        result = extract(ExtractConfig(**settings), progress)
    console.print_table(
        f"{settings['dataset']} is in {result.cache}, under {describe_model(result.backbone)} and {result.text}.",
        ["split", "frames", "views", "excluded rows", "no valid depth", "captions", "truncated captions"],
        [
            [s.name, *(f"{n:,}" for n in (s.frames, s.views, s.excluded, s.empty, s.captions, s.cut))]
            for s in result.splits
        ],
    )
    counts = result.new_frames, result.new_views, result.new_captions
    if any(counts):
        click.echo("Computed frames: {:,}; views: {:,}; distinct captions: {:,}.".format(*counts))
    else:
        click.echo("There was nothing to compute.")
    for name in settings["features"]:
        click.echo(f"Recipes can now name the feature {name}.")
