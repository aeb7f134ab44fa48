"""Train the starter backbone's decoder: Depth Anything's neck and head over the frozen DINOv2-small."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Model

from .batches import DecoderData
from .decoder_loss import compute_aligned_error, compute_decoder_loss

PATCH_SIZE, SHORT_SIDE = 14, 266
WARM_UP_STEPS, TOKEN_DROPOUT, REPLAY_BATCHES = 60, 0.1, 200


class Schedule(NamedTuple):
    batch_size: int
    learning_rate: float
    rendered_count: int
    steps_per_batch: int
    """Steps per newly encoded batch. The others replay a recent batch, which saves the encoder's time."""
    fine_layer_interval: int
    """The full-resolution layers, whose weight gradients dominate on a CPU, are updated once in this many steps."""


SCHEDULES = {"cpu": Schedule(3, 4e-4, 500, 2, 3), "cuda": Schedule(48, 1e-3, 2500, 1, 1)}


class Tokens(NamedTuple):
    """The encoder's four tapped layers, and the size of their patch grid."""

    taps: Sequence[Tensor]
    rows: int
    columns: int


class StarterNetwork(nn.Module):
    """RGB (B, 3, h, w) in 0..1 to relative inverse depth (B, h, w), before the final ReLU."""

    def __init__(self, encoder_source: str, decoder_path: Path) -> None:
        super().__init__()
        config = DepthAnythingConfig()
        config.backbone_config.out_indices = [3, 6, 9, 12]
        model = DepthAnythingForDepthEstimation(config)
        model.backbone.load_state_dict(Dinov2Model.from_pretrained(encoder_source).state_dict())
        model.head.activation2 = nn.Identity()
        self.encoder = model.backbone.requires_grad_(False)
        self.decoder = nn.ModuleDict({"neck": model.neck, "head": model.head})
        self.decoder.load_state_dict(load_file(decoder_path))
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tokens:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            taps = self.encoder((images - self.mean) / self.std).feature_maps
        return Tokens(taps, images.shape[2] // PATCH_SIZE, images.shape[3] // PATCH_SIZE)

    def decode_tokens(self, tokens: Tokens) -> Tensor:
        taps, rows, columns = tokens
        with torch.autocast(taps[0].device.type, torch.bfloat16, enabled=taps[0].is_cuda):
            taps = [F.dropout(tap, TOKEN_DROPOUT, self.training) for tap in taps]
            return self.decoder["head"](self.decoder["neck"](taps, rows, columns), rows, columns).float()


def encode_validation_frames(network: StarterNetwork, data: DecoderData) -> list[tuple[str, Tokens, Tensor]]:
    """Return the source, the tokens and the depth (1, H, W) of each validation frame."""
    frames = []
    for source, pixels, depth in data.validation_frames:
        size = [round(side * SHORT_SIDE / min(depth.shape) / PATCH_SIZE) * PATCH_SIZE for side in depth.shape]
        images = F.interpolate(pixels[None] / 255, size, mode="bicubic", antialias=True)
        frames.append((source, network.encode_images(images), depth[None]))
    return frames


@torch.no_grad()
def validate_decoder(network: StarterNetwork, frames: Sequence[tuple[str, Tokens, Tensor]]) -> dict[str, float]:
    """Return each source's mean relative error of inverse depth, after a per-image fit of scale and shift."""
    network.eval()
    errors = defaultdict(list)
    for source, tokens, depth in frames:
        y = F.interpolate(network.decode_tokens(tokens).relu()[None], depth.shape[1:], mode="bicubic")[0]
        mask = (depth > 0) & depth.isfinite()
        target = depth.reciprocal().where(mask, 0)
        errors[source].append(float(compute_aligned_error(y / y[mask].mean(), target / target[mask].mean(), mask)))
    network.train()
    return {source: round(float(np.mean(values)), 4) for source, values in errors.items()}


def train_decoder(data_directory: Path, network: StarterNetwork, output_path: Path, duration_seconds: float) -> None:
    """Train `network.decoder` on a cosine schedule over `duration_seconds`, and save it as float16."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    schedule, rng = SCHEDULES[device.type], np.random.default_rng(0)
    data = DecoderData(data_directory, schedule.rendered_count, device)
    torch.manual_seed(0)
    decoder = network.to(device).decoder
    fine_layers = nn.ModuleList([decoder["head"], decoder["neck"].fusion_stage.layers[-1], decoder["neck"].convs[0]])
    optimizer = torch.optim.AdamW(decoder.parameters(), weight_decay=0.1, fused=True)
    validation_frames = encode_validation_frames(network, data)
    print("Validation error before training:", validate_decoder(network, validation_frames))

    def encode_batch() -> tuple[Tokens, Tensor, Tensor]:
        images, depth, gradient_weight = data.sample_batch(schedule.batch_size)
        return network.encode_images(images), depth, gradient_weight

    start_time, step, report_count = time.monotonic(), 0, 1
    replay = deque(maxlen=REPLAY_BATCHES if schedule.steps_per_batch > 1 else 1)
    with ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(encode_batch)
        while (fraction := (time.monotonic() - start_time) / duration_seconds) < 1:
            if is_new_batch := step % schedule.steps_per_batch == 0:
                replay.append(next_batch.result())
                next_batch = pool.submit(encode_batch)
            tokens, depth, gradient_weight = replay[-1 if is_new_batch else rng.integers(len(replay))]
            fine_layers.requires_grad_(step % schedule.fine_layer_interval == 0)
            step += 1
            decay = min(step / WARM_UP_STEPS, math.cos(fraction * math.pi / 2) ** 2)
            optimizer.param_groups[0]["lr"] = schedule.learning_rate * decay
            optimizer.zero_grad()
            compute_decoder_loss(network.decode_tokens(tokens), depth, gradient_weight).backward()
            nn.utils.clip_grad_norm_(decoder.parameters(), 1.0)
            optimizer.step()
            if fraction > report_count / 3:
                report_count += 1
                print(f"Validation error after {step} steps:", validate_decoder(network, validation_frames))
    print(f"Validation error after {step} steps:", validate_decoder(network, validation_frames))
    save_file({name: x.half().contiguous().cpu() for name, x in decoder.state_dict().items()}, output_path)
