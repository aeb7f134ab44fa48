"""The extraction stage: list the frames, compute the missing rows, and write the indexes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data import Split, find_splits, write_manifest
from ..errors import DepthcalError
from ..store import CachedSplit, Entry
from ..store.cache import initialize_cache, is_cache, list_readable_entries, open_entry
from ..store.external import identify_relative_depth
from ..store.filesystem import CacheCorruptionError, Storage
from ..store.ground_truth import find_change_time, get_removal_record_path
from ..store.index import INDEX_FILE, try_read_index
from ..store.index_writer import IndexWriter
from ..utils.model_id import ModelId
from ..utils.progress import Progress, ignore_progress
from .captioning import fill_captions
from .checks import check_depth_direction, warn_of_overlap
from .config import (
    ExtractConfig,
    format_options,
    get_default_view_count,
    parse_relative_depth,
    select_models,
    warn_of_omitted_options,
)
from .extra_features import FeatureTable, load_features, write_features
from .relative_depth import find_relative_depth
from .row_extraction import RowExtractor, SplitTask
from .sources import identify_frames
from .summary import SplitSummary, summarize_split

log = logging.getLogger(__name__)

_SPLIT_OPTIONS = "split", "split_file", "captions", "caption", "depth_scale", "focal", "limit", "every"


@dataclass(frozen=True)
class ExtractResult:
    """The cached splits, and the number of rows that this run computed."""

    cache: str
    backbone: ModelId
    text: ModelId
    splits: list[SplitSummary]
    new_frames: int
    new_captions: int
    new_views: int


def extract(config: ExtractConfig, progress: Progress = ignore_progress) -> ExtractResult:
    """Update the cache from a data set, computing only what is missing, changed or corrupt.

    If some frames cannot be read, all others are finished before a `DepthcalError` lists them.
    """
    storage = Storage(config.cache)
    with suppress(CacheCorruptionError):  # initialize_cache repairs the marker
        is_cache(storage)
    entries = list_readable_entries(storage)
    warn_of_omitted_options(config, entries)
    splits = find_splits(config.dataset, config.root, **{name: getattr(config, name) for name in _SPLIT_OPTIONS})
    features = {name: load_features(splits, path) for name, path in (config.features or {}).items()}
    map_name, map_directory = parse_relative_depth(config.relative_depth) if config.relative_depth else ("", None)
    map_paths = find_relative_depth(splits, map_directory) if map_directory else [[] for _ in splits]
    backbone, encoder = select_models(config, entries)
    entry_backbone = identify_relative_depth(backbone, map_name) if map_name else backbone
    view_count = _select_view_count(config, splits, storage, entries)
    initialize_cache(storage)

    failed: dict[str, str] = {}
    tasks = []
    for split, paths in zip([_add_captions(config, split, progress) for split in splits], map_paths, strict=True):
        options = format_options(config, split, backbone, encoder, view_count)
        writer = IndexWriter(storage, Entry(split.dataset, split.name, entry_backbone, encoder, options=options), split)
        sources = identify_frames(split, writer.read_previous_sources(), failed, progress)
        replaces_index = _can_replace_index(writer)
        has_views = replaces_index and split.name != "test"
        tasks.append(SplitTask(writer, sources, view_count if has_views else 0, paths, replaces_index))

    with ExitStack() as stack:
        rows = RowExtractor(config, storage, backbone, tasks, failed, progress, stack).extract_rows()
    for i, task in enumerate(tasks):
        if task.replaces_index:
            index = task.writer.write_pages(rows.maps[i], rows.text, failed, rows.views[i])
            _publish_index(task.writer, index, {name: tables[i] for name, tables in features.items()}, failed)
    _raise_if_failed(failed, splits)
    summaries = [summarize_split(open_entry(storage.url, t.writer.entry), t.writer.split.excluded) for t in tasks]
    warn_of_overlap(storage.url, tasks[0].writer.entry)
    return ExtractResult(
        storage.url, entry_backbone, encoder, summaries, rows.new_frames, rows.new_captions, rows.new_views
    )


def _select_view_count(
    config: ExtractConfig, splits: Sequence[Split], storage: Storage, entries: Sequence[Entry]
) -> int:
    """A run without the training split takes its size from the cache, so that all splits get the same count."""
    if config.views is not None or config.preset:
        return config.views or 0
    frame_counts = [len(split.frames) for split in splits if split.name == "train"] or [
        index["frames"]
        for entry in entries
        if (entry.dataset, entry.split) == (config.dataset, "train")
        and (index := try_read_index(storage, f"{entry.directory}/{INDEX_FILE}"))
    ]
    return get_default_view_count(max(frame_counts, default=len(splits[0].frames)))


def _add_captions(config: ExtractConfig, split: Split, progress: Progress) -> Split:
    manifests = Path(config.manifests)
    split = fill_captions(split, manifests, captioner=config.captioner, device=config.device, progress=progress)
    write_manifest(split, manifests, filter(None, (config.root, config.split_file, config.captions)))
    return split


def _can_replace_index(writer: IndexWriter) -> bool:
    """A run with --limit never replaces a longer frame list."""
    split, previous = writer.split, writer.previous
    if split.limited and previous and not previous["failed"] and previous["frames"] > len(split.frames):
        message = "%s/%s keeps its %d cached frames. For only %d, set --cache to another directory."
        log.warning(message, split.dataset, split.name, previous["frames"], len(split.frames))
        return False
    return True


def _publish_index(
    writer: IndexWriter, index: dict[str, Any], features: Mapping[str, FeatureTable], failed: Mapping[str, str]
) -> None:
    is_new = not writer.previous or writer.previous["source"] != index["source"]
    if is_new and writer.split.standard is None:
        check_depth_direction(CachedSplit(writer.storage, index))
    change_time, has_changed = find_change_time(writer.storage, index, writer.previous)
    if has_changed:
        is_test = writer.split.name == "test"
        consequence = "Earlier scores on it no longer apply" if is_test else "Heads trained on it need training again"
        message = "The ground truth or relative depth of %s/%s has changed. %s."
        log.warning(message, writer.split.dataset, writer.split.name, consequence)
    if change_time:
        index = index | {"ground_truth_changed": change_time}
    if records := write_features(writer, index, features, failed):
        index = index | {"features": records}
    writer.write_index(index)
    if not writer.previous:
        writer.storage.remove_files([get_removal_record_path(writer.split.dataset, writer.split.name)])


def _raise_if_failed(failed: Mapping[str, str], splits: Sequence[Split]) -> None:
    if failed:
        lines = "".join(f"\n  {image}: {message}" for image, message in sorted(failed.items()))
        raise DepthcalError(
            f"These frames were omitted:{lines}\nThat is {len(failed):,} of {sum(len(s.frames) for s in splits):,}; "
            "the rest are in the cache. Fix them or remove them from the list, then run this command again. "
            "Until then, their splits cannot be trained on or evaluated."
        )
