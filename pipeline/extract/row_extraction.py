"""Compute the missing shard rows of one run: frames, views and captions, then the rows with external maps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DepthcalError
from ..frozen.text import TOLERANCE
from ..store import views
from ..store.filesystem import Storage
from ..store.index import collect_references
from ..store.index_writer import IndexWriter, SourceKeys, StoredRows
from ..store.keys import ShardKeyIndex, derive_keys
from ..store.schema import get_maps_directory, get_text_directory, get_views_directory
from ..store.shard import Shard
from ..utils.concurrency import map_in_threads
from ..utils.hashing import hash_file
from ..utils.model_id import ModelId
from ..utils.progress import Progress
from .config import ExtractConfig
from .jobs import WorkerConfig
from .planner import MapsRequest, Plan, Planner
from .progress import ProgressTracker

if TYPE_CHECKING:
    from .executor import JobRunner


@dataclass(frozen=True)
class SplitTask:
    """The work that one split requires."""

    writer: IndexWriter
    sources: SourceKeys
    view_count: int
    relative_depth_paths: Sequence[Path]
    """Each frame's external map, or none."""
    replaces_index: bool


@dataclass(frozen=True)
class ExtractedRows:
    """The rows of each task, and the numbers of rows that had to be computed."""

    maps: list[StoredRows]
    views: list[StoredRows]
    text: ShardKeyIndex
    new_frames: int
    new_views: int
    new_captions: int


@dataclass
class RowExtractor:
    """Plans and runs the jobs of `tasks`. Workers start only if there is a job, and stop when `stack` closes."""

    config: ExtractConfig
    storage: Storage
    backbone: ModelId
    tasks: Sequence[SplitTask]
    failed: dict[str, str]
    progress: Progress
    stack: ExitStack

    def extract_rows(self) -> ExtractedRows:
        dataset, entry = self.config.dataset, self.tasks[0].writer.entry
        frame_requests = [MapsRequest(task.writer.split, task.sources.keys) for task in self.tasks]
        view_requests = [MapsRequest(task.writer.split, _make_view_keys(task)) for task in self.tasks]
        frame_plan, view_plan = self._plan_maps(self.backbone, frame_requests, view_requests)
        text_plan = self._planner.plan_text(get_text_directory(entry.text), [task.writer.split for task in self.tasks])
        if frame_plan.row_count or view_plan.row_count or text_plan.row_count:
            _ = self._runner  # an invalid device or scheduler must fail before a split is marked as started
        for task in self.tasks:
            if task.replaces_index:
                task.writer.mark_started(task.sources)
        frame_rows = self._run_maps_plan(f"Extracting {dataset}", frame_plan, frame_requests)
        view_rows = self._run_maps_plan(f"Extracting views of {dataset}", view_plan, view_requests)
        self._run_plan("Embedding captions", text_plan)
        _check_probes(self.storage, text_plan.shards, entry.text)

        if self.config.relative_depth:
            file_hashes = [list(map_in_threads(hash_file, task.relative_depth_paths)) for task in self.tasks]
            frame_requests = list(map(_request_external_rows, self.tasks, frame_rows, file_hashes))
            view_requests = list(map(_request_external_rows, self.tasks, view_rows, file_hashes))
            frame_plan, view_plan = self._plan_maps(entry.backbone, frame_requests, view_requests)
            frame_rows = self._run_maps_plan("Importing relative depth", frame_plan, frame_requests)
            view_rows = self._run_maps_plan("Importing relative depth of views", view_plan, view_requests)
        return ExtractedRows(
            maps=frame_rows,
            views=view_rows,
            text=ShardKeyIndex(self.storage, text_plan.shards),
            new_frames=frame_plan.row_count,
            new_views=view_plan.row_count,
            new_captions=text_plan.row_count,
        )

    @cached_property
    def _planner(self) -> Planner:
        indexes = [task.writer.previous for task in self.tasks if task.writer.previous]
        indexed_shards = {path for index in indexes for path in collect_references(self.storage, index).shards}
        return Planner(self.storage, indexed_shards, self.failed, self.progress)

    @cached_property
    def _runner(self) -> "JobRunner":
        from .executor import open_runner  # imports torch, which a run with no jobs does not need

        config, encoder = self.config, self.tasks[0].writer.entry.text
        worker_config = WorkerConfig(self.storage.url, self.backbone, encoder, config.precision, config.device)
        return self.stack.enter_context(open_runner(worker_config, config.workers, config.scheduler))

    def _plan_maps(
        self, backbone: ModelId, frame_requests: Sequence[MapsRequest], view_requests: Sequence[MapsRequest]
    ) -> tuple[Plan, Plan]:
        dataset, precision = self.config.dataset, self.config.precision
        return (
            self._planner.plan_maps(get_maps_directory(dataset, backbone), frame_requests, precision),
            self._planner.plan_maps(get_views_directory(dataset, backbone), view_requests, precision),
        )

    def _run_plan(self, label: str, plan: Plan) -> None:
        if plan.row_count:
            self._runner.run_jobs(plan.jobs, ProgressTracker(label, plan, self.failed, self.storage, self.progress))

    def _run_maps_plan(self, label: str, plan: Plan, requests: Sequence[MapsRequest]) -> list[StoredRows]:
        self._run_plan(label, plan)
        key_index = ShardKeyIndex(self.storage, plan.shards)
        return [StoredRows(request.keys, key_index) for request in requests]


def _make_view_keys(task: SplitTask) -> np.ndarray:
    """Return keys (frames, views) that depend only on the frame and the view index."""
    frame_keys, suffixes = task.sources.keys, [f"view {views.REVISION} {i}" for i in range(task.view_count)]
    keys = derive_keys(frame_keys.repeat(task.view_count), suffixes * len(frame_keys))
    return keys.reshape(len(frame_keys), task.view_count)


def _request_external_rows(task: SplitTask, backbone_rows: StoredRows, file_hashes: Sequence[str]) -> MapsRequest:
    """Return a request for the same rows as `backbone_rows`, with each frame's external map as Y."""
    keys = backbone_rows.keys
    external_keys = derive_keys(keys.ravel(), np.repeat(file_hashes, keys[:1].size)).reshape(keys.shape)
    return MapsRequest(task.writer.split, external_keys, task.relative_depth_paths, backbone_rows)


def _check_probes(storage: Storage, paths: list[str], encoder: ModelId) -> None:
    """A library upgrade can change what the same weights compute, which the fingerprint does not detect."""
    probes = np.array(list(storage.map_concurrently(lambda path: Shard(storage, path).read_row("probe", 0), paths)))
    if paths and np.linalg.norm(probes - probes[0], axis=1).max() > 2 * TOLERANCE * np.linalg.norm(probes[0]):
        raise DepthcalError(
            f"{encoder} no longer computes the embeddings in this cache, although its files are the same. "
            f"Delete {storage.url}/{get_text_directory(encoder)} and extract each data set again; the maps are kept."
        )
