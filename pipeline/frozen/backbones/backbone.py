"""The interface of a loaded backbone: from uint8 images to relative inverse depth and pooled features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import DepthcalError
from ...utils.model_id import ModelId
from .border import compute_geometry_features, find_border


@dataclass
class BackboneOutput:
    y: Tensor
    """Relative inverse depth (B, H, W) on the CPU. Bicubic resizing can make it slightly negative."""
    features: dict[str, Tensor]
    """The results of `pool_features` and `compute_geometry_features`, each float32 (B, D) on the CPU."""


class Backbone(ABC):
    """A frozen depth model with its preprocessing. `run` is thread-safe."""

    def __init__(self, model_id: ModelId, device: torch.device, precision: str) -> None:
        self.id, self.device, self.precision = model_id, device, precision

    @abstractmethod
    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) of the network's input for an image of this size."""

    @abstractmethod
    def build_exportable(self) -> nn.Module:
        """Return `run` as a float32 CPU module for `torch.onnx.export`. See `ExportableBackbone`."""

    @abstractmethod
    def _predict_maps(self, pixels: Tensor, margins: list[list[int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return Y (B, H, W) and pooled features on `device`, for uint8 CPU `pixels` (B, 3, H, W) and `margins`."""

    @torch.no_grad()
    def run(self, images: Sequence[np.ndarray], dtype: torch.dtype = torch.float32) -> BackboneOutput:
        """Compute Y at the image size, and the features.

        Args:
            images: uint8 RGB arrays (H, W, 3) of one shape.
            dtype: The dtype of Y. The conversion happens on `device`, so float16 halves the transfer from a GPU.
        """
        height, width = images[0].shape[:2]
        batch = torch.empty((len(images), height, width, 3), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.stack(images, out=batch.numpy())
        pixels = batch.permute(0, 3, 1, 2)
        keep_border = self.id.settings["keep_border"]
        margins = torch.zeros(len(images), 4, dtype=torch.int64) if keep_border else find_border(pixels)
        try:
            y, features = self._predict_maps(pixels, margins.tolist())
            y, *vectors = _copy_to_host([y.to(dtype), *features.values()])
        except torch.OutOfMemoryError as error:
            raise DepthcalError(
                f"{self.id.source} ran out of memory on {self.device}. Stop other programs that use it, or give "
                "--device another GPU or cpu."
            ) from error
        features = dict(zip(features, vectors, strict=True))
        return BackboneOutput(y, features | compute_geometry_features(margins, height, width))


def _copy_to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Return `tensors` on the CPU. Wait for these copies only, not for work that other threads enqueue later."""
    if tensors[0].is_cpu:
        return tensors
    pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(tensors[0].device))
    event.synchronize()
    return [tensor.clone() for tensor in pinned]  # callers may retain results, and pinned memory is scarce
