"""The `caption` stage: generate the missing captions of a data set. If none is missing, torch is not imported."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from ..data import Frame, PackedList, Split, find_splits, list_frame_files, load_image
from ..data.text import read_json
from ..errors import DepthcalError
from ..frozen.captioning.captioner import (
    DEFAULT_CAPTIONER,
    Captioner,
    get_default_caption_count,
    hash_image,
    identify_captioner,
)
from ..utils.io import write_atomically
from ..utils.progress import Progress, ignore_progress
from .caption_store import CaptionRecord, CaptionStore

log = logging.getLogger(__name__)

MAX_CAPTION_COUNT = 50


@dataclass(frozen=True)
class CaptionConfig:
    """Options of `depthcal caption`. `captioner`, `count` and `test_count` default to the data set's saved settings."""

    dataset: str
    root: Path | str | None = None
    split: str | None = None
    split_file: Path | str | None = None
    limit: int | None = None
    captioner: str | None = None
    """An image-text model's hub id or directory, several joined by commas, or "paper"."""
    count: int | None = None
    """Captions per training and validation image. Initially 5 per model, or 15 for "paper"."""
    test_count: int | None = None
    """Captions per test image. Initially 1."""
    manifests: Path | str = "manifests"
    device: str | None = None
    every: int | None = None
    """The frame stride, as in `extract --every`."""


@dataclass(frozen=True)
class CaptionResult:
    path: Path
    """The captions file."""
    splits: list[Split]
    """The splits with the generated captions, in place of any that the data set provides."""
    errors: list[str]
    """One message for each image that could not be read."""


def generate_captions(config: CaptionConfig, progress: Progress = ignore_progress) -> CaptionResult:
    """Caption every image of the data set, reusing the captions of earlier runs."""
    splits = find_splits(
        config.dataset,
        config.root,
        split=config.split,
        split_file=config.split_file,
        limit=config.limit,
        every=config.every,
        check_depth=False,
    )
    uncaptioned = [replace(s, frames=PackedList(replace(frame, captions=()) for frame in s.frames)) for s in splits]
    with _open_session(config, progress) as session:
        captioned = session.fill_splits(uncaptioned)
    path = session.store.path
    if any(frame.captions for split in splits for frame in split.frames):
        log.info("The data set's own captions take precedence. To use these instead: extract --captions %s", path)
    return CaptionResult(path, captioned, list(session.errors.values()))


def fill_captions(
    split: Split,
    manifests: Path | str,
    *,
    captioner: str | None = None,
    device: str | None = None,
    progress: Progress = ignore_progress,
) -> Split:
    """Return `split` with generated captions for the frames that have none. Unreadable images get no captions."""
    if all(frame.captions for frame in split.frames):
        return split
    config = CaptionConfig(split.dataset, captioner=captioner, manifests=manifests, device=device)
    with _open_session(config, progress) as session:
        return session.fill_splits([split])[0]


@dataclass(frozen=True)
class _CaptionSettings:
    """A data set's saved options. The field names are the keys of `<dataset>.json`."""

    captioner: str
    fingerprint: str
    count: int
    test_count: int

    def get_caption_count(self, split: Split) -> int:
        return self.test_count if split.name == "test" else self.count


def _resolve_settings(config: CaptionConfig, settings_path: Path) -> _CaptionSettings:
    """Merge `config` with the settings saved at `settings_path`. Changing the captioner resets the counts."""
    for option, value in {"--count": config.count, "--test-count": config.test_count}.items():
        if value is not None and not 1 <= value <= MAX_CAPTION_COUNT:
            raise DepthcalError(f"{option} must be from 1 to {MAX_CAPTION_COUNT}; got {value}.")
    try:
        saved = _CaptionSettings(**read_json(settings_path)) if settings_path.exists() else None
    except (DepthcalError, TypeError) as error:
        raise DepthcalError(
            f"{settings_path} is corrupt. Delete it and pass --captioner again; the captions are kept."
        ) from error
    model = identify_captioner(config.captioner or (saved.captioner if saved else DEFAULT_CAPTIONER))
    if saved is None or saved.captioner != model.source:
        saved = _CaptionSettings(model.source, model.fingerprint, get_default_caption_count(model.source), 1)
    # Captions remain usable after their model's directory is deleted.
    is_model_deleted = any(os.path.isabs(name) and not os.path.isdir(name) for name in model.source.split(","))
    fingerprint = saved.fingerprint if is_model_deleted else model.fingerprint
    return _CaptionSettings(
        model.source, fingerprint, config.count or saved.count, config.test_count or saved.test_count
    )


@contextmanager
def _open_session(config: CaptionConfig, progress: Progress) -> Iterator["_CaptionSession"]:
    """Yield a session that holds an exclusive lock on the data set's generated captions."""
    settings_path = Path(config.manifests, "captions", f"{config.dataset}.json")
    settings_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(settings_path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.info("Waiting for another process that is captioning %s.", config.dataset)
        lock.acquire()
    try:
        settings = _resolve_settings(config, settings_path)
        store = CaptionStore(settings_path.with_name(f"{config.dataset}-{settings.fingerprint[:8]}.jsonl"))
        try:
            yield _CaptionSession(store, settings, settings_path, config.device, progress)
        finally:
            store.merge_journal()
    finally:
        lock.release()


@dataclass(slots=True)
class _CaptionJob:
    """A frame that has no captions of its own. It is held by index, because splits keep their frames compressed."""

    split: Split
    frame_index: int
    required_count: int
    captions: list[str]
    """The captions generated so far."""

    @property
    def frame(self) -> Frame:
        return self.split.frames[self.frame_index]


class _LoadedJob(NamedTuple):
    job: _CaptionJob
    file_metadata: list[int]
    image: np.ndarray


class _CaptionSession:
    def __init__(
        self,
        store: CaptionStore,
        settings: _CaptionSettings,
        settings_path: Path,
        device: str | None,
        progress: Progress,
    ) -> None:
        self.store = store
        self.errors: dict[str, str] = {}
        """Image path -> the reason why it could not be read."""
        self._settings, self._settings_path, self._device, self._progress = settings, settings_path, device, progress

    def fill_splits(self, splits: Sequence[Split]) -> list[Split]:
        """Return `splits` with stored or newly generated captions for the frames that have none."""
        jobs = {
            (split.name, frame.image): _CaptionJob(
                split, index, self._settings.get_caption_count(split), self._find_stored_captions(split, frame)
            )
            for split in splits
            for index, frame in enumerate(split.frames)
            if not frame.captions
        }
        captioner = Captioner(self._settings.captioner, self._device)
        for indices in captioner.partition_indices(max(map(self._settings.get_caption_count, splits))):
            pending = [
                j for j in jobs.values() if indices.start <= len(j.captions) < min(indices.stop, j.required_count)
            ]
            self._run_jobs(captioner, indices, pending)
        self._save_settings()

        def fill_frame(split: Split, frame: Frame) -> Frame:
            job = jobs.get((split.name, frame.image))
            if job is None or len(job.captions) < job.required_count:
                return frame
            return replace(frame, captions=tuple(job.captions[: job.required_count]))

        return [replace(s, frames=PackedList(fill_frame(s, frame) for frame in s.frames)) for s in splits]

    def _find_stored_captions(self, split: Split, frame: Frame) -> list[str]:
        """Return the stored captions of `frame`, unless its pixels have changed since they were generated."""
        if not (records := self.store.get_records(frame.image)):
            return []
        with suppress(OSError, DepthcalError):  # reported by `_load_images`
            file_metadata = _read_file_metadata(split, frame)
            if matches := [record for record in records if record.stamp == file_metadata]:
                return matches[0].captions
            image_hash = hash_image(load_image(split, frame))
            if matches := [record for record in records if record.pixels == image_hash]:
                self.store.add_records([replace(matches[0], stamp=file_metadata)], sync=False)
                return matches[0].captions
        return []

    def _load_images(self, jobs: Sequence[_CaptionJob]) -> Iterator[_LoadedJob]:
        for job in jobs:
            try:
                yield _LoadedJob(job, _read_file_metadata(job.split, job.frame), load_image(job.split, job.frame))
            except (OSError, DepthcalError) as error:
                self.errors[job.frame.image] = str(error)

    def _run_jobs(self, captioner: Captioner, indices: range, jobs: Sequence[_CaptionJob]) -> None:
        """Generate the captions with one model's `indices`. The model is loaded only if an image is readable."""
        loaded_jobs, completed_count = self._load_images(jobs), 0
        label = f"Captioning {', '.join(dict.fromkeys(job.split.name for job in jobs))}"
        label += f" (from caption {indices.start + 1})" if indices.start else ""
        for first in loaded_jobs:
            if not completed_count:
                log.info("Images to caption with %s: %d.", self._settings.captioner, len(jobs))
            batch = [first, *islice(loaded_jobs, captioner.load_model(indices.start).batch_size - 1)]
            self._save_settings()
            self._progress(label, completed_count, len(jobs))
            missing = [range(len(job.captions), min(indices.stop, job.required_count)) for job, _, _ in batch]
            generated = captioner.generate_captions([loaded.image for loaded in batch], missing)
            records = []
            for (job, metadata, image), captions in zip(batch, generated, strict=True):
                job.captions = job.captions + captions
                records.append(
                    CaptionRecord(job.frame.image, job.captions, job.split.name, hash_image(image), metadata)
                )
            self.store.add_records(records)
            completed_count += len(batch)
        if completed_count:
            self._progress(label, len(jobs), len(jobs))

    def _save_settings(self) -> None:
        """Save the settings. Callers load the model first, so that a misspelled captioner is never saved."""
        text = json.dumps(asdict(self._settings), indent=2)
        if not self._settings_path.exists() or self._settings_path.read_text() != text:
            with write_atomically(self._settings_path) as temporary_path:
                temporary_path.write_text(text)


def _read_file_metadata(split: Split, frame: Frame) -> list[int]:
    status = list_frame_files(split, frame)[0].stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
