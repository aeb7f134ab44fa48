"""The depth loss and metrics on CUDA: one kernel sums each tile of pixels, and a second reduces each image's tiles."""

# Triton interprets annotations as its own types, so tensor and scalar parameters of kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...constants import EPSILON
from .. import reference
from ..pixel_batch import Pixels

TILE_SIZE, TILE_WARPS = 2048, 2
"""Pixels and warps per program. Few warps minimise the cost of the reductions."""
SINGLE_TILE_WARPS = 8
"""An image of one tile, such as a sketch, is latency-bound and finishes sooner on more warps."""
INTERPRETED, LOG_2 = map(tl.constexpr, (triton.knobs.runtime.interpret, math.log(2)))
MIN_INVERSE, LOG10_E, DELTA1, DELTA2, DELTA3 = map(tl.constexpr, (EPSILON, reference.LOG10_E, *reference.DELTAS))

_compiled_kernels: dict[tuple, Any] = {}


def compute_loss_and_gradient(pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor, relative: bool) -> Tensor:
    result = alpha.new_empty((3, index.shape[0]))
    _reduce_images(_sum_loss_tile, _reduce_loss_tiles, 4, relative, pixels, result, index, alpha, beta, relative)
    return result


def compute_metrics(
    pixels: Pixels,
    index: Tensor,
    alpha: Tensor,
    beta: Tensor,
    min_depth: float,
    max_depth: float,
    spread: Tensor | None,
) -> Tensor:
    result = alpha.new_empty((index.shape[0], 10), dtype=torch.float64)
    arguments = index, alpha, beta, *reference.compute_inverse_range(min_depth, max_depth), spread
    _reduce_images(_sum_metric_tile, _reduce_metric_tiles, 10, spread is None, pixels, result, *arguments)
    return result


def _reduce_images(
    sum_tile, reduce_tiles, term_count: int, variant: bool, pixels: Pixels, result: Tensor, index: Tensor, *arguments
) -> None:
    """Launch `sum_tile` on every tile of every indexed image, then `reduce_tiles` into `result`.

    `variant` identifies the compile-time constants among `arguments`, the remaining arguments of `sum_tile`.
    """
    alignment, row_count = pixels.alignment, index.shape[0]
    tile_count = -(-(pixels.longest + alignment) // TILE_SIZE)
    padded_count = 1 << (tile_count - 1).bit_length()
    sums = result.new_empty((row_count, term_count, tile_count), dtype=torch.float32)
    weight, warp_count = pixels.weight, TILE_WARPS if tile_count > 1 else SINGLE_TILE_WARPS
    images = pixels.y, pixels.depth, weight, pixels.start, pixels.count, pixels.per_metre, pixels.start.shape[0]
    with torch.cuda.device(device_index := result.get_device()):
        tile_key = term_count, device_index, variant, pixels.layout, index.dtype, TILE_SIZE
        tile_arguments = *images, tile_count, sums, index, *arguments, alignment, TILE_SIZE
        _launch_kernel(sum_tile, tile_key, row_count * tile_count, warp_count, tile_arguments)
        row_key = term_count, device_index, padded_count
        _launch_kernel(reduce_tiles, row_key, row_count, 4, (sums, result, row_count, tile_count, padded_count))


def _launch_kernel(kernel, key: tuple, program_count: int, warp_count: int, arguments: tuple) -> None:
    """Launch `kernel`, skipping Triton's argument analysis, which takes longer than a batch of 8 maps does.

    `key` must identify the kernel, the device, and everything that Triton specialises `arguments` on.
    """
    if (compiled := _compiled_kernels.get(key := (key, warp_count))) is None:
        _compiled_kernels[key] = kernel[(program_count,)](*arguments, num_warps=warp_count, enable_fp_fusion=True)
    else:
        compiled[program_count, 1, 1](*arguments)


@triton.jit
def _compute_reciprocal(x):
    """1 / x to 1 ulp in one instruction. Triton's division takes six."""
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _compute_log(x):
    """log(x) to about 2e-7 in two instructions. Triton's takes twenty."""
    if INTERPRETED:
        return tl.log(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * LOG_2


_UNSPECIALIZED = ["starts", "counts", "per_metres", "image_count", "tile_count", "index", "alpha", "beta"]


# fmt: off
@triton.jit
def _load_tile(
    ys, depths, weights, starts, counts, per_metres, image_count, image, tile, ALIGN: tl.constexpr, TILE: tl.constexpr
):
    """Return Y, the ground truth in metres and the weight of one tile. Invalid pixels are finite, with weight 0."""
    in_range = (image >= 0) & (image < image_count)
    start, count = tl.load(starts + image, in_range, 0), tl.load(counts + image, in_range, 0)
    # Vector loads need aligned addresses and masks, so up to ALIGN extra pixels are loaded at each end and masked.
    base = tl.multiple_of(start // ALIGN * ALIGN + tile.to(tl.int64) * TILE, ALIGN)
    begin, end = tl.maximum(start - base, 0).to(tl.int32), tl.minimum(start + count - base, TILE).to(tl.int32)
    offset = tl.arange(0, TILE)
    mask = tl.max_constancy(offset // ALIGN * ALIGN < end, ALIGN)
    y = tl.load(ys + base + offset, mask, 0).to(tl.float32)
    truth = tl.load(depths + base + offset, mask, 0).to(tl.float32)
    weight = 1.0 if weights is None else tl.load(weights + base + offset, mask, 0)
    if (begin > 0) | (end < TILE):
        truth = tl.where((offset >= begin) & (offset < end), truth, 0.0)
    valid = truth > 0
    unit = 1 / tl.load(per_metres + image, in_range, 1)
    invalid_weight = tl.where(in_range, 0.0, float("nan"))  # a kernel cannot raise IndexError
    return tl.where(valid, y, 0.0), tl.where(valid, truth * unit, 1.0), tl.where(valid, weight, invalid_weight)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _sum_loss_tile(
    ys, depths, weights, starts, counts, per_metres, image_count, tile_count, sums, index, alpha, beta,
    RELATIVE: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):
    row, tile = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    y, truth, weight = _load_tile(
        ys, depths, weights, starts, counts, per_metres, image_count, tl.load(index + row), tile, ALIGN, TILE
    )
    inverse = tl.load(alpha + row) * y + tl.load(beta + row)
    depth = _compute_reciprocal(tl.maximum(inverse, MIN_INVERSE, tl.PropagateNan.ALL))
    residual, scale = truth - depth, weight * _compute_reciprocal(truth) if RELATIVE else weight
    slope = tl.where((inverse < MIN_INVERSE) | (residual == 0), 0.0, scale * depth * depth)
    slope = tl.where(residual < 0, -slope, slope)
    terms = scale * tl.abs(residual), slope * y, slope, weight
    for k in tl.static_range(4):
        tl.store(sums + (row.to(tl.int64) * 4 + k) * tile_count + tile, tl.sum(terms[k]))


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "spread"])
def _sum_metric_tile(
    ys, depths, weights, starts, counts, per_metres, image_count, tile_count, sums, index, alpha, beta,
    min_inverse, max_inverse, spread, ALIGN: tl.constexpr, TILE: tl.constexpr,
):
    row, tile = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    y, truth, weight = _load_tile(
        ys, depths, weights, starts, counts, per_metres, image_count, tl.load(index + row), tile, ALIGN, TILE
    )
    inverse = tl.clamp(tl.load(alpha + row) * y + tl.load(beta + row), min_inverse, max_inverse, tl.PropagateNan.ALL)
    depth = _compute_reciprocal(inverse)
    quotient = depth * _compute_reciprocal(truth)
    ratio = tl.maximum(quotient, inverse * truth)
    error, log_error = depth - truth, _compute_log(ratio)
    if spread is None:
        half_width = tl.full((TILE,), float("nan"), tl.float32)
    else:
        spread += 3 * row
        half_width = tl.load(spread) + tl.load(spread + 1) * depth + tl.load(spread + 2) * inverse
    terms = (
        tl.abs(quotient - 1), error * error, log_error * log_error, log_error * LOG10_E,
        ratio < DELTA1, ratio < DELTA2, ratio < DELTA3, log_error <= half_width, 2 * half_width, 1.0,
    )
    for k in tl.static_range(10):
        tl.store(sums + (row.to(tl.int64) * 10 + k) * tile_count + tile, tl.sum(weight * terms[k]))


@triton.jit
def _sum_tiles(sums, tile_count, TERMS: tl.constexpr, PADDED_TERMS: tl.constexpr, PADDED_TILES: tl.constexpr):
    """Return the float64 total of each term of this program's row, and the last of them, which is the total weight."""
    term, tile = tl.arange(0, PADDED_TERMS), tl.arange(0, PADDED_TILES)[None, :]
    sums += (tl.program_id(0).to(tl.int64) * TERMS + term[:, None]) * tile_count + tile
    totals = tl.sum(tl.load(sums, (term[:, None] < TERMS) & (tile < tile_count), 0).to(tl.float64), 1)
    return totals, tl.sum(tl.where(term == TERMS - 1, totals, 0.0))


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def _reduce_loss_tiles(sums, result, row_count, tile_count, PADDED_TILES: tl.constexpr):
    term = tl.arange(0, 4)
    totals, weight = _sum_tiles(sums, tile_count, 4, 4, PADDED_TILES)
    means = totals / tl.where(weight == 0, 1.0, weight)
    tl.store(result + term * row_count + tl.program_id(0), means.to(tl.float32), term < 3)


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def _reduce_metric_tiles(sums, result, row_count, tile_count, PADDED_TILES: tl.constexpr):
    """Equivalent to `reference.normalize_metric_sums`."""
    term = tl.arange(0, 16)
    totals, weight = _sum_tiles(sums, tile_count, 10, 16, PADDED_TILES)
    values = tl.where(term == 9, totals, totals / weight)
    values = tl.where((term == 1) | (term == 2), tl.sqrt(values), values)
    log_width = tl.sum(tl.where(term == 8, values, 0.0))
    values += tl.where(term == 7, tl.where(log_width == log_width, 0.0, log_width), 0.0)  # NaN without an interval
    tl.store(result + tl.program_id(0).to(tl.int64) * 10 + term, values, term < 10)
# fmt: on
