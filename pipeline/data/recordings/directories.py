"""The discovery of recordings under a root directory."""

import logging
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from ...errors import DepthcalError
from ..depth_io import DEPTH_SUFFIXES, FLOAT_SUFFIXES, read_array
from ..file_names import FileRole, get_frame_key, get_name_pattern
from ..geometry import resize_nearest
from ..manifest import SPLIT_ALIASES, Row
from ..paths import FileTree, fold_case, get_natural_sort_key, get_suffix, split_member
from ..types import Frame
from .bag import BAG_SUFFIXES, list_storage_files
from .bag_frames import list_bag_rows
from .bag_topics import MissingTopicError
from .frame_lists import read_directory_list
from .pairing import make_skipped_rows, pair_files
from .streams import FileStream, find_streams
from .video import open_video_reader

log = logging.getLogger(__name__)

MAX_DIRECTORY_DEPTH = 8
MIN_MASK_COVERAGE = 0.4
"""A mask that is not named after depth or validity and keeps fewer of the measured pixels is an object mask."""

_BOP_SPLIT = re.compile(r"(train|val|test)_(?:pbr|real|synt|render|primesense|kinect|realsense)")
_DEPTH_SUFFIX_ORDER = (*FLOAT_SUFFIXES, *DEPTH_SUFFIXES)
"""If a frame has depth in two formats, the raster image is often a visualization."""
_EXPORT_HINTS = {
    ".r3d": "Export the scan from Record3D as an EXR + JPG sequence.",
    ".depth": "Export the depth as EXR or 16-bit PNG.",
    ".raw": "Record a .bag in RealSense Viewer, or export the depth as 16-bit PNG.",
    ".sens": "Export colour, depth and intrinsics with ScanNet's SensReader.",
    ".svo": "Export the left images and 16-bit depth with the ZED SDK.",
    ".svo2": "Export the left images and 16-bit depth with the ZED SDK.",
    ".mkv": "If this is an Azure Kinect recording, export its frames with the depth transformed to the colour camera.",
    ".zip": "Unpack the archive.",
}


@dataclass
class _Inventory:
    """What a walk of the root found."""

    streams_by_recording: dict[str, list[FileStream]] = field(default_factory=lambda: defaultdict(list))
    listed_rows: dict[str, Iterator[Row]] = field(default_factory=dict)
    """By directory, for those that have a frame list."""
    bags: list[str] = field(default_factory=list)
    unsupported_files: list[str] = field(default_factory=list)


def discover_rows(tree: FileTree, focal: float | None) -> Iterator[Row]:
    """Yield the frames of every recording under the root, with the split that their directories state.

    With `focal`, an unusable calibration in a bag is not an error.
    """
    inventory = _walk_directories(tree)
    streams_by_recording = inventory.streams_by_recording
    _remove_unnamed_depth(inventory)
    _merge_unpartnered_depth(streams_by_recording)
    used_directories: set[str] = set()
    sources = [(fold_case(directory), rows) for directory, rows in inventory.listed_rows.items()]
    sources += [(name, _pair_streams(tree, streams)) for name, streams in streams_by_recording.items()]
    for name, rows in sorted(sources, key=lambda source: source[0].split("/")):
        for row in rows:
            used_directories.add(name)
            yield _assign_split(row)
    errors: list[DepthcalError] = []
    for path in inventory.bags:
        if fold_case(posixpath.dirname(path)) in used_directories:
            log.info("Ignoring %s, because its directory has exported frames. Set --root to it to read it.", path)
            continue
        try:
            yield from map(_assign_split, list_bag_rows(tree.root, path, focal))
            used_directories.add(path)
        except MissingTopicError as error:
            errors.append(error)
    for path in inventory.unsupported_files if not used_directories else ():
        errors.append(DepthcalError(f"{tree.root / path} cannot be read. {_EXPORT_HINTS[get_suffix(path)]}"))
    if errors and not used_directories:
        raise errors[0]
    for skipped in errors:
        log.warning("Skipping a bag: %s", skipped)


def _walk_directories(tree: FileTree) -> _Inventory:
    inventory, pending = _Inventory(), [("", frozenset[str]())]
    while pending:
        directory, ancestors = pending.pop()
        names, real_path = tree.list_names(directory), os.path.realpath(tree.root / directory)
        if real_path in ancestors or "zarr.json" in names:  # a symbolic link cycle, or a cache
            continue
        if "metadata.yaml" in names and list_storage_files(tree.root / directory):
            inventory.bags.append(posixpath.join(directory, "metadata.yaml"))
        elif (rows := read_directory_list(tree, directory, names)) is not None:
            inventory.listed_rows[directory] = rows
        else:
            for stream in find_streams(tree, directory):
                inventory.streams_by_recording[stream.recording].append(stream)
            for paths, suffixes in (
                (inventory.bags, BAG_SUFFIXES),
                (inventory.unsupported_files, tuple(_EXPORT_HINTS)),
            ):
                paths += [posixpath.join(directory, name) for name in names if name.lower().endswith(suffixes)]
            if len(ancestors) < MAX_DIRECTORY_DEPTH:
                pending += [(child, ancestors | {real_path}) for child in reversed(tree.list_directories(directory))]
    inventory.bags.sort(key=get_natural_sort_key)
    return inventory


@lru_cache(maxsize=16)
def _find_directory_split(directory: str) -> str | None:
    for name in fold_case(directory).split("/"):
        if split := SPLIT_ALIASES.get(match[1] if (match := _BOP_SPLIT.fullmatch(name)) else name):
            return split
    return None


def _assign_split(row: Row) -> Row:
    split = _find_directory_split(posixpath.dirname(split_member(row.frame.image)[0]))
    return replace(row, split=split) if split else row


def _remove_unnamed_depth(inventory: _Inventory) -> None:
    """If any depth is named or listed as such, other arrays and PNG files are not depth. They may be predictions."""
    recordings = inventory.streams_by_recording.values()
    depth_streams = [stream for streams in recordings for stream in streams if stream.role is FileRole.DEPTH]
    if inventory.listed_rows or inventory.bags or any(stream.has_named_role for stream in depth_streams):
        for streams in recordings:
            streams[:] = [stream for stream in streams if stream.has_named_role or stream.role is FileRole.IMAGE]


def _merge_unpartnered_depth(streams_by_recording: dict[str, list[FileStream]]) -> None:
    """Join recordings with only images to the one recording beside them with only depth: rgb/ with zed_depth/."""
    image_recordings: dict[str, list[str]] = defaultdict(list)
    depth_recordings: dict[str, list[str]] = defaultdict(list)
    for recording, streams in streams_by_recording.items():
        roles = {stream.role for stream in streams}
        if (FileRole.IMAGE in roles) != (FileRole.DEPTH in roles):
            (image_recordings if FileRole.IMAGE in roles else depth_recordings)[streams[0].parent].append(recording)
    for parent, recordings in depth_recordings.items():
        partners = [parent] if parent in image_recordings[parent] else image_recordings[parent]
        if len(recordings) == len(partners) == 1:
            streams_by_recording[partners[0]] += streams_by_recording.pop(recordings[0])


def _pair_streams(tree: FileTree, streams: list[FileStream]) -> Iterator[Row]:
    image_streams = [stream for stream in streams if stream.role is FileRole.IMAGE]
    depth_streams = _select_best_variant(tree, streams, FileRole.DEPTH)
    if not (image_streams and depth_streams):
        _report_incomplete_recording(tree, streams)
        return
    depths = _index_files(tree, depth_streams)
    videos = [stream for stream in image_streams if stream.is_video]
    images = _index_files(tree, _select_best_variant(tree, [s for s in streams if not s.is_video], FileRole.IMAGE))
    pairs = pair_files(images, depths)
    if videos and not pairs:  # any images are thumbnails
        images, pairs = _pair_video_frames(tree, videos, depths)
    if not pairs and not any(stream.has_named_role for stream in depth_streams):
        return  # unrelated files, none of which is named as depth
    masks = _select_masks(tree, streams, depths)
    # Files of another name pattern, such as right-hand views and normal maps, are not frames.
    paired_depth_keys = set(pairs.values())
    unpaired_images = _list_unpaired_files(images, pairs.keys())
    unpaired_depths = _list_unpaired_files(depths, paired_depth_keys)
    skipped_rows = list(make_skipped_rows(tree.root, len(pairs), unpaired_images, unpaired_depths))
    for key in sorted(pairs, key=get_natural_sort_key):
        mask = masks.get(pairs[key]) or masks.get(key, "")
        yield Row(images[key], Frame(images[key], depths[pairs[key]], mask=mask))
    yield from skipped_rows


def _report_incomplete_recording(tree: FileTree, streams: list[FileStream]) -> None:
    by_role = {stream.role: stream for stream in streams}
    if FileRole.IMAGE in by_role and (disparity := by_role.get(FileRole.DISPARITY)):
        raise DepthcalError(
            f"{tree.root / disparity.first_path} is named as disparity, which is not depth. Convert these files with "
            "depth = focal length in pixels * baseline in metres / disparity, and save them under depth/."
        )
    stream = by_role.get(FileRole.IMAGE) or by_role.get(FileRole.DEPTH)
    if stream and stream.has_role_directory and stream.recording == stream.parent:
        message = f"{tree.root / stream.parent} needs both images and depth, but has only {stream.directory}."
        if stream.parent in SPLIT_ALIASES:
            raise DepthcalError(f"{message} Add the missing files or remove the directory.")
        log.warning("%s Skipping it.", message)


def _select_best_variant(tree: FileTree, streams: list[FileStream], role: FileRole) -> list[FileStream]:
    """Return the best-ranked streams of `role`, and the others of the same directory that hold other frames."""
    candidates = sorted((stream for stream in streams if stream.role is role), key=lambda stream: stream.rank)
    if not candidates:
        return []
    best = candidates[0]
    selected = [
        stream
        for stream in candidates
        if stream.rank == best.rank or (role is FileRole.IMAGE and stream.directory == best.directory)
    ]
    if unused := [stream for stream in candidates if stream not in selected and len(stream.names) > 1]:
        log.info("Using files like %s as %s, not those like %s.", best.first_path, role.value, unused[0].first_path)
    return selected


def _index_files(tree: FileTree, streams: Sequence[FileStream]) -> dict[str, str]:
    """Return paths by frame key. Of two files for one frame, the better rank or depth format is used."""

    def get_priority(stream: FileStream) -> tuple[int, int]:
        suffix = get_suffix(stream.names[0])
        if stream.role is FileRole.IMAGE:
            return stream.rank, 0
        return stream.rank, (*_DEPTH_SUFFIX_ORDER, suffix).index(suffix)

    paths: dict[str, str] = {}
    for priority in sorted(set(map(get_priority, streams)), reverse=True):
        equal_paths: dict[str, str] = {}
        for stream in (stream for stream in streams if get_priority(stream) == priority):
            for name in stream.names:
                path = f"{stream.directory}/{name}" if stream.directory else name
                if (other := equal_paths.setdefault(get_frame_key(name), path)) != path:
                    raise DepthcalError(
                        f"{tree.root / other} and {path} name the same frame. Remove one, or list the frames in a "
                        "manifest."
                    )
        paths = paths | equal_paths if paths else equal_paths
    return paths


def _list_unpaired_files(paths: dict[str, str], paired_keys: Collection[str]) -> list[str]:
    unpaired_keys = [key for key in paths if key not in paired_keys]
    if unpaired_keys and paired_keys:
        pattern_counts = Counter(get_name_pattern(key) for key in paths)
        paired_patterns = {get_name_pattern(key) for key in paired_keys}
        is_numbered = len(paired_patterns) < len(paired_keys)
        unpaired_keys = [
            key
            for key in unpaired_keys
            if (pattern := get_name_pattern(key)) in paired_patterns or not (is_numbered or pattern_counts[pattern] > 1)
        ]
    return [paths[key] for key in unpaired_keys]


def _pair_video_frames(
    tree: FileTree, videos: list[FileStream], depths: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the video's frames by key, and their pairs with the depth maps, whose numbers count its frames."""
    best_rank = min(stream.rank for stream in videos)
    path, *others = (posixpath.join(s.directory, name) for s in videos if s.rank == best_rank for name in s.names)
    if others:
        raise DepthcalError(
            f"{tree.root / path} and {others[0]} share one set of depth maps. Remove one of the videos."
        )
    frame_count = open_video_reader(tree.root / path).frame_count
    keys_by_number = {int(match[0]): key for key in depths if (match := re.search(r"\d+(?!.*\d)", key))}
    numbers = sorted(keys_by_number) or [-1]
    first_number = int(numbers[0] == 1 and numbers[-1] == frame_count)
    step = int(np.median(np.diff(numbers))) if len(numbers) > 1 else 1
    if abs(numbers[-1] + 1 - frame_count) > max(2, step, 0.02 * frame_count) or len(keys_by_number) < len(depths):
        raise DepthcalError(
            f"{tree.root / path} has {frame_count:,} frames, but the {len(depths):,} depth maps beside it, such as "
            f"{next(iter(depths.values()))}, are numbered up to {numbers[-1]:,}. Name each depth map after the index "
            "of its video frame."
        )
    images = {str(index): f"{path}#{index:06d}" for index in range(frame_count)}
    indices = (number - first_number for number in numbers)
    return images, {str(index): keys_by_number[index + first_number] for index in indices if 0 <= index < frame_count}


def _select_masks(tree: FileTree, streams: list[FileStream], depths: dict[str, str]) -> dict[str, str]:
    """Return the validity masks by frame key. The first frame's files decide whether a stream holds such masks."""
    for role in (FileRole.MASK, FileRole.CONFIDENCE):
        for stream in (stream for stream in streams if stream.role is role):
            masks = _index_files(tree, [stream])
            if not (key := next((key for key in masks if key in depths), "")):
                continue
            if role is FileRole.MASK and stream.words & {"depth", "valid", "validity"}:
                return masks
            with suppress(DepthcalError):
                mask, is_measured = read_array(tree.root / masks[key], "mask"), read_array(tree.root / depths[key]) > 0
                is_kept = resize_nearest(mask, is_measured.shape)[is_measured] > 0
                coverage = is_kept.mean() if is_kept.size else 1
                if len(np.unique(mask)) <= 3 and (role is FileRole.CONFIDENCE or coverage >= MIN_MASK_COVERAGE):
                    log.info("Discarding depth where files like %s are 0.", masks[key])
                    return masks
            log.info("Ignoring files like %s, which are not validity masks.", masks[key])
    return {}
