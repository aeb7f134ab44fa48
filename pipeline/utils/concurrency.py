"""Thread pools."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

MAX_THREAD_COUNT = 8
"""Further threads would contend for the GIL."""
DEFAULT_THREAD_COUNT = min(os.cpu_count() or 1, MAX_THREAD_COUNT)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = DEFAULT_THREAD_COUNT
) -> Iterator[Result]:
    """Yield `function(item)` in order. An exception or an interrupt cancels the items that have not started."""
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def open_task_pool(task_count: int) -> Iterator[Executor]:
    """Yield a pool whose workers share torch's thread count, which avoids the barriers of intra-op parallelism.

    On exit, pending tasks are cancelled and running tasks are awaited.
    """
    import torch

    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(worker_count := max(min(task_count, thread_count, MAX_THREAD_COUNT), 1))
    torch.set_num_threads(thread_count // worker_count)  # inherited by new threads
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
