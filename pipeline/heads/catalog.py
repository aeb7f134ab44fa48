"""List the heads directories of a cache, and select the default heads."""

import logging
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DepthcalError
from ..store import Entry
from ..store.cache import list_readable_entries
from ..store.filesystem import Storage
from .serialization import RECORD, open_directory, read_record, read_weights
from .trained import Heads

log = logging.getLogger(__name__)

type HeadsSource = Heads | str | os.PathLike[str]
"""Heads, or a directory, a URL, a hub id, "starter", or the name of a directory under the cache's heads/."""


@dataclass(frozen=True)
class HeadsEntry:
    """One directory under a cache's heads/. If its record is unreadable, only `name`, `url` and `problem` are set."""

    name: str
    url: str
    problem: str | None = None
    """Why these heads are not selected by default, if they are not."""
    created: float = 0.0
    """Seconds since 1970."""
    recipe_name: str | None = None
    seed: int | None = None
    datasets: tuple[str, ...] = ()
    validation_abs_rel: float | None = None


def load_heads(cache: str | os.PathLike[str], source: HeadsSource) -> Heads:
    """Load `source`. "starter" and an existing path take precedence over heads of that name in `cache`."""
    if isinstance(source, Heads):
        return source
    is_name = isinstance(source, str) and source != "starter" and "/" not in source and not Path(source).exists()
    if is_name and source in (storage := Storage(cache)).list_names("heads"):
        return Heads.load(f"{storage.url}/heads/{source}")
    return Heads.load(source)


def list_heads(cache: str | os.PathLike[str]) -> list[HeadsEntry]:
    """Return every heads directory of `cache`: first those with an unreadable record, then the rest, newest first."""
    return list(_iterate_entries(Storage(cache)))


def find_heads(cache: str | os.PathLike[str]) -> str | None:
    """Return the URL of the newest usable heads in `cache`, or None. Logs the choice and any heads that it skips."""
    for entry in _iterate_entries(Storage(cache)):
        if entry.problem is None:
            log.info("Using the newest usable heads in the cache: %s. To choose, give --heads.", entry.url)
            return entry.url
        log.warning("Skipping the heads %s: %s", entry.name, entry.problem)
    return None


def _iterate_entries(cache: Storage) -> Iterator[HeadsEntry]:
    """Weights are verified lazily, so that `find_heads` reads only those of the heads that it considers."""
    readable = []
    for name in cache.list_names("heads"):
        directory = open_directory(f"{cache.url}/heads/{name}")
        try:
            if RECORD in directory.list_names():
                readable.append((name, directory, read_record(directory)))
        except DepthcalError as error:
            yield HeadsEntry(name, directory.url, str(error))
    splits = list_readable_entries(cache) if readable else []
    for name, directory, record in sorted(readable, key=lambda item: -item[2]["created"]):
        yield HeadsEntry(
            name=name,
            url=directory.url,
            problem=_find_problem(directory, record, splits),
            created=record["created"],
            recipe_name=record["recipe_name"],
            seed=record["seed"],
            datasets=tuple(training_set["dataset"] for training_set in record["training_sets"]),
            validation_abs_rel=record["history"][-1].get("validation_abs_rel") if record["history"] else None,
        )


def _find_problem(directory: Storage, record: dict[str, Any], splits: list[Entry]) -> str | None:
    try:
        read_weights(directory, record)
    except DepthcalError as error:
        return str(error)
    if record["custom_class"]:
        return f"they need the class {record['custom_class']}. Load them in Python with Heads.load(path, head=...)."
    for split in splits:
        if changed_data := _find_changed_data(record, split):
            command = ["depthcal", "train-heads"]
            # Ancestors after the first were adapted too, possibly to the same outdated data.
            command += ["--init", record["adapted_from"][0]["heads"]] if record["adapted_from"] else []
            return (
                f"{changed_data} of {split.dataset}/{split.split} changed after they were trained. "
                f"Run `{shlex.join(command)}` again, or select them with --heads."
            )
    return None


def _find_changed_data(record: dict[str, Any], split: Entry) -> str | None:
    """Describe the data of `split` that the heads of `record` were trained on and that has changed since, if any."""
    backbones = [x["backbone"]["fingerprint"] for x in record["training_sets"] if x["dataset"] == split.dataset]
    if not backbones or split.split == "test":
        return None
    if split.ground_truth_changed > record["created"]:
        return "the ground truth"
    # Unlike the ground truth, extra features are stored separately for each backbone and text encoder.
    if split.backbone.fingerprint in backbones and split.text.fingerprint == record["text"]["fingerprint"]:
        for name, change_time in split.features_changed.items():
            if change_time > record["created"] and name in record["recipe"]["features"]:
                return f"the feature {name}"
    return None
