"""The table of docs/measuring.md: alignment, known distances and lengths on real frames."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import depthcal
from depthcal.predict import Prediction, align_relative_depth, fit_known_distances

from .samples import Sample, iterate_samples, predict_sample, score_depth
from .study import Study, average_by_group, print_table

POINT_COUNT, OUTLIER_COUNT = 50, 10
PAIR_COUNT = 100
PAIR_SEPARATION, REFERENCE_SEPARATION = (0.05, 1.0), (0.3, 1.0)
"""Of measured pairs and of the known length, in short sides of the image. Drawn log-uniformly."""


def draw_points(sample: Sample, outlier_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (POINT_COUNT, 3) known distances. Outliers are 1.5 to 5 times too near or too far."""
    rows, columns = rng.choice(np.argwhere(sample.depth > 0), POINT_COUNT).T
    depth = sample.depth[rows, columns].astype(np.float64)
    depth[:outlier_count] *= rng.uniform(1.5, 5, outlier_count) ** rng.choice([-1, 1], outlier_count)
    return np.stack([columns, rows, depth], axis=1)


def draw_lengths(
    sample: Sample, is_usable: np.ndarray, count: int, separation: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Return up to (count, 5) true lengths between random pixels, whether or not they lie on one surface."""
    assert sample.camera
    candidate_count, shape = 20_000, np.array(is_usable.shape)
    starts = rng.choice(np.argwhere(is_usable), candidate_count)
    radii = shape.min() * np.exp(rng.uniform(*np.log(separation), candidate_count))
    angles = rng.uniform(0, 2 * math.pi, candidate_count)
    ends = starts + np.rint(radii * [np.sin(angles), np.cos(angles)]).T.astype(int)
    is_kept = ((ends >= 0) & (ends < shape)).all(axis=1)
    is_kept[is_kept] = is_usable[*ends[is_kept].T]
    starts, ends = starts[is_kept][:count], ends[is_kept][:count]
    first, second = (sample.camera.unproject_pixels(at[:, 1], at[:, 0], sample.depth[*at.T]) for at in (starts, ends))
    return np.column_stack([starts[:, ::-1], ends[:, ::-1], np.linalg.norm(first - second, axis=0)])


def score_lengths(prediction: Prediction, lengths: np.ndarray) -> dict[str, float]:
    """Score the pairs that `prediction` does not refuse."""
    rows, columns = lengths[:, [1, 3]].astype(int), lengths[:, [0, 2]].astype(int)
    lengths = lengths[~prediction.out_of_range[rows, columns].any(axis=1)]
    if not len(lengths):
        return {}
    metres, lower, upper = np.array([prediction.measure_length(row[:2], row[2:4]) for row in lengths]).T
    truth = lengths[:, 4]
    return {
        "median length error": np.median(np.abs(metres / truth - 1)),
        "length coverage": np.mean((lower <= truth) & (truth <= upper)),
        "upper / lower": np.median(upper / lower),
    }


def score_sample(predictor: depthcal.Predictor, sample: Sample, seed: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each input's name and scores. A refused input is counted, and scored as the prediction without it."""
    rng, camera = np.random.default_rng(seed), sample.camera
    prediction = predict_sample(predictor, sample)
    perfect_map = 1 / np.where(sample.depth > 0, sample.depth, np.nan)
    corrections = {
        "none": lambda: prediction,
        "perfect relative map": lambda: align_relative_depth(prediction, perfect_map),
        f"{POINT_COUNT} points": lambda: fit_known_distances(prediction, draw_points(sample, 0, rng)),
        f"{POINT_COUNT} points, {OUTLIER_COUNT} of them outliers": lambda: fit_known_distances(
            prediction, draw_points(sample, OUTLIER_COUNT, rng)
        ),
    }
    lengths = np.empty((0, 5))
    is_usable = (sample.depth > 0) & ~prediction.out_of_range
    if camera and is_usable.any():
        lengths = draw_lengths(sample, is_usable, PAIR_COUNT, PAIR_SEPARATION, rng)
        reference = draw_lengths(sample, is_usable, 1, REFERENCE_SEPARATION, rng)
        corrections["one known length"] = lambda: fit_known_distances(prediction, lengths=reference)
        corrections["none, and no focal length"] = lambda: predict_sample(predictor, sample, has_focal=False)
    for name, correct in corrections.items():
        try:
            corrected, is_refused = correct(), False
        except depthcal.DepthcalError:
            corrected, is_refused = prediction, True
        yield name, score_depth(corrected, sample) | score_lengths(corrected, lengths) | {"refused": is_refused}


COLUMN_FORMATS = {
    "AbsRel": ".3f",
    "depth coverage": ".0%",
    "median length error": ".0%",
    "length coverage": ".0%",
    "upper / lower": ".1f",
    "refused": ".0%",
}


def print_measuring_table(study: Study) -> None:
    """Scores of depth and of lengths, with each kind of extra input."""
    logging.getLogger("depthcal").setLevel(logging.ERROR)
    predictor, rows = depthcal.load(study.heads), []
    for dataset in "nyu", "streets", "cameras":
        scores = defaultdict(lambda: defaultdict(list))  # (value, group) pairs, by input and column
        for frame_count, sample in enumerate(iterate_samples(study, dataset, "test"), 1):
            for name, values in score_sample(predictor, sample, seed=frame_count):
                for column, value in values.items():
                    scores[name][column].append((value, sample.group))
        for name, columns in scores.items():
            means = {column: average_by_group(*zip(*pairs, strict=True)) for column, pairs in columns.items()}
            cells = [format(means[column], spec) if column in means else "" for column, spec in COLUMN_FORMATS.items()]
            rows.append([f"{dataset}, {frame_count} frames", name, *cells])
    print_table(["data", "extra input", *COLUMN_FORMATS], rows)
