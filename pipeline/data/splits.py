"""The entry points: from a data set's name and root to checked splits, and from a frame to its pixels."""

import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import DepthcalError
from .captions import CaptionLookup, check_caption, open_captions
from .datasets import DATASETS, get_dataset
from .datasets.base import SplitRequest
from .depth_checks import check_depth_sample, check_frame_range
from .focal_length import check_focal
from .packed_list import PackedList
from .paths import FileTree
from .recordings.bag import BAG_SUFFIXES
from .recordings.video import VIDEO_SUFFIXES
from .types import SPLITS, Camera, Depth, Frame, Split

log = logging.getLogger(__name__)


def find_splits(
    dataset: str,
    root: Path | str | None = None,
    *,
    split: str | None = None,
    split_file: Path | str | None = None,
    captions: Path | str | None = None,
    depth_scale: float | None = None,
    focal: float | None = None,
    limit: int | None = None,
    check_depth: bool = True,
    every: int | None = None,
    caption: str | None = None,
) -> list[Split]:
    """List the frames of a data set, and check that their files exist and their depth is plausible.

    Args:
        dataset: A key of `DATASETS`, or any other name for a custom data set.
        root: A directory, or a manifest, bag or video in it. The default is `$DEPTHCAL_DATA/<dataset>`.
        split: The only split to read. By default, every split that is found.
        split_file: A split list or manifest.
        captions: A captions file or tree, which has priority over all other captions.
        depth_scale: Stored units per metre, overriding what any file states.
        focal: Focal length in pixels, overriding what any file states.
        limit: Maximum number of frames per split, applied after `every`.
        check_depth: Whether to read a sample of the depth maps.
        every: Keep every Nth frame of each recording in each split.
        caption: The caption of every frame that `captions` does not cover.

    Returns:
        The splits in the order train, val, test. A frame that no file has captions for has none.
    """
    _check_options(dataset, split, {"--depth-scale": depth_scale, "--focal": focal, "--limit": limit, "--every": every})
    caption = None if caption is None else check_caption(caption, "--caption")
    if dataset not in DATASETS and (similar := get_close_matches(dataset.lower(), DATASETS, 1, 0.75)):
        log.warning("%s is read as a custom data set. For the public one, write --dataset %s.", dataset, similar[0])
    directory = _get_absolute_path(root or Path(os.environ.get("DEPTHCAL_DATA") or "data") / dataset)
    bag_name = None
    if directory.is_file():
        directory, file = directory.parent, directory
        if file.suffix.lower() in BAG_SUFFIXES:
            bag_name = file.name
        elif file.suffix.lower() not in (".mat", ".yaml", *VIDEO_SUFFIXES):
            split_file = split_file or file
    list_path = _get_absolute_path(split_file) if split_file else None
    request = SplitRequest(
        dataset, FileTree(directory), split, list_path, depth_scale, limit, every or 1, focal, bag_name
    )
    splits = _build_splits(request)
    _check_disjoint(splits)
    if focal:
        log.info("Intrinsics: a focal length of %g px for every frame, from --focal.", focal)
        splits = [_map_frames(found, partial(_set_focal, focal=focal)) for found in splits]
    for found in splits:
        if check_depth:
            _check_sample(found)
        _log_frame_count(found)
    if caption:
        splits = [_map_frames(found, lambda frame: replace(frame, captions=(caption,))) for found in splits]
    return _add_captions(splits, request.tree, _get_absolute_path(captions) if captions else None)


def load_image(split: Split, frame: Frame) -> np.ndarray:
    """Return the upright uint8 (H, W, 3) image. Only `split.dataset`, `split.root` and the frame's paths are used."""
    return get_dataset(split.dataset).read_image(split, frame)


def load_depth(split: Split, frame: Frame) -> Depth:
    """Return the ground truth, which covers the whole upright image.

    It has the image's size, except that a custom data set's depth of lower resolution keeps its stored size.
    """
    depth = get_dataset(split.dataset).read_depth(split, frame)
    if split.dataset not in DATASETS:
        check_frame_range(depth, split.root / frame.depth)
    return depth


def list_frame_files(split: Split, frame: Frame) -> tuple[Path, ...]:
    """Return every file that the frame depends on, the image's first. Frames may share a large file."""
    return tuple(split.root / path for path in get_dataset(split.dataset).list_files(frame))


def _get_absolute_path(path: Path | str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _check_options(dataset: str, split: str | None, numbers: dict[str, float | None]) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", dataset):
        raise DepthcalError(
            f"{dataset!r} cannot name a data set. Use letters, digits, - and _; the path goes in --root."
        )
    if dataset not in DATASETS and dataset.lower() in DATASETS:
        raise DepthcalError(f"Write --dataset {dataset.lower()}, or choose another name for a custom data set.")
    if split not in (None, *SPLITS):
        raise DepthcalError(f"There is no split {split!r}. Choose from: {', '.join(SPLITS)}.")
    for option, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise DepthcalError(f"{option} must be a positive number, not {value:g}.")


def _build_splits(request: SplitRequest) -> list[Split]:
    reader, root = get_dataset(request.dataset), request.tree.root
    if root.is_dir() and (splits := reader.build_splits(request)):
        return splits
    split_name = f"{request.split} " if request.split else ""
    cause = f"has no {split_name}frames of {request.dataset}" if root.is_dir() else "does not exist"
    hint = "" if request.dataset in DATASETS else f" (The built-in data sets are {', '.join(DATASETS)}.)"
    path = request.split_file if request.split_file and root.is_dir() else root
    raise DepthcalError(f"{path} {cause}. Set --root to a directory with {reader.layout}.{hint}")


def _check_disjoint(splits: list[Split]) -> None:
    if len(splits) < 2:
        return
    *smaller_splits, largest = sorted(splits, key=lambda split: len(split.frames))
    split_by_image: dict[str, str] = {}
    for split in (*smaller_splits, largest):
        for frame in split.frames:
            if other := split_by_image.get(frame.image):
                first, second = sorted((other, split.name), key=SPLITS.index)
                raise DepthcalError(f"{frame.image} is in both {first} and {second}. Remove it from one of them.")
            if split is not largest:
                split_by_image[frame.image] = split.name


def _map_frames(split: Split, function: Callable[[Frame], Frame]) -> Split:
    return replace(split, frames=PackedList(map(function, split.frames)))


def _set_focal(frame: Frame, focal: float) -> Frame:
    return replace(frame, camera=replace(frame.camera or Camera(focal, focal), fx=focal, fy=focal))


def _check_sample(split: Split) -> None:
    """Stop a run before it starts if the depth scale, the focal length or the file format is wrong."""
    reader = get_dataset(split.dataset)
    for frame in check_depth_sample(split, partial(reader.read_depth, split)):
        if frame.camera:
            size = reader.read_image_size(split, frame)
            try:
                check_focal(frame.camera.fx, *size)
                check_focal(frame.camera.fy, *size)
            except DepthcalError as error:
                raise DepthcalError(f"{frame.image}: {error}") from error


def _log_frame_count(split: Split) -> None:
    name = f"{split.dataset} {split.name}"
    if split.excluded:
        log.info("%s: frames skipped for having no image or no ground truth: %d.", name, split.excluded)
    if split.standard is False and (standard := get_dataset(split.dataset).standard.get(split.name)):
        log.info(f"{name}: these {len(split.frames):,} frames are not the standard split of {standard.count:,}.")


def _add_captions(splits: list[Split], tree: FileTree, path: Path | None) -> list[Split]:
    """Take each frame's captions from `path`, else keep those that it has, else use captions.jsonl in the root."""
    mismatch = f"has captions for none of the frames. It must name them as in {splits[0].frames[0].image}."
    if path:
        splits, counts = _apply_caption_file(splits, path, overwrite=True)
        if not any(counts):
            raise DepthcalError(f"{path} {mismatch}")
        for split, count in zip(splits, counts, strict=True):
            if count < len(split.frames):
                message = "%s covers only %d of the %d %s frames. The rest get other or generated captions."
                log.warning(message, path, count, len(split.frames), split.name)
    if (default := tree.find_path("captions.jsonl")) and not all(f.captions for split in splits for f in split.frames):
        splits, counts = _apply_caption_file(splits, tree.root / default, overwrite=False)
        if not any(counts):
            log.warning("%s %s", tree.root / default, mismatch)
    return splits


def _apply_caption_file(splits: list[Split], path: Path, *, overwrite: bool) -> tuple[list[Split], list[int]]:
    """Return the splits with the captions in `path`, and the number of frames of each that it covers."""
    reader = get_dataset(splits[0].dataset)
    find_captions: CaptionLookup = open_captions(path, splits[0].dataset, splits[0].root)
    counts = dict.fromkeys((split.name for split in splits), 0)

    def set_captions(split_name: str, frame: Frame) -> Frame:
        texts = find_captions(split_name, frame.image) or find_captions(split_name, reader.get_list_path(frame.image))
        counts[split_name] += bool(texts)
        return replace(frame, captions=texts) if texts and (overwrite or not frame.captions) else frame

    return [_map_frames(split, partial(set_captions, split.name)) for split in splits], list(counts.values())
