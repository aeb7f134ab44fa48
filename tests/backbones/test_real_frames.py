"""The starter backbone on real frames."""

import numpy as np
import pytest

from depthcal.data import find_splits, load_depth, load_image
from depthcal.frozen.backbones import load_backbone


def compute_abs_rel(ys, depths, fits):
    scores = []
    for y, depth, (alpha, beta) in zip(ys, depths, fits, strict=True):
        scores.append(np.mean(np.abs(1 / np.maximum(alpha * y + beta, 1 / 80) - depth) / depth))
    return np.mean(scores)


@pytest.mark.integration
@pytest.mark.parametrize(("dataset", "name", "depth_scale"), [("nyu", "val", None), ("streets", "train", 256)])
def test_default_precision_changes_abs_rel_by_less_than_0_001(samples, dataset, name, depth_scale):
    [split] = find_splits(dataset, samples / dataset, split=name, depth_scale=depth_scale)
    frames = split.frames[::16]
    depths = [depth.values / depth.per_metre for depth in (load_depth(split, frame) for frame in frames)]
    exact, reduced = (
        [backbone.run([load_image(split, f)]).y[0].numpy()[depth > 0] for f, depth in zip(frames, depths, strict=True)]
        for backbone in (load_backbone("starter", precision=precision) for precision in ("float32", "auto"))
    )
    depths = [depth[depth > 0] for depth in depths]
    fits = [np.polyfit(y, 1 / depth, 1, w=depth) for y, depth in zip(exact, depths, strict=True)]
    assert compute_abs_rel(exact, depths, fits) < 0.2
    assert compute_abs_rel(reduced, depths, fits) == pytest.approx(compute_abs_rel(exact, depths, fits), abs=0.001)
