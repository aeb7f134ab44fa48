"""Per-image feature vectors that were computed outside depthcal (`extract --features`)."""

import logging
import os
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Split
from ..errors import DepthcalError
from ..store.filesystem import CacheCorruptionError
from ..store.ground_truth import has_feature_changed
from ..store.index_writer import IndexWriter, iterate_page_frames
from ..store.schema import get_features_directory
from ..store.shard import Shard, write_shard
from .image_names import list_files, match_image_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureTable:
    """One feature of one split."""

    path: Path
    values: np.ndarray
    """float32 (frames, D)."""


def load_features(splits: Sequence[Split], path: str | Path) -> list[FeatureTable]:
    """Read each split's vectors from an .npz file keyed by image path, or from a directory of .npy files."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if path.is_dir():
        return _read_tables(splits, path, None)
    with _wrap_read_errors(path):
        archive = np.load(path, mmap_mode="r")
    if not isinstance(archive, np.lib.npyio.NpzFile):
        raise DepthcalError(f"{path} contains one array. --features takes an .npz file or a directory of .npy files.")
    with archive:
        return _read_tables(splits, path, archive)


def _read_tables(splits: Sequence[Split], path: Path, archive: Mapping[str, np.ndarray] | None) -> list[FeatureTable]:
    all_names = list_files(path, [".npy"]) if archive is None else list(archive)
    tables, width = [], 0
    for names in match_image_names(splits, all_names, [".npy"], path):
        for row, name in enumerate(names):
            with _wrap_read_errors(path / name):
                array = np.load(path / name) if archive is None else archive[name]
            vector = _convert_to_vector(array, path / name)
            if len(vector) != (width := width or len(vector)):
                raise DepthcalError(f"{path / name} has {len(vector)} values, but earlier entries have {width}.")
            if not row:
                tables.append(FeatureTable(path, np.empty((len(names), width), np.float32)))
            tables[-1].values[row] = vector
    return tables


def _convert_to_vector(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind not in "biuf" or not array.size or array.size != max(array.shape, default=1):
        raise DepthcalError(f"{path} is {array.dtype} {array.shape}. Expected a numeric vector of shape (D,).")
    with np.errstate(over="ignore"):
        vector = array.astype(np.float32).ravel()
    if not np.isfinite(vector).all():
        raise DepthcalError(f"{path} contains NaN or infinity as float32. Replace those values.")
    return vector


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy passes on the errors of zipfile, zlib and its header parser
        reason = getattr(error, "strerror", None) or "it is truncated, pickled or not a NumPy file"
        raise DepthcalError(f"Cannot read {path}: {reason}. Save numeric arrays with np.savez or np.save.") from error


def write_features(
    writer: IndexWriter, index: dict[str, Any], tables: Mapping[str, FeatureTable], failed: Container[str]
) -> dict[str, Any]:
    """Write `tables`, and return the "features" item of `index`.

    Other features of the previous index are kept. If the frames changed, they are read again from their paths.
    """
    split, records, tables = writer.split, {}, dict(tables)
    for name, record in (writer.previous or {}).get("features", {}).items():
        if name in tables:
            continue
        if _is_reusable(writer, index, record):
            records[name] = record
            continue
        try:
            (tables[name],) = load_features([split], record["path"])
        except DepthcalError as error:
            message = "The feature %s was removed from %s/%s. %s Then add it again with --features."
            log.warning(message, name, split.dataset, split.name, error)
    directory = get_features_directory(split.dataset)
    for name, table in tables.items():
        pages = (table.values[indices] for indices, _ in iterate_page_frames(split, failed))
        shards = [write_shard(writer.storage, directory, {"values": values}, {}) for values in pages]
        records[name] = {"path": str(table.path), "shards": shards}
        if change_time := _find_change_time(writer, index | {"features": records}, name):
            records[name]["changed"] = change_time
    return records


def _find_change_time(writer: IndexWriter, index: dict[str, Any], name: str) -> float:
    """Return the Unix time at which the feature `name` of existing frames last changed, or 0 if it never did."""
    previous = writer.previous or {}
    if name not in previous.get("features", ()):
        return 0.0
    if not has_feature_changed(writer.storage, index, previous, name):
        return previous["features"][name].get("changed", 0.0)
    message = "The feature %s of %s/%s has changed. Heads trained on it need training again."
    log.warning(message, name, writer.split.dataset, writer.split.name)
    return time.time()


def _is_reusable(writer: IndexWriter, index: dict[str, Any], record: dict[str, Any]) -> bool:
    """Return whether the previous index has the same frames as `index`, and the shards of `record` are intact."""
    try:
        for path in record["shards"]:
            Shard(writer.storage, path).verify_files()
    except CacheCorruptionError:
        return False
    return all((writer.previous or {})[name] == index[name] for name in ("source", "failed"))
