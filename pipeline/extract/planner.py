"""Find which rows the cache already contains, and divide the others into jobs.

Jobs are created on demand, so a plan's memory is a few bytes for each row. Their boundaries depend only on the whole
frame list, so a resumed run writes the same shards as an uninterrupted one.
"""

import logging
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, pairwise
from pathlib import Path

import numpy as np

from ..data import Split
from ..store.filesystem import CacheCorruptionError, Storage
from ..store.index_writer import StoredRows
from ..store.keys import ShardKeyIndex, make_caption_keys, make_keys, mark_first_occurrences
from ..store.shard import Shard
from ..utils.progress import Progress
from .jobs import Job, MapsJob, TextJob

log = logging.getLogger(__name__)

MIN_JOB_ROWS, MAX_JOB_ROWS = 8, 64
TARGET_JOBS_PER_SPLIT = 32
"""With this many, an interruption loses little work and the file count stays low."""
CAPTIONS_PER_JOB = 4096
_MIN_SHARDS_FOR_PROGRESS = 16


@dataclass
class Plan:
    """The work that completes one directory of shards."""

    shards: list[str]
    """Verified shards with required rows. Finished jobs add theirs."""
    row_count: int
    """The number of missing rows."""
    jobs: Iterator[Job] = field(default_factory=lambda: iter(()))


@dataclass(frozen=True)
class MapsRequest:
    """The rows that one split requires."""

    split: Split
    keys: np.ndarray
    """(frames,) for whole frames, or (frames, views)."""
    relative_depth_paths: Sequence[Path] = ()
    backbone_rows: StoredRows | None = None
    """With `relative_depth_paths`, the backbone's output for the same frames or views."""


@dataclass(frozen=True)
class Planner:
    storage: Storage
    indexed_shards: set[str]
    """The shards that the previous indexes name. They are preferred, and their corruption is reported."""
    failed: Container[str]
    """The images to skip. It may grow while jobs are created."""
    progress: Progress

    def plan_maps(self, directory: str, requests: Sequence[MapsRequest], precision: str) -> Plan:
        """Plan frames or views. Cached rows count only if they have `precision`, unless that is "auto"."""
        plan, masks = self._find_missing_rows(directory, [request.keys for request in requests], precision)
        plan.jobs = (
            job
            for request, is_missing in zip(requests, masks, strict=True)
            for job in self._create_maps_jobs(directory, request, is_missing)
        )
        return plan

    def plan_text(self, directory: str, splits: Sequence[Split]) -> Plan:
        plan, masks = self._find_missing_rows(directory, [make_caption_keys(split.frames) for split in splits], "auto")
        plan.jobs = (
            job
            for split, is_missing in zip(splits, masks, strict=True)
            for job in _create_text_jobs(directory, split, is_missing)
        )
        return plan

    def _create_maps_jobs(self, directory: str, request: MapsRequest, is_missing: np.ndarray) -> Iterator[MapsJob]:
        if not is_missing.any():
            return
        frame_count, rows_per_frame = len(request.keys), request.keys[:1].size
        job_rows = MIN_JOB_ROWS * max(request.keys.size // (MIN_JOB_ROWS * TARGET_JOBS_PER_SPLIT), 1)
        # The first job is short, so that the estimate for the run comes early.
        first_stop, step = (-(-rows // rows_per_frame) for rows in (MIN_JOB_ROWS, min(job_rows, MAX_JOB_ROWS)))
        for start, stop in pairwise([0, *range(first_stop, frame_count, step), frame_count]):
            if not (selected := is_missing[start:stop]).any():
                continue
            frames = request.split.frames[start:stop]
            selected[[frame.image in self.failed for frame in frames]] = False
            if not selected.any():
                continue
            backbone_rows = request.backbone_rows
            frame_indices, *view_indices = np.nonzero(selected)
            yield MapsJob(
                directory=directory,
                keys=request.keys[start:stop][selected],
                split=replace(request.split, frames=frames),
                frame_indices=frame_indices,
                view_indices=view_indices[0] if view_indices else None,
                relative_depth_paths=request.relative_depth_paths[start:stop],
                backbone_rows=backbone_rows
                and backbone_rows.key_index.locate_keys(backbone_rows.keys[start:stop][selected]),
            )

    def _find_missing_rows(
        self, directory: str, key_arrays: list[np.ndarray], precision: str
    ) -> tuple[Plan, list[np.ndarray]]:
        """Return a plan with no jobs, and for each array a mask of the first occurrence of each missing key."""
        keys = np.concatenate(key_arrays, axis=None)
        is_present, shards = self._find_cached_shards(directory, keys, precision)
        is_missing = mark_first_occurrences(keys) & ~is_present
        masks = np.split(is_missing, np.cumsum([array.size for array in key_arrays[:-1]], dtype=int))
        plan = Plan(shards, int(is_missing.sum()))
        return plan, [mask.reshape(array.shape) for mask, array in zip(masks, key_arrays, strict=True)]

    def _find_cached_shards(self, directory: str, keys: np.ndarray, precision: str) -> tuple[np.ndarray, list[str]]:
        """Return a mask of the cached `keys` and the shards that supply them, with every byte verified."""
        storage = self.storage
        indexed = {path for path in self.indexed_shards if path.startswith(f"{directory}/")}
        candidates = sorted(indexed) + sorted(
            {f"{directory}/{name}" for name in storage.list_names(directory)} - indexed
        )
        is_usable: dict[str, bool] = {}
        errors: dict[str, CacheCorruptionError] = {}

        def verify_shard(path: str) -> bool:
            try:
                shard = Shard(storage, path)
                shard.verify_files()
            except CacheCorruptionError as error:
                errors[path] = error
                return False
            return precision in ("auto", shard.attributes.get("precision"))

        while True:  # another shard may contain the rows of one that is unusable
            key_index = ShardKeyIndex(storage, [path for path in candidates if is_usable.get(path, True)])
            errors |= key_index.errors
            is_present, paths = key_index.match_keys(keys)
            unverified = [path for path in paths if path not in is_usable]
            for i, result in enumerate(storage.map_concurrently(verify_shard, unverified)):
                is_usable[unverified[i]] = result
                if len(unverified) > _MIN_SHARDS_FOR_PROGRESS:
                    self.progress(f"Checking cached {directory.partition('/')[0]}", i + 1, len(unverified))
            if all(is_usable[path] for path in paths):
                break
        for path in sorted(errors.keys() & indexed):
            log.warning("%s. Repairing it.", errors[path].args[0])
        return is_present, paths


def _create_text_jobs(directory: str, split: Split, is_missing: np.ndarray) -> Iterator[TextJob]:
    if not is_missing.any():
        return
    captions = (caption for frame in split.frames for caption in frame.captions)
    for block in batched(zip(captions, is_missing, strict=True), CAPTIONS_PER_JOB):
        if texts := [caption for caption, is_required in block if is_required]:
            yield TextJob(directory, make_keys(texts), texts)
