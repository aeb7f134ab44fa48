"""Real frames with their ground truth, for the tables that run a `Predictor`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import depthcal
from depthcal.data import find_splits, load_depth, load_image
from depthcal.predict import Intrinsics, Prediction
from tools.starter.extraction import STREETS_OPTIONS

from .study import PLACEHOLDER_CAPTION, Study


@dataclass(frozen=True)
class Sample:
    """One frame with its ground truth."""

    group: str
    pixels: np.ndarray
    depth: np.ndarray
    """(H, W) metres, 0 where the pixel is not scored."""
    max_depth: float
    camera: Intrinsics | None


def iterate_samples(study: Study, dataset: str, split_name: str) -> Iterator[Sample]:
    """Yield the frames that have ground truth under `Study.get_protocol`. Only those of `cameras` have a group."""
    depth_scale = STREETS_OPTIONS["depth_scale"] if dataset == "streets" else None
    (split,) = find_splits(dataset, root=study.data_directory / dataset, split=split_name, depth_scale=depth_scale)
    for frame in split.frames:
        pixels, stored, camera = load_image(split, frame), load_depth(split, frame), None
        depth, protocol = (
            (stored.values / stored.per_metre).astype(np.float32),
            study.get_protocol(dataset, frame.group),
        )
        if frame.camera:  # a data set may state only the focal length
            stated_centre = np.array([frame.camera.cx, frame.camera.cy], dtype=float)
            centre = np.where(np.isnan(stated_centre), (np.array(depth.shape[::-1]) - 1) / 2, stated_centre)
            camera = Intrinsics(frame.camera.fx, frame.camera.fy, *centre.tolist(), "given")
        box, masked_depth = protocol.get_box(*depth.shape).slices, np.zeros_like(depth)
        masked_depth[box] = np.where((depth > protocol.min_depth) & (depth < protocol.max_depth), depth, 0)[box]
        if masked_depth.any():
            yield Sample(frame.group if dataset == "cameras" else "", pixels, masked_depth, protocol.max_depth, camera)


def predict_sample(predictor: depthcal.Predictor, sample: Sample, has_focal: bool = True) -> Prediction:
    camera = sample.camera if has_focal else None
    caption = PLACEHOLDER_CAPTION if predictor.heads.needs_caption else None
    return predictor(sample.pixels, caption, focal=camera and (camera.fx, camera.fy, camera.cx, camera.cy))


def score_depth(prediction: Prediction, sample: Sample) -> dict[str, float]:
    is_scored = sample.depth > 0
    truth, depth = sample.depth[is_scored], prediction.depth[is_scored].clip(max=sample.max_depth)
    near, far = (bound[is_scored] for bound in prediction.bounds())
    return {"AbsRel": np.mean(np.abs(depth / truth - 1)), "depth coverage": np.mean((near <= truth) & (truth <= far))}
