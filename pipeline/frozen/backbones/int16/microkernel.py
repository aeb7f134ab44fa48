"""The register-blocked product and the elementary functions that the kernels share.

Two int16 values that are adjacent along the summed dimension form one int32 "pair", the operand of `vpmaddwd`. The
right-hand matrix is stored in panels of (pair count, PANEL_WIDTH) pairs.
"""

from collections.abc import Sequence

from .jit import (
    FLOAT32_VECTOR,
    INT16_VECTOR,
    INT32_VECTOR,
    LANE_COUNT,
    Expression,
    KernelBuilder,
    Pointer,
    Variable,
)

TILE_HEIGHT = 6
PANEL_WIDTH = 2 * LANE_COUNT
"""A tile's 12 sums, two panel vectors, one broadcast and one product fill AVX2's 16 registers."""
VECTOR_OFFSETS = (0, LANE_COUNT)
UNROLL_COUNT = 2
"""Pair counts must be multiples of this. With more unrolling, LLVM reorders the sums and spills registers."""

EXP2_QUARTIC = (0.0095605591, 0.0559174552, 0.2402498378, 0.6931219172, 0.9999991889)
EXP2_CUBIC = (0.0550891058, 0.2426070639, 0.6932764483, 0.9999287632)
"""Fitted to 2 ** x on [-0.5, 0.5], with relative errors below 3e-6 and 8e-5. Highest degree first."""
GELU_COEFFICIENTS = (-3.28937467e-06, 8.92644093e-05, 3.55099305e-04, -0.105218346, -2.30204814)
"""The coefficients of the polynomial P for which x / (1 + 2 ** (x P(x ** 2))) is within 4e-6 of GELU."""

Tile = list[list[Variable]]


def make_tile(builder: KernelBuilder) -> Tile:
    """Return zeroed int32 sums for TILE_HEIGHT rows of PANEL_WIDTH columns."""
    return [[builder.make_variable(INT32_VECTOR, 0) for _ in VECTOR_OFFSETS] for _ in range(TILE_HEIGHT)]


def accumulate_tile(
    builder: KernelBuilder,
    tile: Tile,
    rows: Sequence[Pointer],
    panel: Pointer,
    pair_count: Expression | int,
    pair_stride: int = 1,
) -> None:
    """Add the product of `rows`, whose pairs are `pair_stride` apart, and `panel` to `tile`."""
    for start in builder.emit_loop(pair_count, UNROLL_COUNT):
        row_starts, panel_start = [row + start * pair_stride for row in rows], panel + start * PANEL_WIDTH
        for step in range(UNROLL_COUNT):
            columns = [panel_start.load_vector(step * PANEL_WIDTH + offset) for offset in VECTOR_OFFSETS]
            columns = [column.emit_cast("bitcast", INT16_VECTOR) for column in columns]
            for row, sums in zip(row_starts, tile, strict=True):
                pair = row.load_scalar(step * pair_stride).broadcast_scalar().emit_cast("bitcast", INT16_VECTOR)
                for column, total in zip(columns, sums, strict=True):
                    total.value += pair.call_intrinsic("llvm.x86.avx2.pmadd.wd", INT32_VECTOR, column)


def store_tile(tile: Tile, target: Pointer) -> None:
    """Write `tile` as TILE_HEIGHT consecutive rows of PANEL_WIDTH sums."""
    for row, vectors in enumerate(tile):
        for offset, total in zip(VECTOR_OFFSETS, vectors, strict=True):
            target.store_value(row * PANEL_WIDTH + offset, total.value)


def evaluate_polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def compute_exp2(x: Expression, coefficients: Sequence[float] = EXP2_QUARTIC) -> Expression:
    """Return 2 ** x for x <= 100. Results below 2 ** -60 are clamped, to avoid slow subnormal numbers."""
    x = x.clamp_min(-60.0)
    exponent = x.round_to_int()
    mantissa = evaluate_polynomial(x - exponent.to_float(), coefficients)
    return (mantissa.emit_cast("bitcast", INT32_VECTOR) + (exponent << 23)).emit_cast("bitcast", FLOAT32_VECTOR)


def compute_gelu(x: Expression) -> Expression:
    return x / (compute_exp2((x * evaluate_polynomial(x * x, GELU_COEFFICIENTS)).clamp_max(40.0)) + 1.0)
