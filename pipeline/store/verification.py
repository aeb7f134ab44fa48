"""Check every byte that the splits of a cache depend on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import DepthcalError
from ..utils.progress import Progress, ignore_progress
from .cache import iterate_entry_directories, open_entry, open_entry_storage, require_cache, try_read_entry
from .filesystem import CacheCorruptionError, Storage
from .index import INDEX_FILE, STARTED_FILE, collect_references, iterate_page_hashes, read_page, try_read_index
from .shard import Shard


@dataclass
class VerificationResult:
    split_count: int = 0
    frame_count: int = 0
    shard_count: int = 0
    errors: list[str] = field(default_factory=list)
    """Each message names a file or a split, and the corrective action. A valid cache has none."""


def verify_cache(url: str | os.PathLike[str], progress: Progress = ignore_progress) -> VerificationResult:
    """Find all corrupt files and all splits that cannot be opened. Nothing is written."""
    storage, result = Storage(url), VerificationResult()
    shard_storages: dict[str, Storage] = {}

    @contextmanager
    def record_errors(error_type: type[DepthcalError]) -> Iterator[None]:
        try:
            yield
        except error_type as error:
            result.errors.append(str(error))

    def verify_shard(path: str) -> None:
        with record_errors(CacheCorruptionError):
            Shard(shard_storages[path], path).verify_files()

    with record_errors(CacheCorruptionError):
        require_cache(storage)
    for directory in iterate_entry_directories(storage):
        result.split_count += 1
        if not (entry := try_read_entry(storage, directory)):
            result.errors.append(str(storage.create_corruption_error(f"{directory}/{STARTED_FILE}")))
            continue
        with record_errors(DepthcalError):
            result.frame_count += len(open_entry(storage.url, entry))
        if not (index := try_read_index(storage, f"{directory}/{INDEX_FILE}")):
            continue
        entry_storage = open_entry_storage(storage.url, entry)
        for _, page_hash in iterate_page_hashes(index):
            with record_errors(CacheCorruptionError):
                read_page(entry_storage, page_hash)
        shard_storages |= dict.fromkeys(collect_references(storage, index).shards, entry_storage)
    for _ in storage.map_concurrently(verify_shard, shard_storages):
        result.shard_count += 1
        progress("Checking shards", result.shard_count, len(shard_storages))
    result.errors.sort()
    return result
