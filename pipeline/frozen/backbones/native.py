"""Backbones whose networks are implemented in this package, with their own preprocessing."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.model_id import ModelId
from .backbone import Backbone
from .checkpoint import Checkpoint
from .cuda_graphs import CudaGraphCache, ModelOutput
from .network import DepthNetwork
from .pooling import pool_features
from .preprocessing import compute_input_size
from .resizing import crop_margins, resize_input, resize_output
from .runtime import Runtime, select_runtime

MAX_DEVICE_DOWNSCALE = 4
"""Images that shrink by a larger factor are resized on the CPU, which saves the transfer and GPU memory."""


class NativeBackbone(Backbone):
    def __init__(
        self,
        model_id: ModelId,
        family: type[DepthNetwork],
        checkpoint: Checkpoint,
        *,
        normalization: dict[str, Any],
        precision: str,
        device: torch.device,
    ) -> None:
        runtime = select_runtime(precision, device)
        super().__init__(model_id, device, runtime.precision)
        self._family, self._checkpoint, self._normalization = family, checkpoint, normalization
        model = self._build_model(runtime).to(device)
        self._model: Callable[[Tensor], ModelOutput] = CudaGraphCache(model, device) if device.type == "cuda" else model

    def _build_model(self, runtime: Runtime) -> nn.Module:
        return PooledNetwork(self._family.load(self._checkpoint, runtime), **self._normalization).eval()

    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        return compute_input_size(height, width, self.id.settings["size"], self._family.multiple)

    def build_exportable(self) -> nn.Module:
        from .exportable import ExportableBackbone

        return ExportableBackbone(self._build_model(Runtime()), self._family.multiple, **self.id.settings).eval()

    def _predict_maps(self, pixels: Tensor, margins: list[list[int]]) -> ModelOutput:
        height, width = pixels.shape[2:]
        input_size = self.get_input_size(height, width)
        if max(height / input_size[0], width / input_size[1]) <= MAX_DEVICE_DOWNSCALE:
            pixels = pixels.to(self.device, non_blocking=True)
        # Consecutive images with equal margins are resized in one call.
        runs = [(margin, len(list(group))) for margin, group in groupby(margins)]
        run_lengths = [length for _, length in runs]
        inputs = _concatenate_tensors(
            [
                resize_input(crop_margins(images, margin), input_size)
                for images, (margin, _) in zip(pixels.split(run_lengths), runs, strict=True)
            ]
        ).to(self.device, non_blocking=True)
        # Batching gains nothing on a CPU, and without it a result does not depend on the other images.
        outputs = [self._model(batch) for batch in inputs.split(1 if inputs.is_cpu else len(inputs))]
        y = _concatenate_tensors([y for y, _ in outputs])
        maps = [
            resize_output(part, margin, (height, width))
            for part, (margin, _) in zip(y.split(run_lengths), runs, strict=True)
        ]
        features = {name: _concatenate_tensors([vectors[name] for _, vectors in outputs]) for name in outputs[0][1]}
        return _concatenate_tensors(maps), features


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` without a copy of a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class PooledNetwork(nn.Module):
    """Maps resized RGB (B, 3, h, w) in 0..255 to Y (B, h, w) and the pooled features."""

    def __init__(self, network: DepthNetwork, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.mean, self.std = (nn.Buffer(255 * torch.tensor(values).view(-1, 1, 1)) for values in (mean, std))

    def forward(self, pixels: Tensor) -> ModelOutput:
        activations = self.network((pixels - self.mean) / self.std)
        return activations.y, pool_features(activations)
