"""`evaluate` with six methods, against NumPy on .npy files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from depthcal.calibration.recipes import PAPER, RECIPES
from depthcal.data.protocols import get_protocol
from depthcal.evaluate import score_split
from depthcal.store import Cache
from depthcal.train import Run, TrainingDataset, fit_heads, select_splits
from depthcal.utils.concurrency import map_in_threads
from tests.generated import generate_cache

from ..hardware import compare_to_bandwidth
from ..inputs import FEATURE_WIDTHS, MAP_PIXELS, MAP_SIZE, TEXT_WIDTH
from ..measurement import Context, Measurement
from ..timing import time_alternately


def measure_topic(context: Context) -> Iterator[Measurement]:
    directory, (frame_count, repeats) = context.directory, context.select_size((192, 5), (4, 1))
    models = {"dataset": "nyu", "map_size": MAP_SIZE, "text_width": TEXT_WIDTH, "features": FEATURE_WIDTHS}
    generate_cache(directory / "cache", 16, **models)
    entry, cache = generate_cache(directory / "cache", frame_count, split="test", **models), Cache(directory / "cache")
    runs = {Run(replace(RECIPES[name], depth_loss="sketch", epochs=2)): name for name in ("paper", "image", "rsa")}
    dataset = TrainingDataset(select_splits(cache), [PAPER], "cpu")
    heads = {fitted.recipe_name: fitted for fitted in fit_heads(cache, dataset, runs)}
    split, protocol = cache.open(entry), get_protocol("nyu")
    for i in range(frame_count):
        y, depth = split.read_maps(i)
        np.save(directory / f"y{i}.npy", y.astype(np.float32))
        np.save(directory / f"depth{i}.npy", (depth.values / depth.per_metre).astype(np.float32))

    result = score_split(heads, split, protocol, device="cpu")
    calibrations = np.float32(
        [[result.get_column(m, name) for m in (*heads, "global")] for name in ("alpha", "beta")]
    ).T
    actual = [list(scores.values())[:7] for scores in result.methods.values()]
    np.testing.assert_allclose(actual, score_with_numpy(directory, calibrations), atol=5e-4)
    times = time_alternately(
        lambda: score_split(heads, cache.open(entry), protocol, device="cpu"),
        lambda: score_with_numpy(directory, calibrations),
        repeats=repeats,
    )
    seconds, peer_seconds = (total / frame_count for total in times)
    limit = compare_to_bandwidth(4 * MAP_PIXELS, seconds)
    yield Measurement("`evaluate`, six methods, one image", seconds, "NumPy in threads", peer_seconds, 5, 10, **limit)


def score_with_numpy(directory: Path, calibrations: np.ndarray) -> np.ndarray:
    """Return (6, 7) metrics under NYUv2's protocol. `calibrations` is (frames, 4, 2); two more methods are fitted."""

    def score_frame(i: int) -> list[list[float]]:
        y, truth = (np.load(directory / f"{name}{i}.npy")[45:471, 41:601] for name in ("y", "depth"))
        valid = (truth > 0.001) & (truth < 10)
        y, truth = y[valid], truth[valid]
        median = np.median(1 / np.maximum(y, 1e-6)) / np.median(truth)
        slope = np.mean((y - y.mean()) / truth) / y.var()
        table = []
        for alpha, beta in [*calibrations[i], (median, 0), (slope, np.mean(1 / truth) - slope * y.mean())]:
            depth = np.clip(1 / np.maximum(alpha * y + beta, 1e-6), 0.001, 10)
            error, logs, ratio = depth - truth, np.log(depth / truth), np.maximum(depth / truth, truth / depth)
            errors = np.mean(abs(error) / truth), np.mean(error**2) ** 0.5, np.mean(logs**2) ** 0.5
            table.append([*errors, np.mean(abs(logs)) / np.log(10), *(np.mean(ratio < 1.25**k) for k in (1, 2, 3))])
        return table

    return np.mean(list(map_in_threads(score_frame, range(len(calibrations)))), 0)
