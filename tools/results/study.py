"""The test sets of the results, and the scoring that all tables share."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthcal.calibration.model import Calibrator, list_feature_names
from depthcal.calibration.recipes import DEFAULT
from depthcal.data import Box, EvaluationProtocol, find_splits, get_protocol, load_depth, load_image
from depthcal.evaluate import open_test_split
from depthcal.frozen.backbones import resolve_backbone_id
from depthcal.heads import Heads
from depthcal.kernels import COLUMNS, Pixels, depth_metrics
from depthcal.store import Cache, CachedSplit
from tools.starter.extraction import extract_split
from tools.starter.frames import OUTDOOR_DOMAINS, read_camera_records

NYU_CROPS = {"nyu-3x4": (464, 348), "nyu-9x16": (464, 261), "nyu-zoom": (232, 312)}
"""Height and width of each centre crop. Without its white border, a frame is 464 x 624."""
PLACEHOLDER_CAPTION = "A photo."


class Score(NamedTuple):
    abs_rel: float
    coverage: float
    width: float
    """The geometric mean of the far bound over the near bound."""

    def format_cells(self) -> list[str]:
        return [f"{self.abs_rel:.3f}", f"{self.coverage:.1%}", f"{self.width:.2f}"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def average_by_group(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Return the mean over groups of the mean of each group's rows of `values`."""
    rows = defaultdict(list)
    for group, row in zip(groups, values, strict=True):
        rows[group].append(row)
    return np.mean([np.mean(group_rows, 0) for group_rows in rows.values()], 0)


def summarize_scores(scores: np.ndarray, groups: Sequence[str]) -> Score:
    """Average the (N, 3) result of `Study.score_frames`, with equal weights for `groups`."""
    abs_rel, coverage, log_width = average_by_group(scores, groups)
    return Score(abs_rel, coverage, math.exp(log_width))


@dataclass
class Study:
    data_directory: Path
    work_directory: Path
    heads: Heads

    @property
    def cache(self) -> Cache:
        return Cache(self.work_directory / "cache")

    @cached_property
    def outdoor_sources(self) -> set[str]:
        records = (record for split in ("train", "test") for record in read_camera_records(self.data_directory, split))
        return {record["group"] for record in records if record["domain"] in OUTDOOR_DOMAINS}

    def open_test_set(self, dataset: str) -> CachedSplit:
        """Return a test split, or one of `NYU_CROPS`, after extracting whatever the cache lacks of it."""
        root = self._write_crops(dataset) if dataset in NYU_CROPS else self.data_directory / dataset
        options = {"caption": PLACEHOLDER_CAPTION} if dataset in ("cameras", *NYU_CROPS) else {}
        backbone = self.heads.get_backbone(dataset)
        extract_split(
            self.work_directory, dataset, root, "test", backbone=resolve_backbone_id(backbone).source, **options
        )
        return open_test_split(self.cache, self.heads, dataset)

    def _write_crops(self, dataset: str) -> Path:
        """Write centre crops of the NYUv2 test frames, with ground truth only inside the Eigen crop."""
        root = self.work_directory / dataset
        if (root / "intrinsics.json").exists():
            return root
        (split,) = find_splits("nyu", root=self.data_directory / "nyu", split="test")
        height, width = NYU_CROPS[dataset]
        crop = Box((480 - height) // 2, (480 + height) // 2, (640 - width) // 2, (640 + width) // 2).slices
        for directory in "rgb", "depth":
            (root / "test" / directory).mkdir(parents=True, exist_ok=True)
        for index, frame in enumerate(split.frames):
            stored, region = load_depth(split, frame).values, get_protocol("nyu").get_box(480, 640).slices
            depth = np.zeros_like(stored)
            depth[region] = stored[region]
            for directory, pixels in ("rgb", load_image(split, frame)), ("depth", depth):
                Image.fromarray(pixels[crop]).save(root / f"test/{directory}/{index:04d}.png", compress_level=1)
        camera = {"fx": frame.camera.fx, "fy": frame.camera.fy, "cx": width / 2, "cy": height / 2, "depth_scale": 1000}
        (root / "intrinsics.json").write_text(json.dumps(camera))
        return root

    def get_protocol(self, dataset: str, group: str) -> EvaluationProtocol:
        if dataset == "cameras":
            return EvaluationProtocol("cameras", 0.05, 80 if group in self.outdoor_sources else 20)
        return EvaluationProtocol("crop", 1e-3, 10) if dataset in NYU_CROPS else get_protocol(dataset)

    def create_scorer(self, split: CachedSplit) -> Callable[..., np.ndarray]:
        """Load `split`, and return a function from a model to its (N, 3) AbsRel, coverage and log width."""
        protocols = [self.get_protocol(split.entry.dataset, group) for group in split.groups]
        frames = []
        for i, protocol in enumerate(protocols):
            y, depth = split.read_maps(i)
            frames.append((*protocol.select_pixels(y, depth, split.sizes[i], Box(*split.windows[i])), depth.per_metre))
        pixels = Pixels.pack(*zip(*frames, strict=True))
        features = {name: torch.from_numpy(split.read_features(name)) for name in list_feature_names(DEFAULT)}
        rows, offsets = split.get_caption_rows()
        captions = torch.from_numpy(split.read_embeddings()[rows[offsets[:-1]]]).float()
        columns = [COLUMNS.index(name) for name in ("abs_rel", "coverage", "log_width")]

        @torch.no_grad()
        def score_model(model: Calibrator, has_focal: bool = True, text: Tensor | str | None = None) -> np.ndarray:
            """`text` is (1, Dt) for all frames, "cached" for each frame's first caption, or None if it is optional."""
            if isinstance(text, str) or (text is None and model.needs_caption):
                text = captions
            focal = torch.from_numpy(split.relative_focals) * (1 if has_focal else torch.nan)
            output = model(features, None if text is None else text.expand(len(focal), -1), focal)
            scores = np.empty((len(split), len(columns)))
            for limits in {(protocol.min_depth, protocol.max_depth) for protocol in protocols}:
                index = torch.tensor([i for i, x in enumerate(protocols) if (x.min_depth, x.max_depth) == limits])
                table = depth_metrics(
                    pixels, index, output.alpha[index], output.beta[index], *limits, output.spread[index]
                )
                scores[index.numpy()] = table[:, columns].numpy()
            return scores

        return score_model
