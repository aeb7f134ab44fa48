"""The real frames that the decoder is trained and validated on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .sky import label_foreground, label_sky

VALIDATION_SOURCES = ("aimotive", "feiyu_d435", "lingbot", "misc3d", "osd", "sustech")
"""Training sources of `cameras` that the decoder never sees."""
OUTDOOR_DOMAINS = ("driving", "outdoor")
FOREGROUND = -1.0
"""The depth value of a pixel that has no measurement but is known not to be sky."""
NYU_BORDER = 8
NYU_VALID_REGION = np.s_[45:471, 41:601]


@dataclass(frozen=True)
class FrameFiles:
    image: Path
    depth: Path
    depth_scale: float
    dataset: str
    source: str
    is_outdoor: bool
    is_validation: bool


def read_camera_records(data_directory: Path, split: str) -> list[dict[str, Any]]:
    """Return the rows of `cameras/frames.jsonl` that belong to `split`."""
    lines = (data_directory / "cameras/frames.jsonl").read_text(encoding="utf-8").splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def list_frames(data_directory: Path) -> Iterator[FrameFiles]:
    """Yield the training and validation frames of nyu/, streets/ and cameras/. No test frame is among them."""
    for split in ("train", "val"):
        for line in (data_directory / f"nyu/{split}.txt").read_text(encoding="utf-8").splitlines():
            image, depth = (data_directory / "nyu/sync" / name.lstrip("/") for name in line.split()[:2])
            yield FrameFiles(image, depth, 1000, "nyu", "nyu", False, split == "val")
    for image in sorted((data_directory / "streets/train/rgb").iterdir()):
        yield FrameFiles(image, image.parents[1] / f"depth/{image.stem}.png", 256, "streets", "streets", True, False)
    for record in read_camera_records(data_directory, "train"):
        image, depth = (data_directory / "cameras" / record[name] for name in ("image", "depth"))
        source, is_outdoor = record["group"], record["domain"] in OUTDOOR_DOMAINS
        yield FrameFiles(
            image, depth, record["depth_scale"], "cameras", source, is_outdoor, source in VALIDATION_SOURCES
        )


def load_frame(files: FrameFiles) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB (H, W, 3) and float32 metres (H, W): 0 if unknown, infinite for sky, or `FOREGROUND`."""
    pixels = np.array(Image.open(files.image).convert("RGB"))
    depth = np.asarray(Image.open(files.depth), np.float32) / np.float32(files.depth_scale)
    if files.dataset == "nyu":
        masked = np.full_like(depth, FOREGROUND)
        masked[NYU_VALID_REGION] = depth[NYU_VALID_REGION]
        interior = np.s_[NYU_BORDER:-NYU_BORDER, NYU_BORDER:-NYU_BORDER]
        return pixels[interior].copy(), masked[interior].copy()
    if not files.is_outdoor:
        return pixels, np.where(depth > 0, depth, np.float32(FOREGROUND))
    is_sky = label_sky(pixels, depth)
    depth[(depth == 0) & label_foreground(pixels)] = FOREGROUND
    depth[is_sky] = np.inf
    return pixels, depth
