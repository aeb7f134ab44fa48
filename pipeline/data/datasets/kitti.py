"""KITTI's Eigen split, with the annotated ground truth merged or still under train/ and val/."""

import posixpath
import re
from dataclasses import replace
from types import MappingProxyType

from ...errors import DepthcalError
from ..evaluation_protocol import Box, EvaluationProtocol, get_garg_crop
from ..paths import FileTree
from ..standard_lists import StandardList
from ..types import Camera, Frame
from .base import Dataset

FOCALS_BY_DATE = {
    "2011_09_26": 721.5377,
    "2011_09_28": 707.0493,
    "2011_09_29": 718.3351,
    "2011_09_30": 707.0912,
    "2011_10_03": 718.856,
}
"""Focal lengths in pixels, for lists that have no third column."""


def get_kb_crop(height: int, width: int) -> Box:
    """Return the depth benchmark's 352x1216 window, at the bottom centre."""
    if height < 352 or width < 1216:
        raise DepthcalError(
            f"A {width}x{height} frame is smaller than KITTI's 1216x352 crop. Use the full-size frames."
        )
    left = (width - 1216) // 2
    return Box(height - 352, height, left, left + 1216)


def _get_garg_crop_of_kb_crop(height: int, width: int) -> Box:
    window = get_kb_crop(height, width)
    return get_garg_crop(*window.shape).translate_by(window.top, window.left)


class Kitti(Dataset):
    layout = "the date directories, such as 2011_09_26/, with data_depth_annotated/ beside them"
    protocols = (
        EvaluationProtocol("kb-garg", 0.001, 80, _get_garg_crop_of_kb_crop),
        EvaluationProtocol("garg", 0.001, 80, get_garg_crop),
    )
    training = EvaluationProtocol("training", 0.001, 80, get_kb_crop)
    depth_scale = 256.0
    image_directories = ("", "raw", "raw_data")
    depth_directories = (
        "data_depth_annotated",
        "data_depth_annotated/train",
        "data_depth_annotated/val",
        "",
        "train",
        "val",
    )
    standard = MappingProxyType(
        {
            "train": StandardList(
                23_158,
                "e46b267e308e7f52",
                "eigen_train_files_with_gt.txt",
                "3655308ee4a017094dc620402db3fc587d769cfbfa9a16c6d0f8de6dcbe109ec",
            ),
            "test": StandardList(
                652,
                "b2603830d8f27010",
                "eigen_test_files_with_gt.txt",
                "8d0499af9ab4c0d1cd7944d572b0e0e4412feab1e73f4003038426fde699b53a",
            ),
        }
    )

    def get_window(self, height: int, width: int) -> Box:
        return get_kb_crop(height, width)

    def is_root(self, tree: FileTree) -> bool:
        return any(
            tree.find_path(posixpath.join(directory, date))
            for directory in self.image_directories
            for date in FOCALS_BY_DATE
        )

    def get_list_path(self, image: str) -> str:
        return "/".join(image.split("/")[-5:])

    def annotate_frame(self, frame: Frame, tree: FileTree) -> Frame:
        if not (drive := re.search(r"(\d{4}_\d\d_\d\d)_drive_\d+", frame.image)):
            return super().annotate_frame(frame, tree)
        focal = FOCALS_BY_DATE.get(drive[1])
        camera = frame.camera or (Camera(focal, focal) if focal else None)
        return replace(frame, group=frame.group or drive[0], camera=camera)
