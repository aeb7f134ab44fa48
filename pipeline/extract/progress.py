"""Collect job results, and report progress and an estimate of the run's time and size."""

import logging
import shutil
import threading
from datetime import timedelta

from ..store.filesystem import Storage
from ..store.management import format_size
from ..utils.progress import Progress
from .jobs import JobResult
from .planner import Plan

log = logging.getLogger(__name__)


class ProgressTracker:
    """Adds each job's shards to `plan` and its failed images to `failed`."""

    def __init__(self, label: str, plan: Plan, failed: dict[str, str], storage: Storage, progress: Progress) -> None:
        self._label, self._plan, self._failed, self._storage, self._progress = label, plan, failed, storage, progress
        self._completed_count = 0
        self._has_estimate = False
        self._lock = threading.Lock()
        self.add_rows(0)

    def add_rows(self, row_count: int) -> None:
        """Report computed rows. Any thread may call this."""
        with self._lock:
            self._completed_count += row_count
            self._progress(self._label, self._completed_count, self._plan.row_count)

    def add_result(self, result: JobResult, worker_count: int) -> None:
        self._plan.shards += result.shards
        self._failed |= result.failed
        if result.bytes_per_row and not self._has_estimate:
            self._has_estimate = True
            self._log_estimate(result, worker_count)

    def _log_estimate(self, result: JobResult, worker_count: int) -> None:
        row_count = self._plan.row_count
        byte_count = row_count * result.bytes_per_row
        duration = timedelta(seconds=round(row_count * result.seconds_per_row / worker_count))
        log.info("%s: an estimated %s of disk and %s (h:m:s).", self._label, format_size(byte_count), duration)
        if self._storage.local and (free_bytes := shutil.disk_usage(self._storage.root).free) < byte_count:
            message = "Only %s is free at %s. If the disk fills, free some space and run the command again."
            log.warning(message, format_size(free_bytes), self._storage.url)
