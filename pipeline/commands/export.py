"""`depthcal export`."""

from typing import Any

import click

from . import console, options
from .predict import add_model_options


@click.command("export")
@click.option("--out", required=True, metavar="FILE", type=options.OUTPUT_FILE, help="The .onnx file to write.")
@click.option("--caption", help="The caption of every image.  [default: generated from --image if needed]")
@click.option("--image", type=click.Path(exists=True, dir_okay=False), help="A photo to verify the file on.")
@click.option(
    "--size",
    type=(int, int),
    metavar="HEIGHT WIDTH",
    help="The image size that --focal refers to.  [default: that of --image, else 480 640]",
)
@click.option("--focal", type=float, metavar="F", help="The default focal length in pixels.  [default: --image's EXIF]")
@click.option("--fixed-rank", is_flag=True, help="Require the batch axis and the focal input, as some runtimes do.")
@add_model_options
def command(**settings: Any) -> None:
    """Write one ONNX file from images to metric depth."""
    with console.report_progress() as progress:
        from ..predict.onnx_export import ExportConfig, export_onnx

        result = export_onnx(ExportConfig(**settings), progress)
    shape = "(B, H, W, 3)" if settings["fixed_rank"] else "(H, W, 3) or (B, H, W, 3)"
    caption = "" if result.caption is None else f', with the caption "{result.caption}"'
    click.echo(f"Wrote {result.path} for uint8 RGB images of shape {shape}{caption}")
    click.echo(f"onnxruntime agrees with predict within {result.error:.4%}.")
