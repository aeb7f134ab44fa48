"""A step of the paper's recipe at batch 8 on 480 x 640 maps, against plain torch loops.

Through the command line, a step is the difference between a long and a one-epoch `train-heads` run, divided by the
difference in steps. It therefore includes sampling, validation and progress output, but not the start-up.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
import zarr
from torch import Tensor

from depthcal.calibration.recipes import DEFAULT, PAPER, RECIPES, Recipe
from depthcal.store import Cache, CachedSplit
from depthcal.train import Run, TrainingDataset, fit_heads, select_splits
from depthcal.train.fused_trainer import FusedTrainer
from depthcal.train.maps import StreamingPixelLoader
from tests.generated import generate_cache

from ..hardware import compare_to_bandwidth, compare_to_matmul
from ..inputs import BATCH_SIZE, FEATURE_WIDTHS, MAP_SIZE, TEXT_WIDTH, WEIGHT_COUNT
from ..measurement import Context, Measurement
from ..peers import PlainHeads, create_plain_step
from ..timing import Work, time_alternately, time_call, time_command, time_median

ABLATIONS = "image", "prior-only", "no-envelope", "paper", "no-oracle", "no-cal", "no-env"
"""The rows of Tables V and VII."""
STEP_BYTES = 28 * WEIGHT_COUNT
"""The forward pass reads each weight; the update reads and writes it and its two moments."""
PEER_STEPS = 20


def measure_topic(context: Context) -> Iterator[Measurement]:
    path = context.directory / "cache"
    frame_count, map_size, repeats = context.select_size((360, MAP_SIZE, 5), (24, (48, 64), 1))
    generate_cache(path, frame_count, map_size, text_width=TEXT_WIDTH, features=FEATURE_WIDTHS)
    dataset = TrainingDataset(select_splits(Cache(path)), [PAPER, DEFAULT], "cpu")
    frames, map_bytes = PlainFrames(dataset.splits[0]), 4 * BATCH_SIZE * dataset.splits[0].valid_pixels.mean()
    step_count = math.ceil(len(dataset.examples.training) / BATCH_SIZE)

    sketch_recipe = replace(PAPER, depth_loss="sketch")
    loops = [
        create_epoch(dataset, sketch_recipe),
        create_epoch(dataset, PAPER),
        create_epoch(dataset, PAPER, StreamingPixelLoader(dataset.maps, dataset.device)),
    ]
    peers = frames.create_zarr_step(context.directory), *map(frames.create_compiled_step, (False, True))
    times = time_alternately(*loops, *map(repeat_step, peers), repeats=repeats)
    sketch, resident, streamed = (seconds / step_count for seconds in times[:3])
    zarr_step, compiled_step, packed_step = (seconds / PEER_STEPS for seconds in times[3:])

    epochs = context.select_size(150, 3)
    command = "train-heads", "--cache", path, "--recipe", "paper", "--device", "cpu", "--epochs"
    _, start_up, total = (time_command(*command, count, cwd=context.directory) for count in (1, 1, 1 + epochs))
    seconds = (total - start_up) / (epochs * step_count)
    work, limit = "a step on full maps, through the command line", compare_to_bandwidth(STEP_BYTES + map_bytes, seconds)
    peer = "`torch.compile`, float32 maps in memory"
    yield Measurement(work, seconds, peer, compiled_step, 15, 25, note=f"start-up {start_up:.1f} s", **limit)
    yield Measurement("the same", seconds, "`torch.compile`, 16-bit maps indexed inside the graph", packed_step, 15, 25)
    peer = "Zarr reads, eager torch"
    limit = compare_to_bandwidth(STEP_BYTES + map_bytes, resident)
    yield Measurement("a step on full maps, in process", resident, peer, zarr_step, 20, 50, **limit)
    yield Measurement(
        "a step on sketches", sketch, peer, zarr_step, 50, 100, **compare_to_bandwidth(STEP_BYTES, sketch)
    )
    yield Measurement("a step on full maps streamed from the cache", streamed, peer, zarr_step, 2, 5)

    trainer = create_trainer(dataset, DEFAULT)
    seconds = time_median(lambda: run_epoch(trainer), repeats)
    flop_count = 4 * len(dataset.examples.training) * sum(x.numel() for x in trainer.network.parameters())
    work = f"a step of the default recipe: {DEFAULT.members} members at batch {DEFAULT.batch}"
    yield Measurement(work, seconds / trainer.steps_per_epoch, **compare_to_matmul(flop_count, seconds, "float32"))
    yield measure_ablations(Cache(path), dataset, context.select_size(5, 1))


def create_trainer(dataset: TrainingDataset, recipe: Recipe, pixel_loader: object = None) -> FusedTrainer:
    return FusedTrainer(
        dataset.examples, dataset.get_domains(recipe), [Run(recipe)], pixel_loader or dataset.get_pixel_loader(recipe)
    )


def run_epoch(trainer: FusedTrainer) -> None:
    trainer.epoch %= trainer.epochs
    trainer.run_epoch()


def create_epoch(dataset: TrainingDataset, recipe: Recipe, pixel_loader: object = None) -> Work:
    """Return a function that trains one epoch, including its validation."""
    trainer = create_trainer(dataset, recipe, pixel_loader)
    return lambda: run_epoch(trainer)


def repeat_step(step: Work) -> Work:
    return lambda: [step() for _ in range(PEER_STEPS)]


def measure_ablations(cache: Cache, dataset: TrainingDataset, epochs: int) -> Measurement:
    runs = {Run(replace(RECIPES[name], epochs=epochs), seed): name for name, seed in product(ABLATIONS, range(3))}
    list(fit_heads(cache, dataset, {Run(replace(PAPER, epochs=1)): "paper"}))  # loads what all runs share
    seconds = time_call(lambda: list(fit_heads(cache, dataset, runs)))
    peer_seconds = time_call(lambda: [list(fit_heads(cache, dataset, {run: name})) for run, name in runs.items()])
    work = f"Tables V and VII with three seeds, {epochs} epochs, trained together"
    return Measurement(work, seconds, f"our {len(runs)} runs in sequence", peer_seconds)


class PlainFrames:
    """A split as plain tensors in memory, from which the peers draw random batches."""

    def __init__(self, split: CachedSplit) -> None:
        self.features = torch.from_numpy(split.read_features("pyramid"))
        self.text = torch.from_numpy(split.read_embeddings()).float()
        self.oracle = torch.from_numpy(split.oracle).float().clamp(1e-6, 1)
        maps = [split.read_maps(i) for i in range(len(split))]
        self.y = np.stack([y.ravel() for y, _ in maps])
        self.depth = np.stack([depth.values.ravel() for _, depth in maps]).view(np.int16)

    def create_zarr_step(self, directory: Path) -> Work:
        """One LZ4 chunk per map is Zarr's fastest layout for random reads."""
        codec, arrays = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle"), []
        for name, data in ("y", self.y), ("depth", self.depth):
            arrays.append(zarr.create_array(directory / name, data=data, chunks=(1, data.shape[1]), compressors=codec))

        def read_maps(frames: Tensor) -> tuple[Tensor, Tensor]:
            y, depth = (torch.from_numpy(np.stack([array[i] for i in frames.tolist()])) for array in arrays)
            return y.float(), depth / 1000

        return self._create_step(read_maps, lambda function: function)

    def create_compiled_step(self, packed: bool) -> Work:
        """If `packed`, maps keep their 16-bit types and the compiler fuses the gather and conversion into the loss."""
        y, depth = torch.from_numpy(self.y), torch.from_numpy(self.depth)
        if packed:
            return self._create_step(lambda frames: (y[frames].float(), depth[frames] * 0.001), torch.compile)
        y, truth = y.float(), depth / 1000
        return self._create_step(torch.compiler.disable(lambda frames: (y[frames], truth[frames])), torch.compile)

    def _create_step(self, read_maps: Callable, compile_function: Callable) -> Work:
        heads = PlainHeads()

        def compute_loss(frames: Tensor, captions: Tensor) -> Tensor:
            maps = read_maps(frames)
            return heads(self.features[frames], self.text[captions], self.oracle[frames], *maps)

        take_step = create_plain_step(heads, compile_function(compute_loss))
        return lambda: take_step(*(torch.randint(len(x), (BATCH_SIZE,)) for x in (self.features, self.text)))
