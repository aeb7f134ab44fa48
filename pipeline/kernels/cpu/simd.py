"""A vector of 16 float32 values for Numba, for loops too short or too wide for the compiler to vectorise well.

LLVM lowers it to the processor's vector registers. Arithmetic takes a vector on the left and a vector or a float32 on
the right. Offsets count elements from the start of a contiguous array, and are not bounds-checked.
"""

import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from .intrinsics import F32, I32, intrinsic

LANES = 16
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""With AVX-512, a vector occupies one of 32 registers and masked loads are fast."""
_VECTOR, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class VectorType(types.Type):
    """The Numba type of the vector."""


vector = VectorType("float32x16")
register_model(VectorType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, _VECTOR))


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    """Return `value` in every lane, unless it is already a vector."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _call_intrinsic(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    value_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), args, fastmath=fastmath)


def _get_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _VECTOR.as_pointer())


def _iterate_masks(builder: Any, count: Any) -> Iterator[Any]:
    """Yield the mask of the first `count` lanes, once in each branch of the code that must use it."""
    count = builder.trunc(count, I32)
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), _broadcast_scalar(builder, count))
    if HAS_AVX512:
        yield mask
        return
    # Without AVX-512 masks are slow. LLVM removes a constant mask, so full vectors get a separate branch.
    with builder.if_else(builder.icmp_signed(">=", count, I32(LANES)), likely=True) as (full, partial):
        with full:
            yield mask.type([1] * LANES)
        with partial:
            yield mask


def _define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda typing: lambda a, b: vector if a == vector and b in (vector, types.float32) else None)

    @lower_builtin(symbol, VectorType, types.Any)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], _broadcast_scalar(builder, args[1]), flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def load_vector(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load up to `count` values from `offset`. The remaining lanes are zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, result = _get_address(context, builder, signature, args), cgutils.alloca_once(builder, _VECTOR)
        for mask in _iterate_masks(builder, args[2]):
            values = _call_intrinsic(
                builder, "llvm.masked.load.v16f32.p0", _VECTOR, address, I32(4), mask, _VECTOR(None)
            )
            builder.store(values, result)
        return builder.load(result)

    return vector(array, types.int64, types.int64), generate_code


@intrinsic
def store_vector(typing: Any, array: Any, offset: Any, count: Any, values: Any) -> Any:
    """Store up to `count` values at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, signature, args)
        for mask in _iterate_masks(builder, args[2]):
            _call_intrinsic(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), args[3], address, I32(4), mask)

    return types.none(array, types.int64, types.int64, vector), generate_code


@intrinsic
def prefetch_line(typing: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at `offset`, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, signature, args)
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.none(array, types.int64), generate_code


@intrinsic
def allocate_zeros(typing: Any, size: Any) -> Any:
    """Return a pointer to a constant number of zero vectors. They stay in registers if loops over them unroll."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer = cgutils.alloca_once_value(builder, ir.ArrayType(_VECTOR, size.literal_value)(None))
        return builder.bitcast(buffer, _VECTOR.as_pointer())

    return (types.CPointer(vector)(size), generate_code) if isinstance(size, types.IntegerLiteral) else None


@intrinsic
def compute_sqrt(typing: Any, values: Any) -> Any:
    return vector(vector), lambda context, builder, signature, args: _call_intrinsic(
        builder, "llvm.sqrt.v16f32", _VECTOR, *args
    )


@intrinsic
def sum_lanes(typing: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_intrinsic(
            builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(-0.0), args[0], fastmath=("reassoc",)
        )

    return types.float32(vector), generate_code


@intrinsic
def clamp_min(typing: Any, values: Any, minimum: Any) -> Any:
    """Return max(`values`, `minimum`), propagating NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bound = _broadcast_scalar(builder, args[1])
        return builder.select(builder.fcmp_ordered("<", args[0], bound), bound, args[0])

    return vector(vector, types.float32), generate_code


@intrinsic
def flush_to_zero(typing: Any, values: Any, minimum: Any) -> Any:
    """Return `values` with 0 in the lanes whose magnitude is below `minimum`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        magnitude = _call_intrinsic(builder, "llvm.fabs.v16f32", _VECTOR, args[0])
        is_small = builder.fcmp_ordered("<", magnitude, _broadcast_scalar(builder, args[1]))
        return builder.select(is_small, _VECTOR(None), args[0])

    return vector(vector, types.float32), generate_code
