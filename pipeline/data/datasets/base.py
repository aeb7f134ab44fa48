"""The base class of data set readers, which reads split lists of image and depth files."""

import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import MappingProxyType

import numpy as np

from ...errors import DepthcalError
from ..depth_io import DEPTH_SUFFIXES, read_depth
from ..evaluation_protocol import Box, EvaluationProtocol, get_full_box
from ..image_io import IMAGE_SUFFIXES, read_pixels, read_size
from ..manifest import Row, find_split_in_name, read_rows
from ..packed_list import PackedList
from ..paths import FileTree, split_member
from ..standard_lists import StandardList, hash_frame_names
from ..types import SPLITS, Depth, Frame, Split

log = logging.getLogger(__name__)

type RowsBySplit = dict[str, Sequence[Row]]


@dataclass(frozen=True)
class SplitRequest:
    """The arguments of `find_splits` that a reader needs."""

    dataset: str
    tree: FileTree
    split: str | None
    split_file: Path | None
    depth_scale: float | None
    limit: int | None
    every: int
    focal: float | None
    bag_name: str | None
    """Set if the root was given as one bag file."""


class Dataset:
    """A data set whose splits are lists of image and depth files. A subclass overrides what differs."""

    layout: str
    """The expected content of the root, for error messages."""
    protocols: tuple[EvaluationProtocol, ...]
    """The first is the default."""
    training: EvaluationProtocol | None = None
    """The training mask, if it is not the default protocol."""
    depth_scale: float | None = None
    standard: Mapping[str, StandardList] = MappingProxyType({})
    zero_shot: bool = False
    """Whether only `test` is read unless another split is requested."""
    image_directories: Sequence[str] = ("",)
    """The directories of the root that listed images may be relative to."""
    depth_directories: Sequence[str] = ("",)

    def get_window(self, height: int, width: int) -> Box:
        """Return the region of a frame that is input to the backbone."""
        return get_full_box(height, width)

    def get_list_path(self, image: str) -> str:
        """Return an image's path as the standard lists and RSA's captions spell it."""
        return image

    def get_frame_id(self, image: str) -> str:
        """Return an identifier that is equal in every copy of the data set."""
        return self.get_list_path(image)

    def annotate_frame(self, frame: Frame, tree: FileTree) -> Frame:
        """Add the group and the camera to a frame whose files have been located."""
        return replace(frame, group=frame.group or posixpath.dirname(frame.image))

    def read_image(self, split: Split, frame: Frame) -> np.ndarray:
        return read_pixels(split.root / frame.image)

    def read_image_size(self, split: Split, frame: Frame) -> tuple[int, int]:
        return read_size(split.root / frame.image)

    def read_depth(self, split: Split, frame: Frame) -> Depth:
        depth = read_depth(split.root / frame.depth, frame.depth_scale or split.depth_scale)
        check_depth_size(split, frame, depth.values.shape)
        return depth

    def list_files(self, frame: Frame) -> tuple[str, ...]:
        """Return the paths of all files that `frame` depends on, the image's first."""
        return frame.image, frame.depth, *frame.sources

    def build_splits(self, request: SplitRequest) -> list[Split]:
        """Return the requested splits, or none if the root has no frames."""
        rows = self.find_rows(request)
        return [self.build_split(request, name, rows.pop(name), self.annotate_frame) for name in SPLITS if name in rows]

    def find_rows(self, request: SplitRequest) -> RowsBySplit:
        """Return each split's rows, from the user's lists or else the standard ones."""
        if rows := self.read_listed_rows(request):
            return rows
        rows = {
            name: read_rows(standard.download_file())
            for name in self.get_requested_splits(request)
            if (standard := self.standard.get(name)) and standard.sha256 and self.is_root(request.tree)
        }
        present = {
            name: listed
            for name, listed in rows.items()
            if any(self.locate_image(request.tree, row.frame.image) for row in listed)
        }
        for name in rows.keys() - present.keys() if present else ():
            log.info("%s has none of the standard %s frames, so that split is skipped.", request.tree.root, name)
        return present

    def is_root(self, tree: FileTree) -> bool:
        """Return whether the directory resembles this data set enough to download its lists."""
        return bool(tree.list_directories())

    def get_requested_splits(self, request: SplitRequest) -> Sequence[str]:
        return (request.split,) if request.split else ("test",) if self.zero_shot else SPLITS

    def read_listed_rows(self, request: SplitRequest) -> RowsBySplit:
        """Return the rows of `request.split_file`, or of the split lists in the root."""
        if request.split_file:
            return self.group_rows(request, read_rows(request.split_file), self.get_default_split(request))
        rows: RowsBySplit = {}
        for name in self.get_requested_splits(request):
            standard_names = [standard.file] if (standard := self.standard.get(name)) and standard.file else []
            if found := request.tree.find_first_path(f"{name}.txt", f"{name}.csv", f"{name}.jsonl", *standard_names):
                rows[name] = read_rows(request.tree.root / found)
                if other := next((row for row in rows[name] if row.split not in (None, name)), None):
                    raise DepthcalError(f"{other.location}: a {other.split} frame is in the {name} list. Move it.")
        return rows

    def get_default_split(self, request: SplitRequest) -> str | None:
        """Return the split of rows that state none."""
        name = find_split_in_name(request.split_file) if request.split_file else None
        return request.split or ("test" if self.zero_shot and name != "train" else name)

    def group_rows(self, request: SplitRequest, rows: Sequence[Row], default_split: str | None) -> RowsBySplit:
        """Return `rows` by split, keeping only `request.split` if it is set."""
        names = {row.split for row in rows}
        if None in names and (len(names) > 1 or not default_split):
            location = next(row.location for row in rows if not row.split)
            if len(names) > 1:
                raise DepthcalError(
                    f"{location}: other frames have a split, but not this one. Put it in train, val or test."
                )
            raise DepthcalError(f"{location}: nothing states which split this is. Add --split train, val or test.")
        if len(names) == 1:
            name = names.pop() or default_split
            return {name: rows} if name and request.split in (None, name) else {}
        requested = [name for name in SPLITS if name in names and request.split in (None, name)]
        return {name: PackedList(row for row in rows if row.split == name) for name in requested}

    def build_split(
        self, request: SplitRequest, name: str, rows: Sequence[Row], annotate: Callable[[Frame, FileTree], Frame]
    ) -> Split:
        """Locate the files of `rows`, apply `every` and `limit`, and `annotate` the frames that remain."""
        listed_scales = Counter(row.frame.depth_scale for row in rows if row.frame.depth)
        if not listed_scales:
            raise DepthcalError(f"{rows[0].location}: no frame of the {name} split has a depth file.")
        stated_scales = listed_scales.keys() - {None}
        default_scale = stated_scales.pop() if len(stated_scales) == 1 else self.depth_scale
        scales: set[float | None] = set()

        def iterate_frames() -> Iterator[Frame]:
            counts: Counter[tuple[str, str]] = Counter()
            for located in self._locate_frames(request, rows, listed_scales.total()):
                frame = located if located.group else annotate(located, request.tree)
                stream = frame.group, split_member(frame.image)[1].rpartition("/")[0]
                counts[stream] += 1
                if (counts[stream] - 1) % request.every == 0:
                    yield annotate(located, request.tree) if located.group else frame

        def set_scale(frame: Frame) -> Frame:
            scales.add(scale := request.depth_scale or frame.depth_scale or default_scale)
            return frame if scale == frame.depth_scale else replace(frame, depth_scale=scale)

        selected = iterate_frames()
        frames = PackedList(map(set_scale, islice(selected, request.limit)))
        self._check_unique(request, frames, rows)
        split_scale = scales.pop() if len(scales) == 1 else None
        excluded_count = len(rows) - listed_scales.total()
        is_limited = len(frames) < listed_scales.total() and _has_more_items(selected)
        rows = ()  # releases them before the frames are copied
        if split_scale:
            frames = PackedList(replace(frame, depth_scale=None) for frame in frames)
        return Split(
            dataset=request.dataset,
            name=name,
            root=request.tree.root,
            frames=frames,
            depth_scale=split_scale,
            standard=self.is_standard(name, frames),
            excluded=excluded_count,
            limited=is_limited,
        )

    def locate_frame(self, request: SplitRequest, row: Row) -> Frame:
        """Return the row's frame with its paths as they are spelled on disk.

        Raises:
            FileNotFoundError: With the listed path as its argument.
        """
        frame, tree = row.frame, request.tree
        if not (image := self.locate_image(tree, frame.image)):
            raise FileNotFoundError(frame.image)
        if not (depth := self.locate_file(tree, frame.depth, self.depth_directories, DEPTH_SUFFIXES)):
            raise FileNotFoundError(frame.depth)
        if (mask := frame.mask and tree.find_path(frame.mask)) is None:
            raise FileNotFoundError(frame.mask)
        is_unchanged = (image, depth, mask) == (frame.image, frame.depth, frame.mask)
        return frame if is_unchanged else replace(frame, image=image, depth=depth, mask=mask)

    def locate_image(self, tree: FileTree, path: str) -> str | None:
        return self.locate_file(tree, path, self.image_directories, IMAGE_SUFFIXES)

    def locate_file(self, tree: FileTree, path: str, directories: Sequence[str], suffixes: Sequence[str]) -> str | None:
        """Return `path` as it is spelled on disk under the first of `directories` that has it, or None."""
        file, member = split_member(path)
        for directory in directories:
            if found := tree.find_path(f"{directory}/{file.lstrip('/')}" if directory else file, suffixes):
                return f"{found}#{member}" if member else found
        return None

    def is_standard(self, name: str, frames: Sequence[Frame]) -> bool | None:
        """Return whether `frames` are exactly those of the standard split `name`."""
        standard = self.standard.get(name)
        if standard is None or len(frames) != standard.count:
            return False
        return standard.digest in (None, hash_frame_names(self.get_frame_id(frame.image) for frame in frames))

    def _locate_frames(self, request: SplitRequest, rows: Iterable[Row], count: int) -> Iterator[Frame]:
        """Yield the frames of the `count` rows that have depth. After a missing file, only count the missing ones."""
        missing: list[str] = []
        for row in (row for row in rows if row.frame.depth):
            try:
                frame = self.locate_frame(request, row)
            except FileNotFoundError as error:
                missing.append(f"{row.location}: {error}")
                continue
            if not missing:
                yield frame
        if missing:
            is_wrong_root = len(missing) == count
            hint = f"Check --root. Expected {self.layout}." if is_wrong_root else "Restore them or remove their lines."
            raise MissingFilesError(
                f"{len(missing):,} of {count:,} listed frames lack a file under {request.tree.root}. {hint}\n  "
                + "\n  ".join(missing[:5])
            )

    def _check_unique(self, request: SplitRequest, frames: Sequence[Frame], rows: Iterable[Row]) -> None:
        """Raise if an image is listed twice. Sorted hashes need a tenth of the memory of a set."""
        hashes = np.sort(np.fromiter((hash(frame.image) for frame in frames), np.int64, len(frames)))
        if not (repeated_hashes := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())):
            return
        images: set[str] = set()
        for row in islice((row for row in rows if row.frame.depth), request.limit if request.every == 1 else None):
            if (image := self.locate_frame(request, row).image) in images:
                raise DepthcalError(f"{row.location}: {image} is listed twice. Remove one of the lines.")
            if hash(image) in repeated_hashes:
                images.add(image)


class MissingFilesError(DepthcalError):
    """Listed files do not exist."""


def check_depth_size(split: Split, frame: Frame, shape: tuple[int, ...]) -> None:
    """Raise unless depth of `shape` has the size of the frame's upright image."""
    height, width = read_size(split.root / frame.image)
    if shape != (height, width):
        raise DepthcalError(
            f"{split.root / frame.depth} is {shape[1]}x{shape[0]}, but its image {frame.image} is {width}x{height} "
            "when upright. Register the depth to the image, pixel for pixel."
        )


def _has_more_items(frames: Iterator[Frame]) -> bool:
    try:
        return next(frames, None) is not None
    except MissingFilesError:  # files beyond `limit` need not exist
        return True
