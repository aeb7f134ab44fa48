"""Calibration files of any syntax, loaded as nested dictionaries and lists."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ...errors import DepthcalError
from ..text import parse_float, read_json, read_text

TEXT_SUFFIXES = (".txt", ".csv", ".conf", ".ini", ".pincam")
CALIBRATION_SUFFIXES = (".json", ".yaml", ".yml", ".xml", ".npy", ".npz", *TEXT_SUFFIXES)

_NUMBER_COUNTS = (1, 4, 6, 9, 12, 16)
_KEY_VALUE_LINE = re.compile(r"([A-Za-z_][\w .()-]*?)\s*[=:,]\s*(.*)")


def load_document(path: Path) -> Any:
    """Return the content of a file with one of `CALIBRATION_SUFFIXES`. Numbers may remain strings."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_json(path)
    if suffix in TEXT_SUFFIXES:
        return _parse_text(read_text(path))
    try:
        if suffix == ".xml":
            return _convert_element(ElementTree.parse(path).getroot())
        return _load_arrays(path) if suffix in (".npy", ".npz") else _parse_yaml(read_text(path))
    except DepthcalError:
        raise
    except Exception as error:  # each parser has its own exception types
        raise DepthcalError(f"{path} is not a readable {suffix} file: {' '.join(str(error).split())}") from error


def parse_numbers(value: Any) -> list[float]:
    """Return the numbers of a scalar, a string, nested lists or an OpenCV or ROS matrix, or [] if there are others."""
    if isinstance(value, dict):
        return parse_numbers(value.get("data"))
    if isinstance(value, list):
        rows = [parse_numbers(item) for item in value]
        return [number for row in rows for number in row] if all(rows) else []
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return []
    # Commas are decimal marks only if that gives a meaningful number of values.
    words = filter(None, (word.strip(",") for word in re.split(r"[\s;\[\]()\"]+", str(value))))
    numbers = [parse_float(word) for word in words]
    if len(numbers) not in _NUMBER_COUNTS or np.isnan(numbers).any():
        numbers = [parse_float(word) for word in re.findall(r"[^\s,;\[\]()\"]+", str(value))]
    return numbers if np.isfinite(numbers).all() else []


def _parse_yaml(text: str) -> Any:
    import yaml

    # OpenCV's directive is not valid YAML. BaseLoader ignores tags such as !!opencv-matrix and runs no constructor.
    return next(filter(None, yaml.load_all(re.sub(r"\A%YAML.*", "", text), yaml.BaseLoader)), None)


def _convert_element(element: ElementTree.Element) -> Any:
    return {child.tag: _convert_element(child) for child in element} if len(element) else element.text


def _load_arrays(path: Path) -> Any:
    with path.open("rb") as file:
        content = np.load(file)
        if isinstance(content, np.ndarray):
            return content.tolist() if content.size <= 16 else None
        return {name: array.tolist() for name, array in content.items() if array.size <= 16}


def _parse_text(text: str) -> Any:
    """Parse bare numbers, a table with one header row, or `key = value` lines in optional [sections]."""
    lines = [line for raw_line in text.split("\n") if (line := raw_line.partition("#")[0].strip()).strip(",;")]
    if numbers := parse_numbers("\n".join(lines)):
        return numbers
    if len(lines) > 1:
        header = re.findall(r"[^\s,;\"]+", lines[0])
        if "fx" in map(str.lower, header) and len(header) == len(cells := parse_numbers(lines[1])) > 1:
            return dict(zip(header, cells, strict=True))
        if len(numbers := parse_numbers("\n".join(lines[1:]))) in (9, 12, 16):
            return numbers  # a title above a matrix
    document: dict[str, Any] = {}
    section = document
    for line in lines:
        if re.fullmatch(r"\[[A-Za-z][^\]]*\]", line):
            section = document.setdefault(line, {})
        elif match := _KEY_VALUE_LINE.fullmatch(line):
            section.setdefault(match[1], match[2].strip("\"'"))
    return document
