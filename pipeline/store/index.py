"""Indexes, which list the shard rows of a split. They are the only files of the cache that are ever replaced.

Each (data set, split, backbone, text encoder) has a directory with `started.json`, written before the work, and
`index.json`, written after it. Either one shows that the other is missing. The index names pages, which list frames.
"""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from ..frozen.backbones.fingerprint import resolve_backbone_id
from ..utils.hashing import hash_bytes, serialize_json
from ..utils.model_id import ModelId
from .external import get_relative_depth_name
from .filesystem import CacheCorruptionError, Storage

STARTED_FILE, INDEX_FILE = "started.json", "index.json"
FRAMES_PER_PAGE = 1024


def format_model_options(backbone: ModelId, text: ModelId) -> list[str]:
    """Return the options of `extract` that select these models, whichever others the cache contains."""
    options = ["--backbone", resolve_backbone_id(backbone).source, "--text-encoder", text.source]
    if size := _format_input_size(backbone):
        options += ["--input-size", size]
    if backbone.settings.get("keep_border"):
        options.append("--keep-border")
    if name := get_relative_depth_name(backbone):
        options += ["--relative-depth", name if os.path.isabs(name) else f"{name}=DIR"]
    return options


def describe_model(model: ModelId) -> str:
    """Return the model's name, with a backbone's input size and external maps."""
    model = resolve_backbone_id(model)
    description = f"{model} at {size}" if (size := _format_input_size(model)) else str(model)
    return f"{description}, relative depth from {name}" if (name := get_relative_depth_name(model)) else description


def _format_input_size(backbone: ModelId) -> str:
    size = backbone.settings.get("size") or ""
    return "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)


@dataclass(frozen=True)
class Entry:
    """One split under one backbone and one text encoder."""

    dataset: str
    split: str
    backbone: ModelId
    text: ModelId
    written: float = field(default=0.0, compare=False)
    """The Unix time of the last change to its index; 0 if it has none."""
    options: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The options of `extract` that reproduce it, without `--cache`."""
    ground_truth_changed: float = field(default=0.0, compare=False, repr=False)
    """The Unix time at which the depth or the external maps of existing frames last changed; 0 if they never did."""
    features_changed: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    """The same for each extra feature."""

    def __hash__(self) -> int:
        return hash(self.directory)

    @property
    def directory(self) -> str:
        return f"splits/{self.dataset}/{self.split}/{self.backbone.fingerprint[:16]}-{self.text.fingerprint[:16]}"

    def format_command(self, url: str) -> str:
        """Return the command line that creates, finishes or repairs it in the cache at `url`."""
        options = list(self.options or ("--dataset", self.dataset, "--split", self.split))
        if "--backbone" in options:  # `starter` may have named an earlier decoder when the options were stored
            options[options.index("--backbone") + 1] = resolve_backbone_id(self.backbone).source
        return shlex.join(["depthcal", "extract", *options, "--cache", url])

    def to_json(self) -> dict[str, Any]:
        """Return the "entry" item of an index."""
        fields = asdict(self)
        return {name: fields[name] for name in ("dataset", "split", "backbone", "text", "options")}

    @staticmethod
    def from_json(index: dict[str, Any]) -> "Entry":
        fields = index["entry"]
        return Entry(
            dataset=fields["dataset"],
            split=fields["split"],
            backbone=ModelId(**fields["backbone"]),
            text=ModelId(**fields["text"]),
            written=index.get("written", 0.0),
            options=tuple(fields["options"]),
            ground_truth_changed=index.get("ground_truth_changed", 0.0),
            features_changed={name: record.get("changed", 0.0) for name, record in index.get("features", {}).items()},
        )


def serialize_with_checksum(content: dict[str, Any]) -> bytes:
    return serialize_json({"checksum": hash_bytes(serialize_json(content)), "content": content})


def read_index(storage: Storage, path: str) -> dict[str, Any]:
    """Return the content of a `STARTED_FILE` or `INDEX_FILE`. Raise `CacheCorruptionError` on a wrong checksum."""
    data = storage.read(path)
    with suppress(ValueError, KeyError, TypeError):
        if serialize_with_checksum(content := json.loads(data)["content"]) == data:
            return content
    raise storage.create_corruption_error(path)


def try_read_index(storage: Storage, path: str) -> dict[str, Any] | None:
    """Return what `read_index` returns, or None if the file is missing or corrupt."""
    try:
        return read_index(storage, path)
    except CacheCorruptionError:
        return None


def get_page_path(page_hash: str) -> str:
    return f"pages/{page_hash}.json"


def read_page(storage: Storage, page_hash: str) -> dict[str, Any]:
    return json.loads(storage.read_checked(get_page_path(page_hash), page_hash))


@dataclass
class IndexReferences:
    """The paths of the pages and shards that an index depends on."""

    pages: set[str] = field(default_factory=set)
    shards: set[str] = field(default_factory=set)
    errors: list[CacheCorruptionError] = field(default_factory=list)
    """One for each unreadable page. If there are any, `shards` may be incomplete."""


def collect_references(storage: Storage, index: dict[str, Any]) -> IndexReferences:
    """Read the pages of `index` that locate rows, and return all that it refers to."""
    references = IndexReferences()
    for feature in index.get("features", {}).values():
        references.shards.update(feature["shards"])
    for kind, page_hash in iterate_page_hashes(index):
        references.pages.add(get_page_path(page_hash))
        if kind not in ("frames", "views"):
            continue
        try:
            page = read_page(storage, page_hash)
        except CacheCorruptionError as error:
            references.errors.append(error)
        else:
            references.shards.update(page["maps"]["shards"], page["text"]["shards"] if kind == "frames" else ())
    return references


def iterate_page_hashes(index: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the hash of every page."""
    for page_hashes in index["pages"]:
        yield from page_hashes.items()
