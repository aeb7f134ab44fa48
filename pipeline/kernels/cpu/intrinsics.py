"""Numba compilation options, and the intrinsics that Numba lacks: float16, stack buffers and a vectorisable log2."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

F32, I32 = ir.FloatType(), ir.IntType(32)
STACK_BUFFER_LENGTH = 64 * 64

# Reassociation lets reductions vectorise. NaN and infinity keep their IEEE semantics.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
_SUBROUTINE_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "_nrt": False, **_OPTIONS}

compile_subroutine = numba.njit(**_SUBROUTINE_OPTIONS)
"""Compiles a function that only kernels call. It has no reference counting, so it cannot allocate."""
compile_inline = numba.njit(forceinline=True, **_SUBROUTINE_OPTIONS)
"""`compile_subroutine`, with the function always inlined."""
intrinsic: Any = extending.intrinsic
"""Defines a function for kernels from one that returns a signature and an LLVM code generator."""


def compile_kernel(function: Callable) -> Any:
    """Compile `function` at its first call from Python.

    Machine code is cached on disk until the function's own source file changes. If NUMBA_CACHE_DIR, `__pycache__` and
    the user's cache directory are all unwritable, each process compiles it again.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # "no locator available"
        return numba.njit(**_OPTIONS)(function)


def view_for_numba(array: np.ndarray) -> np.ndarray:
    """Return `array` flat and contiguous. Numba has no float16, so that is viewed as int16 for `to_float`."""
    array = array.ravel()
    return array.view(np.int16) if array.dtype == np.float16 else array


@intrinsic
def to_float(typing: Any, value: Any) -> Any:
    """Convert an element of a `view_for_numba` array to float32."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value != types.int16:
            return context.cast(builder, args[0], value, types.float32)
        triple, _, features = context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), F32)
        # Without F16C, LLVM would emit a library call that the JIT cannot link. Shift the fields to their float32
        # positions and correct the exponent bias. An all-ones exponent (infinity, NaN) must be preserved.
        bits = builder.and_(builder.shl(builder.sext(args[0], I32), I32(13)), I32(0x8FFFE000))
        finite = builder.fmul(builder.bitcast(bits, F32), F32(2.0**112))
        special = builder.icmp_unsigned("==", builder.and_(bits, I32(0x0F800000)), I32(0x0F800000))
        return builder.select(special, builder.bitcast(builder.or_(bits, I32(0x7F800000)), F32), finite)

    return types.float32(value), generate_code


@intrinsic
def allocate_on_stack(typing: Any, dtype: Any) -> Any:
    """Allocate `STACK_BUFFER_LENGTH` aligned values. They alias nothing, so loops over them can vectorise."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        buffer = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), STACK_BUFFER_LENGTH)
        buffer.align = 64
        return buffer

    return types.CPointer(dtype.dtype)(dtype), generate_code


@intrinsic
def _split_mantissa(typing: Any, value: Any) -> Any:
    """Return m in [sqrt(1/2), sqrt(2)) and e such that the positive float32 `value` is m * 2**e."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], I32)
        exponent = builder.ashr(builder.sub(bits, I32(0x3F3504F3)), I32(23))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, I32(23))), F32)
        return context.make_tuple(builder, signature.return_type, [mantissa, builder.sitofp(exponent, F32)])

    return types.UniTuple(types.float32, 2)(types.float32), generate_code


@compile_inline
def compute_log2(x: np.float32) -> np.float32:
    """Return log2 of a positive, normal and finite float32, with a relative error of about 3e-7."""
    f = np.float32
    m, e = _split_mantissa(x)
    s = (m - f(1)) / (m + f(1))  # log m = 2 atanh s, and |s| < 0.172
    t = s * s
    return e + s * (f(2.88539042) + t * (f(0.96158895) + t * f(0.59575932)))  # fitted at Chebyshev nodes
