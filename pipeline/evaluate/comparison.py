"""The `compare` stage: score several heads side by side, reading each cached map once."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from ..data.protocols import get_protocol
from ..errors import DepthcalError
from ..heads import Heads, HeadsSource, list_heads, load_heads
from ..store import Cache, CachedSplit
from ..utils.device import select_device
from ..utils.io import write_atomically
from ..utils.progress import Progress, ignore_progress
from .formatting import METRIC_HEADERS, escape_name, format_columns, format_interval
from .scoring import check_no_leakage, score_split
from .split_selection import create_no_heads_error, list_test_datasets, open_test_split

log = logging.getLogger(__name__)

TABLE_METRICS = "abs_rel", "rmse", "delta1"


@dataclass(frozen=True)
class CompareConfig:
    """The options of `depthcal compare`, under the same names."""

    cache: str | os.PathLike[str] = "cache"
    heads: Sequence[HeadsSource] = ()
    """By default all usable heads in the cache."""
    dataset: str | None = None
    """By default every data set with a cached test split."""
    protocol: str | None = None
    json: str | os.PathLike[str] | None = None
    device: str | None = None


@dataclass(frozen=True)
class HeadsScores:
    """One row of a comparison. `scores` and `group_mean` are as in `EvaluationResult`."""

    heads: str
    zero_shot: bool
    images: int
    scores: dict[str, float]
    group_mean: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    dataset: str
    protocol: str
    rows: list[HeadsScores]
    """In order of increasing AbsRel."""
    same_images: bool
    """False if the heads use different frozen models, whose cached test splits have different frames."""

    def format_table(self) -> str:
        """Return the table that `depthcal compare` prints."""
        metric_headers = [METRIC_HEADERS[name] for name in TABLE_METRICS]
        cells = [["heads", "zero-shot", "images", *metric_headers, "group AbsRel", "coverage", "width"]]
        for row in self.rows:
            metrics = [f"{value:.4f}" for value in (*map(row.scores.get, TABLE_METRICS), row.group_mean["abs_rel"])]
            description = escape_name(row.heads), "yes" if row.zero_shot else "no", f"{row.images:,}"
            cells.append([*description, *metrics, *format_interval(row.scores)])
        lines = [f"{self.dataset}: protocol {self.protocol}", format_columns(cells, text_column_count=2)]
        if not self.same_images:
            lines.append("These rows are not comparable: their test splits have different frames. Extract them alike.")
        return "\n".join(lines)


def compare_heads(config: CompareConfig, progress: Progress = ignore_progress) -> list[Comparison]:
    """Score several heads on the same test frames. Return one comparison for each data set.

    Heads that cannot be scored on a data set are skipped with a warning. It is an error if heads in `config.heads`
    can be scored on none.
    """
    if isinstance(config.heads, str | os.PathLike | Heads):
        raise DepthcalError(f'heads must be a list, such as ["starter", "my-heads"]; got {config.heads!r}.')
    device, cache = select_device(config.device), Cache(config.cache)
    heads = _load_named_heads(cache, config.heads or _list_usable_heads(cache))
    datasets = [config.dataset] if config.dataset else list_test_datasets(cache) or next(iter(heads.values())).datasets
    if len(datasets) > 1 and config.protocol:
        raise DepthcalError(f"--protocol is for one data set. Choose with --dataset: {', '.join(datasets)}.")

    splits: dict[str, dict[str, CachedSplit]] = defaultdict(dict)
    errors: dict[tuple[str, str], DepthcalError] = {}
    for name, one in heads.items():
        for dataset in datasets:
            try:
                split = open_test_split(cache, one, dataset)
                check_no_leakage([one], split)
                splits[dataset][name] = split
            except DepthcalError as error:
                errors[name, dataset] = error
        if config.heads and not any(name in by_name for by_name in splits.values()):
            raise errors[name, datasets[0]]
    if not splits:
        raise next(iter(errors.values()))
    for (name, dataset), reason in errors.items():
        log.warning("Skipping %s on %s: %s", name, dataset, reason)

    comparisons = [_score_dataset(heads, splits[name], config.protocol, progress, device) for name in sorted(splits)]
    if config.json:
        with write_atomically(Path(config.json)) as temporary_path:
            temporary_path.write_text(json.dumps(list(map(asdict, comparisons)), indent=1) + "\n", encoding="utf-8")
    return comparisons


def _list_usable_heads(cache: Cache) -> list[str]:
    entries = list_heads(cache.url)
    for entry in entries:
        if entry.problem:
            log.warning("Skipping the heads %s: %s", entry.name, entry.problem)
    if not (urls := [entry.url for entry in entries if not entry.problem]):
        raise create_no_heads_error(cache)
    log.info("Comparing all %d usable heads in the cache. To choose, name them.", len(urls))
    return urls


def _load_named_heads(cache: Cache, sources: Sequence[HeadsSource]) -> dict[str, Heads]:
    """Return the heads under unique names. Those in the cache are named as `depthcal list` shows them."""
    named: dict[str, Heads] = {}
    for position, source in enumerate(sources, 1):
        heads = load_heads(cache.url, source)
        name = heads.name.removeprefix(f"{cache.url}/heads/")
        named[f"{name} ({position})" if name in named else name] = heads
    return named


def _score_dataset(
    heads: Mapping[str, Heads],
    splits: Mapping[str, CachedSplit],
    protocol_name: str | None,
    progress: Progress,
    device: torch.device,
) -> Comparison:
    """`splits` maps heads' names to their test split of one data set. Heads that share one are scored together."""
    dataset, rows, image_lists = next(iter(splits.values())).entry.dataset, [], []
    protocol = get_protocol(dataset, protocol_name)
    for entry, split in {split.entry: split for split in splits.values()}.items():
        # The prefix keeps heads named "oracle" distinct from that baseline.
        methods = {f"heads/{name}": heads[name] for name in splits if splits[name].entry == entry}
        result = score_split(methods, split, protocol, progress=progress, device=device)
        scores, group_mean = result.methods, result.group_mean
        image_lists.append(result.images)
        for method, one in methods.items():
            name, zero_shot = method.removeprefix("heads/"), one.is_zero_shot(dataset)
            rows.append(HeadsScores(name, zero_shot, len(result.images), scores[method], group_mean[method]))
    rows.sort(key=lambda row: row.scores["abs_rel"])
    return Comparison(dataset, protocol.name, rows, all(images == image_lists[0] for images in image_lists))
