"""The format-independent content of a report. All strings are plain text, which the writers escape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_DISPLAY_NAMES = {"nyu": "NYUv2", "kitti": "KITTI", "sunrgbd": "SUN RGB-D", "ddad": "DDAD"}


def format_dataset_names(*datasets: str) -> str:
    """Join the display names of `datasets` with plus signs."""
    return " + ".join(_DISPLAY_NAMES.get(name, name) for name in datasets)


class Note(NamedTuple):
    text: str
    command: str = ""
    """A command line that produces what `text` reports as missing."""


class Cell(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation over seeds, if there are several."""
    seeds: int
    paper: float | None = None
    """The value that the paper reports."""
    best: bool = False


@dataclass(frozen=True)
class TableRow:
    method: str
    """The recipe or baseline name in tables.csv."""
    training: tuple[str, ...]
    labels: Sequence[str]
    cells: dict[str, Cell]
    """By column."""
    uses_ground_truth: bool = False


@dataclass(frozen=True)
class TableBlock:
    """The rows of one model set on one split."""

    models: str
    dataset: str
    split: str
    images: int
    protocol: str
    standard: bool | None
    rows: list[TableRow]

    @property
    def heading(self) -> str:
        standard = {True: ["the standard split"], False: ["not the standard split"], None: []}[self.standard]
        protocol = [f"protocol {self.protocol}"] * bool(self.protocol)
        frames = ", ".join(
            [f"{self.images:,} {self.split} images of {format_dataset_names(self.dataset)}", *protocol, *standard]
        )
        return f"{self.models}: {frames}"


@dataclass
class Table:
    key: str | None
    """The name in tables.csv: the paper's table number if it has one. None omits the table from that file."""
    title: str
    labels: Sequence[str]
    columns: dict[str, str]
    """Column name in tables.csv -> heading."""
    blocks: list[TableBlock] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    digits: int = 3

    @property
    def headings(self) -> list[str]:
        return [*self.labels, *self.columns.values()]

    def format_number(self, value: float) -> str:
        return f"{value:.{self.digits}f}"

    def add_note(self, note: Note) -> None:
        if note not in self.notes:
            self.notes.append(note)


class FigureImage(NamedTuple):
    data: bytes
    suffix: str
    """ "jpeg" or "png"."""
    description: str
    caption: str = ""
    """The frame's caption that the heads received."""


@dataclass
class Gallery:
    title: str
    figures: list[FigureImage]
    half_width: bool = False
    """Whether to lay out two figures per row."""


@dataclass
class Section:
    title: str
    text: str
    tables: list[Table] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)


@dataclass(frozen=True)
class Document:
    metadata: list[tuple[str, str]]
    """(name, value) pairs that describe the data, models and options."""
    sections: list[Section]

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in section.tables]
