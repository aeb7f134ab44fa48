"""Run jobs in one process: decode, run a frozen model, summarise, and write whole shards."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..errors import DepthcalError
from ..frozen.backbones import registry as backbones
from ..frozen.text import registry as text
from ..store.external import compute_moments, match_moments
from ..store.filesystem import Storage
from ..store.schema import FrameMaps, write_maps, write_text
from ..store.shard import Compressor, Shard
from ..utils.device import select_device, select_precision
from ..utils.model_id import ModelId
from .jobs import Job, JobResult, MapsJob, TextJob, WorkerConfig
from .relative_depth import load_relative_depth
from .samples import Sample, convert_to_float16, decode_samples, summarize_sample

if TYPE_CHECKING:
    from ..frozen.backbones.backbone import Backbone

MAX_CPU_THREADS, MIN_GPU_THREADS, MAX_GPU_THREADS = 8, 4, 16
"""Bounds on the threads that process batches, by the backbone's device."""
MAX_BATCH_SIZE = 8
CONCURRENT_GPU_BATCHES = 3
"""One batch is resized and one is copied while a third is computed."""
GPU_BYTES_PER_FRAME = 1 << 30
"""An estimate for the largest common case, Depth Anything Large on a KITTI frame."""


class SampleOutput(NamedTuple):
    y: np.ndarray
    features: dict[str, np.ndarray]


def get_batch_size(device: torch.device) -> int:
    """Return the frames in one backbone call. A GPU reserves one batch's memory for the weights and the runtime."""
    if device.type == "cpu":
        return 1
    frame_capacity = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_FRAME
    return min(max(frame_capacity // (CONCURRENT_GPU_BATCHES + 1), 1), MAX_BATCH_SIZE)


class Worker:
    """Owns the models, which load on first use, and a thread pool whose tasks each take a batch from file to row.

    Concurrent batches keep all cores busy during decoding and the backbone's small operations. Jobs may run
    concurrently too, so that one is compressed and written while the next is computed.
    """

    def __init__(self, config: WorkerConfig, core_count: int) -> None:
        self.config, self.core_count = config, core_count
        self.storage = Storage(config.cache)
        self.device = select_device(config.device)
        select_precision(config.precision, self.device)
        if self.device.type == "cpu":
            self._thread_count = min(core_count, MAX_CPU_THREADS)
            self._backbone_slots = threading.Semaphore(self._thread_count)
            self._compressor = Compressor()
        else:  # the CPU limits the throughput, so use a faster codec on its own threads
            self._thread_count = min(max(core_count, MIN_GPU_THREADS), MAX_GPU_THREADS)
            self._backbone_slots = threading.Semaphore(CONCURRENT_GPU_BATCHES)
            self._compressor = Compressor("lz4", 9, ThreadPoolExecutor(self._thread_count).map)
        self._batch_size = get_batch_size(self.device)
        self._model_lock = threading.Lock()
        intra_op_threads = max(core_count // self._thread_count, 1)
        self._pool = ThreadPoolExecutor(self._thread_count, initializer=_set_thread_count, initargs=(intra_op_threads,))

    def close(self) -> None:
        """Cancel the batches that have not started, which ends their jobs."""
        self._pool.shutdown(cancel_futures=True)

    def run_job(self, job: Job, report_rows: Callable[[int], None]) -> JobResult:
        """Compute and write a job's rows, calling `report_rows` with the size of each finished batch."""
        if isinstance(job, MapsJob):
            return self._run_maps_job(job, report_rows)
        result = self._run_text_job(job)
        report_rows(result.row_count)
        return result

    @cached_property
    def backbone(self) -> "Backbone":
        model = backbones.load_backbone_by_id(self.config.backbone, precision=self.config.precision, device=self.device)
        _check_fingerprint(model.id, self.config.backbone)
        return model

    @cached_property
    def encoder(self) -> text.TextEncoder:
        source, precision = self.config.encoder.source, self.config.precision
        model = text.load_text_encoder(source, precision=precision, device=str(self.device))
        _check_fingerprint(model.id, self.config.encoder)
        return model

    def _run_text_job(self, job: TextJob) -> JobResult:
        with self._model_lock:  # tokenizers are not thread-safe, so one job at a time uses all cores
            _set_thread_count(self.core_count)
            embeddings, truncated = self.encoder.encode(job.captions)
            probe = self.encoder.embed_probe()
        embeddings = convert_to_float16(embeddings, "The text encoder's output")
        return JobResult(
            len(job.keys), [write_text(self.storage, job.directory, job.keys, embeddings, truncated, probe)]
        )

    def _run_maps_job(self, job: MapsJob, report_rows: Callable[[int], None]) -> JobResult:
        if job.backbone_rows:
            precision = Shard(self.storage, job.backbone_rows.shards[0]).attributes["precision"]
        else:
            with self._model_lock:
                precision = self.backbone.precision
        result, row_seconds = JobResult(len(job.keys)), []
        frame_rows = np.split(np.arange(result.row_count), np.flatnonzero(np.diff(job.frame_indices)) + 1)
        step = self._batch_size if job.view_indices is None else 1  # views differ in shape, so they are not batched
        batches = [frame_rows[start : start + step] for start in range(0, len(frame_rows), step)]

        def run_batch(batch: list[np.ndarray]) -> list[FrameMaps]:
            start_time, row_count = time.perf_counter(), sum(map(len, batch))
            rows = self._compute_rows(job, batch, result.failed)
            row_seconds.append((time.perf_counter() - start_time) / row_count)
            report_rows(row_count)
            return rows

        rows = (row for batch_rows in self._pool.map(run_batch, batches) for row in batch_rows)
        result.shards = write_maps(self.storage, job.directory, rows, precision, self._compressor)
        result.seconds_per_row = float(np.median(row_seconds)) / self._thread_count
        if shards := [Shard(self.storage, path) for path in result.shards]:
            written_count = sum(len(shard.attributes["size"]) for shard in shards)
            result.bytes_per_row = sum(shard.byte_count for shard in shards) / written_count
        return result

    def _compute_rows(self, job: MapsJob, batch: Sequence[np.ndarray], failed: dict[str, str]) -> list[FrameMaps]:
        """Compute the rows in `batch`, which has an array of row indices for each frame. Add errors to `failed`."""
        samples: dict[int, Sample] = {}
        outputs: dict[int, SampleOutput] = {}
        for rows in batch:
            frame = job.split.frames[frame_index := int(job.frame_indices[rows[0]])]
            view_indices = None if job.view_indices is None else job.view_indices[rows].tolist()
            try:
                decoded = dict(zip(rows.tolist(), decode_samples(job.split, frame, view_indices), strict=True))
                if job.backbone_rows:
                    size = decoded[rows[0]].frame.size
                    external_map = load_relative_depth(job.relative_depth_paths[frame_index], size)
                    for row, sample in decoded.items():
                        location = job.backbone_rows.get_location(row)
                        outputs[row] = self._replace_cached_y(*location, sample.crop_map(external_map))
                samples |= decoded
            except DepthcalError as error:
                failed[frame.image] = str(error)
        results = []
        for row, output in outputs.items() if job.backbone_rows else self._run_backbone(samples):
            try:
                results.append(summarize_sample(job.split.dataset, job.keys[row], samples[row], *output))
            except DepthcalError as error:
                failed[job.split.frames[int(job.frame_indices[row])].image] = str(error)
        return results

    def _run_backbone(self, samples: dict[int, Sample]) -> Iterator[tuple[int, SampleOutput]]:
        rows_by_shape = defaultdict(list)
        for row, sample in samples.items():
            # A view is run alone, so that its output does not depend on which other views were missing.
            rows_by_shape[row if sample.view else sample.image.shape].append(row)
        for rows in rows_by_shape.values():
            with self._backbone_slots:
                output = self.backbone.run([samples[row].image for row in rows], dtype=torch.float16)
            for i, row in enumerate(rows):
                features = {name: values[i].numpy() for name, values in output.features.items() if name != "aspect"}
                yield row, SampleOutput(output.y[i].numpy(), features)

    def _replace_cached_y(self, path: str, row: int, external_map: np.ndarray) -> SampleOutput:
        """Return the features of a cached row, and `external_map` with the mean and standard deviation of its Y."""
        shard = Shard(self.storage, path)
        is_view = "y_moments" in shard.attributes
        moments = shard.attributes["y_moments"][row] if is_view else compute_moments(shard.read_row("y", row))
        features = {name: shard.read_row(f"features/{name}", row) for name in shard.feature_names}
        return SampleOutput(match_moments(external_map, *moments), features)


def _set_thread_count(count: int) -> None:
    """Set torch's thread count for this thread. The query triggers torch's per-thread setup, which would reset it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _check_fingerprint(loaded: ModelId, expected: ModelId) -> None:
    if loaded.fingerprint != expected.fingerprint:
        raise DepthcalError(
            f"A worker loaded {loaded}, but the run started with {expected}. "
            "Install the same model files and the same release of depthcal on every machine."
        )
