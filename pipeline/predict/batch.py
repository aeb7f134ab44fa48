"""The `predict` stage: from files and directories to an output directory. One input's error never stops the others."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..data.image_io import read_size
from ..errors import DepthcalError
from ..utils.concurrency import map_in_threads
from ..utils.progress import Progress, ignore_progress
from .arrays import load_photo
from .config import Job, PredictConfig, plan_jobs
from .depth_inputs import POINT_SUFFIXES, read_points, read_relative_depth, read_sparse_depth
from .inputs import Input, find_inputs, format_skipped_files
from .output_files import DiskFullError, Sidecar, check_output_conflicts, read_complete_sidecar, read_sidecar
from .prediction import Prediction
from .predictor import BATCH_SIZE, Predictor
from .prefetch import MAX_BATCH_PIXELS, map_in_background
from .video import are_frames_complete, check_video_conflicts, predict_video
from .writers import save

log = logging.getLogger(__name__)

_FLAG_WARNINGS = {
    "unlike_training_data": "Out of distribution for these heads, so the scale is unreliable (fix it with --distance)",
    "caption_cut": "The caption exceeds the text encoder's length and was truncated",
}


@dataclass(frozen=True)
class PredictResult:
    """The outcome for each input, by its absolute path."""

    sidecars: dict[Path, Sidecar] = field(default_factory=dict)
    """The sidecar of each finished input, in input order."""
    failures: dict[Path, str] = field(default_factory=dict)
    """The error message of each other input."""
    reused: list[Path] = field(default_factory=list)
    """The finished inputs whose outputs an earlier run had completed."""
    skipped: list[Path] = field(default_factory=list)
    """Files in input directories that are not photos or videos."""


def predict_files(config: PredictConfig, progress: Progress = ignore_progress) -> PredictResult:
    """Predict each input whose outputs are not already complete for the same file contents, settings and models.

    Raises:
        DepthcalError: A setting is invalid, an output would replace another file, or the disk is full. Errors of
            single inputs are returned in `failures` instead.
    """
    map_paths = [Path(path) for path in (config.relative_depth, config.sparse_depth) if path is not None]
    inputs, skipped = find_inputs(config.inputs, Path(config.out), map_paths)
    if skipped:
        log.info("Skipped %s.", format_skipped_files(skipped))
    config.check_values(inputs)
    jobs, errors = plan_jobs(config, inputs)
    for job in jobs:
        _check_conflicts(job.input, config)

    result = PredictResult(skipped=[path for paths in skipped.values() for path in paths])
    for item, error in errors.items():
        _record_failure(result, item, error)
    if jobs:
        predictor = config.load()
        predictor.check_command_support("predict", accepts_relative_depth=True)
        runner = _JobRunner(config, predictor, result, progress)
        runner.run_photos([job for job in jobs if not job.input.is_video])
        runner.run_videos([job for job in jobs if job.input.is_video])
    sidecars = {item.path: result.sidecars[item.path] for item in inputs if item.path in result.sidecars}
    failures = {item.path: result.failures[item.path] for item in inputs if item.path in result.failures}
    _log_flags(sidecars)
    return PredictResult(sidecars, failures, sorted(result.reused), result.skipped)


class _LoadedPhoto(NamedTuple):
    job: Job
    fingerprint: str
    arguments: dict[str, Any]
    """The keyword arguments of `Predictor.__call__`."""


@dataclass
class _JobRunner:
    """Runs jobs and records their outcomes in `result`."""

    config: PredictConfig
    predictor: Predictor
    result: PredictResult
    progress: Progress

    def run_photos(self, jobs: Sequence[Job]) -> None:
        """While one batch is in the model, the next is decoded and the previous one is written."""
        if not jobs:
            return
        self.progress("Photos", 0, len(jobs))
        done_count = 0
        with map_in_background(self._load_batch, _split_into_batches(jobs)) as batches:
            predicted = ((job_count, self._predict_batch(photos)) for job_count, photos in batches)
            with map_in_background(self._save_batch, predicted) as job_counts:
                for job_count in job_counts:
                    self.progress("Photos", done_count := done_count + job_count, len(jobs))

    def run_videos(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            with self._catch_failure(job):
                fingerprint = job.compute_fingerprint(self.config, self.predictor)
                if not self._reuse_outputs(job.input, fingerprint):
                    sidecar = predict_video(self.predictor, job, self.config, fingerprint, self.progress)
                    self.result.sidecars[job.input.path] = sidecar

    @contextmanager
    def _catch_failure(self, job: Job) -> Iterator[None]:
        try:
            yield
        except DiskFullError:
            raise
        except DepthcalError as error:
            _record_failure(self.result, job.input, error)

    def _reuse_outputs(self, item: Input, fingerprint: str) -> bool:
        """Record the existing outputs as the result if they are complete and have `fingerprint`."""
        sidecar = {} if self.config.force else read_complete_sidecar(item.stem)
        if sidecar.get("fingerprint") != fingerprint or (item.is_video and not are_frames_complete(item.stem, sidecar)):
            return False
        self.result.sidecars[item.path] = sidecar
        self.result.reused.append(item.path)
        return True

    def _load_batch(self, jobs: list[Job]) -> tuple[int, list[_LoadedPhoto]]:
        """Return the number of jobs, and those that remain to be predicted."""
        return len(jobs), [photo for photo in map_in_threads(self._load_photo, jobs) if photo]

    def _load_photo(self, job: Job) -> _LoadedPhoto | None:
        config = self.config
        with self._catch_failure(job):
            fingerprint = job.compute_fingerprint(config, self.predictor)
            if self._reuse_outputs(job.input, fingerprint):
                return None
            photo = load_photo(job.input.path)
            distances, sparse_depth = list(config.distances), None
            if (path := job.sparse_depth_path) and path.suffix.lower() in POINT_SUFFIXES:
                distances += read_points(path, config.depth_scale)
            elif path:
                sparse_depth = read_sparse_depth(path, config.depth_scale)
            arguments = {
                "image": photo,
                "caption": job.caption,
                "focal": config.resolve_focal(photo),
                "distances": distances,
                "lengths": config.known_lengths,
                "sparse_depth": sparse_depth,
                "relative_depth": read_relative_depth(job.relative_depth_paths[0])
                if job.relative_depth_paths
                else None,
            }
            return _LoadedPhoto(job, fingerprint, arguments)
        return None

    def _predict_batch(self, photos: list[_LoadedPhoto]) -> list[tuple[_LoadedPhoto, Prediction]]:
        """Predict `photos` together. After an error they are predicted separately, to find which of them fail."""
        if len(photos) > 1:
            columns = {name: [photo.arguments[name] for photo in photos] for name in photos[0].arguments}
            columns["focal"] = [[focal] if isinstance(focal, int | float) else focal for focal in columns["focal"]]
            try:
                return list(zip(photos, self.predictor(columns.pop("image"), **columns), strict=True))
            except DepthcalError:
                return [pair for photo in photos for pair in self._predict_batch([photo])]
        for photo in photos:
            with self._catch_failure(photo.job):
                return [(photo, self.predictor(**photo.arguments))]
        return []

    def _save_batch(self, batch: tuple[int, list[tuple[_LoadedPhoto, Prediction]]]) -> int:
        job_count, pairs = batch
        list(map_in_threads(lambda pair: self._save_photo(*pair), pairs))
        return job_count

    def _save_photo(self, photo: _LoadedPhoto, prediction: Prediction) -> None:
        job = photo.job
        with self._catch_failure(job):
            notes: Sidecar = {"input": str(job.input.path), "fingerprint": photo.fingerprint}
            if job.relative_depth_paths:
                notes["relative_depth"] = str(job.relative_depth_paths[0])
            if job.sparse_depth_path:
                notes["sparse_depth"] = str(job.sparse_depth_path)
            if len(self.config.measurements):
                notes["measurements"] = [_measure_pixels(prediction, pixels) for pixels in self.config.measurements]
            self.result.sidecars[job.input.path] = save(prediction, job.input.stem, self.config.outputs, **notes)


def _split_into_batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Yield consecutive jobs, up to `BATCH_SIZE` and `MAX_BATCH_PIXELS` at a time."""
    batch: list[Job] = []
    pixel_count = 0
    for job in jobs:
        try:
            height, width = read_size(job.input.path)
        except DepthcalError:  # reported when the file is decoded
            height = width = 0
        if batch and (len(batch) == BATCH_SIZE or pixel_count + height * width > MAX_BATCH_PIXELS):
            yield batch
            batch, pixel_count = [], 0
        batch.append(job)
        pixel_count += height * width
    yield batch


def _measure_pixels(prediction: Prediction, coordinates: Sequence[float]) -> Sidecar:
    """Return the sidecar entry for the distance to one pixel, or for the length between two."""
    pixels = [(float(column), float(row)) for column, row in zip(coordinates[::2], coordinates[1::2], strict=True)]
    measurement = prediction.measure_distance(*pixels) if len(pixels) == 1 else prediction.measure_length(*pixels)
    return {"pixels": [list(pixel) for pixel in pixels]} | measurement._asdict()


def _check_conflicts(item: Input, config: PredictConfig) -> None:
    """Raise `DepthcalError` if the outputs of `item` would replace the user's files or another input's result."""
    if item.is_video:
        check_video_conflicts(item.stem, config.outputs)
    else:
        check_output_conflicts(item.stem, config.outputs.list_kinds())
    source = str(read_sidecar(item.stem).get("input", item.path))
    if os.path.exists(source) and os.path.exists(item.path) and not item.path.samefile(source):
        raise DepthcalError(
            f"{item.stem}.json is the result of {source}, and {item.path} would replace it. Use another --out."
        )


def _record_failure(result: PredictResult, item: Input, error: DepthcalError) -> None:
    result.failures[item.path] = str(error) if str(item.path) in str(error) else f"{item.path}: {error}"


def _log_flags(sidecars: dict[Path, Sidecar]) -> None:
    for flag, warning in _FLAG_WARNINGS.items():
        if names := [path.name for path, sidecar in sidecars.items() if sidecar["flags"][flag]]:
            remainder = f" and {len(names) - 3} more" if len(names) > 3 else ""
            log.warning("%s: %s%s.", warning, ", ".join(names[:3]), remainder)
