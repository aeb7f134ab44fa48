"""Fused attention for processors with AVX-512 bf16, where torch's kernel is no faster in bfloat16 than in float32.

An online softmax makes one pass over the keys, so the N x N scores are never stored, and they stay in float32. Each
block has 64 queries across the vector lanes: the softmax then needs no horizontal reduction, and `_multiply_tile`
computes both matrix products. A "pair" is two bfloat16 values in a uint32, low half first: the operand of `vdpbf16ps`.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import carray
from numba.core import cgutils
from numpy import float32 as f32
from numpy import uint32 as u32
from torch import Tensor

from ...kernels.cpu.intrinsics import F32, I32, allocate_on_stack, compile_kernel, intrinsic
from ...kernels.cpu.parallel import get_openmp_context, parallelize_dynamic

HEAD_DIM = 64
"""The head dimension of every DINOv2 and of ViT-B."""
BLOCK_QUERIES = BLOCK_KEYS = 64
"""The size of a block of scores. It and its operands stay in the first-level cache."""
PAIR_COUNT = HEAD_DIM // 2
"""Pairs along the summed dimension of either product, which requires BLOCK_KEYS == HEAD_DIM."""
TILE_ROWS, LANE_COUNT = 4, 16
LOGIT_SCALE = np.float32(HEAD_DIM**-0.5 / np.log(2))
"""Converts a dot product to a base-2 logit."""
HIGH_HALF_MASK = np.uint32(0xFFFF0000)
MASKED_SCORE = np.float32(-1e30)
"""A score whose softmax weight is zero."""

_FLOAT_VECTOR, _PAIR_VECTOR = ir.VectorType(F32, LANE_COUNT), ir.VectorType(I32, LANE_COUNT)
# Unlike the other kernels' options, these omit "reassoc", which would cancel the rounding in `_compute_exp2`.
_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
_compile_subroutine = numba.njit(**_OPTIONS)
_compile_inline = numba.njit(inline="always", **_OPTIONS)


def attend_bf16(qkv: Tensor, head_count: int) -> Tensor:
    """bfloat16 (B, N, 3 * heads * 64) -> (B, N, heads * 64). The result does not depend on the number of threads."""
    batch_size, token_count, _ = qkv.shape
    out = qkv.new_empty(batch_size, token_count, head_count * HEAD_DIM)
    pairs, results = (x.view(torch.uint32).unflatten(2, (-1, PAIR_COUNT)).numpy() for x in (qkv.contiguous(), out))
    keys, values = np.zeros((2, head_count, -(-token_count // BLOCK_KEYS), BLOCK_KEYS, PAIR_COUNT), u32)
    for image in range(batch_size):
        _compute_attention(get_openmp_context(), (pairs[image], keys, values, values.view(np.uint16), results[image]))
    return out


def _emit_pair_product(context: Any, builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Return the float32 vector `total` plus, in each lane, the dot product of the pairs in `left` and `right`."""
    if "+avx512bf16" in context.codegen().magic_tuple()[2]:
        # Declared on int32, because llvmlite has no bfloat type. LLVM upgrades that older signature when parsing.
        function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR, _PAIR_VECTOR, _PAIR_VECTOR])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(function, [total, left, right])
    # LLVM aborts the process if its target lacks the instruction, as with NUMBA_CPU_NAME=generic.
    for extract_half, operand in (builder.and_, int(HIGH_HALF_MASK)), (builder.shl, 16):
        halves = (extract_half(pairs, _PAIR_VECTOR([operand] * LANE_COUNT)) for pairs in (left, right))
        total = builder.fadd(total, builder.fmul(*(builder.bitcast(half, _FLOAT_VECTOR) for half in halves)))
    return total


@intrinsic
def _multiply_tile(typing: Any, c: Any, scale: Any, a: Any, b: Any, head: Any, block: Any, row: Any) -> Any:
    """Compute TILE_ROWS rows, starting at `row`, of c = c * scale + a[head, block] @ b in registers.

    `c` (., 64) and `scale` (64,) are float32; `a` (., ., 64, 32) and `b` (32, 64) are pairs. A `scale` of None means 0.
    All arrays except `a` must have the alignment of `allocate_on_stack`. `a` is indexed here, because a view of it
    would make the threads contend for its reference count.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_pointer(argument: int, value_type: Any, *indices: Any) -> Any:
            array_type = signature.args[argument]
            array = context.make_array(array_type)(context, builder, args[argument])
            element = cgutils.get_item_pointer(context, builder, array_type, array, indices)
            return builder.bitcast(element, value_type.as_pointer())

        rows = [builder.add(args[6], cgutils.intp_t(i)) for i in range(TILE_ROWS)]
        offsets = [cgutils.intp_t(offset) for offset in range(0, BLOCK_QUERIES, LANE_COUNT)]
        targets = {
            (i, j): get_pointer(0, _FLOAT_VECTOR, rows[i], offsets[j])
            for i in range(TILE_ROWS)
            for j in range(len(offsets))
        }
        sums = {key: cgutils.alloca_once_value(builder, _FLOAT_VECTOR(None)) for key in targets}
        if scale != numba.none:
            for (i, j), target in targets.items():
                previous, factor = builder.load(target), builder.load(get_pointer(1, _FLOAT_VECTOR, offsets[j]))
                builder.store(builder.fmul(previous, factor), sums[i, j])
        with cgutils.for_range(builder, cgutils.intp_t(PAIR_COUNT)) as step:
            columns = [builder.load(get_pointer(3, _PAIR_VECTOR, step.index, offset)) for offset in offsets]
            for i in range(TILE_ROWS):
                pair = builder.load(get_pointer(2, I32, args[4], args[5], rows[i], step.index))
                pair = builder.insert_element(_PAIR_VECTOR(None), pair, I32(0))
                pair = builder.shuffle_vector(pair, pair, _PAIR_VECTOR(None))  # broadcasts lane 0
                for j, column in enumerate(columns):
                    total = _emit_pair_product(context, builder, builder.load(sums[i, j]), pair, column)
                    builder.store(total, sums[i, j])
        for key, target in targets.items():
            builder.store(builder.load(sums[key]), target)

    return numba.void(c, scale, a, b, numba.int64, numba.int64, numba.int64), generate_code


@_compile_inline
def _compute_exp2(x: Any) -> Any:
    """Return the float32 bits of 2 ** x for x <= 0, truncated to bfloat16 precision."""
    x = max(x, f32(-100))
    rounded = f32(x + f32(1.5 * 2**23))  # its low bits are round(x)
    f = x - (rounded - f32(1.5 * 2**23))
    power = f32(f32(1) + f * (f32(0.69328293) + f * (f32(0.24221097) + f * f32(0.05500893))))
    return u32((power.view(u32) + (rounded.view(u32) << u32(23))) & HIGH_HALF_MASK)


@_compile_inline
def _update_online_softmax(scores: Any, weights: Any, running_max: Any, total: Any, correction: Any) -> None:
    """Convert a block of scores to pairs of weights, and update each query's running maximum and total.

    `correction` receives the factor that rescales the earlier sums to the new maximum.
    """
    for q in range(BLOCK_QUERIES):
        correction[q] = running_max[q]
    for key in range(0, BLOCK_KEYS, 4):
        for q in range(BLOCK_QUERIES):
            max_score = max(max(scores[key, q], scores[key + 1, q]), max(scores[key + 2, q], scores[key + 3, q]))
            running_max[q] = max(running_max[q], np.ceil(max_score * LOGIT_SCALE))
    for q in range(BLOCK_QUERIES):
        correction[q] = u32(_compute_exp2(correction[q] - running_max[q])).view(f32)  # exact, as maxima are integers
        total[q] *= correction[q]
    for pair in range(BLOCK_KEYS // 2):
        for q in range(BLOCK_QUERIES):
            first = u32(_compute_exp2(scores[2 * pair, q] * LOGIT_SCALE - running_max[q]))
            second = u32(_compute_exp2(scores[2 * pair + 1, q] * LOGIT_SCALE - running_max[q]))
            total[q] += first.view(f32) + second.view(f32)
            weights[pair, q] = first >> u32(16) | second


@parallelize_dynamic
@_compile_subroutine
def _pack_head(head: int, args: Any) -> None:
    """Copy one head's keys and transposed values into blocks of (64, PAIR_COUNT) pairs."""
    qkv, keys, _, halves, out = args
    token_count, head_count, _ = out.shape
    for n in range(token_count):
        block, key = divmod(n, BLOCK_KEYS)
        for d in range(PAIR_COUNT):
            keys[head, block, key, d] = qkv[n, head_count + head, d]
            halves[head, block, 2 * d, key] = qkv[n, 2 * head_count + head, d] & 0xFFFF
            halves[head, block, 2 * d + 1, key] = qkv[n, 2 * head_count + head, d] >> 16


@parallelize_dynamic
@_compile_subroutine
def _compute_query_block(item: int, args: Any) -> None:
    """Compute one block of one head's queries. `qkv` (N, 3 * heads, 32) and `out` (N, heads, 32) are pairs."""
    qkv, keys, values, _, out = args
    token_count, block_count = len(out), keys.shape[1]
    head, start = item // block_count, item % block_count * BLOCK_QUERIES
    queries = carray(allocate_on_stack(u32), (PAIR_COUNT, BLOCK_QUERIES))
    weights = carray(allocate_on_stack(u32), (PAIR_COUNT, BLOCK_QUERIES))
    scores = carray(allocate_on_stack(f32), (BLOCK_KEYS, BLOCK_QUERIES))
    sums = carray(allocate_on_stack(f32), (HEAD_DIM, BLOCK_QUERIES))
    running_max = carray(allocate_on_stack(f32), BLOCK_QUERIES)
    total = carray(allocate_on_stack(f32), BLOCK_QUERIES)
    correction = carray(allocate_on_stack(f32), BLOCK_QUERIES)
    for q in range(BLOCK_QUERIES):
        running_max[q], total[q] = MASKED_SCORE, 0
        for d in range(PAIR_COUNT):
            queries[d, q] = qkv[min(start + q, token_count - 1), head, d]
    for d in range(HEAD_DIM):
        for q in range(BLOCK_QUERIES):
            sums[d, q] = 0
    for block in range(block_count):
        for row in range(0, BLOCK_KEYS, TILE_ROWS):
            _multiply_tile(scores, None, keys, queries, head, block, row)
        for padding in range(token_count - block * BLOCK_KEYS, BLOCK_KEYS):
            for q in range(BLOCK_QUERIES):
                scores[padding, q] = MASKED_SCORE
        _update_online_softmax(scores, weights, running_max, total, correction)
        for row in range(0, HEAD_DIM, TILE_ROWS):
            _multiply_tile(sums, correction, values, weights, head, block, row)
    for d in range(PAIR_COUNT):  # divide, round to pairs, and reuse `weights` as the buffer for the transpose
        for q in range(BLOCK_QUERIES):
            low, high = f32(sums[2 * d, q] / total[q]), f32(sums[2 * d + 1, q] / total[q])
            weights[d, q] = (low.view(u32) + 0x8000) >> 16 | (high.view(u32) + 0x8000) & HIGH_HALF_MASK
    for q in range(min(BLOCK_QUERIES, token_count - start)):
        for d in range(PAIR_COUNT):
            out[start + q, head, d] = weights[d, q]


@compile_kernel
def _compute_attention(openmp: Any, args: Any) -> None:
    head_count, block_count = args[1].shape[:2]
    _pack_head(openmp, True, head_count, args)
    _compute_query_block(openmp, True, head_count * block_count, args)
