"""The settings of a `predict` run, and the job that they define for each input."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..data.captions import check_caption, open_captions
from ..data.depth_io import DEPTH_SUFFIXES
from ..data.focal_length import convert_equivalent_focal
from ..data.image_io import Photo
from ..data.paths import normalize_path
from ..errors import DepthcalError
from ..utils.hashing import hash_file, hash_json
from .camera import CameraSpec
from .depth_inputs import SPARSE_SUFFIXES, MapIndex
from .inputs import Input
from .known_distances import Distance, KnownLength
from .predictor import ModelConfig, Predictor
from .writers import Outputs

log = logging.getLogger(__name__)

REVISION = 1
"""Part of every job's fingerprint. Increment it when the same inputs, settings and models give other outputs."""


@dataclass(frozen=True)
class PredictConfig(ModelConfig):
    """The arguments of `predict_files`. Pixel coordinates refer to the upright image, from its top left."""

    inputs: str | Path | Sequence[str | Path]
    """Photos, videos, and directories that are searched for both."""
    out: str | Path
    """The output directory."""
    caption: str | None = None
    """The caption of every input that `captions` does not cover."""
    captions: str | Path | None = None
    """A captions file, keyed by each input's path from the input directory or from the file's own directory."""
    focal: CameraSpec | None = None
    """A focal length, (fx, fy, cx, cy) or a 3x3 camera matrix, in pixels. By default EXIF gives it."""
    distances: Sequence[Distance] = ()
    """Known (column, row, metres) in every photo."""
    outputs: Outputs = field(default_factory=Outputs)
    every: int = 1
    """The stride between video frames."""
    relative_depth: str | Path | None = None
    """Another model's inverse depth: a file for one photo, or a directory of files named after the inputs."""
    sparse_depth: str | Path | None = None
    """A range sensor's depth map or table of points: a file or a directory, as for `relative_depth`."""
    depth_scale: float | None = None
    """The value of one metre in `sparse_depth`. Required for integer maps."""
    known_lengths: Sequence[KnownLength] = ()
    """Known (column, row, column, row, metres) in every photo."""
    measurements: Sequence[Sequence[float]] = ()
    """(column, row) for a distance from the camera, or (column, row, column, row) for a length, in every photo."""
    focal_35mm: float | None = None
    """A 35 mm equivalent focal length in millimetres, instead of `focal`."""
    force: bool = False
    """Whether to recompute inputs whose outputs are complete for these settings."""

    def resolve_focal(self, photo: Photo) -> CameraSpec | None:
        """Return `focal`, or `focal_35mm` in pixels of `photo`."""
        if self.focal_35mm is None:
            return self.focal
        return convert_equivalent_focal(self.focal_35mm, *photo.content.shape[:2])

    def check_values(self, inputs: Sequence[Input]) -> None:
        """Raise `DepthcalError` for a setting that is invalid, or that does not apply to `inputs`."""
        if self.every < 1:
            raise DepthcalError(f"`every` must be 1 or more; got {self.every}.")
        for name, value in (("--focal-35mm", self.focal_35mm), ("--depth-scale", self.depth_scale)):
            if value is not None and not 0 < value < math.inf:
                raise DepthcalError(f"{name} must be a positive number; got {value}.")
        if self.focal is not None and self.focal_35mm is not None:
            raise DepthcalError("Give either --focal or --focal-35mm, not both.")
        if self.depth_scale is not None and self.sparse_depth is None:
            raise DepthcalError("--depth-scale is the unit of --sparse-depth, which was not given.")
        if any(np.shape(pixels) not in ((2,), (4,)) for pixels in self.measurements):
            raise DepthcalError("Each of `measurements` must be (column, row) or (column, row, column, row).")
        photo_options = {
            "--distance": len(self.distances),
            "--known-length": len(self.known_lengths),
            "--measure": len(self.measurements),
            "--sparse-depth": self.sparse_depth,
        }
        video = next((item for item in inputs if item.is_video), None)
        if video and (option := next((name for name, value in photo_options.items() if value), None)):
            raise DepthcalError(f"{option} applies to photos only, and {video.name} is a video. Run it separately.")


@dataclass(frozen=True)
class Job:
    """One input with its caption and accompanying files."""

    input: Input
    caption: str | None
    relative_depth_paths: Sequence[Path] = ()
    """Empty, one for a photo, or one for each frame of a video."""
    sparse_depth_path: Path | None = None

    def compute_fingerprint(self, config: PredictConfig, predictor: Predictor) -> str:
        """Hash everything that determines the outputs: file contents, settings and models."""
        paths = [self.input.path, *self.relative_depth_paths, *filter(None, [self.sparse_depth_path])]
        try:
            file_hashes = [(str(path), hash_file(path)) for path in paths]
        except OSError as error:
            raise DepthcalError(f"Cannot read {error.filename}: {error.strerror}.") from error
        numbers: list[Any] = [config.focal, config.focal_35mm, config.depth_scale, config.distances]
        numbers += [config.known_lengths, *config.measurements, config.every if self.input.is_video else 1]
        captioner = (config.captioner or "default") if self.caption is None and predictor.generates_captions else None
        settings = [self.caption, captioner, asdict(config.outputs), _serialize_numbers(numbers)]
        return hash_json([REVISION, file_hashes, settings, predictor.models])


def plan_jobs(config: PredictConfig, inputs: Sequence[Input]) -> tuple[list[Job], dict[Input, DepthcalError]]:
    """Return the jobs, and the error of each input whose accompanying files are missing or ambiguous."""
    captions = _read_captions(config, inputs)
    relative_maps, sparse_maps = (
        None if path is None else MapIndex(path, option, suffixes, inputs)
        for path, option, suffixes in (
            (config.relative_depth, "--relative-depth", DEPTH_SUFFIXES),
            (config.sparse_depth, "--sparse-depth", SPARSE_SUFFIXES),
        )
    )
    jobs, errors = [], {}
    for item in inputs:
        try:
            paths = []
            if relative_maps:
                paths = relative_maps.list_frame_maps(item) if item.is_video else [relative_maps.find_photo_map(item)]
            jobs.append(Job(item, captions[item], paths, sparse_maps.find_photo_map(item) if sparse_maps else None))
        except DepthcalError as error:
            errors[item] = error
    return jobs, errors


def _serialize_numbers(value: Any) -> Any:
    """Return nested sequences, arrays and tensors as JSON lists, in which 2 and 2.0 are equal."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_serialize_numbers(item) for item in value]
    return float(value) if isinstance(value, int | float) else repr(value)


def _read_captions(config: PredictConfig, inputs: Sequence[Input]) -> dict[Input, str | None]:
    """Return each input's caption, or None if the user gave none."""
    default_caption = None if config.caption is None else check_caption(config.caption)
    if config.captions is None:
        return dict.fromkeys(inputs, default_caption)
    path = Path(os.path.abspath(config.captions))
    lookup = open_captions(path, "", path.parent)
    captions = {
        item: lookup("test", normalize_path(os.path.relpath(item.path, path.parent)))
        or lookup("test", item.name.as_posix())
        for item in inputs
    }
    missing_names = [item.name.as_posix() for item, texts in captions.items() if not texts]
    if len(missing_names) == len(inputs):
        raise DepthcalError(f'{path} has a caption for no input. It needs lines with "image": "{missing_names[0]}".')
    if missing_names:
        log.warning("%s has no caption for %d of the inputs, such as %s.", path, len(missing_names), missing_names[0])
    return {item: texts[0] if texts else default_caption for item, texts in captions.items()}
