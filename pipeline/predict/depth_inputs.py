"""The relative depth maps and range measurements that accompany the inputs: matching them by name, and reading them."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ..data.depth_io import DEPTH_SUFFIXES, FLOAT_SUFFIXES, read_array, read_depth
from ..data.text import enumerate_content_lines, iterate_lines, normalize_field_name, parse_number_field
from ..errors import DepthcalError
from .inputs import Input
from .known_distances import Distance
from .output_files import list_owned_paths

POINT_SUFFIXES = (".csv", ".tsv", ".txt")
SPARSE_SUFFIXES = (*DEPTH_SUFFIXES, *POINT_SUFFIXES)

_TAG_START = re.compile(r"[-_. ](?=[^\W\d])")
"""Tools name a map after its image, with a tag such as `_depth` or `-dpt_large`."""
_PREFERRED_SUFFIXES = (*FLOAT_SUFFIXES, ".tif", ".tiff", ".png", ".pgm", *POINT_SUFFIXES)
"""Of several formats of one map, the most precise is read."""
_COLUMN_NAMES = {
    "column": ("column", "col", "u"),
    "row": ("row", "v"),
    "metres": ("metres", "meters", "depth", "depth_m", "distance", "z"),
}


class MapIndex:
    """Finds each input's map in the file or directory that one option names."""

    def __init__(self, path: str | Path, option: str, suffixes: Sequence[str], inputs: Sequence[Input]) -> None:
        self._path, self._option, self._suffixes = Path(os.path.abspath(path)), option, suffixes
        self._is_only_input = len(inputs) == 1
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)
        if self._path.is_dir():
            self._index_directory(inputs)
        elif not self._path.exists():
            raise DepthcalError(f"{option}: there is no file or directory {self._path}.")
        elif len(inputs) > 1 or inputs[0].is_video:
            raise DepthcalError(
                f"{option} {path} is one file, which describes one photo. For several photos or a video, give a "
                "directory with a file for each photo or frame."
            )

    def find_photo_map(self, photo: Input) -> Path:
        """Return the map of `photo`. Raise `DepthcalError` if there is none, or if the choice is ambiguous."""
        if not self._path.is_dir():
            return self._path
        names = _list_names(photo)
        paths = next((self._paths_by_name[name] for name in names if name in self._paths_by_name), [])
        if not paths:
            raise DepthcalError(
                f"{self._option} {self._path} has no file for this photo. Expected {photo.name.with_suffix('')} with "
                f"one of the suffixes {' '.join(self._suffixes)}."
            )
        paths = [path for path in paths if path.stem in (photo.path.name, photo.path.stem)] or paths
        if len(candidates := _select_formats(paths)) > 1:
            raise DepthcalError(f"{candidates[0]} and {candidates[1]} both match this photo. Move one of them.")
        return candidates[0]

    def list_frame_maps(self, video: Input) -> list[Path]:
        """Return the maps of all frames of `video`, ordered by the numbers in their names."""
        directories = [self._path / video.name.with_suffix(""), *([self._path] if self._is_only_input else [])]
        for directory in filter(Path.is_dir, directories):
            if paths := _select_formats([path for path in directory.iterdir() if self._is_map_file(path)]):
                return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path.stem)])
        raise DepthcalError(f"{self._option} needs one map for each frame of this video, in {directories[0]}.")

    def _is_map_file(self, path: Path) -> bool:
        return path.suffix.lower() in self._suffixes and not path.name.startswith(".")

    def _index_directory(self, inputs: Sequence[Input]) -> None:
        """Assign each map to the longest input name that its own name starts with."""
        input_names = {name for item in inputs for name in _list_names(item)}
        excluded = {path.resolve() for item in inputs for path in (item.path, *list_owned_paths(item.stem))}
        for path in sorted(self._path.rglob("*")):
            if self._is_map_file(path) and path.resolve() not in excluded:
                name = PurePosixPath(path.relative_to(self._path).as_posix())
                ends = [len(name.stem), *reversed([match.start() for match in _TAG_START.finditer(name.stem)])]
                prefixes = (str(name.parent / name.stem[:end]) for end in ends)
                if input_name := next((prefix for prefix in prefixes if prefix in input_names), None):
                    self._paths_by_name[input_name].append(path)


def read_relative_depth(path: Path) -> np.ndarray:
    """Return another model's (h, w) inverse depth as it is stored."""
    return read_array(path, "disparity")


def read_sparse_depth(path: Path, depth_scale: float | None) -> np.ndarray:
    """Return a range sensor's map as float32 (h, w) metres, with 0 where there is no measurement."""
    depth = read_depth(path, depth_scale)
    return (depth.values / np.float32(depth.per_metre)).astype(np.float32, copy=False)


def read_points(path: Path, depth_scale: float | None) -> list[Distance]:
    """Read a text table of column, row and depth. A header may give these in another order, among other columns."""
    points: list[Distance] = []
    indices = dict(zip(_COLUMN_NAMES, range(3), strict=True))
    field_count = None
    for location, line in enumerate_content_lines(iterate_lines(path), path):
        delimiter = next((delimiter for delimiter in "\t;," if delimiter in line), None)
        fields = [field.strip().strip('"') for field in line.split(delimiter)]
        if not any(fields):
            continue
        if field_count is None and (header := _parse_header(fields)):
            indices, field_count = header, len(fields)
            continue
        if len(fields) != (field_count := field_count or 3):
            raise DepthcalError(
                f"{location}: expected {field_count} fields, with column, row and metres; got {line!r}."
            )
        record = {name: fields[index] for name, index in indices.items()}
        if record["metres"].lower() in ("nan", "inf"):
            continue
        column, row, value = (parse_number_field(record, name, location, positive=False) for name in _COLUMN_NAMES)
        if column is None or row is None:
            raise DepthcalError(f"{location}: the column or the row is empty.")
        if value:  # sensors report a missing return as 0, NaN or infinity
            points.append((column, row, value / (depth_scale or 1)))
    if not points:
        raise DepthcalError(f"{path} has no points. Write one per line, as column,row,metres.")
    return points


def _parse_header(fields: list[str]) -> dict[str, int] | None:
    """Return the index of each of `_COLUMN_NAMES`, or None if `fields` does not name them all."""
    names = [normalize_field_name(field) for field in fields]
    indices = {
        key: next((index for index, name in enumerate(names) if name in synonyms), -1)
        for key, synonyms in _COLUMN_NAMES.items()
    }
    return indices if min(indices.values()) >= 0 else None


def _list_names(item: Input) -> tuple[str, str]:
    """Return the names that a map of `item` may start with, the more specific first."""
    return item.name.as_posix(), item.name.with_suffix("").as_posix()


def _select_formats(paths: Sequence[Path]) -> list[Path]:
    """Keep the preferred format among files that differ only in their suffix."""
    ordered = sorted(paths, key=lambda path: _PREFERRED_SUFFIXES.index(path.suffix.lower()), reverse=True)
    return sorted({path.with_suffix(""): path for path in ordered}.values())
