"""The peak memory of `extract` at the paper's 47,389 frames and at ten times as many.

Frames are tiny. Listing, validation, summaries and writing are real. The frozen models and file decoding, whose cost
does not depend on the frame count, are stubs.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image

from depthcal.data import Depth
from depthcal.extract import ExtractConfig, extract, samples
from depthcal.frozen.backbones import registry as backbones
from depthcal.frozen.text import registry as text
from depthcal.utils.model_id import ModelId

from ..inputs import PAPER_FRAME_COUNT
from ..measurement import Context, Measurement
from ..timing import measure_in_new_process

MAX_GROWTH = 0.25
SIZE, FILE_COUNT = (6, 8), 1000
PIXELS = np.random.default_rng(0).integers(0, 200, (FILE_COUNT, *SIZE, 3), np.uint8)
DEPTH = (5000 - 20 * PIXELS[..., 0].astype(np.int32)).astype(np.uint16)


class StubModel:
    """Implements both frozen models at negligible cost."""

    id, precision = ModelId("stub", "0" * 32), "float32"

    def run(self, images: list[np.ndarray], dtype: torch.dtype) -> SimpleNamespace:
        y = torch.from_numpy(1 + np.stack(images)[..., 0] / np.float32(64))
        return SimpleNamespace(y=y.to(dtype), features={"pyramid": y[:, 0]})

    def encode(self, captions: list[str]) -> tuple[np.ndarray, np.ndarray]:
        return np.random.default_rng(0).random((len(captions), 8), np.float32), np.zeros(len(captions), bool)

    def embed_probe(self) -> np.ndarray:
        return np.ones(8, np.float32)


def measure_topic(context: Context) -> Iterator[Measurement]:
    base_count, peaks = context.select_size(PAPER_FRAME_COUNT, 50), []
    for frame_count in base_count, 10 * base_count:
        write_dataset(directory := context.directory / str(frame_count), frame_count)
        seconds, peak_mb = measure_in_new_process(run_extract, directory)
        peaks.append(peak_mb)
        growth = peak_mb / peaks[0] - 1
        check = {"passed": growth < MAX_GROWTH, "note": f"memory grows by {growth:.0%}; at most {MAX_GROWTH:.0%}"}
        work = f"`extract`, one of {frame_count:,} frames"
        yield Measurement(work, seconds / frame_count, peak_mb=peak_mb, **check if len(peaks) > 1 else {})


def write_dataset(directory: Path, frame_count: int) -> None:
    """Write `FILE_COUNT` frames, and list them `frame_count` times through symbolic links to their directory."""
    (files := directory / "data/files").mkdir(parents=True)
    for i in range(FILE_COUNT):
        Image.fromarray(PIXELS[i]).save(files / f"rgb_{i}.png")
        Image.fromarray(DEPTH[i]).save(files / f"depth_{i}.png")
    with files.with_name("manifest.jsonl").open("w") as manifest:
        for index in range(frame_count):
            scene, i = f"scene-{index // FILE_COUNT}", index % FILE_COUNT
            if not i:
                files.with_name(scene).symlink_to(files.name)
            row = {"image": f"{scene}/rgb_{i}.png", "depth": f"{scene}/depth_{i}.png", "split": "test"}
            print(json.dumps(row | {"captions": [f"Frame {i} of {scene}: a room with a table."]}), file=manifest)


def run_extract(directory: Path) -> None:
    model = StubModel()
    with (
        mock.patch.multiple(
            backbones, identify_backbone=lambda *_: model.id, load_backbone_by_id=lambda *_, **__: model
        ),
        mock.patch.multiple(text, identify_text_encoder=lambda *_: model.id, load_text_encoder=lambda *_, **__: model),
        mock.patch.multiple(
            samples,
            load_image=lambda _, frame: PIXELS[hash(frame.image) % FILE_COUNT],
            load_depth=lambda _, frame: Depth(DEPTH[hash(frame.image) % FILE_COUNT], 1000),
        ),
    ):
        paths = {"root": directory / "data", "cache": directory / "cache", "manifests": directory}
        extract(ExtractConfig("tiny", depth_scale=1000, views=0, device="cpu", **paths))
