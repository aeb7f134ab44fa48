"""Extract the starter's training data."""

from pathlib import Path
from typing import Any

import depthcal
from depthcal.commands.console import report_progress
from depthcal.extract.captioning import CaptionConfig, generate_captions

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRAINING_DATASETS = ("cameras", "nyu", "streets")
VIEW_COUNTS = {"cameras": 12, "nyu": 3, "streets": 6}
STREETS_OPTIONS = {"depth_scale": 256, "focal": 721.5377}
"""KITTI's focal length ranges from 707 to this many pixels, depending on the recording day."""


def extract_split(work_directory: Path, dataset: str, root: Path, split: str, **options: Any) -> None:
    """Extract one split with the starter backbone into `work_directory`/cache. Cached frames are reused."""
    defaults = {"backbone": "starter", "text_encoder": TEXT_ENCODER} | (STREETS_OPTIONS if dataset == "streets" else {})
    directories = {"cache": work_directory / "cache", "manifests": work_directory / "manifests"}
    with report_progress() as progress:
        depthcal.extract_dataset(
            depthcal.ExtractConfig(dataset, root, split, **directories, **defaults | options), progress
        )


def extract_training_data(data_directory: Path, work_directory: Path, text_encoder: str = TEXT_ENCODER) -> None:
    """Extract the training and validation splits with their views. `cameras` first gets one caption per frame."""
    manifests = work_directory / "manifests"
    generate_captions(CaptionConfig("cameras", data_directory / "cameras", "train", count=1, manifests=manifests))
    for dataset, split in ("nyu", "val"), *((name, "train") for name in TRAINING_DATASETS):
        options = {"views": VIEW_COUNTS[dataset], "text_encoder": text_encoder}
        extract_split(work_directory, dataset, data_directory / dataset, split, **options)
