"""The depth loss and metrics on the CPU, in one vectorised pass over the pixels.

Images are split into blocks of a fixed size. Each block is summed in float32, and the blocks are added in order in
float64, so long sums are accurate and independent of the thread count.
"""

from typing import Any

import numpy as np
import torch
from numba import types

from ...constants import EPSILON
from ..pixel_batch import Pixels
from ..reference import DELTAS, LOG10_E, compute_inverse_range, normalize_metric_sums
from .intrinsics import F32, I32, allocate_on_stack, compile_inline, compile_kernel, compute_log2, intrinsic, to_float
from .parallel import get_openmp_context, parallelize_dynamic

BLOCK_SIZE, TILE_SIZE = 16384, 2048
MIN_PARALLEL_PIXELS = 65536
ZERO, ONE, MIN_INVERSE, LN2 = map(np.float32, (0, 1, EPSILON, np.log(2)))
DELTA1, DELTA2, DELTA3 = map(np.float32, DELTAS)


def compute_loss_and_gradient(
    pixels: Pixels, index: np.ndarray, alpha: np.ndarray, beta: np.ndarray, relative: bool
) -> np.ndarray:
    return _compute_losses(get_openmp_context(), pixels.arrays, index, alpha, beta, relative)


def compute_metrics(
    pixels: Pixels,
    index: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    min_depth: float,
    max_depth: float,
    spread: np.ndarray | None,
) -> np.ndarray:
    spread = np.full((len(index), 3), np.nan, np.float32) if spread is None else spread
    bounds = compute_inverse_range(min_depth, max_depth)
    sums = _sum_metrics(get_openmp_context(), pixels.arrays, index, alpha, beta, bounds, spread)
    return normalize_metric_sums(torch.from_numpy(sums)).numpy()


@compile_inline
def _plan_blocks(pixels: Any, index: Any) -> tuple[int, bool]:
    """Return the block count of the largest indexed image, and whether there is enough work for several threads."""
    count = pixels[4]
    max_count = total_count = 0
    for image in index:
        if not 0 <= image < len(count):
            raise IndexError("`index` contains a value outside range(len(pixels)).")
        max_count = max(max_count, count[image])
        total_count += count[image]
    return (max_count + BLOCK_SIZE - 1) // BLOCK_SIZE, total_count >= MIN_PARALLEL_PIXELS


@compile_inline
def _locate_block(item: int, start: Any, count: Any, index: Any) -> tuple[int, int, Any, Any]:
    """Return a work item's block, row and pixel range. The row varies fastest, so a repeated image stays cached."""
    block, row = item // len(index), item % len(index)
    first, size = start[index[row]], count[index[row]]
    # Unsigned indices need no negative-index check, which would prevent vectorisation.
    return block, row, np.uint64(first + block * BLOCK_SIZE), np.uint64(first + min(size, (block + 1) * BLOCK_SIZE))


@compile_inline
def _compute_unit(per_metre: Any) -> Any:
    """Return metres per stored unit. Without the `max`, LLVM rewrites each product with it as a slower division."""
    return max(ONE / per_metre, ZERO)


@compile_inline
def _has_invalid_pixels(depth: Any, begin: Any, end: Any) -> bool:
    """Return whether `depth[begin:end]` needs a mask. Training maps are stored without invalid pixels."""
    for first in range(begin, end, np.uint64(TILE_SIZE)):
        invalid = False
        for i in range(first, min(first + np.uint64(TILE_SIZE), end)):
            invalid |= not depth[i] > 0
        if invalid:
            return True
    return False


@compile_inline
def _sum_loss_terms(
    maps: Any, weights: Any, begin: Any, end: Any, calibration: Any, relative: bool, masked: bool
) -> Any:
    (y, depth), (alpha, beta, unit) = maps, calibration
    loss = d_alpha = d_beta = total_weight = ZERO
    for i in range(begin, end):
        value, truth, weight = to_float(y[i]), to_float(depth[i]), ONE if weights is None else weights[i]
        valid = truth > ZERO or not masked
        inverse = alpha * value + beta
        clamped = inverse < MIN_INVERSE
        prediction = ONE / (MIN_INVERSE if clamped else inverse)
        truth *= unit
        total_weight += weight if valid else ZERO
        weight = weight / truth if relative else weight
        residual = truth - prediction if valid else ZERO
        slope = np.copysign(weight * prediction * prediction, residual)
        slope = ZERO if clamped or residual == ZERO else slope
        loss += (weight if valid or not relative else ZERO) * abs(residual)
        d_alpha += slope * (value if valid else ZERO)
        d_beta += slope
    return loss, d_alpha, d_beta, total_weight


@parallelize_dynamic
@compile_inline
def _sum_loss_blocks(task: int, arguments: Any) -> None:
    items_per_task, block_arguments = arguments
    for item in range(task * items_per_task, (task + 1) * items_per_task):
        _sum_loss_block(item, block_arguments)


@compile_inline
def _sum_loss_block(item: int, arguments: Any) -> None:
    (y, depth, weights, start, count, per_metre), index, alpha, beta, relative, sums = arguments
    block, row, begin, end = _locate_block(item, start, count, index)
    maps, calibration = (y, depth), (alpha[row], beta[row], _compute_unit(per_metre[index[row]]))
    # Constant flags specialise the inlined loop for each case.
    if relative:
        terms = _sum_loss_terms(maps, weights, begin, end, calibration, np.bool_(True), np.bool_(True))
    elif _has_invalid_pixels(depth, begin, end):
        terms = _sum_loss_terms(maps, weights, begin, end, calibration, np.bool_(False), np.bool_(True))
    else:
        terms = _sum_loss_terms(maps, weights, begin, end, calibration, np.bool_(False), np.bool_(False))
    for k in range(4):
        sums[row, k, block] = terms[k]


@intrinsic
def _add_weight(typing: Any, total: Any, condition: Any, weights: Any, weight: Any) -> Any:
    """Return `total` plus `weight` if `condition`. If `weights` is None this is a cheaper int32 count."""
    is_count = weights == types.none
    result_type = types.int32 if is_count else types.float32

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if is_count:
            return builder.add(args[0], builder.zext(args[1], I32))
        return builder.fadd(args[0], builder.select(args[1], args[3], F32(0)), flags=["reassoc", "nsz"])

    return result_type(result_type, types.boolean, weights, types.float32), generate_code


@compile_inline
def _sum_metric_terms(
    maps: Any, weights: Any, begin: Any, end: Any, calibration: Any, spread: Any, width_varies: bool
) -> Any:
    """Return the weighted sums for `normalize_metric_sums` over the pixels `begin:end`.

    An invalid pixel is treated as predicted exactly and outliers are counted, so most sums need no mask.
    The logarithm is in a second loop, because one long dependency chain would leave execution units idle.
    """
    (y, depth), (alpha, beta, unit, min_inverse, max_inverse) = maps, calibration
    ratios, half_widths = allocate_on_stack(np.float32), allocate_on_stack(np.float32)
    relative = square = log_square = log_abs = width = ZERO
    outliers1 = outliers2 = outliers3 = uncovered = total = _add_weight(0, False, weights, ZERO)
    for first in range(begin, end, np.uint64(TILE_SIZE)):
        size = min(end - first, np.uint64(TILE_SIZE))
        for i in range(size):
            truth, weight = to_float(depth[first + i]) * unit, ONE if weights is None else weights[first + i]
            valid = truth > ZERO
            inverse = alpha * to_float(y[first + i]) + beta
            inverse = min_inverse if inverse < min_inverse else inverse
            inverse = max_inverse if inverse > max_inverse else inverse
            inverse_quotient = inverse * truth if valid else ONE
            quotient = ONE / inverse_quotient  # prediction / truth
            ratios[i] = quotient if quotient > inverse_quotient else inverse_quotient
            error = (quotient - ONE) * truth if valid else ZERO
            relative += weight * abs(quotient - ONE)
            square += weight * error * error
            total = _add_weight(total, valid, weights, weight)
            if width_varies:
                half_widths[i] = spread[0] + spread[1] * (quotient * truth) + spread[2] * inverse if valid else ZERO
        for i in range(size):
            ratio, weight = ratios[i], ONE if weights is None else weights[first + i]
            log_error = compute_log2(ratio)
            log_square += weight * log_error * log_error
            log_abs += weight * log_error
            outliers1 = _add_weight(outliers1, not ratio < DELTA1, weights, weight)
            outliers2 = _add_weight(outliers2, not ratio < DELTA2, weights, weight)
            outliers3 = _add_weight(outliers3, not ratio < DELTA3, weights, weight)
            half_width = half_widths[i] if width_varies else spread[0]
            uncovered = _add_weight(uncovered, not log_error <= half_width, weights, weight)
            if width_varies:
                width += weight * half_width
    nan_or_zero = relative * ZERO  # `compute_log2` does not propagate NaN
    log_square, log10 = log_square * LN2 * LN2 + nan_or_zero, log_abs * LN2 * np.float32(LOG10_E) + nan_or_zero
    total_weight, covered = np.float32(total), np.float32(total - uncovered)
    width = (width if width_varies else spread[0] * total_weight) * (LN2 + LN2)
    delta1, delta2, delta3 = np.float32(total - outliers1), np.float32(total - outliers2), np.float32(total - outliers3)
    return relative, square, log_square, log10, delta1, delta2, delta3, covered, width, total_weight


@parallelize_dynamic
@compile_inline
def _sum_metric_blocks(item: int, arguments: Any) -> None:
    (y, depth, weights, start, count, per_metre), index, alpha, beta, bounds, spreads, sums = arguments
    block, row, begin, end = _locate_block(item, start, count, index)
    unit = _compute_unit(per_metre[index[row]])
    maps, calibration = (y, depth), (alpha[row], beta[row], unit, np.float32(bounds[0]), np.float32(bounds[1]))
    spread = spreads[row, 0] / LN2, spreads[row, 1] / LN2, spreads[row, 2] / LN2  # in base-2 logarithms
    if np.isnan(spread[0]) or (spread[0] >= 0 and spread[1] == spread[2] == 0):  # no interval, or a constant width
        terms = _sum_metric_terms(maps, weights, begin, end, calibration, spread, np.bool_(False))
    else:
        terms = _sum_metric_terms(maps, weights, begin, end, calibration, spread, np.bool_(True))
    for k in range(10):
        sums[row, k, block] = terms[k]


@compile_inline
def _add_blocks(sums: Any, row: int, k: int) -> float:
    total = 0.0
    for block in range(sums.shape[2]):
        total += sums[row, k, block]
    return total


@compile_kernel
def _compute_losses(openmp: Any, pixels: Any, index: Any, alpha: Any, beta: Any, relative: bool) -> Any:
    block_count, use_parallel = _plan_blocks(pixels, index)
    sums = np.empty((len(index), 4, block_count), np.float32)
    # Given enough blocks, a task is one block of every row, so only one core reads the pixels of a repeated image.
    items_per_task = max(len(index), 1) if block_count >= 6 * openmp[-1] else 1
    arguments = items_per_task, (pixels, index, alpha, beta, relative, sums)
    _sum_loss_blocks(openmp, use_parallel, block_count * len(index) // items_per_task, arguments)
    result = np.empty((3, len(index)), np.float32)
    for row in range(len(index)):
        total_weight = _add_blocks(sums, row, 3)
        for k in range(3):
            result[k, row] = _add_blocks(sums, row, k) / total_weight if total_weight else 0.0
    return result


@compile_kernel
def _sum_metrics(openmp: Any, pixels: Any, index: Any, alpha: Any, beta: Any, bounds: Any, spread: Any) -> Any:
    block_count, use_parallel = _plan_blocks(pixels, index)
    sums = np.empty((len(index), 10, block_count), np.float32)
    arguments = pixels, index, alpha, beta, bounds, spread, sums
    _sum_metric_blocks(openmp, use_parallel, block_count * len(index), arguments)
    result = np.empty((len(index), 10))
    for row in range(len(index)):
        for k in range(10):
            result[row, k] = _add_blocks(sums, row, k)
    return result
