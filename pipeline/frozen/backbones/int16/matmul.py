"""Linear layers and convolutions with int16 operands. Inputs and outputs are float32."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .jit import FLOAT32, INT32, LANE_COUNT, Expression, KernelBuilder, Pointer, Variable, define_kernel
from .microkernel import (
    PANEL_WIDTH,
    TILE_HEIGHT,
    VECTOR_OFFSETS,
    accumulate_tile,
    compute_gelu,
    make_tile,
    store_tile,
)
from .quantization import MAX_NORM, compute_scales, interpolate_and_round, quantize_rows

ACTIVATION_CODES = {"none": 0, "relu": 1, "gelu": 2}
PIXELS_PER_TASK = 16 * TILE_HEIGHT
"""A task's inputs stay in the second-level cache, and the current panel of weights in the first-level cache."""
BAND_HEIGHT = 32


@define_kernel(x=INT32, x_scales=FLOAT32, panels=INT32, weight_scales=FLOAT32, bias=FLOAT32, output=FLOAT32)
def _convolve_pixels(
    builder: KernelBuilder,
    task: Expression,
    x: Pointer,
    x_scales: Pointer,
    panels: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    output: Pointer,
    pixel_count: Expression,
    width: Expression,
    channel_count: Expression,
    pixel_stride: Expression,
    line_stride: Expression,
    kernel_height: Expression,
    kernel_line_stride: Expression,
    kernel_line_length: Expression,
    activation: Expression,
) -> None:
    """Compute `output` (pixel_count, channel_count), a channels-last map of `width` columns.

    An output pixel reads `kernel_height` contiguous runs of `x`. Strides and lengths count pairs. A linear layer is
    a 1x1 convolution of one line.
    """
    first_pixel = task * PIXELS_PER_TASK
    task_size = (pixel_count - first_pixel).clamp_max(PIXELS_PER_TASK)
    offsets = builder.allocate_array(task.value.type, PIXELS_PER_TASK)
    for index in builder.emit_loop(PIXELS_PER_TASK):
        pixel = (first_pixel + index).clamp_max(pixel_count - 1)  # the last tile repeats the last pixel
        offsets.store_value(index, pixel // width * line_stride + pixel % width * pixel_stride)
    sums = builder.allocate_array(INT32, PIXELS_PER_TASK * PANEL_WIDTH)
    for channel in builder.emit_loop(channel_count, PANEL_WIDTH):
        for start in builder.emit_loop(task_size, TILE_HEIGHT):
            tile = make_tile(builder)
            for line in builder.emit_loop(kernel_height):
                rows = [x + line * kernel_line_stride + offsets.load_scalar(start + i) for i in range(TILE_HEIGHT)]
                panel = panels + (channel * kernel_height + line * PANEL_WIDTH) * kernel_line_length
                accumulate_tile(builder, tile, rows, panel, kernel_line_length)
            store_tile(tile, sums + start * PANEL_WIDTH)
        for index in builder.emit_loop(task_size):
            pixel = first_pixel + index
            for offset in VECTOR_OFFSETS:
                scale = weight_scales.load_vector(channel + offset) * x_scales.load_scalar(pixel)
                product = sums.load_vector(index * PANEL_WIDTH + offset).to_float() * scale
                result = Variable(builder, product + bias.load_vector(channel + offset))
                with builder.if_then(activation.emit_comparison("==", ACTIVATION_CODES["relu"])):
                    result.value = result.value.clamp_min(0.0)
                with builder.if_then(activation.emit_comparison("==", ACTIVATION_CODES["gelu"])):
                    result.value = compute_gelu(result.value)
                output.store_value(pixel * channel_count + channel + offset, result.value)


class Int16Layer:
    """A quantized `weight` (O, I) or (O, I, k, k) with its `bias` and `activation`. The shape must be supported."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str) -> None:
        self.output_channels, self.input_channels = weight.shape[:2]
        self.kernel_size = weight.shape[-1] if weight.ndim == 4 else 1
        rows = weight.movedim(1, -1).reshape(self.output_channels, -1).contiguous()
        self.weight_scales = compute_scales(rows)
        pairs = quantize_rows(rows, self.weight_scales).view(torch.int32)
        self.panels = pairs.unflatten(0, (-1, PANEL_WIDTH)).transpose(1, 2).contiguous()
        self.bias = weight.new_zeros(self.output_channels) if bias is None else bias.contiguous()
        self.activation = ACTIVATION_CODES[activation]

    @staticmethod
    def supports_weight(weight: Tensor) -> bool:
        is_square = weight.ndim == 2 or weight.shape[2] == weight.shape[3]
        return is_square and weight.shape[0] % PANEL_WIDTH == 0 and weight.shape[1] % LANE_COUNT == 0

    def apply_linear(self, x: Tensor) -> Tensor:
        """(..., I) -> (..., O). Each row has its own scale, so an outlier token does not affect the others."""
        rows = self._prepare_input(x).view(-1, self.input_channels)
        scales = compute_scales(rows)
        output = self._run_kernel(quantize_rows(rows, scales)[None], scales, 1, len(rows), stride=1)
        return output.view(*x.shape[:-1], -1)

    def apply_convolution(self, x: Tensor, stride: int, padding: int) -> Tensor:
        """(B, I, H, W) -> channels-last (B, O, h, w). Each image has one scale."""
        outputs = [self._convolve_image(image, stride, padding) for image in self._prepare_input(x.movedim(1, -1))]
        return (outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)).movedim(-1, 1)

    def iterate_upsampled_bands(self, image: Tensor, size: Sequence[int]) -> Iterator[Tensor]:
        """Upsample `image` (I, h, w) bilinearly to `size` with aligned corners, and convolve it with "same" padding.

        Yields the result in bands (rows, W, O), so that no full-resolution map is allocated.
        """
        image = self._prepare_input(image.movedim(0, -1))
        scale = self._compute_image_scale(image)  # interpolation cannot increase the largest norm
        scaled, (height, width), padding = image / scale, size, self.kernel_size // 2
        rows, columns = (
            torch.linspace(0, image.shape[axis] - 1, size[axis], dtype=image.dtype, device=image.device)
            for axis in (0, 1)
        )
        for start in range(0, height, BAND_HEIGHT):
            band_height, first_row = min(BAND_HEIGHT, height - start), max(start - padding, 0)
            band = image.new_zeros(
                band_height + 2 * padding, width + 2 * padding, self.input_channels, dtype=torch.int16
            )
            target = band[first_row - (start - padding) :, padding:]
            interpolate_and_round(scaled, rows[first_row : start + band_height + padding], columns, target)
            yield self._run_kernel(band, scale, band_height, width, stride=1)

    def _compute_image_scale(self, image: Tensor) -> Tensor:
        """A window's norm is at most `kernel_size` times the largest pixel norm, and may be twice MAX_NORM."""
        return compute_scales(image, MAX_NORM * min(1, 2 / self.kernel_size)).max()

    def _prepare_input(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.input_channels:  # the kernel does not check bounds
            raise RuntimeError(f"Expected {self.input_channels} input channels, got {x.shape[-1]}.")
        return x.float().contiguous()

    def _convolve_image(self, image: Tensor, stride: int, padding: int) -> Tensor:
        height, width, channel_count = image.shape
        scale = self._compute_image_scale(image)
        padded = image.new_zeros(height + 2 * padding, width + 2 * padding, channel_count, dtype=torch.int16)
        quantize_rows(image.flatten(1), scale, padded[padding:, padding:])
        rows, columns = ((side - self.kernel_size) // stride + 1 for side in padded.shape[:2])
        return self._run_kernel(padded, scale, rows, columns, stride)

    def _run_kernel(self, x: Tensor, scales: Tensor, height: int, width: int, stride: int) -> Tensor:
        """Return the (height, width, O) output for padded int16 `x` (H, W, I)."""
        output = scales.new_empty(height, width, self.output_channels)
        pair_count = self.input_channels // 2
        _convolve_pixels(
            -(-height * width // PIXELS_PER_TASK),
            x=x,
            x_scales=scales.expand(height * width).contiguous(),
            panels=self.panels,
            weight_scales=self.weight_scales,
            bias=self.bias,
            output=output,
            pixel_count=height * width,
            width=width,
            channel_count=self.output_channels,
            pixel_stride=stride * pair_count,
            line_stride=stride * x.shape[1] * pair_count,
            kernel_height=self.kernel_size,
            kernel_line_stride=x.shape[1] * pair_count,
            kernel_line_length=self.kernel_size * pair_count,
            activation=self.activation,
        )
        return output
