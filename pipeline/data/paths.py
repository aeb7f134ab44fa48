"""Path normalization, and file look-up that tolerates lists written on another operating system."""

import os
import posixpath
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path

IGNORED_NAME_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")

_NAMES_PER_RUN = 32
_MEMBER_PATH = re.compile(r"(.+\.\w+)#((?:[^#]*/)?\d+)")


def fold_case(name: str) -> str:
    """Return one spelling for all names that differ only in letter case or Unicode normalization."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def normalize_path(path: str) -> str:
    """Return a listed path in normalized POSIX form."""
    return posixpath.normpath(path.strip().replace("\\", "/"))


def split_member(path: str) -> tuple[str, str]:
    """Split `<file>#<member>` into its parts. The member of an ordinary path is empty."""
    match = _MEMBER_PATH.fullmatch(path) if "#" in path else None
    return (match[1], match[2]) if match else (path, "")


def remove_suffix(path: str) -> str:
    """Return `path` without its file suffix. The path of a member has none."""
    return path if split_member(path)[1] else posixpath.splitext(path)[0]


def get_suffix(path: str) -> str:
    """Return the lower-case suffix of the file that `path` refers to."""
    return posixpath.splitext(split_member(path)[0])[1].lower()


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts frame 9 before frame 10, and time 1.25 before time 1.5."""
    return re.sub(r"(\d+)(\.\d+)?", lambda number: number[1].zfill(24) + (number[2] or ""), name)


class _Listing:
    """The entries of a directory. The names are joined into long strings, which need far less memory than a set."""

    def __init__(self, directory: Path) -> None:
        names: list[str] = []
        self.subdirectories: list[str] = []
        if os.path.isdir(directory):
            with os.scandir(directory) as entries:
                for entry in entries:
                    names.append(entry.name)
                    if not entry.name.startswith(IGNORED_NAME_PREFIXES) and entry.is_dir():
                        self.subdirectories.append(entry.name)
        names.sort()
        self.subdirectories.sort()
        # Runs of names are searched as substrings, after a binary search for the run.
        self._runs = [f"/{'/'.join(run)}/" for run in batched(names, _NAMES_PER_RUN)]
        self._first_names = names[::_NAMES_PER_RUN]

    def iterate_names(self) -> Iterator[str]:
        return (name for run in self._runs for name in run[1:-1].split("/"))

    def find_name(self, name: str) -> str | None:
        """Return the entry that equals `name`, else one that differs only in case, else None."""
        run_count = bisect_right(self._first_names, name)
        if run_count and f"/{name}/" in self._runs[run_count - 1]:
            return name
        return self._names_by_folded_name.get(fold_case(name))

    @cached_property
    def _names_by_folded_name(self) -> dict[str, str]:
        return {fold_case(name): name for name in self.iterate_names()}


class FileTree:
    """The files under a root. Each directory is listed once, so that a look-up needs no system call."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, _Listing] = {}
        self._resolved_directories: dict[str, str | None] = {"": ""}

    def list_names(self, directory: str = "") -> list[str]:
        """Return the sorted entries of `directory`, without those that start with `IGNORED_NAME_PREFIXES`."""
        names = self._get_listing(directory).iterate_names()
        return [name for name in names if not name.startswith(IGNORED_NAME_PREFIXES)]

    def list_directories(self, directory: str = "") -> list[str]:
        """Return the sorted paths of the subdirectories of `directory`."""
        return [posixpath.join(directory, name) for name in self._get_listing(directory).subdirectories]

    def find_path(self, path: str, suffixes: Sequence[str] = ()) -> str | None:
        """Return a normalized `path` as it is spelled on disk, or None if it does not exist.

        Letter case is ignored, and `suffixes` are tried if the listed suffix is absent. A leading slash means the
        root, as in NYUv2's lists, unless only the absolute path exists.
        """
        found = self._find_relative_path(path.lstrip("/"), suffixes)
        if found is None and os.path.isabs(path) and os.path.isfile(path):
            return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else path
        return found

    def find_first_path(self, *paths: str) -> str | None:
        """Return the first of `paths` that exists."""
        return next(filter(None, map(self.find_path, paths)), None)

    def _find_relative_path(self, path: str, suffixes: Sequence[str] = ()) -> str | None:
        parent, _, name = path.rpartition("/")
        if parent not in self._resolved_directories:
            self._resolved_directories[parent] = self._find_relative_path(parent)
        if (directory := self._resolved_directories[parent]) is None:
            return None
        listing = self._get_listing(directory)
        found = name if name == ".." else listing.find_name(name)
        for suffix in () if found else suffixes:
            found = found or listing.find_name(remove_suffix(name) + suffix)
        return f"{directory}/{found}" if directory and found else found

    def _get_listing(self, directory: str) -> _Listing:
        if directory not in self._listings:
            self._listings[directory] = _Listing(self.root / directory)
        return self._listings[directory]
