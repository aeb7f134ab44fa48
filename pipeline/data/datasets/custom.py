"""A user's own RGB-D frames: recordings that are discovered under the root, or a manifest."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ..evaluation_protocol import EvaluationProtocol
from ..groups import hold_out_groups
from ..manifest import Row, read_rows
from ..packed_list import PackedList
from ..paths import FileTree, fold_case, remove_suffix, split_member
from ..recordings.bag_frames import list_bag_rows
from ..recordings.calibration_search import CalibrationSearch
from ..recordings.directories import discover_rows
from ..recordings.frame_lists import read_tool_list
from ..recordings.frames import (
    find_implied_camera,
    list_additional_sources,
    read_frame_depth,
    read_frame_image,
    read_image_geometry,
)
from ..types import SPLITS, Depth, Frame, Split
from .base import Dataset, RowsBySplit, SplitRequest

log = logging.getLogger(__name__)

TEST_FRACTION = 0.2
# Group names decide the hold-out split, so these words must not change.
_IMAGE_DIRECTORIES = ("rgb", "color", "colour", "images", "image")
_ROLE_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_IMAGE_DIRECTORIES)}|depth|depths|img)(?![a-z])[-_. ]?")


class CustomDataset(Dataset):
    """The reader for every name that is not in `DATASETS`."""

    layout = "images and depth maps, such as rgb/ and depth/, a video with depth maps, a ROS bag, or a manifest.csv"
    protocols = (EvaluationProtocol("full", 0.001, 200),)

    def read_image(self, split: Split, frame: Frame) -> np.ndarray:
        return read_frame_image(split.root, frame.image)

    def read_image_size(self, split: Split, frame: Frame) -> tuple[int, int]:
        return read_image_geometry(split.root, frame.image)[0]

    def read_depth(self, split: Split, frame: Frame) -> Depth:
        return read_frame_depth(split.root, frame, frame.depth_scale or split.depth_scale)

    def list_files(self, frame: Frame) -> tuple[str, ...]:
        return split_member(frame.image)[0], split_member(frame.depth)[0], *filter(None, (frame.mask, *frame.sources))

    def is_standard(self, name: str, frames: Sequence[Frame]) -> None:
        return None

    def get_default_split(self, request: SplitRequest) -> str | None:
        return super().get_default_split(request) or "train"

    def build_splits(self, request: SplitRequest) -> list[Split]:
        root = request.tree.root
        search = CalibrationSearch(request.tree, request.focal, needs_depth_scale=not request.depth_scale)
        list_container_sources = cache(partial(list_additional_sources, root))

        def annotate_frame(frame: Frame, tree: FileTree) -> Frame:
            file, member = split_member(frame.depth)
            if sources := list_container_sources(file) if member else list_additional_sources(root, file):
                frame = replace(frame, sources=sources)
            frame = search.annotate_frame(frame)
            return (
                frame
                if frame.camera or not (camera := find_implied_camera(root, frame))
                else replace(frame, camera=camera)
            )

        rows = self.find_rows(request)
        return [self.build_split(request, name, rows.pop(name), annotate_frame) for name in SPLITS if name in rows]

    def find_rows(self, request: SplitRequest) -> RowsBySplit:
        rows = {name: self._assign_groups(found, request.tree) for name, found in self._read_rows(request).items()}
        if request.split or "test" in rows or "train" not in rows:
            return rows
        if request.split_file and (super().get_default_split(request) or rows["train"][0].split):
            return rows  # a list that declares itself the training split is not divided
        return rows | _hold_out_test_rows(rows["train"])

    def _read_rows(self, request: SplitRequest) -> RowsBySplit:
        tree = request.tree
        if request.split_file:
            found = read_tool_list(tree, "", request.split_file)
            if found is None:
                return self.read_listed_rows(request)
        elif request.bag_name:
            found = list_bag_rows(tree.root, request.bag_name, request.focal)
        elif listed := self.read_listed_rows(request):
            return listed
        elif manifest := tree.find_first_path("manifest.csv", "manifest.jsonl", "frames.jsonl"):
            found = iter(read_rows(tree.root / manifest))
        else:
            found = discover_rows(tree, request.focal)
        rows = PackedList(found)
        if request.split and rows and not rows[0].split:
            log.info("With --split, nothing is held out: all of %s is the %s split.", tree.root, request.split)
        return self.group_rows(request, rows, self.get_default_split(request))

    def _assign_groups(self, rows: Sequence[Row], tree: FileTree) -> Sequence[Row]:
        """Set the recording of rows without a group. In doubt it is a wide one, since a narrow one leaks frames."""
        if all(row.frame.group for row in rows):
            return rows
        keys = PackedList(_parse_recording(self.locate_image(tree, row.frame.image) or row.frame.image) for row in rows)
        frame_counts = Counter(directory for directory, _ in keys)
        prefix_counts = Counter(directory for directory, _ in set(keys))

        def iterate_rows() -> Iterator[Row]:
            for row, (directory, prefix) in zip(rows, keys, strict=True):
                is_shared = prefix_counts[directory] == 1 or 2 * prefix_counts[directory] <= frame_counts[directory]
                group = posixpath.join(directory, prefix if is_shared else "").rstrip("/") or "."
                yield row if row.frame.group else Row(row.location, replace(row.frame, group=group), row.split)

        return PackedList(iterate_rows())


def _hold_out_test_rows(rows: Sequence[Row]) -> RowsBySplit:
    """Divide `rows` into train and test. Skipped frames are counted in train."""
    interned: dict[str, str] = {}
    groups = [interned.setdefault(row.frame.group, row.frame.group) for row in rows if row.frame.depth]
    if len(groups) < 2:
        return {"train": rows}
    is_test = hold_out_groups(groups, TEST_FRACTION).tolist()
    names = sorted({group for group, selected in zip(groups, is_test, strict=True) if selected})
    origin = "the last ones" if len(interned) < 3 else f"from {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
    log.info("No test split is given, so %d of %d frames are held out: %s.", sum(is_test), len(groups), origin)

    def select_rows(test: bool) -> PackedList[Row]:
        flags = iter(is_test)
        return PackedList(row for row in rows if (next(flags) if row.frame.depth else False) == test)

    return {"train": select_rows(False), "test": select_rows(True)}


def _parse_recording(image: str) -> tuple[str, str]:
    """Return an image's directory and its name up to the frame number: (hall, take2) for hall/rgb/take2_0007.jpg."""
    file, member = split_member(image)
    if member:
        return file, ""
    *directories, name = image.split("/")
    name = _ROLE_WORD.sub("", fold_case(remove_suffix(name))).strip("-_. ")
    number = re.search(r"(?<![^\W_])\d", name) or re.search(r"\d|$", name)  # prefer a number that starts a word
    assert number
    directory = "/".join(part for part in directories if fold_case(part) not in _IMAGE_DIRECTORIES)
    return directory, name[: number.start()].rstrip("-_. ")
