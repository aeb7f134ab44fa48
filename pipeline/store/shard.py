"""A shard: an immutable Zarr 3 group of arrays that share their first axis.

The group's zarr.json is its completion record. It is written last, it lists the hash of every other file and chunk, and
its own hash is the group's name. Writers therefore need no lock: two that use the same name write the same bytes.

Chunks are encoded and decoded with Blosc directly. The zarr package routes each chunk through one event-loop thread,
which limits throughput, and it reads a missing file as zeros.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc

from ..utils.hashing import hash_bytes, serialize_json
from .filesystem import Storage

METADATA_FILE = "zarr.json"
CHUNK_BYTES = 1 << 18
"""Smaller rows share a chunk. A map of typical size has its own chunk, so it can be read alone."""

_CRC_BYTES = 4
_BLOSC_BLOCK_BYTES = 1 << 20
blosc.use_threads = False  # Blosc's internal threads would make the output nondeterministic

type RowSequence = np.ndarray | Sequence[np.ndarray]


@dataclass(frozen=True)
class Compressor:
    """A Blosc codec and level, and the `map` implementation that runs it over an array's chunks."""

    codec: str = "lz4hc"
    level: int = 4
    map_chunks: Callable[[Callable[[int], bytes], Iterable[int]], Iterator[bytes]] = map


DEFAULT_COMPRESSOR = Compressor()


def serialize_group(attributes: dict[str, Any]) -> bytes:
    """Return the zarr.json of a group."""
    return serialize_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def write_shard(
    storage: Storage,
    directory: str,
    arrays: Mapping[str, RowSequence],
    attributes: dict[str, Any],
    compressor: Compressor = DEFAULT_COMPRESSOR,
) -> str:
    """Write `arrays`, each an array or a list of rows of one shape, under `directory`. Return the shard's path."""
    files, layouts = {}, {}
    for name, rows in arrays.items():
        data, layouts[name] = _encode_array(name, rows, compressor)
        files[layouts[name]["file"]] = data
        files[f"{name}/{METADATA_FILE}"] = _serialize_array_metadata(layouts[name], compressor)
        if parent := name.rpartition("/")[0]:
            files[f"{parent}/{METADATA_FILE}"] = serialize_group({})
    file_hashes = {name: hash_bytes(data) for name, data in files.items()}
    record = serialize_group(attributes | {"arrays": layouts, "files": file_hashes})
    path = f"{directory}/{hash_bytes(record)}"
    for name, data in (files | {METADATA_FILE: record}).items():
        storage.write(f"{path}/{name}", data)
    return path


def _append_checksum(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(_CRC_BYTES, "little")


def _encode_array(name: str, rows: RowSequence, compressor: Compressor) -> tuple[bytes, dict[str, Any]]:
    """Return an array's data file in Zarr's `sharding_indexed` codec, and the layout that `Shard.read` needs."""
    row_shape, dtype = rows[0].shape, rows[0].dtype
    chunk_count = -(-len(rows) // max(CHUNK_BYTES // rows[0].nbytes, 1))
    chunk_rows = -(-len(rows) // chunk_count)

    def encode_chunk(start: int) -> bytes:
        values = np.ascontiguousarray(rows[start : start + chunk_rows])
        if padding := chunk_rows - len(values):
            values = np.concatenate([values, np.zeros((padding, *row_shape), dtype)])
        codec = compressor.codec.encode()
        return _append_checksum(blosc.compress(values, codec, compressor.level, blosc.SHUFFLE, _BLOSC_BLOCK_BYTES))

    chunks = list(compressor.map_chunks(encode_chunk, range(0, len(rows), chunk_rows)))
    byte_ranges = list(pairwise(accumulate(map(len, chunks), initial=0)))
    chunk_index = np.array([(start, stop - start) for start, stop in byte_ranges], "<u8")
    layout = {
        "file": f"{name}/c{'.0' * (1 + len(row_shape))}",
        "dtype": dtype.str,
        "shape": [len(rows), *row_shape],
        "rows": chunk_rows,
        "chunks": [[*byte_range, hash_bytes(chunk)] for byte_range, chunk in zip(byte_ranges, chunks, strict=True)],
    }
    return b"".join([*chunks, _append_checksum(chunk_index.tobytes())]), layout


def _serialize_array_metadata(layout: dict[str, Any], compressor: Compressor) -> bytes:
    def configure_extension(name: str, **configuration: object) -> dict[str, Any]:
        return {"name": name, "configuration": configuration}

    dtype, row_shape = np.dtype(layout["dtype"]), layout["shape"][1:]
    to_bytes, checksum = configure_extension("bytes", endian="little"), {"name": "crc32c"}
    compression = configure_extension(
        "blosc",
        typesize=dtype.itemsize,
        cname=compressor.codec,
        clevel=compressor.level,
        shuffle="shuffle",
        blocksize=_BLOSC_BLOCK_BYTES,
    )
    sharding = configure_extension(
        "sharding_indexed",
        chunk_shape=[layout["rows"], *row_shape],
        codecs=[to_bytes, compression, checksum],
        index_codecs=[to_bytes, checksum],
        index_location="end",
    )
    padded_shape = [layout["rows"] * len(layout["chunks"]), *row_shape]
    return serialize_json(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": layout["shape"],
            "data_type": dtype.name,
            "fill_value": dtype.type(0).item(),
            "chunk_grid": configure_extension("regular", chunk_shape=padded_shape),
            "chunk_key_encoding": configure_extension("default", separator="."),
            "codecs": [sharding],
        }
    )


class Shard:
    """A finished shard. Raises `CacheCorruptionError` when any bytes that it reads do not match their hash."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.storage, self.path = storage, path
        record = storage.read_checked(f"{path}/{METADATA_FILE}", path.rpartition("/")[2])
        self.attributes: dict[str, Any] = json.loads(record)["attributes"]
        self.arrays: dict[str, dict[str, Any]] = self.attributes["arrays"]

    @property
    def byte_count(self) -> int:
        """The compressed size of all chunks."""
        return sum(stop - start for layout in self.arrays.values() for start, stop, _ in layout["chunks"])

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name.removeprefix("features/") for name in self.arrays if name.startswith("features/"))

    def verify_files(self) -> None:
        for name, expected_hash in self.attributes["files"].items():
            self.storage.read_checked(f"{self.path}/{name}", expected_hash)

    def read_row(self, name: str, row: int) -> np.ndarray:
        return self.read(name, row, row + 1)[0]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return rows `start:stop` of an array."""
        layout = self.arrays[name]
        path, chunk_rows, (row_count, *row_shape) = f"{self.path}/{layout['file']}", layout["rows"], layout["shape"]
        stop = row_count if stop is None else stop
        chunks = layout["chunks"][start // chunk_rows : -(-stop // chunk_rows)]
        offset = min(chunk[0] for chunk in chunks)
        data = memoryview(self.storage.read(path, offset, max(chunk[1] for chunk in chunks)))
        values = np.empty((len(chunks) * chunk_rows, *row_shape), layout["dtype"])
        for i, (chunk_start, chunk_stop, expected_hash) in enumerate(chunks):
            if hash_bytes(chunk := data[chunk_start - offset : chunk_stop - offset]) != expected_hash:
                raise self.storage.create_corruption_error(path)
            blosc.decompress(chunk[:-_CRC_BYTES], values[i * chunk_rows : (i + 1) * chunk_rows])
        return values[start % chunk_rows :][: stop - start]
