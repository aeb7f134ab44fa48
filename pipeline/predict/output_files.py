"""Names, ownership and transactional replacement of the output files of one input.

Every output is the input's output stem plus a suffix. The sidecar, `<stem>.json`, lists the others: a file that no
sidecar lists belongs to the user and is never replaced.
"""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ..errors import DepthcalError

SUFFIXES = {
    "depth": ".npy",
    "sidecar": ".json",
    "preview": ".preview.jpg",
    "out_of_range": ".mask.png",
    "near": ".near.npy",
    "far": ".far.npy",
    "png": ".depth.png",
    "ply": ".ply",
    "frames": ".frames",
    "video_preview": ".preview.mp4",
}
FORMAT = "depthcal prediction 1"
STAGING_SUFFIX = ".partial"

_LOCK_NAME, _PREVIOUS_SIDECAR_NAME = "lock", "previous"
"""Files in a staging directory. They have no suffix, so no output can have these names."""

type Sidecar = dict[str, Any]


class DiskFullError(DepthcalError):
    """The output file system has no space or quota left, so the remaining inputs would fail too."""


def get_output_path(stem: Path, kind: str) -> Path:
    """Return the path of the output `kind`, a key of `SUFFIXES`."""
    return stem.with_name(stem.name + SUFFIXES[kind])


def read_sidecar(stem: Path) -> Sidecar:
    """Return the content of `<stem>.json`, or an empty dict if it is missing or is not a depthcal sidecar."""
    return _parse_sidecar(get_output_path(stem, "sidecar"))


def read_complete_sidecar(stem: Path) -> Sidecar:
    """Return the sidecar if each file that it lists exists with the recorded size, and an empty dict otherwise."""
    sidecar = read_sidecar(stem)
    with suppress(OSError, KeyError):
        sizes = {name: stem.with_name(name).stat().st_size for name in sidecar["file_sizes"]}
        if sizes == sidecar["file_sizes"] and not _get_staging_directory(stem).exists():
            return sidecar
    return {}


def list_owned_paths(stem: Path) -> set[Path]:
    """Return the outputs of an earlier run at `stem`, whether it finished or was interrupted."""
    paths = _list_uncommitted_paths(stem)
    if sidecar := read_sidecar(stem):
        paths |= _list_recorded_paths(stem, sidecar) | {get_output_path(stem, "sidecar")}
    return paths


def check_output_conflicts(stem: Path, kinds: Iterable[str]) -> None:
    """Raise `DepthcalError` if writing the outputs `kinds` would replace a file that no earlier run owns."""
    existing_paths = {path for kind in kinds if os.path.lexists(path := get_output_path(stem, kind))}
    if existing_paths and (conflicts := existing_paths - list_owned_paths(stem)):
        raise DepthcalError(
            f"Output path {min(conflicts)} already exists and is not listed in a depthcal sidecar file. "
            "Move it, or set --out to another directory."
        )


class OutputTransaction:
    """Replaces the outputs at one stem, so that files of two runs are never visible together.

    New files are written to a hidden staging directory. `commit` removes the previous files, and then moves the new
    ones into position, the sidecar last. Meanwhile both sidecars are in the staging directory, where they record
    which visible files the next transaction must remove if this process is killed.
    """

    def __init__(self, stem: Path) -> None:
        self.stem, self.directory = stem, _get_staging_directory(stem)
        self._staged_kinds: list[str] = []

    def stage_file(self, kind: str) -> Path:
        """Return the path at which to write the output `kind`."""
        self._staged_kinds.append(kind)
        return self.directory / get_output_path(self.stem, kind).name

    def remove_previous(self, kept_paths: Iterable[Path] = ()) -> None:
        """Remove the committed outputs except `kept_paths`, starting with the sidecar that marks them as complete."""
        if sidecar := read_sidecar(self.stem):
            get_output_path(self.stem, "sidecar").replace(self.directory / _PREVIOUS_SIDECAR_NAME)
            _remove_files(_list_recorded_paths(self.stem, sidecar) - set(kept_paths))
            (self.directory / _PREVIOUS_SIDECAR_NAME).unlink()

    def commit(self, fields: Sidecar) -> Sidecar:
        """Publish the staged files, and return their sidecar: `fields` with `format`, `files` and `file_sizes`.

        The outputs that `fields["files"]` already lists stay in position and become part of the result.
        """
        check_output_conflicts(self.stem, ["sidecar", *self._staged_kinds])
        kept_paths = _list_recorded_paths(self.stem, fields)
        staged_paths = {kind: self.directory / get_output_path(self.stem, kind).name for kind in self._staged_kinds}
        # A video's preview has its own suffix, but the same key as a photo's.
        files = {kind.removeprefix("video_"): path.name for kind, path in staged_paths.items()}
        paths = [*sorted(kept_paths), *staged_paths.values()]
        sizes = {path.name: path.stat().st_size for path in paths if path.is_file()}
        sidecar = {"format": FORMAT} | fields | {"files": fields.get("files", {}) | files, "file_sizes": sizes}
        sidecar_path = self.directory / get_output_path(self.stem, "sidecar").name
        sidecar_path.write_text(json.dumps(sidecar, indent=2) + "\n", encoding="utf-8")
        self.remove_previous(kept_paths)
        for path in (*staged_paths.values(), sidecar_path):
            path.replace(self.stem.with_name(path.name))
        return sidecar


@contextmanager
def open_transaction(stem: Path) -> Iterator[OutputTransaction]:
    """Lock `stem`, discard what an interrupted run left there, and yield a transaction. It is rolled back on error."""
    transaction = OutputTransaction(stem)
    with translate_write_errors(stem):
        transaction.directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(transaction.directory / _LOCK_NAME)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise DepthcalError(f"Another process is writing {stem}.*. Wait for it, or use another --out.") from error
        try:
            _roll_back(stem)
            yield transaction
        finally:
            try:
                _roll_back(stem)
            finally:
                lock.release()
            with suppress(OSError):  # another process may have taken the lock by now
                (transaction.directory / _LOCK_NAME).unlink(missing_ok=True)
                transaction.directory.rmdir()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` from writing the outputs at `path` as a `DepthcalError` with the corrective action."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write the outputs {path}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(
                f"{message}: the disk is full ({error.strerror}). "
                "Free some space and run the same command again; finished inputs are kept and skipped."
            ) from error
        raise DepthcalError(f"{message}: {error.strerror or error}. Correct that, or use another --out.") from error


def _get_staging_directory(stem: Path) -> Path:
    return stem.with_name(f".{stem.name}{STAGING_SUFFIX}")


def _parse_sidecar(path: Path) -> Sidecar:
    with suppress(OSError, ValueError, LookupError, TypeError):
        sidecar: Sidecar = json.loads(path.read_bytes())
        if sidecar["format"] == FORMAT and isinstance(sidecar["files"], dict):
            return sidecar
    return {}


def _list_recorded_paths(stem: Path, sidecar: Sidecar) -> set[Path]:
    """Return the paths that `sidecar` lists. A name that is not an output of `stem` is ignored."""
    paths = (get_output_path(stem, kind) for kind in SUFFIXES)
    return {path for path in paths if path.name in sidecar.get("files", {}).values()}


def _list_uncommitted_paths(stem: Path) -> set[Path]:
    """Return the visible files of an interrupted commit: previous ones not yet removed, and new ones already moved."""
    directory = _get_staging_directory(stem)
    previous_paths = _list_recorded_paths(stem, _parse_sidecar(directory / _PREVIOUS_SIDECAR_NAME))
    new_paths = _list_recorded_paths(stem, read_sidecar(directory / stem.name))
    return previous_paths | {path for path in new_paths if not (directory / path.name).exists()}


def _roll_back(stem: Path) -> None:
    """Remove the visible files of an interrupted commit, and then empty the staging directory."""
    directory = _get_staging_directory(stem)
    if staged_paths := [path for path in directory.iterdir() if path.name != _LOCK_NAME]:
        _remove_files(_list_uncommitted_paths(stem))
        # Were the staged sidecar removed later, an interruption would make the deleted files count as moved.
        _remove_files([get_output_path(directory / stem.name, "sidecar"), *staged_paths])


def _remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_file():
            path.unlink()
