"""Quantize float32 rows to int16 by their Euclidean norms.

By the Cauchy-Schwarz inequality, a dot product and all its partial sums are at most the product of the two norms.
Scaling both operands to a norm of MAX_NORM therefore rules out overflow for any input.
"""

import torch
from torch import Tensor

from .jit import FLOAT32, FLOAT32_VECTOR, INT16, LANE_COUNT, Expression, KernelBuilder, Pointer, define_kernel

MAX_NORM = 32000.0
"""Elements fit in int16, and products are below half of int32's range."""
ROWS_PER_TASK = 64


@define_kernel(x=FLOAT32, squared_norms=FLOAT32)
def _sum_squares(
    builder: KernelBuilder,
    task: Expression,
    x: Pointer,
    squared_norms: Pointer,
    row_count: Expression,
    width: Expression,
) -> None:
    first_row = task * ROWS_PER_TASK
    for offset in builder.emit_loop((row_count - first_row).clamp_max(ROWS_PER_TASK)):
        total = builder.make_variable(FLOAT32_VECTOR, 0.0)
        for column in builder.emit_loop(width, LANE_COUNT):
            values = x.load_vector((first_row + offset) * width + column)
            total.value += values * values
        squared_norms.store_value(first_row + offset, total.value.sum_elements())


@define_kernel(x=FLOAT32, scales=FLOAT32, output=INT16)
def _round_values(
    builder: KernelBuilder,
    task: Expression,
    x: Pointer,
    scales: Pointer,
    output: Pointer,
    output_stride: Expression,
    row_count: Expression,
    rows_per_task: Expression,
    width: Expression,
) -> None:
    first_row = task * rows_per_task
    for offset in builder.emit_loop((row_count - first_row).clamp_max(rows_per_task)):
        row = first_row + offset
        multiplier = builder.make_constant(FLOAT32, 1.0) / scales.load_scalar(row)
        for column in builder.emit_loop(width, LANE_COUNT):
            integers = (x.load_vector(row * width + column) * multiplier).round_to_int16()
            output.store_value(row * output_stride + column, integers)


@define_kernel(x=FLOAT32, row_positions=FLOAT32, column_positions=FLOAT32, output=INT16)
def _interpolate_rows(
    builder: KernelBuilder,
    task: Expression,
    x: Pointer,
    row_positions: Pointer,
    column_positions: Pointer,
    output: Pointer,
    output_stride: Expression,
    output_width: Expression,
    height: Expression,
    width: Expression,
    channel_count: Expression,
) -> None:
    def find_neighbors(position: Expression, side: Expression) -> tuple[Expression, Expression, Expression]:
        index = position.emit_cast("fptosi", side.value.type).clamp_max(side - 1)
        return index, (index + 1).clamp_max(side - 1), position - index.emit_cast("sitofp", FLOAT32)

    top, bottom, row_weight = find_neighbors(row_positions.load_scalar(task), height)
    for column in builder.emit_loop(output_width):
        left, right, column_weight = find_neighbors(column_positions.load_scalar(column), width)
        corners = [x + (row * width + side) * channel_count for row in (top, bottom) for side in (left, right)]
        for channel in builder.emit_loop(channel_count, LANE_COUNT):
            a, b, c, d = (corner.load_vector(channel) for corner in corners)
            upper, lower = (b - a) * column_weight + a, (d - c) * column_weight + c
            integers = ((lower - upper) * row_weight + upper).round_to_int16()
            target = task * output_stride + column * channel_count + channel
            output.store_value(target, integers)


def interpolate_and_round(x: Tensor, row_positions: Tensor, column_positions: Tensor, output: Tensor) -> None:
    """Sample contiguous `x` (h, w, 8 n) bilinearly at non-negative positions into int16 `output`, with padded rows."""
    height, width, channel_count = x.shape
    _interpolate_rows(
        len(row_positions),
        x=x,
        row_positions=row_positions,
        column_positions=column_positions,
        output=output,
        output_stride=output.stride(0),
        output_width=len(column_positions),
        height=height,
        width=width,
        channel_count=channel_count,
    )


def compute_scales(x: Tensor, max_norm: float = MAX_NORM) -> Tensor:
    """Return the step size (...) that gives each row of contiguous `x` (..., 8 n) a norm of `max_norm`."""
    squared_norms = x.new_empty(x.shape[:-1])
    row_count = squared_norms.numel()
    _sum_squares(
        -(-row_count // ROWS_PER_TASK), x=x, squared_norms=squared_norms, row_count=row_count, width=x.shape[-1]
    )
    return squared_norms.clamp_(min=1e-30).sqrt_().div_(max_norm)


def quantize_rows(x: Tensor, scales: Tensor, output: Tensor | None = None) -> Tensor:
    """Return int16 `round(x / scales[:, None])` for contiguous `x` (rows, 8 n). `output` may have padded rows."""
    if output is None:
        output = x.new_empty(x.shape, dtype=torch.int16)
    row_count, width = x.shape
    rows_per_task = max(1, 2**15 // width)
    _round_values(
        -(-row_count // rows_per_task),
        x=x,
        scales=scales.expand(row_count).contiguous(),
        output=output,
        output_stride=output.stride(0),
        row_count=row_count,
        rows_per_task=rows_per_task,
        width=width,
    )
    return output
