"""`predict` with the shipped model, against transformers' depth pipeline. It downloads the starter's frozen models.

The peer has the starter backbone's architecture and input size, with random weights. In the cold rows, both sides start
a process, read a JPEG file, and write a .npy map and a preview at its size; no caption is given.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import transformers

import depthcal
from depthcal.frozen.backbones.starter import STARTER_SIZE
from tests.predict.files import write_video

from ..hardware import compare_to_matmul
from ..inputs import CAPTION, MAP_SIZE, PHOTO_SIZES, RenderedFrames, count_flops, write_depth_anything, write_photo
from ..measurement import Context, Measurement
from ..timing import CLI, run_python, time_alternately, time_call

PIPELINE_SCRIPT = """
import sys, numpy, transformers
model, photo, output = sys.argv[1:]
result = transformers.pipeline("depth-estimation", model, device="cpu")(photo)
numpy.save(output + "/depth.npy", result["predicted_depth"].numpy())
result["depth"].save(output + "/depth.png")
"""


def measure_topic(context: Context) -> Iterator[Measurement]:
    directory, repeats = context.directory, context.select_size(3, 1)
    model = write_depth_anything(directory / "model", STARTER_SIZE)
    predictor = depthcal.load("starter", device="cpu")
    caption = CAPTION if predictor.generates_captions else None  # the `language` topic times the captioner
    pipeline = transformers.pipeline("depth-estimation", str(model), device="cpu")

    def run_command(photo: Path) -> None:
        options = "--heads", "starter", "--device", "cpu", "--out", tempfile.mkdtemp(dir=directory)
        run_python(CLI, "predict", photo, *options, cwd=directory)

    for name, size in list(PHOTO_SIZES.items())[: context.select_size(None, 1)]:
        photo = write_photo(directory / f"{size[0]}.jpg", size)
        works = partial(predictor, photo, caption), partial(pipeline, str(photo))
        seconds, peer_seconds = time_alternately(lambda works=works: works[0]().depth, works[1], repeats=repeats)
        flop_count = count_flops(model, predictor.backbone.get_input_size(*size))
        limit = compare_to_matmul(flop_count, seconds, predictor.backbone.precision)
        yield Measurement(f"warm, one {name} photo", seconds, "transformers' pipeline", peer_seconds, **limit)

        works = (
            partial(run_command, photo),
            partial(run_python, "-c", PIPELINE_SCRIPT, model, photo, directory, cwd=directory),
        )
        is_small = size == MAP_SIZE
        times = time_alternately(*works, repeats=repeats if is_small else 1, warm_up=is_small and not context.smoke)
        yield Measurement(f"cold, one {name} photo", times[0], "transformers' pipeline", times[1], 2, 3)

    frames = RenderedFrames(scene_count=1)
    for count in context.select_size((2, 16), (2,)):
        images = [frames[i][0] for i in range(count)]
        works = partial(predictor, images, caption), lambda images=images: [predictor(x, caption) for x in images]
        seconds, peer_seconds = (total / count for total in time_alternately(*works, repeats=1, warm_up=False))
        yield Measurement(f"one image of a batch of {count}", seconds, "our calls, one by one", peer_seconds)
    for size, count in context.select_size(((MAP_SIZE, 48), ((1080, 1920), 24)), (((48, 64), 2),)):
        yield measure_video(directory, size, count, caption)


def measure_video(directory: Path, size: tuple[int, int], frame_count: int, caption: str | None) -> Measurement:
    frames, path = RenderedFrames(scene_count=1), directory / f"{size[0]}.mp4"
    write_video(path, [frames.get_resized_image(4 * i, size) for i in range(frame_count)], "libx264", "yuv420p")
    config = depthcal.PredictConfig([path], directory / "video", caption, heads="starter", device="cpu")
    results = []
    seconds = time_call(lambda: results.append(depthcal.predict_files(config)), min_seconds=0)
    assert not results[0].failures, results[0].failures
    note = f"{frame_count} frames; includes model loading, .npy files and the preview video"
    return Measurement(f"one frame of a {size[1]} x {size[0]} video", seconds / frame_count, note=note)
