"""Training and evaluation at the paper's 47,389 frames, on tiny maps with features of the real widths."""

from collections.abc import Iterator

from depthcal.evaluate import EvaluateConfig, evaluate_heads
from depthcal.train import TrainConfig, train_heads
from tests.generated import generate_cache

from ..inputs import FEATURE_WIDTHS, PAPER_FRAME_COUNT, TEXT_WIDTH
from ..measurement import Context, Measurement
from ..timing import measure_in_new_process

MAX_TRAINING_MB = 4000


def measure_topic(context: Context) -> Iterator[Measurement]:
    frame_count, epochs = context.select_size((PAPER_FRAME_COUNT, None), (24, 1))
    cache = context.directory / "training"
    generate_cache(cache, frame_count, (32, 32), captions=15, text_width=TEXT_WIDTH, features=FEATURE_WIDTHS)
    for recipe in "paper", "default":
        config = TrainConfig(cache, recipe=recipe, depth_loss="sketch", epochs=epochs, device="cpu")
        seconds, peak_mb = measure_in_new_process(train_heads, config)
        work = f"`train-heads --recipe {recipe}` on sketches, {frame_count:,} frames with 15 captions"
        yield Measurement(work, seconds, passed=peak_mb < MAX_TRAINING_MB, peak_mb=peak_mb, note="at most 4 GB")

    generate_cache(cache := context.directory / "evaluation", 100, (6, 8))
    train_heads(TrainConfig(cache, epochs=1, device="cpu"))
    for repeat in 1, 10:
        generate_cache(cache, frame_count, (6, 8), captions=1, split="test", repeat=repeat)
        seconds, peak_mb = measure_in_new_process(evaluate_heads, EvaluateConfig(cache, device="cpu"))
        count = frame_count * repeat
        yield Measurement(f"`evaluate`, one of {count:,} frames", seconds / count, peak_mb=peak_mb)
