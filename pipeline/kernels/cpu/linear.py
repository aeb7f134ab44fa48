"""Linear layers on a small batch on the CPU: the forward pass, and the backward pass fused with AdamW.

The update reads and writes each weight and its two moments once. The weight gradient exists only in registers, for one
tile of `ROWS` inputs by `LANES` outputs.
"""

from typing import Any

import numpy as np

from ..reference import ADAM_EPSILON, BETA1, BETA2
from . import simd
from .intrinsics import compile_inline, compile_kernel
from .parallel import get_openmp_context, parallelize_static
from .simd import LANES

ROWS, VECTORS = (8, 2) if simd.HAS_AVX512 else (4, 1)
"""A tile's accumulators must fit in registers: one vector per row in the update, and `VECTORS` in the forward pass."""
TILE_VECTORS = ROWS * VECTORS
ROWS_PER_ITEM = 128
MIN_PARALLEL_WEIGHTS = 32768
ZERO, ONE, EPSILON, RATE1, RATE2 = map(np.float32, (0, 1, ADAM_EPSILON, 1 - BETA1, 1 - BETA2))
MIN_MOMENT = np.float32(1e-30)
"""The moments of a dead unit decay exponentially. They are flushed to 0 before they become slow denormals."""


def apply_linear(weight: np.ndarray, bias: np.ndarray, x: np.ndarray, relu: bool) -> np.ndarray:
    return _apply_layers(get_openmp_context(), weight, bias, x, relu)


def update_linear(
    weight: np.ndarray,
    bias: np.ndarray,
    moments: np.ndarray,
    x: np.ndarray,
    dy: np.ndarray,
    hyper: np.ndarray,
    need_dx: bool,
    relu: bool,
) -> np.ndarray:
    return _update_layers(get_openmp_context(), weight, bias, moments, x, dy, hyper, need_dx, relu)


@parallelize_static
@compile_inline
def _compute_partial_sums(item: int, arguments: Any) -> None:
    """Sum over the same weight rows as `_update_item` for `item`. A partial tile repeats its last sample."""
    weight, x, sums, items_per_layer = arguments
    (_, inputs, outputs), batch_size = weight.shape, x.shape[1]
    layer, first_row = item // items_per_layer, item % items_per_layer * ROWS_PER_ITEM
    for column in range(0, outputs, VECTORS * LANES):
        for sample in range(0, batch_size, ROWS):
            tile = simd.allocate_zeros(TILE_VECTORS)
            for row in range(first_row, min(first_row + ROWS_PER_ITEM, inputs)):
                for v in range(VECTORS):
                    offset = (layer * inputs + row) * outputs + column + v * LANES
                    simd.prefetch_line(weight, offset + VECTORS * LANES)
                    weights = simd.load_vector(weight, offset, outputs - column - v * LANES)
                    for r in range(ROWS):
                        value = x[layer, np.uint64(min(sample + r, batch_size - 1)), np.uint64(row)]
                        tile[v * ROWS + r] = tile[v * ROWS + r] + weights * value
            for v in range(VECTORS):
                for r in range(ROWS):
                    offset = (item * batch_size + min(sample + r, batch_size - 1)) * outputs + column + v * LANES
                    simd.store_vector(sums, offset, outputs - column - v * LANES, tile[v * ROWS + r])


@parallelize_static
@compile_inline
def _reduce_partial_sums(output_row: int, arguments: Any) -> None:
    sums, bias, y, minimum, items_per_layer = arguments
    _, batch_size, outputs = y.shape
    layer, sample = output_row // batch_size, output_row % batch_size
    for column in range(0, outputs, LANES):
        value = simd.load_vector(bias, layer * outputs + column, outputs - column)
        for item in range(layer * items_per_layer, (layer + 1) * items_per_layer):
            value = value + simd.load_vector(sums, (item * batch_size + sample) * outputs + column, outputs - column)
        simd.store_vector(y, output_row * outputs + column, outputs - column, simd.clamp_min(value, minimum))


@compile_kernel
def _apply_layers(openmp: Any, weight: Any, bias: Any, x: Any, relu: bool) -> Any:
    (layer_count, inputs, outputs), batch_size = weight.shape, x.shape[1]
    items_per_layer, use_parallel = (inputs + ROWS_PER_ITEM - 1) // ROWS_PER_ITEM, weight.size >= MIN_PARALLEL_WEIGHTS
    sums = np.empty((layer_count * items_per_layer, batch_size, outputs), np.float32)
    y = np.empty((layer_count, batch_size, outputs), np.float32)
    _compute_partial_sums(openmp, use_parallel, len(sums), (weight, x, sums, items_per_layer))
    arguments = sums, bias, y, np.float32(0.0 if relu else -np.inf), items_per_layer
    _reduce_partial_sums(openmp, use_parallel and layer_count > 1, layer_count * batch_size, arguments)
    return y


@compile_inline
def _apply_adamw(
    values: Any, offset: int, moments: Any, mean_offset: int, count: int, gradient: Any, factors: Any
) -> None:
    decay_factor, rate, scale = factors
    square_offset = mean_offset + moments.size // 2
    mean, square = simd.load_vector(moments, mean_offset, count), simd.load_vector(moments, square_offset, count)
    mean = simd.flush_to_zero(mean + (gradient - mean) * RATE1, MIN_MOMENT)
    square = simd.flush_to_zero(square + (gradient * gradient - square) * RATE2, MIN_MOMENT)
    step = mean * rate / (simd.compute_sqrt(square) * scale + EPSILON)
    simd.store_vector(values, offset, count, simd.load_vector(values, offset, count) * decay_factor - step)
    simd.store_vector(moments, mean_offset, count, mean)
    simd.store_vector(moments, square_offset, count, square)


@compile_inline
def _compute_dx(weight: Any, x: Any, dy: Any, dx: Any, layer: int, row: int, row_count: int, relu: bool) -> None:
    """Fill dx[layer, :, row : row + row_count]. A partial tile repeats its last row, so that its loops unroll."""
    (_, inputs, outputs), batch_size = weight.shape, dy.shape[1]
    for sample in range(batch_size):
        sums = simd.allocate_zeros(ROWS)
        for column in range(0, outputs, LANES):
            gradient = simd.load_vector(dy, (layer * batch_size + sample) * outputs + column, outputs - column)
            for r in range(ROWS):
                offset = (layer * inputs + row + min(r, row_count - 1)) * outputs + column
                sums[r] = sums[r] + gradient * simd.load_vector(weight, offset, outputs - column)
        for r in range(ROWS):
            if r < row_count:
                value, active = simd.sum_lanes(sums[r]), (x[layer, sample, np.uint64(row + r)] > ZERO) | (not relu)
                dx[layer, sample, np.uint64(row + r)] = value if active else ZERO


@compile_inline
def _update_tile(tensors: Any, layer: int, row: int, row_count: int, column: int, count: int, factors: Any) -> None:
    """Update weight[layer, row : row + row_count, column : column + count]."""
    weight, moments, x, dy = tensors
    (_, inputs, outputs), batch_size = weight.shape, dy.shape[1]
    offset, mean_offset = (layer * inputs + row) * outputs, (layer * (inputs + 1) + row) * outputs
    tile = simd.allocate_zeros(ROWS)
    for sample in range(batch_size):
        gradient = simd.load_vector(dy, (layer * batch_size + sample) * outputs + column, count)
        for r in range(ROWS):
            tile[r] = tile[r] + gradient * x[layer, np.uint64(sample), np.uint64(row + min(r, row_count - 1))]
    for r in range(ROWS):
        next_rows = ROWS * (outputs + column) + r * LANES  # covers the next `ROWS` rows in address order
        simd.prefetch_line(weight, offset + next_rows)
        simd.prefetch_line(moments, mean_offset + next_rows)
        simd.prefetch_line(moments, mean_offset + moments.size // 2 + next_rows)
        if r < row_count:
            position = r * outputs + column
            _apply_adamw(weight, offset + position, moments, mean_offset + position, count, tile[r], factors)


@parallelize_static
@compile_inline
def _update_item(item: int, arguments: Any) -> None:
    """Update `ROWS_PER_ITEM` rows of one layer's weight. The layer's first item also updates the bias."""
    weight, bias, moments, x, dy, dx, hyper, relu, items_per_layer = arguments
    (_, inputs, outputs), batch_size = weight.shape, dy.shape[1]
    layer, first_row = item // items_per_layer, item % items_per_layer * ROWS_PER_ITEM
    rate = hyper[layer, 0]
    factors = ONE - rate * hyper[layer, 1], rate / hyper[layer, 2], ONE / np.sqrt(hyper[layer, 3])
    for row in range(first_row, min(first_row + ROWS_PER_ITEM, inputs), ROWS):
        row_count = min(ROWS, inputs - row)
        if dx.size:
            _compute_dx(weight, x, dy, dx, layer, row, row_count, relu)
        full_columns = outputs // LANES * LANES if row_count == ROWS else 0
        for column in range(0, full_columns, LANES):  # constants remove the masks
            _update_tile((weight, moments, x, dy), layer, row, ROWS, column, LANES, factors)
        for column in range(full_columns, outputs, LANES):
            _update_tile((weight, moments, x, dy), layer, row, row_count, column, outputs - column, factors)
    if first_row == 0:
        mean_offset = (layer * (inputs + 1) + inputs) * outputs
        for column in range(0, outputs, LANES):
            gradient, count = simd.allocate_zeros(1)[0], outputs - column
            for sample in range(batch_size):
                gradient = gradient + simd.load_vector(dy, (layer * batch_size + sample) * outputs + column, count)
            _apply_adamw(bias, layer * outputs + column, moments, mean_offset + column, count, gradient, factors)


@compile_kernel
def _update_layers(
    openmp: Any, weight: Any, bias: Any, moments: Any, x: Any, dy: Any, hyper: Any, need_dx: bool, relu: bool
) -> Any:
    dx = np.empty(x.shape if need_dx else (0, 0, 0), np.float32)
    items_per_layer = (weight.shape[1] + ROWS_PER_ITEM - 1) // ROWS_PER_ITEM
    arguments = weight, bias, moments, x, dy, dx, hyper, relu, items_per_layer
    _update_item(openmp, weight.size >= MIN_PARALLEL_WEIGHTS, len(weight) * items_per_layer, arguments)
    return dx
