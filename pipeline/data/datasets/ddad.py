"""DDAD, read from its DGP JSON: the front camera, with LiDAR sweeps projected into it."""

import posixpath
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ...errors import DepthcalError
from ..evaluation_protocol import EvaluationProtocol, get_garg_crop
from ..geometry import make_rigid_transform
from ..manifest import Row
from ..paths import FileTree, fold_case, normalize_path, remove_suffix
from ..standard_lists import StandardList
from ..text import read_json
from ..types import Camera, Depth, Frame, Split
from .base import Dataset, RowsBySplit, SplitRequest, check_depth_size

CAMERA = "CAMERA_01"
LIDAR = "LIDAR"
_INDEXES = ("ddad.json", "ddad_train_val/ddad.json")
_SCENE_SPLITS = {"train": "0", "test": "1"}
"""DDAD's own test split has no public ground truth, so its val split is the one evaluated."""


@dataclass(frozen=True)
class _SceneSample:
    """Paths are relative to the scene's directory."""

    sweep: str
    calibration: str
    camera: Camera
    size: tuple[int, int]
    camera_pose: dict[str, Any]
    lidar_pose: dict[str, Any]


class Ddad(Dataset):
    """A frame's `sources` are its scene's JSON and its calibration."""

    layout = "ddad.json, or ddad_train_val/ with ddad.json and the scene directories"
    protocols = (EvaluationProtocol("full", 0.001, 200), EvaluationProtocol("garg-80m", 0.001, 80, get_garg_crop))
    zero_shot = True
    standard = MappingProxyType({"test": StandardList(3_950)})

    def find_rows(self, request: SplitRequest) -> RowsBySplit:
        tree, name = request.tree, request.split or "test"
        index_file = request.split_file if request.split_file and request.split_file.suffix == ".json" else None
        others = [file for file in tree.list_names() if file.startswith("scene_dataset") and file.endswith(".json")]
        index = tree.find_path(index_file.absolute().as_posix()) if index_file else None
        if not (index := index or tree.find_first_path(*_INDEXES, *others)):
            return {}
        if not index_file and (listed := self.read_listed_rows(request)):
            known = {
                fold_case(remove_suffix(row.frame.image)): row
                for key in ("0", "1")
                for row in _read_index_rows(tree, index, key)
            }
            return {name: [_find_indexed_row(row, known, index) for row in rows] for name, rows in listed.items()}
        rows = _read_index_rows(tree, index, _SCENE_SPLITS.get(name, ""))
        return {name: rows} if rows else {}

    def build_splits(self, request: SplitRequest) -> list[Split]:
        """The standard list is DDAD's own index, so the same number of other frames is not standard."""
        splits = []
        for split in super().build_splits(request):
            index = request.tree.find_first_path(*_INDEXES) if split.standard else None
            official = _read_index_rows(request.tree, index, _SCENE_SPLITS[split.name]) if index else []
            is_standard = {row.frame.depth for row in official} == {frame.depth for frame in split.frames}
            splits.append(replace(split, standard=is_standard))
        return splits

    def read_depth(self, split: Split, frame: Frame) -> Depth:
        scene, calibration = (split.root / source for source in frame.sources)
        samples = _read_scene(scene, _get_modification_time(scene), _get_modification_time(calibration))
        sample = samples[fold_case(remove_suffix(posixpath.basename(frame.image)))][1]
        check_depth_size(split, frame, sample.size)
        return Depth(_project_points(_read_sweep(split.root / frame.depth), sample), 1.0)


def _find_indexed_row(row: Row, known: dict[str, Row], index: str) -> Row:
    if not (found := known.get(fold_case(remove_suffix(row.frame.image)))):
        raise DepthcalError(f"{row.location}: {row.frame.image} is not a {CAMERA} image of {index}. Correct the line.")
    return Row(row.location, replace(found.frame, captions=row.frame.captions))


def _read_index_rows(tree: FileTree, index: str, key: str) -> list[Row]:
    try:
        scenes = read_json(tree.root / index)["scene_splits"].get(key, {}).get("filenames", [])
    except (KeyError, TypeError, AttributeError) as error:
        raise DepthcalError(f"{tree.root / index} is not a DGP index: it has no scene_splits.") from error
    rows = []
    for name in scenes:
        scene = normalize_path(posixpath.join(posixpath.dirname(index), name))
        directory, path = posixpath.dirname(scene), tree.root / scene
        for image, sample in _read_scene(path, _get_modification_time(path)).values():
            image, sweep, calibration = (
                posixpath.join(directory, p) for p in (image, sample.sweep, sample.calibration)
            )
            rows.append(Row(str(path), Frame(image, sweep, directory, sample.camera, sources=(scene, calibration))))
    return rows


def _get_modification_time(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError as error:
        raise DepthcalError(f"{path} cannot be read: {error.strerror}. Unpack DDAD again.") from error


@lru_cache(maxsize=64)
def _read_scene(path: Path, *modification_times: int) -> dict[str, tuple[str, _SceneSample]]:
    """Return (image path, sample) by image name. `modification_times` invalidate the cached result."""

    @cache
    def read_camera(calibration: str) -> Camera:
        content = read_json(path.parent / calibration)
        intrinsics = content["intrinsics"][[name.upper() for name in content["names"]].index(CAMERA)]
        return Camera(*(float(intrinsics[name]) for name in ("fx", "fy", "cx", "cy")))

    samples = {}
    try:
        scene = read_json(path)
        data = {datum["key"]: datum for datum in scene["data"]}
        for sample in scene["samples"]:
            sensors = {data[key]["id"]["name"].upper(): data[key]["datum"] for key in sample["datum_keys"]}
            image, sweep = sensors[CAMERA]["image"], sensors[LIDAR]["point_cloud"]
            calibration = f"calibration/{sample['calibration_key']}.json"
            size = image["height"], image["width"]
            found = _SceneSample(
                sweep["filename"], calibration, read_camera(calibration), size, image["pose"], sweep["pose"]
            )
            samples[fold_case(remove_suffix(posixpath.basename(image["filename"])))] = image["filename"], found
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise DepthcalError(f"{path} is not a DGP scene with {CAMERA} and {LIDAR} ({error!r}).") from error
    return samples


def _read_sweep(path: Path) -> np.ndarray:
    """Return float64 (N, 3) in the LiDAR's frame."""
    try:
        with np.load(path) as file:
            points = file["data"]
        columns = [points[name] for name in points.dtype.names[:3]] if points.dtype.names else points.T[:3]
        return np.stack(columns, axis=1, dtype=np.float64).reshape(-1, 3)
    except Exception as error:  # a corrupt file fails in the zip reader, in zlib or in the parser of its header
        raise DepthcalError(f"{path} is not a readable LiDAR sweep ({error}). Unpack DDAD again.") from error


def _parse_pose(pose: dict[str, Any]) -> np.ndarray:
    """Return the (4, 4) transform from sensor to world. DGP's JSON may omit zeros."""
    quaternion = [pose["rotation"].get(name, 0.0) for name in ("qw", "qx", "qy", "qz")]
    return make_rigid_transform(quaternion, [pose["translation"].get(axis, 0.0) for axis in "xyz"])


def _project_points(points: np.ndarray, sample: _SceneSample) -> np.ndarray:
    """Return float32 (H, W) z-depth. As in DGP, coordinates are truncated and a later point overwrites a pixel."""
    lidar_pose, camera_pose = _parse_pose(sample.lidar_pose), _parse_pose(sample.camera_pose)
    camera_rotation = camera_pose[:3, :3]
    offset = (lidar_pose[:3, 3] - camera_pose[:3, 3]) @ camera_rotation
    points = points @ (lidar_pose[:3, :3].T @ camera_rotation) + offset
    x, y, z = points[points[:, 2] > 0].T
    camera, (height, width) = sample.camera, sample.size
    column, row = camera.fx * x / z + camera.cx, camera.fy * y / z + camera.cy
    is_inside = (column > -1) & (column < width) & (row > -1) & (row < height)
    depth = np.zeros((height, width), np.float32)
    depth[row[is_inside].astype(int), column[is_inside].astype(int)] = z[is_inside]
    return depth
