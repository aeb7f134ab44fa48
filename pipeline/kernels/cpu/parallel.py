"""Parallel loops for Numba that run on torch's OpenMP threads.

A training step has over a dozen parallel regions of 10 to 100 microseconds, which is less than a Python thread pool
takes to dispatch. A second native pool would compete with torch's threads, which spin after each operation. Numba's
`prange` compiles slowly, ignores `torch.set_num_threads`, and without a system OpenMP aborts on concurrent calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...utils.openmp import FORK_FUNCTION, find_openmp_function
from .intrinsics import intrinsic

_FUNCTION_ADDRESSES = list(map(find_openmp_function, (FORK_FUNCTION, "omp_get_thread_num", "omp_get_num_threads")))


def get_openmp_context() -> tuple[int, ...]:
    """Return the addresses of three OpenMP functions and the thread count, which is 1 if torch lacks any of them."""
    return *_FUNCTION_ADDRESSES, torch.get_num_threads() if all(_FUNCTION_ADDRESSES) else 1


def parallelize_static(body: Any) -> Callable[..., None]:
    """`parallelize_dynamic` with a static schedule: each thread gets the same range of items at every call.

    Data that every call rewrites then stays in one core's cache, instead of migrating between cores.
    """
    return _define_loop(body, static=True)


def parallelize_dynamic(body: Any) -> Callable[..., None]:
    """Wrap the compiled `body(item, args)` as `run_loop(get_openmp_context(), use_parallel, item_count, args)`.

    Threads claim items from an atomic counter. The loop uses all threads or only the calling one, because OpenMP
    terminates the threads that a smaller team leaves idle. Exceptions raised by `body` are discarded.
    """
    return _define_loop(body, static=False)


def _define_loop(body: Any, static: bool) -> Callable[..., None]:
    @intrinsic
    def run_loop(typing: Any, openmp: Any, use_parallel: Any, item_count: Any, args: Any) -> Any:
        compiled = body.get_compile_result(types.none(types.int64, args))

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            entry, *queries, thread_count = cgutils.unpack_tuple(builder, values[0])
            use_parallel, item_count, args = values[1:]
            i32, i64 = ir.IntType(32), ir.IntType(64)
            is_parallel = builder.and_(use_parallel, builder.icmp_signed(">", thread_count, i64(1)))
            fields = i64(0), item_count, args, is_parallel, *queries
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))

            # worker(job): while (item := job.next++) < job.item_count: body(item, job.args)
            name = builder.module.get_unique_name("worker")
            worker = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [job.type]), name)
            worker.linkage = "internal"
            code = ir.IRBuilder(worker.append_basic_block())
            claim, run, done = (worker.append_basic_block() for _ in range(3))
            next_item, end, shared, forked, *query_addresses = (
                cgutils.gep_inbounds(code, worker.args[0], 0, k) for k in range(6)
            )
            if static:  # a thread-local counter and end
                count = code.load(end)
                next_item, end = (cgutils.alloca_once_value(code, value) for value in (i64(0), count))
                with code.if_then(code.load(forked)):
                    query = ir.FunctionType(i32, []).as_pointer()
                    thread_index, size = (
                        code.sext(code.call(code.inttoptr(code.load(address), query), []), i64)
                        for address in query_addresses
                    )
                    code.store(code.sdiv(code.mul(count, thread_index), size), next_item)
                    code.store(code.sdiv(code.mul(count, code.add(thread_index, i64(1))), size), end)
            code.branch(claim)
            code.position_at_end(claim)
            item = code.atomic_rmw("add", next_item, i64(1), "monotonic")
            code.cbranch(code.icmp_signed("<", item, code.load(end)), run, done)
            code.position_at_end(run)
            context.add_linking_libs([compiled.library])
            context.call_internal_no_propagate(code, compiled.fndesc, compiled.signature, [item, code.load(shared)])
            code.branch(claim)
            code.position_at_end(done)
            code.ret_void()

            with builder.if_else(is_parallel) as (parallel, serial):
                with parallel:
                    fork = ir.FunctionType(ir.VoidType(), [worker.type, job.type, i32, i32]).as_pointer()
                    builder.call(builder.inttoptr(entry, fork), [worker, job, builder.trunc(thread_count, i32), i32(0)])
                with serial:
                    builder.call(worker, [job])
            return context.get_dummy_value()

        return types.none(openmp, types.boolean, types.int64, args), generate_code

    return run_loop
