"""Writers of input files and readers of output files, for the tests of the `predict` command."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tests.predict.fakes import generate_image


def write_photo(path, pixels=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_image() if pixels is None else pixels).save(path, **options)


def write_video(path, frames, codec_name="png", pixel_format="rgb24", container=None, configure=None):
    """Lossless by default. `configure` receives the stream before the first frame is encoded."""
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec_name, Fraction(30000, 1001))
        codec = stream.codec_context
        codec.pix_fmt, (codec.height, codec.width) = pixel_format, frames[0].shape[:2]
        if configure:
            configure(stream)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        file.mux(stream.encode())


def read_sidecar(stem):
    return json.loads(Path(f"{stem}.json").read_text())


def list_depth_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*.npy"))
