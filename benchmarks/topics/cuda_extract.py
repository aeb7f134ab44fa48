"""`extract` on a GPU against batched transformers in bfloat16: Depth Anything Small at 518, from files to files.

The weights are random. Every side loads its model inside the timing. `extract` also decodes the ground truth, fits the
oracle and the sketch, and compresses both maps; the peers only save Y as float16.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import DepthAnythingForDepthEstimation, DPTImageProcessor

from depthcal.extract import ExtractConfig, extract
from tests.tiny_text import write_tiny_text_encoder

from ..hardware import compare_to_matmul
from ..inputs import BATCH_SIZE, CAPTION, MAP_SIZE, RenderedFrames, count_flops, write_depth_anything
from ..measurement import Context, Measurement
from ..timing import time_call


def measure_topic(context: Context) -> Iterator[Measurement]:
    directory, device = context.directory, context.device
    frame_count, warm_up_count, input_size = context.select_size((2048, 64, 518), (2, 1, 56))
    model, text = write_depth_anything(directory / "model", input_size), write_tiny_text_encoder(directory / "text")
    root = RenderedFrames().write_dataset(directory / "rooms", frame_count)

    def run_extract(limit: int) -> None:
        output = Path(tempfile.mkdtemp(dir=directory))
        paths = {"cache": output / "cache", "manifests": output, "backbone": model, "text_encoder": text}
        extract(ExtractConfig("rooms", root, "train", limit=limit, views=0, caption=CAPTION, device=device, **paths))

    times = []
    for run in run_extract, *(partial(run_transformers, model, root, device, threaded) for threaded in (False, True)):
        run(warm_up_count)
        times.append(time_call(partial(run, frame_count)) / frame_count)
    seconds, batched_seconds, threaded_seconds = times
    work = f"`extract`, Depth Anything Small at 518, one of {frame_count:,} frames of 480 x 640"
    limit = compare_to_matmul(
        count_flops(model, (518, 686)), seconds, "bfloat16" if device == "cuda" else "float32", device
    )
    yield Measurement(work, seconds, "transformers, bfloat16, batch 8", batched_seconds, required=2, **limit)
    yield Measurement("the same", seconds, "the same, decoding and writing in 8 threads", threaded_seconds)


@torch.inference_mode()
def run_transformers(model_directory: Path, root: Path, device: str, threaded: bool, limit: int) -> None:
    """Preprocess and resize on the GPU. If `threaded`, decoding and writing overlap with the model."""
    output_directory = Path(tempfile.mkdtemp(dir=root.parent))
    processor = DPTImageProcessor.from_pretrained(model_directory)
    model = DepthAnythingForDepthEstimation.from_pretrained(model_directory, dtype=torch.bfloat16).to(device)
    batches = list(batched(sorted((root / "train/rgb").iterdir())[:limit], BATCH_SIZE))

    def decode_batch(paths: tuple[Path, ...]) -> torch.Tensor:
        return torch.from_numpy(np.stack([Image.open(path).convert("RGB") for path in paths])).permute(0, 3, 1, 2)

    def write_batch(paths: tuple[Path, ...], maps: np.ndarray) -> None:
        for path, y in zip(paths, maps, strict=True):
            np.save(output_directory / path.stem, y)

    with ThreadPoolExecutor(8) as readers, ThreadPoolExecutor(8) as writers:
        for paths, images in zip(batches, (readers.map if threaded else map)(decode_batch, batches), strict=True):
            inputs = processor(images.to(device), return_tensors="pt", device=device).to(device, torch.bfloat16)
            y = model(**inputs).predicted_depth[:, None].float()
            maps = torch.nn.functional.interpolate(y, MAP_SIZE, mode="bicubic")[:, 0].half().cpu().numpy()
            if threaded:
                writers.submit(write_batch, paths, maps)
            else:
                write_batch(paths, maps)
