"""A per-process cache of open bags and videos."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

from ...errors import DepthcalError

MAX_OPEN_FILES = 4


def cache_open_files[Reader](
    open_file: Callable[[Path], Reader], list_dependencies: Callable[[Path], Iterable[Path]] = lambda path: ()
) -> Callable[[Path], Reader]:
    """Wrap `open_file` so that threads share one reader per file.

    The file is reopened after a fork, and after a change to it or to one of `list_dependencies(path)`.
    """
    lock = threading.Lock()

    @lru_cache(MAX_OPEN_FILES)
    def open_version(path: Path, *version: object) -> Reader:
        return open_file(path)

    def get_reader(path: Path) -> Reader:
        try:
            statuses = [file.stat() for file in (path, *list_dependencies(path))]
        except OSError as error:
            raise DepthcalError(f"{path} cannot be read: {error.strerror}.") from error
        with lock:
            return open_version(path, os.getpid(), *((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses))

    return get_reader
