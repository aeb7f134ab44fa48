"""The three stages on rendered scenes, with small models that need no Hugging Face account."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from ..evaluate import EvaluateConfig, EvaluationResult, evaluate_heads, open_test_split
from ..extract import ExtractConfig, extract
from ..kernels import metric_depth
from ..store import Cache, CachedSplit
from ..train import TrainConfig, train_heads
from ..utils.io import write_atomically
from ..utils.progress import Progress, ignore_progress
from ..visualization import compute_colour_range, render_preview
from .scenes import Kind, render_dataset

KINDS: tuple[Kind, ...] = ("rooms", "streets")
TRAIN_FRAMES, TEST_FRAMES = 100, 20
BACKBONE, TEXT_ENCODER = "starter", "sentence-transformers/all-MiniLM-L6-v2"
_GAP, _TITLE_HEIGHT = 8, 24


@dataclass(frozen=True)
class DemoResult:
    results: list[EvaluationResult]
    image_path: Path


def run_demo(output_directory: Path, progress: Progress = ignore_progress) -> DemoResult:
    """Render, extract, train and evaluate.

    All files, including the cache, are under `output_directory`, so other commands do not select the demo's heads.
    """
    cache, manifests = output_directory / "cache", output_directory / "manifests"
    for done, kind in enumerate(KINDS):
        progress("Render scenes", done, len(KINDS))
        render_dataset(output_directory / "scenes" / kind, kind, TRAIN_FRAMES, TEST_FRAMES)
    progress("Render scenes", len(KINDS), len(KINDS))
    for kind in KINDS:
        root = output_directory / "scenes" / kind
        # One camera renders both splits, so views would only add extraction time.
        config = ExtractConfig(
            kind, root, backbone=BACKBONE, text_encoder=TEXT_ENCODER, cache=cache, manifests=manifests, views=0
        )
        extract(config, progress)
    heads = train_heads(TrainConfig(cache, KINDS), progress)
    results = [evaluate_heads(EvaluateConfig(cache, heads, kind), progress)[0] for kind in KINDS]
    rows = [_render_panels(open_test_split(Cache(cache), heads, result.dataset), result) for result in results]
    with write_atomically(output_directory / "demo.png") as temporary_path:
        _compose_grid(rows).save(temporary_path, optimize=True)
    return DemoResult(results, output_directory / "demo.png")


def _render_panels(split: CachedSplit, result: EvaluationResult) -> dict[str, Image.Image]:
    """Return the image, prediction and ground truth of the test frame with the median AbsRel, keyed by title."""
    errors = result.get_column("heads", "abs_rel")
    index = int(np.argsort(errors)[len(errors) // 2])
    y, depth = split.read_maps(result.frames[index])
    ground_truth = depth.values / depth.per_metre
    alpha, beta = (torch.tensor(result.get_column("heads", name)[index]) for name in ("alpha", "beta"))
    prediction, limits = metric_depth(torch.tensor(y).float(), alpha, beta).numpy(), compute_colour_range(ground_truth)
    return {
        "Rendered image": Image.fromarray(split.read_image(result.frames[index])),
        f"depthcal (AbsRel {errors[index]:.2f})": render_preview(prediction, limits),
        "True depth": render_preview(ground_truth, limits),
    }


def _compose_grid(rows: list[dict[str, Image.Image]]) -> Image.Image:
    width, height = np.max([panel.size for row in rows for panel in row.values()], 0) + np.array([_GAP, _TITLE_HEIGHT])
    image = Image.new("RGB", (len(rows[0]) * width + _GAP, len(rows) * height), "white")
    for row_index, row in enumerate(rows):
        for column_index, (title, panel) in enumerate(row.items()):
            left, top = _GAP + column_index * width, row_index * height
            ImageDraw.Draw(image).text((left, top + 4), title, "black", ImageFont.load_default(14))
            image.paste(panel, (left, top + _TITLE_HEIGHT))
    return image
