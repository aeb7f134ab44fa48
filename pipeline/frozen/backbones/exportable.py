"""`Backbone.run` as a module that exports to ONNX with a dynamic batch size, height and width.

Each image has its own crop margins, which one `Resize` node cannot express for a batch. The two resizing steps are
therefore custom operators, and `onnx_resizing` lowers each to a `Loop` over the batch around `Resize`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import resizing
from .border import compute_geometry_features, find_border
from .preprocessing import MAX_ASPECT, Size


@torch.library.custom_op("depthcal::resize_input", mutates_args=())
def resize_inputs(images: Tensor, margins: Tensor, height: int, width: int) -> Tensor:
    """Crop float32 `images` (B, 3, H, W) by `margins` (B, 4), and resize them to (B, 3, height, width)."""
    crops = map(resizing.crop_margins, images.round().clamp(0, 255).byte().split(1), margins.tolist())
    return torch.cat([resizing.resize_input(crop, (height, width)) for crop in crops]).float().contiguous()


@torch.library.custom_op("depthcal::resize_output", mutates_args=())
def resize_outputs(y: Tensor, margins: Tensor, height: int, width: int) -> Tensor:
    """Resize `y` (B, h, w) to (B, height, width), replicating its edges over `margins` (B, 4)."""
    pairs = zip(y.split(1), margins.tolist(), strict=True)
    return torch.cat([resizing.resize_output(one_map, margin, (height, width)) for one_map, margin in pairs])


@resize_inputs.register_fake
@resize_outputs.register_fake
def _infer_resized_shape(x: Tensor, margins: Tensor, height: int, width: int) -> Tensor:
    return x.new_empty(*x.shape[:-2], height, width)


class ExportableBackbone(nn.Module):
    """Maps float32 RGB (B, 3, H, W) in 0..255 to Y (B, H, W) and the features of `Backbone.run`.

    Pass `custom_translation_table=module.get_onnx_translations()` to `torch.onnx.export`.
    """

    def __init__(self, model: nn.Module, multiple: int, size: Size, keep_border: bool) -> None:
        super().__init__()
        self.model, self.multiple, self.size, self.keep_border = model, multiple, size, keep_border

    def forward(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        batch_size, _, height, width = images.shape
        margins = torch.zeros(batch_size, 4, dtype=torch.int64) if self.keep_border else find_border(images)
        y, features = self.model(resize_inputs(images, margins, *self._compute_input_size(height, width)))
        return resize_outputs(y, margins, height, width), features | compute_geometry_features(margins, height, width)

    def _compute_input_size(self, height: int, width: int) -> list[int]:
        """`compute_input_size` without branches on the image size. float64 rounds ties as Python does."""
        if not isinstance(self.size, int):
            return list(self.size)
        sides = torch.stack([torch.full((), side, dtype=torch.int64) for side in (height, width)]).double()
        size = torch.tensor(self.size, dtype=torch.float64)
        is_elongated = sides.max() > MAX_ASPECT * sides.min()
        scale = torch.where(is_elongated, MAX_ASPECT * size / sides.max(), size / sides.min())
        min_count = torch.where(is_elongated, 1, math.ceil(self.size / self.multiple))
        counts = (scale * sides / self.multiple).round().long().maximum(min_count).tolist()
        # The tracer needs a lower bound of two patches. It only affects aspect ratios beyond about 50 to 1.
        return [torch.sym_max(count, 2) * self.multiple for count in counts]

    @staticmethod
    def get_onnx_translations() -> dict[Any, Any]:
        """Return the ONNX implementations of the custom operators. This imports onnxscript."""
        from . import onnx_resizing

        return {
            torch.ops.depthcal.resize_input.default: onnx_resizing.translate_resize_input,
            torch.ops.depthcal.resize_output.default: onnx_resizing.translate_resize_output,
        }
