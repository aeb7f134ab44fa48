"""The two files of a heads directory: a JSON record and a safetensors file. docs/training.md has the format."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import DepthcalError
from ..store.filesystem import Storage
from ..utils.hashing import hash_bytes, hash_json

FORMAT = 2
RECORD = "heads.json"
STARTER = Path(__file__).parent.with_name("starter")

_RECOVERY_HINT = "Copy the heads again, or make new ones with `depthcal train-heads`."
_FORMAT_1_SHAPE_NAMES = {"look_width": "embedding_width", "domains": "domain_count"}
_FORMAT_1_TENSOR_NAMES = {
    "domains.gain": "domains.inverse_std",
    "domains.reach": "domains.distance_threshold",
    "seen": "training_image_hashes",
}


def open_directory(path: str | os.PathLike[str]) -> Storage:
    """Return the storage of the heads directory at a path or URL."""
    return Storage(path, _RECOVERY_HINT)


def resolve_source(source: str) -> Storage:
    """Return the existing heads directory for a path, a URL, a hub id or "starter"."""
    if source == "starter":
        storage = open_directory(STARTER)
    elif "://" in source or Path(source).expanduser().exists():
        storage = open_directory(source)
    elif source.count("/") != 1 or source.startswith((".", "/", "~")) or Path(source).parent.is_dir():
        raise DepthcalError(f"There are no heads at {source}. Give a directory, a URL, a hub id or `starter`.")
    else:
        from ..frozen.hub import fetch_model_files

        storage = open_directory(fetch_model_files(source, [RECORD, "heads-*.safetensors"]))
    if RECORD not in storage.list_names():
        raise DepthcalError(f"{source} holds no {RECORD}. Give --heads a directory that `depthcal train-heads` wrote.")
    return storage


def write_files(storage: Storage, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write the weights and then replace the record atomically, so a failure leaves earlier heads intact."""
    # Copies, because safetensors refuses tied or non-contiguous tensors.
    copies = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    weights = safetensors.torch.save(copies)
    weights_name, previous_name = f"heads-{hash_bytes(weights)}.safetensors", None
    record = {"format": FORMAT, **record, "weights": weights_name}
    if RECORD in storage.list_names():
        with suppress(DepthcalError):
            previous_name = read_record(storage)["weights"]
    storage.write(weights_name, weights, durable=True)
    storage.write(RECORD, json.dumps(record | {"checksum": hash_json(record)}, indent=1).encode(), durable=True)
    if previous_name != weights_name and previous_name in storage.list_names():
        storage.fs.rm_file(f"{storage.root}/{previous_name}")


def read_record(storage: Storage) -> dict[str, Any]:
    """Return the verified record, with the field names of the current format."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(storage.read(RECORD))
        if record["format"] > FORMAT:
            raise DepthcalError(
                f"{storage.url} holds heads of format {record['format']}, and this release reads formats up to "
                f"{FORMAT}. Upgrade depthcal."
            )
        if record.pop("checksum") == hash_json(record):
            if record["format"] == 1:
                record["shape"] = _rename_keys(record["shape"], _FORMAT_1_SHAPE_NAMES)
            return {"custom_class": None, "sweep": [], "adapted_from": []} | record
    raise storage.create_corruption_error(RECORD)


def read_weights(storage: Storage, record: Mapping[str, Any]) -> bytes:
    """Return the safetensors file, verified against the hash in its name."""
    return storage.read_checked(record["weights"], Path(record["weights"]).stem.removeprefix("heads-"))


def read_tensors(storage: Storage, record: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the verified tensors, with the names of the current format."""
    tensors = safetensors.torch.load(read_weights(storage, record))
    return _rename_keys(tensors, _FORMAT_1_TENSOR_NAMES) if record["format"] == 1 else tensors


def _rename_keys(values: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in values.items()}
