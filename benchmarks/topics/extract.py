"""Depth Anything Small at 518 against OpenVINO, and `extract` against a transformers loop. The weights are random.

In the `extract` rows each side loads its model inside the timing. Ours also reads the ground truth, embeds the caption,
and fits the oracle and the sketch.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import DepthAnythingForDepthEstimation, DPTImageProcessor

from depthcal.extract import ExtractConfig, extract
from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.backbones.backbone import Backbone
from depthcal.utils.concurrency import open_task_pool
from depthcal.utils.device import has_cpu_bfloat16
from tests.tiny_text import write_tiny_text_encoder

from ..hardware import compare_to_matmul
from ..inputs import CAPTION, MAP_SIZE, RenderedFrames, count_flops, write_depth_anything
from ..measurement import Context, Measurement
from ..openvino_peer import compile_queue, convert_network, quantize_model
from ..timing import time_alternately, time_call

VIEW_COUNT = 3


def measure_topic(context: Context) -> Iterator[Measurement]:
    directory = context.directory
    model = write_depth_anything(directory / "model", context.select_size(518, 28))
    text, backbone = write_tiny_text_encoder(directory / "text"), load_backbone(str(model), device="cpu")
    yield from measure_openvino(model, backbone, repeats := context.select_size(3, 1))

    for name, (size, frame_count) in {"NYUv2": (MAP_SIZE, 20), "KITTI": ((352, 1216), 4)}.items():
        frame_count = context.select_size(frame_count, 2)
        root = RenderedFrames(size, 1).write_dataset(directory / name, frame_count)
        runs = partial(run_extract, model, text, root), partial(run_transformers, model, root)
        for run in runs if size == MAP_SIZE else ():
            run(1)  # compiles our kernels, and imports what each side needs
        works = (partial(run, frame_count) for run in runs)
        seconds, peer_seconds = (x / frame_count for x in time_alternately(*works, repeats=repeats, warm_up=False))
        yield Measurement(
            f"`extract`, one {name}-sized frame, {backbone.precision}",
            seconds,
            "transformers in float32, saving .npy",
            peer_seconds,
            *((2, 4) if has_cpu_bfloat16() else (1.5, 2)),
            note=f"{frame_count} frames",
            **compare_to_matmul(count_flops(model, backbone.get_input_size(*size)), seconds, backbone.precision),
        )

    model = write_depth_anything(directory / "starter-sized", context.select_size(266, 28))
    frame_count = context.select_size(12, 2)
    run_extract(model, text, directory / "NYUv2", 1)
    runs = [partial(run_extract, model, text, directory / "NYUv2", frame_count, views) for views in (0, VIEW_COUNT)]
    without_views, with_views = map(time_call, runs)
    yield Measurement("`extract` at the starter's input size of 266, one frame", without_views / frame_count)
    yield Measurement("one further view of that frame", (with_views - without_views) / frame_count / VIEW_COUNT)


def measure_openvino(model_directory: Path, backbone: Backbone, repeats: int) -> Iterator[Measurement]:
    """Each side takes the better of two modes: all threads on one image, and one image for each thread."""
    input_size, image_count = backbone.get_input_size(*MAP_SIZE), torch.get_num_threads()
    image, pixels = RenderedFrames(scene_count=1)[0][0], torch.randn(1, 3, *input_size)
    model = convert_network(DepthAnythingForDepthEstimation.from_pretrained(model_directory), pixels)
    models = {"bfloat16" if has_cpu_bfloat16() else "float32": model, "int8": quantize_model(model, [pixels])}

    def run_openvino(queue: object) -> None:
        for _ in range(image_count):
            queue.start_async([pixels.numpy()])
        queue.wait_all()

    def run_backbone(task_count: int) -> None:
        with open_task_pool(task_count) as pool:
            list(pool.map(backbone.run, [[image]] * image_count))

    works = [partial(run_backbone, count) for count in (1, image_count)]
    works += [partial(run_openvino, compile_queue(x, count)) for x in models.values() for count in (1, image_count)]
    seconds, *peer_times = np.reshape(time_alternately(*works, repeats=repeats), (-1, 2)).min(1) / image_count
    for precision, peer_seconds in zip(models, peer_times, strict=True):
        yield Measurement(
            f"Depth Anything Small at {input_size[0]} x {input_size[1]}, {backbone.precision}",
            float(seconds),
            f"OpenVINO in {precision}",
            float(peer_seconds),
            *((1.5, 2) if precision == "bfloat16" else ()),
            note="ours includes resizing and feature pooling",
            **compare_to_matmul(count_flops(model_directory, input_size), float(seconds), backbone.precision),
        )


def run_extract(model: Path, text: Path, root: Path, frame_count: int, views: int = 0) -> None:
    output = Path(tempfile.mkdtemp(dir=root.parent))
    paths = {"cache": output / "cache", "manifests": output, "backbone": model, "text_encoder": text}
    extract(
        ExtractConfig("rooms", root, "train", limit=frame_count, views=views, caption=CAPTION, device="cpu", **paths)
    )


@torch.inference_mode()
def run_transformers(model_directory: Path, root: Path, frame_count: int) -> None:
    output_directory = Path(tempfile.mkdtemp(dir=root.parent))
    processor = DPTImageProcessor.from_pretrained(model_directory)
    model = DepthAnythingForDepthEstimation.from_pretrained(model_directory)
    for path in sorted((root / "train/rgb").iterdir())[:frame_count]:
        image = Image.open(path).convert("RGB")
        output = model(**processor(image, return_tensors="pt"))
        [result] = processor.post_process_depth_estimation(output, [(image.height, image.width)])
        np.save(output_directory / path.stem, result["predicted_depth"].numpy())
