"""The cameras and the depth scale in a calibration file, found by the field names that common tools use."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import DepthcalError
from ..file_names import get_frame_key, split_words
from ..text import Fields
from .calibration import CalibrationFile, CameraCalibration, get_focal_length, make_matrix, parse_matrix
from .colmap import read_colmap_model
from .documents import load_document, parse_numbers

# Keys are compared in lower case, without punctuation.
_MATRIX_KEYS = (
    *("k", "camk", "mtx", "cameramatrix", "intrinsicmatrix", "intrinsicsmatrix", "intrinsics", "intrinsic", "matrix"),
    *("cameraintrinsics", "mcalibrationintrinsic", "cam0", "p2", "prect02", "m1", "k1", "cameramatrix1"),
)
_SCALAR_KEYS = {
    "fx": ("fx", "flx", "fu", "focalx", "focallengthx", "focal", "focallength", "f"),
    "fy": ("fy", "fly", "fv", "focaly", "focallengthy"),
    "cx": ("cx", "ppx", "px", "pu", "u0", "mx", "principalpointx"),
    "cy": ("cy", "ppy", "py", "pv", "v0", "my", "principalpointy"),
    "width": ("width", "w", "imagewidth", "resolutionx", "mwidth"),
    "height": ("height", "h", "imageheight", "resolutiony", "mheight"),
}
_SIZE_KEYS = ("resolution", "imagesize", "size", "imageresolution", "intrinsicmatrixreferencedimensions")
_MODEL_KEYS = ("distortionmodel", "cameramodel", "model", "modeltype", "type", "cameratype", "projectiontype")
_DISTORTION_KEYS = ("d", "coeffs", "dist", "distcoeffs", "distortion", "distortioncoeffs", "distortioncoefficients")
_DEPTH_SCALE_KEYS = (
    *("depthscale", "depthunit", "depthunits", "depthshift", "mdepthshift", "depthfactor", "depthmapfactor"),
    *("pngdepthscale", "integerdepthscale", "depthunitscalefactor"),
)
_UNITS_PER_METRE = {"mm": 1000.0, "millimeters": 1000.0, "millimetres": 1000.0, "cm": 100.0, "m": 1.0, "meters": 1.0}
_SENSOR_WORDS = frozenset(("color", "colour", "rgb", "depth", "ir", "left", "right"))
_REALSENSE_FISHEYE_MODELS = {"3": "ftheta", "5": "kannala_brandt4"}
_MILLIMETRE_FILE_NAME = re.compile(r"camera_matrix\.csv|.*\.pincam|intrinsics?_(color|depth)\.txt|transforms.*\.json")
"""Stray Scanner, ARKitScenes, ScanNet and nerfstudio."""
_MILLIMETRE_KEYS = frozenset(("t00", "cameraposearframe"))
"""Polycam and 3D Scanner App."""
_MAX_NESTING = 5


def read_calibration_file(path: Path) -> CalibrationFile:
    """Return the cameras and the depth scale that `path` states, which may be none."""
    document = None if path.suffix == ".bin" else load_document(path)
    if path.name in ("cameras.txt", "cameras.bin") and not document:
        return read_colmap_model(path)
    result = CalibrationFile(implies_millimetres=bool(_MILLIMETRE_FILE_NAME.fullmatch(path.name.lower())))
    if not isinstance(document, dict) and (numbers := parse_numbers(document)):
        result.cameras = list(_parse_bare_numbers(numbers, path))
    elif isinstance(document, dict) and "CalibrationInformation" in document:
        result.cameras = list(_parse_azure_kinect(document, path))
    elif isinstance(document, dict) and path.name == "scene_camera.json":
        _collect_bop_frames(document, path, result)
    else:
        _collect_cameras(document, path, (), {}, result)
    return result


def _parse_bare_numbers(numbers: list[float], path: Path) -> Iterator[CameraCalibration]:
    if len(numbers) == 1:
        yield CameraCalibration(str(path), make_matrix(numbers[0], numbers[0]))
    elif len(numbers) == 6 and numbers[0].is_integer() and numbers[1].is_integer() and min(numbers) > 0:
        yield CameraCalibration(str(path), make_matrix(*numbers[2:]), (int(numbers[1]), int(numbers[0])))
    elif matrix := parse_matrix(numbers):
        yield CameraCalibration(str(path), matrix)


def _parse_azure_kinect(document: Fields, path: Path) -> Iterator[CameraCalibration]:
    """Yield the colour camera in its 4:3 mode and its 16:9 mode, which is a centre crop of the sensor."""
    with suppress(LookupError, TypeError, ValueError):
        for camera in document["CalibrationInformation"]["Cameras"]:
            if camera["Purpose"].endswith("PhotoVideo"):
                cx, cy, fx, fy = camera["Intrinsics"]["ModelParameters"][:4]
                width, height = camera["SensorWidth"], camera["SensorHeight"]
                for mode_height in (height, width * 9 // 16):
                    centre = cx * width - 0.5, cy * height - 0.5 - (height - mode_height) / 2
                    matrix = make_matrix(fx * width, fy * height, *centre)
                    yield CameraCalibration(str(path), matrix, (mode_height, width), "color")


def _collect_bop_frames(document: Fields, path: Path, result: CalibrationFile) -> None:
    """BOP's `depth_scale` is in millimetres per stored unit."""
    for frame_number, content in document.items():
        fields = _normalize_keys(content) if isinstance(content, dict) else {}
        if camera := _parse_camera(fields, path):
            result.cameras_by_frame[get_frame_key(frame_number)] = camera
        if scale := _get_number(fields, ("depthscale",), path):
            result.depth_scales_by_frame[get_frame_key(frame_number)] = round(1000 / scale, 3)


def _collect_cameras(node: Any, path: Path, label: tuple[str, ...], inherited: Fields, result: CalibrationFile) -> None:
    """Add the cameras of `node` and its descendants to `result`. A child inherits its parent's size and lens model."""
    if len(label) > _MAX_NESTING:
        return
    if isinstance(node, list):
        for index, item in enumerate(node):
            if isinstance(item, dict):
                _collect_cameras(item, path, (*label, str(index)), inherited, result)
    if not isinstance(node, dict):
        return
    fields = _normalize_keys(node)
    result.implies_millimetres |= not _MILLIMETRE_KEYS.isdisjoint(fields)
    result.depth_scale = result.depth_scale or _parse_depth_scale(fields, path)
    shared_keys = (*_SCALAR_KEYS["width"], *_SCALAR_KEYS["height"], *_SIZE_KEYS, *_MODEL_KEYS)
    inherited = inherited | {key: fields[key] for key in shared_keys if key in fields}
    if camera := _parse_camera(inherited | fields, path):
        result.cameras.append(replace(camera, label=" ".join(label)))
    frames = fields.pop("frames", None)
    for frame in frames if isinstance(frames, list) else ():  # nerfstudio
        frame_fields = _normalize_keys(frame) if isinstance(frame, dict) else {}
        has_intrinsics = "filepath" in frame_fields and not frame_fields.keys().isdisjoint(
            (*_SCALAR_KEYS["fx"], *_MATRIX_KEYS)
        )
        if has_intrinsics and (camera := _parse_camera(fields | frame_fields, path)):
            result.cameras_by_frame[get_frame_key(str(frame_fields["filepath"]))] = camera
    for key, child in fields.items():
        _collect_cameras(child, path, (*label, key), inherited, result)


def _normalize_keys(node: Fields) -> Fields:
    """Strip keys of case and punctuation, and nest `Camera.fx` or `fx_color` under the name of their camera."""
    fields: Fields = {}
    nested: dict[str, Fields] = {}
    for key, value in node.items():
        words = split_words(key)
        name = "".join(words)
        sensor = next((word for word in words if word in _SENSOR_WORDS), None)
        prefix, _, remainder = key.partition(".")
        if isinstance(value, dict) and "data" not in value:
            fields[name if name in (*_SIZE_KEYS, *_MATRIX_KEYS) else " ".join(words)] = value
        elif remainder:
            nested.setdefault(prefix.lower(), {})[remainder] = value
        elif sensor and name not in _DEPTH_SCALE_KEYS:
            nested.setdefault(sensor, {})["".join(word for word in words if word != sensor) or "k"] = value
        else:
            fields[name] = value
    for name, children in nested.items():
        fields[name] = children | (fields[name] if isinstance(fields.get(name), dict) else {})
    return fields


def _get_number(fields: Fields, keys: Sequence[str], path: Path) -> float | None:
    for key in keys:
        if numbers := parse_numbers(fields.get(key)):
            return numbers[0] if len(numbers) == 1 else None
        if key in ("fx", "fy", "cx", "cy", "depthscale") and isinstance(text := fields.get(key), str | float) and text:
            raise DepthcalError(
                f"{path}: {key} is {str(text)[:40]!r}. Write a positive number, such as 518.86 or 1000."
            )
    return None


def _parse_camera(fields: Fields, path: Path) -> CameraCalibration | None:
    fx, fy, cx, cy, width, height = (_get_number(fields, keys, path) for keys in _SCALAR_KEYS.values())
    matrix = next(filter(None, (parse_matrix(parse_numbers(fields.get(key))) for key in _MATRIX_KEYS)), None)
    if matrix is None:
        if fx is None and width and (angle := _get_number(fields, ("cameraanglex",), path)):
            fx = get_focal_length(width, angle)
        if (focal := fy if fx is None else fx) is None:
            return None
        matrix = make_matrix(focal, focal if fy is None else fy, cx, cy)
    for key in _SIZE_KEYS:
        if isinstance(size := fields.get(key), dict):
            size = [_get_number(_normalize_keys(size), _SCALAR_KEYS[name], path) for name in ("width", "height")]
        if not width and len(sides := parse_numbers(size.replace("x", " ") if isinstance(size, str) else size)) == 2:
            is_landscape = matrix[2] + matrix[6] >= matrix[5] + matrix[7]  # tools disagree on the order of the sides
            width, height = sorted(sides, reverse=is_landscape)
    models = [str(fields[key]) for key in _MODEL_KEYS if isinstance(fields.get(key), str | int)]
    if "coeffs" in fields:
        models = [_REALSENSE_FISHEYE_MODELS.get(model, model) for model in models]
    models += ["fisheye"] * (str(fields.get("isfisheye")).lower() == "true")
    distortion = next(filter(None, (parse_numbers(fields.get(key)) for key in _DISTORTION_KEYS)), None)
    distortion = distortion or [_get_number(fields, (key,), path) or 0 for key in ("k1", "k2", "p1", "p2", "k3")]
    image_size = (
        (round(height), round(width))
        if width and height and 1 <= min(width, height) <= max(width, height) < 1e6
        else None
    )
    return CameraCalibration(str(path), matrix, image_size, model=" ".join(models), distortion=tuple(distortion))


def _parse_depth_scale(fields: Fields, path: Path) -> float | None:
    """Return stored units per metre. A value below 1 is in metres per unit, as RealSense states it."""
    for key in _DEPTH_SCALE_KEYS:
        if unit := _UNITS_PER_METRE.get(str(fields.get(key)).lower()):
            return unit
    scale = _get_number(fields, _DEPTH_SCALE_KEYS, path)
    if scale is None and path.name == "cam_params.json":  # Replica
        scale = _get_number(fields, ("scale",), path)
    if scale is not None and not 0 < scale < float("inf"):
        raise DepthcalError(f"{path}: depth_scale is {scale:g}. Write a positive number, such as 1000 or 0.001.")
    return float(f"{1 / scale:.6g}") if scale and scale < 1 else scale
