"""Attention with int16 products and an online softmax in float32.

A task takes PANEL_WIDTH queries of one head across the vector lanes, so the softmax needs no horizontal reduction.
It passes once over the keys, in blocks whose scores stay in the first-level cache.
"""

import math

import torch
from torch import Tensor

from .jit import (
    FLOAT32,
    FLOAT32_VECTOR,
    INT32,
    INT32_VECTOR,
    LANE_COUNT,
    Expression,
    KernelBuilder,
    Pointer,
    define_kernel,
)
from .microkernel import (
    EXP2_CUBIC,
    PANEL_WIDTH,
    TILE_HEIGHT,
    VECTOR_OFFSETS,
    accumulate_tile,
    compute_exp2,
    make_tile,
    store_tile,
)
from .quantization import compute_scales, quantize_rows

HEAD_DIM = 64
HEAD_PAIRS = HEAD_DIM // 2
BLOCK_KEYS = 96
VALUE_WIDTH = 66
"""HEAD_DIM rounded up to whole tiles. Column HEAD_DIM, 1 except for padding, sums to the softmax denominator."""
WEIGHT_BITS = 12
MAX_VALUE = 2 ** (31 - WEIGHT_BITS) // BLOCK_KEYS - 2
"""The largest quantized value for which a block's weighted sum fits in int32."""


@define_kernel(values=FLOAT32, scales=FLOAT32, packed=INT32)
def _pack_values(
    builder: KernelBuilder,
    task: Expression,
    values: Pointer,
    scales: Pointer,
    packed: Pointer,
    token_count: Expression,
    token_stride: Expression,
    pair_count: Expression,
) -> None:
    """Quantize the values of head `task` to (pair_count, VALUE_WIDTH) pairs of consecutive keys."""
    for pair in builder.emit_loop((token_count + 1) // 2):
        target = packed + (task * pair_count + pair) * VALUE_WIDTH
        has_second = (token_count - pair * 2 - 1).clamp_max(1)
        first = values + pair * 2 * token_stride + task * HEAD_DIM
        flag = has_second.emit_cast("trunc", INT32)
        target.store_value(HEAD_DIM, (flag << 16) | 1)
        for column in builder.emit_loop(HEAD_DIM, LANE_COUNT):
            scale = scales.load_vector(task * HEAD_DIM + column)
            low = (first.load_vector(column) / scale).round_to_int()
            high = (first.load_vector(has_second * token_stride + column) / scale).round_to_int() * flag
            target.store_value(column, (high << 16) | (low & 0xFFFF))


def _emit_block_scores(builder: KernelBuilder, keys: Pointer, queries: Pointer, scores: Pointer) -> None:
    """Write the int32 `scores` (BLOCK_KEYS, PANEL_WIDTH) of one block of `keys`."""
    for start in builder.emit_loop(BLOCK_KEYS, TILE_HEIGHT):
        tile, first_key = make_tile(builder), keys + start * HEAD_PAIRS
        accumulate_tile(builder, tile, [first_key + i * HEAD_PAIRS for i in range(TILE_HEIGHT)], queries, HEAD_PAIRS)
        store_tile(tile, scores + start * PANEL_WIDTH)


def _emit_block_weights(
    builder: KernelBuilder, scores: Pointer, logit_scale: Expression, weights: Pointer
) -> Expression:
    """Write the softmax numerators of one vector of queries as pairs, and return the block's largest base-2 logit.

    They are relative to that logit, so a block far below an attention sink keeps its WEIGHT_BITS of precision.
    """
    maximum = builder.make_variable(INT32_VECTOR, -(2**31))
    for key in builder.emit_loop(BLOCK_KEYS, 4):
        first, second, third, fourth = ((scores + key * PANEL_WIDTH).load_vector(i * PANEL_WIDTH) for i in range(4))
        maximum.value = maximum.value.clamp_min(first.clamp_min(second).clamp_min(third.clamp_min(fourth)))
    for pair in builder.emit_loop(BLOCK_KEYS // 2):
        differences = [(scores + pair * 2 * PANEL_WIDTH).load_vector(i * PANEL_WIDTH) - maximum.value for i in (0, 1)]
        exponents = [difference.to_float() * logit_scale + WEIGHT_BITS for difference in differences]
        low, high = (compute_exp2(exponent, EXP2_CUBIC).round_to_int() for exponent in exponents)
        weights.store_value(pair * PANEL_WIDTH, (high << 16) | low)
    return maximum.value.to_float() * logit_scale


@define_kernel(queries=INT32, keys=INT32, values=INT32, logit_scales=FLOAT32, value_scales=FLOAT32, output=FLOAT32)
def _attend_queries(
    builder: KernelBuilder,
    task: Expression,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    logit_scales: Pointer,
    value_scales: Pointer,
    output: Pointer,
    token_count: Expression,
    padded_count: Expression,
    head_count: Expression,
) -> None:
    """`queries` and `keys` are (heads, padded_count, HEAD_PAIRS), and `output` is (token_count, heads, HEAD_DIM)."""
    panel_count = (token_count + (PANEL_WIDTH - 1)) // PANEL_WIDTH
    head, first_query = task // panel_count, task % panel_count * PANEL_WIDTH
    head_start = head * padded_count
    query_panel = builder.allocate_array(INT32, HEAD_PAIRS * PANEL_WIDTH)
    for lane in builder.emit_loop(PANEL_WIDTH):
        for pair in builder.emit_loop(HEAD_PAIRS):
            query = queries + (head_start + first_query + lane) * HEAD_PAIRS
            query_panel.store_value(pair * PANEL_WIDTH + lane, query.load_scalar(pair))
    scores = builder.allocate_array(INT32, BLOCK_KEYS * PANEL_WIDTH)
    weights = builder.allocate_array(INT32, BLOCK_KEYS // 2 * PANEL_WIDTH)
    sums = builder.allocate_array(FLOAT32, VALUE_WIDTH * PANEL_WIDTH)
    for index in builder.emit_loop(VALUE_WIDTH * PANEL_WIDTH, LANE_COUNT):
        sums.store_value(index, builder.make_constant(FLOAT32_VECTOR, 0.0))
    running_maxima = [builder.make_variable(FLOAT32_VECTOR, -1e30) for _ in VECTOR_OFFSETS]
    old_factors, new_factors = (builder.allocate_array(FLOAT32, PANEL_WIDTH) for _ in range(2))

    for first_key in builder.emit_loop(padded_count, BLOCK_KEYS):
        _emit_block_scores(builder, keys + (head_start + first_key) * HEAD_PAIRS, query_panel, scores)
        for offset, running_maximum in zip(VECTOR_OFFSETS, running_maxima, strict=True):
            logit_scale = logit_scales.load_vector(head_start + first_query + offset)
            block_maximum = _emit_block_weights(builder, scores + offset, logit_scale, weights + offset)
            maximum = block_maximum.clamp_min(running_maximum.value)
            old_factors.store_value(offset, compute_exp2(running_maximum.value - maximum))
            new_factors.store_value(offset, compute_exp2(block_maximum - maximum))
            running_maximum.value = maximum
        for start in builder.emit_loop(VALUE_WIDTH, TILE_HEIGHT):
            tile, first_column = make_tile(builder), values + (head_start + first_key) // 2 * VALUE_WIDTH + start
            columns = [first_column + i for i in range(TILE_HEIGHT)]
            accumulate_tile(builder, tile, columns, weights, BLOCK_KEYS // 2, VALUE_WIDTH)
            for row, vectors in enumerate(tile):
                for offset, total in zip(VECTOR_OFFSETS, vectors, strict=True):
                    target = sums + start * PANEL_WIDTH + (row * PANEL_WIDTH + offset)
                    addend = total.value.to_float() * new_factors.load_vector(offset)
                    target.store_value(0, target.load_vector() * old_factors.load_vector(offset) + addend)

    for lane in builder.emit_loop((token_count - first_query).clamp_max(PANEL_WIDTH)):
        target = output + ((first_query + lane) * head_count + head) * HEAD_DIM
        reciprocal = builder.make_constant(FLOAT32, 1.0) / sums.load_scalar(lane + HEAD_DIM * PANEL_WIDTH)
        for column in builder.emit_loop(HEAD_DIM):
            scale = value_scales.load_scalar(head * HEAD_DIM + column) * reciprocal
            target.store_value(column, sums.load_scalar(column * PANEL_WIDTH + lane) * scale)


def attend_int16(qkv: Tensor, head_count: int) -> Tensor:
    """Apply softmax attention to float32 `qkv` (B, N, 3 * head_count * 64). Return (B, N, head_count * 64)."""
    batch_size, token_count, _ = qkv.shape
    padded_count = -(-token_count // BLOCK_KEYS) * BLOCK_KEYS
    # Padding repeats the last token, so it cannot raise a block's maximum. Its values are zero.
    token_indices = torch.arange(padded_count, device=qkv.device).clamp_(max=token_count - 1)
    row_indices = (token_indices * 3 * head_count + torch.arange(2 * head_count, device=qkv.device)[:, None]).flatten()
    output = qkv.new_empty(batch_size, token_count, head_count * HEAD_DIM)
    for tokens, result in zip(qkv.contiguous().view(batch_size, token_count, 3, -1), output, strict=True):
        rows = tokens.view(-1, HEAD_DIM).index_select(0, row_indices)
        scales = compute_scales(rows).view(2, head_count, padded_count)
        scales[1] = scales[1].amax(1, keepdim=True)  # keys share a scale, so integer scores are comparable
        queries, keys = quantize_rows(rows, scales.flatten()).chunk(2)
        value_scales = tokens[:, 2].abs().amax(0).clamp_(min=1e-15).div_(MAX_VALUE)
        values = qkv.new_zeros(head_count, padded_count // 2, VALUE_WIDTH, dtype=torch.int32)
        _pack_values(
            head_count,
            values=tokens[:, 2],
            scales=value_scales,
            packed=values,
            token_count=token_count,
            token_stride=tokens.stride(0),
            pair_count=padded_count // 2,
        )
        _attend_queries(
            head_count * -(-token_count // PANEL_WIDTH),
            queries=queries,
            keys=keys,
            values=values,
            logit_scales=scales[0] * scales[1] * (HEAD_DIM**-0.5 / math.log(2)),
            value_scales=value_scales,
            output=result,
            token_count=token_count,
            padded_count=padded_count,
            head_count=head_count,
        )
    return output
