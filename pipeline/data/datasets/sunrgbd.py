"""SUN RGB-D: one directory per sample, with depth whose bits are stored rotated."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from ...errors import DepthcalError
from ..evaluation_protocol import EvaluationProtocol, get_eigen_crop
from ..intrinsics.files import read_calibration_file
from ..manifest import Row
from ..paths import FileTree, normalize_path
from ..standard_lists import StandardList
from ..types import Depth, Frame, Split
from .base import Dataset, RowsBySplit, SplitRequest
from .matlab import read_matlab_variable

SENSORS = ("kv1", "kv2", "realsense", "xtion")
_TOOLBOX = "SUNRGBDtoolbox/traintestSUNRGBD/allsplit.mat"


def _is_not_from_nyu(image: str) -> bool:
    return "nyudata" not in image.lower().split("/")


def _get_sensor_path(path: str) -> str:
    """Return `path` starting at its sensor's directory, without SUNRGBD/ or the authors' own prefix."""
    parts = path.split("/")
    return "/".join(parts[next((i for i, part in enumerate(parts) if part.lower() in SENSORS), 0) :])


class SunRgbd(Dataset):
    layout = "SUNRGBD/ with kv1/, kv2/, realsense/ and xtion/"
    protocols = (
        EvaluationProtocol("full", 0.001, 8),
        EvaluationProtocol("eigen", 0.001, 8, get_eigen_crop),
        EvaluationProtocol("no-nyu", 0.001, 8, includes_image=_is_not_from_nyu),
    )
    zero_shot = True
    image_directories = depth_directories = ("SUNRGBD", "")
    standard = MappingProxyType({"test": StandardList(5_050, "5f60b14d3ce9abc7", "sunrgbd_val.txt")})

    def get_frame_id(self, image: str) -> str:
        return _get_sensor_path(posixpath.dirname(image))

    def locate_file(self, tree: FileTree, path: str, directories: Sequence[str], suffixes: Sequence[str]) -> str | None:
        return super().locate_file(tree, _get_sensor_path(path), directories, suffixes)

    def find_rows(self, request: SplitRequest) -> RowsBySplit:
        tree, name = request.tree, request.split or "test"
        official = tree.find_first_path(_TOOLBOX, f"../{_TOOLBOX}", "allsplit.mat")
        path = request.split_file or (tree.root / official if official else None)
        if not (request.split_file and request.split_file.suffix == ".mat") and (
            rows := self.read_listed_rows(request)
        ):
            return rows
        if path and name != "val":
            samples = [normalize_path(str(directory)) for directory in read_matlab_variable(path, f"all{name}")]
            return {name: [self._make_row(tree, sample, str(path)) for sample in samples]}
        sensors = filter(None, (self.locate_file(tree, sensor, self.image_directories, ()) for sensor in SENSORS))
        found = [
            self._make_row(tree, sample, str(tree.root))
            for sensor in sensors
            for sample in _iterate_samples(tree, sensor)
        ]
        return {name: found} if found and not path else {}

    def annotate_frame(self, frame: Frame, tree: FileTree) -> Frame:
        sample = posixpath.dirname(posixpath.dirname(frame.image))
        intrinsics = tree.find_path(f"{sample}/intrinsics.txt")
        cameras = read_calibration_file(tree.root / intrinsics).cameras if intrinsics else []
        camera = cameras[0].get_camera() if cameras else frame.camera
        scene = posixpath.dirname(sample) if "sun3ddata" in sample else sample  # SUN3D's samples are video frames
        return replace(frame, group=frame.group or _get_sensor_path(scene), camera=camera)

    def read_depth(self, split: Split, frame: Frame) -> Depth:
        stored = super().read_depth(split, replace(frame, depth_scale=1.0)).values
        if stored.dtype != np.uint16:
            raise DepthcalError(f"{split.root / frame.depth} is not a 16-bit PNG. Use SUN RGB-D's original files.")
        return Depth((stored >> 3) | (stored << 13), frame.depth_scale or split.depth_scale or 1000.0)

    def _make_row(self, tree: FileTree, sample: str, location: str) -> Row:
        """Return a sample's image and depth, whose names can differ. A missing file is reported later."""

        def find_only_file(kind: str, suffix: str) -> str:
            directory = self.locate_file(tree, f"{sample}/{kind}", self.image_directories, ())
            names = [name for name in tree.list_names(directory) if name.lower().endswith(suffix)] if directory else []
            return f"{_get_sensor_path(sample)}/{kind}/{names[0] if names else '*' + suffix}"

        return Row(location, Frame(find_only_file("image", ".jpg"), find_only_file("depth", ".png")))


def _iterate_samples(tree: FileTree, directory: str) -> Iterator[str]:
    if tree.find_first_path(f"{directory}/image", f"{directory}/depth"):
        yield directory
    else:
        for child in tree.list_directories(directory):
            yield from _iterate_samples(tree, child)
