"""The `export` stage: write one ONNX file from images to metric depth, and verify it with onnxruntime."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.image_io import Photo
from ..errors import DepthcalError
from ..utils.extras import format_install_command
from ..utils.io import write_atomically
from ..utils.progress import Progress, ignore_progress
from .arrays import MIN_SIDE, load_photo
from .camera import compute_relative_focal, resolve_camera
from .onnx_graph import DepthGraph, make_batch_optional, trace_graph
from .prediction import Prediction
from .predictor import ModelConfig, Predictor

log = logging.getLogger(__name__)

DEFAULT_SIZE = (480, 640)
MAX_SIDE = 8192
TOLERANCE = 1e-2
"""Largest relative difference between onnxruntime's depth and `predict`'s in float32, over 99% of the pixels."""

_PROGRESS_LABEL = "Export and check"


@dataclass(frozen=True)
class ExportConfig(ModelConfig):
    """The options of `depthcal export`."""

    out: str | Path
    caption: str | None = None
    """The caption of every image. If the heads need one, it is generated from `image` by default."""
    image: str | Path | None = None
    """A photo from the camera. The file is verified on it, and it gives the default `size` and `focal`."""
    size: tuple[int, int] | None = None
    """The (height, width) that `focal` refers to. By default that of `image`, or else 480 x 640."""
    focal: float | None = None
    """The focal length to use when the caller gives none, in pixels at `size`."""
    fixed_rank: bool = False
    """Require the batch axis and the `focal` input, for runtimes that need every rank declared."""


@dataclass(frozen=True)
class ExportResult:
    """What `export_onnx` wrote."""

    path: Path
    size: tuple[int, int]
    caption: str | None
    error: float
    """The relative difference between onnxruntime's depth and `predict`'s, as `TOLERANCE` defines it."""


def export_onnx(config: ExportConfig, progress: Progress = ignore_progress) -> ExportResult:
    """Write `config.out`. An existing file is replaced only if onnxruntime agrees with `predict`."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise DepthcalError(f"Export needs the `onnx` extra. Run `{format_install_command('onnx')}`.")
    photo, path = _load_example(config), Path(config.out)
    if path.suffix.lower() != ".onnx":
        raise DepthcalError(f"{path} does not end in .onnx. Set --out to the name of the file to write.")
    default_focal = compute_relative_focal(resolve_camera(photo, config.focal), photo)
    predictor = replace(config, precision="float32", device="cpu").load()
    predictor.check_command_support("export")
    if predictor.relative_backbone:
        raise DepthcalError(
            f"{config.backbone} has no heads of its own, so it cannot be exported. Omit --backbone, or train heads "
            "for it with `extract` and `train-heads`."
        )
    if predictor.generates_captions and config.caption is None and config.image is None:
        raise DepthcalError("These heads need a caption. Give --caption, or a photo to generate it from (--image).")
    expected = predictor(photo, config.caption, focal=config.focal)

    progress(_PROGRESS_LABEL, 0, 2)
    with _silence_exporter():
        model = trace_graph(DepthGraph(predictor, expected.caption, default_focal))
    if not config.fixed_rank:
        model = make_batch_optional(model)
    height, width = photo.pixels.shape[:2]
    metadata: dict[str, Any] = {"caption": expected.caption, "camera": asdict(expected.camera), "size": [height, width]}
    metadata |= {"uses_focal": predictor.heads.uses_focal, "models": _strip_directories(expected.models)}
    model.metadata_props.add(key="depthcal", value=json.dumps(metadata))
    content = model.SerializeToString()
    progress(_PROGRESS_LABEL, 1, 2)
    error = _measure_error(content, predictor, expected)
    if not error <= TOLERANCE:
        raise DepthcalError(
            f"onnxruntime's depth differs from PyTorch's by {error:.2%}, so {path} was not written. "
            "Upgrade onnxruntime and onnxscript, or verify with a photo from your camera (--image)."
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    progress(_PROGRESS_LABEL, 2, 2)
    if expected.caption_cut:
        log.warning("The caption is longer than the text encoder's limit and was truncated.")
    return ExportResult(path, (height, width), expected.caption, error)


def _load_example(config: ExportConfig) -> Photo:
    """Return `config.image` or a test pattern, at `config.size`."""
    if config.size and not all(MIN_SIDE <= side <= MAX_SIDE for side in config.size):
        raise DepthcalError(f"--size is {config.size}, but each side must be from {MIN_SIDE} to {MAX_SIDE} pixels.")
    photo = load_photo(config.image) if config.image else Photo(_draw_test_pattern())
    height, width = config.size or photo.content.shape[:2]
    pixels = np.array(Image.fromarray(photo.content).resize((width, height)))
    return Photo(pixels, photo.focal and photo.focal * height / len(photo.content), photo.focal_detail)


def _draw_test_pattern() -> np.ndarray:
    """Return uint8 RGB of `DEFAULT_SIZE`: a tiled corridor in perspective."""
    height, width = DEFAULT_SIZE
    rows, columns = np.mgrid[-0.8 : 1.2 : height * 1j, -1.1 : 0.9 : width * 1j]
    depth = 1 / np.maximum(np.maximum(np.abs(rows), np.abs(columns)), 0.3)
    tile_parity = (np.floor(3 * rows * depth + 0.5) + np.floor(3 * columns * depth + 0.5) + np.floor(3 * depth)) % 2
    colours = np.where((np.abs(rows) > np.abs(columns))[..., None], (200, 160, 110), (170, 190, 200))
    return (colours * ((0.7 + 0.3 * tile_parity) * depth**-0.4)[..., None]).astype(np.uint8)


def _strip_directories(value: Any) -> Any:
    """Return `Prediction.models` with each absolute path reduced to its last component, as the file is shared."""
    if isinstance(value, dict):
        return {key: _strip_directories(item) for key, item in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _measure_error(content: bytes, predictor: Predictor, expected: Prediction) -> float:
    """Return the error of the serialized model on the example, and on a crop that detects frozen dimensions."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    crop = expected.image[:, : max(MIN_SIDE, 2 * expected.image.shape[1] // 3)].copy()
    crop_focal = float(max(crop.shape))
    cases = (expected, 0.0), (predictor(Photo(crop, crop_focal), expected.caption), crop_focal)
    errors = []
    for prediction, focal in cases:
        (depth,) = session.run(["depth"], {"image": prediction.image[None], "focal": np.array([focal], np.float32)})
        errors.append(np.abs(depth[0] / prediction.depth - 1)[~prediction.out_of_range])
    if not errors[0].size:
        raise DepthcalError(
            "No pixel of the example is in range, so the file cannot be verified. Give another --image."
        )
    return float(np.max([np.quantile(values, 0.99) for values in errors if values.size]))


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the warnings that the exporter logs about its own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
