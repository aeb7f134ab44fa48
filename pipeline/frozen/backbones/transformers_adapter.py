"""Any model of `AutoModelForDepthEstimation` as a backbone, with its own image processor."""

import re
import threading
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForDepthEstimation
from transformers.modeling_outputs import DepthEstimatorOutput

from ...errors import DepthcalError
from ...utils.device import select_precision
from ...utils.model_id import ModelId
from ..loading import load_pretrained_model, suppress_model_output, wrap_load_errors
from .backbone import Backbone
from .checkpoint import Checkpoint
from .conventions import Architecture, get_architecture, is_depth_output
from .network import Activations, Decoder
from .pooling import pool_features
from .preprocessing import MAX_ASPECT, compute_input_size
from .resizing import crop_margins, resize_input, resize_output

MLP_OUTPUT_LAYER = r".*\.(mlp\.(fc2|dense2|down_proj|weights_out)|\d+\.output\.dense)"
"""The names that transformers' encoders give to the second linear layer of an MLP."""
MIN_SIDE = 64
"""Smaller images are upscaled, because some processors round a side down to zero."""
MAX_UNSCALED_SIDE = 518
"""The limit of the short side for processors that keep the image's resolution."""
MIN_DEPTH_FRACTION = 0.01
"""Depth is clamped to this fraction of its mean before inversion, because a ReLU output can be zero."""


class TransformersBackbone(Backbone):
    def __init__(self, model_id: ModelId, checkpoint: Checkpoint, *, precision: str, device: torch.device) -> None:
        if precision == "int16":
            raise DepthcalError(f"Precision int16 is not available for {checkpoint.source}. Use auto or float32.")
        # 16-bit types are opt-in: these models' output layers would round Y to 8 or 11 significant bits.
        super().__init__(model_id, device, "float32" if precision == "auto" else select_precision(precision, device))
        self._outputs_depth = is_depth_output(checkpoint.source, checkpoint.config)
        weight_file: Path = next(iter(checkpoint.files))
        with (
            wrap_load_errors(checkpoint.source, "a depth model of transformers"),
            suppress_model_output(),
        ):
            self._processor = AutoImageProcessor.from_pretrained(weight_file.parent, trust_remote_code=False)
            self._model = load_pretrained_model(
                AutoModelForDepthEstimation,
                weight_file.parent,
                torch.float32,
                device,
                optional_weights=Decoder.unused_weights,
                use_safetensors=weight_file.suffix == ".safetensors",
            )
        if self._model.config.model_type == "depth_pro":
            self._model.use_fov_model = False  # the field of view only scales the output
        self._recorder = ActivationRecorder(self._model, get_architecture(checkpoint.source, checkpoint.config))

    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        image = self._limit_size(torch.zeros(1, 3, height, width, dtype=torch.uint8))
        rows, columns = self._preprocess_image(image).shape[2:]
        return rows, columns

    def build_exportable(self) -> nn.Module:
        raise DepthcalError(
            f"{self.id.source} cannot be exported, because its image processor cannot be traced. "
            "Export heads that use the starter backbone, a relative Depth Anything or DPT-Hybrid."
        )

    def _predict_maps(self, pixels: Tensor, margins: list[list[int]]) -> tuple[Tensor, dict[str, Tensor]]:
        maps, features = [], []
        for image, margin in zip(pixels.split(1), margins, strict=True):
            activations = self._compute_activations(self._limit_size(crop_margins(image, margin)))
            maps.append(resize_output(activations.y, margin, pixels.shape[2:]))
            features.append(pool_features(activations))
        return torch.cat(maps), {name: torch.cat([vectors[name] for vectors in features]) for name in features[0]}

    @property
    def _has_target_size(self) -> bool:
        return bool(self._processor.do_resize and getattr(self._processor, "size", None))

    def _limit_size(self, image: Tensor) -> Tensor:
        """Resize uint8 `image` (1, 3, H, W) if the processor would produce an empty or unbounded input from it."""
        height, width = image.shape[2:]
        if not self._has_target_size:
            size = self.id.settings.get("size") or min(height, width, MAX_UNSCALED_SIDE)
            height, width = compute_input_size(height, width, size, 1)
        min_side = max(MIN_SIDE, max(height, width) // MAX_ASPECT)
        limited_size = max(height, min_side), max(width, min_side)
        return image if limited_size == image.shape[2:] else resize_input(image, limited_size)

    def _preprocess_image(self, image: Tensor, **options: Any) -> Tensor:
        if self._has_target_size and (size := self.id.settings.get("size")):
            height, width = (size, size) if isinstance(size, int) else size
            options["size"] = {"height": height, "width": width}
            if not isinstance(size, int) and getattr(self._processor, "keep_aspect_ratio", False):
                options["keep_aspect_ratio"] = False
        return self._processor(image[0], input_data_format="channels_first", return_tensors="pt", **options)[
            "pixel_values"
        ]

    def _compute_activations(self, image: Tensor) -> Activations:
        """Run the model on uint8 `image` (1, 3, H, W). The resulting Y is inverse depth and covers exactly `image`."""
        pixel_values = self._preprocess_image(image)
        maps = self._recorder.start_recording()
        try:
            with torch.autocast(self.device.type, getattr(torch, self.precision), self.precision != "float32"):
                output = self._model(pixel_values=pixel_values.to(self.device), return_dict=True)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            height, width = pixel_values.shape[2:]
            raise DepthcalError(
                f"{self.id.source} failed on an input of {height}x{width} ({str(error).partition(chr(10))[0]}). "
                "Omit --input-size, or give a size that the model supports."
            ) from error
        y = output.predicted_depth.float()
        if self._outputs_depth:  # before any resizing: bicubic overshoot at an edge can make depth negative
            y = 1 / y.maximum(MIN_DEPTH_FRACTION * y.mean()).clamp(min=1e-4)
        if getattr(self._processor, "do_pad", False):
            y = self._remove_padding(y, image, pixel_values.shape[2:])
        return Activations(y, maps["hidden"] or maps["pyramid"][-1:], maps["pyramid"], maps["fusion"])

    def _remove_padding(self, y: Tensor, image: Tensor, padded_size: torch.Size) -> Tensor:
        if self._model.config.model_type == "zoedepth":  # pads before resizing
            output = DepthEstimatorOutput(predicted_depth=y)
            [result] = self._processor.post_process_depth_estimation(output, source_sizes=[image.shape[2:]])
            return result["predicted_depth"][None]
        # The other processors pad symmetrically after resizing, and their post-processing does not undo it.
        height, width = self._preprocess_image(image, do_pad=False).shape[2:]
        top, left = (padded_size[0] - height) // 2, (padded_size[1] - width) // 2
        return F.interpolate(y[None], padded_size, mode="bilinear")[0, :, top : top + height, left : left + width]


class ActivationRecorder:
    """Forward hooks that record the spatial means of a model's feature maps, separately for each thread."""

    def __init__(self, model: nn.Module, architecture: Architecture) -> None:
        self._thread_state = threading.local()
        for module in _list_modules(model, architecture.pyramid):
            module.register_forward_pre_hook(lambda _, inputs: self._record_maps("pyramid", inputs[0]))
        for module in _list_modules(model, architecture.fusion):
            module.register_forward_hook(lambda _, inputs, output: self._record_maps("fusion", output))
        pattern = re.compile(f"({architecture.encoder}){MLP_OUTPUT_LAYER}")
        mlp_outputs = [module for name, module in model.named_modules() if pattern.fullmatch(name)]
        for module in mlp_outputs[-3:-2] + mlp_outputs[-1:]:
            module.register_forward_pre_hook(self._record_tokens)

    def start_recording(self) -> dict[str, list[Tensor]]:
        """Return the lists to which this thread's next forward pass appends float32 means (1, C, 1, 1)."""
        self._thread_state.maps = {"pyramid": [], "fusion": [], "hidden": []}
        return self._thread_state.maps

    def _record_maps(self, name: str, maps: Tensor | list[Tensor]) -> None:
        for x in [maps] if isinstance(maps, Tensor) else maps:
            self._thread_state.maps[name].append(x.mean((2, 3), keepdim=True, dtype=torch.float32))

    def _record_tokens(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._record_maps("hidden", inputs[0].flatten(0, -2).T[None, :, :, None])


def _list_modules(model: nn.Module, path: str) -> list[nn.Module]:
    module = model.get_submodule(path)
    return list(module) if isinstance(module, nn.ModuleList) else [module]
