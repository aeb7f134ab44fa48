"""Serialization of one prediction: arrays, images, the point cloud and the sidecar."""

import io
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..visualization import render_preview
from .output_files import OutputTransaction, Sidecar, get_output_path, open_transaction, read_sidecar
from .point_clouds import point_cloud, write_ply
from .prediction import Prediction, compute_bounds

PREVIEW_SIDE = 1600
_PNG_UNITS_PER_METRE = (1000, 256, 100, 10, 1)


@dataclass(frozen=True)
class Outputs:
    """The optional files. The depth array and the sidecar are always written."""

    preview: bool = True
    """A colour image of the depth, with a legend."""
    bounds: bool = False
    """The two ends of each pixel's 90% interval."""
    png: bool = False
    """Depth as a 16-bit PNG."""
    ply: bool = False
    """A coloured point cloud."""

    def list_kinds(self) -> list[str]:
        """Return the keys of `output_files.SUFFIXES` that `save` may write."""
        optional = {"preview": self.preview, "near": self.bounds, "far": self.bounds, "png": self.png, "ply": self.ply}
        return ["sidecar", "depth", "out_of_range", *(kind for kind, is_enabled in optional.items() if is_enabled)]


def save(prediction: Prediction, stem: str | Path, outputs: Outputs | None = None, **notes: Any) -> Sidecar:
    """Write `<stem>.npy`, `outputs` and the sidecar `<stem>.json`, replacing an earlier prediction as a whole.

    Args:
        prediction: The result to write.
        stem: The output path without a suffix.
        outputs: The optional files. By default only the preview.
        notes: Further JSON values for the sidecar.

    Returns:
        The content of the sidecar.

    Raises:
        DepthcalError: A file cannot be written, or exists and is not part of an earlier prediction.
    """
    outputs, sidecar = outputs or Outputs(), notes | _describe_prediction(prediction)
    with open_transaction(Path(stem)) as transaction:
        _stage_array(transaction, "depth", prediction.depth)
        if sidecar["flags"]["out_of_range_share"]:
            mask = Image.fromarray(prediction.out_of_range)
            _write_image(transaction.stage_file("out_of_range"), mask, "PNG", compress_level=1)
        if outputs.preview:
            preview = render_preview(prediction.trusted_depth(PREVIEW_SIDE))
            _write_image(transaction.stage_file("preview"), preview, "JPEG", quality=92, subsampling=0)
        if outputs.bounds:
            for kind, metres in zip(("near", "far"), prediction.bounds(), strict=True):
                _stage_array(transaction, kind, metres)
        if outputs.png:
            sidecar["png_units_per_metre"] = units_per_metre = select_png_scale(compute_max_depth(prediction))
            _stage_png(transaction, prediction.trusted_depth(), units_per_metre)
        if outputs.ply:
            write_ply(transaction.stage_file("ply"), point_cloud(prediction))
        return transaction.commit(sidecar)


def add_png(stem: Path, units_per_metre: int) -> None:
    """Add the 16-bit PNG to a saved prediction. A video's unit is known only after its last frame."""
    with open_transaction(stem) as transaction:
        _stage_png(transaction, read_trusted_depth(stem), units_per_metre)
        transaction.commit(read_sidecar(stem) | {"png_units_per_metre": units_per_metre})


def read_trusted_depth(stem: Path, max_side: float = math.inf) -> np.ndarray:
    """Return what `Prediction.trusted_depth(max_side)` gave for the prediction that is saved at `stem`."""
    depth = np.load(get_output_path(stem, "depth"), mmap_mode="r")
    step = max(1, math.ceil(max(depth.shape) / max_side))
    if "out_of_range" not in read_sidecar(stem)["files"]:
        return np.array(depth[::step, ::step])
    with Image.open(get_output_path(stem, "out_of_range")) as mask:
        return np.where(np.asarray(mask)[::step, ::step], np.float32("nan"), depth[::step, ::step])


def compute_max_depth(prediction: Prediction) -> float:
    """Return the greatest depth that is in range, in metres, or 0 if there is none."""
    return float(prediction.depth.max(where=~prediction.out_of_range, initial=0))


def select_png_scale(max_depth: float) -> int:
    """Return the finest of the common units per metre at which `max_depth` metres fit in 16 bits."""
    return next((units for units in _PNG_UNITS_PER_METRE if max_depth * units < 65_534), _PNG_UNITS_PER_METRE[-1])


def _describe_prediction(prediction: Prediction) -> Sidecar:
    """Return every field of `prediction` except its maps, as JSON values."""
    sample = prediction.trusted_depth(256)
    sample = sample[np.isfinite(sample)]
    median = near = far = None
    if sample.size:
        median = float(np.median(sample))
        near, far = (float(end) for end in compute_bounds(torch.tensor(median), torch.tensor(prediction.spread)))
    return {
        "height": prediction.depth.shape[0],
        "width": prediction.depth.shape[1],
        "content_box": prediction.content_box and list(prediction.content_box),
        "alpha": prediction.alpha,
        "beta": prediction.beta,
        "median_depth": median,
        "bounds": {
            "near": near,
            "far": far,
            "level": 0.9,
            "spread": list(prediction.spread),
            "per_pixel": "depth * exp(-+(spread[0] + spread[1] * depth + spread[2] / depth))",
        },
        "trusted_range": list(prediction.trusted_range),
        "alignment": prediction.alignment and asdict(prediction.alignment),
        "pinned": prediction.pinned,
        "known_fit": prediction.known_fit and asdict(prediction.known_fit),
        "caption": prediction.caption,
        "camera": asdict(prediction.camera),
        "focal_used": prediction.focal_used,
        "models": prediction.models,
        "novelty": prediction.novelty,
        "flags": {
            "unlike_training_data": prediction.unfamiliar,
            "out_of_range_share": float(np.count_nonzero(prediction.out_of_range) / prediction.depth.size),
            "caption_cut": prediction.caption_cut,
        },
    }


def _stage_png(transaction: OutputTransaction, depth: np.ndarray, units_per_metre: int) -> None:
    """Write `depth`, in metres, as uint16. NaN and values that do not fit become 0."""
    values = np.rint(depth * np.float32(units_per_metre))
    values[~(values < 65_535)] = 0
    _write_image(transaction.stage_file("png"), Image.fromarray(values.astype(np.uint16)), "PNG", compress_level=1)


def _stage_array(transaction: OutputTransaction, kind: str, array: np.ndarray) -> None:
    """Write the .npy format through `file.write`. `np.save` would report a full disk without its error number."""
    array = np.ascontiguousarray(array)
    with transaction.stage_file(kind).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def _write_image(path: Path, image: Image.Image, image_format: str, **options: Any) -> None:
    """Encode in memory, because Pillow's own file writer does not detect a short write."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    path.write_bytes(buffer.getbuffer())
