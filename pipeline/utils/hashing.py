"""Content hashes. Their values are stored in caches and heads, so the hashed bytes must not change."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def hash_bytes(data: bytes | memoryview) -> str:
    """Return the XXH3-128 hash of `data` as 32 hexadecimal digits."""
    return xxhash.xxh3_128_hexdigest(data)


def hash_file(path: Path) -> str:
    """Return `hash_bytes` of the file's contents, without loading the whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def hash_json(value: Any) -> str:
    """Return the hash of a JSON value with sorted keys and default separators, as in model fingerprints."""
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def serialize_json(value: Any) -> bytes:
    """Return the canonical compact encoding that the cache stores, so that equal values have equal hashes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
