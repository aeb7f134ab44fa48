"""Metric depth for the frames of a video file, in constant memory, with one colour range and one PNG unit."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..data.image_io import Photo
from ..data.letterbox import find_initial_content_box, track_content_box
from ..errors import DepthcalError
from ..utils.progress import Progress
from ..visualization import compute_colour_range, render_preview
from .camera import CameraSpec, Intrinsics
from .config import Job, PredictConfig
from .depth_inputs import read_relative_depth
from .output_files import (
    OutputTransaction,
    Sidecar,
    check_output_conflicts,
    get_output_path,
    open_transaction,
    read_complete_sidecar,
    read_sidecar,
)
from .prediction import Prediction
from .predictor import BATCH_SIZE, Predictor
from .prefetch import MAX_BATCH_PIXELS, map_in_background, prefetch_items
from .temporal_smoothing import ShotTracker
from .video_io import VideoStream, open_video, write_video
from .writers import Outputs, add_png, compute_max_depth, read_trusted_depth, save, select_png_scale

_PREVIEW_SIDE = 1280
_MAX_FADE_FRAMES = 150
"""How far to look past a black opening for letterbox bars."""
_FRAME_FILE_NAME = re.compile(r"\.?(\d{6,})\..+")
"""Matches a frame's outputs and its staging directory."""


class _Frame(NamedTuple):
    number: int
    seconds: float
    photo: Photo
    relative_depth: np.ndarray | None


def predict_video(
    predictor: Predictor, job: Job, config: PredictConfig, fingerprint: str, progress: Progress
) -> Sidecar:
    """Write `<stem>.frames/<frame number>.*`, the preview, and last the video's sidecar, which is returned.

    Leading frames that an interrupted run completed with the same `fingerprint` are not predicted again.
    """
    path, stem = job.input.path, job.input.stem
    with open_transaction(stem) as transaction:
        saved_count = 0 if config.force else _count_saved_frames(stem, config.every, fingerprint)
        writer = _FrameWriter(transaction, config, fingerprint, saved_count)
        with open_video(path, config.every) as video, ExitStack() as threads:
            frames, tracker = _read_frames(video, job, config.every), ShotTracker(float(video.frame_rate))
            for frame in islice(frames, saved_count):
                tracker.start_frame(frame.photo.content)
                tracker.finish_frame(_load_unsmoothed_prediction(_get_frame_stem(stem, frame.number), frame.photo))
            if (first := next(frames, None)) is not None:
                batch_size = max(1, min(BATCH_SIZE, 3 * MAX_BATCH_PIXELS // first.photo.pixels.size))
                frames = chain([first], threads.enter_context(prefetch_items(frames, batch_size)))
                results = _predict_frames(
                    predictor, frames, job, config.resolve_focal(first.photo), tracker, batch_size
                )
                for done_count in threads.enter_context(map_in_background(writer.save_frame, results, batch_size)):
                    progress(job.input.name.as_posix(), done_count, max(done_count, video.frame_count))
        if not writer.frame_count:
            raise DepthcalError(f"{path} has no frames.")
        sidecar: Sidecar = {"input": str(path), "fingerprint": fingerprint, "frames": writer.frame_count}
        sidecar |= {"every": config.every, "files": {"frames": get_output_path(stem, "frames").name}}
        if job.relative_depth_paths:
            sidecar["relative_depth"] = str(job.relative_depth_paths[0].parent)
        sidecar |= _summarize_frames(_iterate_frame_stems(stem, sidecar))
        if config.outputs.png:
            sidecar["png_units_per_metre"] = select_png_scale(sidecar["max_depth"])
            for frame_stem in _iterate_frame_stems(stem, sidecar):
                add_png(frame_stem, sidecar["png_units_per_metre"])
        if config.outputs.preview:
            write_video(transaction.stage_file("video_preview"), _render_previews(stem, sidecar), video.frame_rate)
        return transaction.commit(sidecar)


def check_video_conflicts(stem: Path, outputs: Outputs) -> None:
    """Raise `DepthcalError` if the outputs of the video or of any frame would replace a file of the user's."""
    kinds = ["sidecar", *(["video_preview"] if outputs.preview else [])]
    check_output_conflicts(stem, kinds if get_output_path(stem, "frames").is_dir() else [*kinds, "frames"])
    for frame_stem in _list_existing_frame_stems(stem):
        check_output_conflicts(frame_stem, replace(outputs, preview=False).list_kinds())


def are_frames_complete(stem: Path, sidecar: Sidecar) -> bool:
    """Return whether each frame that the video's `sidecar` counts still has all of its files."""
    return all(map(read_complete_sidecar, _iterate_frame_stems(stem, sidecar)))


@dataclass
class _FrameWriter:
    """Saves consecutive frames, after `frame_count` that are saved already."""

    transaction: OutputTransaction
    config: PredictConfig
    fingerprint: str
    frame_count: int
    _has_started: bool = False

    def save_frame(self, result: tuple[_Frame, Prediction]) -> int:
        """Save one frame with the statistics that `_summarize_frames` needs, and return the new `frame_count`."""
        frame, prediction = result
        if not self._has_started:
            self._has_started = True
            self._remove_outputs_from(frame.number)
        depth = prediction.trusted_depth(_PREVIEW_SIDE)
        save(
            prediction,
            _get_frame_stem(self.transaction.stem, frame.number),
            replace(self.config.outputs, preview=False, png=False),
            fingerprint=self.fingerprint,
            seconds=frame.seconds,
            starts_shot=prediction.starts_shot,
            smoothing_factor=prediction.smoothing_factor,
            max_depth=compute_max_depth(prediction),
            colour_range=compute_colour_range(depth) if np.isfinite(depth).any() else None,
        )
        self.frame_count += 1
        return self.frame_count

    def _remove_outputs_from(self, frame_number: int) -> None:
        """Remove the video's sidecar and preview, and the frames from `frame_number` on."""
        self.transaction.remove_previous()
        for frame_stem in _list_existing_frame_stems(self.transaction.stem):
            if int(frame_stem.name) >= frame_number:
                with open_transaction(frame_stem) as transaction:
                    transaction.remove_previous()


def _count_saved_frames(stem: Path, every: int, fingerprint: str) -> int:
    sidecars = (read_complete_sidecar(_get_frame_stem(stem, number)) for number in count(0, every))
    return next(index for index, sidecar in enumerate(sidecars) if sidecar.get("fingerprint") != fingerprint)


def _load_unsmoothed_prediction(frame_stem: Path, photo: Photo) -> Prediction:
    """Rebuild the fields of a saved frame that `ShotTracker` reads, as they were before smoothing."""
    sidecar, depth = read_sidecar(frame_stem), read_trusted_depth(frame_stem)
    return Prediction(
        image=photo.pixels,
        relative=1 / depth,
        alpha=sidecar["smoothing_factor"],
        beta=0.0,
        spread=(0.0, 0.0, 0.0),
        trusted_range=(0.0, math.inf),
        novelty=sidecar["novelty"],
        camera=Intrinsics(**sidecar["camera"]),
        caption=sidecar["caption"],
        content_box=photo.content_box,
        sky=np.isnan(depth),
    )


def _summarize_frames(frame_stems: Iterable[Path]) -> Sidecar:
    """Return the fields of the video's sidecar that aggregate those of its frames."""
    summary: Sidecar = {}
    shots, near, far, max_depth, unfamiliar_votes, is_caption_cut = [], math.inf, 0.0, 0.0, 0, False
    for frame_stem in frame_stems:
        frame = read_sidecar(frame_stem)
        summary = summary or {key: frame[key] for key in ("camera", "content_box", "models")}
        if frame["starts_shot"]:
            shot = {key: frame[key] for key in ("seconds", "caption", "camera")}
            shots.append({"first_frame": int(frame_stem.name)} | shot)
        if frame["colour_range"]:
            near, far = min(near, frame["colour_range"][0]), max(far, frame["colour_range"][1])
        max_depth = max(max_depth, frame["max_depth"])
        unfamiliar_votes += 1 if frame["flags"]["unlike_training_data"] else -1
        is_caption_cut |= frame["flags"]["caption_cut"]
    return summary | {
        "shots": shots,
        "max_depth": max_depth,
        "colour_range": list((near, far) if far else compute_colour_range(np.zeros(1))),
        "flags": {"unlike_training_data": unfamiliar_votes > 0, "caption_cut": is_caption_cut},
    }


def _render_previews(stem: Path, sidecar: Sidecar) -> Iterator[tuple[float, Image.Image]]:
    for frame_stem in _iterate_frame_stems(stem, sidecar):
        depth = read_trusted_depth(frame_stem, _PREVIEW_SIDE)
        yield read_sidecar(frame_stem)["seconds"], render_preview(depth, tuple(sidecar["colour_range"]))


def _read_frames(video: VideoStream, job: Job, every: int) -> Iterator[_Frame]:
    """Yield the selected frames, each with its content box and its relative depth map."""
    with open_video(job.input.path) as opening:
        box = find_initial_content_box(pixels for _, pixels in islice(opening.frames, _MAX_FADE_FRAMES))
    map_paths = deque(job.relative_depth_paths[::every])
    mismatch_error = DepthcalError(
        f"--relative-depth has {len(job.relative_depth_paths)} maps, which is not the number of frames in this video. "
        "Give one map for each frame, including those that --every skips."
    )
    for index, (seconds, pixels) in enumerate(video.frames):
        box = track_content_box(pixels, box)
        if job.relative_depth_paths and not map_paths:
            raise mismatch_error
        relative_depth = read_relative_depth(map_paths.popleft()) if map_paths else None
        yield _Frame(index * every, seconds, Photo(pixels, content_box=box), relative_depth)
    if map_paths:
        raise mismatch_error


def _predict_frames(
    predictor: Predictor,
    frames: Iterator[_Frame],
    job: Job,
    focal: CameraSpec | None,
    tracker: ShotTracker,
    batch_size: int,
) -> Iterator[tuple[_Frame, Prediction]]:
    """Yield each frame with its prediction. Unlike `itertools.tee`, the queue releases each frame once it is used."""
    pending_frames: deque[_Frame] = deque()

    def iterate_photos() -> Iterator[Photo]:
        for frame in frames:
            pending_frames.append(frame)
            yield frame.photo

    relative_depths = (pending_frames[-1].relative_depth for _ in count())  # read directly after each photo
    for prediction in predictor.stream(
        iterate_photos(),
        job.caption,
        focal=focal,
        relative_depths=relative_depths,
        batch_size=batch_size,
        tracker=tracker,
    ):
        yield pending_frames.popleft(), prediction


def _get_frame_stem(stem: Path, frame_number: int) -> Path:
    return get_output_path(stem, "frames") / f"{frame_number:06d}"


def _iterate_frame_stems(stem: Path, sidecar: Sidecar) -> Iterator[Path]:
    return (_get_frame_stem(stem, index * sidecar["every"]) for index in range(sidecar["frames"]))


def _list_existing_frame_stems(stem: Path) -> list[Path]:
    directory = get_output_path(stem, "frames")
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    return sorted({directory / match[1] for name in names if (match := _FRAME_FILE_NAME.fullmatch(name))})
