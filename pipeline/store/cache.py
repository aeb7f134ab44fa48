"""A cache as a whole: its format marker, its entries, and the checks before a split is read."""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import DepthcalError
from .filesystem import CacheCorruptionError, Storage
from .index import INDEX_FILE, STARTED_FILE, Entry, read_index, try_read_index
from .reader import CachedSplit
from .shard import METADATA_FILE, serialize_group
from .view_reader import CachedViews

log = logging.getLogger(__name__)

FORMAT = 1
IGNORED_FILE_NAMES = {"README.md", "lost+found", ".DS_Store"}
"""A directory that contains nothing else counts as empty."""
_MARKER_BYTES = serialize_group({"depthcal_format": FORMAT})


def iterate_entry_directories(storage: Storage) -> Iterator[str]:
    for dataset in storage.list_names("splits"):
        for split in storage.list_names(f"splits/{dataset}"):
            for models in storage.list_names(directory := f"splits/{dataset}/{split}"):
                if {STARTED_FILE, INDEX_FILE} & set(storage.list_names(f"{directory}/{models}")):
                    yield f"{directory}/{models}"


def try_read_entry(storage: Storage, directory: str) -> Entry | None:
    """Return the entry in `directory`, or None if both of its files are unreadable."""
    for name in (INDEX_FILE, STARTED_FILE):
        if content := try_read_index(storage, f"{directory}/{name}"):
            return Entry.from_json(content)
    return None


def list_readable_entries(storage: Storage) -> list[Entry]:
    entries = (try_read_entry(storage, directory) for directory in iterate_entry_directories(storage))
    return [entry for entry in entries if entry]


def is_cache(storage: Storage) -> bool:
    """Return True for a cache and False for an empty or missing directory.

    Raises:
        CacheCorruptionError: It is a cache whose format marker is missing or corrupt.
        DepthcalError: It is a file, another kind of directory, or a cache of a newer format.
    """
    if storage.local and os.path.isfile(storage.root):
        raise DepthcalError(f"{storage.url} is a file. Set --cache to a directory.")
    if not (names := set(storage.list_names()) - IGNORED_FILE_NAMES):
        return False
    marker = b""
    with suppress(CacheCorruptionError):
        marker = storage.read(METADATA_FILE)
    if marker == _MARKER_BYTES:
        return True
    with suppress(ValueError, KeyError, TypeError):
        if (version := json.loads(marker)["attributes"]["depthcal_format"]) > FORMAT:
            raise DepthcalError(
                f"{storage.url}/{METADATA_FILE} says that this cache has format {version}, and this release reads "
                f"format {FORMAT}. Upgrade depthcal, or set --cache to another directory."
            )
    if "splits" in names and list_readable_entries(storage):
        raise storage.create_corruption_error(METADATA_FILE, "is corrupt" if METADATA_FILE in names else "is missing")
    raise DepthcalError(
        f"{storage.url} is not a depthcal cache, and it is not empty: it contains {min(names)}. "
        "Set --cache to a cache, or to a new or empty directory."
    )


def require_cache(storage: Storage) -> None:
    """Raise what `is_cache` raises, and `DepthcalError` for an empty or missing directory."""
    if not is_cache(storage):
        command = f"depthcal extract --dataset NAME --cache {shlex.quote(storage.url)}"
        raise DepthcalError(f"There is no cache at {storage.url}. Create one with `{command}`.")


def initialize_cache(storage: Storage) -> None:
    """Write the format marker if `storage` is empty or its marker is corrupt. Refuse any other directory."""
    try:
        if is_cache(storage):
            return
    except CacheCorruptionError:
        log.warning("Repairing %s/%s.", storage.url, METADATA_FILE)
    storage.write(METADATA_FILE, _MARKER_BYTES)


def open_entry_storage(url: str, entry: Entry) -> Storage:
    """Return the cache's storage, with the entry's `extract` command as the recovery hint."""
    return Storage(url, f"Repair it with `{entry.format_command(url)}`.")


def open_entry(url: str, entry: Entry) -> CachedSplit:
    """Open a split. Raise `DepthcalError` if it is unfinished, out of date or has failed frames."""
    storage, name = open_entry_storage(url, entry), f"{entry.dataset}/{entry.split}"
    started = read_index(storage, f"{entry.directory}/{STARTED_FILE}")
    latest_command = Entry.from_json(started).format_command(url)
    if INDEX_FILE not in storage.list_names(entry.directory):
        raise CacheCorruptionError(
            f"{name} is not fully extracted: {url}/{entry.directory}/{INDEX_FILE} is missing",
            f"Finish it with `{latest_command}`, or delete that directory to discard it.",
        )
    index = read_index(storage, f"{entry.directory}/{INDEX_FILE}")
    if failed := index["failed"]:
        raise DepthcalError(
            f"{name} lacks {len(failed)} of its {len(failed) + index['frames']} frames, such as {min(failed)}: "
            f"{failed[min(failed)]} Fix them or remove them from the list, then run `{latest_command}`."
        )
    if started["source"] != index["source"]:
        log.warning("%s is read as it was before a run that has not finished: `%s`.", name, latest_command)
    _check_up_to_date(storage, entry, index)
    return CachedSplit(storage, index)


def _check_up_to_date(storage: Storage, entry: Entry, index: dict[str, Any]) -> None:
    """Compare the entry's frames with those of later extractions of the same split under other models."""
    split_directory = entry.directory.rpartition("/")[0]
    for models in storage.list_names(split_directory):
        other = try_read_index(storage, f"{split_directory}/{models}/{INDEX_FILE}")
        if not other or other["written"] <= index["written"] or other["source"] == index["source"] or other["limited"]:
            continue
        message = (
            f"The frames of {entry.dataset}/{entry.split} have changed since it was extracted with {entry.backbone} "
            f"and {entry.text}."
        )
        newer_backbone = Entry.from_json(other).backbone
        if newer_backbone.fingerprint == entry.backbone.fingerprint:
            raise DepthcalError(f"{message} Update it with `{entry.format_command(storage.url)}`.")
        log.warning("%s They differ from the frames extracted with %s.", message, newer_backbone)


class Cache:
    """An existing cache, opened for reading."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.storage = Storage(url)
        self.url = self.storage.url
        require_cache(self.storage)

    def list_entries(self) -> list[Entry]:
        """Return one entry for each data set, split, backbone and text encoder, finished or not."""
        entries = []
        for directory in iterate_entry_directories(self.storage):
            if not (entry := try_read_entry(self.storage, directory)):
                raise self.storage.create_corruption_error(f"{directory}/{STARTED_FILE}")
            entries.append(entry)
        return entries

    def open(self, entry: Entry) -> CachedSplit:
        """Open a split. Raise `DepthcalError` if it is unfinished, out of date or has failed frames."""
        return open_entry(self.url, entry)

    @staticmethod
    def open_views(split: CachedSplit) -> CachedViews | None:
        """Open the views of a result of `open`. Return None if it has none."""
        return CachedViews(split.storage, split.index) if split.views_per_frame else None
