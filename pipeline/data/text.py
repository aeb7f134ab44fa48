"""Lines, JSON and numbers from users' text files, with errors that state the file and line."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import DepthcalError

type Fields = dict[str, Any]
"""One JSON object or table row, keyed by normalized field name."""

_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
_FIELD_ALIASES = {
    **dict.fromkeys(("rgb", "color", "colour", "image_path", "rgb_path", "image_file", "rgb_file"), "image"),
    **dict.fromkeys(("depth_path", "depth_file"), "depth"),
    **dict.fromkeys(("mask_path", "mask_file"), "mask"),
    **dict.fromkeys(("scene", "recording", "sequence"), "group"),
    "caption": "captions",
    "focal_length": "focal",
    "depthscale": "depth_scale",
}


def iterate_lines(path: Path) -> Iterator[str]:
    """Stream the lines of a UTF-8 file with an optional byte-order mark. Line endings become \\n."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, line in enumerate(file, 1):
                if not line.isascii() and _UNDECODABLE_BYTE.search(line):
                    raise DepthcalError(f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except OSError as error:
        raise DepthcalError(f"{path} cannot be read: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """Return the whole file, decoded as by `iterate_lines`."""
    return "".join(iterate_lines(path))


def enumerate_content_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str]]:
    """Yield ("<path>, line N", stripped line) for each line that is neither blank nor a # comment."""
    prefix = f"{path}, line "
    for line_number, line in enumerate(lines, 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield f"{prefix}{line_number}", line


def read_json(path: Path) -> Any:
    """Return the content of a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DepthcalError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error


def parse_json_records(lines: str | Iterable[str], path: Path) -> Iterator[tuple[str, Fields]]:
    """Yield (location, fields) for each object of JSON Lines, given as one string or as its lines."""
    for location, line in enumerate_content_lines(lines.split("\n") if isinstance(lines, str) else lines, path):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise DepthcalError(f'{location}: expected one whole JSON object on each line, as in {{"image": "a.jpg"}}.')
        names = [normalize_field_name(key) for key in record]
        if len(set(names)) < len(names):
            raise DepthcalError(f"{location}: two keys mean {max(names, key=names.count)}. Remove or rename one.")
        yield location, dict(zip(names, record.values(), strict=True))


@lru_cache(maxsize=256)
def normalize_field_name(key: str) -> str:
    """Return the canonical spelling of a column name or JSON key."""
    name = "_".join(key.lower().replace("-", " ").split())
    return _FIELD_ALIASES.get(name, name)


def parse_float(text: str) -> float:
    """Return the number in `text`, or NaN. A decimal comma is accepted unless it could be a thousands separator."""
    try:
        return float(text if "," not in text or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
    except ValueError:
        return math.nan


def parse_number_field(fields: Fields, name: str, location: str, *, positive: bool = True) -> float | None:
    """Return the field `name` as a finite number, or None if it is absent or empty."""
    value = fields.get(name)
    if value is None or not (text := str(value).strip()):
        return None
    number = parse_float(text)
    if not math.isfinite(number) or (positive and number <= 0):
        raise DepthcalError(f"{location}: {name} is {text[:40]!r}. Write a positive number, such as 518.86 or 1000.")
    return number
