"""The search for the calibration that applies to each frame of a custom data set."""

import logging
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...errors import DepthcalError
from ..depth_io import read_array
from ..file_names import get_frame_key, split_words
from ..image_io import read_focal
from ..intrinsics.calibration import (
    CalibrationFile,
    CameraCalibration,
    ResolutionMismatchError,
    log_intrinsics,
    rescale_camera,
)
from ..intrinsics.documents import CALIBRATION_SUFFIXES
from ..intrinsics.files import read_calibration_file
from ..paths import FileTree, get_suffix, split_member
from ..types import Camera, Frame
from .frames import read_image_geometry

log = logging.getLogger(__name__)

MAX_LOGGED_RECORDINGS = 50

_PRIMARY_NAMES = ("intrinsics.json", "intrinsics.txt")
"""These have priority, and it is an error if they state nothing."""
_CERTAIN_NAME = re.compile(r"intrinsic|calib|camera_?(matrix|info)|camchain|^(cam_?)?k\.")
"""It is reported if such a file cannot be used."""
_POSSIBLE_NAME = re.compile(r"cam|transforms|metadata|info|sensor|param|config|setting|^scene\d|\.(ya?ml|conf|xml)$")
_EXCLUDED_NAME = re.compile(r"extrinsic|pose|traj|odometry|imu|caption")
_CALIBRATION_DIRECTORY = re.compile(r"intrinsics?|calib|calibration|cameras?|camera_info|colmap|sparse|0")
_SIDECAR_WORDS = re.compile(r"(?i)intrinsics?|calib(ration)?|camera|cam(?![a-z0-9])|metadata|meta")
_MAX_FILES_PER_DIRECTORY = 12
"""A directory with more candidates holds per-frame files."""
_SENSOR_RANKS = {"color": 0, "colour": 0, "rgb": 0, "left": 0, "depth": 2, "ir": 3, "infrared": 3, "right": 3}
_DEFAULT_RANK, _DEPTH_RANK = 1, 2
_FIELD_OF_VIEW_TOLERANCE = 0.05


@dataclass
class _Recording:
    """The search state for the frames that share an image directory or video."""

    files: list[CalibrationFile]
    """Directory-wide calibration files, nearest first."""
    sidecars: dict[str, str]
    """Per-frame calibration files by frame key."""
    last_sidecar: CalibrationFile | None = None
    geometry: tuple[tuple[int, int], int] | None = None
    """The upright size and the orientation of the last image whose header was read."""
    cameras: dict[tuple[tuple[int, int], int], tuple[Camera, CameraCalibration] | None] = field(default_factory=dict)
    has_exif_focal: bool | None = None
    """Whether the first readable image has one. If not, the other images are not opened."""
    has_integer_depth: bool | None = None


class CalibrationSearch:
    """Fills in the camera and depth scale of frames, and logs the intrinsics once per recording."""

    def __init__(self, tree: FileTree, focal: float | None, needs_depth_scale: bool) -> None:
        self._tree, self._focal, self._needs_depth_scale = tree, focal, needs_depth_scale
        self._recordings: dict[str, _Recording] = {}
        self._files_by_directory: dict[str, list[CalibrationFile]] = {}
        self._logged_groups: set[str] = set()

    def annotate_frame(self, frame: Frame) -> Frame:
        """Return `frame` with the values that it lacks taken from calibration files, else from EXIF."""
        if frame.camera:
            if "/" not in split_member(frame.image)[1]:  # a bag's CameraInfo is logged when it is read
                self._log_camera(frame, frame.camera, "from the frame list")
            if frame.depth_scale or not self._needs_depth_scale:
                return frame
        recording = self._get_recording(frame)
        key = get_frame_key(frame.image) if recording.files or recording.sidecars else ""
        if key in recording.sidecars or (recording.sidecars and not recording.last_sidecar):
            sidecar = recording.sidecars.get(key) or next(iter(recording.sidecars.values()))
            recording.last_sidecar = self._read_file(sidecar) or recording.last_sidecar
            if not recording.last_sidecar:
                recording.sidecars = {}  # per-frame files of another kind, such as poses
        files = [recording.last_sidecar, *recording.files] if recording.last_sidecar else recording.files
        camera, depth_scale = frame.camera or self._find_camera(frame, key, files, recording), frame.depth_scale
        if self._needs_depth_scale and not depth_scale:
            depth_scale = self._find_depth_scale(frame, key, files, recording)
        return replace(frame, camera=camera, depth_scale=depth_scale) if camera or depth_scale else frame

    def _find_camera(
        self, frame: Frame, key: str, files: list[CalibrationFile], recording: _Recording
    ) -> Camera | None:
        try:
            match = self._match_calibration(frame, key, files, recording)
        except DepthcalError:
            if not self._focal:
                raise
            match = None
        if match:
            if recording.geometry and self._start_group_log(frame.group):
                match[1].log_usage(self._get_recording_name(frame), match[0], recording.geometry[0])
            return match[0]
        camera = None
        if recording.has_exif_focal is not False and not split_member(frame.image)[1]:
            with suppress(DepthcalError):  # an unreadable image is reported when it is extracted
                focal = read_focal(self._tree.root / frame.image)
                camera = Camera(focal, focal) if focal else None
                recording.has_exif_focal = recording.has_exif_focal or bool(focal)
        self._log_camera(frame, camera, "from EXIF")
        return camera

    def _match_calibration(
        self, frame: Frame, key: str, files: list[CalibrationFile], recording: _Recording
    ) -> tuple[Camera, CameraCalibration] | None:
        if not (file := next((file for file in files if file.cameras or key in file.cameras_by_frame), None)):
            return None
        with suppress(DepthcalError):  # an unreadable image is reported when it is extracted
            recording.geometry = read_image_geometry(self._tree.root, frame.image)
        if (geometry := recording.geometry) is None:
            return None
        if frame_camera := file.cameras_by_frame.get(key):
            return frame_camera.fit_to_image(*geometry), frame_camera
        if file is recording.last_sidecar:
            return self._select_calibration(frame, file.cameras, *geometry)
        if geometry not in recording.cameras:
            recording.cameras[geometry] = self._select_calibration(frame, file.cameras, *geometry)
        return recording.cameras[geometry]

    def _select_calibration(
        self, frame: Frame, calibrations: list[CameraCalibration], size: tuple[int, int], orientation: int
    ) -> tuple[Camera, CameraCalibration]:
        """Prefer a colour camera, then one named like the image's path, then one of the image's resolution."""
        path_terms = _get_terms(posixpath.dirname(frame.image))

        def get_sort_key(calibration: CameraCalibration) -> tuple[bool, int, int, bool, float]:
            name = _get_short_name(calibration)
            centre_offset = abs(2 * (calibration.matrix[2] + calibration.matrix[6]) / size[1] - 1)
            rank, shared_term_count = _get_sensor_rank(calibration), len(path_terms & _get_terms(name))
            offset = 0 if calibration.size else round(centre_offset, 1)
            return rank == _DEPTH_RANK, -shared_term_count, rank, calibration.size != size, offset

        first, *others = sorted(calibrations, key=get_sort_key)
        errors = []
        for calibration in (first, *others):
            try:
                camera = self._fit_calibration(calibration, frame, size, orientation)
            except ResolutionMismatchError as error:
                errors.append(error)
                continue
            for other in others if calibration is first else ():
                is_tied = get_sort_key(other) == get_sort_key(first)
                if is_tied or (_get_sensor_rank(other) == _DEPTH_RANK and not _is_named_registered(frame.depth)):
                    self._warn_if_different(camera, first, other, frame, size)
            return camera, calibration
        raise errors[0]

    def _fit_calibration(
        self, calibration: CameraCalibration, frame: Frame, size: tuple[int, int], orientation: int
    ) -> Camera:
        """A depth camera without a stated size refers to the depth map, which is registered to the image."""
        if not calibration.size and _get_sensor_rank(calibration) == _DEPTH_RANK:
            height, width = read_array(self._tree.root / frame.depth).shape
            with suppress(ResolutionMismatchError):
                return rescale_camera(calibration.fit_to_image((height, width)), (height, width), size)
        return calibration.fit_to_image(size, orientation)

    def _warn_if_different(
        self, camera: Camera, used: CameraCalibration, other: CameraCalibration, frame: Frame, size: tuple[int, int]
    ) -> None:
        with suppress(DepthcalError):
            other_focal = self._fit_calibration(other, frame, size, 1).fx
            if abs(other_focal / camera.fx - 1) > _FIELD_OF_VIEW_TOLERANCE and frame.group not in self._logged_groups:
                advice = (
                    f"Check that {frame.depth} is registered to the colour image."
                    if _get_sensor_rank(other) == _DEPTH_RANK
                    else "The first is used. Put the right camera in intrinsics.json beside the images."
                )
                message = "%s has a focal length of %.1f px, but %s has %.1f px. %s"
                log.warning(message, used.name, camera.fx, other.name, other_focal, advice)

    def _find_depth_scale(
        self, frame: Frame, key: str, files: list[CalibrationFile], recording: _Recording
    ) -> float | None:
        files = [*self._read_ancestor_files(posixpath.dirname(frame.depth)), *files]
        for file in files:
            if scale := file.depth_scales_by_frame.get(key) or file.depth_scale:
                return scale
        if not any(file.implies_millimetres for file in files):
            return None
        if recording.has_integer_depth is None:
            with suppress(DepthcalError):
                recording.has_integer_depth = read_array(self._tree.root / frame.depth).dtype.kind != "f"
        return 1000.0 if recording.has_integer_depth else None

    def _log_camera(self, frame: Frame, camera: Camera | None, origin: str) -> None:
        if self._start_group_log(frame.group):
            log_intrinsics(self._get_recording_name(frame), camera, origin)

    def _start_group_log(self, group: str) -> bool:
        """Mark `group` as logged, and return whether its intrinsics are to be logged now."""
        if self._focal or group in self._logged_groups:
            return False
        self._logged_groups.add(group)
        if len(self._logged_groups) == MAX_LOGGED_RECORDINGS + 1:
            log.info("The intrinsics of the remaining recordings are in the manifest that extract writes.")
        return len(self._logged_groups) <= MAX_LOGGED_RECORDINGS

    def _get_recording_name(self, frame: Frame) -> str:
        return self._tree.root.name if frame.group == "." else frame.group

    def _get_recording(self, frame: Frame) -> _Recording:
        file, member = split_member(frame.image)
        directory = posixpath.dirname(file)
        if (name := file if member else directory) not in self._recordings:
            self._recordings[name] = _Recording(self._read_ancestor_files(directory), self._list_sidecars(directory))
        return self._recordings[name]

    def _list_sidecars(self, image_directory: str) -> dict[str, str]:
        """Return the per-frame calibration files beside the images, or in a directory beside theirs."""
        parent, name = posixpath.split(image_directory)
        prefix = "corrected_" * name.startswith("corrected_")
        sibling_names = (f"{name}_intrinsics", f"{prefix}cameras", "camera", "intrinsics", "intrinsic", "calib")
        siblings = self._tree.list_directories(parent)
        for directory in (*(posixpath.join(parent, sibling) for sibling in sibling_names), image_directory):
            is_image_directory = directory == image_directory
            sidecars = {
                get_frame_key(_SIDECAR_WORDS.sub("", file)): posixpath.join(directory, file)
                for file in (self._tree.list_names(directory) if is_image_directory or directory in siblings else ())
                if file.lower().endswith(CALIBRATION_SUFFIXES) and _has_frame_number(file)
                if not _EXCLUDED_NAME.search(file.lower())
                if not is_image_directory or get_suffix(file) == ".json" or _SIDECAR_WORDS.search(file)
            }
            if sidecars:
                return sidecars
        return {}

    def _read_ancestor_files(self, directory: str) -> list[CalibrationFile]:
        """Return the calibration files of `directory` and its ancestors up to the root, nearest first."""
        if directory not in self._files_by_directory:
            paths = sorted(self._list_candidates(directory), key=lambda path: not _CERTAIN_NAME.search(path.lower()))
            primary = [
                path for path in paths if path.lower() in (posixpath.join(directory, n).lower() for n in _PRIMARY_NAMES)
            ]
            files = [file for path in primary if (file := self._read_file(path))]
            others = [file for path in paths if path not in primary and (file := self._read_file(path))]
            if others:  # the cameras of a rig are often in separate files, and are ranked together
                files += [file for file in others if file.cameras_by_frame]
                files += [CalibrationFile([camera for file in others for camera in file.cameras]), *others]
            has_parent = directory.strip("/") and posixpath.basename(directory) != ".."
            ancestors = self._read_ancestor_files(posixpath.dirname(directory)) if has_parent else []
            self._files_by_directory[directory] = files + ancestors
        return self._files_by_directory[directory]

    def _list_candidates(self, directory: str, *, is_calibration_directory: bool = False) -> Iterator[str]:
        suffixes = (*CALIBRATION_SUFFIXES, "cameras.bin")
        names = [
            name
            for name in self._tree.list_names(directory)
            if (lower := name.lower()).endswith(suffixes) and not _EXCLUDED_NAME.search(lower)
            if _CERTAIN_NAME.search(lower) or (not lower.endswith((".npy", ".npz")) and _POSSIBLE_NAME.search(lower))
            or (is_calibration_directory and not lower.startswith(("images.", "points3d.", "frames.", "rigs.")))
        ]  # fmt: skip
        if len(names) > _MAX_FILES_PER_DIRECTORY:
            names = [name for name in names if not re.search(r"\d", name)]
        yield from (posixpath.join(directory, name) for name in names)
        for child in self._tree.list_directories(directory):
            name = posixpath.basename(child).lower()
            is_named = _CALIBRATION_DIRECTORY.fullmatch(name) and (is_calibration_directory or name != "0")
            if is_named and not any(get_suffix(file) in (".png", ".jpg") for file in self._tree.list_names(child)[:4]):
                yield from self._list_candidates(child, is_calibration_directory=True)

    def _read_file(self, path: str) -> CalibrationFile | None:
        """Return what the file states, or None. Errors in files that may serve another purpose are not raised."""
        name = posixpath.basename(path).lower()
        try:
            file = read_calibration_file(self._tree.root / path)
            if file.cameras or file.cameras_by_frame or file.depth_scale:
                return file
            raise DepthcalError(
                f"{self._tree.root / path} states no intrinsics in a known format. Write a 3x3 matrix in "
                'intrinsics.txt, or {"fx": 525, "fy": 525, "cx": 320, "cy": 240} in intrinsics.json.'
            )
        except DepthcalError as error:
            if name in _PRIMARY_NAMES and not self._focal:
                raise
            if _CERTAIN_NAME.search(name):
                log.warning("Ignoring a file: %s", error)
            return None


def _has_frame_number(file_name: str) -> bool:
    return bool(re.search(r"^\d|\d{3}", file_name))


def _get_short_name(calibration: CameraCalibration) -> str:
    return f"{posixpath.splitext(posixpath.basename(calibration.source))[0]} {calibration.label}"


def _get_sensor_rank(calibration: CameraCalibration) -> int:
    words = reversed(split_words(_get_short_name(calibration)))
    return next((_SENSOR_RANKS[word] for word in words if word in _SENSOR_RANKS), _DEFAULT_RANK)


def _get_terms(name: str) -> set[str]:
    """Return the words of `name` with their numbers attached, such as cam1."""
    return set(re.findall(r"[a-z]+\d*", re.sub(r"[_ ](?=\d)", "", name.lower())))


def _is_named_registered(path: str) -> bool:
    return bool(re.search("align|regist|transformed", path.lower()))
