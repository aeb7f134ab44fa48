"""NYU Depth v2: BTS's directories, or the labelled set read directly from its .mat file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ...errors import DepthcalError
from ..depth_io import make_depth
from ..evaluation_protocol import Box, EvaluationProtocol, get_eigen_crop
from ..manifest import Row
from ..paths import FileTree, fold_case, remove_suffix
from ..recordings.open_files import cache_open_files
from ..standard_lists import StandardList
from ..types import Camera, Depth, Frame, Split
from .base import Dataset, RowsBySplit, SplitRequest
from .matlab import read_matlab_variable

CAMERA = Camera(518.8579, 518.8579)
LABELLED_FILE = "nyu_depth_v2_labeled.mat"


def _get_training_crop(height: int, width: int) -> Box:
    return Box(min(45, height), min(472, height), min(43, width), min(608, width))


class Nyu(Dataset):
    """A frame of the .mat file has the image path that BTS's export gives it, and the depth path `<file>#<index>`."""

    layout = f"sync/ and official_splits/test/, or {LABELLED_FILE} with splits.mat"
    protocols = (EvaluationProtocol("eigen", 0.001, 10, get_eigen_crop), EvaluationProtocol("full", 0.001, 10))
    training = EvaluationProtocol("training", 0.001, 10, _get_training_crop)
    depth_scale = 1000.0
    image_directories = depth_directories = (
        "sync",
        "official_splits/test",
        "official_splits/train",
        "",
        "test",
        "train",
    )
    standard = MappingProxyType(
        {
            "train": StandardList(
                24_231,
                "cc8aa211aea15232",
                "nyudepthv2_train_files_with_gt.txt",
                "66e2beb718a58c5c946c169f6e70cc6ae166ddd19f5618266fff52ff7443e0e9",
            ),
            "test": StandardList(
                654,
                "b69a1438e6b67601",
                "nyudepthv2_test_files_with_gt.txt",
                "e92c191d5835a22589b843c11b80cd7235d5bd0d4136e42a6debcea4511bf906",
            ),
        }
    )

    def is_root(self, tree: FileTree) -> bool:
        return tree.find_first_path(*self.image_directories) is not None

    def get_list_path(self, image: str) -> str:
        return "/".join(image.split("/")[-2:])

    def annotate_frame(self, frame: Frame, tree: FileTree) -> Frame:
        room = re.sub(
            r"(?<=\d)[a-z]$", "", self.get_list_path(frame.image).split("/")[0]
        )  # kitchen_0028a and b show one room
        return replace(frame, group=frame.group or room, camera=frame.camera or CAMERA)

    def find_rows(self, request: SplitRequest) -> RowsBySplit:
        if not (file := self._find_labelled_file(request.tree)):
            return super().find_rows(request)
        if (listed := self.read_listed_rows(request)) or request.split_file:
            return listed
        if not (splits := request.tree.find_path("splits.mat")):
            raise DepthcalError(f"{request.tree.root} has {file} but no splits.mat. Put the official one beside it.")
        frames, path = list(_read_labelled_frames(request.tree.root / file).values()), request.tree.root / splits
        rows = []
        for name in ("train", "test"):
            for number in read_matlab_variable(path, f"{name}Ndxs").astype(int):  # one-based
                if not 1 <= number <= len(frames):
                    raise DepthcalError(
                        f"{path} lists frame {number}, but {file} has {len(frames)}. Download both again."
                    )
                frame = frames[number - 1]
                rows.append(Row(str(path), replace(frame, image=f"official_splits/{name}/{frame.image}"), name))
        return self.group_rows(request, rows, None)

    def locate_frame(self, request: SplitRequest, row: Row) -> Frame:
        if not (file := self._find_labelled_file(request.tree)):
            return super().locate_frame(request, row)
        frames = _read_labelled_frames(request.tree.root / file)
        if not (frame := frames.get(fold_case(remove_suffix(self.get_list_path(row.frame.image))))):
            raise DepthcalError(f"{row.location}: {row.frame.image} is not in {file}. Expected {self.layout}.")
        return replace(
            row.frame, image=row.frame.image.lstrip("/"), depth=frame.depth, group=row.frame.group or frame.group
        )

    def read_image_size(self, split: Split, frame: Frame) -> tuple[int, int]:
        if _is_in_labelled_file(frame):
            height, width = _read_labelled_array(split, frame, "rawDepths").shape
            return height, width
        return super().read_image_size(split, frame)

    def read_image(self, split: Split, frame: Frame) -> np.ndarray:
        if _is_in_labelled_file(frame):
            return np.ascontiguousarray(_read_labelled_array(split, frame, "images"))
        return super().read_image(split, frame)

    def read_depth(self, split: Split, frame: Frame) -> Depth:
        if _is_in_labelled_file(frame):
            return make_depth(_read_labelled_array(split, frame, "rawDepths"), None, frame.depth)
        return super().read_depth(split, frame)

    def list_files(self, frame: Frame) -> tuple[str, ...]:
        return (frame.depth.partition("#")[0],) * 2 if _is_in_labelled_file(frame) else super().list_files(frame)

    def _find_labelled_file(self, tree: FileTree) -> str | None:
        """Return the .mat file, unless the root also has BTS's directories."""
        return None if self.is_root(tree) else tree.find_path(LABELLED_FILE)


def _is_in_labelled_file(frame: Frame) -> bool:
    return fold_case(frame.depth).startswith(f"{LABELLED_FILE}#")


@contextmanager
def _open_labelled_file(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:  # many cluster file systems have no locks
            yield file
    except (OSError, KeyError, IndexError, RuntimeError) as error:
        raise DepthcalError(
            f"{path} is truncated or is not NYU's labelled set ({error}). Download it again."
        ) from error


@cache_open_files
def _read_labelled_frames(path: Path) -> dict[str, Frame]:
    """Return the frames in file order, by image path without its suffix."""
    with _open_labelled_file(path) as file:
        room_types, scenes = (
            ["".join(map(chr, file[reference][()].ravel())) for reference in file[key][0]]
            for key in ("sceneTypes", "scenes")
        )
    frames = (
        Frame(f"{room_type}/rgb_{index:05d}.jpg", f"{path.name}#{index}", scene, CAMERA)
        for index, (room_type, scene) in enumerate(zip(room_types, scenes, strict=True))
    )
    return {remove_suffix(frame.image): frame for frame in frames}


def _read_labelled_array(split: Split, frame: Frame, key: str) -> np.ndarray:
    name, _, index = frame.depth.partition("#")
    with _open_labelled_file(split.root / name) as file:
        return file[key][int(index)].T  # MATLAB stores its axes in reverse
