"""Crash-safe storage for the captions that one captioner generated for one data set.

The format is that of any captions file, with extra fields that identify each image's pixels. New records are appended
to a journal, which is merged into the file at the end of a run.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ..data.captions import parse_captions
from ..data.text import parse_json_records, read_text
from ..errors import DepthcalError
from ..utils.io import write_atomically


@dataclass(frozen=True)
class CaptionRecord:
    """One line of the file. The field names are its JSON keys."""

    image: str
    captions: list[str]
    split: str
    pixels: str
    """A hash of the decoded image."""
    stamp: list[int]
    """The image file's size, mtime and ctime. If they are unchanged, the image is not decoded again."""

    def format_line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


class CaptionStore:
    """The records at `path` and in its journal. The caller must hold an exclusive lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal_path = path.with_suffix(".journal")
        self._records: dict[str, list[CaptionRecord]] = {}
        for location, fields in parse_json_records(read_text(path) if path.exists() else "", path):
            try:
                fields["captions"] = list(parse_captions(fields, location))
                self._index_record(CaptionRecord(**fields))
            except TypeError as error:
                raise DepthcalError(f"{location} is corrupt. Delete the line to caption its image again.") from error
        for line in self._journal_path.read_bytes().splitlines() if self._journal_path.exists() else []:
            with suppress(ValueError, TypeError):  # partial write: that image is captioned again
                self._index_record(CaptionRecord(**json.loads(line)))

    def get_records(self, image: str) -> list[CaptionRecord]:
        """Return the records of the path `image`: at most one, unless splits with different roots share the path."""
        return self._records.get(image, [])

    def add_records(self, records: Iterable[CaptionRecord], *, sync: bool = True) -> None:
        """Append `records` to the journal, and fsync it if `sync` is true."""
        with self._journal_path.open("ab") as file:
            file.write(b"\n")  # terminates a partially written line
            for record in records:
                file.write(record.format_line().encode())
                self._index_record(record)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def merge_journal(self) -> None:
        """Move the journal's records into the captions file."""
        if self._journal_path.exists():
            with write_atomically(self.path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
                file.writelines(
                    record.format_line() for image in sorted(self._records) for record in self._records[image]
                )
            self._journal_path.unlink()

    def _index_record(self, new: CaptionRecord) -> None:
        others = [old for old in self.get_records(new.image) if old.split != new.split and old.pixels != new.pixels]
        self._records[new.image] = [*others, new]
