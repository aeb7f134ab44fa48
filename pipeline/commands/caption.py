"""`depthcal caption`."""

from typing import Any

import click

from ..errors import DepthcalError
from . import console, options


@click.command("caption")
@click.option("--dataset", required=True, metavar="NAME", help="nyu, kitti, sunrgbd, ddad, or a name for your own.")
@click.option("--root", metavar="DIR", help="The data set's directory or manifest.  [default: data/NAME]")
@click.option("--split", metavar="NAME", help="train, val or test.  [default: all that are found]")
@click.option("--split-file", metavar="FILE", help="A list of the split's frames.")
@click.option("--limit", type=int, metavar="N", help="Only the first N frames of each split.")
@click.option("--every", type=int, metavar="N", help="Only every Nth frame, as in extract.")
@click.option(
    "--captioner",
    metavar="ID|DIR|paper",
    help="A transformers image-text model, or the paper's two LLaVA-1.6 models.  [default: SmolVLM-256M-Instruct]",
)
@click.option("--count", type=int, metavar="K", help="Captions for each training image.  [default: 5; paper: 15]")
@click.option("--test-count", type=int, metavar="K", help="Captions for each test image.  [default: 1]")
@click.option(
    "--manifests",
    default="manifests",
    metavar="DIR",
    type=options.OUTPUT_DIRECTORY,
    help="The captions go to captions/ in this directory.",
)
@options.device
def command(**settings: Any) -> None:
    """Describe each image of a data set in one-sentence captions.

    An interrupted run resumes. The captioner and the counts are saved, so `extract` needs no flags to use the result.
    """
    from ..extract.captioning import CaptionConfig, generate_captions

    with console.report_progress() as progress:
        result = generate_captions(CaptionConfig(**settings), progress)
    counts = {split.name: [len(frame.captions) for frame in split.frames] for split in result.splits}
    rows = [(name, str(sum(map(bool, each))), str(sum(each))) for name, each in counts.items()]
    console.print_table(f"Captions are in {result.path}", ("split", "images", "captions"), rows)
    if result.errors:
        details = "".join(f"\n  {message}" for message in result.errors)
        raise DepthcalError(f"These images could not be read. Fix or remove them and rerun the command:{details}")
