"""The paper's schedule on a GPU: `train_heads` on NYUv2-sized maps, from the cache to saved heads.

The cache lists 494 generated frames 96 times each. Every listed frame is read, decompressed and stored on the GPU
separately, but the files stay in the page cache, so disk speed is not measured.
"""

import math
import time
from collections.abc import Iterator

from depthcal.calibration.recipes import PAPER
from depthcal.train import TrainConfig, train_heads
from tests.generated import generate_cache

from ..hardware import compare_to_bandwidth
from ..inputs import BATCH_SIZE, FEATURE_WIDTHS, MAP_SIZE, TEXT_WIDTH, WEIGHT_COUNT
from ..measurement import Context, Measurement

MAX_SECONDS = 60
CROP_PIXELS = 426 * 560
"""NYUv2's training mask."""


def measure_topic(context: Context) -> Iterator[Measurement]:
    (distinct_count, repeat), epochs = context.select_size(((494, 96), PAPER.epochs), ((8, 3), 2))
    frame_count, cache = distinct_count * repeat, context.directory
    models = {"dataset": "nyu", "map_size": MAP_SIZE, "text_width": TEXT_WIDTH, "features": FEATURE_WIDTHS}
    generate_cache(cache, distinct_count, repeat=repeat, **models)
    generate_cache(cache, context.select_size(64, 4), split="val", **models)

    epoch_ends = []

    def record_progress(label: str, done: int, total: int) -> None:
        if label == "Train":
            epoch_ends.append(time.perf_counter())

    start = time.perf_counter()
    heads = train_heads(TrainConfig(cache, recipe="paper", epochs=epochs, device=context.device), record_progress)
    seconds = time.perf_counter() - start
    assert heads.training_sets[0].frames == frame_count and len(epoch_ends) == epochs
    assert context.smoke or heads.history[-1]["loss"] < 0.8 * heads.history[0]["loss"]
    epoch_seconds, steps = (epoch_ends[-1] - epoch_ends[0]) / (epochs - 1), math.ceil(frame_count / BATCH_SIZE)
    yield Measurement(
        f"the paper's schedule on full maps: {frame_count:,} frames, {epochs} epochs",
        seconds,
        passed=seconds <= MAX_SECONDS,
        note=f"at most {MAX_SECONDS} s; {epochs * epoch_seconds:.0f} s of steps, and the rest loading and compiling",
    )
    limit = compare_to_bandwidth(
        4 * BATCH_SIZE * CROP_PIXELS + 28 * WEIGHT_COUNT, epoch_seconds / steps, context.device
    )
    yield Measurement("one step of that schedule", epoch_seconds / steps, **limit)
