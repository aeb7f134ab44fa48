"""File access on a local disk or through fsspec, with atomic writes and hash checks."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from ..errors import DepthcalError
from ..utils.concurrency import DEFAULT_THREAD_COUNT, map_in_threads
from ..utils.extras import format_install_command
from ..utils.hashing import hash_bytes
from ..utils.io import TEMPORARY_FILE_PATTERN, write_atomically

REMOTE_THREAD_COUNT = 32


class CacheCorruptionError(DepthcalError):
    """A file is missing or does not match its hash. The arguments are the error message and a recovery hint."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class Storage:
    """The files under a directory or URL. Paths are relative to it, and `recovery_hint` ends each corruption error."""

    def __init__(
        self, url: str | os.PathLike[str], recovery_hint: str = "Run `depthcal extract` again to repair it."
    ) -> None:
        url = os.fspath(url).removeprefix("file://")
        self.local = "://" not in url
        self.url = str(Path(url).expanduser().absolute()) if self.local else url.rstrip("/")
        self.recovery_hint = recovery_hint
        if self.local:
            self.fs, self.root = fsspec.filesystem("file"), Path(self.url).as_posix()
            return
        try:
            self.fs, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise DepthcalError(
                f"Cannot use {url} as a cache: {error}. For S3, run `{format_install_command('s3')}`."
            ) from error

    def create_corruption_error(self, path: str, reason: str = "is corrupt") -> CacheCorruptionError:
        return CacheCorruptionError(f"{self.url}/{path} {reason}", self.recovery_hint)

    def read(self, path: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Return bytes `start:stop` of a file, without a hash check."""
        with self._wrap_errors("read", path):
            try:
                return self.fs.cat_file(f"{self.root}/{path}", start=start, end=stop)
            except (FileNotFoundError, NotADirectoryError):  # a .DS_Store file is listed like a directory
                raise self.create_corruption_error(path, "is missing") from None
            except OSError as error:
                if error.errno == errno.EINVAL and start is not None:  # S3's response to a range past the end
                    raise self.create_corruption_error(path) from None
                raise

    def read_checked(self, path: str, expected_hash: str) -> bytes:
        """Return a file's bytes. Raise `CacheCorruptionError` unless their hash is `expected_hash`."""
        if hash_bytes(data := self.read(path)) != expected_hash:
            raise self.create_corruption_error(path)
        return data

    def write(self, path: str, data: bytes, durable: bool = False) -> None:
        """Replace a file atomically. With `durable`, it also survives a power failure."""
        with self._wrap_errors("write", path):
            if not self.local:
                self.fs.pipe_file(f"{self.root}/{path}", data)
                return
            with write_atomically(Path(self.root, path), durable) as temporary_path:
                temporary_path.write_bytes(data)

    def write_if_changed(self, path: str, data: bytes) -> None:
        """Write a file unless it already contains `data`."""
        try:
            self.read_checked(path, hash_bytes(data))
        except CacheCorruptionError:
            self.write(path, data)

    def remove_files(self, paths: Iterable[str]) -> None:
        """Delete files in order, then the directories below the root that this leaves empty."""
        directories: set[Path] = set()
        for path in paths:
            with self._wrap_errors("delete", path), suppress(FileNotFoundError):
                self.fs.rm_file(f"{self.root}/{path}")
            directories.update(Path(path).parents[:-1])
        for directory in sorted(directories, reverse=True) if self.local else ():
            with suppress(OSError):  # not empty
                Path(self.root, directory).rmdir()

    def list_names(self, directory: str = "") -> list[str]:
        """Return the sorted names in `directory`, without temporary files. A missing directory has none."""
        prefix = f"{self.root}/{directory}".rstrip("/")
        with self._wrap_errors("list", directory):
            try:
                paths = self.fs.ls(prefix, detail=False)
            except FileNotFoundError:
                return []
        names = (path.rstrip("/").removeprefix(prefix).lstrip("/") for path in paths)
        return sorted(name for name in names if name and not TEMPORARY_FILE_PATTERN.fullmatch(name))

    def list_file_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file at any depth under `directory`, by path."""
        with self._wrap_errors("list", directory):
            files = self.fs.find(f"{self.root}/{directory}".rstrip("/"), detail=True)
        return {path.removeprefix(f"{self.root}/"): details["size"] for path, details in files.items()}

    def map_concurrently[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` in order, on a thread count that suits this file system's latency."""
        return map_in_threads(function, items, DEFAULT_THREAD_COUNT if self.local else REMOTE_THREAD_COUNT)

    @contextmanager
    def _wrap_errors(self, operation: str, path: str) -> Iterator[None]:
        try:
            yield
        except DepthcalError:
            raise
        except Exception as error:  # each remote file system has its own exception types
            checks = "free space and permissions" if self.local else "address, the credentials and the network"
            raise DepthcalError(
                f"Cannot {operation} {self.url}/{path}: {getattr(error, 'strerror', None) or error}. "
                f"Check the {checks}, then run the command again: finished work is kept."
            ) from error
