"""The `evaluate` stage: score one set of heads on the cached test splits."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..data import get_output_name
from ..data.protocols import get_protocol
from ..errors import DepthcalError
from ..heads import HeadsSource, find_heads, load_heads
from ..store import Cache, CachedSplit
from ..utils.device import select_device
from ..utils.progress import Progress, ignore_progress
from .result import EvaluationResult
from .scoring import score_split
from .split_selection import create_no_heads_error, list_compatible_datasets, open_test_split


@dataclass(frozen=True)
class EvaluateConfig:
    """The options of `depthcal evaluate`, under the same names."""

    cache: str | os.PathLike[str] = "cache"
    heads: HeadsSource | None = None
    """By default the newest usable heads in the cache."""
    dataset: str | None = None
    """By default every data set with a cached test split."""
    zero_shot: str | None = None
    """Like `dataset`, but heads that were trained on it are rejected."""
    protocol: str | None = None
    json: str | os.PathLike[str] | None = None
    save_depth: str | os.PathLike[str] | None = None
    """An output directory for the heads' depth, as float32 metres."""
    device: str | None = None
    """Where the metrics are computed. By default CUDA if it is available."""


def evaluate_heads(config: EvaluateConfig, progress: Progress = ignore_progress) -> list[EvaluationResult]:
    """Score heads, a constant baseline, median scaling and the oracle. Return one result for each data set."""
    if config.dataset and config.zero_shot:
        raise DepthcalError("Give --dataset or --zero-shot, not both.")
    device, cache = select_device(config.device), Cache(config.cache)
    if not (source := config.heads or find_heads(cache.url)):
        raise create_no_heads_error(cache)
    heads = load_heads(cache.url, source)
    if config.zero_shot and not heads.is_zero_shot(config.zero_shot):
        raise DepthcalError(
            f"The heads {heads.name} were trained on {config.zero_shot}, so it is not zero-shot. "
            f"Use `--dataset {config.zero_shot}`, or train heads without it."
        )
    requested = config.dataset or config.zero_shot
    datasets = [requested] if requested else list_compatible_datasets(cache, heads)
    if len(datasets) > 1 and (config.json or config.save_depth or config.protocol):
        raise DepthcalError(
            f"--json, --save-depth and --protocol are for one data set. Choose with --dataset: {', '.join(datasets)}."
        )
    splits = [open_test_split(cache, heads, dataset) for dataset in datasets]
    output_directory = Path(config.save_depth) if config.save_depth else None
    if output_directory:
        _check_output_conflicts(splits[0], output_directory)
    results = [
        score_split({"heads": heads}, split, get_protocol(name, config.protocol), output_directory, progress, device)
        for name, split in zip(datasets, splits, strict=True)
    ]
    if config.json:
        results[0].write_json(config.json)
    return results


def _check_output_conflicts(split: CachedSplit, output_directory: Path) -> None:
    names = Counter(get_output_name(image) for part in split.iterate_parts() for image in part.images)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise DepthcalError(f"{count} test images would be saved as {output_directory / name}. Rename them.")
    if output_directory.resolve() == split.root.resolve():
        raise DepthcalError(
            f"--save-depth {output_directory} is the data set's root, where it could overwrite ground truth. "
            "Choose another directory."
        )
