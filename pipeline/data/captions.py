"""Caption files: JSON Lines, and RSA's directory tree with one text file per image."""

import json
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import DepthcalError
from ..utils.io import write_atomically
from .paths import FileTree, fold_case, normalize_path, remove_suffix
from .text import Fields, iterate_lines, parse_json_records

MAX_CAPTION_CHARS = 4000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

type CaptionLookup = Callable[[str, str], tuple[str, ...]]
"""Maps (split name, image path) to the image's captions, which may be empty."""


def check_caption(text: str, location: str = "") -> str:
    """Return `text` with white space and control characters collapsed to single spaces.

    Raises:
        DepthcalError: The caption is empty or longer than `MAX_CAPTION_CHARS`.
    """
    prefix = f"{location}: the" if location else "The"
    if len(text) > MAX_CAPTION_CHARS:
        raise DepthcalError(
            f"{prefix} caption has {len(text):,} characters; the limit is {MAX_CAPTION_CHARS:,}. Use one sentence."
        )
    if not (text := " ".join((text if text.isprintable() else _CONTROL_CHARACTER.sub(" ", text)).split())):
        raise DepthcalError(f"{prefix} caption is empty. Describe the scene in one sentence.")
    return text


def parse_captions(fields: Fields, location: str) -> tuple[str, ...]:
    """Return the non-blank entries of the `captions` field, which is a string or a list of strings."""
    value = fields.get("captions")
    texts = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise DepthcalError(f'{location}: "captions" must be a string or a list of strings.')
    return tuple(check_caption(text, location) for text in texts if text.strip())


def write_captions(path: Path, captions: Mapping[str, Sequence[str]]) -> None:
    """Atomically write a JSON Lines file of captions by image path."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"image": name, "captions": list(texts)}) + "\n" for name, texts in captions.items())


def open_captions(path: Path, dataset: str, root: Path) -> CaptionLookup:
    """Return a look-up into a captions file or tree. An image's suffix and letter case need not match."""
    return _open_caption_tree(FileTree(path), dataset) if path.is_dir() else _CaptionIndex(path, root).find_captions


class _CaptionIndex:
    """A captions file in a temporary SQLite database, whose memory use is independent of the file's size."""

    def __init__(self, path: Path, root: Path) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE captions (key TEXT, image TEXT, lines TEXT)")
        self._database.executemany("INSERT INTO captions VALUES (?, ?, ?)", self._iterate_rows(path, root))
        self._database.execute("CREATE INDEX captions_by_key ON captions (key)")

    def find_captions(self, split: str, image: str) -> tuple[str, ...]:
        """Return the captions of all lines for `image`, in file order. An exact match has priority."""
        query = "SELECT image, lines FROM captions WHERE key = ? ORDER BY rowid"
        if not (rows := self._database.execute(query, (self._get_key(image),)).fetchall()):
            return ()
        best_match = ascii(image) if any(name == ascii(image) for name, _ in rows) else rows[-1][0]
        return tuple(text for name, lines in rows if name == best_match for text in lines.split("\n"))

    def _iterate_rows(self, path: Path, root: Path) -> Iterator[tuple[str, str, str]]:
        root_prefix = f"{root.as_posix()}/"
        for location, fields in parse_json_records(iterate_lines(path), path):
            if not isinstance(fields.get("image"), str) or "captions" not in fields:
                raise DepthcalError(f'{location}: expected {{"image": "path from the root", "captions": ["..."]}}.')
            image = normalize_path(fields["image"]).removeprefix(root_prefix).lstrip("/")
            if texts := parse_captions(fields, location):
                yield self._get_key(image), ascii(image), "\n".join(texts)

    @staticmethod
    def _get_key(image: str) -> str:
        return ascii(fold_case(remove_suffix(image)).lstrip("/"))  # SQLite rejects the surrogates of undecodable names


def _open_caption_tree(tree: FileTree, dataset: str) -> CaptionLookup:
    """`tree` may be rooted at any level of RSA's text/text_all/<data set>/<split>/."""
    base_directory = tree.find_first_path(f"text/text_all/{dataset}", f"text_all/{dataset}", dataset) or ""

    def find_captions(split: str, image: str) -> tuple[str, ...]:
        for directory in (split, "", "train", "test") if split == "val" else (split, ""):
            if found := tree.find_path(
                normalize_path(f"{base_directory}/{directory}/{remove_suffix(image)}.txt").lstrip("/")
            ):
                lines, prefix = enumerate(iterate_lines(tree.root / found), 1), f"{tree.root}/{found}, line "
                return tuple(check_caption(line, f"{prefix}{number}") for number, line in lines if line.strip())
        return ()

    return find_captions
