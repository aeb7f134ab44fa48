"""The research path: `load_dataset` in a `DataLoader`, and the plain trainer with a custom head on the fused loss."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from depthcal.calibration.losses import compute_depth_loss
from depthcal.train import CacheDataset, load_dataset, train_module
from tests.generated import generate_cache

from ..inputs import FEATURE_WIDTHS, MAP_SIZE, TEXT_WIDTH
from ..measurement import Context, Measurement
from ..peers import build_mlp, create_plain_step
from ..timing import Work, time_alternately, time_call

BATCH_SIZE = 32
PIXEL_LABELS = {"sketch": "sketches", "exact": "full maps"}


class CustomHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = build_mlp(FEATURE_WIDTHS["pyramid"], 128, 2)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        theta = self.mlp(features)
        return softplus(theta[:, 0]), theta[:, 1].sigmoid()


def measure_topic(context: Context) -> Iterator[Measurement]:
    path, repeats = context.directory, context.select_size(5, 1)
    create_cache = partial(generate_cache, path, text_width=TEXT_WIDTH, features=FEATURE_WIDTHS)
    create_cache(context.select_size(128, 32), context.select_size(MAP_SIZE, (8, 8)), dataset="small")
    create_cache(context.select_size(500, 32), (32, 32), dataset="large", repeat=context.select_size(20, 1))
    for name, pixels in ("small", "sketch"), ("large", "sketch"), ("small", "exact"):
        yield from measure_loading(path, name, pixels)
    for pixels in "exact", "sketch":
        yield measure_training(load_dataset("small", cache=path, features=["pyramid"], pixels=pixels), pixels, repeats)


def measure_loading(cache: Path, name: str, pixels: str) -> Iterator[Measurement]:
    datasets = []
    load_seconds = time_call(lambda: datasets.append(load_dataset(name, cache=cache, pixels=pixels)), min_seconds=0)
    loaders = [
        DataLoader(datasets[0], BATCH_SIZE, shuffle=True, num_workers=n, persistent_workers=n > 0) for n in (0, 2)
    ]
    count = len(datasets[0])
    seconds, worker_seconds = time_alternately(*map(create_pass, loaders), repeats=1)
    yield Measurement(
        f"`DataLoader`, one of {count:,} frames, {PIXEL_LABELS[pixels]}",
        seconds / count,
        "two workers",
        worker_seconds / count,
        note=f"`load_dataset` takes {load_seconds:.2f} s",
    )


def create_pass(loader: DataLoader) -> Work:
    return lambda: sum(1 for _ in loader)


def measure_training(dataset: CacheDataset, pixels: str, repeats: int) -> Measurement:
    """The peer keeps the padded pixels in memory, and indexes them inside one compiled graph."""
    loader, head = dataset.create_loader(BATCH_SIZE), CustomHead()
    optimizer = torch.optim.AdamW(head.parameters(), 3e-5, fused=True)

    def compute_fused_loss(module: CustomHead, batch: dict) -> Tensor:
        return compute_depth_loss(*module(batch["features"]["pyramid"]), batch)

    all_frames, peer_head = next(iter(DataLoader(dataset, len(dataset)))), CustomHead()
    features, y, truth, weight = all_frames["features"]["pyramid"], *map(all_frames.get, ("y", "depth", "weight"))

    @torch.compile(dynamic=False)
    def compute_plain_loss(frames: Tensor) -> Tensor:
        alpha, beta = peer_head(features[frames])
        depth, target = 1 / (alpha[:, None] * y[frames] + beta[:, None]).clamp(min=1e-6), truth[frames]
        pixel_weight = weight[frames] if pixels == "sketch" else (target > 0).float()
        return (((depth - target).abs() * pixel_weight).sum(1) / pixel_weight.sum(1)).mean()

    take_step, epochs = create_plain_step(peer_head, compute_plain_loss), 20 if pixels == "sketch" else 3

    def train_peer() -> None:
        for _ in range(epochs):
            for frames in torch.randperm(len(dataset)).split(BATCH_SIZE):
                take_step(frames)

    times = time_alternately(
        lambda: train_module(head, loader, compute_fused_loss, optimizer, epochs), train_peer, repeats=repeats
    )
    seconds, peer_seconds = (total / epochs / len(loader) for total in times)
    work = f"`train_module`, a step of a custom MLP at batch {BATCH_SIZE}, {PIXEL_LABELS[pixels]}"
    return Measurement(work, seconds, "the same loop under `torch.compile`", peer_seconds, required=2)
