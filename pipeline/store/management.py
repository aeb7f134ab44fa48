"""Measure the contents of a cache, and delete data sets and heads. Only files that depthcal writes are deleted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import DepthcalError
from ..utils.io import TEMPORARY_FILE_PATTERN
from .cache import iterate_entry_directories, open_entry, try_read_entry
from .filesystem import Storage
from .index import INDEX_FILE, STARTED_FILE, Entry, collect_references, try_read_index

DATASET_DIRECTORIES = ("splits", "maps", "views", "features")
"""The top-level directories that have a subdirectory for each data set. Indexes come first, and are deleted first."""
HEADS_COLLECTIONS = {
    "report": "the heads that `depthcal report` trained",
    "unfinished": "checkpoints of interrupted training",
}
"""The directories under heads/ that hold the files of many runs, with a description of each."""
_HASH, _TEMPORARY = "[0-9a-f]{32}", TEMPORARY_FILE_PATTERN.pattern
_SHARD_FILE_PATTERN = re.compile(rf"(.*/{_HASH})/(?:[\w/]+/)?(?:zarr\.json|c(?:\.0)+|{_TEMPORARY})")
_INDEX_FILE_PATTERN = re.compile(rf"splits(?:/[^/]+){{3}}/(?:started\.json|index\.json|{_TEMPORARY})")
_PAGE_FILE_PATTERN = re.compile(rf"pages/{_HASH}\.json")
_HEADS_FILE_PATTERN = re.compile(
    rf"heads/(?:report/)?[^/]+/(?:heads\.json|heads-{_HASH}\.safetensors|{_TEMPORARY})|heads/unfinished/{_HASH}"
)


@dataclass(frozen=True)
class SplitUsage:
    """The contents of one entry. Entries may share shards, so their sizes can exceed the cache's."""

    directory: str
    entry: Entry | None
    """None if its index is unreadable."""
    frame_count: int = 0
    view_count: int = 0
    feature_names: tuple[str, ...] = ()
    byte_count: int = 0
    """The size of the shards that its index names, including views."""
    view_byte_count: int = 0
    error: str | None = None
    """Why it cannot be opened."""


def format_size(byte_count: float) -> str:
    for unit, unit_bytes in ("GB", 1e9), ("MB", 1e6):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.1f} {unit}"
    return f"{byte_count / 1e3:.1f} kB"


def measure_splits(storage: Storage, file_sizes: dict[str, int]) -> list[SplitUsage]:
    """Describe every entry, including unfinished and corrupt ones. `file_sizes` lists all files of the cache."""
    shard_sizes: dict[str, int] = {}
    for path, size in file_sizes.items():
        if match := _SHARD_FILE_PATTERN.fullmatch(path):
            shard_sizes[match[1]] = shard_sizes.get(match[1], 0) + size
    return [_measure_split(storage, directory, shard_sizes) for directory in iterate_entry_directories(storage)]


def _measure_split(storage: Storage, directory: str, shard_sizes: dict[str, int]) -> SplitUsage:
    if not (entry := try_read_entry(storage, directory)):
        return SplitUsage(directory, None, error=str(storage.create_corruption_error(f"{directory}/{STARTED_FILE}")))
    error_message = None
    try:
        open_entry(storage.url, entry)
    except DepthcalError as error:
        error_message = str(error)
    if not (index := try_read_index(storage, f"{directory}/{INDEX_FILE}")):
        return SplitUsage(directory, entry, error=error_message)
    references = collect_references(storage, index)
    if lost_shards := references.shards - shard_sizes.keys():
        references.errors.append(storage.create_corruption_error(min(lost_shards), "is missing"))
    sizes = {path: shard_sizes.get(path, 0) for path in references.shards}
    return SplitUsage(
        directory=directory,
        entry=entry,
        frame_count=index["frames"],
        view_count=index["frames"] * index.get("views", 0),
        feature_names=tuple(sorted(index.get("features", ()))),
        byte_count=sum(sizes.values()),
        view_byte_count=sum(size for path, size in sizes.items() if path.startswith("views/")),
        error=error_message or next(map(str, references.errors), None),
    )


def list_dataset_names(storage: Storage) -> list[str]:
    """Return the data sets that have any file in the cache."""
    names = {name for directory in DATASET_DIRECTORIES for name in storage.list_names(directory)}
    return sorted(name for name in names if not name.startswith("."))


def find_dataset_files(storage: Storage, datasets: Sequence[str]) -> dict[str, int]:
    """Return the files to delete with `datasets`, in a safe order, with their sizes.

    Pages and text shards are shared. They are included if no other data set uses them, and only if all the others
    are finished and readable, since what those use is otherwise unknown.
    """
    if unknown := sorted(set(datasets) - set(names := list_dataset_names(storage))):
        raise DepthcalError(f"{storage.url} has no data set {unknown[0]!r}. It has: {', '.join(names) or 'none'}.")
    files = {
        path: size
        for directory in DATASET_DIRECTORIES
        for dataset in datasets
        for path, size in storage.list_file_sizes(f"{directory}/{dataset}").items()
        if _INDEX_FILE_PATTERN.fullmatch(path) or _SHARD_FILE_PATTERN.fullmatch(path)
    }
    if (used_paths := _collect_used_paths(storage, datasets)) is None:
        return files
    for path, size in (storage.list_file_sizes("pages") | storage.list_file_sizes("text")).items():
        shard_match = _SHARD_FILE_PATTERN.fullmatch(path)
        if (shard_match or _PAGE_FILE_PATTERN.fullmatch(path)) and (
            shard_match[1] if shard_match else path
        ) not in used_paths:
            files[path] = size
    return files


def _collect_used_paths(storage: Storage, excluded_datasets: Sequence[str]) -> set[str] | None:
    """Return the pages and shards of all other data sets, or None if an index of theirs is unfinished or corrupt."""
    paths: set[str] = set()
    for directory in iterate_entry_directories(storage):
        if directory.split("/")[1] in excluded_datasets:
            continue
        started, index = (try_read_index(storage, f"{directory}/{name}") for name in (STARTED_FILE, INDEX_FILE))
        if not (started and index and started["source"] == index["source"]):
            return None
        if (references := collect_references(storage, index)).errors:
            return None
        paths |= references.pages | references.shards
    return paths


def find_heads_files(storage: Storage, name: str) -> dict[str, int]:
    """Return the files of the heads in `heads/<name>`, with their sizes. `name` may also be that directory's path."""
    name = Storage(name).url.removeprefix(f"{storage.url}/heads/") if "/" in name.rstrip("/") else name.rstrip("/")
    names = [name for name in storage.list_names("heads") if not name.startswith(".")]
    if name not in names:
        names = [name for name in names if storage.list_names(f"heads/{name}")]
        raise DepthcalError(f"{storage.url}/heads has no heads {name!r}. It has: {', '.join(names) or 'none'}.")
    if storage.local and Path(storage.root, "heads", name).is_symlink():
        raise DepthcalError(f"{storage.url}/heads/{name} is a symbolic link, so its files are not deleted.")
    files = storage.list_file_sizes(f"heads/{name}")
    return {path: files[path] for path in sorted(files, reverse=True) if _HEADS_FILE_PATTERN.fullmatch(path)}
