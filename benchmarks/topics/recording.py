"""From a ROS 2 bag to adapted heads and a table, in three commands. It downloads the starter's frozen models."""

import io
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from depthcal.data import find_splits, load_depth, load_image
from depthcal.utils.concurrency import map_in_threads
from tests.data.bag_files import write_bag

from ..inputs import CAPTION, MAP_SIZE, RenderedFrames
from ..measurement import Context, Measurement
from ..timing import time_call, time_command

FRAME_COUNT = 3000


def measure_topic(context: Context) -> Iterator[Measurement]:
    bag, frame_count = write_recording(context)

    def read_frames() -> None:
        for split in find_splits("bag", bag):
            list(map_in_threads(lambda x, s=split: (load_image(s, x).shape, load_depth(s, x).per_metre), split.frames))

    yield Measurement(f"index and decode a bag, one of {frame_count:,} frames", time_call(read_frames, 0) / frame_count)
    for options in context.select_size((("--every", 200), ("--every", 15, "--views", 0)), (("--views", 0),)):
        yield measure_commands(bag, frame_count, options)


def write_recording(context: Context) -> tuple[Path, int]:
    """Write an MCAP bag of JPEG colour and raw 16-bit depth. Return its path and frame count."""
    frame_count, size = context.select_size((FRAME_COUNT, MAP_SIZE), (12, (48, 64)))
    frames, path = RenderedFrames(size), context.directory / "recording"
    with write_bag(path, "mcap") as bag:
        bag.add_camera_info("/camera/color/camera_info", frames.focal, size)
        for index in range(frame_count):
            pixels, depth = frames[index]
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
            bag.add_compressed_image("/camera/color/image_raw/compressed", index, buffer.getvalue(), "jpeg")
            bag.add_image("/camera/aligned_depth_to_color/image_raw", index, depth, "16UC1")
    return path, frame_count


def measure_commands(bag: Path, frame_count: int, options: tuple) -> Measurement:
    """Time `extract` with `options`, `train-heads --init starter` and `evaluate`, each in a new process."""
    label = " ".join(map(str, options))
    shared = "--cache", bag.parent / f"cache {label}", "--device", "cpu"
    models = "--backbone", "starter", "--text-encoder", "all-MiniLM-L6-v2", "--caption", CAPTION
    commands = {
        "extract": ("--dataset", "bag", "--root", bag, *models, *options),
        "train-heads": ("--init", "starter"),
        "evaluate": (),
    }
    times = {name: time_command(name, *arguments, *shared, cwd=bag.parent) for name, arguments in commands.items()}
    note = ", ".join(f"`{name}` {seconds:.1f} s" for name, seconds in times.items())
    return Measurement(f"a bag of {frame_count:,} frames to adapted heads, `{label}`", sum(times.values()), note=note)
