"""Video decoding as a player displays it, and H.264 encoding, through PyAV."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..data.image_io import apply_orientation, check_image_size
from ..data.panorama import build_panorama_error
from ..data.video_frames import convert_frame_to_srgb, get_frame_orientation
from ..errors import DepthcalError

_TRANSPORT_STREAM_SUFFIXES = (".ts", ".mts", ".m2ts", ".m2t")
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".f4v", ".ogv"}
    | {".mpg", ".mpeg", ".m2v", ".vob", ".mxf", ".dv", ".y4m", ".mjpeg", ".mjpg", ".h264", ".h265", ".hevc"}
    | set(_TRANSPORT_STREAM_SUFFIXES)
)
_TIME_BASE = Fraction(1, 90_000)
_SPHERICAL_PROJECTIONS = ("equirectangular", "cubemap", "equirectangular", "equirectangular", None, "fisheye")
"""By the value of FFmpeg's AVSphericalProjection. None is rectilinear."""


@dataclass(frozen=True)
class VideoStream:
    """The frames that are selected from an open video."""

    frame_rate: Fraction
    """Average frames per second."""
    frame_count: int
    """According to the container, or 0 if it does not say."""
    frames: Iterator[tuple[float, np.ndarray]]
    """Each frame's time in seconds, and its upright uint8 (H, W, 3) sRGB image with square pixels."""


def is_video_file(path: Path) -> bool:
    """Return whether `path` has a video suffix. TypeScript shares two of them, so those files must be binary."""
    if path.suffix.lower() in _TRANSPORT_STREAM_SUFFIXES and path.is_file():
        with path.open("rb") as file:
            return b"\0" in file.read(1024)
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def open_video(path: Path, every: int = 1) -> Iterator[VideoStream]:
    """Open a video to read one frame in `every`. A corrupt or spherical video raises `DepthcalError`."""
    import av

    try:
        with av.open(str(path.resolve())) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DepthcalError(f"{path} has no video stream that can be decoded.")
            height = stream.codec_context.height
            width = round(stream.codec_context.width * (stream.sample_aspect_ratio or 1))
            check_image_size(height, width, path)
            frame_rate = stream.average_rate or stream.guessed_rate or Fraction(25)
            start_time = float((stream.start_time or 0) * stream.time_base)
            frames = (
                (
                    float(index / frame_rate if frame.time is None else frame.time - start_time),
                    _convert_frame(frame, width, height),
                )
                for index, frame in islice(enumerate(_decode_frames(container, stream, path)), 0, None, every)
            )
            yield VideoStream(frame_rate / every, -(-stream.frames // every), frames)
    except av.FFmpegError as error:
        raise DepthcalError(f"{path} is corrupt or is not a video ({error.strerror}). Copy it again.") from error


def write_video(path: Path, images: Iterable[tuple[float, Image.Image]], frame_rate: Fraction) -> None:
    """Write (seconds, RGB image) pairs as H.264 in yuv420p, which all players support."""
    import av

    with av.open(str(path.resolve()), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(
            "libx264", frame_rate.limit_denominator(1001), {"preset": "veryfast", "crf": "20"}
        )
        codec = stream.codec_context
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        start_time, timestamp = None, -1
        for seconds, image in images:
            padded = ImageOps.expand(image, (0, 0, image.width % 2, image.height % 2), "white")
            if start_time is None:
                start_time, (codec.width, codec.height) = seconds, padded.size
            frame = av.VideoFrame.from_image(padded)
            timestamp = max(timestamp + 1, round((seconds - start_time) / _TIME_BASE))
            frame.pts, frame.time_base = timestamp, _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _decode_frames(container: Any, stream: Any, path: Path) -> Iterator[Any]:
    """Yield the stream's frames. FFmpeg reads a truncated Matroska file without error, so its duration is checked."""
    end_time = 0.0
    for packet in container.demux():
        if packet.pts is not None:
            end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            yield from packet.decode()
    duration = (container.duration or 0) / 1e6
    if "matroska" in container.format.name and end_time < duration - 1:
        raise DepthcalError(
            f"{path} is truncated: it ends after {end_time:.1f} of its {duration:.1f} s. Copy it again."
        )


def _convert_frame(frame: Any, width: int, height: int) -> np.ndarray:
    """Resample to `width` and `height`, convert to sRGB, and apply the display matrix."""
    if (spherical := frame.side_data.get("SPHERICAL")) is not None:
        code = int(np.frombuffer(spherical, np.int32, 1)[0])
        if projection := (_SPHERICAL_PROJECTIONS[code] if code < len(_SPHERICAL_PROJECTIONS) else "spherical"):
            raise build_panorama_error(projection)
    pixels = convert_frame_to_srgb(frame, width, height)
    return np.ascontiguousarray(apply_orientation(pixels, get_frame_orientation(frame)))
