"""Frame lists that other tools write: TUM associations and timestamp lists, and nerfstudio's transforms.json."""

import math
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import DepthcalError
from ..depth_io import DEPTH_SUFFIXES
from ..file_names import FileRole, find_role
from ..image_io import IMAGE_SUFFIXES
from ..manifest import Row, find_split_in_name
from ..paths import FileTree, get_natural_sort_key, normalize_path
from ..text import enumerate_content_lines, iterate_lines, parse_float, read_json
from ..types import Frame
from .pairing import make_skipped_rows
from .timestamps import pair_by_time

_ASSOCIATIONS_NAME = re.compile(r".*assoc.*\.txt", re.IGNORECASE)
_TRANSFORMS_NAME = re.compile(r"transforms(_\w+)?\.json")
_ASSOCIATION = re.compile(r"[\d.]+[\s,]+(.+?\.[A-Za-z]\w+)[\s,]+[\d.]+[\s,]+(.+?\.[A-Za-z]\w+)(?:[\s,].*)?")
MIDDLEBURY_DISPARITIES = ("disp0.pfm", "disp0GT.pfm")


def read_directory_list(tree: FileTree, directory: str, names: list[str]) -> Iterator[Row] | None:
    """Return the rows of the frame list among the `names` in `directory`, or None if there is none."""
    paths = {name: posixpath.join(directory, name) for name in names if name.lower().endswith((".txt", ".json"))}
    if "calib.txt" in paths and "im0.png" in names and (found := set(MIDDLEBURY_DISPARITIES) & set(names)):
        frame = Frame(posixpath.join(directory, "im0.png"), posixpath.join(directory, min(found)))
        return iter([Row(paths["calib.txt"], frame)])
    if associations := [path for name, path in paths.items() if _ASSOCIATIONS_NAME.fullmatch(name)]:
        return read_tool_list(tree, directory, tree.root / associations[0])
    transforms = [tree.root / path for name, path in paths.items() if _TRANSFORMS_NAME.fullmatch(name)]
    if rows := [
        row for path in transforms[: 1 if "transforms.json" in paths else None] for row in _read_transforms(path)
    ]:
        return _locate_rows(tree, directory, rows)
    if "rgb.txt" in paths and "depth.txt" in paths:
        images, depths = (_read_timestamp_list(tree.root / paths[name]) for name in ("rgb.txt", "depth.txt"))
        if images and depths:
            return _pair_timestamp_lists(tree, directory, images, depths)
    return None


def read_tool_list(tree: FileTree, directory: str, path: Path) -> Iterator[Row] | None:
    """Return the rows of an associations or transforms file whose paths start at `directory`, else None."""
    if _ASSOCIATIONS_NAME.fullmatch(path.name):
        return _locate_rows(tree, directory, _read_associations(path))
    return _locate_rows(tree, directory, _read_transforms(path)) if _TRANSFORMS_NAME.fullmatch(path.name) else None


def _read_associations(path: Path) -> Iterator[Row]:
    location = None
    for location, line in enumerate_content_lines(iterate_lines(path), path):
        if not (match := _ASSOCIATION.fullmatch(line)):
            raise DepthcalError(f"{location}: expected `time image time depth`, but found {line[:100]!r}.")
        image, depth = normalize_path(match[1]), normalize_path(match[2])
        if find_role(image) is FileRole.DEPTH and find_role(depth) is not FileRole.DEPTH:
            image, depth = depth, image
        yield Row(location, Frame(image, depth))
    if location is None:
        raise DepthcalError(f"{path} lists no frames. Write it again, or remove it to pair the files by timestamp.")


def _read_transforms(path: Path) -> list[Row]:
    """Return no rows if the file lists no depth."""
    content = read_json(path)
    frames = content.get("frames") if isinstance(content, dict) else None
    rows = []
    for frame in frames if isinstance(frames, list) else ():
        if isinstance(frame, dict) and "file_path" in frame:
            depth = frame.get("depth_file_path") or frame.get("depth_path")
            image, depth, mask = (
                normalize_path(str(p)) if p else "" for p in (frame["file_path"], depth, frame.get("mask_path"))
            )
            rows.append(Row(str(path), Frame(image, depth, mask=mask), find_split_in_name(path)))
    return (
        sorted(rows, key=lambda row: get_natural_sort_key(row.frame.image)) if any(r.frame.depth for r in rows) else []
    )


def _read_timestamp_list(path: Path) -> dict[str, float]:
    """Return the time of each path, or nothing if the lines are not `time path`."""
    times = {}
    for _, line in enumerate_content_lines(iterate_lines(path), path):
        time, *name = line.split(maxsplit=1)
        if not name or math.isnan(seconds := parse_float(time)):
            return {}
        times[normalize_path(name[0])] = seconds
    return times


def _pair_timestamp_lists(
    tree: FileTree, directory: str, image_times: dict[str, float], depth_times: dict[str, float]
) -> Iterator[Row]:
    images, depths = list(image_times), list(depth_times)
    pairs = dict(pair_by_time(list(image_times.values()), list(depth_times.values())))
    rows = (Row(image, Frame(image, depths[pairs[i]] if i in pairs else "")) for i, image in enumerate(images))
    return _locate_rows(
        tree, directory, rows, [depths[j] for j in sorted(set(range(len(depths))) - set(pairs.values()))]
    )


def _locate_rows(
    tree: FileTree, directory: str, rows: Iterable[Row], unpaired_depths: Iterable[str] = ()
) -> Iterator[Row]:
    """Resolve paths from the root. These tools list frames that were dropped later, so absent files are skipped."""
    found_images: set[str] = set()
    absent_images, absent_depths = [], [posixpath.join(directory, path) for path in unpaired_depths]
    for row in rows:
        listed = [
            normalize_path(posixpath.join(directory, path)) if path else ""
            for path in (row.frame.image, row.frame.depth, row.frame.mask)
        ]
        image = tree.find_path(listed[0], IMAGE_SUFFIXES)
        depth = listed[1] and tree.find_path(listed[1], DEPTH_SUFFIXES)
        if not (image and depth):
            absent_images.append(listed[0])
            absent_depths += listed[1:2] if listed[1] else []
        elif image not in found_images:  # associate.py can match one image to two depth maps
            found_images.add(image)
            yield Row(row.location, Frame(image, depth, mask=listed[2]), row.split)
    yield from make_skipped_rows(tree.root, len(found_images), absent_images, absent_depths)
