"""Split lists and manifests: lines of `image depth [focal]`, CSV with a header, or JSON Lines."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ..errors import DepthcalError
from ..utils.io import write_atomically
from .captions import parse_captions
from .depth_io import DEPTH_SUFFIXES
from .image_io import IMAGE_SUFFIXES
from .packed_list import PackedList
from .paths import normalize_path
from .text import (
    Fields,
    enumerate_content_lines,
    iterate_lines,
    normalize_field_name,
    parse_json_records,
    parse_number_field,
)
from .types import Camera, Frame, Split

log = logging.getLogger(__name__)

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_FIELD_NAMES = {"image", "depth", "mask", "split", "group", "depth_scale", "fx", "fy", "cx", "cy", "focal", "captions"}
_MAX_HEADER_OFFSET = 20
"""Number of lines searched for a table header, which may follow titles and notes."""

# A path ends at its suffix, not at the first space, so paths with spaces need no quotes.
_SUFFIX = "|".join(re.escape(suffix) for suffix in (*IMAGE_SUFFIXES, *DEPTH_SUFFIXES))
_SEPARATOR = r"""[\s,;|"']"""
_LIST_LINE = re.compile(
    rf"""["']?(?P<image>(?>.+?(?:{_SUFFIX})(?={_SEPARATOR}))){_SEPARATOR}++(?P<depth>none|.+?(?:{_SUFFIX}))"""
    rf"""(?:{_SEPARATOR}++(?P<focal>[^\s;|"']*[^\s,;|"']))?{_SEPARATOR}*+""",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Row:
    """A frame as it is listed, before its files are located."""

    location: str
    """The file and line, for error messages."""
    frame: Frame
    """An empty `depth` marks a frame that is skipped and counted."""
    split: str | None = None


def read_rows(path: Path) -> PackedList[Row]:
    """Stream a split list or manifest into rows. The format is detected from the content."""
    field_names: set[str] = set()

    def iterate_rows() -> Iterator[Row]:
        for location, fields in _iterate_records(path):
            field_names.update(fields)
            yield _parse_row(fields, location)

    if not (rows := PackedList(iterate_rows())):
        raise DepthcalError(f"{path} lists no frames. Add one line per frame, with its image and its depth file.")
    if unknown := sorted(field_names - _FIELD_NAMES - {""}):
        log.warning("%s: ignoring %s. The fields are: %s.", path, ", ".join(unknown), ", ".join(sorted(_FIELD_NAMES)))
    return rows


def find_split_in_name(path: Path) -> str | None:
    """Return the split that a file name states, such as test for eigen_test_files_with_gt.txt."""
    names = {SPLIT_ALIASES[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_ALIASES}
    return names.pop() if len(names) == 1 else None


def write_manifest(split: Split, directory: Path | str, input_paths: Iterable[Path | str] = ()) -> Path:
    """Atomically write `<directory>/<dataset>-<split>.jsonl`, which `read_rows` reads back, and return its path.

    Nothing is written if that path is one of `input_paths`.
    """
    path = Path(directory) / f"{split.dataset}-{split.name}.jsonl"
    if path.resolve() in (Path(file).expanduser().resolve() for file in input_paths):
        return path
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        for frame in split.frames:
            fields = {
                "image": frame.image,
                "depth": frame.depth,
                "mask": frame.mask or None,
                "split": split.name,
                "group": frame.group,
                "depth_scale": frame.depth_scale or split.depth_scale,
                **(vars(frame.camera) if frame.camera else {}),
                "captions": frame.captions,
            }
            file.write(json.dumps({key: value for key, value in fields.items() if value is not None}) + "\n")
    return path


def _iterate_records(path: Path) -> Iterator[tuple[str, Fields]]:
    remaining_lines = iterate_lines(path)
    first_lines = list(islice(remaining_lines, _MAX_HEADER_OFFSET))
    lines = chain(first_lines, remaining_lines)
    if path.suffix.lower() in (".jsonl", ".json") or "".join(first_lines).lstrip().startswith("{"):
        return parse_json_records(lines, path)
    for line_number, line in enumerate(first_lines, 1):
        for delimiter in ",;\t|":
            header = [normalize_field_name(cell.strip(" \"'#\n")) for cell in line.split(delimiter)]
            if "image" in header and "depth" in header:
                return _parse_table(islice(lines, line_number, None), line_number, header, delimiter, path)
    return _parse_list(lines, path)


def _parse_list(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Fields]]:
    for location, line in enumerate_content_lines(lines, path):
        if match := _LIST_LINE.fullmatch(line):
            yield location, match.groupdict()
        elif line.strip(",;") and [normalize_field_name(word) for word in line.split()[:2]] != ["image", "depth"]:
            raise DepthcalError(
                f"{location}: expected an image file, a depth file and an optional focal length, or a header with the "
                f"columns image and depth, but found {line[:100]!r}."
            )


def _parse_table(
    lines: Iterable[str], header_line_number: int, header: list[str], delimiter: str, path: Path
) -> Iterator[tuple[str, Fields]]:
    header = [re.sub(r"^captions?_?\d+$", "captions", name) for name in header]
    if duplicates := [name for name in header if name and name != "captions" and header.count(name) > 1]:
        raise DepthcalError(
            f"{path}, line {header_line_number}: two columns mean {duplicates[0]}. Remove or rename one."
        )
    caption_columns = [i for i, name in enumerate(header) if name == "captions"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    location = f"{path}, line {header_line_number + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise DepthcalError(
                    f"{location}: more cells than columns. Quote each cell that contains {delimiter!r}."
                )
            starts_with_caption = header[0] == "captions" and len(cells) == len(header)
            if any(cell.strip() for cell in cells) and (starts_with_caption or not cells[0].startswith("#")):
                texts = [cells[i] for i in caption_columns if i < len(cells)]
                yield location, dict(zip(header, cells, strict=False)) | {"captions": texts}
            location = f"{path}, line {header_line_number + reader.line_num + 1}"
    except csv.Error as error:
        raise DepthcalError(f"{location}: this row is not valid CSV ({error}). Check its quotes.") from error


def _parse_row(fields: Fields, location: str) -> Row:
    image, depth = fields.get("image"), fields.get("depth", "")
    depth = "None" if depth is None else depth
    if not (isinstance(image, str) and image.strip() and isinstance(depth, str) and depth.strip()):
        raise DepthcalError(f"{location}: a row needs an image and a depth path. Write None for a frame with no depth.")
    split = str(fields.get("split") or "").strip().lower()
    if split and split not in SPLIT_ALIASES:
        raise DepthcalError(f"{location}: the split is {split[:40]!r}. Write train, val or test.")
    frame = Frame(
        image=normalize_path(image),
        depth=_parse_optional_path(depth),
        group="" if fields.get("group") is None else str(fields["group"]).strip(),
        camera=_parse_camera(fields, location),
        captions=parse_captions(fields, location),
        depth_scale=parse_number_field(fields, "depth_scale", location),
        mask=_parse_optional_path(str(fields.get("mask"))),
    )
    return Row(location, frame, SPLIT_ALIASES.get(split))


def _parse_optional_path(text: str) -> str:
    return "" if text.strip().lower() in ("", "none") else normalize_path(text)


def _parse_camera(fields: Fields, location: str) -> Camera | None:
    fx, fy, focal = (parse_number_field(fields, name, location) for name in ("fx", "fy", "focal"))
    if not (focal := fx or fy or focal):
        return None
    cx, cy = (parse_number_field(fields, name, location, positive=False) for name in ("cx", "cy"))
    return Camera(focal, fy or focal, cx, cy)
