"""Adapt heads to a few frames of each test source, and score them on its other frames."""

import json
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import depthcal
from depthcal.calibration.model import Calibrator
from depthcal.data import find_splits
from depthcal.evaluate import score_split
from depthcal.store import CachedSplit
from tools.starter.extraction import extract_split

from .study import PLACEHOLDER_CAPTION, Study, print_table, summarize_scores

FRAME_COUNTS, MIN_TEST_FRAMES, DRAW_COUNT = (3, 10, 30), 1, 2


def iterate_draws(split: CachedSplit) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each source that has enough frames, with seeded draws of its training and its test indices."""
    groups = np.array(split.groups if split.entry.dataset == "cameras" else [split.entry.dataset] * len(split))
    for source in np.unique(groups):
        for draw in range(DRAW_COUNT):
            order = np.random.default_rng(draw).permutation(np.flatnonzero(groups == source))
            for count in FRAME_COUNTS:
                if len(order) >= count + MIN_TEST_FRAMES:
                    yield source, order[:count], order[count:]


def train_on_frames(study: Study, split: CachedSplit, indices: np.ndarray) -> dict[str, Calibrator]:
    """Extract some frames of a test split as a training split, and return adapted and newly trained heads."""
    dataset, work_directory = split.entry.dataset, study.work_directory / "adaptation"
    root, manifest = study.data_directory / dataset, work_directory / "frames.jsonl"
    (source,) = find_splits(dataset, root=root, split="test")
    frames = {frame.image: frame for frame in source.frames}
    records = [
        {"image": frame.image, "depth": frame.depth, "split": "train", "fx": frame.camera.fx, "fy": frame.camera.fy}
        | ({"depth_scale": frame.depth_scale or source.depth_scale} if dataset == "cameras" else {})
        for frame in (frames[split.images[i]] for i in indices)
    ]
    work_directory.mkdir(exist_ok=True)
    manifest.write_text("".join(json.dumps(record) + "\n" for record in records))
    extract_split(work_directory, dataset, root, "train", split_file=manifest, caption=PLACEHOLDER_CAPTION, views=0)
    options = {"cache": work_directory / "cache", "datasets": [dataset], "out": work_directory / "heads"}
    return {
        "adapted": depthcal.train_heads(depthcal.TrainConfig(**options, init=study.heads)).model,
        "new": depthcal.train_heads(depthcal.TrainConfig(**options)).model,
    }


def print_adaptation_table(study: Study) -> None:
    """AbsRel of the initial, adapted and newly trained heads, with the intervals of the last two."""
    scores, sources = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for dataset in "cameras", "sunrgbd":
        split = study.open_test_set(dataset)
        score_model, oracle = study.create_scorer(split), np.zeros((len(split), 3))
        for protocol in {study.get_protocol(dataset, group) for group in split.groups}:
            result = score_split({"heads": study.heads}, split, protocol)
            for frame, abs_rel in zip(result.frames, result.get_column("oracle", "abs_rel"), strict=True):
                if study.get_protocol(dataset, split.groups[frame]) == protocol:
                    oracle[frame, 0] = abs_rel
        for source, training, test in iterate_draws(split):
            models = {"initial": study.heads.model} | train_on_frames(study, split, training)
            sources[len(training)].append(source)
            for name, frame_scores in (
                {name: score_model(x) for name, x in models.items()} | {"oracle": oracle}
            ).items():
                scores[len(training)][name].append(frame_scores[test].mean(0))
    rows = []
    for count, by_method in sorted(scores.items()):
        means = {name: summarize_scores(np.array(values), sources[count]) for name, values in by_method.items()}
        initial, oracle_score = (f"{means[name].abs_rel:.3f}" for name in ("initial", "oracle"))
        cells = [*means["adapted"].format_cells(), *means["new"].format_cells()]
        rows.append([count, len(set(sources[count])), initial, *cells, oracle_score])
    print_table(
        ["frames", "sources", "initial", "adapted", "coverage", "width", "new", "coverage", "width", "oracle"], rows
    )
