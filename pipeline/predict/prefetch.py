"""Bounded background stages, which overlap decoding and writing with inference."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import repeat, takewhile

MAX_BATCH_PIXELS = 8_000_000
"""A batch holds one image, or several with at most this many pixels in total. This bounds the memory in flight."""


@contextmanager
def map_in_background[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], queue_size: int = 1
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over `function(item)`, computed in order on one thread, up to `queue_size` items ahead.

    `items` is consumed on the caller's thread. On exit, queued calls are cancelled and the running one is awaited.
    """

    def iterate_results(pool: ThreadPoolExecutor) -> Generator[Result, None, None]:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > queue_size:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()

    pool = ThreadPoolExecutor(1)
    try:
        with closing(iterate_results(pool)) as results:
            yield results
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def prefetch_items[Item](items: Iterator[Item], queue_size: int = 1) -> Iterator[Iterator[Item]]:
    """Yield an iterator over `items`, none of which may be None, that advances them on a background thread."""
    with map_in_background(lambda _: next(items, None), repeat(None), queue_size) as results:
        yield (item for item in takewhile(lambda item: item is not None, results) if item is not None)
