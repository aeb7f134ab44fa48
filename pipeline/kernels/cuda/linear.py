"""Linear layers on a small batch on CUDA: the forward pass, and the backward pass fused with AdamW."""

# Triton interprets annotations as its own types, so tensor and scalar parameters of kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference

MAX_FORWARD_BATCH = 16
"""The forward kernel reads the weights once for each sample, so cuBLAS is used for larger batches."""
RATE1, RATE2, ADAM_EPSILON = map(tl.constexpr, (1 - reference.BETA1, 1 - reference.BETA2, reference.ADAM_EPSILON))


def apply_linear(weight: Tensor, bias: Tensor, x: Tensor, relu: bool) -> Tensor:
    (layer_count, input_count, output_count), batch_size = weight.shape, x.shape[1]
    if batch_size > MAX_FORWARD_BATCH:
        return reference.apply_linear(weight, bias, x, relu)
    y = x.new_empty((layer_count, batch_size, output_count))
    rows, columns = min(triton.next_power_of_2(input_count), 1024), min(triton.next_power_of_2(output_count), 16)
    with torch.cuda.device_of(weight):
        launch = _compute_outputs[triton.cdiv(output_count, columns), batch_size, layer_count]
        launch(
            weight,
            bias,
            x,
            y,
            input_count,
            output_count,
            relu,
            rows,
            columns,
            num_warps=8 if rows > 256 else 4,
            enable_fp_fusion=True,
        )
    return y


def update_linear(
    weight: Tensor, bias: Tensor, moments: Tensor, x: Tensor, dy: Tensor, hyper: Tensor, need_dx: bool, relu: bool
) -> Tensor:
    layer_count, input_count, output_count = weight.shape
    dx = x.new_empty(x.shape if need_dx else 0)
    # A program owns whole rows of `weight`, so it can complete their dx. With one warp, that needs no barrier.
    columns = triton.next_power_of_2(output_count)
    rows, warp_count = min(max(512 // columns, 1), 32), min(max(columns // 512, 1), 16)
    tensors = weight, bias, moments[0], moments[1], x, dy, dx if need_dx else None, hyper
    with torch.cuda.device_of(weight):
        launch = _update_rows[triton.cdiv(input_count, rows), layer_count]
        launch(
            *tensors,
            x.shape[1],
            input_count,
            output_count,
            relu,
            rows,
            columns,
            num_warps=warp_count,
            enable_fp_fusion=True,
        )
    return dx


# fmt: off
@triton.jit
def _compute_outputs(
    weight, bias, x, y,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Compute COLUMNS outputs of one sample of one layer."""
    layer = tl.program_id(2).to(tl.int64)
    sample = layer * tl.num_programs(1) + tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(bias + layer * OUTPUTS + column, column < OUTPUTS, 0)
    for first_row in range(0, INPUTS, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        mask = (row < INPUTS) & (column[None, :] < OUTPUTS)
        tile = tl.load(weight + (layer * INPUTS + row) * OUTPUTS + column[None, :], mask, 0)
        value += tl.sum(tile * tl.load(x + sample * INPUTS + row, row < INPUTS, 0), 0)
    if RELU:
        value = tl.maximum(value, 0.0, tl.PropagateNan.ALL)
    tl.store(y + sample * OUTPUTS + column, value, column < OUTPUTS)


@triton.jit
def _apply_adamw(values, means, squares, mask, value, gradient, hyper):
    rate, decay, correction1, correction2 = tl.load(hyper), tl.load(hyper + 1), tl.load(hyper + 2), tl.load(hyper + 3)
    mean, square = tl.load(means, mask, 0), tl.load(squares, mask, 0)
    mean += (gradient - mean) * RATE1
    square += (gradient * gradient - square) * RATE2
    step = rate / correction1 * mean / (tl.sqrt(square * (1 / correction2)) + ADAM_EPSILON)
    tl.store(values, value * (1 - rate * decay) - step, mask)
    tl.store(means, mean, mask)
    tl.store(squares, square, mask)


@triton.jit
def _update_rows(
    weight, bias, means, squares, x, dy, dx, hyper, BATCH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Update ROWS rows of one layer's weight and compute their dx. The layer's first program also updates the bias."""
    layer = tl.program_id(1).to(tl.int64)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row_mask, column_mask = row < INPUTS, column < OUTPUTS
    weight += (layer * INPUTS + row) * OUTPUTS + column
    x += layer * BATCH * INPUTS + row
    dy += layer * BATCH * OUTPUTS + column
    hyper += layer * 4
    tile = tl.load(weight, row_mask & column_mask, 0)
    gradient, bias_gradient = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for sample in tl.range(BATCH, loop_unroll_factor=8):
        output_gradient = tl.load(dy + sample * OUTPUTS, column_mask, 0)
        gradient += tl.load(x + sample * INPUTS, row_mask, 0) * output_gradient
        bias_gradient += output_gradient
    offset = (layer * (INPUTS + 1) + row) * OUTPUTS + column
    _apply_adamw(weight, means + offset, squares + offset, row_mask & column_mask, tile, gradient, hyper)
    if dx is not None:
        for sample in tl.range(BATCH, loop_unroll_factor=8):
            input_gradient = tl.sum(tile * tl.load(dy + sample * OUTPUTS, column_mask, 0), 1, keep_dims=True)
            if RELU:
                input_gradient = tl.where(tl.load(x + sample * INPUTS, row_mask, 0) > 0, input_gradient, 0.0)
            tl.store(dx + (layer * BATCH + sample) * INPUTS + row, input_gradient, row_mask)
    if tl.program_id(0) == 0:
        biases = bias + layer * OUTPUTS + column
        bias_offset = (layer * (INPUTS + 1) + INPUTS) * OUTPUTS + column
        value = tl.load(biases, column_mask, 0)
        _apply_adamw(biases, means + bias_offset, squares + bias_offset, column_mask, value, bias_gradient, hyper)
# fmt: on
