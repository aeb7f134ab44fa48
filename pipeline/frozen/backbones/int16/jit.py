"""Write AVX2 kernels as Python functions that emit LLVM IR, and run them on torch's OpenMP threads.

This uses llvmlite directly. Numba would take seconds to compile these kernels, and so would need a writable cache.
"""

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from llvmlite.ir import Value as IrValue
from torch import Tensor

from ....utils.openmp import FORK_FUNCTION, find_openmp_function

LANE_COUNT = 8
"""32-bit elements in a vector register."""
INT16, INT32, INT64, FLOAT32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INT32_VECTOR, FLOAT32_VECTOR = ir.VectorType(INT32, LANE_COUNT), ir.VectorType(FLOAT32, LANE_COUNT)
INT16_VECTOR = ir.VectorType(INT16, 2 * LANE_COUNT)

_FORK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_fork_threads = _FORK_TYPE(find_openmp_function(FORK_FUNCTION))


def _make_operator(integer_name: str, float_name: str = "") -> Callable[["Expression", Any], "Expression"]:
    def apply_operator(self: "Expression", other: Any) -> "Expression":
        operands = self.value, self.convert_operand(other)
        if self.is_float:
            return Expression(self.builder, getattr(self.builder, float_name)(*operands, flags=["contract"]))
        return Expression(self.builder, getattr(self.builder, integer_name)(*operands))

    return apply_operator


class Expression:
    """A scalar or vector in a kernel. Operators emit instructions, and broadcast a scalar right operand."""

    def __init__(self, builder: ir.IRBuilder, value: IrValue) -> None:
        self.builder, self.value = builder, value
        self.is_float = getattr(value.type, "element", value.type) == FLOAT32

    __add__ = _make_operator("add", "fadd")
    __mul__ = _make_operator("mul", "fmul")
    __sub__ = _make_operator("sub", "fsub")
    __truediv__ = __floordiv__ = _make_operator("udiv", "fdiv")
    __mod__ = _make_operator("urem")
    __lshift__ = _make_operator("shl")
    __or__ = _make_operator("or_")
    __and__ = _make_operator("and_")

    def convert_operand(self, other: Any) -> IrValue:
        """Return `other`, a Python number or an `Expression`, with this expression's type."""
        if not isinstance(other, Expression):
            return self.value.type(other)
        return other.value if other.value.type == self.value.type else other.broadcast_scalar().value

    def broadcast_scalar(self) -> "Expression":
        vector = ir.VectorType(self.value.type, LANE_COUNT)(ir.Undefined)
        vector = self.builder.insert_element(vector, self.value, INT32(0))
        return Expression(self.builder, self.builder.shuffle_vector(vector, vector, INT32_VECTOR(None)))

    def emit_comparison(self, relation: str, other: Any) -> IrValue:
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return emit(relation, self.value, self.convert_operand(other))

    def clamp_min(self, bound: Any) -> "Expression":
        """Return the maximum with `bound`. NaN in this expression is preserved."""
        bound = Expression(self.builder, self.convert_operand(bound))
        return Expression(self.builder, self.builder.select(self.emit_comparison("<", bound), bound.value, self.value))

    def clamp_max(self, bound: Any) -> "Expression":
        bound = Expression(self.builder, self.convert_operand(bound))
        return Expression(self.builder, self.builder.select(self.emit_comparison(">", bound), bound.value, self.value))

    def emit_cast(self, instruction: str, result_type: ir.Type) -> "Expression":
        return Expression(self.builder, getattr(self.builder, instruction)(self.value, result_type))

    def call_intrinsic(self, name: str, result_type: ir.Type, *others: "Expression") -> "Expression":
        """Call the LLVM intrinsic `name` on this expression and `others`."""
        module, values = self.builder.module, [self.value, *(other.value for other in others)]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result_type, [value.type for value in values]), name)
        return Expression(self.builder, self.builder.call(module.globals[name], values))

    def to_float(self) -> "Expression":
        return self.emit_cast("sitofp", FLOAT32_VECTOR)

    def round_to_int(self) -> "Expression":
        return self.call_intrinsic("llvm.x86.avx.cvt.ps2dq.256", INT32_VECTOR)

    def round_to_int16(self) -> "Expression":
        return self.round_to_int().emit_cast("trunc", ir.VectorType(INT16, LANE_COUNT))

    def sum_elements(self) -> "Expression":
        total = self
        for distance in (4, 2, 1):
            indices = INT32_VECTOR([lane ^ distance for lane in range(LANE_COUNT)])
            total += Expression(self.builder, self.builder.shuffle_vector(total.value, total.value, indices))
        return Expression(self.builder, self.builder.extract_element(total.value, INT32(0)))


class Pointer:
    """An address in a kernel. Offsets count elements."""

    def __init__(self, builder: ir.IRBuilder, address: IrValue, element_type: ir.Type) -> None:
        self.builder, self.address, self.element_type = builder, address, element_type

    def __add__(self, offset: Expression | int) -> "Pointer":
        index = offset.value if isinstance(offset, Expression) else INT64(offset)
        return Pointer(self.builder, self.builder.gep(self.address, [index], inbounds=True), self.element_type)

    def load_scalar(self, offset: Expression | int = 0) -> Expression:
        return Expression(self.builder, self.builder.load((self + offset).address))

    def load_vector(self, offset: Expression | int = 0) -> Expression:
        vector_type = ir.VectorType(self.element_type, LANE_COUNT)
        address = self.builder.bitcast((self + offset).address, vector_type.as_pointer())
        return Expression(self.builder, self.builder.load(address, align=1))

    def store_value(self, offset: Expression | int, expression: Expression) -> None:
        address = self.builder.bitcast((self + offset).address, expression.value.type.as_pointer())
        self.builder.store(expression.value, address, align=1)


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, builder: ir.IRBuilder, initial: Expression) -> None:
        with builder.goto_entry_block():
            self.address = builder.alloca(initial.value.type)
        self.builder = builder
        self.value = initial

    @property
    def value(self) -> Expression:
        return Expression(self.builder, self.builder.load(self.address))

    @value.setter
    def value(self, expression: Expression) -> None:
        self.builder.store(expression.value, self.address)


class KernelBuilder(ir.IRBuilder):
    def make_constant(self, value_type: ir.Type, value: float) -> Expression:
        return Expression(self, value_type(value))

    def make_variable(self, value_type: ir.Type, value: float) -> Variable:
        return Variable(self, self.make_constant(value_type, value))

    def allocate_array(self, element_type: ir.Type, length: int) -> Pointer:
        """Return an uninitialized stack array that is aligned to a cache line."""
        with self.goto_entry_block():
            address = self.alloca(element_type, length)
            address.align = 64
        return Pointer(self, address, element_type)

    def emit_loop(self, stop: Expression | int, step: int = 1) -> Iterator[Expression]:
        """Emit the body of the Python `for` statement once, as a loop over `range(0, stop, step)`."""
        counter = self.make_variable(INT64, 0)
        condition, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(condition)
        self.position_at_end(condition)
        index = counter.value
        self.cbranch(index.emit_comparison("<", stop), body, end)
        self.position_at_end(body)
        yield index
        counter.value = index + step
        self.branch(condition)
        self.position_at_end(end)


class Kernel:
    """Decorates `emit(builder, task, ...)`, which emits the code of one task. It is compiled on the first call.

    Parameters named in `pointer_types` are tensors with that element type, and all others are integers. Bounds are
    not checked. The GIL is released during a call, and results do not depend on the number of threads.
    """

    _lock = threading.Lock()

    def __init__(self, emit: Callable[..., None], pointer_types: dict[str, ir.Type]) -> None:
        self._emit, self._pointer_types = emit, pointer_types
        self._parameter_names = list(inspect.signature(emit).parameters)[2:]
        self._address = 0

    def __call__(self, task_count: int, **arguments: Tensor | int) -> None:
        with self._lock:
            self._address = self._address or self._compile_function()
        values = map(arguments.__getitem__, self._parameter_names)
        words = [0, task_count, *(value.data_ptr() if isinstance(value, Tensor) else value for value in values)]
        _fork_threads(self._address, (ctypes.c_int64 * len(words))(*words), torch.get_num_threads(), 0)

    def _compile_function(self) -> int:
        """Compile `void f(int64 words[])`, where `words` is the next task, the task count and the arguments."""
        name = self._emit.__name__
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [INT64.as_pointer()]), name)
        builder = KernelBuilder(function.append_basic_block())
        words = Pointer(builder, function.args[0], INT64)
        task_count, arguments = words.load_scalar(1), dict[str, Any]()
        for index, parameter in enumerate(self._parameter_names, 2):
            arguments[parameter] = word = words.load_scalar(index)
            if element_type := self._pointer_types.get(parameter):
                address = builder.inttoptr(word.value, element_type.as_pointer())
                arguments[parameter] = Pointer(builder, address, element_type)
        fetch, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(fetch)
        builder.position_at_end(fetch)
        task = Expression(builder, builder.atomic_rmw("add", words.address, INT64(1), "monotonic"))
        builder.cbranch(task.emit_comparison("<", task_count), body, end)
        builder.position_at_end(body)
        self._emit(builder, task, **arguments)
        builder.branch(fetch)
        builder.position_at_end(end)
        builder.ret_void()

        machine, engine = _create_engine()
        module = llvm.parse_assembly(str(function.module))
        pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, pass_builder)
        engine.add_module(module)
        engine.finalize_object()
        return engine.get_function_address(name)


def define_kernel(**pointer_types: ir.Type) -> Callable[[Callable[..., None]], Kernel]:
    return lambda emit: Kernel(emit, pointer_types)


@cache
def _create_engine() -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu="haswell", jit=True)
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
