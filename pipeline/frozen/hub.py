"""Locate a model's files on disk or on the Hugging Face hub, and memoize the hashes of their contents."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import DepthcalError
from ..utils.hashing import hash_file, hash_json
from ..utils.io import write_atomically

log = logging.getLogger(__name__)


def fetch_model_files(source: str, patterns: Sequence[str]) -> Path:
    """Return the local directory of `source`, which is a directory or a hub id.

    Only files that match the glob `patterns` are downloaded. No request is made if the hub's cache has all of them.
    """
    directory = Path(source).expanduser()
    if directory.is_dir():
        return directory
    if source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise DepthcalError(f"{source} is neither a directory nor a hub id of the form owner/name.")
    return _find_complete_snapshot(source, patterns) or _download_snapshot(source, patterns)


def _find_complete_snapshot(source: str, patterns: Sequence[str]) -> Path | None:
    """Return the cached snapshot of `source` if no file that matches `patterns` can be missing from it."""
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(str(snapshot_download(source, allow_patterns=list(patterns), local_files_only=True)))
    except (OSError, ValueError):
        return None
    # The client detects missing files only if it has cached the repository's file listing.
    has_listing = (snapshot.parent.parent / "trees" / f"{snapshot.name}.json").is_file()
    return snapshot if has_listing or all(any(snapshot.glob(pattern)) for pattern in patterns) else None


@cache
def _log_download(source: str) -> None:
    """Log once per model, although its files may be downloaded in several calls."""
    log.info("Fetching %s from the Hugging Face hub (once).", source)


def _download_snapshot(source: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    _log_download(source)
    try:
        with suppress_hub_output():
            return Path(str(snapshot_download(source, allow_patterns=list(patterns))))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DepthcalError(
            f"{source} is not a directory, and the Hugging Face hub has no such model that you may read. "
            "Check the name; for a private or gated model, run `hf auth login`."
        ) from error
    except Exception as error:  # the client propagates the exceptions of its HTTP and file system calls
        action = (
            "Unset HF_HUB_OFFLINE"
            if constants.HF_HUB_OFFLINE
            else f"Check the network and that {constants.HF_HUB_CACHE} (set by HF_HOME) is writable and has free space"
        )
        raise DepthcalError(
            f"Cannot download {source} from the Hugging Face hub ({type(error.__cause__ or error).__name__}). "
            f"{action}, or copy the model from another machine: into HF_HOME, or as a directory for its option."
        ) from error


@contextmanager
def suppress_hub_output() -> Iterator[None]:
    """Disable the hub client's progress bars, and the log messages of that client and of transformers."""
    from huggingface_hub import utils

    loggers = [logging.getLogger(name) for name in ("huggingface_hub", "transformers")]
    levels, bars_enabled = [logger.level for logger in loggers], not utils.are_progress_bars_disabled()
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    if bars_enabled:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if bars_enabled:
            utils.enable_progress_bars()


def hash_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' contents, in the order given. A file is read again only after it changes."""
    return hash_json([memoize_on_disk("bytes", [path], lambda files: hash_file(files[0])) for path in paths])


def memoize_on_disk(namespace: str, paths: Sequence[Path], compute: Callable[[Sequence[Path]], Any]) -> Any:
    """Return the JSON value `compute(paths)`, cached under `namespace` until a file's size or timestamps change."""
    stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
    entry_path = get_memo_directory() / f"{hash_json([namespace, [str(path.resolve()) for path in paths], stats])}.json"
    with suppress(OSError, ValueError):
        return json.loads(entry_path.read_bytes())
    value = compute(paths)
    if entry_path.is_absolute():  # "~" stays unexpanded for a user without a home directory
        with suppress(OSError), write_atomically(entry_path) as temporary_path:  # the directory may be read-only
            temporary_path.write_text(json.dumps(value))
    return value


def get_memo_directory() -> Path:
    """Return the directory of `memoize_on_disk`'s entries."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "depthcal", "models")
